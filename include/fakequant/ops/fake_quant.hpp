// Fake quantization with given parameters, and its straight-through gradient.
#pragma once

#include "fakequant/formulas/fake_quant.hpp"
#include "fakequant/ops/call.hpp"

namespace fakequant {
namespace detail {
inline namespace FAKEQUANT_ABI {

/// The last step of a forward, once the call has its parameters and its output.
template <class T>
void run_forward(Call<T>& call, FakeQuantForward<T>& formula,
                 Overflow overflow = Overflow::saturate) {
  call.count_non_finite();
  call.bound(formula.levels, overflow);
  call.run(formula);
}

template <class T>
void fake_quant_op(const Layout& x, const AnyQParams& q, const Layout& y, const SteMask* mask,
                   const Options& options, const char* op = "fake_quant",
                   Overflow overflow = Overflow::saturate) {
  Call<T> call(op, x, q.scheme().granularity, options);
  const LevelMap<T> levels = call.use_params(q);
  call.use_rounding(q.scheme().rounding);
  call.output(y, "y");
  if (mask != nullptr) call.use_mask(*mask, Footprint::kWrite);
  FakeQuantForward<T> formula(levels);  // by now the copy does not wait for their stores
  run_forward(call, formula, overflow);
}

/// The forward of a quantizer that is switched off.
template <class T>
void pass_through_op(const char* op, const Layout& x, const Layout& y, const Options& options) {
  Call<T> call(op, x, per_tensor(), options);
  call.output(y, "y");
  call.count_non_finite();
  call.run(Copy());
}

/// Copies dy, or the part of it that a mask lets through.
template <class T>
void pass_op(const char* op, const Layout& dy, const SteMask* mask, const Gradient& dx,
             const Options& options) {
  const Shape order = mask != nullptr ? mask_order(op, *mask, dy.shape) : memory_order(dy);
  Call<T> call(op, dy, per_tensor(), options, "dy", &order);
  call.output(dx, "dx");
  if (mask != nullptr && options.ste == Ste::clipped) call.use_mask(*mask, Footprint::kRead);
  call.run(Copy());
}

template <class T>
void fake_quant_backward_op(const Layout& dy, const Layout& x, const AnyQParams& q,
                            const Gradient& dx, const Options& options,
                            const char* op = "fake_quant_backward") {
  Call<T> call(op, x, q.scheme().granularity, options);
  const ClippedBackward<T> formula(call.use_params(q));
  call.input(dy, "dy");
  call.output(dx, "dx");
  if (options.ste == Ste::identity) return pass_op<T>(op, dy, nullptr, dx, options);
  call.use_rounding(q.scheme().rounding);
  call.run(formula);
}

/// Calls `fill(x, result)` with a new tensor of x's kind and shape, and returns that tensor.
template <class U, class X, class Fill>
FAKEQUANT_INLINE Owning<X, U> filled_like(const X& x, Fill fill) {
  const AnyView input(x);
  Owning<X, U> result = make_like<X, U>(input.shape());
  fill(input.layout(), result);
  return result;
}

template <class X>
Owning<X> fake_quant_like(const X& x, const AnyQParams& q, const Options& options,
                          Overflow overflow) {
  return filled_like<ElementOf<X>>(x, [&](const Layout& in, auto& y) {
    fake_quant_op<RealOf<X>>(in, q, Layout(y), nullptr, options, "fake_quant", overflow);
  });
}

}  // namespace FAKEQUANT_ABI
}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// y = (clamp(round(x / s) + z, qmin, qmax) - z) * s. `y` may be `x`.
template <class X>
void fake_quant(const X& x, const AnyQParams& q, const AnyOutput& y, const Options& options = {}) {
  detail::fake_quant_op<detail::RealOf<X>>(AnyView(x).layout(), q, y.layout(), nullptr, options);
}

/// The same, and saves in `mask` where the gradient passes.
template <class X>
void fake_quant(const X& x, const AnyQParams& q, const AnyOutput& y, const SteMask& mask,
                const Options& options = {}) {
  detail::fake_quant_op<detail::RealOf<X>>(AnyView(x).layout(), q, y.layout(), &mask, options);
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
  detail::fake_quant_backward_op<detail::RealOf<X>>(dy.layout(), AnyView(x).layout(), q, dx,
                                                    options);
}

/// The same, from the mask that forward saved.
template <class Dy>
void fake_quant_backward(const Dy& dy, const SteMask& mask, const Gradient& dx,
                         const Options& options = {}) {
  detail::pass_op<detail::RealOf<Dy>>("fake_quant_backward", AnyView(dy).layout(), &mask, dx,
                                      options);
}

/// The same, into a new tensor like x.
template <class X>
detail::Owning<X> fake_quant_backward(const AnyView& dy, const X& x, const AnyQParams& q,
                                      const Options& options = {}) {
  return detail::filled_like<detail::ElementOf<X>>(x, [&](const detail::Layout& in, auto& dx) {
    detail::fake_quant_backward_op<detail::RealOf<X>>(dy.layout(), in, q, dx, options);
  });
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
