// One step of the search for the scale, and any zero point or offset, with the least weighted
// squared error: from a candidate to stored parameters, and from their sums to better ones.
#pragma once

#include <cfloat>

#include "fakequant/formulas/group_errors.hpp"
#include "fakequant/formulas/scale.hpp"
#include "fakequant/formulas/search_candidates.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Parameters, and their error in squares of the group's first step.
template <class V>
struct Scored {
  Group<V> group;
  V error;

  /// A tie keeps the earlier, and an error that is not finite never wins.
  FAKEQUANT_FORMULA Scored or_better(const Scored& other) const noexcept {
    const auto better = (other.error < error) & (other.error > negative_infinity<V>());
    return {{select(better, other.group.scale, group.scale),
             select(better, other.group.zero_point, group.zero_point)},
            select(better, other.error, error)};
  }
};

/// Like RangeToScale, it leaves nested scales and offsets as floats. A group's `first` parameters
/// are those that its range asks for, with the whole step as the scale, which is a normal float.
class ScaleSearch {
 public:
  ScaleSearch(const Scheme& scheme, float tensor_scale)
      : plain_(scheme),
        tensor_scale_(tensor_scale),
        lowest_(static_cast<float>(scheme.format.lowest())),
        highest_(static_cast<float>(scheme.format.highest())),
        has_zero_point_(has_zero_point(scheme)),
        by_powers_(has_power_of_two_scales(scheme)) {
    using V = One<float>;
    plain_.store.use_tensor_scale(tensor_scale);
    most_ = plain_.fit.limit(has_zero_point_ ? V(lowest_) : V(default_zero_point(scheme))).value;
    if (by_powers_) most_ = power_below(V(most_)).value;
    least_ = scheme.signed_scales ? -most_ : 0;
  }

  FAKEQUANT_FORMULA const RangeToScale& plain() const noexcept { return plain_; }

  template <class V>
  FAKEQUANT_FORMULA Group<V> first(const Range<V>& ends, const V& zero_point) const noexcept {
    const auto [low, high] = plain_.fit.range(ends.low, ends.high);
    const V wanted = plain_.fit.scale(low, high);
    const V step = with_sign_of(clamp(magnitude(wanted), V(4 * FLT_MIN), V(most_)), wanted);
    return {step, plain_.fit.fits_offset() ? plain_.fit.offset(low, step) : zero_point};
  }

  template <class V>
  FAKEQUANT_FORMULA Group<V> trial(const Group<V>& first,
                                   const SearchCandidate& candidate) const noexcept {
    const V ratio(candidate.ratio);
    const V step = first.scale * ratio;
    const bool middle = candidate.pivot == SearchCandidate::kMiddle;
    const V end(candidate.pivot == SearchCandidate::kLowest ? lowest_ : highest_);
    V z = first.zero_point;
    if (plain_.fit.fits_offset()) {
      z = z + (first.scale - step) * (middle ? (V(lowest_) + V(highest_)) * V(0.5) : end);
    } else if (has_zero_point_ && !middle) {
      z = clamp(round_half_even(end - (end - z) / ratio), V(lowest_), V(highest_)) + V(0);
    }
    return stored(Group<V>{step, z});
  }

  /// The factor from squares of a group's step to squares of its first step.
  template <class V>
  FAKEQUANT_FORMULA V worth(const V& scale, const V& first_step) const noexcept {
    const V ratio = scale * V(tensor_scale_) / first_step;
    return ratio * ratio;
  }

  /// The stored parameters nearest to the least-squares line through a trial's levels. Their error
  /// is that with the same levels, which rounding to the nearest again can only lower.
  template <class V>
  FAKEQUANT_FORMULA Scored<V> refit(const Group<V>& trial, const ErrorSums<V>& sums,
                                    const V& worth) const noexcept {
    const bool offset = plain_.fit.fits_offset();
    const V step = trial.scale * V(tensor_scale_);
    const V spread = offset ? sums.one * sums.qq - sums.q * sums.q : sums.qq;
    const V slope =
        keep(spread > V(0), (offset ? sums.one * sums.rq - sums.q * sums.r : sums.rq) / spread);
    const V rise = offset ? step * (sums.r - slope * sums.q) / sums.one : V(0);
    const Group<V> line = stored(Group<V>{step + step * slope, trial.zero_point + rise});
    const V stored_rise = offset ? (line.zero_point - trial.zero_point) / step : V(0);
    return {line, sums.error_after((line.scale - trial.scale) / trial.scale, stored_rise) * worth};
  }

  /// The scale to find the sums of a group with, since a stored one may be zero.
  template <class V>
  FAKEQUANT_FORMULA V divisor(const V& scale, const V& first_step) const noexcept {
    return select(scale == V(0), first_step / V(tensor_scale_), scale);
  }

  /// The error under a stored scale, from the sums under its `divisor`.
  template <class V>
  FAKEQUANT_FORMULA V error(const V& scale, const ErrorSums<V>& sums,
                            const V& first_step) const noexcept {
    return select(scale == V(0), sums.error_after(V(-1), V(0)), sums.rr * worth(scale, first_step));
  }

 private:
  template <class V>
  FAKEQUANT_FORMULA Group<V> stored(const Group<V>& wanted) const noexcept {
    const auto& [fit, store] = plain_;
    const V step =
        clamp(by_powers_ ? power_above(wanted.scale) : wanted.scale, V(least_), V(most_));
    const V scale = store(step, V::Mask::from_bitset(0));
    if (!fit.fits_offset()) return {scale, wanted.zero_point};
    const V offset = store.nearest(wanted.zero_point);
    return {scale, fit.holds_zero() ? min(offset, V(0)) : offset};
  }

  RangeToScale plain_;
  float tensor_scale_;
  float lowest_;  // of the levels
  float highest_;
  float least_;  // of the steps
  float most_;
  bool has_zero_point_;
  bool by_powers_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
