// Counting the different levels that a tensor, or each of its groups, uses.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <mutex>
#include <vector>

#include "fakequant/core/arena.hpp"
#include "fakequant/core/overlap.hpp"
#include "fakequant/formulas/lane_math.hpp"
#include "fakequant/kernels/elements.hpp"
#include "fakequant/kernels/plan.hpp"
#include "fakequant/scheme/scheme.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// It is given the numbers of levels, which rise by one from each level to the next, and NaNs,
/// which it ignores.
template <class T>
class LevelSet {
 public:
  /// It has a mark for each level, unless those are far more than the values, or are not whole.
  LevelSet(const Format& format, bool has_fractions, std::int64_t values) {
    const std::int64_t levels = std::int64_t{1} << format.bits();
    if (levels <= std::min(64 * values, kMostMarks) && !is_wide(format.codes()) && !has_fractions)
      marks_.resize(static_cast<std::size_t>(levels));
  }

  /// Several threads may call this at once.
  void see(const T* numbers, std::int64_t count) {
    const std::lock_guard<std::mutex> lock(mutex_);
    add(numbers, count);
  }

  /// How many it has seen. It then starts anew.
  std::int64_t count() {
    const std::int64_t found = list_.empty() ? marked_ : count_listed();
    list_.clear();
    marked_ = 0;
    ++round_;
    low_ = 1;
    high_ = 0;
    return found;
  }

  /// Calls `report(values, levels)` for each group of a dense tensor, in row-major order.
  template <class Report>
  void count_in_groups(const Layout& numbers, const Shape& block, Report report) {
    const Shape order = memory_order(numbers);
    const Shape grid = count_blocks(numbers.shape, block);
    Shape shape = numbers.shape;
    std::int64_t index[max_rank] = {};
    std::vector<T> gathered;
    for (std::int64_t groups = grid.elements(); groups > 0; --groups) {
      T* first = static_cast<T*>(numbers.data);
      for (int axis = 0; axis < shape.rank(); ++axis) {
        shape[axis] = std::min(block[axis], numbers.shape[axis] - index[axis] * block[axis]);
        first += index[axis] * block[axis] * numbers.strides[axis];
      }
      const Strided walk(shape, numbers.strides, order);
      const std::int64_t size = shape.elements();
      if (!walk.is_dense()) {
        gathered.resize(static_cast<std::size_t>(size));
        copy_positions(walk, Way::gather, first, sizeof(T), 0, size, gathered.data());
      }
      add(walk.is_dense() ? first : gathered.data(), size);
      report(size, count());
      for (int axis = shape.rank() - 1; axis >= 0 && ++index[axis] == grid[axis]; --axis)
        index[axis] = 0;
    }
  }

 private:
  static constexpr std::int64_t kMostMarks = 1 << 16;

  /// Moves `at` past the batches that have only numbers from `low` to `high`.
  struct Skip {
    template <class Isa>
    FAKEQUANT_FORMULA static void run(const T** at, const T* end, T low, T high) noexcept {
      using V = typename Isa::template Lanes<T, 1>;
      const T* from = *at;
      for (; V::kWidth > 1 && end - from >= kBatch; from += kBatch) {
        V least(low);
        V most(high);
        FAKEQUANT_UNROLLED
        for (int i = 0; i < kBatch; i += V::kWidth) {
          least = min(V::load(from + i), least);
          most = max(V::load(from + i), most);
        }
        if (bitset((least < V(low)) | (most > V(high))) != 0) break;
      }
      *at = from;
    }
  };

  /// Puts the listed numbers into a hash table that is at most half full.
  std::int64_t count_listed() {
    int shift = 63;
    while (UINT64_MAX >> shift < 2 * list_.size() - 1) --shift;
    const auto last = static_cast<std::size_t>(UINT64_MAX >> shift);
    Arena arena;
    auto* const slots = arena.borrow<BitsOf<T>>(static_cast<std::int64_t>(last) + 1);
    std::fill_n(slots, last + 1, 0);
    std::int64_t found = 0;
    for (const T number : list_) {
      // Only a NaN would get the key of an empty slot. Adding 0 gives both zeros one key.
      const BitsOf<T> key = ~bits_of((One<T>(number) + One<T>(0)).value);
      const std::uint64_t mixed = (key ^ std::uint64_t{key} >> 32) * 0x9E3779B97F4A7C15;
      auto at = static_cast<std::size_t>(mixed >> shift);
      while (slots[at] != 0 && slots[at] != key) at = (at + 1) & last;
      found += slots[at] == 0 ? 1 : 0;
      slots[at] = key;
    }
    return found;
  }

  void add(const T* at, std::int64_t count) {
    const T* const end = at + count;
    const auto is_number = [](T each) { return !is_nan_value(each); };
    if (marks_.empty()) return void(std::copy_if(at, end, std::back_inserter(list_), is_number));
    const auto skip = wide_entry<T, Skip, const T**, const T*, T, T>();
    const auto size = static_cast<std::int64_t>(marks_.size());
    // Level numbers are consecutive, so that their low bits tell them apart.
    const auto mark_of = [marks = marks_.data(), size](std::int64_t number) -> std::int64_t& {
      return marks[number & (size - 1)];
    };
    const std::int64_t round = round_;
    while (at < end && marked_ < size) {
      if (low_ <= high_) skip(&at, end, static_cast<T>(low_), static_cast<T>(high_));
      std::int64_t found = 0;
      std::int64_t number = 0;
      const T* const stop = at + std::min<std::int64_t>(kBatch, end - at);
      for (const T* each = at; each < stop; ++each) {
        if (!is_number(*each)) continue;
        std::int64_t& mark = mark_of(number = static_cast<std::int64_t>(*each));
        found += mark != round ? 1 : 0;
        mark = round;
      }
      at = stop;
      marked_ += found;
      if (at == end || mark_of(number) != round) continue;
      if (low_ > high_) low_ = high_ = number;
      while (high_ - low_ < size && mark_of(high_ + 1) == round) ++high_;
      while (high_ - low_ < size && mark_of(low_ - 1) == round) --low_;
    }
  }

  std::mutex mutex_;
  std::vector<T> list_;              // the numbers themselves, if there are no marks
  std::vector<std::int64_t> marks_;  // the last round in which each level was seen
  std::int64_t round_ = 1;
  std::int64_t marked_ = 0;
  std::int64_t low_ = 1;  // every level from here to `high_` is marked, and need not be again
  std::int64_t high_ = 0;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
