#include "network.hpp"

#include <cmath>

namespace conv_net {
namespace {

using fq::FusedActivation;
using fq::LayerKind;

/// Images of this side, with their four axes. The matrix must have its size already.
fq::View<float> images_in(Matrix& rows, int side) {
  return fq::view(rows.data(), {rows.rows() / side / side, side, side, rows.cols()});
}

}  // namespace

Network::Network(const fq::IntegerRuntime& runtime, int weight_bits, std::mt19937& random)
    : stem("stem", runtime, LayerKind::conv, {28, 1, 16, 3, 2}, FusedActivation::relu6, random),
      depthwise("depthwise", runtime, LayerKind::depthwise, {14, 16, 16, 3, 1, true},
                FusedActivation::relu6, random),
      pointwise("pointwise", runtime, LayerKind::conv, {14, 16, 16}, FusedActivation::none, random),
      add("add", runtime, LayerKind::add),
      pool("pool", runtime, LayerKind::average_pool, {{1, 2, 2, 1}}),
      middle("middle", runtime, LayerKind::conv, {7, 16, 32, 3}, FusedActivation::relu6, random),
      last("last", runtime, LayerKind::conv, {7, 32, 64, 3, 2}, FusedActivation::relu6, random),
      mean("mean", runtime, LayerKind::mean, {{1, 4, 4, 1}}),
      dense("dense", runtime, LayerKind::dense, {1, 64, 10}, FusedActivation::none, random) {
  const fq::AnyQuantizer activation(runtime.activation_scheme(), "moving_average");
  quantizers.add("input", {runtime.activation_scheme(), "fixed_range(0, 1)"});
  quantizers.add("add.output", activation);
  quantizers.add("mean.output", activation);
  for (const Block* block : blocks()) {
    const LayerKind kind = block->layer.kind();
    // No runtime here has a depthwise kernel of 4 bits.
    const int bits = kind == LayerKind::depthwise ? 8 : weight_bits;
    const fq::Scheme scheme = runtime.weight_scheme(kind, bits);
    quantizers.add(block->layer.name() + ".weight", bits == 8
                                                        ? fq::AnyQuantizer(scheme, "dynamic")
                                                        : fq::AnyQuantizer(scheme, "lsq", "mse"));
    quantizers.add(block->layer.name() + ".output", activation);
  }
  quantizers.set_quantizing(false);
  quantizers.set_observing(false);
}

const Matrix& Network::forward(const Matrix& images, bool live) {
  pixels_ = images.reshaped<Eigen::RowMajor>(images.size(), 1);
  quantized_pixels_.resizeLike(pixels_);
  quantizers["input"].forward(pixels_, quantized_pixels_, input);
  stem.forward(quantizers, quantized_pixels_, input, live);
  depthwise.forward(quantizers, stem.y, stem.layer.context(), live);
  pointwise.forward(quantizers, depthwise.y, depthwise.layer.context(), live);
  added_.resizeLike(stem.y);
  add.forward(quantizers["add.output"], images_in(stem.y, 14), stem.layer.context(),
              images_in(pointwise.y, 14), pointwise.layer.context(), images_in(added_, 14));
  pooled_.resize(added_.rows() / 4, added_.cols());
  pool.forward(images_in(added_, 14), add.context(), images_in(pooled_, 7));
  middle.forward(quantizers, pooled_, pool.context(), live);
  last.forward(quantizers, middle.y, middle.layer.context(), live);
  means_.resize(images.rows(), last.y.cols());
  mean.forward(quantizers["mean.output"], images_in(last.y, 4), last.layer.context(), means_);
  return dense.forward(quantizers, means_, mean.context(), live);
}

void Network::backward(const Matrix& d_logits) {
  quantizers.zero_gradients();
  dense.backward(quantizers, d_logits, &d_means_);
  d_last_.resizeLike(last.y);
  mean.backward(quantizers["mean.output"], d_means_, images_in(d_last_, 4));
  last.backward(quantizers, d_last_, &d_middle_);
  middle.backward(quantizers, d_middle_, &d_pooled_);
  d_added_.resizeLike(added_);
  pool.backward(images_in(d_pooled_, 7), images_in(d_added_, 14));
  d_pointwise_.resizeLike(added_);
  add.backward(quantizers["add.output"], images_in(d_added_, 14), images_in(stem.y, 14),
               images_in(pointwise.y, 14), images_in(d_added_, 14), images_in(d_pointwise_, 14));
  pointwise.backward(quantizers, d_pointwise_, &d_depthwise_);
  depthwise.backward(quantizers, d_depthwise_, &d_stem_);
  d_stem_ += d_added_;
  // The pixels need a gradient only if a rule has given them a quantizer that learns.
  const bool input_learns = !quantizers["input"].parameters().empty();
  stem.backward(quantizers, d_stem_, input_learns ? &d_pixels_ : nullptr);
  if (input_learns) quantizers["input"].backward(d_pixels_, pixels_, input, d_pixels_);
}

void Network::take_weights(Network& other) {
  for (std::size_t i = 0; i < blocks().size(); ++i) blocks()[i]->take_weights(*other.blocks()[i]);
}

std::vector<fashion::Parameter> Network::parameters(bool quantized) {
  std::vector<fashion::Parameter> list;
  for (Block* block : blocks()) block->list_parameters(list);
  if (!quantized) return list;
  // Adam moves each value by about its rate, so a quantizer's rate follows its values' size.
  for (const fq::Parameter& each : quantizers.parameters()) {
    const auto size = static_cast<Eigen::Index>(each.values.size());
    const float typical = Eigen::Map<Vector>(each.values.data(), size).cwiseAbs().mean();
    list.push_back({each.values.data(), each.gradients.data(), size, typical});
  }
  return list;
}

}  // namespace conv_net
