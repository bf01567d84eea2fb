// The ops over device memory; include them through fakequant/cuda.cuh. Each checks its arguments,
// queues its kernels on a cuda::Stream and returns. They mean what their CPU namesakes do.
#pragma once

#include "fakequant/cuda/overloads.hpp"
#include "fakequant/ops/dsq.hpp"
#include "fakequant/ops/learned_rounding.hpp"
#include "fakequant/ops/lsq.hpp"
#include "fakequant/ops/pact.hpp"
#include "fakequant/ops/pareto.hpp"
#include "fakequant/ops/quantize.hpp"
#include "fakequant/ops/tqt.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// A tensor in device memory, which cannot be an expression.
template <class X>
Layout on_device(const X& x) {
  static_assert(TraitsOf<X>::kInMemory, "fakequant: evaluate an expression on the device first");
  return Layout(x);
}

/// Checks where an op is to write what its CPU namesake returns.
inline const Layout* result_of(const char* op, const Layout& result, std::int64_t count,
                               bool is_real) {
  const bool fits = is_real
                        ? result.type == ElementType::float32 || result.type == ElementType::float64
                        : result.type == ElementType::int64;
  if (result.size() == count && fits) return &result;
  fail(op, {"its result needs room for ", count, is_real ? " float or double" : " int64", ", got ",
            result.size(), " ", info(result.type).name});
}

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI

/// Defines an estimator's ops on a stream, given the structs NameParams and NameGradientBuffers.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FAKEQUANT_CUDA_ESTIMATOR_OP(name, Name)                                            \
  template <class Queue, class X>                                                          \
  auto name(const Queue& stream, const X& x, const Name##Params& params,                   \
            const fakequant::AnyOutput& y, const fakequant::Options& options = {})         \
      ->decltype(void(stream.workspace())) {                                               \
    using namespace fakequant::detail;                                                     \
    learned_forward_op<RealOf<X>>(gpu::on_device(x), params, y, gpu::On(stream, options)); \
  }                                                                                        \
  template <class Queue, class X>                                                          \
  auto name##_backward(const Queue& stream, const fakequant::AnyView& dy, const X& x,      \
                       const Name##Params& params, const Name##GradientBuffers& gradients, \
                       const fakequant::Options& options = {})                             \
      ->decltype(void(stream.workspace())) {                                               \
    using namespace fakequant::detail;                                                     \
    learned_backward_op<RealOf<X>>(dy, gpu::on_device(x), params, gradients.x,             \
                                   Estimator<Name##Params>::fields(gradients).data(),      \
                                   gpu::On(stream, options));                              \
  }                                                                                        \
  static_assert(true)
// NOLINTEND(bugprone-macro-parentheses)

namespace fakequant::cuda {
inline namespace FAKEQUANT_ABI {

template <class Queue, class X>
void fake_quant(const Queue& stream, const X& x, const QParamsView& q, const AnyOutput& y,
                const Options& options = {}) {
  detail::fake_quant_op<detail::RealOf<X>>(detail::gpu::on_device(x), q, y, nullptr,
                                           detail::gpu::On(stream, options));
}

template <class Queue, class X>
void fake_quant(const Queue& stream, const X& x, const QParamsView& q, const AnyOutput& y,
                const SteMask& mask, const Options& options = {}) {
  detail::fake_quant_op<detail::RealOf<X>>(detail::gpu::on_device(x), q, y, &mask,
                                           detail::gpu::On(stream, options));
}

template <class Queue, class X>
void fake_quant_backward(const Queue& stream, const AnyView& dy, const X& x, const QParamsView& q,
                         const Gradient& dx, const Options& options = {}) {
  detail::fake_quant_backward_op<detail::RealOf<X>>(dy, detail::gpu::on_device(x), q, dx,
                                                    detail::gpu::On(stream, options));
}

template <class Queue, class Dy>
void fake_quant_backward(const Queue& stream, const Dy& dy, const SteMask& mask, const Gradient& dx,
                         const Options& options = {}) {
  detail::pass_op<detail::RealOf<Dy>>("fake_quant_backward", detail::gpu::on_device(dy), &mask, dx,
                                      detail::gpu::On(stream, options));
}

/// `counts` gets two int64: how many codes stand for a NaN or a bad parameter, and how many are
/// clipped.
template <class Queue, class X>
void quantize(const Queue& stream, const X& x, const QParamsView& q, const AnyOutput& codes,
              const AnyOutput& counts, const Options& options = {}) {
  const detail::gpu::On on(stream, options, detail::gpu::result_of("quantize", counts, 2, false));
  detail::quantize_op<detail::RealOf<X>>(detail::gpu::on_device(x), q, codes, on);
}

template <class Queue, class Codes, class Y, class = detail::Writable<Y>>
void dequantize(const Queue& stream, const Codes& codes, const QParamsView& q, Y&& y,
                const Options& options = {}) {
  static_assert(std::is_integral_v<detail::ElementOf<Codes>>, "fakequant: codes are integers");
  detail::dequantize_op<detail::RealOf<Y>>(detail::gpu::on_device(codes), q, AnyOutput(y),
                                           detail::gpu::On(stream, options));
}

template <class Queue, class X>
void dynamic_qparams(const Queue& stream, const X& x, const Scheme& scheme,
                     const DynamicBuffers& buffers, const Options& options = {}) {
  detail::dynamic_qparams_op<detail::RealOf<X>>(detail::gpu::on_device(x), scheme, buffers, nullptr,
                                                detail::gpu::On(stream, options));
}

template <class Queue, class X>
void dynamic_fake_quant(const Queue& stream, const X& x, const Scheme& scheme, const AnyOutput& y,
                        const DynamicBuffers& buffers = {}, const Options& options = {}) {
  detail::dynamic_op<detail::RealOf<X>>(detail::gpu::on_device(x), scheme, y, buffers, nullptr,
                                        detail::gpu::On(stream, options));
}

template <class Queue, class X, class Given, detail::IfOptions<Given> = 0>
void dynamic_fake_quant(const Queue& stream, const X& x, const Scheme& scheme, const AnyOutput& y,
                        const Given& options) {
  cuda::dynamic_fake_quant(stream, x, scheme, y, DynamicBuffers(), options);
}

template <class Queue, class X>
void dynamic_fake_quant_backward(const Queue& stream, const AnyView& dy, const X& x,
                                 const Scheme& scheme, const Gradient& dx,
                                 const Options& options = {}) {
  detail::dynamic_backward_op<detail::RealOf<X>>(dy, detail::gpu::on_device(x), scheme, dx,
                                                 detail::gpu::On(stream, options));
}

template <class Queue, class X>
void moving_abs_max_fake_quant(const Queue& stream, const X& x, const Scheme& scheme,
                               const MovingAbsMax& state, const AnyOutput& y,
                               const DynamicBuffers& buffers = {}, const Options& options = {}) {
  detail::moving_abs_max_op<detail::RealOf<X>>(detail::gpu::on_device(x), scheme, state, y, buffers,
                                               nullptr, detail::gpu::On(stream, options));
}

/// The extremes of each group's finite values; +inf and -inf if it has none.
template <class Queue, class X>
void min_max(const Queue& stream, const X& x, const Granularity& granularity,
             const AnyOutput& least, const AnyOutput& most) {
  detail::min_max_op<detail::RealOf<X>>(detail::gpu::on_device(x), granularity, least, most,
                                        detail::gpu::On(stream, {}));
}

/// Moves the ranges from `lower` to `upper` toward a step's extremes, as MovingAverageObserver
/// does. All four arrays are of doubles. Start `lower` at +inf, and `upper` at -inf.
template <class Queue>
void moving_average(const Queue& stream, const AnyView& least, const AnyView& most, double decay,
                    const AnyOutput& lower, const AnyOutput& upper) {
  detail::moving_average_op(least, most, decay, lower, upper, detail::gpu::On(stream, {}));
}

/// The parameters that an observer gives for these ranges, which are of doubles.
template <class Queue>
void range_qparams(const Queue& stream, const AnyView& lower, const AnyView& upper,
                   const Scheme& scheme, const DynamicBuffers& buffers) {
  detail::range_qparams_op(lower, upper, scheme, buffers, detail::gpu::On(stream, {}));
}

FAKEQUANT_CUDA_ESTIMATOR_OP(lsq, Lsq);
FAKEQUANT_CUDA_ESTIMATOR_OP(dsq, Dsq);
FAKEQUANT_CUDA_ESTIMATOR_OP(tqt, Tqt);
FAKEQUANT_CUDA_ESTIMATOR_OP(pact, Pact);
FAKEQUANT_CUDA_ESTIMATOR_OP(pareto, Pareto);

template <class Queue, class Params>
void to_qparams(const Queue& stream, const Params& params, const DynamicBuffers& buffers) {
  detail::gpu::to_qparams_op(params, buffers, detail::gpu::On(stream, {}));
}

template <class Queue, class X>
void learned_round(const Queue& stream, const X& x, const QParamsView& q, const AnyView& v,
                   LearnedRounding method, const AnyOutput& y, const Options& options = {}) {
  detail::learned_round_op<detail::RealOf<X>>(detail::gpu::on_device(x), q, v, method, y,
                                              detail::gpu::On(stream, options));
}

template <class Queue, class X>
void learned_round_backward(const Queue& stream, const AnyView& dy, const X& x,
                            const QParamsView& q, const AnyView& v, LearnedRounding method,
                            const LearnedRoundGradientBuffers& gradients,
                            const Options& options = {}) {
  detail::learned_round_backward_op<detail::RealOf<X>>(dy, detail::gpu::on_device(x), q, v, method,
                                                       gradients, detail::gpu::On(stream, options));
}

template <class Queue, class X>
void ada_round_initialize(const Queue& stream, const X& x, const QParamsView& q, const AnyOutput& v,
                          const Options& options = {}) {
  detail::ada_round_initialize_op<detail::RealOf<X>>(detail::gpu::on_device(x), q, v,
                                                     detail::gpu::On(stream, options));
}

/// `penalty` gets one float or double.
template <class Queue, class V>
void ada_round_penalty(const Queue& stream, const V& v, double beta, double strength,
                       const Gradient& dv, const AnyOutput& penalty, const Options& options = {}) {
  const detail::gpu::On on(stream, options,
                           detail::gpu::result_of("ada_round_penalty", penalty, 1, true));
  detail::ada_round_penalty_op<detail::RealOf<V>>(detail::gpu::on_device(v), beta, strength, dv,
                                                  on);
}

template <class Queue, class X>
void hadamard(const Queue& stream, const X& x, const Rotation& rotation, const AnyOutput& y,
              const Options& options = {}) {
  detail::hadamard_op<detail::RealOf<X>>(detail::gpu::on_device(x), rotation, false, y,
                                         detail::gpu::On(stream, options));
}

template <class Queue, class X>
void inverse_hadamard(const Queue& stream, const X& x, const Rotation& rotation, const AnyOutput& y,
                      const Options& options = {}) {
  detail::hadamard_op<detail::RealOf<X>>(detail::gpu::on_device(x), rotation, true, y,
                                         detail::gpu::On(stream, options));
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::cuda
