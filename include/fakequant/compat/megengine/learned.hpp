// MegEngine's TQT and LSQ ops.
#pragma once

#include <cstdint>
#include <vector>

#include "fakequant/compat/megengine/broadcast.hpp"
#include "fakequant/ops/lsq.hpp"

namespace fakequant {
namespace compat::megengine {

struct GradientBuffers {
  Gradient inp = {};
  Gradient scale = {};
};

template <class Tensor>
struct Gradients {
  Tensor inp;
  std::vector<detail::ComputeOf<Tensor>> scale;
};

}  // namespace compat::megengine

namespace detail {
inline namespace FAKEQUANT_ABI {

template <class T>
void megengine_forward(const char* op, const Layout& x, const BroadcastParams& given,
                       const Layout& y, const Options& options) {
  const BroadcastParams params = given.against(x);
  LearnedCall<T, BroadcastParams> learned(op, x, params, options);
  FakeQuantForward<T> formula(learned.quantizer());
  // TQT keeps the sign of a zero, unless zero is an end of the range and takes its place.
  if (params.range.qmin == 0 || params.range.qmax == 0) formula.levels.adds_zero_point = true;
  learned.call.output(y, "y");
  run_forward(learned.call, formula, Overflow::infinite);
}

template <class X>
Owning<X> megengine_forward_like(const char* op, const X& x, const BroadcastParams& params,
                                 const Options& options) {
  return filled_like<ElementOf<X>>(x, [&](const Layout& in, auto& y) {
    megengine_forward<RealOf<X>>(op, in, params, Layout(y), options);
  });
}

template <class T>
void megengine_backward(const char* op, const Layout& dy, const Layout& x,
                        const BroadcastParams& given, double scale_grad,
                        const compat::megengine::GradientBuffers& gradients,
                        const Options& options) {
  using V = One<double>;
  const BroadcastParams params = given.against(x);
  LearnedCall<T, BroadcastParams> learned(op, x, params, options);
  const LsqBackward<T> formula(learned.quantizer());
  const V factor(check_gradient_scale(op, scale_grad));
  learned.backward(dy, gradients.inp);
  learned.gradient(gradients.scale, "scale gradients", params.scale);
  const Results results = learned.call.run(formula);
  const bool of_log2 = params.convention == Convention::megengine_tqt;
  learned.write(gradients.scale, [&](std::int64_t i) {
    return V(results.sums[0][i]) * (of_log2 ? V(learned.mapped.scale[i]) * V(kLn2) : factor);
  });
}

template <class X>
compat::megengine::Gradients<Owning<X>> megengine_backward_like(const char* op, const AnyView& dy,
                                                                const X& x,
                                                                const BroadcastParams& params,
                                                                double scale_grad,
                                                                const Options& options) {
  const AnyView input(x);
  compat::megengine::Gradients<Owning<X>> result{make_like<X>(input.shape()),
                                                 gradient_for<X>(params.scale)};
  megengine_backward<RealOf<X>>(op, dy.layout(), input.layout(), params, scale_grad,
                                {result.inp, result.scale}, options);
  return result;
}

}  // namespace FAKEQUANT_ABI
}  // namespace detail

namespace compat::megengine {
inline namespace FAKEQUANT_ABI {

/// y = clamp(round(inp / t), qmin, qmax) * t with t = 2^scale, which is not raised to a power of
/// two.
template <class X>
void tqt_forward(std::int64_t qmin, std::int64_t qmax, const X& inp, const AnyView& scale,
                 const AnyOutput& y, const Options& options = {}) {
  const detail::BroadcastParams params{Convention::megengine_tqt, {qmin, qmax}, scale};
  detail::megengine_forward<detail::RealOf<X>>("tqt_forward", AnyView(inp).layout(), params,
                                               y.layout(), options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> tqt_forward(std::int64_t qmin, std::int64_t qmax, const X& inp,
                              const AnyView& scale, const Options& options = {}) {
  const detail::BroadcastParams params{Convention::megengine_tqt, {qmin, qmax}, scale};
  return detail::megengine_forward_like("tqt_forward", inp, params, options);
}

/// The gradient passes to half a step beyond each end, that point included.
template <class X>
void tqt_backward(std::int64_t qmin, std::int64_t qmax, const AnyView& dy, const X& inp,
                  const AnyView& scale, const GradientBuffers& gradients,
                  const Options& options = {}) {
  const detail::BroadcastParams params{Convention::megengine_tqt, {qmin, qmax}, scale};
  detail::megengine_backward<detail::RealOf<X>>("tqt_backward", dy.layout(), AnyView(inp).layout(),
                                                params, 1, gradients, options);
}

/// The same, into new arrays.
template <class X>
Gradients<detail::Owning<X>> tqt_backward(std::int64_t qmin, std::int64_t qmax, const AnyView& dy,
                                          const X& inp, const AnyView& scale,
                                          const Options& options = {}) {
  const detail::BroadcastParams params{Convention::megengine_tqt, {qmin, qmax}, scale};
  return detail::megengine_backward_like("tqt_backward", dy, inp, params, 1, options);
}

/// y = (round(clamp(inp / s + z, qmin, qmax)) - z) * s, for any float z; 0 if it is left out.
template <class X>
void lsq_forward(std::int64_t qmin, std::int64_t qmax, const X& inp, const AnyView& step_size,
                 const AnyView& zero_point, const AnyOutput& y, const Options& options = {}) {
  const detail::BroadcastParams params{
      Convention::megengine_lsq, {qmin, qmax}, step_size, zero_point};
  detail::megengine_forward<detail::RealOf<X>>("lsq_forward", AnyView(inp).layout(), params,
                                               y.layout(), options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> lsq_forward(std::int64_t qmin, std::int64_t qmax, const X& inp,
                              const AnyView& step_size, const AnyView& zero_point = {},
                              const Options& options = {}) {
  const detail::BroadcastParams params{
      Convention::megengine_lsq, {qmin, qmax}, step_size, zero_point};
  return detail::megengine_forward_like("lsq_forward", inp, params, options);
}

/// The gradient passes where the unrounded level is in range. `scale_grad` multiplies the step's.
template <class X>
void lsq_backward(std::int64_t qmin, std::int64_t qmax, const AnyView& dy, const X& inp,
                  const AnyView& step_size, const AnyView& zero_point, double scale_grad,
                  const GradientBuffers& gradients, const Options& options = {}) {
  const detail::BroadcastParams params{
      Convention::megengine_lsq, {qmin, qmax}, step_size, zero_point};
  detail::megengine_backward<detail::RealOf<X>>("lsq_backward", dy.layout(), AnyView(inp).layout(),
                                                params, scale_grad, gradients, options);
}

/// The same, into new arrays.
template <class X>
Gradients<detail::Owning<X>> lsq_backward(std::int64_t qmin, std::int64_t qmax, const AnyView& dy,
                                          const X& inp, const AnyView& step_size,
                                          const AnyView& zero_point = {}, double scale_grad = 1,
                                          const Options& options = {}) {
  const detail::BroadcastParams params{
      Convention::megengine_lsq, {qmin, qmax}, step_size, zero_point};
  return detail::megengine_backward_like("lsq_backward", dy, inp, params, scale_grad, options);
}

}  // namespace FAKEQUANT_ABI
}  // namespace compat::megengine
}  // namespace fakequant
