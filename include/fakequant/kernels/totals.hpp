// A kernel gathers sums or extremes for each cell. These combine them into a total for each group.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/kernels/tile_iterator.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// What kind of totals a job has. It holds functions, so that the main loop is compiled only once.
struct TotalsKind {
  std::int64_t bytes;
  bool order_matters;
  /// Starts `count` totals of array k.
  void (*clear)(int k, void* totals, std::int64_t count);
  /// Takes in `count` values. Each `block` of them goes to one total, but the first block is
  /// shorter by `phase`.
  void (*combine)(int k, void* totals, const void* values, std::int64_t count, std::int64_t block,
                  std::int64_t phase);
};

/// With `Sums`, every array holds sums. Otherwise array 0 holds minima, and array 1 maxima.
template <class T, bool Sums>
struct TotalsOf {
  using V = One<T>;

  static void clear(int k, void* totals, std::int64_t count) {
    fill(Sums ? T(0) : (k == 0 ? infinity<V>() : negative_infinity<V>()).value, count,
         static_cast<T*>(totals));
  }

  static void combine(int k, void* totals, const void* values, std::int64_t count,
                      std::int64_t block, std::int64_t phase) {
    const auto with = [k](T a, T b) {
      return (Sums ? V(a) + V(b) : k == 0 ? min(V(a), V(b)) : max(V(a), V(b))).value;
    };
    const auto* from = static_cast<const T*>(values);
    auto* total = static_cast<T*>(totals);
    for (std::int64_t i = 0; block == 1 && i < count; ++i) total[i] = with(total[i], from[i]);
    for (std::int64_t i = 0, end = block - phase; block > 1 && i < count; end = i + block) {
      T value = *total;
      for (; i < std::min(end, count); ++i) value = with(value, from[i]);
      *total++ = value;
      // Each total is a chain of operations, and four of them keep the CPU busier than one.
      for (; i + 4 * block <= count; i += 4 * block, total += 4) {
        T four[4] = {total[0], total[1], total[2], total[3]};
        for (std::int64_t at = i; at < i + block; ++at) {
          FAKEQUANT_UNROLLED
          for (int j = 0; j < 4; ++j) four[j] = with(four[j], from[at + j * block]);
        }
        std::copy_n(four, 4, total);
      }
    }
  }

  static constexpr TotalsKind kKind{sizeof(T), Sums, &clear, &combine};
};

/// Arrays of totals, for the groups from `first_group` on.
struct Totals {
  const TotalsKind* kind = nullptr;
  int count = 0;
  std::int64_t first_group = 0;
  void* arrays[kMaxOperands];

  Totals() = default;
  FAKEQUANT_NOINLINE Totals(const TotalsKind* of, int array_count, std::int64_t groups,
                            Arena& arena)
      : kind(of), count(array_count) {
    for (int k = 0; k < count; ++k) arrays[k] = arena.take<char>((groups + kBatch) * kind->bytes);
  }

  void* at(int k, std::int64_t group) const {
    return static_cast<char*>(arrays[k]) + (group - first_group) * kind->bytes;
  }

  FAKEQUANT_NOINLINE void clear(std::int64_t groups) const {
    for (int k = 0; k < count; ++k) kind->clear(k, arrays[k], groups);
  }

  /// Takes in one value of `cells` for each of the positions [first, first + length) of `map`.
  FAKEQUANT_NOINLINE void collect(const Totals& cells, const GroupMap& map, std::int64_t first,
                                  std::int64_t length) const {
    map.for_each_segment(first, length, [&](const GroupMap::Segment& segment) {
      for (int k = 0; k < count; ++k) {
        kind->combine(k, at(k, segment.group), cells.at(k, segment.done), segment.length,
                      map.inner().block, segment.phase);
      }
    });
  }

  /// Combines the first `length` values of each array, which repeat with this period, into the
  /// first `period` of them.
  void fold(std::int64_t length, std::int64_t period) const {
    for (std::int64_t from = (length - 1) / period * period; from > 0; from -= period) {
      for (int k = 0; k < count; ++k)
        kind->combine(k, at(k, from - period), at(k, from), std::min(period, length - from), 1, 0);
    }
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
