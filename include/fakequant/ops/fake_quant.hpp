// Fake quantization with given parameters, and its straight-through gradient.
#pragma once

#include "fakequant/ops/op.hpp"

namespace fakequant {
namespace detail {

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void fake_quant_op(const Layout& x, const AnyQParams& q, const Layout& y,
                                      const SteMask* mask, const Where& options,
                                      const char* op = "fake_quant",
                                      Overflow overflow = Overflow::saturate) {
  CallOn<T, Where> call(op, x, q.scheme().granularity, options);
  const auto group = call.params(q);
  call.use_rounding(q.scheme().rounding);
  const auto y_out = call.output(y, "y");
  if (mask != nullptr) call.use_mask(*mask, Footprint::kWrite);
  call.run_forward(group, y_out, overflow);
}
FAKEQUANT_PREBUILT_OP(fake_quant_op);

/// Copies x. As the forward of a quantizer that is switched off, it also counts what is not finite.
template <class T>
FAKEQUANT_BOUNDARY void copy_op(const char* op, const Layout& x, const Layout& y, bool is_forward,
                                const Options& options) {
  Call<T> call(op, x, per_tensor(), options);
  if (is_forward) call.count_non_finite();
  call.run(Copy(), call.output(y, "y"));
}
FAKEQUANT_PREBUILT_OP(copy_op);

/// Copies dy, or the part of it that a mask lets through.
template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void pass_op(const char* op, const Layout& dy, const SteMask* mask,
                                const Gradient& dx, const Where& options) {
  const Shape order = mask != nullptr ? mask_order(op, *mask, dy, options) : memory_order(dy);
  CallOn<T, Where> call(op, dy, per_tensor(), options, "dy", &order);
  const auto dx_out = call.gradient(dx, "dx");
  if (mask != nullptr && options.ste != Ste::identity) call.use_mask(*mask, Footprint::kRead);
  call.run(Copy(), dx_out);
}
FAKEQUANT_PREBUILT_OP(pass_op);

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void fake_quant_backward_op(const Layout& dy, const Layout& x,
                                               const AnyQParams& q, const Gradient& dx,
                                               const Where& options,
                                               const char* op = "fake_quant_backward") {
  // If only x lies in another order, it is the only one to be transposed.
  const bool outvoted = dy.shape == x.shape && dy.strides == dx.layout().strides;
  const Shape order = memory_order(outvoted ? dy : x);
  CallOn<T, Where> call(op, x, q.scheme().granularity, options, "x", &order);
  const auto group = call.params(q);
  const auto dy_in = call.input(dy, "dy");
  const auto dx_out = call.gradient(dx, "dx");
  if (options.ste == Ste::identity) return pass_op<T>(op, dy, nullptr, dx, options);
  call.use_rounding(q.scheme().rounding);
  call.run(ClippedBackward<T>(group.levels), group, dy_in, dx_out);
}
FAKEQUANT_PREBUILT_OP(fake_quant_backward_op);

template <class X>
FAKEQUANT_TAGGED Owning<X> fake_quant_like(const X& x, const AnyQParams& q, const Options& options,
                                           Overflow overflow) {
  return filled_like(x, [&](const auto& in, auto& y) {
    fake_quant_op<RealOf<X>>(Layout(in), q, Layout(y), nullptr, options, "fake_quant", overflow);
  });
}

}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// y = (clamp(round(x / s) + z, qmin, qmax) - z) * s. `y` may be `x`.
template <class X>
void fake_quant(const X& x, const AnyQParams& q, const AnyOutput& y, const Options& options = {}) {
  detail::fake_quant_op<detail::RealOf<X>>(AnyView(x), q, y, nullptr, options);
}

/// The same, and saves in `mask` where the gradient passes.
template <class X>
void fake_quant(const X& x, const AnyQParams& q, const AnyOutput& y, const SteMask& mask,
                const Options& options = {}) {
  detail::fake_quant_op<detail::RealOf<X>>(AnyView(x), q, y, &mask, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> fake_quant(const X& x, const AnyQParams& q, const Options& options = {}) {
  return detail::fake_quant_like(x, q, options, detail::Overflow::saturate);
}

/// dx = dy where x was not clipped, else 0. `dx` may be `dy` or `x`.
template <class X>
void fake_quant_backward(const AnyView& dy, const X& x, const AnyQParams& q, const Gradient& dx,
                         const Options& options = {}) {
  detail::fake_quant_backward_op<detail::RealOf<X>>(dy, AnyView(x), q, dx, options);
}

/// The same, from the mask that forward saved.
template <class Dy>
void fake_quant_backward(const Dy& dy, const SteMask& mask, const Gradient& dx,
                         const Options& options = {}) {
  detail::pass_op<detail::RealOf<Dy>>("fake_quant_backward", AnyView(dy), &mask, dx, options);
}

/// The same, into a new tensor like x.
template <class X>
detail::Owning<X> fake_quant_backward(const AnyView& dy, const X& x, const AnyQParams& q,
                                      const Options& options = {}) {
  return detail::filled_like(
      x, [&](const auto& in, auto& dx) { fake_quant_backward(dy, in, q, dx, options); });
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
