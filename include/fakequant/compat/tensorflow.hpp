// TensorFlow's fake_quant_with_min_max ops and their gradients.
#pragma once

#include <cstdint>
#include <vector>

#include "fakequant/compat/tensorflow/nudge.hpp"
#include "fakequant/ops/pact.hpp"

namespace fakequant::compat::tensorflow {

struct GradientBuffers {
  Gradient inputs = {}, min = {}, max = {};
};

template <class Tensor>
struct Gradients {
  Tensor inputs;
  std::vector<detail::ComputeOf<Tensor>> min, max;
};

}  // namespace fakequant::compat::tensorflow

namespace fakequant::detail {

template <class T>
FAKEQUANT_BOUNDARY void tensorflow_forward(const Layout& x, const TensorFlowRange& range,
                                           const Layout& y, const Options& options) {
  const Scheme scheme = tensorflow_scheme(range.name(false), range);
  Call<T> call(range.name(false), x, scheme.granularity, options);
  const NudgedRanges<T> nudged({call, range.min}, scheme, range);
  const bool divides = range.op == TensorFlowOp::vars;
  call.count_non_finite();
  call.run(TensorFlowForward{{}, divides}, call.param(nudged.low), call.param(nudged.high),
           call.param(nudged.steps_to_zero), call.param(divides ? nudged.scale : nudged.inverse),
           call.param(nudged.scale), call.output(y, "outputs"));
}
FAKEQUANT_PREBUILT_OP(tensorflow_forward);

template <class T>
FAKEQUANT_BOUNDARY void tensorflow_backward(const Layout& dy, const Layout& x,
                                            const TensorFlowRange& range,
                                            const compat::tensorflow::GradientBuffers& buffers,
                                            const Options& options) {
  const Scheme scheme = tensorflow_scheme(range.name(true), range);
  LearnedCall<T> call(range.name(true), x, scheme.granularity, options);
  const NudgedRanges<T> nudged({call, range.min}, scheme, range);
  const auto dy_in = call.upstream(dy);
  const auto dx = call.gradient(buffers.inputs, "dx");
  call.expect(buffers.min, "min gradients", range.min);
  call.expect(buffers.max, "max gradients", range.max);
  const Results results = call.run(PactBackward{{}, false}, dy_in, call.param(nudged.passes_to),
                                   call.param(nudged.passes_from), dx);
  call.write(buffers.min,
             [&](std::int64_t i) { return Number(results.sums[PactBackward::kBelow][i]); });
  call.write(buffers.max,
             [&](std::int64_t i) { return Number(results.sums[PactBackward::kAbove][i]); });
}
FAKEQUANT_PREBUILT_OP(tensorflow_backward);

/// For one range.
template <class T = float>
FAKEQUANT_BOUNDARY QParams tensorflow_qparams(const TensorFlowRange& range) {
  constexpr const char* kOp = "to_qparams";
  const StandardFloats floats;
  Arena arena;
  const Scheme scheme = tensorflow_scheme(kOp, range);
  const NudgedRanges<T> nudged({kOp, range.min, arena}, scheme, range);
  QParams q;
  QParamsAccess::assign(q, scheme, {1}, nudged.scale, nudged.zero_point);
  return q;
}
FAKEQUANT_PREBUILT(tensorflow_qparams<>);

template <class X>
FAKEQUANT_TAGGED compat::tensorflow::Gradients<Owning<X>> tensorflow_backward_like(
    const AnyView& dy, const X& x, const TensorFlowRange& range, const Options& options) {
  const AnyView input(x);
  compat::tensorflow::Gradients<Owning<X>> result{
      make_like<X>(input.shape()), gradient_for<X>(range.min), gradient_for<X>(range.max)};
  tensorflow_backward<RealOf<X>>(dy, input, range, {result.inputs, result.min, result.max},
                                 options);
  return result;
}

/// Refers to `min` and `max`.
FAKEQUANT_TAGGED inline TensorFlowRange scalar_range(
    TensorFlowOp op, const float& min, const float& max,
    const compat::tensorflow::Attributes& attributes) {
  return {op, Span<const float>(&min, 1), Span<const float>(&max, 1), attributes};
}

}  // namespace fakequant::detail

namespace fakequant::compat::tensorflow {
inline namespace FAKEQUANT_ABI {

/// The nudged range as QParams, with which `fake_quant` is `fake_quant_with_min_max_vars`.
inline QParams qparams(float min, float max, const Attributes& attributes = {}) {
  return detail::tensorflow_qparams(
      detail::scalar_range(detail::TensorFlowOp::vars, min, max, attributes));
}

/// Rounds to a fixed range, which is first nudged so that zero is a level. Ties go up.
template <class X>
void fake_quant_with_min_max_args(const X& inputs, float min, float max, const AnyOutput& outputs,
                                  const Attributes& attributes = {}, const Options& options = {}) {
  const auto range = detail::scalar_range(detail::TensorFlowOp::args, min, max, attributes);
  detail::tensorflow_forward<detail::RealOf<X>>(AnyView(inputs), range, outputs, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> fake_quant_with_min_max_args(const X& inputs, float min = -6, float max = 6,
                                               const Attributes& attributes = {},
                                               const Options& options = {}) {
  return detail::filled_like(inputs, [&](const auto& in, auto& y) {
    fake_quant_with_min_max_args(in, min, max, y, attributes, options);
  });
}

/// The gradient passes within the nudged range, ends included.
template <class X>
void fake_quant_with_min_max_args_gradient(const AnyView& gradients, const X& inputs, float min,
                                           float max, const Gradient& backprops,
                                           const Attributes& attributes = {},
                                           const Options& options = {}) {
  const auto range = detail::scalar_range(detail::TensorFlowOp::args, min, max, attributes);
  detail::tensorflow_backward<detail::RealOf<X>>(gradients, AnyView(inputs), range, {backprops},
                                                 options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> fake_quant_with_min_max_args_gradient(const AnyView& gradients, const X& inputs,
                                                        float min = -6, float max = 6,
                                                        const Attributes& attributes = {},
                                                        const Options& options = {}) {
  const auto range = detail::scalar_range(detail::TensorFlowOp::args, min, max, attributes);
  return detail::tensorflow_backward_like(gradients, inputs, range, options).inputs;
}

/// Rounds to a trained range. A range of [0, 0] gives zeros.
template <class X>
void fake_quant_with_min_max_vars(const X& inputs, float min, float max, const AnyOutput& outputs,
                                  const Attributes& attributes = {}, const Options& options = {}) {
  const auto range = detail::scalar_range(detail::TensorFlowOp::vars, min, max, attributes);
  detail::tensorflow_forward<detail::RealOf<X>>(AnyView(inputs), range, outputs, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> fake_quant_with_min_max_vars(const X& inputs, float min, float max,
                                               const Attributes& attributes = {},
                                               const Options& options = {}) {
  return detail::filled_like(inputs, [&](const auto& in, auto& y) {
    fake_quant_with_min_max_vars(in, min, max, y, attributes, options);
  });
}

/// Each end gets the gradients of the inputs beyond it. A range of [0, 0] passes them all on.
template <class X>
void fake_quant_with_min_max_vars_gradient(const AnyView& gradients, const X& inputs, float min,
                                           float max, const GradientBuffers& backprops,
                                           const Attributes& attributes = {},
                                           const Options& options = {}) {
  const auto range = detail::scalar_range(detail::TensorFlowOp::vars, min, max, attributes);
  detail::tensorflow_backward<detail::RealOf<X>>(gradients, AnyView(inputs), range, backprops,
                                                 options);
}

/// The same, into new arrays.
template <class X>
Gradients<detail::Owning<X>> fake_quant_with_min_max_vars_gradient(
    const AnyView& gradients, const X& inputs, float min, float max,
    const Attributes& attributes = {}, const Options& options = {}) {
  const auto range = detail::scalar_range(detail::TensorFlowOp::vars, min, max, attributes);
  return detail::tensorflow_backward_like(gradients, inputs, range, options);
}

/// Rounds to a trained range for each index along the last axis.
template <class X>
void fake_quant_with_min_max_vars_per_channel(const X& inputs, const AnyView& min,
                                              const AnyView& max, const AnyOutput& outputs,
                                              const Attributes& attributes = {},
                                              const Options& options = {}) {
  const detail::TensorFlowRange range{detail::TensorFlowOp::per_channel, min, max, attributes};
  detail::tensorflow_forward<detail::RealOf<X>>(AnyView(inputs), range, outputs, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> fake_quant_with_min_max_vars_per_channel(const X& inputs, const AnyView& min,
                                                           const AnyView& max,
                                                           const Attributes& attributes = {},
                                                           const Options& options = {}) {
  return detail::filled_like(inputs, [&](const auto& in, auto& y) {
    fake_quant_with_min_max_vars_per_channel(in, min, max, y, attributes, options);
  });
}

/// `fake_quant_with_min_max_vars_gradient` for each channel.
template <class X>
void fake_quant_with_min_max_vars_per_channel_gradient(const AnyView& gradients, const X& inputs,
                                                       const AnyView& min, const AnyView& max,
                                                       const GradientBuffers& backprops,
                                                       const Attributes& attributes = {},
                                                       const Options& options = {}) {
  const detail::TensorFlowRange range{detail::TensorFlowOp::per_channel, min, max, attributes};
  detail::tensorflow_backward<detail::RealOf<X>>(gradients, AnyView(inputs), range, backprops,
                                                 options);
}

/// The same, into new arrays.
template <class X>
Gradients<detail::Owning<X>> fake_quant_with_min_max_vars_per_channel_gradient(
    const AnyView& gradients, const X& inputs, const AnyView& min, const AnyView& max,
    const Attributes& attributes = {}, const Options& options = {}) {
  const detail::TensorFlowRange range{detail::TensorFlowOp::per_channel, min, max, attributes};
  return detail::tensorflow_backward_like(gradients, inputs, range, options);
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::compat::tensorflow
