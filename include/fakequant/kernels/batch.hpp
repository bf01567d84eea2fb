// Running a formula on one batch of a tile.
#pragma once

#include <cstdint>
#include <cstring>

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

/// The parameters of a batch that has several cells, each of `kLeastShortRun` elements or more.
template <class V>
struct ShortRunParams {
  const float* const* arrays;
  std::int64_t cell;
  const std::int32_t* cells_on;  // by position in the cell that the batch starts in, and beyond it
  const std::int32_t* phases;    // by the same, the position in its own cell
  std::int64_t phase;

  /// Reads up to three parameters past the one that it needs.
  FAKEQUANT_FORMULA V at(int k, int lane) const noexcept {
    return V::pick_of_four(arrays[k] + cell + cells_on[phase + lane],
                           cells_on + phases[phase + lane]);
  }
};

template <class V>
struct LaneNoise {
  const typename V::Element* tile;
  std::int64_t at;

  FAKEQUANT_FORMULA V noise() const noexcept { return V::load(tile + at); }
};

/// A formula's view of a few lanes of a batch: see formula.hpp.
template <class Lanes, class F, class Params, bool IsPlain>
struct LaneIo {
  using V = Lanes;
  using T = typename V::Element;
  using Mask = typename V::Mask;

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
    if (!IsPlain && rarely(tile.accumulates)) value = V::load(tile.output + at) + value;
    value.store(tile.output + at);
  }
  FAKEQUANT_FORMULA bool wants_term(int k) const noexcept { return k < tile.sums; }
  FAKEQUANT_FORMULA void term(int k, const V& value) const noexcept {
    value.store(tile.terms[k] + at);
  }
  FAKEQUANT_FORMULA V left_by_prelude(int k) const noexcept { return V::load(tile.terms[k] + at); }
  FAKEQUANT_FORMULA void count(int k, const Mask& mask) const noexcept {
    bits.counted[k] |= bitset(mask) << lane;
  }
  FAKEQUANT_FORMULA bool has_mask() const noexcept {
    return !IsPlain && rarely(tile.mask != nullptr);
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

template <class V, class Variant, bool Prelude, class F, class Params>
FAKEQUANT_FORMULA void map_batch(const F& formula, const Tile<typename V::Element>& tile,
                                 const Params& params, std::int64_t start) noexcept {
  using Io = LaneIo<V, F, Params, Variant::kPlain>;
  BatchBits<F> bits{};
  if constexpr (Prelude) {
    static_assert(V::kWidth == kBatch);
    tile.prefetch_output.request(start);
    Io io{tile, params, bits, start, 0};
    formula.template prelude<Variant>(io);
  } else {
    FAKEQUANT_UNROLLED
    for (int k = 0; k < F::kInputs; ++k) tile.prefetch[k].request(start);
    if constexpr (Variant::kPlain) {
      FAKEQUANT_UNROLLED
      for (int lane = 0; lane < kBatch; lane += V::kWidth) {
        Io io{tile, params, bits, start + lane, lane};
        formula.template apply<Variant>(io);
      }
    } else {
      for (int lane = 0; lane < kBatch; lane += V::kWidth) {
        Io io{tile, params, bits, start + lane, lane};
        formula.template apply<Variant>(io);
      }
    }
    FAKEQUANT_UNROLLED
    for (int k = 0; k < F::kCounts; ++k) tile.counts[k] += count_bits(bits.counted[k] & tile.valid);
  }
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
