// Carrying what a kernel gathered for each cell to the total of that cell's group.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/kernels/tile_iterator.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

// A rule says how totals start and how two of them combine.

struct Summing {
  using Value = double;
  static constexpr bool kOrderMatters = true;
  static double identity(int /*k*/) { return 0; }
  static double combine(int /*k*/, double a, double b) {
    return (One<double>(a) + One<double>(b)).value;
  }
};

/// Total 0 is the least value and total 1 the greatest.
template <class T>
struct Bounding {
  using Value = T;
  static constexpr bool kOrderMatters = false;
  static T identity(int k) {
    return (k == 0 ? infinity<One<T>>() : negative_infinity<One<T>>()).value;
  }
  static T combine(int k, T a, T b) {
    return (k == 0 ? min(One<T>(a), One<T>(b)) : max(One<T>(a), One<T>(b))).value;
  }
};

/// Arrays of totals, for the groups from `first_group` on.
template <class Rule>
struct Totals {
  using Value = typename Rule::Value;

  int count = 0;
  std::int64_t first_group = 0;
  Value* arrays[kMaxOperands] = {};

  Totals() = default;
  FAKEQUANT_NOINLINE Totals(int array_count, std::int64_t groups, Arena& arena)
      : count(array_count) {
    for (int k = 0; k < count; ++k) arrays[k] = arena.take<Value>(groups);
  }

  FAKEQUANT_NOINLINE void clear(std::int64_t groups) const {
    for (int k = 0; k < count; ++k) fill(Rule::identity(k), groups, arrays[k]);
  }

  /// Takes in one value of `cells` for each of the positions [first, first + length) of `map`.
  FAKEQUANT_NOINLINE void collect(const Totals& cells, const GroupMap& map, std::int64_t first,
                                  std::int64_t length) const {
    const std::int64_t block = map.inner().block;
    map.for_each_segment(first, length, [&](const GroupMap::Segment& segment) {
      for (int k = 0; k < count; ++k) {
        const Value* from = cells.arrays[k] + segment.done;
        Value* total = arrays[k] + (segment.group - first_group);
        if (block == 1) {
          combine(k, from, segment.length, total);
          continue;
        }
        for (std::int64_t i = 0, end = block - segment.phase; i < segment.length;
             end += block, ++total) {
          Value value = *total;
          for (; i < std::min(end, segment.length); ++i) value = Rule::combine(k, value, from[i]);
          *total = value;
        }
      }
    });
  }

  FAKEQUANT_NOINLINE static void combine(int k, const Value* from, std::int64_t length,
                                         Value* totals) {
    for (std::int64_t i = 0; i < length; ++i) totals[i] = Rule::combine(k, totals[i], from[i]);
  }

  /// Combines the first `length` values of each array, which repeat with this period, into the
  /// first `period` of them.
  FAKEQUANT_NOINLINE void fold(std::int64_t length, std::int64_t period) const {
    for (int k = 0; k < count; ++k) {
      for (std::int64_t i = length - 1; i >= period; --i) {
        arrays[k][i - period] = Rule::combine(k, arrays[k][i - period], arrays[k][i]);
      }
    }
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
