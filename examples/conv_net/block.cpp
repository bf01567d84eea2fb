#include "block.hpp"

#include <cmath>

namespace conv_net {

Block::Block(const std::string& name, const fq::IntegerRuntime& runtime, fq::LayerKind kind,
             const Geometry& geometry, fq::FusedActivation activation, std::mt19937& random)
    : layer(name, runtime, kind, activation), convolution(geometry) {
  // By hand, since the standard distributions differ between libraries.
  const float reach = std::sqrt(3.0F / static_cast<float>(geometry.terms()));
  Matrix weight(geometry.outputs, geometry.terms());
  for (float& value : weight.reshaped())
    value = reach * (static_cast<float>(random()) * 0x1p-31F - 1);
  values_ = gradients_ = {weight, Vector::Ones(weight.rows()), Vector::Zero(weight.rows())};
  folded_ = weight_levels_ = weight;
  running_mean_ = mean_ = bias_ = d_bias_ = values_.beta;
  running_variance_ = variance_ = values_.gamma;
}

const Matrix& Block::forward(fq::QuantizerSet& quantizers, const Matrix& x,
                             const fq::Context& input, bool live) {
  live_ = live && layer.kind() != fq::LayerKind::dense;
  if (live_) {
    folded_ = values_.weight;
    bias_.setZero();
  } else {
    fq::fold_batch_norm(values_.weight,
                        {values_.gamma, values_.beta, running_mean_, running_variance_}, folded_,
                        bias_);
  }
  x_levels_.resizeLike(x);
  layer.levels(x, input, quantizers[layer.name() + ".weight"], folded_, bias_, x_levels_,
               weight_levels_);
  convolution.forward(x_levels_, weight_levels_, sums_);
  if (live_) normalize();
  y.resizeLike(sums_);
  layer.forward(quantizers[layer.name() + ".output"], sums_, /*channel_axis=*/1, y);
  return y;
}

void Block::backward(fq::QuantizerSet& quantizers, const Matrix& dy, Matrix* dx) {
  d_sums_.resizeLike(dy);
  layer.backward(quantizers[layer.name() + ".output"], dy, d_sums_, d_bias_);
  if (live_) normalize_backward();
  convolution.backward(d_sums_, x_levels_, weight_levels_, dx, d_levels_);
  layer.levels_backward(dx != nullptr ? fq::AnyView(*dx) : fq::AnyView(), d_levels_,
                        quantizers[layer.name() + ".weight"], folded_,
                        dx != nullptr ? fq::Gradient(*dx) : fq::Gradient(), gradients_.weight);
  if (live_) return;
  fq::fold_batch_norm_backward(gradients_.weight, d_bias_, values_.weight,
                               {values_.gamma, values_.beta, running_mean_, running_variance_},
                               {gradients_.weight, gradients_.gamma, gradients_.beta});
}

/// An ordinary batch norm: the fold, applied to the sums in place of a weight.
void Block::normalize() {
  constexpr float kMomentum = 0.1F;
  unnormalized_.swap(sums_);
  sums_.resizeLike(unnormalized_);
  fq::batch_statistics(unnormalized_, 1, mean_, variance_);
  running_mean_ += kMomentum * (mean_ - running_mean_);
  running_variance_ += kMomentum * (variance_ - running_variance_);
  fq::fold_batch_norm(unnormalized_, {values_.gamma, values_.beta, mean_, variance_, {}, 1}, sums_,
                      bias_);
  sums_.rowwise() += bias_.transpose();
}

void Block::normalize_backward() {
  Vector d_mean(mean_.size());
  Vector d_variance(mean_.size());
  fq::fold_batch_norm_backward(d_sums_, d_bias_, unnormalized_,
                               {values_.gamma, values_.beta, mean_, variance_, {}, 1},
                               {d_sums_, gradients_.gamma, gradients_.beta, d_mean, d_variance});
  fq::batch_statistics_backward(d_mean, d_variance, unnormalized_, 1, mean_, fq::add_to(d_sums_));
}

void Block::take_weights(const Block& other) {
  values_ = other.values_;
  running_mean_ = other.running_mean_;
  running_variance_ = other.running_variance_;
}

void Block::list_parameters(std::vector<fashion::Parameter>& list) {
  list.push_back({values_.weight.data(), gradients_.weight.data(), values_.weight.size()});
  list.push_back({values_.gamma.data(), gradients_.gamma.data(), values_.gamma.size()});
  list.push_back({values_.beta.data(), gradients_.beta.data(), values_.beta.size()});
}

}  // namespace conv_net
