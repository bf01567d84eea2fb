// Fake quantization with parameters that come from the tensor itself. They get no gradient.
#pragma once

#include <utility>

#include "fakequant/ops/fake_quant.hpp"

namespace fakequant {

/// What a dynamic op can write besides y. Each may be left out.
struct DynamicBuffers {
  AnyOutput scale = {};
  AnyOutput zero_point = {};
  AnyOutput tensor_scale = {};
  SteMask mask = SteMask();
};

/// A dynamic op's result, and the parameters that it used.
template <class Tensor>
struct DynamicResult {
  Tensor y;
  QParams qparams;
};

/// The caller's moving average of each group's largest magnitude. Start it at zero: the first
/// value that is not zero replaces that. A decay of 1 leaves a started average as it is.
struct MovingAbsMax {
  AnyOutput abs_max;
  double decay = 0.9;
};

namespace detail {

/// Checks where a dynamic op is to write its parameters and its mask.
template <class AnyCall>
FAKEQUANT_TAGGED FitTargets check_dynamic(AnyCall& call, const Scheme& scheme,
                                          const DynamicBuffers& buffers, QParams* qparams) {
  const Layout& zero_point = buffers.zero_point.layout();
  const Layout& tensor_scale = buffers.tensor_scale.layout();
  call.group_output(buffers.scale.layout(), "scales");
  call.group_output(zero_point, "zero points");
  call.other_output(tensor_scale, "the tensor scale");
  check_float_or_double(call.op(), buffers.scale.layout(), "scales");
  check_float_or_double(call.op(), tensor_scale, "the tensor scale");
  if (has_offset(scheme)) {
    check_float_or_double(call.op(), zero_point, "offsets");
  } else if (is_real(zero_point.type)) {
    check_float_or_double(call.op(), zero_point, "zero points that are not integers");
  } else {
    check_holds(call.op(), zero_point, "zero points", scheme.format.codes());
  }
  if (tensor_scale.given && tensor_scale.size() != 1) {
    fail(call.op(), {"the tensor scale is 1 value, got room for ", tensor_scale.size()});
  }
  if (buffers.mask.data() != nullptr) call.use_mask(buffers.mask, Footprint::kWrite);
  return {&buffers.scale.layout(), &zero_point, &tensor_scale, qparams};
}

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void dynamic_qparams_op(const Layout& x, const Scheme& scheme,
                                           const DynamicBuffers& buffers, QParams* qparams,
                                           const Where& options) {
  constexpr const char* kOp = "dynamic_qparams";
  CallOn<T, Where> call(kOp, x, check_scheme(kOp, scheme).granularity, options);
  if (buffers.mask.data() != nullptr) fail(kOp, {"it does not quantize, and so saves no mask"});
  call.fit_into(scheme, check_dynamic(call, scheme, buffers, qparams));
}
FAKEQUANT_PREBUILT_OP(dynamic_qparams_op);

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void dynamic_op(const Layout& x, const Scheme& scheme, const Layout& y,
                                   const DynamicBuffers& buffers, QParams* qparams,
                                   const Where& options) {
  constexpr const char* kOp = "dynamic_fake_quant";
  CallOn<T, Where> call(kOp, x, check_scheme(kOp, scheme).granularity, options);
  call.use_rounding(scheme.rounding);
  const auto y_out = call.output(y, "y");
  const FitTargets targets = check_dynamic(call, scheme, buffers, qparams);
  if (options.ste != Ste::clipped) call.let_all_pass();
  call.template run_dynamic<FakeQuantForward<T>>(scheme, targets, y_out);
}
FAKEQUANT_PREBUILT_OP(dynamic_op);

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void dynamic_backward_op(const Layout& dy, const Layout& x, const Scheme& scheme,
                                            const Gradient& dx, const Where& options) {
  constexpr const char* kOp = "dynamic_fake_quant_backward";
  CallOn<T, Where> call(kOp, x, check_scheme(kOp, scheme).granularity, options);
  const auto dy_in = call.input(dy, "dy");
  const auto dx_out = call.gradient(dx, "dx");
  if (options.ste != Ste::clipped) return pass_op<T>(kOp, dy, nullptr, dx, options);
  call.use_rounding(scheme.rounding);
  call.template run_dynamic<ClippedBackward<T>>(scheme, {}, dy_in, dx_out);
}
FAKEQUANT_PREBUILT_OP(dynamic_backward_op);

/// Moves the averages, and runs the forward with the parameters that they give.
template <class T>
FAKEQUANT_TAGGED void follow_abs_max(Call<T>& call, const Scheme& scheme, const MovingAbsMax& state,
                                     const FitTargets& targets, const OutputOperand& y) {
  const Layout& held = state.abs_max.layout();
  const double* before = read_values<double>(held, call.arena());
  const Ranges<T> ranges = call.ranges();
  auto* most = call.template room<double>();
  auto* least = call.template room<double>();
  for (std::int64_t i = 0; i < call.groups(); ++i) {
    if (!is_finite(before[i]) || before[i] < 0) {
      fail(call.op(), {"average ", i, " must be finite and not negative, got ", before[i]});
    }
  }
  const bool narrows = held.type == ElementType::float32;
  const double decay = state.decay;
  for_lanes<double>(call.groups(), [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
    using V = decltype(zeros);
    const Range<V> now{V::load(ranges.least + i), V::load(ranges.most + i)};
    const V moved = average_abs_max(V::load(before + i), now, V(decay));
    const V kept = narrows ? range_ends(moved) : moved;
    kept.store(most + i);
    (kept * V(-1)).store(least + i);
  });
  const Fitted fitted = fit_scheme(scheme, least, most, call.groups(), call.arena());
  call.run_forward(call.params(scheme, fitted), y);
  call.deliver(scheme, fitted, targets);
  write_values(most, held, call.arena());  // last, so that a failure leaves the averages alone
}

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void moving_abs_max_op(const Layout& x, const Scheme& scheme,
                                          const MovingAbsMax& state, const Layout& y,
                                          const DynamicBuffers& buffers, QParams* qparams,
                                          const Where& options) {
  constexpr const char* kOp = "moving_abs_max_fake_quant";
  const Layout& held = state.abs_max.layout();
  CallOn<T, Where> call(kOp, x, check_positive_scheme(kOp, scheme).granularity, options);
  if (scheme.symmetry != Symmetry::symmetric) {
    fail(kOp, {"an abs-max needs a symmetric scheme; use MovingAverageObserver for an affine one"});
  }
  if (!held.given) fail(kOp, {"the averages are missing"});
  check_decay(kOp, state.decay);
  call.use_rounding(scheme.rounding);
  const auto y_out = call.output(y, "y");
  const FitTargets targets = check_dynamic(call, scheme, buffers, qparams);
  check_float_or_double(kOp, held, "averages");
  if (!call.empty()) call.group_output(held, "averages");
  if (held.size() == call.groups()) follow_abs_max(call, scheme, state, targets, y_out);
}
FAKEQUANT_PREBUILT_OP(moving_abs_max_op);

}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// The parameters that fit each group's finite values.
template <class X>
QParams dynamic_qparams(const X& x, const Scheme& scheme, const Options& options = {}) {
  QParams q;
  detail::dynamic_qparams_op<detail::RealOf<X>>(AnyView(x), scheme, {}, &q, options);
  return q;
}

/// `fake_quant` with `dynamic_qparams`; in one pass over memory where the groups are small.
template <class X>
void dynamic_fake_quant(const X& x, const Scheme& scheme, const AnyOutput& y,
                        const DynamicBuffers& buffers, const Options& options = {}) {
  detail::dynamic_op<detail::RealOf<X>>(AnyView(x), scheme, y, buffers, nullptr, options);
}

/// The same, without the parameters.
template <class X>
void dynamic_fake_quant(const X& x, const Scheme& scheme, const AnyOutput& y,
                        const Options& options = {}) {
  dynamic_fake_quant(x, scheme, y, DynamicBuffers(), options);
}

/// The same, into a new tensor.
template <class X>
DynamicResult<detail::Owning<X>> dynamic_fake_quant(const X& x, const Scheme& scheme,
                                                    const Options& options = {}) {
  QParams q;
  auto y = detail::filled_like(x, [&](const auto& in, auto& out) {
    detail::dynamic_op<detail::RealOf<X>>(AnyView(in), scheme, AnyOutput(out), {}, &q, options);
  });
  return {std::move(y), std::move(q)};
}

/// dx = dy. With `Ste::clipped`, it is `fake_quant_backward` with `dynamic_qparams`.
template <class X>
void dynamic_fake_quant_backward(const AnyView& dy, const X& x, const Scheme& scheme,
                                 const Gradient& dx, const Options& options = {}) {
  detail::dynamic_backward_op<detail::RealOf<X>>(dy, AnyView(x), scheme, dx, options);
}

/// The same, into a new tensor like x.
template <class X>
detail::Owning<X> dynamic_fake_quant_backward(const AnyView& dy, const X& x, const Scheme& scheme,
                                              const Options& options = {}) {
  return detail::filled_like(x, [&](const auto& in, auto& dx) {
    dynamic_fake_quant_backward(dy, in, scheme, dx, options);
  });
}

/// Moves the averages toward x's, then fake-quantizes x with them. Its backward is
/// `fake_quant_backward`, with the mask or the parameters from `buffers`.
template <class X>
void moving_abs_max_fake_quant(const X& x, const Scheme& scheme, const MovingAbsMax& state,
                               const AnyOutput& y, const DynamicBuffers& buffers = {},
                               const Options& options = {}) {
  detail::moving_abs_max_op<detail::RealOf<X>>(AnyView(x), scheme, state, y, buffers, nullptr,
                                               options);
}

/// The same, with no buffers.
template <class X>
void moving_abs_max_fake_quant(const X& x, const Scheme& scheme, const MovingAbsMax& state,
                               const AnyOutput& y, const Options& options) {
  moving_abs_max_fake_quant(x, scheme, state, y, DynamicBuffers(), options);
}

/// The same, into a new tensor.
template <class X>
DynamicResult<detail::Owning<X>> moving_abs_max_fake_quant(const X& x, const Scheme& scheme,
                                                           const MovingAbsMax& state,
                                                           const Options& options = {}) {
  QParams q;
  auto y = detail::filled_like(x, [&](const auto& in, auto& out) {
    detail::moving_abs_max_op<detail::RealOf<X>>(AnyView(in), scheme, state, AnyOutput(out), {}, &q,
                                                 options);
  });
  return {std::move(y), std::move(q)};
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
