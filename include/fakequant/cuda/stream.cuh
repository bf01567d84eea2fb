// Launching the kernels on a CUDA stream: all the code that only a GPU can run.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "fakequant/core/span.hpp"
#include "fakequant/cuda/kernels.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

__device__ inline std::int64_t thread_number() {
  return std::int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
}

/// Every thread of the block must call it.
template <class Total>
__device__ Total exchange_in_block(const Total& total, int distance) {
  constexpr int kWarpThreads = 32;
  if (distance < kWarpThreads) {
    return {__shfl_xor_sync(~0U, total.first, distance),
            __shfl_xor_sync(~0U, total.second, distance)};
  }
  __shared__ Total totals[kBlockThreads];
  totals[threadIdx.x] = total;
  __syncthreads();
  const Total other = totals[threadIdx.x ^ distance];
  __syncthreads();
  return other;
}

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads)
    for_each_thread(const __grid_constant__ Kernel kernel) {
  kernel(thread_number());
}

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads)
    reduce_in_teams(const __grid_constant__ Kernel kernel, int team) {
  auto held = kernel.gather(thread_number());
  merge_team(held.totals[0], team,
             [](const auto& total, int distance) { return exchange_in_block(total, distance); });
  kernel.finish(held);
}

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI

namespace fakequant::experimental::cuda {

/// The caller's stream, with device memory that no other stream uses at the same time.
class Stream {
 public:
  Stream(cudaStream_t stream, void* workspace, std::size_t bytes)
      : stream_(stream),
        workspace_(static_cast<std::uint8_t*>(workspace), workspace != nullptr ? bytes : 0) {}

  /// The stream of an Eigen::GpuDevice.
  template <class Device, class = decltype(&Device::stream)>
  Stream(const Device& device, void* workspace, std::size_t bytes)
      : Stream(device.stream(), workspace, bytes) {}

  /// These three are for the library's own use.
  Span<std::uint8_t> workspace() const { return workspace_; }

  template <class Kernel>
  void for_each(std::int64_t threads, Kernel kernel) const {
    launch(detail::gpu::for_each_thread<Kernel>, threads, kernel);
  }

  template <class Kernel>
  void reduce(std::int64_t threads, int team, Kernel kernel) const {
    launch(detail::gpu::reduce_in_teams<Kernel>, threads, kernel, team);
  }

 private:
  template <class Function, class... Arguments>
  void launch(Function* function, std::int64_t threads, Arguments&... arguments) const {
    constexpr int kBlock = detail::gpu::kBlockThreads;
    const auto blocks = static_cast<unsigned>(detail::divide_up(threads, kBlock));
    void* pointers[] = {&arguments...};
    const cudaError_t error = cudaLaunchKernel(function, blocks, kBlock, pointers, 0, stream_);
    if (error != cudaSuccess) {
      detail::raise<std::runtime_error>("cuda::Stream", {cudaGetErrorString(error)});
    }
  }

  cudaStream_t stream_;
  Span<std::uint8_t> workspace_;
};

}  // namespace fakequant::experimental::cuda
