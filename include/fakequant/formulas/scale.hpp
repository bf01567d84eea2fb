// From the range of a group to its scale and zero point, in float, as QParams hold them. A fit
// finds the scale that the values ask for, and a store turns that into one that can be stored.
#pragma once

#include <algorithm>
#include <cfloat>

#include "fakequant/core/parameter_checks.hpp"
#include "fakequant/formulas/level_map.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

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
        fits_zero_point_(has_zero_point(scheme)) {
    const ScaleFit fit = info(scheme.scale_rule).fit;
    const bool integer = scheme.format.kind() == FormatKind::integer;
    if (integer && scheme.symmetry == Symmetry::symmetric)
      reach_down_ = reach_up_ = std::min(reach_down_, reach_up_);
    if (fit.kind == ScaleFit::kHalfRange) reach_down_ = reach_up_ = steps_ / 2;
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

  /// The scale for the range from `low` to `high`, which holds 0.
  template <class V>
  FAKEQUANT_FORMULA V scale(const V& low, const V& high) const noexcept {
    const V depth = magnitude(low);
    if (by_exponent_) return power_of_two_for(max(depth, high));
    if (fits_zero_point_) {
      const V steps(steps_);
      const V width = high - low;
      return select(width < infinity<V>(), width / steps, high / steps + depth / steps);
    }
    const auto down = bit_cast<std::int32_t>(reach_down_);  // CUDA may flush a compared float
    const auto up = bit_cast<std::int32_t>(reach_up_);
    if (down == up && up > 0) return max(depth, high) / V(reach_up_);
    return max(down > 0 ? depth / V(reach_down_) : V(0), up > 0 ? high / V(reach_up_) : V(0));
  }

  template <class V>
  FAKEQUANT_FORMULA V zero_point(const V& low, const V& scale) const noexcept {
    if (!fits_zero_point_) return V(zero_point_);
    return clamp(V(lowest_) - round_half_even(low / scale), V(lowest_), V(highest_));
  }

  /// The largest scale under which no level overflows.
  template <class V>
  FAKEQUANT_FORMULA V limit(const V& zero_point) const noexcept {
    return V(0x1.fffffap127F) / max(max(zero_point - V(lowest_), V(highest_) - zero_point), V(1));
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
  bool fits_zero_point_;
  bool by_exponent_ = false;
  float over_top_binade_ = 0;
  float keeps_exponent_to_ = 2;  // the largest mantissa of absmax that does not raise the exponent
};

/// A scheme's ScaleStorage, as constants.
class ScaleStore {
 public:
  explicit ScaleStore(const Scheme& scheme)
      : kind_(storage_of(scheme).kind),
        least_(least_scale(scheme)),
        of_zeros_(std::max(least_, kUsualLeastScale)) {
    const ScaleStorage& storage = storage_of(scheme);
    // A stored exponent multiplies an integer that has first been divided by its top binade.
    if (kind_ == ScaleStorage::kExponent && scheme.format.kind() == FormatKind::integer)
      exponent_shift_ = exponent_of(scheme.format.highest());
    if (storage.least != 0)
      least_ = of_zeros_ =
          static_cast<float>(storage.least * power_of_two<double>(-exponent_shift_));
    if (kind_ != ScaleStorage::kSmallFloat) return;
    small_float_ = SmallFloat<float>(storage.format);
    most_ = static_cast<float>(largest_value(storage.format));
  }

  /// Chooses the tensor scale under which `abs_max` needs the largest stored scale, and returns it.
  float fit_tensor_scale(float abs_max, float highest_level) {
    using V = One<float>;
    // The bounds keep the largest step finite, and the reciprocal of the smallest.
    return tensor_scale_ =
               clamp(V(abs_max) / (V(most_) * V(highest_level)), V(0x1p-120F), V(0x1p119F)).value;
  }

  /// The stored scale that stands for the wanted one. `zeros` marks groups that hold only zero.
  template <class V>
  FAKEQUANT_FORMULA V operator()(const V& wanted, const typename V::Mask& zeros) const noexcept {
    if (kind_ == ScaleStorage::kSmallFloat)
      return small_float_.round_short(clamp(wanted / V(tensor_scale_), V(least_), V(most_)));
    const V scale = max(wanted, select(zeros, V(of_zeros_), V(least_)));
    if (kind_ != ScaleStorage::kPowerOfTwo) return scale;
    const V power = power_below(scale);
    return power + keep(power < scale, power);
  }

  /// Lowers a stored scale to the fit's limit, unless the storage has a largest value of its own.
  template <class V>
  FAKEQUANT_FORMULA V limited(const V& scale, const RangeFit& fit, const V& zero) const noexcept {
    if (kind_ == ScaleStorage::kFloat) return min(scale, fit.limit(zero));
    return kind_ == ScaleStorage::kPowerOfTwo ? min(scale, power_below(fit.limit(zero))) : scale;
  }

  /// The bit pattern of a scale that is stored as an exponent or a small float.
  int code(float scale) const {
    if (kind_ == ScaleStorage::kExponent)
      return exponent_of(exact_double(scale)) + 127 + exponent_shift_;
    return static_cast<int>(small_float_.encode(One<float>(scale)).value);
  }

 private:
  ScaleStorage::Kind kind_;
  int exponent_shift_ = 0;
  float least_;
  float of_zeros_;
  float most_ = 0;
  float tensor_scale_ = 1;
  SmallFloat<float> small_float_;
};

struct RangeToScale {
  RangeFit fit;
  ScaleStore store;

  FAKEQUANT_NOINLINE explicit RangeToScale(const Scheme& scheme) : fit(scheme), store(scheme) {}

  /// The ends are finite; or +inf and -inf, for a group that held nothing finite.
  template <class V>
  FAKEQUANT_FORMULA Group<V> operator()(const V& least, const V& most) const noexcept {
    const V low = min(least, V(0));
    const V high = max(most, V(0));
    const V scale = store(fit.scale(low, high), low == high);
    const V zero_point = fit.zero_point(low, scale);
    return {store.limited(scale, fit, zero_point), zero_point};
  }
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

}  // namespace fakequant::detail::FAKEQUANT_ABI
