// Small floats: rounding to their values, and their bit patterns.
#pragma once

#include "fakequant/formulas/rounding.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// A binade is the numbers from one power of two up to the next, and is named by that power. Within
/// one, a small float's values are evenly spaced, so rounding to them is rounding to whole steps.
template <class T>
struct SmallFloat {
  static constexpr BitsOf<T> kBitsOfOne = BitsOf<T>{FloatLayout<T>::kBias}
                                          << FloatLayout<T>::kMantissaBits;

  T least_normal = 0;
  T top_binade = 0;
  T unit = 0;  // the steps in a binade: 2^mantissa_bits
  T half_unit = 0;
  T step = 0;  // 1 / unit
  T lift = 0;  // the step, in last places of T
  T negative_lift = 0;
  T mid_least_binade = 0;
  T least_field = 0;  // the exponent field of `least_normal`
  T sign_code = 0;
  T top_code = 0;  // of the largest finite value
  T nan_code = 0;  // 0 if there is no NaN
  bool has_mantissa = false;
  FloatSpecials specials = FloatSpecials::none;

  SmallFloat() = default;
  FAKEQUANT_NOINLINE explicit SmallFloat(const FloatFormat& format)
      : least_normal(power_of_two<T>(1 - format.bias)),
        top_binade(power_of_two<T>(std::max(largest_code(format) >> format.mantissa_bits, 1) -
                                   format.bias)),
        unit(power_of_two<T>(format.mantissa_bits)),
        half_unit(power_of_two<T>(format.mantissa_bits - 1)),
        step(power_of_two<T>(-format.mantissa_bits)),
        lift(power_of_two<T>(FloatLayout<T>::kMantissaBits - format.mantissa_bits)),
        negative_lift(-lift),
        mid_least_binade(least_normal * T(1.5)),
        least_field(exponent_field(One<T>(least_normal)).value),
        sign_code(power_of_two<T>(format.exponent_bits + format.mantissa_bits)),
        top_code(static_cast<T>(largest_code(format))),
        has_mantissa(format.mantissa_bits > 0),
        specials(format.specials) {
    if (specials == FloatSpecials::nan_negative_zero) nan_code = sign_code;
    if (specials == FloatSpecials::nan_all_ones) nan_code = top_code + 1;
    if (specials == FloatSpecials::ieee && has_mantissa) nan_code = top_code + 1 + half_unit;
  }

  /// Subnormals count as the lowest binade, and all that overflows as the highest.
  template <class V>
  FAKEQUANT_FORMULA V binade(const V& a) const noexcept {
    return min(max(power_below(a), V(least_normal)), V(top_binade));
  }

  /// Whether it has a mantissa, and all its steps and their inverses are normal floats.
  bool is_narrow() const noexcept {
    return has_mantissa && least_normal >= T(0x1p-100) && least_normal <= 1 &&
           top_binade <= T(0x1p100);
  }

  /// These two count a value in steps of its binade, and back. For a narrow format the step and its
  /// inverse come from the binade's bits, which saves a multiplication in each.
  template <bool Narrow = false, class V>
  FAKEQUANT_FORMULA V to_steps(const V& a, const V& binade) const noexcept {
    if constexpr (!Narrow) return a * two_over(binade) * V(half_unit);
    return a * bit_subtract(V::from_bits(bit_cast<BitsOf<T>>(unit) + kBitsOfOne), binade);
  }
  template <bool Narrow = false, class V>
  FAKEQUANT_FORMULA V from_steps(const V& steps, const V& binade) const noexcept {
    if constexpr (!Narrow) return steps * V(step) * binade;
    return steps * bit_subtract(binade, V::from_bits(bit_cast<BitsOf<T>>(unit) - kBitsOfOne));
  }

  /// half_even, for any format with a mantissa. It does not saturate.
  template <class V>
  FAKEQUANT_FORMULA V round(const V& a) const noexcept {
    const V lower_end = binade(a);
    return from_steps(round_half_even(to_steps(a, lower_end)), lower_end);
  }

  /// half_even for a format with no mantissa, where the even neighbour has the even exponent field.
  template <class V>
  FAKEQUANT_FORMULA V round_to_even_exponent(const V& a) const noexcept {
    const V lower_end = binade(a);
    const V binades = exponent_field(lower_end) - V(least_field);
    const V odd = binades - floor(binades * V(0.5)) * V(2);
    const V steps = round_half_even(to_steps(magnitude(a), lower_end) - odd) + odd;
    return with_sign_of(from_steps(steps, lower_end), a);
  }

  /// Whether `round_short` can be used.
  bool is_short() const noexcept { return is_narrow() && unit <= 1024; }

  /// `round` in three operations, for a magnitude that is at most the highest level. The product
  /// size * lift is so large that its last place is one step. Subtracting it from `a` therefore
  /// rounds to whole steps, and adding it back is exact.
  template <class V>
  FAKEQUANT_FORMULA V round_short(const V& a) const noexcept {
    // With the least normal itself as the floor, the difference would fall into a finer binade.
    const V size = at_least(a, V(mid_least_binade));
    return fma(size, V(lift), add_product(a, size, V(negative_lift)));
  }

  /// The least magnitude that half_even takes past the highest level, for a short format.
  T least_clipped(T highest) const noexcept {
    const auto tie = bits_of((One<T>(highest) + One<T>(top_binade * step / 2)).value);
    return bit_cast<T>(static_cast<int>(top_code) % 2 == 0 ? tie + 1 : tie);
  }

  /// The bit pattern of the magnitude of one of the format's finite values.
  template <bool Narrow = false, class V>
  FAKEQUANT_FORMULA V encode_magnitude(const V& level) const noexcept {
    const V lower_end = max(power_below(level), V(least_normal));
    const V steps = to_steps<Narrow>(magnitude(level), lower_end);
    return (exponent_field(lower_end) - V(least_field)) * V(unit) + steps;
  }

  /// The same with its sign.
  template <bool Narrow = false, class V>
  FAKEQUANT_FORMULA V encode(const V& level) const noexcept {
    return encode_magnitude<Narrow>(level) + select_by_sign(level, V(sign_code), V(0));
  }

  template <bool Narrow = false, class V>
  FAKEQUANT_FORMULA V decode(const V& code) const noexcept {
    const auto negative = code >= V(sign_code);
    const V size = code - keep(negative, V(sign_code));
    const V binades = max(floor(size * V(step)) - V(1), V(0));
    V value =
        from_steps<Narrow>(size - binades * V(unit), from_exponent_field(binades + V(least_field)));
    value = select(size > V(top_code), quiet_nan<V>(), value);
    if (specials == FloatSpecials::ieee)
      value = select(size == V(top_code) + V(1), infinity<V>(), value);
    if (specials == FloatSpecials::nan_negative_zero)
      value = select(code == V(sign_code), quiet_nan<V>(), value);
    return with_sign_of(value, keep(negative, V(-1)));
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
