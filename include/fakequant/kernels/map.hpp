// The loop that runs a formula over a tile.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fakequant/kernels/dispatch.hpp"
#include "fakequant/kernels/tile.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// The bits that a formula leaves behind for one batch.
template <class F>
struct BatchBits {
  std::uint32_t counted[F::kCounts + 1];
  std::uint32_t mask;
};

/// The parameters of a batch that lies within one cell.
template <class V>
struct UniformParams {
  typename V::Element values[kMaxParams];

  FAKEQUANT_FORMULA UniformParams(const Tile<typename V::Element>& tile, std::int64_t cell,
                                  int count) noexcept {
    FAKEQUANT_UNROLLED
    for (int k = 0; k < count; ++k) values[k] = tile.params[k][cell];
  }

  FAKEQUANT_FORMULA V at(int k, int /*lane*/) const noexcept { return V(values[k]); }
};

/// The parameters of each lane of a batch.
template <class V>
struct LaneParams {
  const typename V::Element* arrays[kMaxParams];
  std::int64_t first;

  FAKEQUANT_FORMULA V at(int k, int lane) const noexcept {
    return V::load(arrays[k] + first + lane);
  }
};

template <class V>
struct LaneNoise {
  const typename V::Element* tile;
  std::int64_t at;

  FAKEQUANT_FORMULA V noise() const noexcept { return V::load(tile + at); }
};

/// A formula's view of a few lanes of a batch: see formula.hpp.
template <class Lanes, class F, class Params, bool Plain>
struct LaneIo {
  using V = Lanes;
  using T = typename V::Element;
  using Mask = typename V::Mask;
  static constexpr bool kPlain = Plain;

  const Tile<T>& tile;
  const Params& params;
  BatchBits<F>& bits;
  std::int64_t at;  // in the tile
  int lane;         // in the batch

  FAKEQUANT_FORMULA V input(int k) const noexcept { return V::load(tile.inputs[k] + at); }
  FAKEQUANT_FORMULA V param(int k) const noexcept { return params.at(k, lane); }
  FAKEQUANT_FORMULA V noise() const noexcept { return noise_source(*this).noise(); }
  FAKEQUANT_FORMULA friend LaneNoise<V> noise_source(const LaneIo& io) noexcept {
    return {io.tile.noise, io.at};
  }
  FAKEQUANT_FORMULA void output(V value) const noexcept {
    if (!Plain && rarely(tile.accumulates)) value = V::load(tile.output + at) + value;
    value.store(tile.output + at);
  }
  FAKEQUANT_FORMULA bool wants_term(int k) const noexcept { return k < tile.sums; }
  FAKEQUANT_FORMULA void term(int k, const V& value) const noexcept {
    value.store(tile.terms[k] + at);
  }
  FAKEQUANT_FORMULA void count(int k, const Mask& mask) const noexcept {
    bits.counted[k] |= bitset(mask) << lane;
  }
  FAKEQUANT_FORMULA bool has_mask() const noexcept {
    return !Plain && rarely(tile.mask != nullptr);
  }
  FAKEQUANT_FORMULA void save(const Mask& mask) const noexcept {
    bits.mask |= bitset(mask) << lane;
    if (lane + V::kWidth == kBatch)
      std::memcpy(tile.mask + (at - lane) / 8, &bits.mask, sizeof bits.mask);
  }
  FAKEQUANT_FORMULA Mask saved() const noexcept {
    std::uint32_t word = 0;
    std::memcpy(&word, tile.mask + (at - lane) / 8, sizeof word);
    return Mask::from_bitset(word >> lane);
  }
};

/// Hides the step from the optimizer, which would keep a running pointer even for operands that are
/// seldom used.
FAKEQUANT_FORMULA std::int64_t next_batch(std::int64_t start) noexcept {
  start += kBatch;
#if defined(__GNUC__) && !defined(__CUDA_ARCH__)
  __asm__("" : "+r"(start));
#endif
  return start;
}

template <class T, class F, bool Common, bool Plain = false>
struct MapLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const void* erased, const Tile<T>* shared) noexcept {
    if constexpr (Common && F::kHasPlainBuild && !Plain) {
      if (static_cast<const F*>(erased)->is_plain() && shared->is_plain()) {
        return Isa::template enter<MapLoop<T, F, true, true>>(erased, shared);
      }
    }
    using V = typename Isa::template Lanes<T, Common ? F::kCommonWidth : 8>;
    // Copies, which the compiler knows that no store changes.
    const F formula = *static_cast<const F*>(erased);
    const Tile<T> tile = *shared;
    CellCursor cursor = tile.cursor;
    T mixed[F::kParams + 1][kBatch];

    for (std::int64_t start = 0; start < tile.size;) {
      // Only the unrolled build is worth a second copy of the formula.
      if constexpr (Common) {
        while (cursor.left >= kBatch) {
          const UniformParams<V> params(tile, cursor.cell, F::kParams);
          do {
            map_batch<V>(formula, tile, params, start);
            if ((start = next_batch(start)) == tile.size) return;
          } while ((cursor.left -= kBatch) >= kBatch);
          cursor.leave_if_done();
        }
      }
      const bool per_lane = cursor.is_per_lane();
      LaneParams<V> params;
      FAKEQUANT_UNROLLED
      for (int k = 0; k < F::kParams; ++k) {
        if (!per_lane) mix<Isa>(tile.params[k] + cursor.cell, cursor.left, mixed[k]);
        params.arrays[k] = per_lane ? tile.params[k] : mixed[k];
      }
      // Up to the end of the ring, of the cell's whole batches, or of the batch that the cell ends
      // in.
      const std::int64_t reach = per_lane ? cursor.ring - cursor.cell : cursor.left - (kBatch - 1);
      const std::int64_t stop = reach < tile.size - start ? start + reach : tile.size;
      const std::int64_t first = start;
      params.first = per_lane ? cursor.cell : 0;
      do {
        map_batch<V>(formula, tile, params, start);
        params.first += per_lane ? kBatch : 0;
      } while ((start = next_batch(start)) < stop);
      cursor.consume(start - first);
    }
  }

  template <class V, class Params>
  FAKEQUANT_FORMULA static void map_batch(const F& formula, const Tile<T>& tile,
                                          const Params& params, std::int64_t start) noexcept {
    if (!Plain) tile.upcoming.prefetch(start);
    BatchBits<F> bits{};
    for (int lane = 0; lane < kBatch; lane += V::kWidth) {
      LaneIo<V, F, Params, Plain> io{tile, params, bits, start + lane, lane};
      formula.template apply<Common>(io);
    }

    FAKEQUANT_UNROLLED
    for (int k = 0; k < F::kCounts; ++k) tile.counts[k] += count_bits(bits.counted[k] & tile.valid);
  }

  /// The cell's value for the `left` lanes that it has of a batch, and the next cell's for others.
  template <class Isa>
  FAKEQUANT_FORMULA static void mix(const T* cell, std::int64_t left, T* lanes) noexcept {
    using V = typename Isa::template Lanes<T, 8>;
    const V boundary(static_cast<T>(left));
    const V next(cell[left < kBatch ? 1 : 0]);
    for (int i = 0; i < kBatch; i += V::kWidth) {
      select(V::load(kLaneNumbers + i) < boundary, V(*cell), next).store(lanes + i);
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
