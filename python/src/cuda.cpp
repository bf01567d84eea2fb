// The ops of a training step, on PyTorch's current CUDA stream.
#include <torch/csrc/stable/accelerator.h>

#include <fakequant/cuda.cuh>

#include "queued.hpp"

namespace fakequant_torch {
namespace {

class CurrentStream {
  torch::stable::accelerator::DeviceGuard guard_;
  OptionalTensor workspace_;  // PyTorch reuses its memory only later on the same stream

 public:
  fq::cuda::Stream queue;

  explicit CurrentStream(const Tensor& first)
      : guard_(device_of(first)), queue(stream_of(first), [this, &first] {
          constexpr auto kBytes = static_cast<std::int64_t>(fq::cuda::workspace_bytes);
          workspace_ = torch::stable::new_empty(first, {kBytes}, ScalarType::Byte);
          return workspace_->mutable_data_ptr();
        }) {}

  CurrentStream(const CurrentStream&) = delete;
  CurrentStream& operator=(const CurrentStream&) = delete;

 private:
  static std::int32_t device_of(const Tensor& first) {
    STD_TORCH_CHECK(first.is_cuda(), "fakequant: all the tensors of an op must be on one device");
    return first.get_device_index();
  }

  static cudaStream_t stream_of(const Tensor& first) {
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(first.get_device_index(), &stream));
    return static_cast<cudaStream_t>(stream);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fakequant, CUDA, m) { DeviceOps<Queued<CurrentStream>>::bind(m); }

}  // namespace fakequant_torch
