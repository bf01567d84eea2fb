// MegEngine's TQT and LSQ ops.
#pragma once

#include <cstdint>
#include <vector>

#include "fakequant/compat/megengine/broadcast.hpp"
#include "fakequant/formulas/learned.hpp"

namespace fakequant {
namespace compat::megengine {

struct GradientBuffers {
  Gradient inp = {}, scale = {};
};

template <class Tensor>
struct Gradients {
  Tensor inp;
  std::vector<detail::ComputeOf<Tensor>> scale;
};

}  // namespace compat::megengine

namespace detail {

template <class T>
FAKEQUANT_BOUNDARY void megengine_backward(const char* op, const Layout& dy, const Layout& x,
                                           const BroadcastParams& params, double scale_grad,
                                           const compat::megengine::GradientBuffers& gradients,
                                           const Options& options) {
  using V = One<double>;
  MegEngineCall<T> call(op, x, params, options);
  const V factor(check_gradient_scale(op, scale_grad));
  const auto dy_in = call.upstream(dy);
  const auto dx = call.gradient(gradients.inp, "dx");
  call.expect(gradients.scale, "scale gradients", params.scale);
  call.want_sums(1);
  const double* sums = call.run(LsqBackward<T>(call.group.levels), call.group, dy_in, dx).sums[0];
  const bool of_log2 = params.convention == Convention::megengine_tqt;
  call.write(gradients.scale, [&](std::int64_t i) {
    return V(sums[i]) * (of_log2 ? V(call.steps[i]) * V(kLn2) : factor);
  });
}
FAKEQUANT_PREBUILT_OP(megengine_backward);

template <class X>
FAKEQUANT_TAGGED compat::megengine::Gradients<Owning<X>> megengine_backward_like(
    const char* op, const AnyView& dy, const X& x, const BroadcastParams& params, double scale_grad,
    const Options& options) {
  const AnyView input(x);
  compat::megengine::Gradients<Owning<X>> result{make_like<X>(input.shape()),
                                                 gradient_for<X>(params.scale)};
  megengine_backward<RealOf<X>>(op, dy, input, params, scale_grad, {result.inp, result.scale},
                                options);
  return result;
}

}  // namespace detail

namespace compat::megengine {
inline namespace FAKEQUANT_ABI {

/// y = clamp(round(inp / t), qmin, qmax) * t with t = 2^scale, which is not raised to a power of
/// two.
template <class X>
void tqt_forward(std::int64_t qmin, std::int64_t qmax, const X& inp, const AnyView& scale,
                 const AnyOutput& y, const Options& options = {}) {
  detail::megengine_forward<detail::RealOf<X>>(
      "tqt_forward", AnyView(inp), {Convention::megengine_tqt, {qmin, qmax}, scale}, y, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> tqt_forward(std::int64_t qmin, std::int64_t qmax, const X& inp,
                              const AnyView& scale, const Options& options = {}) {
  return detail::filled_like(
      inp, [&](const auto& in, auto& y) { tqt_forward(qmin, qmax, in, scale, y, options); });
}

/// The gradient passes to half a step beyond each end, that point included.
template <class X>
void tqt_backward(std::int64_t qmin, std::int64_t qmax, const AnyView& dy, const X& inp,
                  const AnyView& scale, const GradientBuffers& gradients,
                  const Options& options = {}) {
  detail::megengine_backward<detail::RealOf<X>>("tqt_backward", dy, AnyView(inp),
                                                {Convention::megengine_tqt, {qmin, qmax}, scale}, 1,
                                                gradients, options);
}

/// The same, into new arrays.
template <class X>
Gradients<detail::Owning<X>> tqt_backward(std::int64_t qmin, std::int64_t qmax, const AnyView& dy,
                                          const X& inp, const AnyView& scale,
                                          const Options& options = {}) {
  return detail::megengine_backward_like(
      "tqt_backward", dy, inp, {Convention::megengine_tqt, {qmin, qmax}, scale}, 1, options);
}

/// y = (round(clamp(inp / s + z, qmin, qmax)) - z) * s, for any float z; 0 if it is left out.
template <class X>
void lsq_forward(std::int64_t qmin, std::int64_t qmax, const X& inp, const AnyView& step_size,
                 const AnyView& zero_point, const AnyOutput& y, const Options& options = {}) {
  detail::megengine_forward<detail::RealOf<X>>(
      "lsq_forward", AnyView(inp), {Convention::megengine_lsq, {qmin, qmax}, step_size, zero_point},
      y, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> lsq_forward(std::int64_t qmin, std::int64_t qmax, const X& inp,
                              const AnyView& step_size, const AnyView& zero_point = {},
                              const Options& options = {}) {
  return detail::filled_like(inp, [&](const auto& in, auto& y) {
    lsq_forward(qmin, qmax, in, step_size, zero_point, y, options);
  });
}

/// The gradient passes where the unrounded level is in range. `scale_grad` multiplies the step's.
template <class X>
void lsq_backward(std::int64_t qmin, std::int64_t qmax, const AnyView& dy, const X& inp,
                  const AnyView& step_size, const AnyView& zero_point, double scale_grad,
                  const GradientBuffers& gradients, const Options& options = {}) {
  detail::megengine_backward<detail::RealOf<X>>(
      "lsq_backward", dy, AnyView(inp),
      {Convention::megengine_lsq, {qmin, qmax}, step_size, zero_point}, scale_grad, gradients,
      options);
}

/// The same, into new arrays.
template <class X>
Gradients<detail::Owning<X>> lsq_backward(std::int64_t qmin, std::int64_t qmax, const AnyView& dy,
                                          const X& inp, const AnyView& step_size,
                                          const AnyView& zero_point = {}, double scale_grad = 1,
                                          const Options& options = {}) {
  return detail::megengine_backward_like(
      "lsq_backward", dy, inp, {Convention::megengine_lsq, {qmin, qmax}, step_size, zero_point},
      scale_grad, options);
}

}  // namespace FAKEQUANT_ABI
}  // namespace compat::megengine
}  // namespace fakequant
