// Running a formula on one batch of a tile.
#pragma once

#include <cstdint>
#include <cstring>

#include "fakequant/kernels/tile.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// One bit for each element of a batch, for each of the formula's counts and for the STE mask.
template <class F>
struct BatchBits {
  std::uint32_t counted[F::kCounts + 1];
  std::uint32_t mask;
};

/// The parameters of a batch that lies within one cell.
template <class V, int Count>
struct UniformParams {
  typename V::Element values[Count + 1];

  FAKEQUANT_FORMULA UniformParams(const Tile<typename V::Element>& tile,
                                  std::int64_t cell) noexcept {
    FAKEQUANT_UNROLLED
    for (int k = 0; k < Count; ++k) values[k] = tile.params[k][cell];
  }

  FAKEQUANT_FORMULA V at(int k, int /*lane*/) const noexcept { return V(values[k]); }
};

/// The parameters of each lane of a batch.
template <class V, int Count>
struct LaneParams {
  const typename V::Element* arrays[Count + 1];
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
  // Both tables are indexed by the distance from the start of `cell`.
  const std::int32_t* cells_on;  // how many cells further on that position is
  const std::int32_t* phases;    // where in its own cell it is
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

/// A formula's view of a few lanes of a batch: see formulas/formula.hpp.
template <class Lanes, class F, class Params, class Chosen>
struct LaneIo {
  using V = Lanes;
  using Declared = F;
  using Variant = Chosen;
  using Mask = typename V::Mask;

  const Tile<typename V::Element>& tile;
  const Params& params;
  BatchBits<F>& bits;
  std::int64_t at;  // in the tile
  int lane;         // in the batch

  FAKEQUANT_FORMULA V input(typename F::Input k) const noexcept {
    return V::load(tile.inputs[k] + at);
  }
  FAKEQUANT_FORMULA V param(typename F::Param k) const noexcept { return params.at(k, lane); }
  FAKEQUANT_FORMULA LaneNoise<V> noise_source() const noexcept { return {tile.noise, at}; }
  FAKEQUANT_FORMULA void output(typename F::Output k, V value) const noexcept {
    if (!Variant::kPlain && rarely(tile.accumulates[k]))
      value = V::load(tile.outputs[k] + at) + value;
    value.store(tile.outputs[k] + at);
  }
  FAKEQUANT_FORMULA bool wants(typename F::Sum k) const noexcept { return k < tile.sums; }
  FAKEQUANT_FORMULA void add(typename F::Sum k, const V& term) const noexcept {
    term.store(tile.terms[k] + at);
  }
  FAKEQUANT_FORMULA V left_by_prelude(typename F::Sum k) const noexcept {
    return V::load(tile.terms[k] + at);
  }
  FAKEQUANT_FORMULA void count(typename F::Count k, const Mask& mask) const noexcept {
    bits.counted[k] |= bitset(mask) << lane;
  }
  FAKEQUANT_FORMULA bool has_mask() const noexcept { return rarely(tile.mask != nullptr); }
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
  using Io = LaneIo<V, F, Params, Variant>;
  BatchBits<F> bits{};
  if constexpr (Prelude) {
    static_assert(V::kWidth == kBatch);
    tile.prefetch_output.request(start);
    Io io{tile, params, bits, start, 0};
    formula.prelude(io);
  } else {
    FAKEQUANT_UNROLLED
    for (int k = 0; k < F::kInputs; ++k) tile.prefetch[k].request(start);
    if constexpr (Variant::kPlain) {
      FAKEQUANT_UNROLLED
      for (int lane = 0; lane < kBatch; lane += V::kWidth) {
        Io io{tile, params, bits, start + lane, lane};
        formula.apply(io);
      }
    } else {
      for (int lane = 0; lane < kBatch; lane += V::kWidth) {
        Io io{tile, params, bits, start + lane, lane};
        formula.apply(io);
      }
    }
    FAKEQUANT_UNROLLED
    for (int k = 0; k < F::kCounts; ++k) tile.counts[k] += count_bits(bits.counted[k] & tile.valid);
  }
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
