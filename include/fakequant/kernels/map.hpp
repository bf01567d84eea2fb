// The loops that run a formula over a tile.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fakequant/kernels/batch.hpp"
#include "fakequant/kernels/dispatch.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Hides the step from the optimizer, which would keep a running pointer even for operands that are
/// seldom used.
FAKEQUANT_FORMULA std::int64_t next_batch(std::int64_t start) noexcept {
  return fenced(start + kBatch);
}

/// Fills a batch of lanes: the first `left` with the cell's value, the rest with the next cell's.
template <class Isa, class T>
FAKEQUANT_FORMULA void mix(const T* cell, std::int64_t left, T* lanes) noexcept {
  using V = typename Isa::template Lanes<T, 8>;
  const V boundary(static_cast<T>(left));
  const V next(cell[left < kBatch ? 1 : 0]);
  for (int i = 0; i < kBatch; i += V::kWidth) {
    select(V::load(kLaneNumbers + i) < boundary, V(*cell), next).store(lanes + i);
  }
}

template <class T, class F, class Variant, bool Prelude = false>
struct MapLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const void* erased, const Tile<T>* shared) noexcept {
    if constexpr (Variant::kPlain && F::kHasPrelude && !Prelude) {
      Isa::template enter<MapLoop<T, F, Variant, true>>(erased, shared);
    }
    if constexpr (Variant::kStaged && F::kCounts > 0) {
      if (shared->is_padded()) return Isa::template enter<MapLoop<T, F, General>>(erased, shared);
    }
    // Where each operation waits for the one before, four registers at a time keep the CPU busier.
    constexpr bool kLongChain = Prelude || kIsOneOf<Variant, PlainOffset, PlainCodebook>;
    constexpr int kPlainWidth = kLongChain ? 32 : F::kHasPrelude ? 8 : 16;
    constexpr int kWidth = Variant::kPlain       ? kPlainWidth
                           : Variant::kStaged    ? F::kStagedWidth
                           : FAKEQUANT_SANITIZED ? 8
                                                 : 64 / sizeof(T);
    using V = typename Isa::template Lanes<T, kWidth>;

    // The compiler knows that no store can change these copies, and so keeps them in registers.
    const F formula = *static_cast<const F*>(erased);
    const Tile<T> tile = *shared;
    CellCursor cursor = tile.cursor;
    Tallies<Isa, T, F::kCounts> tallies(tile.counts);
    T mixed[F::kParams + 1][kBatch];

    if constexpr (kIsOneOf<Variant, PlainInteger<>, PlainFloat, PlainOffset, PlainCodebook>) {
      // Groups of exactly one batch are so usual that they get a loop with no cursor.
      if (cursor.run == kBatch && cursor.left == kBatch && cursor.ring == INT64_MAX) {
        for (std::int64_t start = 0; start < tile.size; start = next_batch(start)) {
          const UniformParams<V, F::kParams> params(tile, cursor.cell++);
          map_batch<V, Variant, Prelude>(formula, tile, params, tallies, start);
        }
        return;
      }
    }
    for (std::int64_t start = 0; start < tile.size;) {
      // Batches within one cell. A variant that seldom gets any is not worth a second copy of the
      // formula, and leaves them to the code below.
      if constexpr (Variant::kStaged && !kHasAlignedFormats<typename F::PlainVariants>) {
        while (cursor.left >= kBatch) {
          const UniformParams<V, F::kParams> params(tile, cursor.cell);
          do {
            map_batch<V, Variant, Prelude>(formula, tile, params, tallies, start);
            if ((start = next_batch(start)) == tile.size) return;
          } while ((cursor.left -= kBatch) >= kBatch);
          cursor.leave_if_done();
        }
      }
      const bool per_lane = cursor.is_per_lane();
      LaneParams<V, F::kParams> params;
      FAKEQUANT_UNROLLED
      for (int k = 0; k < F::kParams; ++k) {
        if (!per_lane) mix<Isa>(tile.params[k] + cursor.cell, cursor.left, mixed[k]);
        params.arrays[k] = per_lane ? tile.params[k] : mixed[k];
      }
      // These parameters hold until the ring wraps around, or for the cell's whole batches, or for
      // the one batch in which the cell ends.
      const std::int64_t reach = per_lane ? cursor.ring - cursor.cell : cursor.left - (kBatch - 1);
      const std::int64_t stop = reach < tile.size - start ? start + reach : tile.size;
      const std::int64_t first = start;
      params.first = per_lane ? cursor.cell : 0;
      do {
        map_batch<V, Variant, Prelude>(formula, tile, params, tallies, start);
        params.first += per_lane ? kBatch : 0;
      } while ((start = next_batch(start)) < stop);
      cursor.consume(start - first);
    }
  }
};

template <class F, class Variant, class From = float, class To = float>
struct AlignedLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const void* erased, const Tile<float>* shared) noexcept {
    using V = typename Isa::template Lanes<float, F::kStagedWidth>;
    // A batch has one group, so only sums depend on the order of its lanes.
    constexpr bool kMixes =
        V::kPairsBFloat16 && F::kSums == 0 && std::is_same_v<Types<From, To>, Types<BFloat16>>;
    using Input = std::conditional_t<kMixes, MixedBFloat16, From>;
    using Output = std::conditional_t<kMixes, MixedBFloat16, To>;
    using Fallback = std::conditional_t<Variant::kStaged, Staged<false>, General>;
    CellCursor cursor = shared->cursor;
    if constexpr (std::is_same_v<Types<From, To>, Types<float>>) {
      if (cursor.left < shared->size && (cursor.run | cursor.left) % kBatch != 0)
        return Isa::template enter<MapLoop<float, F, Fallback>>(erased, shared);
    }
    F formula = *static_cast<const F*>(erased);
    if constexpr (!Variant::kStaged) formula.levels.template assume<Variant::kConvention>();
    const Tile<float> tile = *shared;
    Tallies<Isa, float, F::kCounts> tallies(tile.counts);
    for (std::int64_t start = 0;; cursor.leave_if_done()) {
      const UniformParams<V, F::kParams> params(tile, cursor.cell);
      do {
        map_batch<V, Variant, false, Input, Output>(formula, tile, params, tallies, start);
        if ((start = next_batch(start)) == tile.size) return;
      } while ((cursor.left -= kBatch) > 0);
    }
  }
};

template <class F, class Variant>
struct MapLoop<float, F, Aligned<Variant>> : AlignedLoop<F, Variant> {};

/// For cells that are shorter than a batch, whose parameters would otherwise be spread into a tile.
template <class F, class Variant>
struct ShortRunLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const void* erased, const Tile<float>* shared) noexcept {
    using V = typename Isa::template Lanes<float, 16>;
    const F formula = *static_cast<const F*>(erased);
    const Tile<float> tile = *shared;
    Tallies<Isa, float, F::kCounts> tallies(tile.counts);
    if (tile.cursor.run == V::kWidth && tile.cursor.left == V::kWidth) {
      HalfBatchParams<V> halves{tile.params, 0};
      for (std::int64_t start = 0; start < tile.size; start = next_batch(start), halves.cell += 2)
        map_batch<V, Variant, false>(formula, tile, halves, tallies, start);
      return;
    }
    std::int32_t cells_on[2 * kBatch];
    std::int32_t phases[2 * kBatch];
    for (std::int32_t i = 0, cells = 0, phase = 0; i < 2 * kBatch; ++i) {
      cells_on[i] = cells;
      phases[i] = phase;
      if (++phase < tile.cursor.run) continue;
      phase = 0;
      ++cells;
    }
    ShortRunParams<V> params{tile.params, 0, cells_on, phases, tile.cursor.run - tile.cursor.left};
    for (std::int64_t start = 0; start < tile.size; start = next_batch(start)) {
      map_batch<V, Variant, false>(formula, tile, params, tallies, start);
      params.cell += cells_on[params.phase + kBatch];
      params.phase = phases[params.phase + kBatch];
    }
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
