// The ops over device memory; include them through fakequant/cuda.cuh. Each checks its arguments,
// queues its kernels on a cuda::Stream and returns. They mean what their CPU namesakes do.
#pragma once

#include <cstddef>

#include "fakequant/cuda/call.hpp"
#include "fakequant/ops/lsq.hpp"

namespace fakequant::experimental::cuda {

/// A workspace of this size serves every call.
inline constexpr std::size_t workspace_bytes = detail::gpu::kWorkspaceBytes;

/// Where a dynamic op puts the parameters that it fits. Each may be left out.
struct FittedBuffers {
  AnyOutput scale = {};
  AnyOutput zero_point = {};
};

inline namespace FAKEQUANT_ABI {

/// A group with a bad scale or zero point gets NaN. `y` may be `x`.
template <class Queue, class X>
void fake_quant(const Queue& stream, const X& x, const QParamsView& q, const AnyOutput& y,
                const Options& options = {}) {
  detail::gpu::DeviceCall call("cuda::fake_quant", stream, x, q.scheme.granularity, options);
  const auto params = call.params(q);
  call.output(y, "y");
  auto launcher = call.launcher(q.scheme.rounding);
  launcher.map(launcher.forward(q.scheme, q.tensor_scale), params);
}

/// `dx` may be `dy` or `x`.
template <class Queue, class X>
void fake_quant_backward(const Queue& stream, const AnyView& dy, const X& x, const QParamsView& q,
                         const Gradient& dx, const Options& options = {}) {
  detail::gpu::DeviceCall call("cuda::fake_quant_backward", stream, x, q.scheme.granularity,
                               options);
  const auto params = call.params(q);
  call.backward(dy, dx);
  auto launcher =
      call.launcher(options.ste == Ste::clipped ? q.scheme.rounding : Rounding::half_even);
  launcher.map(detail::gpu::SteBackward(launcher.level_map(q.scheme, q.tensor_scale), options.ste),
               params);
}

/// A group with a raw parameter that is not finite gets NaN.
template <class Queue, class X>
void lsq(const Queue& stream, const X& x, const LsqParams& raw, const AnyOutput& y,
         const Options& options = {}) {
  detail::gpu::learned_forward("cuda::lsq", stream, x, raw, y, options);
}

/// All gradients in one pass. Those of the parameters have the same bits in every run.
template <class Queue, class X>
void lsq_backward(const Queue& stream, const AnyView& dy, const X& x, const LsqParams& raw,
                  const LsqGradientBuffers& gradients, const Options& options = {}) {
  detail::gpu::learned_backward("cuda::lsq_backward", stream, dy, x, raw, gradients, options);
}

/// The extremes of each group's finite values; +inf and -inf if it has none. The two arrays are of
/// float, or of double if x is.
template <class Queue, class X>
void min_max(const Queue& stream, const X& x, const Granularity& granularity,
             const AnyOutput& least, const AnyOutput& most) {
  using T = detail::RealOf<X>;
  const Options options;
  detail::gpu::DeviceCall call("cuda::min_max", stream, x, granularity, options);
  const detail::gpu::WriteExtremes<T> sink{
      call.template array<T>(least, "minima", detail::Footprint::kWrite),
      call.template array<T>(most, "maxima", detail::Footprint::kWrite)};
  call.launcher().measure(sink);
}

/// The parameters that fit each group's finite values.
template <class Queue, class X>
void dynamic_qparams(const Queue& stream, const X& x, const Scheme& scheme,
                     const FittedBuffers& fitted) {
  const Options options;
  detail::gpu::DeviceCall call("cuda::dynamic_qparams", stream, x, scheme.granularity, options);
  const auto fitter = call.fitter(scheme, fitted.scale, fitted.zero_point);
  call.launcher().measure(fitter);
}

/// `fake_quant` with `dynamic_qparams`; in one kernel where the groups are small.
template <class Queue, class X>
void dynamic_fake_quant(const Queue& stream, const X& x, const Scheme& scheme, const AnyOutput& y,
                        const FittedBuffers& fitted = {}, const Options& options = {}) {
  detail::gpu::DeviceCall call("cuda::dynamic_fake_quant", stream, x, scheme.granularity, options);
  const auto fitter = call.fitter(scheme, fitted.scale, fitted.zero_point);
  call.output(y, "y");
  auto launcher = call.launcher(scheme.rounding);
  launcher.fit_and_map(launcher.forward(scheme), fitter,
                       detail::gpu::params_for(scheme, scheme.tensor_scale.value_or(1)));
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::experimental::cuda
