// From the range of a group to its scale and zero point. Always in float, as QParams are.
#pragma once

#include <algorithm>
#include <cfloat>

#include "fakequant/formulas/small_float.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

template <class V>
struct ScaleAndZero {
  V scale;
  V zero_point;
};

class RangeToScale {
 public:
  FAKEQUANT_NOINLINE explicit RangeToScale(const Scheme& scheme)
      : rule_(scheme.scale_rule),
        lowest_(static_cast<float>(scheme.format.lowest())),
        highest_(static_cast<float>(scheme.format.highest())),
        zero_point_(static_cast<float>(default_zero_point(scheme))),
        least_(least_scale(scheme)),
        of_zeros_(std::max(least_, kUsualLeastScale)) {
    const Format& format = scheme.format;
    const bool integer = format.kind() == FormatKind::integer;
    const bool affine = scheme.symmetry == Symmetry::affine;
    fits_zero_point_ = affine && !is_wide(format.codes());
    steps_ = fits_zero_point_ ? highest_ - lowest_ : 0;
    reach_down_ = zero_point_ - lowest_;
    reach_up_ = highest_ - zero_point_;
    if (integer && !affine) reach_down_ = reach_up_ = std::min(reach_down_, reach_up_);
    if (rule_ == ScaleRule::half_range) reach_down_ = reach_up_ = (highest_ - lowest_) / 2;
    reaches_down_ = reach_down_ > 0;
    reaches_up_ = reach_up_ > 0;
    if (is_mx(rule_)) prepare_mx(format);
  }

  /// How many steps lie between the zero point and the end of a symmetric range.
  float reach() const { return reach_up_; }

  /// Takes NVFP4's tensor scale from the largest magnitude of the tensor, and returns it.
  float fit_tensor_scale(float abs_max) {
    using V = One<float>;
    // The bounds keep the largest step finite, and the reciprocal of the smallest.
    const V wanted = V(abs_max) / (V(kE4m3Highest) * V(highest_));
    tensor_scale_ = clamp(wanted, V(0x1p-120F), V(0x1p119F)).value;
    return tensor_scale_;
  }

  /// The ends are finite; or +inf and -inf, for a group that held nothing finite.
  template <class V>
  FAKEQUANT_FORMULA ScaleAndZero<V> operator()(const V& least, const V& most) const noexcept {
    const V low = min(least, V(0));
    const V high = max(most, V(0));
    const V depth = magnitude(low);
    if (is_mx(rule_)) return {mx_scale(max(depth, high)), V(0)};
    if (rule_ == ScaleRule::nvfp4) return {block_scale(max(depth, high)), V(0)};

    V scale = select(low == high, V(of_zeros_), V(least_));
    if (fits_zero_point_) {
      const V steps(steps_);
      const V width = high - low;
      scale =
          max(select(width < infinity<V>(), width / steps, high / steps + depth / steps), scale);
    } else {
      if (reaches_down_) scale = max(depth / V(reach_down_), scale);
      if (reaches_up_) scale = max(high / V(reach_up_), scale);
    }
    if (rule_ == ScaleRule::power_of_two) {
      const V power = power_below(scale);
      scale = power + keep(power < scale, power);
    }
    V zero_point(zero_point_);
    if (fits_zero_point_) {
      zero_point = clamp(V(lowest_) - round_half_even(low / scale), V(lowest_), V(highest_));
    }
    // No level may overflow.
    const V farthest = max(max(zero_point - V(lowest_), V(highest_) - zero_point), V(1));
    const V limit = V(0x1.fffffap127F) / farthest;
    return {min(scale, rule_ == ScaleRule::power_of_two ? power_below(limit) : limit), zero_point};
  }

 private:
  static constexpr float kE4m3Highest = 448;

  void prepare_mx(const Format& format) {
    const int top_exponent = exponent_of(format.highest());
    const bool integer = format.kind() == FormatKind::integer;
    const int mantissa_bits = integer ? top_exponent : format.floating().mantissa_bits;
    over_top_binade_ = static_cast<float>(power_of_two<double>(-top_exponent));
    // The stored scale goes down to 2^-127. For integers it multiplies code / 2^top_exponent.
    least_mx_scale_ = static_cast<float>(power_of_two<double>(-127 - (integer ? top_exponent : 0)));
    if (rule_ == ScaleRule::mx_ceil) keeps_exponent_to_ = 1;
    if (rule_ == ScaleRule::mx_rceil) keeps_exponent_to_ = highest_ * over_top_binade_;
    if (rule_ == ScaleRule::mx_even) {
      keeps_exponent_to_ =
          bit_cast<float>(bits_of(2 - power_of_two<float>(-mantissa_bits - 1)) - 1);
    }
  }

  template <class V>
  FAKEQUANT_FORMULA V mx_scale(const V& abs_max) const noexcept {
    // Doubling a small value first makes the one subnormal binade that matters normal.
    const auto small = abs_max < V(1);
    const V lifted = abs_max + keep(small, abs_max);
    const V power = power_below(lifted);
    const V scale = power * select(small, V(over_top_binade_) * V(0.5), V(over_top_binade_));
    const V raised = scale + keep(lifted > power * V(keeps_exponent_to_), scale);
    return clamp(raised, V(least_mx_scale_), V(over_top_binade_) * V(0x1p127F));
  }

  template <class V>
  FAKEQUANT_FORMULA V block_scale(const V& abs_max) const noexcept {
    const V wanted = abs_max / V(highest_) / V(tensor_scale_);
    return e4m3_.round_to_nearest(clamp(wanted, V(e4m3_.least_normal), V(kE4m3Highest)));
  }

  ScaleRule rule_;
  float lowest_;
  float highest_;
  float zero_point_;
  float least_;
  float of_zeros_;  // the scale of a range that holds only zero
  float steps_;
  bool fits_zero_point_;
  bool reaches_down_;
  bool reaches_up_;
  float reach_down_;
  float reach_up_;
  float over_top_binade_ = 0;
  float least_mx_scale_ = 0;
  float keeps_exponent_to_ = 2;  // the largest mantissa of absmax that does not raise the exponent
  float tensor_scale_ = 1;
  SmallFloat<float> e4m3_{float8_e4m3fn};
};

/// An end of a range as RangeToScale takes it: the nearest float, which overflow does not make
/// infinite.
template <class T>
FAKEQUANT_FORMULA float range_end(T end) noexcept {
  if (sizeof(T) == sizeof(float) || !is_finite(end)) return exact::convert<float>(end);
  return exact::convert<float>(clamp(One<T>(end), One<T>(-FLT_MAX), One<T>(FLT_MAX)).value);
}

/// One step of a moving average.
FAKEQUANT_FORMULA double moving_average(double average, double value, double decay) noexcept {
  using V = One<double>;
  // Written as a move toward the value, so that a steady value is reached and kept exactly.
  const V gap = V(value) * V(0.5) - V(average) * V(0.5);
  const V half_move = gap * (V(1) - V(decay));
  return decay == 0 ? value : (V(average) + half_move + half_move).value;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
