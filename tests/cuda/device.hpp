// The CUDA ops behind plain functions, so that one set of tests runs on the host and on a GPU.
#pragma once

#include <cstddef>

#include "fakequant/cuda/ops.hpp"

namespace fakequant::test {

/// Memory that both the host and the device can use, aligned for packets.
void* shared_allocate(std::size_t bytes);
void shared_free(void* memory);

/// Each has finished when it returns.
template <class E>
struct OnDevice {
  using X = View<E>;
  using Fitted = experimental::cuda::FittedBuffers;

  std::size_t workspace_bytes = experimental::cuda::workspace_bytes;

  void fake_quant(const X& x, const QParamsView& q, const AnyOutput& y,
                  const Options& options = {}) const;
  void fake_quant_backward(const X& dy, const X& x, const QParamsView& q, const Gradient& dx,
                           const Options& options = {}) const;
  void lsq(const X& x, const LsqParams& raw, const X& y, const Options& options = {}) const;
  void lsq_backward(const X& dy, const X& x, const LsqParams& raw,
                    const LsqGradientBuffers& gradients, const Options& options = {}) const;
  void min_max(const X& x, const Granularity& granularity, const AnyOutput& least,
               const AnyOutput& most) const;
  void dynamic_qparams(const X& x, const Scheme& scheme, const Fitted& fitted) const;
  void dynamic_fake_quant(const X& x, const Scheme& scheme, const X& y, const Fitted& fitted,
                          const Options& options = {}) const;
};

}  // namespace fakequant::test
