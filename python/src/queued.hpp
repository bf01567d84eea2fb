// A `Device` of device_ops.hpp that queues the CUDA kernels.
#pragma once

#include <fakequant/cuda/ops.hpp>

#include "device_ops.hpp"

namespace fakequant_torch {

/// `Source` is made from the op's first tensor, and has a `queue`.
template <class Source>
struct Queued : Source {
  static constexpr bool kReturns = false;

  using Source::Source;

  auto where(const fq::Options& options, const fq::detail::Layout* result) const {
    return fq::detail::gpu::On(this->queue, options, result);
  }

  void store(const fq::LsqParams& params, const fq::DynamicBuffers& buffers) const {
    fq::cuda::to_qparams(this->queue, params, buffers);
  }
};

}  // namespace fakequant_torch
