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

#include "fakequant/formulas/rounding.hpp"
#include "fakequant/formulas/variant.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// The parameters of a group, which decode level q as (q - zero_point) * scale. In a scheme with
/// offsets, `zero_point` is the offset, and the value is q * scale + zero_point.
template <class V>
struct Group {
  V scale;
  V zero_point;
};

/// What rounding a value gives. Variants that are not staged count their levels in their own way,
/// so only the LevelMap knows what `q` means.
template <class V>
struct Rounded {
  V scaled;     // x / s, plus z where the convention adds it before rounding
  V unclamped;  // the level that `scaled` rounds to, were there no ends; or `scaled`, if not known
  V q;          // that level, clamped: an integer, a small float, or a codebook index
};

/// A step is inverted only from this size on. The rest x - q * s is then exact unless x / s is less
/// than `kLeastExactQuotient`.
inline constexpr float kLeastInverted = 0x1p-60F;
inline constexpr float kLeastExactQuotient = 0x1p-40F;

template <class Variant, class Map, class V>
FAKEQUANT_FORMULA V step_of(const Map& map, const V& scale) noexcept {
  if constexpr (Variant::kHasTensorScale) return scale * V(map.tensor_scale);
  return scale;
}

/// x is taken less any offset, and s is not zero.
template <class Variant, class Map, class V>
FAKEQUANT_FORMULA V scale_stage(const Map& map, const V& x, const V& s) noexcept {
  if (map.template multiplies_by_reciprocal<Variant>())
    return x * (V(Variant::kHasTensorScale ? map.inverse_tensor_scale : 1) / s);
  const V step = step_of<Variant>(map, s);
  if constexpr (Variant::kInverts) {
    // One correction of x * (1 / s) is the correctly rounded quotient, unless it overflows.
    const V size = magnitude(step);
    if (!rarely(any_lane((size < V(kLeastInverted)) | (size > V(map.most_inverted))))) {
      const V inverse = V(1) / step;
      const V rough = x * inverse;
      if (map.has_exact_inverses) return rough;
      const V quotient = fma(fma(rough, V(0) - step, x), inverse, rough);
      if (!rarely(may_be_not_finite(quotient))) {
        // The correction turns -0 into +0, which only a small float would show.
        if (!map.template has_kind<Variant>(FormatKind::floating)) return quotient;
        return copy_sign(quotient, rough);
      }
    }
  }
  return x / step;
}

/// `source` gives the noise of stochastic rounding.
template <class Variant, class Map, class V, class Source>
FAKEQUANT_FORMULA Rounded<V> round_stage(const Map& map, const V& scaled, const V& z,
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
  V steps = scaled;
  if constexpr (!Variant::kPlain) {
    if (floating) steps = format.template to_steps<true>(scaled, format.binade(scaled));
    steps = round_whole(steps, map.rounding, source);
    if (floating) {
      steps = format.template from_steps<true>(steps, format.binade(scaled));
      if (map.adds_zero_point) steps = steps + V(0);
    }
  } else if constexpr (Variant::kRounding == Rounding::half_up) {
    steps = round_small_half_up(scaled);
  } else {
    steps = round_as<Variant::kRounding>(scaled, source);
  }
  const auto end = [&](auto level) FAKEQUANT_INLINE_LAMBDA {
    return Variant::kPlain && map.template reads_offset<Variant>() ? V(level) : V(level) - z;
  };
  return {scaled, steps, at_most(at_least(steps, end(map.lowest)), end(map.highest))};
}

/// Makes a value stop at the largest that its output holds. An infinite q is the code of an
/// infinity, which `dequantize` may be given.
template <class Map, class V>
FAKEQUANT_FORMULA V saturated(const Map& map, const V& q, const V& y) noexcept {
  const V largest(map.largest_value);
  return select(is_not_finite(q), y, clamp(y, V(0) - largest, largest));
}

/// Adding 0 keeps the result from being -0.
template <class V>
FAKEQUANT_FORMULA V offset_value(const V& q, const Group<V>& group) noexcept {
  return q * group.scale + (group.zero_point + V(0));
}

template <class Variant, class Map, class V>
FAKEQUANT_FORMULA V decode_stage(const Map& map, const V& q, const Group<V>& group) noexcept {
  const bool integer = map.template has_kind<Variant>(FormatKind::integer);
  const V step = step_of<Variant>(map, group.scale);
  V size = magnitude(step);
  V y;
  if (map.template reads_offset<Variant>()) {
    y = offset_value(q, group);
    size = size + magnitude(group.zero_point);
  } else if (Variant::kPlain && !integer) {
    y = q * step;
  } else {
    // Adding +0 keeps an integer from being -0, and adding -0 changes nothing.
    y = fma(q, step, V::from_bits(integer ? 0 : LayoutOf<V>::kSign));
  }
  if (Variant::kPlain || !rarely(any_lane(size >= V(map.least_overflowing)))) return y;
  return saturated(map, q, y);
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
