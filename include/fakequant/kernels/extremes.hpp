// The least and the greatest finite value of each group.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "fakequant/kernels/run.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Adds one tile to the minima and maxima of its cells.
///
/// The `quick_` loops assume that all values are finite, and check that by adding them up. If the
/// sum is not finite they stop, and a `careful_` loop reads the same values again, which does no
/// harm to a minimum or a maximum.
template <class Isa, class T>
class Extremes {
 public:
  FAKEQUANT_FORMULA explicit Extremes(const Tile<T>& tile) noexcept
      : begin_(tile.inputs[0]),
        x_(begin_),
        end_(x_ + tile.size),
        least_(static_cast<T*>(tile.totals[0])),
        most_(static_cast<T*>(tile.totals[1])),
        cursor_(tile.cursor),
        prefetch_(tile.other_prefetch),
        is_from_memory_(tile.is_uncached && tile.size > kMostCached &&
                        prefetch_.element_bytes == 0) {}

  /// Returns how many values were not finite.
  FAKEQUANT_FORMULA std::int64_t run() noexcept {
    if (cursor_.is_per_lane()) {
      if constexpr (kQuick) {
        if ((end_ - x_) / 4 >= cursor_.ring && cursor_.ring % 8 == 0) {
          quick_rings();
          settle_zeros(0, cursor_.ring + 2 * kWidth);
        }
      }
      while (x_ < end_) careful_batch();
    }
    while (x_ < end_) {
      if constexpr (kQuick && std::is_same_v<T, float>) {
        if (quick_short_cells()) continue;
      }
      const T* const stop = end_ - x_ < cursor_.left ? end_ : x_ + cursor_.left;
      V low(least_[cursor_.cell]);
      V high(most_[cursor_.cell]);
      bool done = false;
      if constexpr (kQuick) done = quick_cell(stop, low, high);
      if (!done) careful_cell(stop, low, high);
      least_[cursor_.cell] = low.template extreme_lane<false>();
      most_[cursor_.cell] = high.template extreme_lane<true>();
      x_ = stop;
      cursor_.left = cursor_.run;
      cursor_.advance(1);
    }
    return skipped_;
  }

 private:
  using V = typename Isa::template Lanes<T, 1>;  // one register
  static constexpr int kWidth = V::kWidth;
  static constexpr bool kQuick = kWidth > 1;
  static constexpr std::int64_t kMostShortRun = 128;

  /// The extremes and the sum of one or two registers, or of four that lie `step` apart.
  struct Summary {
    V low;
    V high;
    V sum;

    FAKEQUANT_FORMULA explicit Summary(const V& a) noexcept : low(a), high(a), sum(a) {}

    FAKEQUANT_FORMULA Summary(const V& a, const V& b) noexcept
        : low(min(a, b)), high(max(a, b)), sum(a + b) {}

    FAKEQUANT_FORMULA Summary(const T* x, std::int64_t step) noexcept {
      const V a = V::load(x);
      const V b = V::load(x + step);
      const V c = V::load(x + 2 * step);
      const V d = V::load(x + 3 * step);
      low = min(min(a, b), min(c, d));
      high = max(max(a, b), max(c, d));
      sum = (a + b) + (c + d);
    }

    FAKEQUANT_FORMULA void add(const Summary& other) noexcept {
      low = min(low, other.low);
      high = max(high, other.high);
      sum = sum + other.sum;
    }
  };

  FAKEQUANT_FORMULA static bool all_finite(const V& sum) noexcept {
    return bitset(is_not_finite(sum)) == 0;
  }

  FAKEQUANT_FORMULA void widen(std::int64_t cell, const V& low, const V& high) noexcept {
    min(low, V::load(least_ + cell)).store(least_ + cell);
    max(high, V::load(most_ + cell)).store(most_ + cell);
  }

  /// Which zero min and max keep depends on the order, so both become +0.
  FAKEQUANT_FORMULA void settle_zeros(std::int64_t first, std::int64_t count) noexcept {
    for (std::int64_t cell = first; cell < first + count; cell += kWidth) {
      (V::load(least_ + cell) + V(0)).store(least_ + cell);
      (V::load(most_ + cell) + V(0)).store(most_ + cell);
    }
  }

  /// For groups that repeat in a ring. It splits the tile into four parts of whole rings, and reads
  /// the same place in all four at once, so that one update of the totals serves four values. With
  /// more parts, their addresses would compete for one set of the cache.
  FAKEQUANT_FORMULA void quick_rings() noexcept {
    const std::int64_t ring = cursor_.ring;
    const std::int64_t quarter = (end_ - x_) / 4 / ring * ring;
    for (const T* from = x_; from < x_ + quarter; from += ring) {
      for (std::int64_t next = 0; next < ring; next += 2 * kWidth) {
        const std::int64_t i = std::min(next, ring - 2 * kWidth);
        const Summary left(from + i, quarter);
        const Summary right(from + i + kWidth, quarter);
        if (rarely(!all_finite(left.sum + right.sum))) return;
        const std::int64_t cell = cursor_.cell + i - (cursor_.cell + i < ring ? 0 : ring);
        widen(cell, left.low, left.high);
        widen(cell + kWidth, right.low, right.high);
      }
    }
    x_ += 4 * quarter;
  }

  FAKEQUANT_FORMULA void careful_batch() noexcept {
    for (int lane = 0; lane < kBatch; lane += kWidth) {
      const V value = finite_or_nan(x_ + lane);
      widen(cursor_.cell + lane, value, value);
    }
    x_ += kBatch;
    cursor_.advance(kBatch);
  }

  /// Takes as many whole cells as a register has lanes, and reduces their registers together.
  FAKEQUANT_FORMULA bool quick_short_cells() noexcept {
    const std::int64_t run = cursor_.run;
    if (run < kWidth || run > kMostShortRun || cursor_.left != run || end_ - x_ < kWidth * run ||
        cursor_.ring - cursor_.cell < kWidth) {
      return false;
    }
    T lows[kWidth * kWidth];
    T highs[kWidth * kWidth];
    V sum(0);
    const T* x = x_;
    int at = 0;
    const auto note = [&](const Summary& cell) FAKEQUANT_INLINE_LAMBDA {
      prefetch_.request(x - begin_);
      cell.low.store(lows + at);
      cell.high.store(highs + at);
      sum = sum + cell.sum;
      at += kWidth;
      x += run;
    };
    while (run == 4 * kWidth && at < kWidth * kWidth) note(Summary(x, kWidth));
    while (run == 2 * kWidth && at < kWidth * kWidth)
      note(Summary(V::load(x), V::load(x + kWidth)));
    while (at < kWidth * kWidth) {
      Summary cell(V::load(x + run - kWidth));
      for (std::int64_t i = 0; i < run - kWidth; i += kWidth) cell.add(Summary(V::load(x + i)));
      note(cell);
    }
    if (rarely(!all_finite(sum))) return false;
    widen(cursor_.cell, V::template extreme_of_each<false>(lows),
          V::template extreme_of_each<true>(highs));
    settle_zeros(cursor_.cell, kWidth);
    x_ = x;
    cursor_.advance(kWidth);
    return true;
  }

  /// Memory gives more in four streams than in one. This reads the quarters of nearly `length`
  /// values side by side, and requests those that follow. It returns where it has come to.
  FAKEQUANT_FORMULA const T* add_quarters(std::int64_t length, Summary& all) const noexcept {
    const std::int64_t quarter = length / 4 / kBatch * kBatch;
    Prefetch next[4];
    for (int k = 0; k < 4; ++k) next[k] = Prefetch::at(x_, length + k * quarter, sizeof(T));
    for (std::int64_t start = 0; start < quarter; start += kBatch) {
      FAKEQUANT_UNROLLED
      for (const Prefetch& each : next) each.request(start);
      for (int i = 0; i < kBatch; i += kWidth) all.add(Summary(x_ + start + i, quarter));
    }
    return x_ + 4 * quarter;
  }

  FAKEQUANT_FORMULA bool quick_cell(const T* stop, V& least, V& most) const noexcept {
    if (stop - x_ < 4 * kWidth) return false;
    const T* const last = stop - 4 * kWidth;
    Summary all(last, kWidth);
    const T* x = x_;
    if (rarely(is_from_memory_) && stop - x >= kTile) x = add_quarters(stop - x, all);
    for (; x < last; x += 4 * kWidth) {
      prefetch_.request(x - begin_);
      all.add(Summary(x, kWidth));
    }
    if (rarely(!all_finite(all.sum))) return false;
    least = min(all.low + V(0), least);
    most = max(all.high + V(0), most);
    return true;
  }

  FAKEQUANT_FORMULA void careful_cell(const T* stop, V& low, V& high) noexcept {
    for (const T* x = x_; x < stop; x += kWidth) {
      // The last load stays within the tile, and its lanes outside the cell are dropped.
      const T* const from = std::min(x, end_ - kWidth);
      const std::int64_t count = std::min<std::int64_t>(stop - x, kWidth);
      const std::uint32_t lanes = ((std::uint32_t{1} << count) - 1) << (x - from);
      const V value =
          select(V::Mask::from_bitset(lanes), finite_or_nan(from, lanes), quiet_nan<V>());
      low = min(value, low);
      high = max(value, high);
    }
  }

  FAKEQUANT_FORMULA V finite_or_nan(const T* from,
                                    std::uint32_t lanes = ~std::uint32_t{0}) noexcept {
    const V value = nan_unless_finite(V::load(from));
    skipped_ += count_bits(bitset(is_nan(value)) & lanes);
    return value;
  }

  const T* begin_;
  const T* x_;
  const T* end_;
  T* least_;
  T* most_;
  CellCursor cursor_;
  Prefetch prefetch_;
  bool is_from_memory_;  // a tile that is staged, or measured to be mapped, is in the cache
  std::int64_t skipped_ = 0;
};

/// The job's one count is of the values that are not finite.
struct ExtremesLoop {
  template <class Isa, class T>
  FAKEQUANT_FORMULA static void run([[maybe_unused]] const void* formula,
                                    const Tile<T>* tile) noexcept {
    if constexpr (Isa::kBytes > SimdIsa::kBytes) {
      // The quick loops take no cell that is shorter than a register.
      if (tile->cursor.run > 1 && tile->cursor.run < Isa::kBytes / int{sizeof(T)})
        return SimdIsa::enter<ExtremesLoop>(formula, tile);
    }
    tile->counts[0] += Extremes<Isa, T>(*tile).run();
  }
};

template <class T>
Job<T> extremes_job(const Layout& x, const Executor& executor) {
  Job<T> job;
  job.kernel = wide_entry<T, ExtremesLoop, const void*, const Tile<T>*>();
  job.executor = &executor;
  job.bind(InputOperand{&x});
  return job;
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
