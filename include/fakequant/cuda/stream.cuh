// Launching the kernels on a CUDA stream: all the code that only a GPU can run.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <utility>

#include "fakequant/cuda/launcher.hpp"

#if defined(__CUDACC__)

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// See kernels.hpp.
struct DeviceThread {
  __device__ static std::int64_t number() {
    return static_cast<std::int64_t>(std::uint64_t{blockIdx.x} * kBlockThreads + threadIdx.x);
  }

  template <class T>
  __device__ static T exchange(T value, int distance) {
    if (!rarely(distance >= kWarpThreads)) return __shfl_xor_sync(~0U, value, distance);
    T* const offered = reinterpret_cast<T*>(offers());
    offered[threadIdx.x] = value;
    __syncthreads();
    value = offered[threadIdx.x ^ distance];
    __syncthreads();
    return value;
  }

  __device__ static float read(float value, int lane) { return __shfl_sync(~0U, value, lane); }

  __device__ static float& scratch(int i) {
    __shared__ float all[kScratchFloats * kBlockThreads];
    return all[i * kBlockThreads + threadIdx.x];
  }

 private:
  __device__ static double* offers() {
    __shared__ double all[kBlockThreads];
    return all;
  }
};

// Before compute capability 8.0, a clamp and a conversion take more registers.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define FAKEQUANT_LEAST_BLOCKS 1
#else
#define FAKEQUANT_LEAST_BLOCKS kLeastBlocks<Kernel>
#endif

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads, FAKEQUANT_LEAST_BLOCKS)
    run_kernel(const __grid_constant__ Kernel kernel) {
  DeviceThread thread;
  kernel(thread);
}

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI

#endif

namespace fakequant::cuda {

/// A workspace of this size serves every call.
inline constexpr std::size_t workspace_bytes =
    sizeof(detail::gpu::Workspace) + alignof(detail::gpu::Workspace);

/// The caller's stream, with device memory that no other stream uses at the same time.
class Stream {
 public:
  FAKEQUANT_TAGGED Stream(cudaStream_t stream, void* workspace, std::size_t bytes)
      : stream_(stream), workspace_(workspace) {
    if (workspace != nullptr && bytes >= workspace_bytes) return;
    detail::fail("cuda::Stream", {"needs a workspace of ", workspace_bytes, " bytes, got ",
                                  workspace != nullptr ? bytes : 0});
  }

  /// The stream of an Eigen::GpuDevice.
  template <class Device, class = decltype(&Device::stream)>
  FAKEQUANT_TAGGED Stream(const Device& device, void* workspace, std::size_t bytes)
      : Stream(device.stream(), workspace, bytes) {}

  /// The first op that needs a workspace calls `allocate`, which returns one. Most ops need none.
  Stream(cudaStream_t stream, std::function<void*()> allocate)
      : stream_(stream), allocate_(std::move(allocate)) {}

  /// These two are for the library's own use.
  detail::gpu::Workspace* workspace() const {
    if (workspace_ == nullptr) workspace_ = allocate_();
    const auto past =
        -reinterpret_cast<std::uintptr_t>(workspace_) % alignof(detail::gpu::Workspace);
    return reinterpret_cast<detail::gpu::Workspace*>(static_cast<char*>(workspace_) + past);
  }

  template <class Kernel>
  void launch([[maybe_unused]] std::int64_t threads, int /*team*/,
              [[maybe_unused]] const Kernel& kernel) const {
#if defined(__CUDACC__)
    constexpr int kBlock = detail::gpu::kBlockThreads;
    static_assert(sizeof kernel <= 4096, "fakequant: this formula has too many operands for a GPU");
    void* arguments[] = {const_cast<Kernel*>(&kernel)};
    const std::int64_t blocks = detail::divide_up(threads, kBlock);
    void (*const entry)(Kernel) = detail::gpu::run_kernel<Kernel>;
    const cudaError_t error =
        blocks > INT32_MAX
            ? cudaErrorInvalidConfiguration
            : cudaLaunchKernel(reinterpret_cast<const void*>(entry), static_cast<unsigned>(blocks),
                               kBlock, arguments, 0, stream_);
    if (error != cudaSuccess)
      detail::raise<std::runtime_error>("cuda::Stream", {cudaGetErrorString(error)});
#else
    static_assert(sizeof(Kernel) == 0,
                  "fakequant: compile this file with nvcc, or link fakequant::cuda_compiled");
#endif
  }

 private:
  [[maybe_unused]] cudaStream_t stream_;  // only nvcc launches
  mutable void* workspace_ = nullptr;
  std::function<void*()> allocate_;
};

}  // namespace fakequant::cuda
