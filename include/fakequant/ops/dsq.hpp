// Differentiable soft quantization (Gong et al., 2019). The forward is hard; the backward follows
// a tanh from each level to the next.
#pragma once

#include <vector>

#include "fakequant/formulas/learned.hpp"
#include "fakequant/ops/clip_range.hpp"

namespace fakequant {

/// For the range, see clip_range.hpp. The alpha in use is clamped to [2^-10, 1 - 2^-10], straight
/// through. Near 0 the curve is a staircase; near 1, a line.
struct DsqParams {
  Scheme scheme;
  AnyView alpha;  ///< one for each group, or one for all
  AnyView lower;  ///< may be `{}`
  AnyView upper;
};

struct DsqGradientBuffers {
  Gradient x = {}, alpha = {}, lower = {}, upper = {};
};

template <class Tensor>
struct DsqGradients {
  Tensor x;
  std::vector<detail::ComputeOf<Tensor>> alpha, lower, upper;
};

/// The gradients are those of the soft curve, rounded straight through to the hard level.
template <>
struct experimental::Estimator<DsqParams> : detail::ClipRange<1> {
  using Sum = detail::DsqBackward<float>::Sum;
  enum { kAlpha };
  static constexpr Names kNames{"dsq", "dsq_backward", "DsqQuantizer"};
  static constexpr Learned kLearned[] = {
      {"alpha", Learned::kSetting, "alphas", "alpha gradients", 3, 0.5},
      detail::kUpperEnds,
      detail::kLowerEnds};

  Number lowest;
  Number steps;  // from one end of the range to the other; or to zero, if it is mirrored

  Estimator(const Scheme& scheme, const DsqParams& params)
      : ClipRange(scheme, params),
        lowest(scheme.format.lowest()),
        steps(mirrored ? rule.fit.reach() : scheme.format.highest() - scheme.format.lowest()) {}

  template <class S>
  static auto fields(S& s) {
    return std::array{&s.alpha, &s.upper, &s.lower};
  }

  static const Scheme& scheme(const char* op, const DsqParams& params) {
    const Format& format = params.scheme.format;
    if (format.kind() != FormatKind::integer || detail::is_wide(format.codes())) {
      detail::fail(op, {"DSQ needs evenly spaced levels, at most 2^24 of them, got ", format});
    }
    return detail::check_clip_range(op, params.scheme, params.lower);
  }

  template <class T>
  static auto formula(const detail::LevelMap<T>& levels) {
    return detail::DsqBackward<T>(levels);
  }

  /// The formula takes the constants of each alpha's curve, not the alpha. They are found in
  /// doubles.
  template <class V>
  FAKEQUANT_FORMULA static detail::DsqCurve<V> curve_of(const V& alpha) noexcept {
    return detail::DsqCurve<V>(detail::clamp(alpha, V(0x1p-10), V(1 - 0x1p-10)));
  }

  template <int Count, class V>
  FAKEQUANT_FORMULA static void group_params(const V* alpha, V* params) noexcept {
    const auto curve = curve_of(Number(alpha->value));
    params[0] = V(curve.steepness.value);
    params[1] = V(curve.height.value);
    params[2] = V(curve.drift.value);
  }

  template <std::size_t Count, class Call, class T>
  static auto more_params(Call& call, const detail::ParamOperand<T>* alpha) {
    const std::int64_t count = alpha->shared ? 1 : call.empty() ? 0 : call.groups();
    T* values[Count];
    for (T*& array : values) array = call.arena().template take<T>(count);
    const T* const raw = alpha->values;
    detail::for_lanes<double>(count, [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
      const auto curve = curve_of(zeros.load(raw + i));
      curve.steepness.store(values[0] + i);
      curve.height.store(values[1] + i);
      curve.drift.store(values[2] + i);
    });
    return std::array{call.param(values[0], alpha->shared), call.param(values[1], alpha->shared),
                      call.param(values[2], alpha->shared)};
  }

  /// s = (upper - lower) / steps and z = qmin - lower / s, taken at the range that the grid spans.
  FAKEQUANT_FORMULA Number gradient(int k, const GroupSums& at) const {
    if (k == kAlpha) return Number(0) + at.sums[Sum::kOfAlpha] * at.group.scale;
    const Number shift = mirrored ? Number(0) : lowest - at.group.zero_point;
    const Number upper = (at.sums[Sum::kOfScale] + at.sums[Sum::kOfZeroPoint] * shift) / steps;
    return k == kUpper ? upper : Number(0) - at.sums[Sum::kOfZeroPoint] - upper;
  }
};

FAKEQUANT_ESTIMATOR_OP(dsq, Dsq);
FAKEQUANT_PREBUILT_ESTIMATOR(DsqParams);

/// Writes a first range for `pact` or `dsq`: that of LSQ's first step, but no wider than x's own.
/// `lower` may be `{}`.
template <class X>
FAKEQUANT_TAGGED void clip_range_initialize(const X& x, const Scheme& scheme,
                                            const AnyOutput& lower, const AnyOutput& upper,
                                            const Options& options = {}) {
  constexpr const char* kOp = "clip_range_initialize";
  detail::initialize<DsqParams>(kOp, x, detail::check_clip_range(kOp, scheme, lower), options,
                                AnyOutput(), upper, lower);
}

}  // namespace fakequant
