// The three stages for what stages.hpp leaves out: doubles, very wide formats, long codebooks, and
// the conventions that have their own order of operations.
//
// Here q is the level itself: an integer code, a small float, or the index in a codebook.
#pragma once

#include <type_traits>

#include "fakequant/formulas/frameworks.hpp"
#include "fakequant/formulas/stages.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T>
struct GeneralStages {
  using Row = ConventionRow;

  const LevelMap<T>& map;

  /// Scales x, and rounds it.
  template <bool AnyFormat, class V, class Source>
  FAKEQUANT_FORMULA Rounded<V> round(const V& x, const Group<V>& group,
                                     const Source& source) const noexcept {
    const auto [scaled, level] = unclamped<AnyFormat>(x, group.scale, group.zero_point, source);
    return {scaled, level, clamp(level, V(map.lowest), V(map.highest))};
  }

  /// The value of level q in units of the scale, if `z` is no offset.
  template <class V>
  FAKEQUANT_FORMULA V steps(const V& q, const V& z) const noexcept {
    if (map.kind == FormatKind::codebook)
      return select(is_nan(q), q, map.codebook.level(max(q, V(0))));
    if (adds_zero_point_first() && map.convention.quirk != Row::kNegativeZero)
      return (q + V(0)) - z;  // never -0
    return q - z;
  }

  template <class V>
  FAKEQUANT_FORMULA V decode(const V& q, const Group<V>& group) const noexcept {
    V y = unbounded_value(q, group);
    if (rarely(map.has_signs) && map.kind == FormatKind::integer)
      y = map.has_offset ? narrowed(offset_value(q, group)) : y + V(0);
    return rarely(map.saturates) ? saturated(map, q, y) : y;
  }

 private:
  template <class V>
  struct Unclamped {
    V scaled;
    V level;
  };

  FAKEQUANT_FORMULA bool adds_zero_point_first() const noexcept {
    return map.template adds_zero_point_first<General>();
  }

  /// Rounding under any scheme is too long to inline into each formula, so they share one copy. A
  /// call sends every register through memory, so registers of floats need it only for rare
  /// formats.
  template <bool AnyFormat, class V, class Source>
  FAKEQUANT_FORMULA Unclamped<V> unclamped(const V& x, const V& s, const V& z,
                                           const Source& source) const noexcept {
    if constexpr (V::kWidth > 1 && std::is_same_v<T, float> && !FAKEQUANT_SANITIZED) {
      if (!AnyFormat || map.kind == FormatKind::integer || map.is_short_search)
        return RoundAny<false>::run(map, x, s, z, source);
    } else if (map.is_usual) {
      const V scaled =
          map.convention.scaling == Row::kReciprocal ? multiplied(x, s) : divided(x, s);
      return {scaled, round_half_even(scaled) + z};
    }
    // The call gets and gives copies, or the other cases would go through memory too.
    const auto any = V::template outlined<RoundAny<true>>(map, V(x), V(s), V(z), source);
    return {any.scaled, any.level};
  }

  template <bool AnyFormat>
  struct RoundAny {
    template <class V, class Source>
    FAKEQUANT_FORMULA static Unclamped<V> run(const LevelMap<T>& levels, const V& input,
                                              const V& scale, const V& zero_point,
                                              const Source& source) noexcept {
      const GeneralStages stages{levels};
      const auto [x, s, z] = division<General>(levels, input, Group<V>{scale, zero_point});
      const V scaled = stages.scale(x, s, z);
      return {scaled, stages.template round_scaled<AnyFormat>(scaled, z, source)};
    }
  };

  template <class V>
  FAKEQUANT_FORMULA V scale(const V& x, const V& s, const V& z) const noexcept {
    const Row::Scaling scaling = map.convention.scaling;
    if (rarely(scaling == Row::kReciprocal)) return multiplied(x, s);
    if (scaling == Row::kFused) return round_to_float(fma(x, round_to_float(V(1) / s), z));
    if (scaling == Row::kPaddle) {
      const V threshold = nan_unless_finite(s * V(map.highest));
      return unless_overflowed(paddle_multiplier(threshold, V(map.highest)) * x, x, s);
    }
    if (scaling == Row::kTensorFlow) {
      const auto range = NudgedRange<V>::of(s, z, V(map.lowest), V(map.highest));
      return unless_overflowed(range.scaled(x, s), x, s);
    }
    return adds_zero_point_first() ? x / s + z : divided(x, s);
  }

  template <class V>
  FAKEQUANT_FORMULA V divided(const V& x, const V& s) const noexcept {
    return x / (s * V(map.tensor_scale));
  }

  template <class V>
  FAKEQUANT_FORMULA V multiplied(const V& x, const V& s) const noexcept {
    return x * round_to_float(V(map.inverse_tensor_scale) / s);
  }

  /// Integers and small floats share one call of `round_whole`, which is most of the code.
  template <bool AnyFormat, class V, class Source>
  FAKEQUANT_FORMULA V round_scaled(const V& scaled, const V& z,
                                   const Source& source) const noexcept {
    const SmallFloat<T>& format = map.small_float;
    if constexpr (AnyFormat) {
      if (map.kind == FormatKind::codebook) return map.codebook.round(scaled, map.rounding, source);
    } else if (map.is_short_search) {
      return map.codebook.round_short(scaled);
    }
    const bool floating = AnyFormat && map.kind == FormatKind::floating;
    if (map.convention.scaling == Row::kTensorFlow && map.rounding == Rounding::half_up)
      return NudgedRange<V>::round(scaled) + z;
    V rounded = scaled;
    if (floating && !format.has_mantissa && map.rounding == Rounding::half_even) {
      rounded = format.round_to_even_exponent(scaled);
    } else {
      if (floating) rounded = format.to_steps(scaled, format.binade(scaled));
      if (map.convention.order == Row::kAddClampRound)
        rounded = clamp(scaled, V(map.lowest), V(map.highest));
      rounded = round_whole(rounded, map.rounding, source);
      if (floating) rounded = format.from_steps(rounded, format.binade(scaled));
    }
    return map.adds_zero_point && !adds_zero_point_first() ? rounded + z : rounded;
  }

  template <class V>
  FAKEQUANT_FORMULA V unbounded_value(const V& q, const Group<V>& group) const noexcept {
    const auto& [s, z] = group;
    const V level = steps(q, z);
    if (map.convention.scaling == Row::kFused) return value_in_double(q, s, z);
    if (map.convention.scaling == Row::kPaddle)
      return unless_overflowed(paddle_value(level, s * V(map.highest), V(map.highest)), level * s);
    return narrowed(level * (s * V(map.tensor_scale)));
  }

  /// (q - z) * s with one rounding to T, which shows where z has a fraction. It is never -0.
  template <class V>
  FAKEQUANT_FORMULA static V value_in_double(const V& q, const V& s, const V& z) noexcept {
    using D = typename V::Doubles;
    T lanes[3][V::kWidth];
    double products[V::kWidth];
    (q + V(0)).store(lanes[0]);
    z.store(lanes[1]);
    s.store(lanes[2]);
    FAKEQUANT_UNROLLED
    for (int i = 0; i < V::kWidth; i += D::kWidth)
      ((D::load(lanes[0] + i) - D::load(lanes[1] + i)) * D::load(lanes[2] + i)).store(products + i);
    return V::load(products);
  }

  template <class V>
  FAKEQUANT_FORMULA V narrowed(const V& y) const noexcept {
    if constexpr (std::is_same_v<T, double>) {
      if (map.rounds_to_float) return round_to_float(y);
    }
    return y;
  }

  /// A convention's own order of operations may overflow on the way to a result that does not.
  template <class V>
  FAKEQUANT_FORMULA static V unless_overflowed(const V& own, const V& direct) noexcept {
    return select(is_not_finite(own), direct, own);
  }

  /// The same for x / s, which is worth not computing.
  template <class V>
  FAKEQUANT_FORMULA static V unless_overflowed(const V& own, const V& x, const V& s) noexcept {
    return rarely(any_lane(is_not_finite(own))) ? unless_overflowed(own, x / s) : own;
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
