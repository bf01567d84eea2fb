// Trained quantization thresholds (Jain et al., 2020): a learned power-of-two step.
#pragma once

#include <vector>

#include "fakequant/formulas/learned.hpp"
#include "fakequant/ops/learned.hpp"

namespace fakequant {

/// The step in use is 2^ceil(log2_threshold) / 2^(bits - 1), or / 2^bits for an affine unsigned
/// format, from the scheme's least scale to 2^95. The gradient passes straight through the ceiling
/// and those bounds.
struct TqtParams {
  Scheme scheme;
  AnyView log2_threshold;
};

struct TqtGradientBuffers {
  Gradient x = {}, log2_threshold = {};
};

template <class Tensor>
struct TqtGradients {
  Tensor x;
  std::vector<detail::ComputeOf<Tensor>> log2_threshold;
};

/// dx is as in LSQ. The threshold gets LSQ's unscaled dy/ds, times s ln 2.
template <>
struct experimental::Estimator<TqtParams> : detail::EstimatorBase {
  enum { kLog2Threshold, kRaws };
  static constexpr Names kNames{"tqt", "tqt_backward", "TqtQuantizer"};
  static constexpr Learned kLearned[] = {
      {"log2_threshold", Learned::kAlways, "thresholds", "threshold gradients", 1}};
  static constexpr bool kGroupsAreValid = true;

  double least_scale;
  float zero_point;
  float least_exponent;
  float threshold_exponent = 0;  // log2 of the threshold, in steps

  /// The threshold is the first power of two that no level exceeds or, for integers, reaches.
  Estimator(const Scheme& scheme, const TqtParams& /*params*/)
      : least_scale(detail::least_scale(scheme)),
        zero_point(detail::fixed_zero_point(scheme)),
        least_exponent(exponent_above(least_scale, false)) {
    const double highest = scheme.format.highest() - zero_point;
    if (highest > 0)
      threshold_exponent = exponent_above(highest, scheme.format.kind() == FormatKind::integer);
  }

  static float exponent_above(double value, bool strictly) {
    const int below = detail::exponent_of(value);
    return static_cast<float>(below + (strictly || value > detail::power_of_two<double>(below)));
  }

  template <class S>
  static auto fields(S& s) {
    return std::array{&s.log2_threshold};
  }

  static Scheme scheme(const char* op, const TqtParams& params) {
    Scheme scheme = params.scheme;
    if (scheme.scale_rule == ScaleRule::power_of_two) scheme.scale_rule = ScaleRule::fit;
    detail::check_learnable(op, scheme);
    scheme.scale_rule = ScaleRule::power_of_two;
    return scheme;
  }

  template <class V>
  FAKEQUANT_FORMULA detail::Group<V> group(const V* raw) const noexcept {
    const V exponent = clamp(ceil(*raw) - V(threshold_exponent), V(least_exponent), V(95));
    return {from_exponent_field(exponent + V(detail::LayoutOf<V>::kBias)), V(zero_point)};
  }

  template <class T>
  static auto formula(const detail::LevelMap<T>& levels) {
    return detail::LsqBackward<T>(levels);
  }

  FAKEQUANT_FORMULA static Number gradient(int /*k*/, const GroupSums& at) {
    return at.sums[0] * at.group.scale * Number(detail::kLn2);
  }

  double first_value(int /*k*/, const Start& start) const {
    double end = start.upper > 0 ? start.upper : start.lower < 0 ? -start.lower : 1;
    // At 2 bits a fitted end is one step, and the threshold of that step is two.
    if (start.abs_max == 0 && threshold_exponent == 1) end = (Number(end) * Number(1.5)).value;
    return (portable_log(Number(std::max(end, least_scale))) / Number(detail::kLn2)).value;
  }
};

FAKEQUANT_ESTIMATOR_OP(tqt, Tqt);
FAKEQUANT_PREBUILT_ESTIMATOR(TqtParams);

/// Writes log2 of the upper end that `clip_range_initialize` gives. Where that end is 0, it takes
/// the depth of the lower end, or else 1.
template <class X>
FAKEQUANT_TAGGED void tqt_initialize(const X& x, const Scheme& scheme,
                                     const AnyOutput& log2_threshold, const Options& options = {}) {
  constexpr const char* kOp = "tqt_initialize";
  const Scheme checked = experimental::Estimator<TqtParams>::scheme(kOp, {scheme, {}});
  detail::initialize<TqtParams>(kOp, x, checked, options, log2_threshold);
}

}  // namespace fakequant
