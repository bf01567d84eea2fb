// From a value to its level and back: the one formula behind fake_quant, quantize, dequantize and
// every estimator.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "fakequant/formulas/codebook.hpp"
#include "fakequant/formulas/small_float.hpp"
#include "fakequant/formulas/variant.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// What became of a value x, with scale s and zero point z. A plain build saves two operations by
/// counting its levels from z, so read `q` only through the LevelMap.
template <class V>
struct Level {
  V scaled;     // x / s, plus z where the convention adds it before rounding
  V unclamped;  // the level that `scaled` rounds to, were there no ends
  V q;          // that level, clamped: an integer, a small float, or a codebook index
};

/// The float next to a whole number that T cannot hold, on its far or near side from zero.
template <class T>
T round_magnitude(std::int64_t whole, bool outward) {
  const auto nearest = static_cast<T>(whole);
  const std::int64_t excess = std::abs(static_cast<std::int64_t>(nearest)) - std::abs(whole);
  if (excess == 0 || (excess > 0) == outward) return nearest;
  return bit_cast<T>(outward ? bits_of(nearest) + 1 : bits_of(nearest) - 1);
}

/// A scheme as constants.
template <class T>
struct LevelMap {
  FormatKind kind;
  Rounding rounding;
  Convention convention;
  bool adds_zero_point;  // if not, the sign of a zero survives
  bool rounds_to_float;  // PyTorch's per-tensor op does, for double tensors
  T lowest;              // of `Level::q`
  T highest;
  T lowest_inside;  // of `Level::unclamped`
  T highest_inside;
  T tensor_scale;
  T inverse_tensor_scale;
  bool is_usual;           // integers, half_even, and one of the first two conventions
  bool saturates = false;  // whether values stop at `largest_value`
  T largest_value = 0;
  SmallFloat<T> small_float;
  CodebookSearch codebook;

  FAKEQUANT_NOINLINE explicit LevelMap(const Scheme& scheme, T whole_tensor_scale = 1)
      : kind(scheme.format.kind()),
        rounding(scheme.rounding),
        convention(scheme.convention),
        adds_zero_point(
            kind == FormatKind::integer
                ? convention != Convention::paddle && convention != Convention::megengine_tqt
                : scheme.format.floating().specials == FloatSpecials::nan_negative_zero),
        rounds_to_float(std::is_same_v<T, double> && convention == Convention::pytorch &&
                        scheme.granularity.kind == GranularityKind::tensor),
        tensor_scale(whole_tensor_scale),
        inverse_tensor_scale((One<T>(1) / One<T>(whole_tensor_scale)).value),
        is_usual(kind == FormatKind::integer && rounding == Rounding::half_even &&
                 convention <= Convention::pytorch) {
    const auto [qmin, qmax] = scheme.format.codes();
    const bool floating = kind == FormatKind::floating;
    lowest_inside = lowest =
        floating ? static_cast<T>(scheme.format.lowest()) : static_cast<T>(qmin);
    highest_inside = highest = floating ? -lowest : static_cast<T>(qmax);
    if (floating) small_float = SmallFloat<T>(scheme.format.floating());
    if (kind == FormatKind::codebook) codebook = CodebookSearch(scheme.format);
    if (is_wide({qmin, qmax}) && !floating && convention != Convention::megengine) {
      lowest_inside = round_magnitude<T>(qmin, false);
      highest_inside = round_magnitude<T>(qmax, false);
    }
  }

  /// Makes the values stop at the largest that their output can hold.
  LevelMap& saturate_at(double largest) noexcept {
    saturates = true;
    largest_value = static_cast<T>(reachable(largest));
    return *this;
  }

  /// Whether a level could come near `largest` under this scale. If none can, saturating would only
  /// cost time.
  bool may_overflow(T scale, double largest) const noexcept {
    if (allows_any_zero_point(convention)) return true;
    double reach = static_cast<double>(highest) - lowest;
    if (kind == FormatKind::codebook) {
      reach = std::max(-codebook.padded[1], codebook.padded[codebook.size]);
    }
    return reach * tensor_scale * scale >= reachable(largest) / 2;
  }

  bool is_common() const noexcept {
    const bool exact_ends =
        highest - lowest < T(0x1p24) && highest < T(0x1p24) && lowest > T(-0x1p24);
    return convention <= Convention::pytorch &&
           (kind == FormatKind::integer ? exact_ends
                                        : kind == FormatKind::floating && small_float.is_narrow());
  }

  /// Whether a common scheme suits this plain build.
  template <class Variant>
  bool is_plain() const noexcept {
    return kind == Variant::kKind && rounding == Variant::kRounding &&
           convention == Variant::kConvention && tensor_scale == 1 && !saturates &&
           (kind == FormatKind::integer ? highest < T(0x1p22) && lowest > T(-0x1p22)
                                        : small_float.is_short() && !adds_zero_point);
  }

  template <class Variant>
  FAKEQUANT_FORMULA bool follows(Convention rare) const noexcept {
    if constexpr (Variant::kPlain) {
      return rare == Variant::kConvention;
    } else {
      return (!Variant::kCommon || rare == Convention::pytorch) && convention == rare;
    }
  }

  template <class Variant>
  FAKEQUANT_FORMULA bool clamps_first() const noexcept {
    return follows<Variant>(Convention::megengine_lsq) || follows<Variant>(Convention::mqbench_dsq);
  }

  template <class Variant>
  FAKEQUANT_FORMULA bool adds_zero_point_first() const noexcept {
    return clamps_first<Variant>() || follows<Variant>(Convention::pytorch_float_zero_point);
  }

  /// `source` gives the noise of stochastic rounding.
  template <class Variant, class V, class Source>
  FAKEQUANT_FORMULA Level<V> level(const V& x, const V& s, const V& z,
                                   const Source& source) const noexcept {
    if constexpr (!Variant::kCommon) {
      if (!is_usual) return V::template outlined<AnyLevel>(*this, V(x), V(s), V(z), source);
      const V scaled = scale_down<Common>(x, s, z);
      return with_clamp(scaled, round_half_even(scaled) + z);
    } else if constexpr (!Variant::kPlain) {
      const V scaled = scale_down<Variant>(x, s, z);
      return with_clamp(scaled, round_common(scaled, z, source));
    } else if constexpr (Variant::kKind == FormatKind::integer) {
      const V scaled = follows<Variant>(Convention::pytorch) ? x * (V(1) / s) : x / s;
      const V steps = Variant::kRounding == Rounding::half_up
                          ? round_small_half_up(scaled)
                          : round_as<Variant::kRounding>(scaled, source);
      return {scaled, steps, clamp(steps, V(lowest) - z, V(highest) - z)};
    } else {
      const V scaled = x / s;
      const V size = small_float.round_to_nearest(min(V(highest), magnitude(scaled)));
      return {scaled, quiet_nan<V>(), with_sign_of(size, scaled)};  // for the forward alone
    }
  }

  /// `Level::scaled` without the zero point.
  template <class Variant, class V>
  FAKEQUANT_FORMULA V position(const Level<V>& at, const V& z) const noexcept {
    return adds_zero_point_first<Variant>() ? at.scaled - z : at.scaled;
  }

  /// Where the clipped estimator passes the gradient.
  template <class Variant, class V>
  FAKEQUANT_FORMULA typename V::Mask inside(const Level<V>& at, const V& x, const V& s,
                                            const V& z) const noexcept {
    if constexpr (Variant::kCommon) {
      return at.unclamped == at.q;
    } else {
      if (clamps_first<Variant>()) return (at.scaled >= V(lowest)) & (at.scaled <= V(highest));
      if (convention == Convention::megengine_tqt) {
        return (at.scaled >= V(lowest) - V(0.5)) & (at.scaled <= V(highest) + V(0.5));
      }
      if (convention == Convention::tensorflow) {
        return (x >= (V(lowest) - z) * s) & (x <= (V(highest) - z) * s);
      }
      return (at.unclamped >= V(lowest_inside)) & (at.unclamped <= V(highest_inside));
    }
  }

  /// Where the gradient stops, NaNs aside.
  template <class Variant, class V>
  FAKEQUANT_FORMULA typename V::Mask clipped(const Level<V>& at, const V& x, const V& s,
                                             const V& z) const noexcept {
    static_assert(!Variant::kPlain);
    if constexpr (Variant::kCommon) {
      return (at.unclamped < V(lowest_inside)) | (at.unclamped > V(highest_inside));
    } else {
      return keep(inside<Variant>(at, x, s, z) | is_nan(at.q), V(1)) == V(0);
    }
  }

  /// The value of level q in units of the scale.
  template <class Variant, class V>
  FAKEQUANT_FORMULA V offset(const V& q, const V& z) const noexcept {
    if constexpr (Variant::kPlain) return q;
    if constexpr (!Variant::kCommon) {
      if (kind == FormatKind::codebook) return select(is_nan(q), q, codebook.level(max(q, V(0))));
      if (adds_zero_point_first<Variant>() && convention != Convention::megengine_lsq) {
        return (q + V(0)) - z;  // never -0
      }
    }
    return q - z;
  }

  template <class Variant, class V>
  FAKEQUANT_FORMULA V value(const V& q, const V& s, const V& z) const noexcept {
    if constexpr (Variant::kPlain) {
      // Adding 0 keeps an integer from being -0.
      return Variant::kKind == FormatKind::integer ? fma(q, s, V(0)) : q * s;
    } else {
      const V y = unbounded_value<Variant>(q, s, z);
      if (!rarely(saturates)) return y;
      // An infinite q is the code of an infinity, which `dequantize` may be given.
      const V largest(largest_value);
      return select(is_not_finite(q), y, clamp(y, V(0) - largest, largest));
    }
  }

 private:
  double reachable(double largest) const noexcept {
    return rounds_to_float ? std::min<double>(largest, FLT_MAX) : largest;
  }

  template <class Variant, class V>
  FAKEQUANT_FORMULA V unbounded_value(const V& q, const V& s, const V& z) const noexcept {
    const V steps = offset<Variant>(q, z);
    if constexpr (!Variant::kCommon) {
      if (convention == Convention::pytorch_float_zero_point)
        return V::template outlined<ValueInDouble>(V(q), V(s), V(z));
      if (convention == Convention::paddle)
        return unless_overflowed(steps * threshold(s) / V(highest), steps * s);
    }
    const V y = steps * full_scale(s);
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

  /// Too long to be built into each formula.
  struct AnyLevel {
    template <class V, class Source>
    FAKEQUANT_FORMULA static Level<V> run(const LevelMap& levels, const V& x, const V& s,
                                          const V& z, const Source& source) noexcept {
      const V scaled = levels.template scale_down<General>(x, s, z);
      return levels.with_clamp(scaled, levels.round_any(scaled, z, source));
    }
  };

  /// (q - z) * s with one rounding to T, which shows where z has a fraction. Never -0.
  struct ValueInDouble {
    template <class V>
    FAKEQUANT_FORMULA static V run(const V& q, const V& s, const V& z) noexcept {
      using D = One<double>;
      T lanes[3][V::kWidth];
      (q + V(0)).store(lanes[0]);
      z.store(lanes[1]);
      s.store(lanes[2]);
      for (int i = 0; i < V::kWidth; ++i) {
        lanes[0][i] = exact::convert<T>(((D(lanes[0][i]) - D(lanes[1][i])) * D(lanes[2][i])).value);
      }
      return V::load(lanes[0]);
    }
  };

  template <class V>
  FAKEQUANT_FORMULA Level<V> with_clamp(const V& scaled, const V& unclamped) const noexcept {
    return {scaled, unclamped, clamp(unclamped, V(lowest), V(highest))};
  }

  template <class V>
  FAKEQUANT_FORMULA V full_scale(const V& s) const noexcept {
    return s * V(tensor_scale);
  }

  template <class V>
  FAKEQUANT_FORMULA V threshold(const V& s) const noexcept {
    return s * V(highest);
  }

  template <class Variant, class V>
  FAKEQUANT_FORMULA V scale_down(const V& x, const V& s, const V& z) const noexcept {
    if (rarely(convention == Convention::pytorch)) {
      return x * round_to_float(V(inverse_tensor_scale) / s);
    }
    if constexpr (!Variant::kCommon) {
      if (convention == Convention::pytorch_float_zero_point) {
        return round_to_float(fma(x, round_to_float(V(1) / s), z));
      }
      if (convention == Convention::paddle) {
        const V limit = threshold(s);
        const V guarded = nan_unless_finite(limit) + keep(limit <= V(T(1e-30)), V(T(1e-6)));
        return unless_overflowed(V(highest) * (V(1) / guarded) * x, x / s);
      }
      if (convention == Convention::tensorflow) {
        const V low = (V(lowest) - z) * s;
        const V steps = (clamp(x, low, (V(highest) - z) * s) - low) / s;
        return unless_overflowed(steps - (z - V(lowest)), x / s);
      }
      if (clamps_first<Variant>()) return x / s + z;
    }
    return x / full_scale(s);
  }

  /// These two add the zero point too, unless `scaled` has it. Integers and small floats share
  /// their one `round_whole`, which is most of the code.
  template <class V, class Source>
  FAKEQUANT_FORMULA V round_common(const V& scaled, const V& z,
                                   const Source& source) const noexcept {
    const bool floating = kind == FormatKind::floating;
    const V whole = round_whole(
        rarely(floating) ? small_float.to_narrow_steps(scaled, small_float.binade(scaled)) : scaled,
        rounding, source);
    if (!rarely(floating)) return whole + z;
    const V rounded = small_float.from_narrow_steps(whole, small_float.binade(scaled));
    return adds_zero_point ? rounded + z : rounded;
  }

  template <class V, class Source>
  FAKEQUANT_FORMULA V round_any(const V& scaled, const V& z, const Source& source) const noexcept {
    if (kind == FormatKind::codebook) return codebook.round(scaled, rounding, source);
    const bool floating = kind == FormatKind::floating;
    if (!floating && convention == Convention::tensorflow && rounding == Rounding::half_up)
      return floor(scaled + V(0.5)) + z;
    V rounded = scaled;
    if (floating && !small_float.has_mantissa && rounding == Rounding::half_even) {
      rounded = small_float.round_to_even_exponent(scaled);
    } else {
      if (floating) rounded = small_float.to_steps(scaled, small_float.binade(scaled));
      if (clamps_first<General>()) rounded = clamp(scaled, V(lowest), V(highest));
      rounded = round_whole(rounded, rounding, source);
      if (floating) rounded = small_float.from_steps(rounded, small_float.binade(scaled));
    }
    return adds_zero_point && !adds_zero_point_first<General>() ? rounded + z : rounded;
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
