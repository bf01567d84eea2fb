// The device that the CUDA tests run on: the host, or else a GPU, for which bench/cuda builds them.
#pragma once

#if defined(FAKEQUANT_TEST_ON_GPU)
#include <fakequant/cuda.cuh>
#else
#include "cuda/host_queue.hpp"
#endif

#include "consumers/own_estimator.hpp"

namespace fakequant::test {

#if defined(FAKEQUANT_TEST_ON_GPU)
using Queue = cuda::Stream;
#else
using Queue = HostQueue;
#endif

/// Give an op `Session().queue()`. The op has then finished by the end of the statement.
struct Session {
  ~Session();  // NOLINT(performance-trivially-destructible): on a GPU, it waits
  const Queue& queue() const;
};

struct StepGradientBuffers {
  Gradient x = {}, scale = {};
};

/// The ops of a user's own estimator, which are compiled with the kernels.
void own_forward(const View<float>& x, const StepParams& params, const AnyOutput& y);
void own_backward(const AnyView& dy, const View<float>& x, const StepParams& params,
                  const StepGradientBuffers& gradients);

}  // namespace fakequant::test
