// The real device: managed memory, and the stream of an Eigen::GpuDevice.
#define EIGEN_USE_GPU

#include <cstdio>
#include <cstdlib>
#include <fakequant/cuda.cuh>

#include "cuda/device.hpp"

namespace fakequant::test {

void require_success(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
  std::exit(EXIT_FAILURE);
}

void* shared_allocate(std::size_t bytes) {
  void* memory = nullptr;
  require_success(cudaMallocManaged(&memory, bytes));
  return memory;
}

void shared_free(void* memory) { require_success(cudaFree(memory)); }

class Session {
 public:
  explicit Session(std::size_t bytes) : bytes_(bytes) {
    require_success(cudaStreamCreate(&stream_));
  }
  ~Session() {
    require_success(cudaStreamSynchronize(stream_));
    require_success(cudaStreamDestroy(stream_));
  }

  experimental::cuda::Stream queue() const {
    static void* const workspace = shared_allocate(experimental::cuda::workspace_bytes);
    const Eigen::GpuStreamDevice stream(&stream_);
    return {Eigen::GpuDevice(&stream), workspace, bytes_};
  }

 private:
  cudaStream_t stream_ = nullptr;
  std::size_t bytes_;
};

}  // namespace fakequant::test

#include "cuda/device_ops.hpp"
