// Folding a batch norm into the weight and bias of the layer before it. Nothing is divided by
// gamma, which may be zero or negative.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "fakequant/ops/channel_call.hpp"

namespace fakequant {

/// With c = gamma / sqrt(variance + epsilon), the folded weight is weight * c, and the folded bias
/// is beta + (bias - mean) * c. Each array has a value for each output channel.
struct FoldParams {
  AnyView gamma;
  AnyView beta;
  AnyView mean;
  AnyView variance;
  AnyView bias = {};  ///< of the layer; zeros if left out
  int axis = 0;       ///< of the weight's output channels
  double epsilon = 1e-5;

  /// Says that the weight is already folded with this variance, and is to be moved to `variance`:
  /// it is multiplied by sqrt(prefolded_variance + epsilon) / sqrt(variance + epsilon), not by c.
  AnyView prefolded_variance = {};

  /// In place of `axis`, where the output channels lie along two: a granularity whose groups they
  /// are. A transposed convolution in groups has `per_block({inputs / groups, 1, height, width})`.
  std::optional<Granularity> channels = {};
};

/// Where gradients go. Frozen statistics need none for `mean` and `variance`.
struct FoldGradientBuffers {
  Gradient weight = {}, gamma = {}, beta = {}, mean = {}, variance = {}, bias = {};
};

template <class Tensor>
struct Folded {
  Tensor weight;
  std::vector<detail::ComputeOf<Tensor>> bias;
};

template <class Tensor>
struct FoldGradients {
  Tensor weight;
  std::vector<detail::ComputeOf<Tensor>> gamma, beta, mean, variance, bias;
};

namespace detail {
namespace FAKEQUANT_ABI {

struct FoldForward : Formula {
  enum Param { kFactor, kParams };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(kY, io.input(kX) * io.param(kFactor));
  }
};

struct FoldBackward : Formula {
  enum Input { kWeight, kFoldedGradient, kInputs };
  enum Param { kFactor, kParams };
  enum Output { kWeightGradient, kOutputs };
  enum Sum { kFactorGradient, kSums };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto gradient = io.input(kFoldedGradient);
    io.add(kFactorGradient, gradient * io.input(kWeight));
    io.output(kWeightGradient, gradient * io.param(kFactor));
  }
};

/// What both directions of a fold share: the checks, and the factors of each channel.
template <class T>
class Fold : public ChannelCall<T> {
 public:
  using V = One<double>;

  Fold(const char* op, const Layout& weight, const FoldParams& params, const Options& options)
      : ChannelCall<T>(op, weight, params.channels.value_or(per_channel(params.axis)), options,
                       "the weight"),
        epsilon_(check_not_negative(op, "epsilon", params.epsilon)),
        gamma_(finite(params.gamma, "gammas")),
        beta_(finite(params.beta, "betas")),
        mean_(finite(params.mean, "means")),
        bias_(params.bias.layout().size() > 0 ? finite(params.bias, "biases") : nullptr),
        variance_(variances(params.variance, "variances")),
        prefolded_(params.prefolded_variance.layout().given
                       ? variances(params.prefolded_variance, "prefolded variances")
                       : nullptr) {}

  ParamOperand<T> weight_factors() {
    return this->param(this->computed([this](std::int64_t i) { return weight_factor(i); }));
  }

  bool is_prefolded() const { return prefolded_ != nullptr; }
  V beta(std::int64_t i) const { return V(beta_[i]); }
  V centred_bias(std::int64_t i) const { return V(bias_ != nullptr ? bias_[i] : 0) - V(mean_[i]); }
  V deviation(std::int64_t i) const { return deviation_of(variance_[i]); }
  V factor(std::int64_t i) const { return V(gamma_[i]) / deviation(i); }
  V weight_factor(std::int64_t i) const {
    return is_prefolded() ? deviation_of(prefolded_[i]) / deviation(i) : factor(i);
  }

 private:
  V deviation_of(T variance) const {
    return V(exact::square_root((V(variance) + V(epsilon_)).value));
  }

  const T* finite(const AnyView& array, const char* name) {
    return check_finite(this->op(), this->read(array, name), this->groups(), name);
  }

  const T* variances(const AnyView& array, const char* name) {
    const T* values = finite(array, name);
    for (std::int64_t i = 0; i < this->groups(); ++i) {
      if (values[i] < 0 || (values[i] == 0 && epsilon_ == 0)) {
        fail(this->op(), {name, " must be positive, or zero with a positive epsilon, but number ",
                          i, " is ", values[i]});
      }
    }
    return values;
  }

  double epsilon_;
  const T* gamma_;
  const T* beta_;
  const T* mean_;
  const T* bias_;
  const T* variance_;
  const T* prefolded_;
};

}  // namespace FAKEQUANT_ABI

template <class T>
FAKEQUANT_BOUNDARY void fold_op(const Layout& weight, const FoldParams& params,
                                const Layout& folded_weight, const Layout& folded_bias,
                                const Options& options) {
  Fold<T> fold("fold_batch_norm", weight, params, options);
  const auto folded = fold.output(folded_weight, "the folded weight");
  fold.expect(folded_bias, "folded biases");
  fold.run(FoldForward(), fold.weight_factors(), folded);
  fold.write(folded_bias,
             [&](std::int64_t i) { return fold.beta(i) + fold.centred_bias(i) * fold.factor(i); });
}
FAKEQUANT_PREBUILT_OP(fold_op);

template <class T>
FAKEQUANT_BOUNDARY void fold_backward_op(const Layout& d_weight, const AnyView& d_bias,
                                         const Layout& weight, const FoldParams& params,
                                         const FoldGradientBuffers& gradients,
                                         const Options& options) {
  using V = One<double>;
  Fold<T> fold("fold_batch_norm_backward", weight, params, options);
  const auto upstream = fold.input(d_weight, "the folded weight's gradient");
  const T* given = d_bias.layout().given ? fold.read(d_bias, "folded bias gradients") : nullptr;
  const auto target = fold.gradient(gradients.weight, "the weight's gradient");
  fold.expect(gradients.gamma.layout(), "gamma gradients");
  fold.expect(gradients.beta.layout(), "beta gradients");
  fold.expect(gradients.bias.layout(), "bias gradients");
  fold.expect(gradients.mean.layout(), "mean gradients");
  fold.expect(gradients.variance.layout(), "variance gradients");
  const Results results = fold.run(FoldBackward(), upstream, fold.weight_factors(), target);
  const double* d_weight_factor = results.sums[FoldBackward::kFactorGradient];

  const auto d_beta = [&](std::int64_t i) { return V(given != nullptr ? given[i] : 0); };
  const auto d_centred = [&](std::int64_t i) { return d_beta(i) * fold.factor(i); };
  fold.write(gradients.beta, d_beta);
  fold.write(gradients.bias, d_centred);
  fold.write(gradients.mean, [&](std::int64_t i) { return V(0) - d_centred(i); });
  fold.write(gradients.gamma, [&](std::int64_t i) {
    const V through_weight(fold.is_prefolded() ? 0 : d_weight_factor[i]);
    return (through_weight + d_beta(i) * fold.centred_bias(i)) / fold.deviation(i);
  });
  fold.write(gradients.variance, [&](std::int64_t i) {
    const V scaled =
        V(d_weight_factor[i]) * fold.weight_factor(i) + d_centred(i) * fold.centred_bias(i);
    return scaled / (V(-2) * fold.deviation(i) * fold.deviation(i));
  });
}
FAKEQUANT_PREBUILT_OP(fold_backward_op);

}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// The weight and bias of one layer that does what a layer and its batch norm do.
/// `folded_weight` may be `weight`, and `folded_bias` may be `{}`.
template <class W>
void fold_batch_norm(const W& weight, const FoldParams& params, const AnyOutput& folded_weight,
                     const AnyOutput& folded_bias, const Options& options = {}) {
  detail::fold_op<detail::RealOf<W>>(AnyView(weight), params, folded_weight, folded_bias, options);
}

/// The same, into new arrays.
template <class W>
Folded<detail::Owning<W>> fold_batch_norm(const W& weight, const FoldParams& params,
                                          const Options& options = {}) {
  const AnyView input(weight);
  Folded<detail::Owning<W>> result{detail::make_like<W>(input.shape()),
                                   detail::gradient_for<W>(params.gamma)};
  detail::fold_op<detail::RealOf<W>>(input, params, detail::Layout(result.weight),
                                     detail::Layout(result.bias), options);
  return result;
}

/// From the gradients of the folded weight and bias. `d_bias` is `{}` if the bias was not used.
template <class W>
void fold_batch_norm_backward(const AnyView& d_weight, const AnyView& d_bias, const W& weight,
                              const FoldParams& params, const FoldGradientBuffers& gradients,
                              const Options& options = {}) {
  detail::fold_backward_op<detail::RealOf<W>>(d_weight, d_bias, AnyView(weight), params, gradients,
                                              options);
}

/// The same, into new arrays.
template <class W>
FoldGradients<detail::Owning<W>> fold_batch_norm_backward(const AnyView& d_weight,
                                                          const AnyView& d_bias, const W& weight,
                                                          const FoldParams& params,
                                                          const Options& options = {}) {
  const AnyView input(weight);
  const auto zeros = detail::gradient_for<W>(params.gamma);
  FoldGradients<detail::Owning<W>> result{
      detail::make_like<W>(input.shape()), zeros, zeros, zeros, zeros, zeros};
  detail::fold_backward_op<detail::RealOf<W>>(
      d_weight, d_bias, input, params,
      {result.weight, result.gamma, result.beta, result.mean, result.variance, result.bias},
      options);
  return result;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
