// The backward formulas of LSQ, which TQT shares, and of DSQ.
#pragma once

#include "fakequant/formulas/formula.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// The sum of the clipped dy, times -s, is the gradient of the zero point.
template <class T>
struct LsqBackward : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  enum Input { kX, kDy, kInputs };
  enum Output { kDx, kOutputs };
  enum Sum { kScaleGradient, kClippedDy, kSums };
  static constexpr bool kOnlyRounds = true;
  static constexpr int kStagedWidth = 16;
  using PlainVariants =
      VariantList<PlainInteger<>, PlainOffset, Aligned<PlainFloat>, Aligned<PlainCodebook>>;
  static constexpr bool kHasConventionLoops = true;
  using ConvertedTypes = VariantList<Types<BFloat16>>;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const auto at = this->level(io);
    const auto inside = at.inside();
    const V slope = at.scale_slope(inside);
    const auto counted = at.x == at.x;  // NOLINT(misc-redundant-expression): false for NaN
    const V dy = io.input(kDy);
    io.output(kDx, keep(inside, dy));
    io.add(kScaleGradient, keep(counted, dy * slope));
    if (io.wants(kClippedDy)) io.add(kClippedDy, select(inside, V(0), keep(counted, dy)));
  }
};

/// DSQ's curve between two levels: height * tanh(steepness * d) / 2, for d from -1/2 to 1/2.
template <class V>
struct DsqCurve {
  V steepness;  // ln((2 - alpha) / alpha)
  V height;     // 1 / (1 - alpha)
  V drift;      // -height * d steepness / d alpha

  FAKEQUANT_FORMULA explicit DsqCurve(const V& alpha) noexcept
      : steepness(portable_log((V(2) - alpha) / alpha)),
        height(V(1) / (V(1) - alpha)),
        drift(V(2) * height / (alpha * (V(2) - alpha))) {}
};

/// The sums are dL/ds, (dL/dz) / s, and 2 (dL/dalpha) / s.
template <class T>
struct DsqBackward : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  enum Input { kX, kDy, kInputs };
  enum Param { kScale, kZeroPoint, kSteepness, kHeight, kDrift, kParams };
  enum Output { kDx, kOutputs };
  enum Sum { kOfScale, kOfZeroPoint, kOfAlpha, kSums };
  static constexpr bool kHasPrelude = true;
  static constexpr int kStagedWidth = 16;
  static constexpr bool kHasConventionLoops = true;
  using PlainVariants = VariantList<PlainInteger<>>;

  template <class Io>
  FAKEQUANT_FORMULA void prelude(Io& io) const noexcept {
    const auto [d, curve] = on_curve(this->level(io), io);
    io.add(kOfScale, d);
    io.add(kOfZeroPoint, curve);
  }

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const auto at = this->level(io);
    const auto [d, curve] = point(at, io);
    const auto inside = d == d;  // NOLINT(misc-redundant-expression): false for NaN

    const V height = io.param(kHeight);
    const V flatness = V(1) - curve * curve;
    const V slope = keep(inside, height * io.param(kSteepness) * V(0.5) * flatness);
    const V steps = at.steps();

    const auto counted = at.x == at.x;  // NOLINT(misc-redundant-expression): false for NaN
    const V dy = keep(counted, io.input(kDy));
    io.output(kDx, keep(inside, dy * slope));
    io.add(kOfScale, dy * keep(counted, steps - keep(inside, slope * at.position())));
    io.add(kOfZeroPoint, dy * (slope - V(1)));
    io.add(kOfAlpha,
           keep(inside, dy * (height * height * curve - io.param(kDrift) * d * flatness)));
  }

 private:
  /// Both are NaN outside the range.
  template <class V>
  struct Point {
    V d;      // the distance from the middle between two levels, in steps
    V curve;  // tanh(steepness * d)
  };

  template <class Variant, class V, class Io>
  FAKEQUANT_FORMULA static Point<V> on_curve(const Level<Variant, V>& at, const Io& io) noexcept {
    const bool shifted = at.map.template adds_zero_point_first<Variant>();
    const V place = shifted ? at.scaled : at.scaled + at.group.zero_point;
    const V d = select(within(place, V(at.map.lowest), V(at.map.highest)),
                       at.scaled - floor(at.scaled) - V(0.5), quiet_nan<V>());
    return {d, small_tanh(io.param(kSteepness) * d)};
  }

  template <class Variant, class V, class Io>
  FAKEQUANT_FORMULA static Point<V> point(const Level<Variant, V>& at, const Io& io) noexcept {
    if constexpr (Variant::kPlain) {
      return {io.left_by_prelude(kOfScale), io.left_by_prelude(kOfZeroPoint)};
    } else {
      return on_curve(at, io);
    }
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
