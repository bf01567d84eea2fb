// From a value to its level and back: the one formula behind fake_quant, quantize, dequantize and
// every estimator.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fakequant/formulas/codebook.hpp"
#include "fakequant/formulas/small_float.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// What became of a value x, with scale s and zero point z.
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

/// A scheme as constants. Its functions come in two builds: `Common` leaves out codebooks, very
/// wide formats, tensor scales and the rarer conventions, and so is small enough to be unrolled.
template <class T>
struct Quantizer {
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
  bool has_tensor_scale;
  SmallFloat<T> small_float;
  CodebookSearch codebook;

  FAKEQUANT_NOINLINE explicit Quantizer(const Scheme& scheme, T whole_tensor_scale = 1)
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
        has_tensor_scale(scheme.scale_rule == ScaleRule::nvfp4) {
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

  bool is_common() const noexcept {
    const bool exact_ends =
        highest - lowest < T(0x1p24) && highest < T(0x1p24) && lowest > T(-0x1p24);
    return convention <= Convention::pytorch && !has_tensor_scale &&
           (kind == FormatKind::integer ? exact_ends
                                        : kind == FormatKind::floating && small_float.is_narrow());
  }

  template <bool Common>
  FAKEQUANT_FORMULA bool follows(Convention rare) const noexcept {
    return !Common && convention == rare;
  }

  template <bool Common>
  FAKEQUANT_FORMULA bool clamps_first() const noexcept {
    return follows<Common>(Convention::megengine_lsq) || follows<Common>(Convention::mqbench_dsq);
  }

  template <bool Common>
  FAKEQUANT_FORMULA bool adds_zero_point_first() const noexcept {
    return clamps_first<Common>() || follows<Common>(Convention::pytorch_float_zero_point);
  }

  /// `source` gives the noise of stochastic rounding. `Plain` is `Common` for integers in the onnx
  /// convention alone.
  template <bool Common, bool Plain = false, class V, class Source>
  FAKEQUANT_FORMULA Level<V> level(const V& x, const V& s, const V& z,
                                   const Source& source) const noexcept {
    const V scaled = scale_down<Common, Plain>(x, s, z);
    const V unclamped = round<Common, Plain>(scaled, z, source);
    return {scaled, unclamped, clamp(unclamped, V(lowest), V(highest))};
  }

  /// Where the clipped estimator passes the gradient.
  template <bool Common, class V>
  FAKEQUANT_FORMULA typename V::Mask inside(const Level<V>& at, const V& x, const V& s,
                                            const V& z) const noexcept {
    if constexpr (Common) {
      return at.unclamped == at.q;
    } else {
      if (clamps_first<Common>()) return (at.scaled >= V(lowest)) & (at.scaled <= V(highest));
      if (convention == Convention::megengine_tqt) {
        return (at.scaled >= V(lowest) - V(0.5)) & (at.scaled <= V(highest) + V(0.5));
      }
      if (convention == Convention::tensorflow) {
        return (x >= (V(lowest) - z) * s) & (x <= (V(highest) - z) * s);
      }
      return (at.unclamped >= V(lowest_inside)) & (at.unclamped <= V(highest_inside));
    }
  }

  /// The value of level q in units of the scale.
  template <bool Common, class V>
  FAKEQUANT_FORMULA V offset(const V& q, const V& z) const noexcept {
    if (!Common && kind == FormatKind::codebook) {
      return select(is_nan(q), q, codebook.level(max(q, V(0))));
    }
    if (adds_zero_point_first<Common>() && convention != Convention::megengine_lsq) {
      return (q + V(0)) - z;  // never -0
    }
    return q - z;
  }

  template <bool Common, class V>
  FAKEQUANT_FORMULA V value(const V& q, const V& s, const V& z) const noexcept {
    if (follows<Common>(Convention::pytorch_float_zero_point)) return value_in_double(q, s, z);
    const V steps = offset<Common>(q, z);
    if (follows<Common>(Convention::paddle)) return steps * threshold(s) / V(highest);
    const V y = steps * full_scale<Common>(s);
    if constexpr (std::is_same_v<T, double>) {
      if (rounds_to_float) return round_to_float(y);
    }
    return y;
  }

 private:
  template <bool Common, class V>
  FAKEQUANT_FORMULA V full_scale(const V& s) const noexcept {
    return !Common && has_tensor_scale ? s * V(tensor_scale) : s;
  }

  /// (q - z) * s with one rounding to T, which shows where z has a fraction. Never -0.
  template <class V>
  FAKEQUANT_FORMULA static V value_in_double(const V& q, const V& s, const V& z) noexcept {
    using D = One<double>;
    T lanes[3][V::kWidth];
    (q + V(0)).store(lanes[0]);
    z.store(lanes[1]);
    s.store(lanes[2]);
    for (int i = 0; i < V::kWidth; ++i) {
      lanes[0][i] = static_cast<T>(((D(lanes[0][i]) - D(lanes[1][i])) * D(lanes[2][i])).value);
    }
    return V::load(lanes[0]);
  }

  template <class V>
  FAKEQUANT_FORMULA V threshold(const V& s) const noexcept {
    return s * V(highest);
  }

  template <bool Common, bool Plain, class V>
  FAKEQUANT_FORMULA V scale_down(const V& x, const V& s, const V& z) const noexcept {
    if (!Plain && rarely(convention == Convention::pytorch)) {
      return x * round_to_float(V(inverse_tensor_scale) / s);
    }
    if constexpr (!Common) {
      if (convention == Convention::pytorch_float_zero_point) {
        return round_to_float(fma(x, round_to_float(V(1) / s), z));
      }
      if (convention == Convention::paddle) {
        const V limit = threshold(s);
        return V(highest) * (V(1) / (limit + keep(limit <= V(T(1e-30)), V(T(1e-6))))) * x;
      }
      if (convention == Convention::tensorflow) {
        const V low = (V(lowest) - z) * s;
        return (clamp(x, low, (V(highest) - z) * s) - low) / s - (z - V(lowest));
      }
      if (clamps_first<Common>()) return x / s + z;
    }
    return x / full_scale<Common>(s);
  }

  template <bool Common, class V, class Source>
  FAKEQUANT_FORMULA V round_small_float(const V& scaled, const Source& source) const noexcept {
    if constexpr (Common) {
      return small_float.round_narrow(scaled, rounding, source);
    } else {
      if (small_float.unit == 1 && rounding == Rounding::half_even)
        return small_float.round_to_even_exponent(scaled);
      return small_float.round(scaled, rounding, source);
    }
  }

  /// Adds the zero point too, unless `scaled` has it.
  template <bool Common, bool Plain, class V, class Source>
  FAKEQUANT_FORMULA V round(V scaled, const V& z, const Source& source) const noexcept {
    if (!Plain && rarely(kind == FormatKind::floating)) {
      const V rounded = round_small_float<Common>(scaled, source);
      return adds_zero_point ? rounded + z : rounded;
    }
    if constexpr (Common) {
      return round_whole<false>(scaled, rounding, source) + z;
    } else {
      if (kind == FormatKind::codebook) return codebook.round(scaled, rounding, source);
      if (convention == Convention::tensorflow && rounding == Rounding::half_up)
        return floor(scaled + V(0.5)) + z;
      if (clamps_first<Common>()) scaled = clamp(scaled, V(lowest), V(highest));
      const V rounded = round_whole(scaled, rounding, source);
      return adds_zero_point && !adds_zero_point_first<Common>() ? rounded + z : rounded;
    }
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
