// The real device: managed memory, and the stream of an Eigen::GpuDevice.
#define EIGEN_USE_GPU

#include <cstdio>
#include <cstdlib>
#include <memory_resource>
#if defined(FAKEQUANT_TEST_ALL_KERNELS)
#include <fakequant/compiled.cu>
#endif

#include "cuda/own_ops.hpp"

namespace fakequant::test {
namespace {

void require_success(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
  std::exit(EXIT_FAILURE);
}

struct ManagedMemory : std::pmr::memory_resource {
  ManagedMemory() { std::pmr::set_default_resource(this); }

  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    void* memory = nullptr;
    require_success(cudaMallocManaged(&memory, bytes));
    return memory;
  }
  void do_deallocate(void* memory, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    require_success(cudaFree(memory));
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
} managed_memory;

cudaStream_t handle = nullptr;

}  // namespace

Session::~Session() { require_success(cudaStreamSynchronize(handle)); }

const Queue& Session::queue() const {
  static const Queue stream = [] {
    require_success(cudaStreamCreate(&handle));
    const Eigen::GpuStreamDevice device(&handle);
    return Queue(Eigen::GpuDevice(&device), managed_memory.allocate(cuda::workspace_bytes),
                 cuda::workspace_bytes);
  }();
  return stream;
}

}  // namespace fakequant::test
