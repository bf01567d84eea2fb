// The list of the ops that compiled mode builds for a GPU. It has three parts, so that cores can
// share the work: 0 for given and dynamic scales, 1 for what is learned, and 2 for doubles.
#pragma once

#include "fakequant/cuda/ops.hpp"

// `keyword` is `template` or `extern template`.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FAKEQUANT_CUDA_OP(keyword, ...) \
  keyword decltype(fakequant::detail::__VA_ARGS__) fakequant::detail::__VA_ARGS__

#define FAKEQUANT_CUDA_PLAIN_OPS(keyword, T, Where)             \
  FAKEQUANT_CUDA_OP(keyword, fake_quant_op<T, Where>);          \
  FAKEQUANT_CUDA_OP(keyword, pass_op<T, Where>);                \
  FAKEQUANT_CUDA_OP(keyword, fake_quant_backward_op<T, Where>); \
  FAKEQUANT_CUDA_OP(keyword, quantize_op<T, Where>);            \
  FAKEQUANT_CUDA_OP(keyword, dequantize_op<T, Where>);          \
  FAKEQUANT_CUDA_OP(keyword, dynamic_qparams_op<T, Where>);     \
  FAKEQUANT_CUDA_OP(keyword, dynamic_op<T, Where>);             \
  FAKEQUANT_CUDA_OP(keyword, dynamic_backward_op<T, Where>);    \
  FAKEQUANT_CUDA_OP(keyword, moving_abs_max_op<T, Where>);      \
  FAKEQUANT_CUDA_OP(keyword, min_max_op<T, Where>);             \
  FAKEQUANT_CUDA_OP(keyword, hadamard_op<T, Where>)

#define FAKEQUANT_CUDA_ESTIMATOR(keyword, T, Where, Params)                          \
  FAKEQUANT_CUDA_OP(keyword, learned_forward_op<T, fakequant::Params, void, Where>); \
  FAKEQUANT_CUDA_OP(keyword, learned_backward_op<T, fakequant::Params, void, Where>)

#define FAKEQUANT_CUDA_LEARNED_OPS(keyword, T, Where)              \
  FAKEQUANT_CUDA_ESTIMATOR(keyword, T, Where, LsqParams);          \
  FAKEQUANT_CUDA_ESTIMATOR(keyword, T, Where, DsqParams);          \
  FAKEQUANT_CUDA_ESTIMATOR(keyword, T, Where, TqtParams);          \
  FAKEQUANT_CUDA_ESTIMATOR(keyword, T, Where, PactParams);         \
  FAKEQUANT_CUDA_ESTIMATOR(keyword, T, Where, ParetoParams);       \
  FAKEQUANT_CUDA_OP(keyword, learned_round_op<T, Where>);          \
  FAKEQUANT_CUDA_OP(keyword, learned_round_backward_op<T, Where>); \
  FAKEQUANT_CUDA_OP(keyword, ada_round_initialize_op<T, Where>);   \
  FAKEQUANT_CUDA_OP(keyword, ada_round_penalty_op<T, Where>)

#define FAKEQUANT_CUDA_PART_0(keyword, Queue)                                          \
  FAKEQUANT_CUDA_PLAIN_OPS(keyword, float, fakequant::detail::gpu::On<Queue>);         \
  FAKEQUANT_CUDA_OP(keyword, round_span_op<float, fakequant::detail::gpu::On<Queue>>); \
  FAKEQUANT_CUDA_OP(keyword, moving_average_op<fakequant::detail::gpu::On<Queue>>);    \
  FAKEQUANT_CUDA_OP(keyword, range_qparams_op<fakequant::detail::gpu::On<Queue>>)

#define FAKEQUANT_CUDA_PART_1(keyword, Queue)                                    \
  FAKEQUANT_CUDA_LEARNED_OPS(keyword, float, fakequant::detail::gpu::On<Queue>); \
  FAKEQUANT_CUDA_OP(keyword, gpu::to_qparams_op<fakequant::LsqParams, Queue>);   \
  FAKEQUANT_CUDA_OP(keyword, gpu::to_qparams_op<fakequant::DsqParams, Queue>);   \
  FAKEQUANT_CUDA_OP(keyword, gpu::to_qparams_op<fakequant::TqtParams, Queue>);   \
  FAKEQUANT_CUDA_OP(keyword, gpu::to_qparams_op<fakequant::PactParams, Queue>);  \
  FAKEQUANT_CUDA_OP(keyword, gpu::to_qparams_op<fakequant::ParetoParams, Queue>)

#define FAKEQUANT_CUDA_PART_2(keyword, Queue)                                   \
  FAKEQUANT_CUDA_PLAIN_OPS(keyword, double, fakequant::detail::gpu::On<Queue>); \
  FAKEQUANT_CUDA_LEARNED_OPS(keyword, double, fakequant::detail::gpu::On<Queue>)

#define FAKEQUANT_CUDA_PARTS(keyword, Queue) \
  FAKEQUANT_CUDA_PART_0(keyword, Queue);     \
  FAKEQUANT_CUDA_PART_1(keyword, Queue);     \
  FAKEQUANT_CUDA_PART_2(keyword, Queue)
// NOLINTEND(bugprone-macro-parentheses)
