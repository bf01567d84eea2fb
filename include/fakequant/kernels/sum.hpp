// The loop that adds a tile's terms to the totals of their cells.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/kernels/tile.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// The sum of a cell's terms, in an order that no instruction set changes: each batch is folded to
/// eight lanes, and those go into four doubles.
template <class Isa, class T>
class CellSum {
 public:
  FAKEQUANT_FORMULA CellSum() noexcept { clear(); }

  FAKEQUANT_FORMULA void add(const T* terms) noexcept {
    for (int i = 0; i < 4; i += D::kWidth) lanes_[i] = lanes_[i] + folded(terms, i);
  }

  /// Adds four batches, each of which is a whole cell, to their totals.
  FAKEQUANT_FORMULA static void add_four_cells(const T* terms, double* totals) noexcept {
    double parts[16];
    FAKEQUANT_UNROLLED
    for (int cell = 0; cell < 4; ++cell) folded(terms + cell * kBatch, 0).store(parts + 4 * cell);
    (D::load(totals) + D::sum_of_fours(parts)).store(totals);
  }

  /// Adds the lanes [begin, end) of a batch.
  FAKEQUANT_FORMULA void add(const T* terms, std::int64_t begin, std::int64_t end) noexcept {
    T kept[kBatch];
    for (int i = 0; i < kBatch; i += V::kWidth) {
      const V lane = V::load(kLaneNumbers + i);
      keep((lane >= V(static_cast<T>(begin))) & (lane < V(static_cast<T>(end))), V::load(terms + i))
          .store(kept + i);
    }
    add(kept);
  }

  FAKEQUANT_FORMULA void move_to(double& total) noexcept {
    using S = One<double>;
    double parts[4];
    for (int i = 0; i < 4; i += D::kWidth) lanes_[i].store(parts + i);
    total = (S(total) + ((S(parts[0]) + S(parts[2])) + (S(parts[1]) + S(parts[3])))).value;
    clear();
  }

 private:
  using V = typename Isa::template Lanes<T, 8>;
  using D = typename Isa::template Lanes<double, 4>;

  /// A batch's four doubles, from number `first` on.
  FAKEQUANT_FORMULA static D folded(const T* terms, int first) noexcept {
    T eight[8];
    for (int i = first; i < 8; i += V::kWidth == 1 ? 4 : 8) {
      ((V::load(terms + i) + V::load(terms + i + 8)) +
       (V::load(terms + i + 16) + V::load(terms + i + 24)))
          .store(eight + i);
    }
    return D::load(eight + first) + D::load(eight + first + 4);
  }

  FAKEQUANT_FORMULA void clear() noexcept {
    for (int i = 0; i < 4; i += D::kWidth) lanes_[i] = D(0);
  }

  D lanes_[4 / D::kWidth];  // one for each double, or one for all four
};

struct SumLoop {
  template <class Isa, class T>
  FAKEQUANT_FORMULA static void run(const Tile<T>* tile, int k) noexcept {
    const T* const begin = tile->terms[k];
    const T* terms = begin;
    const T* const end = terms + tile->size;
    auto* const totals = static_cast<double*>(tile->totals[k]);
    CellCursor cursor = tile->cursor;
    const Prefetch prefetch = k == 0 ? tile->other_prefetch : Prefetch{};

    if (cursor.is_per_lane()) {
      using D = typename Isa::template Lanes<double, kBatch>;
      for (; terms < end; terms += kBatch, cursor.advance(kBatch)) {
        prefetch.request(terms - begin);
        double* const lanes = totals + cursor.cell;
        for (int i = 0; i < kBatch; i += D::kWidth)
          (D::load(lanes + i) + D::load(terms + i)).store(lanes + i);
      }
      return;
    }
    if constexpr (!std::is_same_v<Isa, ScalarIsa>) {
      const bool aligned =
          cursor.run == kBatch && cursor.left == kBatch && cursor.ring == INT64_MAX;
      for (; aligned && end - terms >= 4 * kBatch; terms += 4 * kBatch, cursor.cell += 4) {
        FAKEQUANT_UNROLLED
        for (int i = 0; i < 4; ++i) prefetch.request(terms - begin + i * kBatch);
        CellSum<Isa, T>::add_four_cells(terms, totals + cursor.cell);
      }
    }
    CellSum<Isa, T> sum;
    for (; terms < end; terms += kBatch, cursor.consume_batch()) {
      // First the batches that end neither the cell nor the tile.
      const std::int64_t inner = (std::min<std::int64_t>(cursor.left, end - terms) - 1) & -kBatch;
      for (const T* const stop = terms + inner; terms < stop; terms += kBatch) {
        prefetch.request(terms - begin);
        sum.add(terms);
      }
      cursor.left -= inner;
      prefetch.request(terms - begin);
      if (rarely(cursor.left < kBatch)) {
        sum.add(terms, 0, cursor.left);
        sum.move_to(totals[cursor.cell]);
        sum.add(terms, cursor.left, kBatch);
      } else {
        sum.add(terms);
        if (cursor.left == kBatch) sum.move_to(totals[cursor.cell]);
      }
    }
    if (cursor.left != cursor.run) sum.move_to(totals[cursor.cell]);
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
