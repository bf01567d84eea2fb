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
    const V scale = store.needs_limit() ? store.limited(wanted, fit.limit(zero_point)) : wanted;
    return {scale, fit.fits_offset() ? store.nearest(fit.offset(low, scale)) : zero_point};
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
