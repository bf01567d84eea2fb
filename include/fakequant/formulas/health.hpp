// What quantization does to each value, as counts and sums.
#pragma once

#include "fakequant/formulas/formula.hpp"
#include "fakequant/formulas/level_number.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// Parameter 2 is a power of two that keeps the squares in range. The output is the number of the
/// value's level, or NaN if the value is not finite.
template <class T>
struct HealthTerms : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  enum Sum { kSignal, kNoise };
  enum Count { kClippedLow, kClippedHigh, kFlushed };
  static constexpr int kParams = 3;
  static constexpr int kSums = 2;
  static constexpr int kCounts = 3;

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V x = io.input(0);
    const auto finite = magnitude(x) < infinity<V>();
    const Level<V> at = this->template level<Variant>(io);
    const V y = this->template value<Variant>(at.q, io);
    const V clipped = select(this->template inside<Variant>(at, io), quiet_nan<V>(), at.q);
    io.count(kClippedLow, finite & (clipped <= V(this->levels.lowest)));
    io.count(kClippedHigh, finite & (clipped >= V(this->levels.highest)));
    io.count(kFlushed, finite & (magnitude(x) > V(0)) & (y == V(0)));
    const V signal = x * io.param(2);
    const V noise = y * io.param(2) - signal;
    io.term(kSignal, keep(finite, signal * signal));
    io.term(kNoise, keep(finite, noise * noise));
    io.output(select(finite, level_number(this->levels, at.q), quiet_nan<V>()));
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
