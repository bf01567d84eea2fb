// A convolution or dense layer in a runtime's integers. The product itself is the caller's.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "fakequant/integer/accumulator.hpp"
#include "fakequant/integer/layer.hpp"

namespace fakequant {

struct ProductSettings {
  /// Where the output channels lie in a weight that has one scale. Otherwise its scheme says so.
  Granularity channels = per_channel(0);
  /// Of the bias and the accumulator: 32 or 64. By default 32, or 64 for an input of over 8 bits.
  std::optional<int> bias_bits = {};
  /// Whether a scale is doubled until the bias and the sums fit. If not, that is an error.
  bool widen_scales = true;
};

/// A step calls `levels`, multiplies those, and calls `forward` on the sums. Its backward calls
/// `backward`, takes that through the product, and calls `levels_backward`. Where the input or the
/// weight is not quantized, the levels are the values themselves.
class IntegerProduct : public detail::IntegerLayer {
 public:
  /// `name` is for messages.
  FAKEQUANT_LAZY IntegerProduct(std::string name, const IntegerRuntime& runtime, LayerKind kind,
                                FusedActivation activation = FusedActivation::none,
                                const ProductSettings& settings = {})
      : IntegerLayer(std::move(name), runtime, kind, {LayerKind::conv, LayerKind::dense},
                     activation),
        settings_(settings) {
    detail::check_granularity(op(), settings.channels);
  }

  /// Runs the weight's quantizer, and writes `code - zero point` of the fake-quantized x and of the
  /// weight. `x_context` is the context that gave x. The bias may be `{}`.
  template <class Quantizer, class Weight>
  FAKEQUANT_TAGGED void levels(const AnyView& x, const Context& x_context,
                               Quantizer& weight_quantizer, const Weight& weight,
                               const AnyView& bias, const AnyOutput& x_out,
                               const AnyOutput& weight_out, const Options& options = {}) {
    static_assert(std::is_same_v<detail::RealOf<Weight>, float>,
                  "fakequant: an integer layer takes weights of float, half or bfloat16");
    const AnyView raw(weight);
    const Granularity& own = weight_quantizer.scheme().granularity;
    const Granularity channels = own.kind == GranularityKind::tensor ? settings_.channels : own;
    has_levels_ = filled_ = false;
    detail::plain_accumulator_op(op(), raw.shape(), channels, bias, sums_);
    const View<float> quantized = weight_.like(raw);
    weight_quantizer.forward(detail::typed_view<detail::ElementOf<Weight>>(raw), quantized,
                             weight_context_, options);
    in_integers_ = x_context.quantized() && weight_context_.quantized();
    if (in_integers_) {
      input_ = x_context.qparams();
      fit_accumulator(channels, bias, options);
      check_no_nan(detail::levels_op<float>(op(), x, input_, x_out, false, options));
      detail::levels_op<float>(op(), detail::Layout(quantized), sums_.weight, weight_out, false,
                               options);
    } else {
      detail::unscale_op(op(), x, "x", nullptr, detail::target_of(x_out.layout()),
                         "the levels of a layer in floats", false, options);
      detail::unscale_op(op(), detail::Layout(quantized), "the weight", nullptr,
                         detail::target_of(weight_out.layout()), "the levels of a layer in floats",
                         false, options);
    }
    has_levels_ = true;
  }

  /// From the sums of the products of those levels, as float, double, int32 or int64. It adds the
  /// bias, runs the output's quantizer, and writes the values of the runtime's codes to y.
  template <class Quantizer>
  FAKEQUANT_TAGGED void forward(Quantizer& quantizer, const AnyView& sums, int channel_axis,
                                const AnyOutput& y, const Options& options = {}) {
    check_has_levels();
    if (in_integers_) check_holds_sums(sums.layout().type);
    filled_ = false;
    const std::int64_t impossible = detail::real_of_sums_op(
        op(), sums, channel_axis,
        {sums_.bias_levels, sums_.step.data(), in_integers_ ? sums_.largest_sum.data() : nullptr},
        activation_, detail::Layout(real_.like(sums)), options);
    if (impossible > 0) {
      detail::fail(op(),
                   {impossible, " of the sums are not whole, or larger than the weight allows; ",
                    "multiply the levels that levels() wrote, and add no bias"});
    }
    axis_ = channel_axis;
    finish(quantizer, in_integers_, y, options, [&](const detail::Layout& codes, const QParams& q) {
      const detail::KnownSums known{sums_.bias, plan(q)};
      detail::requantize_op(op(), rescaling_, sums, axis_, &known, codes, options);
      return rescaling_.clipped;
    });
  }

  /// The gradients of the sums and of the bias. The quantizer adds to its own.
  template <class Quantizer>
  FAKEQUANT_TAGGED void backward(Quantizer& quantizer, const AnyView& dy, const Gradient& d_sums,
                                 const Gradient& d_bias = {}, const Options& options = {}) {
    check_backward(dy);
    const auto run = [&](const detail::Layout& gradient, bool only_checks) {
      detail::real_of_sums_backward_op(op(), gradient, detail::Layout(real_.view()), axis_,
                                       sums_.step.data(), activation_, d_sums, d_bias, only_checks,
                                       options);
    };
    run(detail::Layout(spare_.view()), true);
    run(real_gradient(quantizer, dy, options), false);
  }

  /// From the gradients of the levels to those of x and the weight. `d_x_levels` may be `{}` if dx
  /// is.
  template <class Quantizer, class Weight>
  FAKEQUANT_TAGGED void levels_backward(const AnyView& d_x_levels, const AnyView& d_weight_levels,
                                        Quantizer& weight_quantizer, const Weight& weight,
                                        const Gradient& dx, const Gradient& d_weight,
                                        const Options& options = {}) {
    check_has_levels();
    const auto to_x = [&](bool only_checks) {
      detail::unscale_op(op(), d_x_levels, "the gradient of x's levels",
                         in_integers_ ? &input_ : nullptr, detail::target_of(dx), "dx", only_checks,
                         options);
    };
    to_x(true);
    const detail::Layout unscaled(d_weight_.like(detail::Layout(weight_.view())));
    detail::unscale_op(op(), d_weight_levels, "its levels' gradient",
                       in_integers_ ? &sums_.weight : nullptr, detail::target_of(unscaled),
                       "the weight", false, options);
    weight_quantizer.backward(d_weight_.view(), weight, weight_context_, d_weight, options);
    to_x(false);
  }

  /// What to deploy, after `levels` in integers. These scales are the widened ones.
  FAKEQUANT_LAZY const QParams& weight_qparams() const { return integers().weight; }

  /// The weight's codes, in an integer type that holds them.
  FAKEQUANT_LAZY void weight_codes(const AnyOutput& codes) const {
    detail::levels_op<float>(op(), detail::Layout(weight_.view()), weight_qparams(), codes, true,
                             {});
  }

  /// The bias, in steps of the input's scale times the weight's.
  FAKEQUANT_LAZY Span<const std::int64_t> bias_codes() const { return integers().bias; }

 private:
  FAKEQUANT_LAZY void check_has_levels() const {
    if (!has_levels_) detail::misuse(op(), {"call levels() first"});
  }

  FAKEQUANT_LAZY const detail::Accumulator& integers() const {
    check_has_levels();
    if (!in_integers_) detail::misuse(op(), {"its input and its weight were not both quantized"});
    return sums_;
  }

  FAKEQUANT_LAZY void fit_accumulator(const Granularity& channels, const detail::Layout& bias,
                                      const Options& options) {
    const QParams& q = weight_context_.qparams();
    const int bits = runtime_.product_kernel(op(), kind_, input_, q, settings_.bias_bits).bias_bits;
    detail::accumulator_op(op(), detail::Layout(weight_.view()), q, channels, bias, input_,
                           {bits, settings_.widen_scales}, sums_, options);
    if (sums_.above_64 > 0 && runtime_.saturates_pairs(kind_, input_, q)) {
      detail::fail(op(), {"without VNNI, ", runtime_.name(), " saturates pairs of unsigned inputs ",
                          "times signed weights beyond 64, and this has ", sums_.above_64,
                          " such weights; use its weight_scheme(), or int[-64,64]"});
    }
  }

  FAKEQUANT_LAZY void check_holds_sums(detail::ElementType type) const {
    using detail::ElementType;
    const bool is_float = type == ElementType::float32;
    if (!is_float && type != ElementType::float64 && type != ElementType::int32 &&
        type != ElementType::int64)
      detail::fail(
          op(), {"the sums must be float, double, int32 or int64, got ", detail::info(type).name});
    if (sums_.largest <= (is_float ? 0x1p24 : type == ElementType::int32 ? INT32_MAX : 0x1p53))
      return;
    detail::fail(op(), {"with these weights a sum can reach ", sums_.largest, ", and ",
                        detail::info(type).name, " is exact only to ",
                        is_float ? "2^24" : "2^31 - 1", "; multiply the levels as double",
                        sums_.largest <= INT32_MAX ? ", int32" : "", " or int64"});
  }

  /// Chooses the multipliers, and returns whether each sum and its bias fit int32.
  FAKEQUANT_LAZY bool plan(const QParams& output) {
    const std::int64_t terms =
        weight_.shape().elements() / static_cast<std::int64_t>(sums_.bias.size());
    const Requantization rounding = runtime_.requantization(name_, kind_, input_, sums_.weight,
                                                            output, terms, settings_.bias_bits);
    detail::plan_rescaling(op(), input_, sums_.weight, output, rounding, activation_, rescaling_);
    const bool shifts = !runtime_.is_any() && !detail::info(rounding).is_float();
    bool fits = true;
    for (std::size_t i = 0; i < sums_.bias.size(); ++i) {
      const int exponent = rescaling_.channels[rescaling_.channels.size() == 1 ? 0 : i].exponent;
      const double total = sums_.largest_total[i];
      fits = fits && total <= INT32_MAX;
      if (shifts && total >= detail::power_of_two<double>(31 - exponent)) {
        detail::fail(
            op(), {"in channel ", i, ", ", runtime_.name(), " overflows when it scales a sum of ",
                   total, " by 2^", exponent, "; widen the output's range"});
      }
    }
    return fits;
  }

  ProductSettings settings_;
  Context weight_context_;
  detail::Kept<float> weight_;
  detail::Kept<float> d_weight_;
  QParams input_;
  detail::Accumulator sums_;
  detail::Rescaling rescaling_;
  int axis_ = 0;
  bool has_levels_ = false;
  bool in_integers_ = false;
};

}  // namespace fakequant
