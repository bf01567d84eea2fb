// One value under a LevelMap: its level, and all that formulas ask about it.
#pragma once

#include "fakequant/formulas/general.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Decodes q, as the variant counts it.
template <class Variant, class T, class V>
FAKEQUANT_FORMULA V value_of(const LevelMap<T>& map, const V& q, const Group<V>& group) noexcept {
  if constexpr (Variant::kStaged) {
    return decode_stage<Variant>(map, q, group);
  } else {
    return GeneralStages<T>{map}.decode(q, group);
  }
}

/// Decodes an integer code, a small float, or the index in a codebook.
template <class Variant, class T, class V>
FAKEQUANT_FORMULA V value_of_level(const LevelMap<T>& map, const V& level,
                                   const Group<V>& group) noexcept {
  if constexpr (Variant::kStaged) {
    V q = level;
    if (map.template has_kind<Variant>(FormatKind::codebook)) {
      q = map.codebook.level(level);
    } else if (map.template has_kind<Variant>(FormatKind::integer) &&
               !map.template reads_offset<Variant>()) {
      q = level - group.zero_point;
    }
    return value_of<Variant>(map, q, group);
  } else {
    return value_of<Variant>(map, level, group);
  }
}

/// Decodes what `quantize` wrote.
template <class Variant, class T, class V>
FAKEQUANT_FORMULA V value_of_code(const LevelMap<T>& map, const V& code,
                                  const Group<V>& group) noexcept {
  const bool floating = map.template has_kind<Variant>(FormatKind::floating);
  return value_of_level<Variant>(
      map, floating ? map.small_float.template decode<Variant::kStaged>(code) : code, group);
}

template <class Variant, class V>
struct Level : Rounded<V> {
  using Row = ConventionRow;

  const LevelMap<typename V::Element>& map;
  V x;
  Group<V> group;

  /// The fake-quantized value, y.
  FAKEQUANT_FORMULA V value() const noexcept { return value_of<Variant>(map, this->q, group); }

  /// y / s, where y is taken less any offset.
  FAKEQUANT_FORMULA V steps() const noexcept {
    if constexpr (!Variant::kStaged) {
      using Stages = GeneralStages<typename V::Element>;
      if (!rarely(map.has_offset)) return Stages{map}.steps(this->q, group.zero_point);
    }
    return this->q;
  }

  /// x / s, likewise.
  FAKEQUANT_FORMULA V position() const noexcept {
    return map.template adds_zero_point_first<Variant>() ? this->scaled - group.zero_point
                                                         : this->scaled;
  }

  /// Where x was not clamped, so that `fake_quant_backward` passes dy. The convention decides.
  FAKEQUANT_FORMULA typename V::Mask inside() const noexcept {
    if constexpr (kComparesEnds<Variant>) {
      return (this->unclamped >= end(map.least_passing)) &
             (this->unclamped < end(map.least_clipped));
    } else if constexpr (Variant::kPlain) {
      return this->unclamped == this->q;
    } else {
      const V lowest(map.lowest);
      const V highest(map.highest);
      if (map.convention.passing == Row::kUnrounded) return within(this->scaled, lowest, highest);
      if (map.convention.passing == Row::kHalfStep)
        return within(this->scaled, lowest - V(0.5), highest + V(0.5));
      if (map.convention.passing == Row::kValue) {
        const auto range = NudgedRange<V>::of(group.scale, group.zero_point, lowest, highest);
        return within(x, range.low, range.high);
      }
      return within(this->unclamped, V(map.lowest_inside), V(map.highest_inside));
    }
  }

  /// Where the gradient stops, NaNs aside.
  FAKEQUANT_FORMULA typename V::Mask clipped() const noexcept {
    if constexpr (Variant::kStaged) {
      return clipped_low() | clipped_high();
    } else {
      return keep(inside() | is_nan(this->q), V(1)) == V(0);
    }
  }

  /// Where it stops at the lowest level, and where at the highest.
  FAKEQUANT_FORMULA typename V::Mask clipped_low() const noexcept {
    if constexpr (kComparesEnds<Variant>) return this->unclamped < end(map.least_passing);
    if constexpr (Variant::kPlain) return this->unclamped < this->q;
    return select(inside(), quiet_nan<V>(), this->q) <= V(map.lowest);
  }
  FAKEQUANT_FORMULA typename V::Mask clipped_high() const noexcept {
    if constexpr (kComparesEnds<Variant>) return this->unclamped >= end(map.least_clipped);
    if constexpr (Variant::kPlain) return this->unclamped > this->q;
    return select(inside(), quiet_nan<V>(), this->q) >= V(map.highest);
  }

  /// dy/ds with the rounding passed straight through: y / s, less x / s where `inside` is set. The
  /// two nearly cancel, so this keeps each convention's own order of operations.
  FAKEQUANT_FORMULA V scale_slope(const typename V::Mask& inside) const noexcept {
    const V whole = steps();
    if (map.template multiplies_by_reciprocal<Variant>()) {
      const Division<V> parts = division<Variant>(map, x, group);
      return select(inside, (whole * parts.s - parts.x) * inverse_of(parts.s), whole);
    }
    if (map.template adds_zero_point_first<Variant>())
      return select(inside, this->q - this->scaled, whole);
    return whole - keep(inside, this->scaled);
  }

  /// A whole number that rises by one from each level to the next, in any format.
  FAKEQUANT_FORMULA V number() const noexcept {
    if (map.template has_kind<Variant>(FormatKind::floating))
      return with_sign_of(map.small_float.template encode_magnitude<Variant::kStaged>(this->q),
                          this->q);
    if constexpr (Variant::kStaged) {
      if constexpr (kMayBe<Variant, FormatKind::codebook>) {
        if (map.template has_kind<Variant>(FormatKind::codebook))
          return map.codebook.nearest_index(this->scaled);
      }
      if (!map.template reads_offset<Variant>()) return this->q + group.zero_point;
    }
    return this->q;
  }

 private:
  /// A threshold, counted from the zero point. A plain variant that needs one has no zero point.
  FAKEQUANT_FORMULA V end(typename V::Element level) const noexcept {
    if constexpr (Variant::kPlain) return V(level);
    return level_from(map.template zero_point_of<Variant>(group), level);
  }
};

/// `source` gives the noise of stochastic rounding.
template <class Variant, class T, class V, class Source>
FAKEQUANT_FORMULA Level<Variant, V> level_of(const LevelMap<T>& map, const V& x,
                                             const Group<V>& group, const Source& source) noexcept {
  if constexpr (Variant::kPlain && Variant::kInverts) {
    return {round_inverted(map, x, group), map, x, group};
  } else if constexpr (Variant::kStaged) {
    const Division<V> parts = division<Variant>(map, x, group);
    const V scaled = scale_stage<Variant>(map, parts.x, parts.s);
    return {round_stage<Variant>(map, scaled, parts.z, source), map, x, group};
  } else {
    return {GeneralStages<T>{map}.template round<Variant::kTakesAnyFormat>(x, group, source), map,
            x, group};
  }
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
