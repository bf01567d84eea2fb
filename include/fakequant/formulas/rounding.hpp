// Rounding to a whole number, in each mode.
#pragma once

#include "fakequant/core/scheme.hpp"
#include "fakequant/formulas/lane_math.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

template <class V>
FAKEQUANT_FORMULA V round_half_away(const V& a) noexcept {
  using T = typename V::Element;
  // Adding a whole half would carry the float just below a half up to one.
  const T almost_half = T(0.5) - power_of_two<T>(-LayoutOf<V>::kMantissaBits - 2);
  return trunc(a + with_sign_of(V(almost_half), a));
}

/// Stands in for a source of noise where the rounding is known not to be stochastic.
template <class V>
struct NoNoise {
  FAKEQUANT_FORMULA V noise() const noexcept { return V(0); }
};

/// With `SignedZero`, a zero result has the sign of `a`. `source.noise()` is uniform in [0, 1).
template <bool SignedZero = true, class V, class Source>
FAKEQUANT_FORMULA V round_whole(const V& a, Rounding mode, const Source& source) noexcept {
  if (!rarely(mode != Rounding::half_even)) return round_half_even(a);
  if (mode == Rounding::half_away) return round_half_away(a);
  if (mode == Rounding::half_up || mode == Rounding::stochastic) {
    const V below = floor(a);
    const V fraction = a - below;
    const auto up = mode == Rounding::half_up ? fraction >= V(0.5) : fraction > source.noise();
    const V rounded = below + keep(up, V(1));
    return SignedZero ? with_sign_of(rounded, a) : rounded;
  }
  if (mode == Rounding::floor) return floor(a);
  return mode == Rounding::ceil ? ceil(a) : trunc(a);
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
