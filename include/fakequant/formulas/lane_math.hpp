// Small functions over any lane type, built from its primitives.
#pragma once

#include "fakequant/simd/scalar.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class V>
using LayoutOf = FloatLayout<typename V::Element>;

template <class V>
FAKEQUANT_FORMULA V infinity() noexcept {
  return V::from_bits(LayoutOf<V>::kInfinity);
}

template <class V>
FAKEQUANT_FORMULA V negative_infinity() noexcept {
  return V::from_bits(LayoutOf<V>::kInfinity | LayoutOf<V>::kSign);
}

template <class V>
FAKEQUANT_FORMULA V quiet_nan() noexcept {
  return V::from_bits(LayoutOf<V>::kInfinity | LayoutOf<V>::kInfinity >> 1);
}

template <class V>
FAKEQUANT_FORMULA V magnitude(const V& a) noexcept {
  return bit_and(a, V::from_bits(~LayoutOf<V>::kSign));
}

/// `a`, made negative wherever `sign` has its sign bit set.
template <class V>
FAKEQUANT_FORMULA V with_sign_of(const V& a, const V& sign) noexcept {
  return bit_or(a, bit_and(sign, V::from_bits(LayoutOf<V>::kSign)));
}

/// The same for an `a` that has no sign bit where `sign` has none.
template <class V>
FAKEQUANT_FORMULA V copy_sign(const V& a, const V& sign) noexcept {
  return with_sign_of(a, sign);
}

/// These two keep a NaN. If both are zeros they give either, and `bound` is not NaN.
template <class V>
FAKEQUANT_FORMULA V at_least(const V& a, const V& bound) noexcept {
  return max(bound, a);
}

template <class V>
FAKEQUANT_FORMULA V at_most(const V& a, const V& bound) noexcept {
  return min(bound, a);
}

// A GPU has one instruction for each of those.
#if defined(__CUDA_ARCH__)
FAKEQUANT_FORMULA One<float> magnitude(const One<float>& a) noexcept {
  return One<float>(exact::magnitude(a.value));
}
FAKEQUANT_FORMULA One<float> copy_sign(One<float> a, const One<float>& sign) noexcept {
  asm("copysign.f32 %0, %1, %2;" : "=f"(a.value) : "f"(sign.value), "f"(a.value));
  return a;
}
#if __CUDA_ARCH__ >= 800
FAKEQUANT_FORMULA One<float> at_least(One<float> a, const One<float>& bound) noexcept {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a.value) : "f"(a.value), "f"(bound.value));
  return a;
}
FAKEQUANT_FORMULA One<float> at_most(One<float> a, const One<float>& bound) noexcept {
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(a.value) : "f"(a.value), "f"(bound.value));
  return a;
}
#endif
#endif

template <class Mask>
FAKEQUANT_FORMULA bool any_lane(const Mask& mask) noexcept {
  return bitset(mask) != 0;
}

/// Where a value is NaN or infinite.
template <class V>
FAKEQUANT_FORMULA typename V::Mask is_not_finite(const V& a) noexcept {
  return is_nan(a - a);  // NOLINT(misc-redundant-expression)
}

/// True if any lane is. Some lane types also say so if the lanes are nearly too large.
template <class V>
FAKEQUANT_FORMULA bool may_be_not_finite(const V& a) noexcept {
  return any_lane(is_not_finite(a));
}

/// Turns infinities into NaN, so that min and max ignore them as a first operand. Zeros become +0.
template <class V>
FAKEQUANT_FORMULA V nan_unless_finite(const V& a) noexcept {
  return a + (a - a);  // NOLINT(misc-redundant-expression)
}

/// NaN stays NaN.
template <class V>
FAKEQUANT_FORMULA V clamp(const V& a, const V& low, const V& high) noexcept {
  return min(high, max(low, a));
}

/// Where `a` lies from `low` to `high`, both included. NaN lies nowhere.
template <class V>
FAKEQUANT_FORMULA typename V::Mask within(const V& a, const V& low, const V& high) noexcept {
  return (a >= low) & (a <= high);
}

/// The largest power of two that is at most |a|: 0 for a subnormal, infinite for NaN.
template <class V>
FAKEQUANT_FORMULA V power_below(const V& a) noexcept {
  return bit_and(a, infinity<V>());
}

/// The least power of two that is at least a, which is positive: 0 for a subnormal.
template <class V>
FAKEQUANT_FORMULA V power_above(const V& a) noexcept {
  const V power = power_below(a);
  return power + keep(power < a, power);
}

/// 2 / power, which unlike 1 / power is normal for every normal power of two.
template <class V>
FAKEQUANT_FORMULA V two_over(const V& power) noexcept {
  return bit_subtract(infinity<V>(), power);
}

/// The sum of this and a small whole number has that number in its low bits.
template <class V>
FAKEQUANT_FORMULA V integer_carrier() noexcept {
  return V(power_of_two<typename V::Element>(LayoutOf<V>::kMantissaBits));
}

/// The exponent field of a positive value, as a number.
template <class V>
FAKEQUANT_FORMULA V exponent_field(const V& a) noexcept {
  return bit_or(shift_from_exponent(a), integer_carrier<V>()) - integer_carrier<V>();
}

/// The power of two that has this exponent field.
template <class V>
FAKEQUANT_FORMULA V from_exponent_field(const V& field) noexcept {
  return shift_to_exponent(field + integer_carrier<V>());
}

/// Lambert's continued fraction x / (1 + x^2 / (3 + x^2 / (5 + ...))), cut after 2 * Terms levels
/// and multiplied out into two polynomials in x^2.
template <int Terms>
struct TanhFraction {
  double above[Terms + 1] = {};
  double below[Terms + 1] = {};

  constexpr TanhFraction() {
    below[0] = 1;
    for (int level = 2 * Terms; level >= 1; --level) {
      for (int i = Terms; i >= 0; --i) {
        const double next = (2 * level - 1) * below[i] + (i > 0 ? above[i - 1] : 0);
        above[i] = below[i];
        below[i] = next;
      }
    }
  }
};

template <int Terms, int Power, bool Above, class V>
FAKEQUANT_FORMULA V tanh_polynomial(const V& square) noexcept {
  constexpr TanhFraction<Terms> kFraction;
  constexpr auto kCoefficient = static_cast<typename V::Element>(
      (Above ? kFraction.above[Power] : kFraction.below[Power]) / kFraction.below[0]);
  if constexpr (Power == (Above ? Terms - 1 : Terms)) {
    return V(kCoefficient);
  } else {
    return fma(tanh_polynomial<Terms, Power + 1, Above>(square), square, V(kCoefficient));
  }
}

/// tanh to a few units in the last place, for |x| <= 4. Unlike libm's, it is the same everywhere.
template <class V>
FAKEQUANT_FORMULA V small_tanh(const V& x) noexcept {
  constexpr int kTerms = sizeof(typename V::Element) == 4 ? 5 : 9;
  const V square = x * x;
  return x * tanh_polynomial<kTerms, 0, true>(square) / tanh_polynomial<kTerms, 0, false>(square);
}

/// ln 2.
inline constexpr double kLn2 = 0.693147180559945309417;

/// 2 / Odd + square * (2 / (Odd + 2) + ...), as far as 2 / Last.
template <int Odd, int Last, class V>
FAKEQUANT_FORMULA V log_series(const V& square) noexcept {
  constexpr auto kCoefficient = static_cast<typename V::Element>(2.0 / Odd);
  if constexpr (Odd == Last) {
    return V(kCoefficient);
  } else {
    return log_series<Odd + 2, Last>(square) * square + V(kCoefficient);
  }
}

/// The natural logarithm of a positive normal number, as a series in (m - 1) / (m + 1).
template <class V, class T = typename V::Element>
FAKEQUANT_FORMULA V portable_log(const V& x) noexcept {
  const V doubled = x * two_over(power_below(x));
  const V high = keep(doubled * V(T(1.4142135623730951)) >= V(4), V(1));
  const V mantissa = doubled * (V(0.5) - high * V(0.25));
  const V ratio = (mantissa - V(1)) / (mantissa + V(1));
  const V series = log_series < 1, sizeof(T) == sizeof(float) ? 9 : 21 > (ratio * ratio);
  return (exponent_field(x) - V(LayoutOf<V>::kBias) + high) * V(T(kLn2)) + ratio * series;
}

/// 2^x as a series, with x clamped to [-126, 127]. So it is a normal float, or NaN for a NaN.
template <class V, class T = typename V::Element>
FAKEQUANT_FORMULA V portable_exp2(const V& x) noexcept {
  const V bounded = clamp(x, V(-126), V(127));
  const V whole = round_half_even(bounded);
  const V rest = (bounded - whole) * V(T(kLn2));
  V series(1);
  if constexpr (sizeof(T) == sizeof(float)) {
    constexpr T kCoefficients[] = {1,          1,           T(1. / 2),  T(1. / 6),
                                   T(1. / 24), T(1. / 120), T(1. / 720)};
    series = V(T(1. / 5040));
    FAKEQUANT_UNROLLED
    for (int k = 6; k >= 0; --k) series = fma(series, rest, V(kCoefficients[k]));
  } else {
    for (int k = 15; k >= 1; --k) series = V(1) + series * rest / V(T(k));
  }
  return series * from_exponent_field(whole + V(LayoutOf<V>::kBias));
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
