// AutoRound (Cheng et al., 2023) and AdaRound (Nagel et al., 2020), under any QParams.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "fakequant/formulas/learned_rounding.hpp"
#include "fakequant/ops/learned_call.hpp"

namespace fakequant {

struct LearnedRoundGradientBuffers {
  Gradient x = {}, v = {}, scale = {}, zero_point = {};
};

template <class Tensor>
struct LearnedRoundGradients {
  Tensor x, v;
  std::vector<detail::ComputeOf<Tensor>> scale, zero_point;
};

namespace detail {
namespace FAKEQUANT_ABI {

inline const Scheme& check_rounding_scheme(const char* op, const Scheme& scheme,
                                           LearnedRounding method = {}) {
  if (method < LearnedRounding::auto_round || method > LearnedRounding::hard_ada_round)
    fail(op, {"unknown method ", static_cast<int>(method)});
  if (!info(check_nearest(op, scheme).convention).is_simple() || is_wide(scheme.format.codes()))
    fail(op, {"it is for the onnx and pytorch conventions, and ranges within 2^24, got '", scheme,
              "'"});
  return scheme;
}

/// Runs a formula on the CPU. Its k-th sum becomes the k-th gradient of each group, by the rule.
template <class T, class F, class Rule, class... Operands>
void run_with_gradients(LearnedCall<T>& call, const F& formula, const GroupOperands<T>& group,
                        const Rule& rule, const std::array<const Gradient*, 2>& targets,
                        const Operands&... operands) {
  const T* scale = call.in_row_major(group.scale);
  const Results results = call.run(formula, group, operands...);
  for (int k = 0; k < 2; ++k) {
    call.write(*targets[k], [&](std::int64_t i) {
      const Number sum(results.sums[k][i]);
      return rule.gradient(k, {{Number(scale[i]), Number(0)}, Number(1), {sum, sum}, {}});
    });
  }
}

}  // namespace FAKEQUANT_ABI

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void learned_round_op(const Layout& x, const AnyQParams& q, const Layout& v,
                                         LearnedRounding method, const Layout& y,
                                         const Where& options) {
  constexpr const char* kOp = "learned_round";
  CallOn<T, Where> call(kOp, x, check_rounding_scheme(kOp, q.scheme(), method).granularity,
                        options);
  const auto group = call.params(q);
  const auto v_in = call.input(v, "v");
  const auto y_out = call.output(y, "y");
  RoundingForward<T> formula(group.levels, q.scheme(), method);
  call.saturate(formula.levels, group, y.type);
  formula.largest_value = static_cast<T>(group.levels.reachable(info(y.type).largest_finite));
  call.count_non_finite();
  call.run(formula, group, v_in, y_out);
}
FAKEQUANT_PREBUILT_OP(learned_round_op);

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void learned_round_backward_op(const Layout& dy, const Layout& x,
                                                  const AnyQParams& q, const Layout& v,
                                                  LearnedRounding method,
                                                  const LearnedRoundGradientBuffers& to,
                                                  const Where& options) {
  constexpr const char* kOp = "learned_round_backward";
  LearnedCall<T, Where> call(kOp, x, check_rounding_scheme(kOp, q.scheme(), method).granularity,
                             options);
  const auto group = call.params(q);
  const auto v_in = call.input(v, "v");
  const auto dy_in = call.upstream(dy);
  const auto dx_out = call.gradient(to.x, "dx");
  const auto dv_out = call.gradient(to.v, "dv");
  call.expect_groups(to.scale, "scale gradients");
  call.expect_groups(to.zero_point, "zero point gradients");
  const bool shifts = to.zero_point.layout().size() > 0;
  if (shifts && !has_shift(q.scheme()))
    fail(kOp, {"'", q.scheme(), "' has no zero point to learn"});
  call.want_sums(shifts ? 2 : int{to.scale.layout().size() > 0});
  const RoundingGradients rule{static_cast<float>(group.levels.tensor_scale),
                               group.levels.has_offset};
  run_with_gradients(call, RoundingBackward<T>(group.levels, q.scheme(), method), group, rule,
                     {&to.scale, &to.zero_point}, v_in, dy_in, dx_out, dv_out);
}
FAKEQUANT_PREBUILT_OP(learned_round_backward_op);

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void ada_round_initialize_op(const Layout& x, const AnyQParams& q,
                                                const Layout& v, const Where& options) {
  constexpr const char* kOp = "ada_round_initialize";
  CallOn<T, Where> call(kOp, x, check_rounding_scheme(kOp, q.scheme()).granularity, options);
  const auto group = call.params(q);
  call.run(AdaRoundStart<T>(group.levels), group, call.output(v, "v"));
}
FAKEQUANT_PREBUILT_OP(ada_round_initialize_op);

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY double ada_round_penalty_op(const Layout& v, double beta, double strength,
                                               const Gradient& dv, const Where& options) {
  CallOn<T, Where> call("ada_round_penalty", v, per_tensor(), options, "v");
  if (!is_finite(beta) || beta < 1 || beta > 1000)
    fail(call.op(), {"beta must be from 1 to 1000, got ", beta});
  check_not_negative(call.op(), "the strength", strength);
  const AdaRoundPenalty<T> formula{{}, One<T>(beta).value, One<T>(strength).value};
  return call.run_for_total(formula, strength, call.gradient(dv, "dv"));
}
FAKEQUANT_PREBUILT_OP(ada_round_penalty_op);

}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// `fake_quant`, with the rounding that v chooses. v has the shape of x.
template <class X>
void learned_round(const X& x, const AnyQParams& q, const AnyView& v, LearnedRounding method,
                   const AnyOutput& y, const Options& options = {}) {
  detail::learned_round_op<detail::RealOf<X>>(AnyView(x), q, v, method, y, options);
}

template <class X>
detail::Owning<X> learned_round(const X& x, const AnyQParams& q, const AnyView& v,
                                LearnedRounding method, const Options& options = {}) {
  return detail::filled_like(
      x, [&](const auto& in, auto& y) { learned_round(in, q, v, method, y, options); });
}

/// The gradients of x, the scales and the zero points are LSQ's, with no gradient scale.
template <class X>
void learned_round_backward(const AnyView& dy, const X& x, const AnyQParams& q, const AnyView& v,
                            LearnedRounding method, const LearnedRoundGradientBuffers& gradients,
                            const Options& options = {}) {
  detail::learned_round_backward_op<detail::RealOf<X>>(dy, AnyView(x), q, v, method, gradients,
                                                       options);
}

template <class X, class Result = LearnedRoundGradients<detail::Owning<X>>>
Result learned_round_backward(const AnyView& dy, const X& x, const AnyQParams& q, const AnyView& v,
                              LearnedRounding method, const Options& options = {}) {
  const AnyView input(x);
  const Shape grid =
      detail::checked_grid("learned_round_backward", input, q.scheme().granularity, options);
  Result result{detail::make_like<X>(input.shape()), detail::make_like<X>(input.shape()), {}, {}};
  result.scale.resize(static_cast<std::size_t>(grid.elements()));
  if (detail::has_shift(q.scheme())) result.zero_point = result.scale;
  detail::learned_round_backward_op<detail::RealOf<X>>(
      dy, input, q, v, method, {result.x, result.v, result.scale, result.zero_point}, options);
  return result;
}

/// Writes AdaRound's first v, under which y is x. AutoRound's is zero.
template <class X>
void ada_round_initialize(const X& x, const AnyQParams& q, const AnyOutput& v,
                          const Options& options = {}) {
  detail::ada_round_initialize_op<detail::RealOf<X>>(AnyView(x), q, v, options);
}

/// Returns strength * sum (1 - |2h - 1|^beta), which drives each h to 0 or 1, and gives its
/// gradient.
template <class V>
double ada_round_penalty(const V& v, double beta, double strength, const Gradient& dv,
                         const Options& options = {}) {
  return detail::ada_round_penalty_op<detail::RealOf<V>>(AnyView(v), beta, strength, dv, options);
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
