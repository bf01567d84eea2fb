// The mean magnitude of each group's finite values.
#pragma once

#include <cfloat>
#include <cstdint>

#include "fakequant/formulas/operands.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

struct MeanMagnitude : Formula {
  enum Output { kOutputs };
  enum Sum { kMagnitudes, kValues, kSums };
  static constexpr float kShrink = 1.0F / 32;  // keeps the sum of a batch from overflowing

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto [size, count] = terms(io.input(kX));
    io.add(kMagnitudes, size);
    io.add(kValues, count);
  }

  template <class V>
  struct Terms {
    V size;
    V count;
  };

  template <class V>
  FAKEQUANT_FORMULA static Terms<V> terms(const V& x) noexcept {
    const V size = magnitude(x);
    const auto finite = size < infinity<V>();
    return {keep(finite, size * V(kShrink)), keep(finite, V(kShrink))};
  }

  /// It is 0 for a group with no finite value.
  FAKEQUANT_FORMULA static One<double> of(One<double> sizes, One<double> count) noexcept {
    return count.value > 0 ? sizes / count : One<double>(0);
  }
  static One<double> of(const Results& results, std::int64_t group) {
    return of(One<double>(results.sums[kMagnitudes][group]),
              One<double>(results.sums[kValues][group]));
  }

  /// The upper end of the range that a mean stands for.
  FAKEQUANT_FORMULA static float end_of(One<double> mean) noexcept {
    return exact::convert<float>(min(mean, One<double>(FLT_MAX)).value);
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
