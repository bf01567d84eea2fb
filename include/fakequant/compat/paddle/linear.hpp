// Paddle's quantize_linear and dequantize_linear. They have no zero point: Paddle ignores its own.
#pragma once

#include <cstdint>
#include <vector>

#include "fakequant/compat/paddle/call.hpp"

namespace fakequant {
namespace compat::paddle {

struct LinearAttributes {
  int quant_axis = 0;       ///< -1 for one scale
  std::int64_t qmax = 127;  ///< with ties to even, 448 means E4M3FN and 57344 means E5M2
  RoundType round_type = RoundType::ties_to_even;
  bool is_test = true;
  bool only_observer = false;  ///< copies x
};

/// What `quantize_linear` keeps in training. Only the per-tensor form has an average.
struct LinearState {
  std::vector<float> scale = {};
  float accum = 0;
  float state = 0;
};

}  // namespace compat::paddle

namespace detail {

using compat::paddle::LinearAttributes;

FAKEQUANT_TAGGED inline Granularity paddle_granularity(const LinearAttributes& attributes) {
  return attributes.quant_axis < 0 ? per_tensor() : per_channel(attributes.quant_axis);
}

FAKEQUANT_TAGGED inline PaddleOutput paddle_output(const LinearAttributes& attributes) {
  return attributes.only_observer ? PaddleOutput::copy : PaddleOutput::levels;
}

template <class T>
FAKEQUANT_BOUNDARY void paddle_quantize_linear(const Layout& x, const Layout& scale,
                                               const Layout& y, const LinearAttributes& attributes,
                                               const Options& options) {
  constexpr const char* kOp = "quantize_linear";
  if (!attributes.is_test) fail(kOp, {"training updates the scale, and so needs a LinearState"});
  const PaddleLevels levels = paddle_levels(kOp, attributes.qmax, attributes.round_type);
  PaddleCall<T> call(kOp, x, paddle_granularity(attributes), y, options);
  call.quantize(call.group_values(scale, "scales"), levels, paddle_output(attributes));
}
FAKEQUANT_PREBUILT_OP(paddle_quantize_linear);

template <class T>
FAKEQUANT_BOUNDARY void paddle_train_linear(const Layout& x, compat::paddle::LinearState& state,
                                            const Layout& y, const LinearAttributes& attributes,
                                            const Options& options) {
  constexpr const char* kOp = "quantize_linear";
  if (attributes.is_test)
    return paddle_quantize_linear<T>(x, Layout(state.scale), y, attributes, options);
  const PaddleLevels levels = paddle_levels(kOp, attributes.qmax, attributes.round_type);
  PaddleCall<T> call(kOp, x, paddle_granularity(attributes), y, options);
  if (call.empty()) return;
  if (attributes.quant_axis >= 0) {
    const T* thresholds = call.abs_max();
    call.quantize(thresholds, levels, paddle_output(attributes));
    state.scale.assign(thresholds, thresholds + call.groups());
    return;
  }
  compat::paddle::MovingAverage average{0, state.accum, state.state};
  call.quantize_with_average(average, 0.9F, levels, paddle_output(attributes));
  state.scale.assign(1, average.scale);
  state.accum = average.accum;
  state.state = average.state;
}
FAKEQUANT_PREBUILT_OP(paddle_train_linear);

template <class T>
FAKEQUANT_BOUNDARY void paddle_dequantize_linear(const Layout& x, const Layout& scale,
                                                 const Layout& y,
                                                 const LinearAttributes& attributes,
                                                 const Options& options) {
  constexpr const char* kOp = "dequantize_linear";
  const PaddleLevels levels = paddle_levels(kOp, attributes.qmax, attributes.round_type);
  PaddleCall<T> call(kOp, x, paddle_granularity(attributes), y, options);
  const T* thresholds = call.group_values(scale, "scales");
  if (attributes.only_observer) return call.quantize(thresholds, levels, PaddleOutput::copy);
  call.dequantize(thresholds, static_cast<T>(levels.bound));
}
FAKEQUANT_PREBUILT_OP(paddle_dequantize_linear);

}  // namespace detail

namespace compat::paddle {
inline namespace FAKEQUANT_ABI {

/// Writes the levels under the given thresholds.
template <class X>
void quantize_linear(const X& x, const AnyView& scale, const AnyOutput& y,
                     const LinearAttributes& attributes = {}, const Options& options = {}) {
  detail::paddle_quantize_linear<detail::RealOf<X>>(AnyView(x), scale, y, attributes, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> quantize_linear(const X& x, const AnyView& scale,
                                  const LinearAttributes& attributes = {},
                                  const Options& options = {}) {
  return detail::filled_like(
      x, [&](const auto& in, auto& y) { quantize_linear(in, scale, y, attributes, options); });
}

/// Unless `is_test`, first sets the thresholds: per tensor to a moving average at the rate 0.9, and
/// per channel to this batch's largest magnitudes.
template <class X>
void quantize_linear(const X& x, LinearState& state, const AnyOutput& y,
                     const LinearAttributes& attributes = {}, const Options& options = {}) {
  detail::paddle_train_linear<detail::RealOf<X>>(AnyView(x), state, y, attributes, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> quantize_linear(const X& x, LinearState& state,
                                  const LinearAttributes& attributes = {},
                                  const Options& options = {}) {
  return detail::filled_like(
      x, [&](const auto& in, auto& y) { quantize_linear(in, state, y, attributes, options); });
}

/// y = x * scale / qmax. The levels x are floats or integers.
template <class X, class Y, class = detail::Writable<Y>>
void dequantize_linear(const X& x, const AnyView& scale, Y&& y,
                       const LinearAttributes& attributes = {}, const Options& options = {}) {
  detail::paddle_dequantize_linear<detail::RealOf<Y>>(AnyView(x), scale, AnyOutput(y), attributes,
                                                      options);
}

/// The same, into a new tensor of `Real`.
template <class Real = float, class X>
detail::Owning<X, Real> dequantize_linear(const X& x, const AnyView& scale,
                                          const LinearAttributes& attributes = {},
                                          const Options& options = {}) {
  return detail::filled_like<Real>(
      x, [&](const auto& in, auto& y) { dequantize_linear(in, scale, y, attributes, options); });
}

}  // namespace FAKEQUANT_ABI
}  // namespace compat::paddle
}  // namespace fakequant
