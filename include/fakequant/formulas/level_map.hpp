// From a value to its level and back, for fake_quant, quantize, dequantize and every estimator. It
// holds a scheme's constants, and the variants that take the schemes which stages.hpp leaves out.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "fakequant/formulas/codebook.hpp"
#include "fakequant/formulas/frameworks.hpp"
#include "fakequant/formulas/small_float.hpp"
#include "fakequant/formulas/stages.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// A value and its group, made ready to be rounded as x / s + z.
template <class V>
struct Division {
  V x;  // less any offset
  V s;  // never zero
  V z;
};

/// A whole number as T. If T cannot hold it, this is the next float away from zero or toward it.
template <class T>
T round_magnitude(std::int64_t whole, bool outward) {
  const auto nearest = static_cast<T>(whole);
  const std::int64_t excess = std::abs(static_cast<std::int64_t>(nearest)) - std::abs(whole);
  if (excess == 0 || (excess > 0) == outward) return nearest;
  return bit_cast<T>(outward ? bits_of(nearest) + 1 : bits_of(nearest) - 1);
}

/// A scheme's format, rounding and convention, as constants.
template <class T>
struct LevelMap {
  using Row = ConventionRow;

  FormatKind kind;
  Rounding rounding;
  Row convention;
  bool adds_zero_point;  // if not, the sign of a zero survives
  bool rounds_to_float;  // PyTorch's per-tensor op does, for double tensors
  bool has_offset;
  bool has_signs;   // whether there are offsets, or scales that may be negative or zero
  bool is_centred;  // whether it has those, and no zero point other than 0
  bool is_usual;    // integers, half_even, a simple convention, and none of those
  bool is_short_search = false;     // a short codebook, and half_even
  bool is_short_float = false;      // a short small float that has -0, and half_even
  bool has_exact_inverses = false;  // whether every step is known to be a power of two
  bool saturates = false;           // whether values stop at `largest_value`
  bool is_amended = has_signs;  // whether it has signs or saturates, so that one test serves both
  // Whether x / s needs more than a division, in a simple convention.
  bool is_not_divided = has_signs || convention.scaling == Row::kReciprocal;
  T zero_point_share = has_offset ? 0 : 1;  // an offset is not added to the level
  T largest_value = 0;
  T least_overflowing = std::numeric_limits<T>::max();  // no smaller step or offset comes near that
  T most_inverted;  // the largest step that `scale_stage` inverts
  T lowest;         // of `Rounded::q`
  T highest;
  T lowest_inside;  // of `Rounded::unclamped`, for the gradient to pass
  T highest_inside;
  // A stage's `Rounded::unclamped`, plus z, is clipped below this, and from the next on.
  T least_passing;
  T least_clipped;
  T tensor_scale;
  T inverse_tensor_scale;
  T zero_divisor = 1;  // stands for a scale of zero, and is so large that values round to no step
  SmallFloat<T> small_float;
  CodebookSearch codebook;

  FAKEQUANT_NOINLINE explicit LevelMap(const Scheme& scheme, T whole_tensor_scale = 1)
      : kind(scheme.format.kind()),
        rounding(scheme.rounding),
        convention(info(scheme.convention)),
        adds_zero_point(kind == FormatKind::integer ? convention.zero_point != Row::kNone
                                                    : scheme.format.floating().specials ==
                                                          FloatSpecials::nan_negative_zero),
        rounds_to_float(std::is_same_v<T, double> && convention.scaling == Row::kReciprocal &&
                        scheme.granularity.kind == GranularityKind::tensor),
        has_offset(detail::has_offset(scheme)),
        has_signs(has_offset || takes_zero_scales(scheme)),
        is_centred(has_signs && !has_zero_point(scheme) && default_zero_point(scheme) == 0),
        is_usual(kind == FormatKind::integer && rounding == Rounding::half_even &&
                 convention.is_simple() && !has_signs),
        // Above 1, a subnormal x / s could come out as zero, or zero as a subnormal.
        most_inverted(
            is_directed(rounding) || rounding == Rounding::stochastic ? 1 : 1 / kLeastInverted) {
    use_tensor_scale(scheme.tensor_scale ? *scheme.tensor_scale : whole_tensor_scale);
    const auto [qmin, qmax] = scheme.format.codes();
    const bool floating = kind == FormatKind::floating;
    lowest_inside = lowest =
        floating ? static_cast<T>(scheme.format.lowest()) : static_cast<T>(qmin);
    highest_inside = highest = floating ? -lowest : static_cast<T>(qmax);
    least_passing = lowest;
    least_clipped = highest + 1;
    if (floating) {
      small_float = SmallFloat<T>(scheme.format.floating());
      is_short_float =
          small_float.is_short() && !adds_zero_point && rounding == Rounding::half_even;
      least_clipped =
          is_short_float ? small_float.least_clipped(highest) : bit_cast<T>(bits_of(highest) + 1);
      least_passing = -bit_cast<T>(bits_of(least_clipped) - 1);
      if (small_float.least_normal * small_float.step < 4 * kLeastExactQuotient) most_inverted = 0;
    }
    if (kind == FormatKind::codebook) {
      codebook = CodebookSearch(scheme.format);
      least_passing = codebook.table->inside[0];
      least_clipped = codebook.table->inside[1];
      is_short_search = codebook.is_short() && rounding == Rounding::half_even;
      if (is_short_search && codebook.splits_below(2 * kLeastExactQuotient)) most_inverted = 0;
    }
    if (is_wide({qmin, qmax}) && !floating && convention.quirk != Row::kFloatEnds) {
      lowest_inside = round_magnitude<T>(qmin, false);
      highest_inside = round_magnitude<T>(qmax, false);
    }
  }

  FAKEQUANT_FORMULA void use_tensor_scale(T scale) noexcept {
    using V = One<T>;
    tensor_scale = scale;
    inverse_tensor_scale = (V(1) / V(scale)).value;
    if (rarely(has_signs))
      zero_divisor = (V(0x1p64F) * min(V(inverse_tensor_scale), V(0x1p63F))).value;
  }

  /// Takes note that the zero points are whole and among the levels. A convention that takes any
  /// others may then be a simple one.
  void use_whole_zero_points() noexcept {
    if (convention.zero_point == Row::kAny) convention.zero_point = Row::kWhole;
  }

  /// The largest value that can be written to a type whose own is `largest`.
  double reachable(double largest) const noexcept {
    return rounds_to_float ? std::min<double>(largest, FLT_MAX) : largest;
  }

  /// Makes the values stop at the largest that their output can hold.
  LevelMap& saturate_at(double largest) noexcept {
    saturates = is_amended = true;
    largest_value = static_cast<T>(reachable(largest));
    least_overflowing = static_cast<T>(reachable(largest) / 2 / std::max(reach(), 1.0));
    return *this;
  }

  /// Whether a level could come near `largest`, if no scale or offset has a greater magnitude than
  /// this. If none can, saturating would only cost time.
  bool may_overflow(T scale, double largest) const noexcept {
    if (convention.zero_point == Row::kAny) return true;
    return reach() * tensor_scale * scale >= reachable(largest) / 2;
  }

  /// Whether the stages take this scheme.
  bool has_stages() const noexcept {
    if (kind == FormatKind::codebook) return is_short_search;
    return is_common() && (kind == FormatKind::floating || is_small_integer());
  }

  /// Whether the `Common` variant takes this scheme.
  bool is_common() const noexcept {
    const bool exact_ends =
        highest - lowest < T(0x1p24) && highest < T(0x1p24) && lowest > T(-0x1p24);
    return convention.is_simple() &&
           (kind == FormatKind::integer ? exact_ends
                                        : kind == FormatKind::floating && small_float.is_narrow());
  }

  /// The key of the plain variant that takes a scheme that is common or has a codebook, or -1.
  FAKEQUANT_NOINLINE int plain_variant() const noexcept {
    const bool small = kind == FormatKind::integer    ? is_small_integer()
                       : kind == FormatKind::floating ? small_float.is_short() && !adds_zero_point
                                                      : codebook.is_short();
    const bool offset = has_signs && kind != FormatKind::codebook;
    const int key = plain_key(kind, rounding, convention.scaling, offset);
    if (!small || saturates || (offset && !is_centred)) return -1;
    return tensor_scale == 1 || key == ScaledFloat::kKey ? key : -1;
  }

  template <class Variant>
  FAKEQUANT_FORMULA bool has_kind(FormatKind wanted) const noexcept {
    if constexpr (Variant::kPlain) return Variant::kKind == wanted;
    return kind == wanted &&
           (Variant::kStaged || !Variant::kCommon || wanted != FormatKind::codebook);
  }

  template <class Variant>
  FAKEQUANT_FORMULA bool multiplies_by_reciprocal() const noexcept {
    if constexpr (Variant::kPlain) return Variant::kScaling == Row::kReciprocal;
    return rarely(convention.scaling == Row::kReciprocal);
  }

  template <class Variant>
  FAKEQUANT_FORMULA bool adds_zero_point_first() const noexcept {
    return !Variant::kCommon && convention.order != Row::kRoundAddClamp;
  }

  template <class Variant>
  FAKEQUANT_FORMULA bool reads_offset() const noexcept {
    if constexpr (Variant::kPlain) return Variant::kOffset;
    return rarely(has_offset);
  }

  template <class Variant, class V>
  FAKEQUANT_FORMULA Division<V> division(const V& x, const Group<V>& group) const noexcept {
    const auto& [s, z] = group;
    if constexpr (Variant::kPlain) {
      if (!Variant::kOffset && Variant::kKind != FormatKind::codebook) return {x, s, z};
    } else if (!rarely(has_signs)) {
      return {x, s, z};
    }
    const V divisor = select(s == V(0), V(zero_divisor), s);
    if (reads_offset<Variant>()) return {x - z, divisor, V(0)};
    return {x, divisor, z};
  }

  /// `source` gives the noise of stochastic rounding.
  template <class Variant, class V, class Source>
  FAKEQUANT_FORMULA Rounded<V> round(const V& input, const Group<V>& group,
                                     const Source& source) const noexcept {
    if constexpr (!Variant::kCommon) {
      const auto& [s, z] = group;
      const auto [scaled, unclamped] = round_general(input, s, z, source);
      return with_clamp(scaled, unclamped);
    } else if constexpr (!Variant::kStaged) {
      // The usual case has one test, and can keep the parameters in registers from batch to batch.
      V scaled;
      if (rarely(is_not_divided)) {
        const auto [x, s, z] = division<Variant>(input, group);
        scaled = scale_down<Variant>(x, s, z);
      } else {
        scaled = divided(input, group.scale);
      }
      return round_scaled<Variant>(scaled, group.zero_point * V(zero_point_share), source);
    } else {
      const auto [x, s, z] = division<Variant>(input, group);
      return round_stage<Variant>(*this, scale_stage<Variant>(*this, x, s), z, source);
    }
  }

  /// What any variant but the general one does with x / s.
  template <class Variant, class V, class Source>
  FAKEQUANT_FORMULA Rounded<V> round_scaled(const V& scaled, const V& z,
                                            const Source& source) const noexcept {
    if constexpr (Variant::kStaged) {
      return round_stage<Variant>(*this, scaled, z, source);
    } else {
      return with_clamp(scaled, round_common(scaled, z, source));
    }
  }

  /// A group's zero point, which is 0 if it has an offset.
  template <class Variant, class V>
  FAKEQUANT_FORMULA V zero_point_of(const Group<V>& group) const noexcept {
    return reads_offset<Variant>() ? V(0) : group.zero_point;
  }

  /// The value of level q in units of the scale, if `z` is no offset.
  template <class Variant, class V>
  FAKEQUANT_FORMULA V steps(const V& q, const V& z) const noexcept {
    if constexpr (Variant::kStaged) return q;
    if constexpr (!Variant::kCommon) {
      if (kind == FormatKind::codebook) return select(is_nan(q), q, codebook.level(max(q, V(0))));
      if (adds_zero_point_first<Variant>() && convention.quirk != Row::kNegativeZero) {
        return (q + V(0)) - z;  // never -0
      }
    }
    return q - z;
  }

  /// Decodes level q.
  template <class Variant, class V>
  FAKEQUANT_FORMULA V value(const V& q, const Group<V>& group) const noexcept {
    if constexpr (Variant::kStaged) {
      return decode_stage<Variant>(*this, q, group);
    } else {
      const V usual = unbounded_value<Variant>(q, group);
      if (!rarely(is_amended)) return usual;
      V y = usual;
      if (has_signs && kind == FormatKind::integer)
        y = has_offset ? narrowed(offset_value(q, group)) : usual + V(0);
      return saturates ? saturated(*this, q, y) : y;
    }
  }

  /// Decodes what `quantize` wrote.
  template <class Variant, class V>
  FAKEQUANT_FORMULA V value_of_code(const V& code, const Group<V>& group) const noexcept {
    V q = code;
    if (has_kind<Variant>(FormatKind::floating)) {
      q = small_float.template decode<Variant::kCommon>(code);
    } else if constexpr (Variant::kStaged) {
      if (has_kind<Variant>(FormatKind::codebook)) {
        q = codebook.level(code);
      } else if (!reads_offset<Variant>()) {
        q = code - group.zero_point;
      }
    }
    return value<Variant>(q, group);
  }

 private:
  bool is_small_integer() const noexcept { return highest < T(0x1p22) && lowest > T(-0x1p22); }

  /// No level is so many steps from zero.
  double reach() const noexcept {
    if (kind == FormatKind::codebook)
      return std::max(-codebook.padded[1], codebook.padded[codebook.size]);
    return has_offset ? std::max<double>(-lowest, highest) + 1
                      : static_cast<double>(highest) - lowest;
  }

  template <class Variant, class V>
  FAKEQUANT_FORMULA V unbounded_value(const V& q, const Group<V>& group) const noexcept {
    const auto& [s, z] = group;
    const V level = steps<Variant>(q, z);
    if constexpr (!Variant::kCommon) {
      if (convention.scaling == Row::kFused) return value_in_double(q, s, z);
      if (convention.scaling == Row::kPaddle)
        return unless_overflowed(paddle_value(level, s * V(highest), V(highest)), level * s);
    }
    return narrowed(level * (s * V(tensor_scale)));
  }

  template <class V>
  FAKEQUANT_FORMULA V narrowed(const V& y) const noexcept {
    if constexpr (std::is_same_v<T, double>) {
      if (rounds_to_float) return round_to_float(y);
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
    return rarely(bitset(is_not_finite(own)) != 0) ? unless_overflowed(own, x / s) : own;
  }

  template <class V>
  struct Unclamped {
    V scaled;
    V unclamped;
  };

  /// Rounding under any scheme is too long to inline into each formula, so they share one copy. A
  /// call sends every register through memory, so registers of floats need it only for rare
  /// formats.
  template <class V, class Source>
  FAKEQUANT_FORMULA Unclamped<V> round_general(const V& x, const V& s, const V& z,
                                               const Source& source) const noexcept {
    if constexpr (V::kWidth > 1 && std::is_same_v<T, float> && !FAKEQUANT_SANITIZED) {
      if (kind == FormatKind::integer || is_short_search)
        return RoundAny<false>::run(*this, x, s, z, source);
    } else if (is_usual) {
      const V scaled = scale_down<Common>(x, s, z);
      return {scaled, round_half_even(scaled) + z};
    }
    // The call gets and gives copies, or the other cases would go through memory too.
    const auto any = V::template outlined<RoundAny<true>>(*this, V(x), V(s), V(z), source);
    return {any.scaled, any.unclamped};
  }

  template <bool AnyFormat>
  struct RoundAny {
    template <class V, class Source>
    FAKEQUANT_FORMULA static Unclamped<V> run(const LevelMap& levels, const V& input,
                                              const V& scale, const V& zero_point,
                                              const Source& source) noexcept {
      const auto [x, s, z] = levels.template division<General>(input, Group<V>{scale, zero_point});
      const V scaled = levels.template scale_down<General>(x, s, z);
      return {scaled, levels.template round_any<AnyFormat>(scaled, z, source)};
    }
  };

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
  FAKEQUANT_FORMULA Rounded<V> with_clamp(const V& scaled, const V& unclamped) const noexcept {
    return {scaled, unclamped, clamp(unclamped, V(lowest), V(highest))};
  }

  /// Gives `Rounded::scaled`.
  template <class Variant, class V>
  FAKEQUANT_FORMULA V scale_down(const V& x, const V& s, const V& z) const noexcept {
    if (multiplies_by_reciprocal<Variant>()) return x * round_to_float(V(inverse_tensor_scale) / s);
    if constexpr (!Variant::kCommon) {
      if (convention.scaling == Row::kFused)
        return round_to_float(fma(x, round_to_float(V(1) / s), z));
      if (convention.scaling == Row::kPaddle) {
        const V threshold = nan_unless_finite(s * V(highest));
        return unless_overflowed(paddle_multiplier(threshold, V(highest)) * x, x, s);
      }
      if (convention.scaling == Row::kTensorFlow)
        return unless_overflowed(NudgedRange<V>::of(s, z, V(lowest), V(highest)).scaled(x, s), x,
                                 s);
      if (adds_zero_point_first<Variant>()) return x / s + z;
    }
    return divided(x, s);
  }

  template <class V>
  FAKEQUANT_FORMULA V divided(const V& x, const V& s) const noexcept {
    return x / (s * V(tensor_scale));
  }

  /// These two give `Rounded::unclamped`. In each, integers and small floats share one call of
  /// `round_whole`, because that is most of the code.
  template <class V, class Source>
  FAKEQUANT_FORMULA V round_common(const V& scaled, const V& z,
                                   const Source& source) const noexcept {
    const bool floating = kind == FormatKind::floating;
    const V whole = round_whole(
        rarely(floating) ? small_float.template to_steps<true>(scaled, small_float.binade(scaled))
                         : scaled,
        rounding, source);
    if (!rarely(floating)) return whole + z;
    const V rounded = small_float.template from_steps<true>(whole, small_float.binade(scaled));
    return adds_zero_point ? rounded + z : rounded;
  }

  template <bool AnyFormat, class V, class Source>
  FAKEQUANT_FORMULA V round_any(const V& scaled, const V& z, const Source& source) const noexcept {
    if constexpr (AnyFormat) {
      if (kind == FormatKind::codebook) return codebook.round(scaled, rounding, source);
    } else if (is_short_search) {
      return codebook.round_short(scaled);
    }
    const bool floating = AnyFormat && kind == FormatKind::floating;
    if (convention.scaling == Row::kTensorFlow && rounding == Rounding::half_up)
      return NudgedRange<V>::round(scaled) + z;
    V rounded = scaled;
    if (floating && !small_float.has_mantissa && rounding == Rounding::half_even) {
      rounded = small_float.round_to_even_exponent(scaled);
    } else {
      if (floating) rounded = small_float.to_steps(scaled, small_float.binade(scaled));
      if (convention.order == Row::kAddClampRound) rounded = clamp(scaled, V(lowest), V(highest));
      rounded = round_whole(rounded, rounding, source);
      if (floating) rounded = small_float.from_steps(rounded, small_float.binade(scaled));
    }
    return adds_zero_point && !adds_zero_point_first<General>() ? rounded + z : rounded;
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
