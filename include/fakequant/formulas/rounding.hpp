// Rounding to a whole number, in each mode.
#pragma once

#include "fakequant/formulas/lane_math.hpp"
#include "fakequant/scheme/scheme.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// The float just below one half. Adding a true half to that float would round the sum up to one.
template <class T>
inline constexpr T kAlmostHalf = T(0.5) -
                                 T(0.25) / (std::int64_t{1} << FloatLayout<T>::kMantissaBits);

template <class V>
FAKEQUANT_FORMULA V round_half_away(const V& a) noexcept {
  constexpr auto kNudge = kAlmostHalf<typename V::Element>;
#if defined(__CUDA_ARCH__)
  return trunc(a + copy_sign(V(kNudge), a));
#else
  return trunc(a + select_by_sign(a, V(-kNudge), V(kNudge)));
#endif
}

/// A faster half_up, for magnitudes below 2^23 and for callers that ignore the sign of zero.
template <class V>
FAKEQUANT_FORMULA V round_small_half_up(const V& a) noexcept {
  constexpr auto kNudge = kAlmostHalf<typename V::Element>;
  return floor(a + select_by_sign(a, V(0.5), V(kNudge)));
}

/// A source of noise that is already known. The default is for a rounding that needs none.
template <class V>
struct GivenNoise {
  V uniform = V(0);

  FAKEQUANT_FORMULA V noise() const noexcept { return uniform; }
};

/// A zero result has the sign of `a`, except under stochastic rounding. `source.noise()` is uniform
/// in [0, 1).
template <Rounding Mode, class V, class Source>
FAKEQUANT_FORMULA V round_as(const V& a, const Source& source) noexcept {
  if constexpr (Mode == Rounding::half_even) return round_half_even(a);
  if constexpr (Mode == Rounding::half_away) return round_half_away(a);
  if constexpr (Mode == Rounding::half_up) return ceil(floor(a + a) * V(0.5));
  if constexpr (Mode == Rounding::floor) return floor(a);
  if constexpr (Mode == Rounding::ceil) return ceil(a);
  if constexpr (Mode == Rounding::toward_zero) return trunc(a);
  if constexpr (Mode == Rounding::stochastic) {
    const V below = floor(a);
    return below + keep(a - below > source.noise(), V(1));
  }
}

/// A zero result has the sign of `a` in every mode.
template <class V, class Source>
FAKEQUANT_FORMULA V round_whole(const V& a, Rounding mode, const Source& source) noexcept {
  if (!rarely(mode != Rounding::half_even)) return round_as<Rounding::half_even>(a, source);
  if (mode == Rounding::half_away) return round_as<Rounding::half_away>(a, source);
  if (mode == Rounding::half_up) return round_as<Rounding::half_up>(a, source);
  if (mode == Rounding::floor) return round_as<Rounding::floor>(a, source);
  if (mode == Rounding::ceil) return round_as<Rounding::ceil>(a, source);
  if (mode == Rounding::toward_zero) return round_as<Rounding::toward_zero>(a, source);
  return copy_sign(round_as<Rounding::stochastic>(a, source), a);
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
