// The ops of a training step, on ATen's threads.
#include "device_ops.hpp"
#include "schemas.hpp"

namespace fakequant_torch {
namespace {

struct Cpu {
  static constexpr bool kReturns = true;

  explicit Cpu(const Tensor& /*first*/) {}

  static fq::Options where(const fq::Options& options, const fq::detail::Layout* /*result*/) {
    return on_aten_threads(options);
  }

  static void store(const fq::LsqParams& params, const fq::DynamicBuffers& buffers) {
    const fq::QParams q = fq::to_qparams(params);
    std::copy(q.scale().begin(), q.scale().end(), static_cast<float*>(buffers.scale.layout().data));
    std::copy(q.zero_point().begin(), q.zero_point().end(),
              static_cast<float*>(buffers.zero_point.layout().data));
  }
};

}  // namespace

STABLE_TORCH_LIBRARY(fakequant, m) { declare_device_ops(m); }
STABLE_TORCH_LIBRARY_IMPL(fakequant, CPU, m) { DeviceOps<Cpu>::bind(m); }

}  // namespace fakequant_torch
