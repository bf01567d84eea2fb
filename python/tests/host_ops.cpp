// The binding of the CUDA ops, over the queue that is the host. pretend_gpu.py calls these.
#include "cuda/host_queue.hpp"
#include "queued.hpp"
#include "schemas.hpp"

namespace fakequant_torch {
namespace {

struct Host {
  fq::test::HostQueue queue;

  explicit Host(const Tensor& /*first*/) {}
};

}  // namespace

STABLE_TORCH_LIBRARY(fakequant_host, m) { declare_device_ops(m); }
STABLE_TORCH_LIBRARY_IMPL(fakequant_host, CPU, m) { DeviceOps<Queued<Host>>::bind(m); }

}  // namespace fakequant_torch
