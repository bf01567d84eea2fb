// The arithmetic of a scheme, as three stages:
//
//     scale    x / s                          by the convention
//     round    q = clamp(round(x / s))        by the format and the rounding
//     decode   y = q * s                      plus any offset
//
// Here q is counted from the zero point, so it is the level's value in steps, in any format. Each
// stage is a choice among a few short functions with no branch. A `Plain` variant makes the choices
// when it is compiled, and `Staged` asks its LevelMap, once for all of its lanes.
#pragma once

#include "fakequant/formulas/level_map.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// A value and its group, made ready to be rounded as x / s + z.
template <class V>
struct Division {
  V x;  // less any offset
  V s;  // never zero
  V z;
};

template <class Variant, class T, class V>
FAKEQUANT_FORMULA Division<V> division(const LevelMap<T>& map, const V& x,
                                       const Group<V>& group) noexcept {
  const auto& [s, z] = group;
  if (!map.template may_have_signs<Variant>()) return {x, s, z};
  const V divisor = select(s == V(0), V(map.zero_divisor), s);
  if (map.template reads_offset<Variant>()) return {x - z, divisor, V(0)};
  return {x, divisor, z};
}

/// What rounding a value gives. general.hpp counts its levels in another way.
template <class V>
struct Rounded {
  V scaled;     // x / s, plus z where the convention adds it before rounding
  V unclamped;  // the level that `scaled` rounds to, were there no ends; or `scaled`, if not known
  V q;          // that level, clamped
};

/// A parameter of the group. Lanes that are sure to share one may give it as a single value, so
/// that what follows from it is computed once.
template <class V>
FAKEQUANT_FORMULA V of_group(const V& parameter) noexcept {
  return parameter;
}

template <class V>
FAKEQUANT_FORMULA V inverse_of(const V& scale) noexcept {
  return V(decltype(of_group(scale))(1) / of_group(scale));
}

/// A level, counted from the zero point.
template <class V>
FAKEQUANT_FORMULA V level_from(const V& z, typename V::Element level) noexcept {
  return V(decltype(of_group(z))(level) - of_group(z));
}

template <class Variant, class T, class V>
FAKEQUANT_FORMULA V step_of(const LevelMap<T>& map, const V& scale) noexcept {
  if constexpr (Variant::kHasTensorScale) return scale * V(map.tensor_scale);
  return scale;
}

/// One correction of x * (1 / s) is the correctly rounded x / s, unless something overflows.
template <class V, class G>
FAKEQUANT_FORMULA V corrected(const V& rough, const V& x, const G& s, const V& inverse) noexcept {
  return fma(fma(rough, V(G(0) - s), x), inverse, rough);
}

/// x is taken less any offset, and s is not zero.
template <class Variant, class T, class V>
FAKEQUANT_FORMULA V scale_stage(const LevelMap<T>& map, const V& x, const V& s) noexcept {
  using G = decltype(of_group(s));
  if (map.template multiplies_by_reciprocal<Variant>())
    return x * V(G(Variant::kHasTensorScale ? map.inverse_tensor_scale : 1) / of_group(s));
  const G step = step_of<Variant>(map, of_group(s));
  if constexpr (Variant::kInverts) {
    const bool floating = map.template has_kind<Variant>(FormatKind::floating);
    const G size = floating ? G(step) : magnitude(step);
    if (!rarely(any_lane((size < G(kLeastInverted)) | (size > G(map.most_inverted))))) {
      const V inverse = inverse_of(V(step));
      const V rough = x * inverse;
      if (map.has_exact_inverses) return rough;
      const V quotient = corrected(rough, x, step, inverse);
      if (!rarely(may_be_not_finite(quotient))) {
        // The correction turns -0 into +0, which only a small float would show.
        if (!floating) return quotient;
        return copy_sign(quotient, x);
      }
    }
  }
  return x / V(step);
}

/// `source` gives the noise of stochastic rounding.
template <class Variant, class T, class V, class Source>
FAKEQUANT_FORMULA Rounded<V> round_stage(const LevelMap<T>& map, const V& scaled, const V& z,
                                         const Source& source) noexcept {
  if constexpr (kMayBe<Variant, FormatKind::codebook>) {
    if (map.template has_kind<Variant>(FormatKind::codebook))
      return {scaled, scaled, nan_where(is_nan(scaled), map.codebook.nearest(scaled))};
  }
  const auto& format = map.small_float;
  const bool floating = map.template has_kind<Variant>(FormatKind::floating);
  if (floating && (Variant::kPlain || map.is_short_float)) {
    const V size = format.round_short(at_most(magnitude(scaled), V(map.highest)));
    return {scaled, scaled, copy_sign(size, scaled)};
  }
  V steps;
  if constexpr (!Variant::kPlain) {
    // Integers and small floats share one call of `round_whole`, which is most of the code.
    steps =
        rarely(floating) ? format.template to_steps<true>(scaled, format.binade(scaled)) : scaled;
    steps = round_whole(steps, map.rounding, source);
    if (rarely(floating)) {
      steps = format.template from_steps<true>(steps, format.binade(scaled));
      if (map.adds_zero_point) steps = steps + V(0);
    }
  } else if constexpr (Variant::kRounding == Rounding::half_up) {
    steps = round_small_half_up(scaled);
  } else {
    steps = round_as<Variant::kRounding>(scaled, source);
  }
  const auto end = [&](auto level) FAKEQUANT_INLINE_LAMBDA {
    return Variant::kPlain && map.template reads_offset<Variant>() ? V(level)
                                                                   : level_from(z, level);
  };
  return {scaled, steps, at_most(at_least(steps, end(map.lowest)), end(map.highest))};
}

/// Both of those stages, for `InvertedInteger`. It clamps x and not the level, so nothing
/// overflows.
template <class T, class V>
FAKEQUANT_FORMULA Rounded<V> round_inverted(const LevelMap<T>& map, const V& x,
                                            const Group<V>& group) noexcept {
  const auto& [s, z] = group;
  const V bounded = clamp(x, level_from(z, map.lowest) * s, level_from(z, map.highest) * s);
  const V inverse = inverse_of(s);
  const V scaled = corrected(bounded * inverse, bounded, s, inverse);
  const V q = round_half_even(scaled);
  return {scaled, q, q};
}

/// Makes a value stop at the largest that its output holds. An infinite q is the code of an
/// infinity, which `dequantize` may be given.
template <class T, class V>
FAKEQUANT_FORMULA V saturated(const LevelMap<T>& map, const V& q, const V& y) noexcept {
  const V largest(map.largest_value);
  return select(is_not_finite(q), y, clamp(y, V(0) - largest, largest));
}

/// Adding 0 keeps the result from being -0.
template <class V>
FAKEQUANT_FORMULA V offset_value(const V& q, const Group<V>& group) noexcept {
  const auto offset = of_group(group.zero_point);
  return q * group.scale + V(offset + decltype(offset)(0));
}

template <class Variant, class T, class V>
FAKEQUANT_FORMULA V decode_stage(const LevelMap<T>& map, const V& q,
                                 const Group<V>& group) noexcept {
  const bool integer = map.template has_kind<Variant>(FormatKind::integer);
  using G = decltype(of_group(q));
  const G step = step_of<Variant>(map, of_group(group.scale));
  G size = magnitude(step);
  V y;
  if (map.template reads_offset<Variant>()) {
    y = offset_value(q, group);
    size = size + magnitude(of_group(group.zero_point));
  } else if (Variant::kPlain && !integer) {
    y = q * V(step);
  } else {
    // Adding +0 keeps an integer from being -0, and adding -0 changes nothing.
    y = fma(q, V(step), V::from_bits(integer ? 0 : LayoutOf<V>::kSign));
  }
  if (Variant::kPlain || !map.saturates || !rarely(any_lane(size >= G(map.least_overflowing))))
    return y;
  return saturated(map, q, y);
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
