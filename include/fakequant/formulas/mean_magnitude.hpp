// The mean magnitude of each group's finite values.
#pragma once

#include <cstdint>

#include "fakequant/formulas/operands.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

struct MeanMagnitude : Formula {
  enum Output { kOutputs };
  enum Sum { kMagnitudes, kValues, kSums };
  static constexpr float kShrink = 1.0F / 32;  // keeps the sum of a batch from overflowing

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V size = magnitude(io.input(kX));
    const auto finite = size < infinity<V>();
    io.add(kMagnitudes, keep(finite, size * V(kShrink)));
    io.add(kValues, keep(finite, V(kShrink)));
  }

  /// It is 0 for a group with no finite value.
  static One<double> of(const Results& results, std::int64_t group) {
    const One<double> count(results.sums[kValues][group]);
    return count.value > 0 ? One<double>(results.sums[kMagnitudes][group]) / count : One<double>(0);
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
