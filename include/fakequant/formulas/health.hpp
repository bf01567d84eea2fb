// What quantization does to each value, as counts and sums.
#pragma once

#include "fakequant/formulas/formula.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// The unit is a power of two that keeps the squares in range. A value that is not finite gets NaN
/// as the number of its level.
template <class T>
struct HealthTerms : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  enum Param { kScale, kZeroPoint, kUnit, kParams };
  enum Output { kLevelNumber, kOutputs };
  enum Sum { kSignal, kNoise, kSums };
  enum Count { kClippedLow, kClippedHigh, kFlushed, kCounts };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const auto at = this->level(io);
    const auto finite = magnitude(at.x) < infinity<V>();
    const V y = at.value();
    const V clipped = select(at.inside(), quiet_nan<V>(), at.q);
    io.count(kClippedLow, finite & (clipped <= V(this->levels.lowest)));
    io.count(kClippedHigh, finite & (clipped >= V(this->levels.highest)));
    io.count(kFlushed, finite & (magnitude(at.x) > V(0)) & (y == V(0)));
    const V signal = at.x * io.param(kUnit);
    const V noise = y * io.param(kUnit) - signal;
    io.add(kSignal, keep(finite, signal * signal));
    io.add(kNoise, keep(finite, noise * noise));
    io.output(kLevelNumber, select(finite, at.number(), quiet_nan<V>()));
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
