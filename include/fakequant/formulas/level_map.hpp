// A scheme as the constants that its arithmetic reads. That arithmetic is in stages.hpp and
// general.hpp.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "fakequant/formulas/codebook.hpp"
#include "fakequant/formulas/small_float.hpp"
#include "fakequant/formulas/variant.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// The parameters of a group, which decode level q as (q - zero_point) * scale. In a scheme with
/// offsets, `zero_point` is the offset, and the value is q * scale + zero_point.
template <class V>
struct Group {
  V scale;
  V zero_point;
};

/// A step is inverted only from this size on. The rest x - q * s is then exact unless x / s is less
/// than `kLeastExactQuotient`.
inline constexpr float kLeastInverted = 0x1p-60F;
inline constexpr float kLeastExactQuotient = 0x1p-40F;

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
  Convention convention_name;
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
        convention_name(scheme.convention),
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
    saturates = true;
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

  /// Whether stages.hpp takes this scheme.
  bool has_stages() const noexcept {
    if (kind == FormatKind::codebook) return is_short_search;
    if (!convention.is_simple()) return false;
    if (kind == FormatKind::floating) return small_float.is_narrow();
    return highest < T(0x1p22) && lowest > T(-0x1p22);
  }

  /// Whether `InConvention` takes this scheme.
  bool is_integer_with_zero_point() const noexcept {
    return kind == FormatKind::integer && !has_signs;
  }

  /// Writes what is true of such a scheme already, so that the compiler knows it.
  template <Convention Assumed>
  FAKEQUANT_INLINE void assume() noexcept {
    constexpr Row kRow = info(Assumed);
    convention = kRow;
    kind = FormatKind::integer;
    has_offset = has_signs = is_short_search = false;
  }

  /// The key of the plain variant that takes it, or -1.
  FAKEQUANT_NOINLINE int plain_variant() const noexcept {
    const bool offset = has_signs && kind != FormatKind::codebook;
    const int key = plain_key(kind, rounding, convention.scaling, offset);
    if (!has_stages() || saturates || (offset && !is_centred)) return -1;
    if (kind == FormatKind::floating && !is_short_float) return -1;
    return tensor_scale == 1 || key == ScaledFloat::kKey ? key : -1;
  }

  /// Whether `InvertedInteger` may stand in for `PlainInteger<>`, under these scales. With more
  /// levels, the rounded value of an end could be half a step off.
  bool can_invert(const T* scales, std::int64_t count) const noexcept {
    bool can = highest - lowest <= T(0x1p20);
    for (std::int64_t i = 0; i < count; ++i)
      can = can && scales[i] >= kLeastInverted && scales[i] <= most_inverted;
    return can;
  }

  // A plain variant knows the answers to these when it is compiled.

  template <class Variant>
  FAKEQUANT_FORMULA bool has_kind(FormatKind wanted) const noexcept {
    if constexpr (Variant::kPlain) return Variant::kKind == wanted;
    return kind == wanted;
  }

  template <class Variant>
  FAKEQUANT_FORMULA bool multiplies_by_reciprocal() const noexcept {
    if constexpr (Variant::kPlain) return Variant::kScaling == Row::kReciprocal;
    return rarely(convention.scaling == Row::kReciprocal);
  }

  template <class Variant>
  FAKEQUANT_FORMULA bool adds_zero_point_first() const noexcept {
    return !Variant::kStaged && convention.order != Row::kRoundAddClamp;
  }

  template <class Variant>
  FAKEQUANT_FORMULA bool reads_offset() const noexcept {
    if constexpr (Variant::kPlain) return Variant::kOffset;
    return rarely(has_offset);
  }

  template <class Variant>
  FAKEQUANT_FORMULA bool may_have_signs() const noexcept {
    if constexpr (Variant::kPlain)
      return Variant::kOffset || Variant::kKind == FormatKind::codebook;
    return rarely(has_signs);
  }

  /// A group's zero point, which is 0 if it has an offset.
  template <class Variant, class V>
  FAKEQUANT_FORMULA V zero_point_of(const Group<V>& group) const noexcept {
    return reads_offset<Variant>() ? V(0) : group.zero_point;
  }

 private:
  /// No level is so many steps from zero.
  double reach() const noexcept {
    if (kind == FormatKind::codebook)
      return std::max(-codebook.padded[1], codebook.padded[codebook.size]);
    return has_offset ? std::max<double>(-lowest, highest) + 1
                      : static_cast<double>(highest) - lowest;
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
