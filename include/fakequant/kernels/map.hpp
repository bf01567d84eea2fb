// The loop that runs a formula over a tile, with its sums.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "fakequant/kernels/dispatch.hpp"
#include "fakequant/kernels/tile.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// What a formula leaves behind for one batch.
template <class T, class F>
struct Batch {
  T terms[F::kSums + 1][kBatch];
  std::uint32_t counted[F::kCounts + 1];
  std::uint32_t mask;
};

/// A formula's view of a few lanes of a batch: see formula.hpp.
template <class Lanes, class F>
struct LaneIo {
  using V = Lanes;
  using T = typename V::Element;
  using Mask = typename V::Mask;

  const Tile<T>& tile;
  Batch<T, F>& batch;
  std::int64_t at;  // in the tile
  int lane;         // in the batch
  V params[F::kParams + 1];

  template <std::size_t... K>
  FAKEQUANT_FORMULA LaneIo(const Tile<T>& whole, Batch<T, F>& results, const CellCursor& cursor,
                           std::int64_t start, int first_lane,
                           std::index_sequence<K...> /*params*/) noexcept
      : tile(whole), batch(results), at(start + first_lane), lane(first_lane) {
    if constexpr (sizeof...(K) > 0) {
      if (cursor.left >= kBatch) {
        ((params[K] = V(tile.params[K][cursor.cell])), ...);
      } else if (cursor.is_per_lane()) {
        ((params[K] = V::load(tile.params[K] + cursor.cell + lane)), ...);
      } else {
        const Mask early = V::iota() < V(static_cast<T>(cursor.left - lane));
        ((params[K] =
              select(early, V(tile.params[K][cursor.cell]), V(tile.params[K][cursor.cell + 1]))),
         ...);
      }
    }
  }

  FAKEQUANT_FORMULA V input(int k) const noexcept { return V::load(tile.inputs[k] + at); }
  FAKEQUANT_FORMULA const V& param(int k) const noexcept { return params[k]; }
  FAKEQUANT_FORMULA V noise() const noexcept { return V::load(tile.noise + at); }
  FAKEQUANT_FORMULA void output(V value) const noexcept {
    if (tile.accumulates) value = V::load(tile.output + at) + value;
    value.store(tile.output + at);
  }
  FAKEQUANT_FORMULA void term(int k, const V& value) const noexcept {
    value.store(batch.terms[k] + lane);
  }
  FAKEQUANT_FORMULA void count(int k, const Mask& mask) const noexcept {
    batch.counted[k] |= bitset(mask) << lane;
  }
  FAKEQUANT_FORMULA bool has_mask() const noexcept { return tile.mask != nullptr; }
  FAKEQUANT_FORMULA void save(const Mask& mask) const noexcept {
    batch.mask |= bitset(mask) << lane;
  }
  FAKEQUANT_FORMULA Mask saved() const noexcept {
    std::uint32_t bits = 0;
    std::memcpy(&bits, tile.mask + (at - lane) / 8, sizeof bits);
    return Mask::from_bitset(bits >> lane);
  }
};

/// The sum of a run's terms, in an order that no instruction set changes: each batch is folded to
/// eight lanes, and those go into four doubles.
template <class Isa, class T>
class RunSum {
 public:
  FAKEQUANT_FORMULA void add(const T* terms) noexcept {
    using V = typename Isa::template Lanes<T, 8>;
    using D = typename Isa::template Lanes<double, 4>;
    T folded[8];
    for (int i = 0; i < 8; i += V::kWidth) {
      ((V::load(terms + i) + V::load(terms + i + 8)) +
       (V::load(terms + i + 16) + V::load(terms + i + 24)))
          .store(folded + i);
    }
    for (int i = 0; i < 4; i += D::kWidth) {
      (D::load(lanes_ + i) + (D::load(folded + i) + D::load(folded + i + 4))).store(lanes_ + i);
    }
  }

  FAKEQUANT_FORMULA void move_to(double& total) noexcept {
    using D = typename Isa::template Lanes<double, 4>;
    using S = One<double>;
    total = (S(total) + ((S(lanes_[0]) + S(lanes_[2])) + (S(lanes_[1]) + S(lanes_[3])))).value;
    for (int i = 0; i < 4; i += D::kWidth) D(0).store(lanes_ + i);
  }

 private:
  double lanes_[4] = {};
};

template <class T, class F, bool Common>
struct MapLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const void* erased, const Tile<T>* shared) noexcept {
    using V = typename Isa::template Lanes<T, Common ? F::kCommonWidth : 8>;
    // Copies, which the compiler knows that no store changes.
    const F formula = *static_cast<const F*>(erased);
    const Tile<T> tile = *shared;
    CellCursor cursor = tile.cursor;
    RunSum<Isa, T> sums[F::kSums + 1];

    for (std::int64_t start = 0; start < tile.size; start += kBatch) {
      Batch<T, F> batch;
      batch.mask = 0;
      for (int k = 0; k < F::kCounts; ++k) batch.counted[k] = 0;
      for (int lane = 0; lane < kBatch; lane += V::kWidth) {
        LaneIo<V, F> io(tile, batch, cursor, start, lane, std::make_index_sequence<F::kParams>());
        formula.template apply<Common>(io);
      }
      if (F::kSavesMask && tile.mask != nullptr) {
        std::memcpy(tile.mask + start / 8, &batch.mask, sizeof batch.mask);
      }
      for (int k = 0; k < F::kCounts; ++k)
        tile.counts[k] += count_bits(batch.counted[k] & tile.valid);
      for (int k = 0; k < F::kSums; ++k) {
        add_terms(batch.terms[k], cursor, sums[k],
                  static_cast<double*>(tile.totals[k]) + cursor.cell);
      }
      if (cursor.is_per_lane()) {
        cursor.advance(kBatch);
      } else if ((cursor.left -= kBatch) <= 0) {
        cursor.left += cursor.run;
        cursor.advance(1);
      }
    }
    if (cursor.is_per_lane() || cursor.left == cursor.run) return;
    for (int k = 0; k < F::kSums; ++k)
      sums[k].move_to(static_cast<double*>(tile.totals[k])[cursor.cell]);
  }

  template <class Isa>
  FAKEQUANT_FORMULA static void add_terms(T* terms, const CellCursor& cursor, RunSum<Isa, T>& sum,
                                          double* totals) noexcept {
    if (cursor.left >= kBatch) {
      sum.add(terms);
      if (cursor.left == kBatch) sum.move_to(*totals);
    } else if (cursor.is_per_lane()) {
      using D = typename Isa::template Lanes<double, 16>;
      for (int i = 0; i < kBatch; i += D::kWidth)
        (D::load(totals + i) + D::load(terms + i)).store(totals + i);
    } else {
      using V = typename Isa::template Lanes<T, 8>;
      T early[kBatch];
      for (int i = 0; i < kBatch; i += V::kWidth) {
        const V boundary(static_cast<T>(cursor.left - i));
        keep(V::iota() < boundary, V::load(terms + i)).store(early + i);
        keep(V::iota() >= boundary, V::load(terms + i)).store(terms + i);
      }
      sum.add(early);
      sum.move_to(*totals);
      sum.add(terms);
    }
  }
};

/// The kernel for this formula on this machine.
template <class T, class F>
Kernel<T> map_kernel(const F& formula) {
  if constexpr (F::kCommonWidth > 0 && std::is_same_v<T, float>) {
    if (use_simd() && formula.is_common()) {
      return &SimdIsa::enter<MapLoop<T, F, true>, const void*, const Tile<T>*>;
    }
  }
  return entry<MapLoop<T, F, false>, const void*, const Tile<T>*>();
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
