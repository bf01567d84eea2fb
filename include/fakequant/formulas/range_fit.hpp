// The scale, zero point or offset that the range of a group asks for, before it is stored.
#pragma once

#include <algorithm>

#include "fakequant/formulas/level_map.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class V>
struct Range {
  V low;
  V high;
};

/// A scheme's ScaleFit, as constants.
class RangeFit {
 public:
  explicit RangeFit(const Scheme& scheme)
      : lowest_(static_cast<float>(scheme.format.lowest())),
        highest_(static_cast<float>(scheme.format.highest())),
        zero_point_(static_cast<float>(default_zero_point(scheme))),
        reach_down_(zero_point_ - lowest_),
        reach_up_(highest_ - zero_point_),
        steps_(highest_ - lowest_),
        farthest_(reach_down_ < reach_up_ ? reach_up_ : -reach_down_),
        below_limits_(0x1p125F /
                      (std::abs(lowest_) + std::abs(highest_) + std::abs(zero_point_) + 1)),
        fits_zero_point_(has_zero_point(scheme)),
        fits_offset_(has_offset(scheme)),
        fits_sign_(fits_signs(scheme)),
        holds_zero_(!fits_offset_ || (scheme.nested && scheme.nested->codes.qmin == 0)) {
    const ScaleFit fit = info(scheme.scale_rule).fit;
    const bool integer = scheme.format.kind() == FormatKind::integer;
    if (integer && scheme.symmetry == Symmetry::symmetric)
      reach_down_ = reach_up_ = std::min(reach_down_, reach_up_);
    if (fit.kind == ScaleFit::kHalfRange) reach_down_ = reach_up_ = steps_ / 2;
    if (fit.kind == ScaleFit::kMean) reach_down_ = reach_up_ = 1;
    if (fit.kind != ScaleFit::kExponent) return;
    const int top_exponent = exponent_of(scheme.format.highest());
    const int mantissa_bits = integer ? top_exponent : scheme.format.floating().mantissa_bits;
    const float rounds_down_to =
        bit_cast<float>(bits_of(2 - power_of_two<float>(-mantissa_bits - 1)) - 1);
    by_exponent_ = true;
    over_top_binade_ = static_cast<float>(power_of_two<double>(-top_exponent));
    if (fit.raise == ScaleFit::kUnlessExact) keeps_exponent_to_ = 1;
    if (fit.raise == ScaleFit::kIfClipped) keeps_exponent_to_ = highest_ * over_top_binade_;
    if (fit.raise == ScaleFit::kIfRoundedUp) keeps_exponent_to_ = rounds_down_to;
  }

  /// How many steps lie between the zero point and the end of a symmetric range.
  float reach() const { return reach_up_; }

  FAKEQUANT_FORMULA bool fits_offset() const noexcept { return fits_offset_; }

  /// Whether an offset cannot be positive.
  FAKEQUANT_FORMULA bool holds_zero() const noexcept { return holds_zero_; }

  /// The range to fit: with an offset the group's own, and otherwise one that holds 0. Offsets
  /// that are nested without a sign must all have one sign, so theirs starts at 0 or below.
  template <class V>
  FAKEQUANT_FORMULA Range<V> range(const V& least, const V& most) const noexcept {
    if (!fits_offset_) return {min(least, V(0)), max(most, V(0))};
    const auto any = least <= most;
    return {holds_zero_ ? min(least, V(0)) : keep(any, least), keep(any, most)};
  }

  template <class V>
  FAKEQUANT_FORMULA V scale(const V& low, const V& high) const noexcept {
    const V depth = magnitude(low);
    if (by_exponent_) return power_of_two_for(max(depth, high));
    if (fits_zero_point_ || fits_offset_) {
      const V steps(steps_);
      const V width = high - low;
      return select(width < infinity<V>(), width / steps, high / steps + depth / steps);
    }
    if (fits_sign_) return select(depth < high, high, low) / V(farthest_);
    const auto down = bit_cast<std::int32_t>(reach_down_);  // CUDA may flush a compared float
    const auto up = bit_cast<std::int32_t>(reach_up_);
    if (down == up && up > 0) return max(depth, high) / V(reach_up_);
    return max(down > 0 ? depth / V(reach_down_) : V(0), up > 0 ? high / V(reach_up_) : V(0));
  }

  template <class V>
  FAKEQUANT_FORMULA V zero_point(const V& low, const V& scale) const noexcept {
    if (!fits_zero_point_) return V(zero_point_);
    const V steps = keep(scale > V(0), round_half_even(low / scale));
    return clamp(V(lowest_) - steps, V(lowest_), V(highest_));
  }

  /// The offset that puts the lowest level at `low`.
  template <class V>
  FAKEQUANT_FORMULA V offset(const V& low, const V& scale) const noexcept {
    return low - V(lowest_) * scale;
  }

  /// The largest scale under which no level overflows.
  template <class V>
  FAKEQUANT_FORMULA V limit(const V& zero_point) const noexcept {
    return V(0x1.fffffap127F) / max(max(zero_point - V(lowest_), V(highest_) - zero_point), V(1));
  }

  template <class V>
  FAKEQUANT_FORMULA typename V::Mask nears_limit(const V& scale) const noexcept {
    return magnitude(scale) >= V(below_limits_);
  }

 private:
  template <class V>
  FAKEQUANT_FORMULA V power_of_two_for(const V& abs_max) const noexcept {
    // Doubling a small value first makes the one subnormal binade that matters normal.
    const auto small = abs_max < V(1);
    const V lifted = abs_max + keep(small, abs_max);
    const V power = power_below(lifted);
    const V scale = power * select(small, V(over_top_binade_) * V(0.5), V(over_top_binade_));
    const V raised = scale + keep(lifted > power * V(keeps_exponent_to_), scale);
    return min(raised, V(over_top_binade_) * V(0x1p127F));
  }

  float lowest_;
  float highest_;
  float zero_point_;
  float reach_down_;
  float reach_up_;
  float steps_;
  float farthest_;  // the level that is farthest from the zero point, counted from there
  float below_limits_;
  bool fits_zero_point_;
  bool fits_offset_;
  bool fits_sign_;
  bool holds_zero_;
  bool by_exponent_ = false;
  float over_top_binade_ = 0;
  float keeps_exponent_to_ = 2;  // the largest mantissa of absmax that does not raise the exponent
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
