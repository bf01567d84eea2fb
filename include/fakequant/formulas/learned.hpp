// The gradients of the learned quantizers. In each, input 1 is dy and the output is dx.
#pragma once

#include "fakequant/formulas/formula.hpp"
#include "fakequant/formulas/scale.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// The step and the zero point that LSQ's raw parameters stand for.
struct LsqStep {
  float least;

  template <class V>
  FAKEQUANT_FORMULA V operator()(const V& raw) const noexcept {
    return max(magnitude(raw), V(least));
  }
};

template <class T>
struct LsqZeroPoint {
  T lowest;
  T highest;

  template <class V>
  FAKEQUANT_FORMULA V operator()(const V& raw) const noexcept {
    return clamp(round_half_even(raw), V(lowest), V(highest)) + V(0);
  }
};

/// The gradients of those raw parameters, from the sums of LsqBackward.
FAKEQUANT_FORMULA One<double> lsq_step_gradient(double sum, One<double> raw,
                                                double factor) noexcept {
  using V = One<double>;
  return V(sum) * V(factor) * select(raw < V(0), V(-1), V(1));
}

FAKEQUANT_FORMULA One<double> lsq_zero_point_gradient(double sum, double step,
                                                      double factor) noexcept {
  using V = One<double>;
  return (V(0) - V(sum)) * V(step) * V(factor);
}

/// LSQ and TQT. Sum 0 is the gradient of the scale; sum 1, times -s, that of the zero point.
template <class T>
struct LsqBackward : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  static constexpr int kInputs = 2;
  static constexpr int kSums = 2;
  static constexpr int kCommonWidth = 16;
  using PlainVariants = VariantList<PlainInteger<>>;

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const LevelMap<T>& levels = this->levels;
    const V x = io.input(0);
    const V s = io.param(0);
    const V z = io.param(1);
    const Level<V> at = this->template level<Variant>(io);
    const auto inside = this->template inside<Variant>(at, io);
    const V steps = levels.template offset<Variant>(at.q, z);

    // Each framework's own order, since the two sides nearly cancel.
    V slope = steps - keep(inside, at.scaled);
    if (rarely(levels.template follows<Variant>(Convention::pytorch)))
      slope = select(inside, (steps * s - x) * (V(1) / s), steps);
    if (levels.template adds_zero_point_first<Variant>())
      slope = select(inside, at.q - at.scaled, steps);

    const auto counted = x == x;  // NOLINT(misc-redundant-expression): false for NaN
    const V dy = io.input(1);
    io.output(keep(inside, dy));
    io.term(0, keep(counted, dy * slope));
    if (io.wants_term(1)) io.term(1, select(inside, V(0), keep(counted, dy)));
  }
};

/// For the first step of LSQ. Sum 0 is of the finite magnitudes, and sum 1 counts them.
struct MeanMagnitude : Formula {
  static constexpr int kSums = 2;

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V size = magnitude(io.input(0));
    const auto finite = size < infinity<V>();
    io.term(0, keep(finite, size * V(kShrink)));
    io.term(1, keep(finite, V(kShrink)));
  }

  /// Keeps the sum of a batch from overflowing.
  static constexpr float kShrink = 1.0F / 32;
};

/// PACT. Parameters 0 and 1 are the ends of the range, and sums 0 and 1 their gradients.
struct PactBackward : Formula {
  static constexpr int kInputs = 2;
  static constexpr int kParams = 2;
  static constexpr int kSums = 2;
  static constexpr int kCommonWidth = 16;
  static bool is_common() noexcept { return true; }

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto x = io.input(0);
    const auto dy = io.input(1);
    io.output(keep((x >= io.param(0)) & (x <= io.param(1)), dy));
    io.term(0, keep(x < io.param(0), dy));
    io.term(1, keep(x > io.param(1), dy));
  }
};

/// DSQ's curve through one cell: height * tanh(steepness * d) / 2, for d from -1/2 to 1/2.
struct DsqCurve {
  double steepness;  // ln((2 - alpha) / alpha)
  double height;     // 1 / (1 - alpha)
  double drift;      // -height * d steepness / d alpha

  FAKEQUANT_FORMULA explicit DsqCurve(double alpha) noexcept {
    using V = One<double>;
    const V rest = V(2) - V(alpha);
    steepness = portable_log((rest / V(alpha)).value);
    height = (V(1) / (V(1) - V(alpha))).value;
    drift = (V(2) * V(height) / (V(alpha) * rest)).value;
  }
};

/// DSQ. Parameters 2 to 4 are those of DsqCurve. Sum 0 is the gradient of the scale; sum 1, times
/// s, that of the zero point; sum 2, times s / 2, that of alpha.
template <class T>
struct DsqBackward : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  static constexpr int kInputs = 2;
  static constexpr int kParams = 5;
  static constexpr int kSums = 3;
  static constexpr bool kHasPrelude = true;
  static constexpr int kCommonWidth = 16;
  using PlainVariants = VariantList<PlainInteger<>>;

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void prelude(Io& io) const noexcept {
    const auto [d, curve] = on_curve<Variant>(this->template level<Variant>(io), io);
    io.term(0, d);
    io.term(1, curve);
  }

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const LevelMap<T>& levels = this->levels;
    const V x = io.input(0);
    const V z = io.param(1);
    const Level<V> at = this->template level<Variant>(io);
    const auto [d, curve] = point<Variant>(at, io);
    const auto inside = d == d;  // NOLINT(misc-redundant-expression): false for NaN

    const V height = io.param(3);
    const V flatness = V(1) - curve * curve;
    const V slope = keep(inside, height * io.param(2) * V(0.5) * flatness);
    const V steps = levels.template offset<Variant>(at.q, z);
    const V position = levels.template position<Variant>(at, z);

    const auto counted = x == x;  // NOLINT(misc-redundant-expression): false for NaN
    const V dy = keep(counted, io.input(1));
    io.output(keep(inside, dy * slope));
    io.term(0, dy * keep(counted, steps - keep(inside, slope * position)));
    io.term(1, dy * (slope - V(1)));
    io.term(2, keep(inside, dy * (height * height * curve - io.param(4) * d * flatness)));
  }

 private:
  /// Both are NaN outside the range.
  template <class V>
  struct Point {
    V d;
    V curve;  // tanh(steepness * d)
  };

  template <class Variant, class V, class Io>
  FAKEQUANT_FORMULA Point<V> on_curve(const Level<V>& at, const Io& io) const noexcept {
    const LevelMap<T>& levels = this->levels;
    const bool shifted = levels.template adds_zero_point_first<Variant>();
    const V place = shifted ? at.scaled : at.scaled + io.param(1);
    const V d = select((place >= V(levels.lowest)) & (place <= V(levels.highest)),
                       at.scaled - floor(at.scaled) - V(0.5), quiet_nan<V>());
    return {d, small_tanh(io.param(2) * d)};
  }

  template <class Variant, class V, class Io>
  FAKEQUANT_FORMULA Point<V> point(const Level<V>& at, const Io& io) const noexcept {
    if constexpr (Variant::kPlain) {
      return {io.left_by_prelude(0), io.left_by_prelude(1)};
    } else {
      return on_curve<Variant>(at, io);
    }
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
