// From the range of a group to its scale and zero point, in float, as QParams hold them. A fit
// finds the scale that the values ask for, and a store turns that into one that can be stored.
#pragma once

#include <cfloat>

#include "fakequant/formulas/range_fit.hpp"
#include "fakequant/formulas/scale_store.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// It leaves nested scales and offsets as floats, for a NestStore to finish.
struct RangeToScale {
  RangeFit fit;
  ScaleStore store;

  FAKEQUANT_NOINLINE explicit RangeToScale(const Scheme& scheme)
      : fit(scheme), store(scheme, scheme.nested ? kFloatScales : storage_of(scheme)) {}

  /// The ends are finite; or +inf and -inf, for a group that held nothing finite.
  template <class V>
  FAKEQUANT_FORMULA Group<V> operator()(const V& least, const V& most) const noexcept {
    const auto [low, high] = fit.range(least, most);
    const V wanted = store(fit.scale(low, high), low == high);
    const V zero_point = fit.zero_point(low, wanted);
    V scale = wanted;
    if (store.needs_limit() && rarely(any_lane(fit.nears_limit(wanted))))
      scale = store.limited(wanted, fit.limit(zero_point));
    return {scale, fit.fits_offset() ? store.nearest(fit.offset(low, scale)) : zero_point};
  }
};

/// An end of a range as RangeToScale takes it: the nearest float, which overflow does not make
/// infinite.
template <class V>
FAKEQUANT_FORMULA V range_ends(const V& ends) noexcept {
  return round_to_float(select(is_not_finite(ends), ends, clamp(ends, V(-FLT_MAX), V(FLT_MAX))));
}

template <class T>
FAKEQUANT_FORMULA float range_end(T end) noexcept {
  return exact::convert<float>(sizeof(T) == sizeof(float) ? end : range_ends(One<T>(end)).value);
}

/// One step of a moving average.
template <class V>
FAKEQUANT_FORMULA V moving_average(const V& average, const V& value, const V& decay) noexcept {
  // Written as a move toward the value, so that a steady value is reached and kept exactly.
  const V gap = value * V(0.5) - average * V(0.5);
  const V half_move = gap * (V(1) - decay);
  return select(decay == V(0), value, average + half_move + half_move);
}

/// The same for both ends of a range. One that is not finite has no values, and a first one is
/// taken as it is.
template <class V>
FAKEQUANT_FORMULA Range<V> average_range(const Range<V>& before, const Range<V>& now,
                                         const V& decay) noexcept {
  const V kept = select(is_not_finite(before.low), V(0), decay);
  const V high = moving_average(before.high, now.high, kept);
  const V low = min(high, moving_average(before.low, now.low, kept));
  const auto is_empty = is_not_finite(now.low);
  return {select(is_empty, before.low, low), select(is_empty, before.high, high)};
}

/// The same for the largest magnitude in a range. An average of zero has yet to start.
template <class V>
FAKEQUANT_FORMULA V average_abs_max(const V& before, const Range<V>& now, const V& decay) noexcept {
  const V size = max(magnitude(now.low), magnitude(now.high));
  return select(is_not_finite(size), before,
                moving_average(before, size, keep(before > V(0), decay)));
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
