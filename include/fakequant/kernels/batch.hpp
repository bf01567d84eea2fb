// Running a formula on one batch of a tile.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fakequant/kernels/convert.hpp"
#include "fakequant/kernels/tile.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// A formula's counts, which stay in a register each until the end of the tile.
template <class Isa, class T, int Count>
class Tallies {
 public:
  using R = typename Isa::template Lanes<T, 1>;

  R lanes[Count];

  FAKEQUANT_FORMULA explicit Tallies(std::int64_t* counts) noexcept : counts_(counts) {
    FAKEQUANT_UNROLLED
    for (R& each : lanes) each = R(0);
  }

  FAKEQUANT_FORMULA ~Tallies() {
    T stored[Count * R::kWidth];
    FAKEQUANT_UNROLLED
    for (int k = 0; k < Count; ++k) lanes[k].store(stored + k * R::kWidth);
    add(stored, counts_);
  }

 private:
  FAKEQUANT_NOINLINE static void add(const T* stored, std::int64_t* counts) noexcept {
    for (int k = 0; k < Count; ++k) {
      BitsOf<T> sum = 0;
      for (int i = 0; i < R::kWidth; ++i) sum += read_as<BitsOf<T>>(stored, k * R::kWidth + i);
      counts[k] += static_cast<std::int64_t>(sum);
    }
  }

  std::int64_t* counts_;
};

template <class Isa, class T>
class Tallies<Isa, T, 0> {
 public:
  FAKEQUANT_FORMULA explicit Tallies(std::int64_t* /*counts*/) noexcept {}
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

/// The parameters of a batch that is two cells, for lanes that are half a batch wide.
template <class V>
struct HalfBatchParams {
  const float* const* arrays;
  std::int64_t cell;

  FAKEQUANT_FORMULA V at(int k, int lane) const noexcept {
    return V(arrays[k][cell + lane / V::kWidth]);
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
template <class Lanes, class F, class Params, class Chosen, class Counted, class From>
struct LaneIo {
  using V = Lanes;
  using Declared = F;
  using Variant = Chosen;
  using Mask = typename V::Mask;

  const Tile<typename V::Element>& tile;
  const Params& params;
  Counted& tallies;
  std::uint32_t& saved_bits;  // of the STE mask, for this batch
  std::int64_t at;            // in the tile
  int lane;                   // in the batch
  V* held;  // a plain variant's first output, which is stored with the rest of its batch

  FAKEQUANT_FORMULA V input(typename F::Input k) const noexcept {
    return V::load(reinterpret_cast<const From*>(tile.inputs[k]) + at);
  }
  FAKEQUANT_FORMULA V param(typename F::Param k) const noexcept { return params.at(k, lane); }
  FAKEQUANT_FORMULA LaneNoise<V> noise_source() const noexcept { return {tile.noise, at}; }
  FAKEQUANT_FORMULA void output(typename F::Output k, V value) const noexcept {
    if constexpr (Variant::kPlain) {
      if (k == 0) return void(*held = value);
    } else if (rarely(tile.stores[k] != Store::plain)) {
      if (tile.stores[k] == Store::streamed) return stream(value, tile.outputs[k] + at);
      value = V::load(tile.outputs[k] + at) + value;
    }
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
    if constexpr (!Variant::kStaged) {
      if (rarely(tile.is_padded()))
        return tallies.lanes[k].tally(mask & Mask::from_bitset(tile.valid >> lane));
    }
    tallies.lanes[k].tally(mask);
  }
  FAKEQUANT_FORMULA bool has_mask() const noexcept { return rarely(tile.mask != nullptr); }
  FAKEQUANT_FORMULA void save(const Mask& mask) const noexcept {
    saved_bits |= bitset(mask) << lane;
    if (lane + V::kWidth == kBatch)
      std::memcpy(tile.mask + (at - lane) / 8, &saved_bits, sizeof saved_bits);
  }
  FAKEQUANT_FORMULA Mask saved() const noexcept {
    std::uint32_t word = 0;
    std::memcpy(&word, tile.mask + (at - lane) / 8, sizeof word);
    return Mask::from_bitset(word >> lane);
  }
};

template <class F, class V, class From>
FAKEQUANT_FORMULA void prefetch_and_screen(const Tile<typename V::Element>& tile,
                                           std::int64_t start) noexcept {
  FAKEQUANT_UNROLLED
  for (int k = 0; k < F::kInputs; ++k) tile.prefetch[k].request(start);
  if constexpr (F::kScreensInput) {
    if (tile.screen == nullptr) return;
    // The fence makes it load again. Registers for x or for the sums would slow the other calls.
    const From* const x = reinterpret_cast<const From*>(tile.inputs[0]) + fenced(start);
    auto* const sums = tile.screen + (start & kBatch);
    V sum = V::load(x);
    FAKEQUANT_UNROLLED
    for (int lane = V::kWidth; lane < kBatch; lane += V::kWidth) sum = sum + V::load(x + lane);
    (V::load(sums) + sum).store(sums);
  }
}

/// Stores a plain variant's first output. A tile with no extras costs one test.
template <class F, class From, class To, class V, int Parts>
FAKEQUANT_FORMULA void store_batch(const V (&held)[Parts], const Tile<float>& tile,
                                   std::int64_t start) noexcept {
  To* const to = reinterpret_cast<To*>(tile.outputs[0]) + start;
  if (rarely(tile.has_extras)) {
    prefetch_and_screen<F, V, From>(tile, start);
    if constexpr (std::is_same_v<To, float>) {
      if (tile.stores[0] == Store::streamed) {
        FAKEQUANT_UNROLLED
        for (int part = 0; part < Parts; ++part) stream(held[part], to + part * V::kWidth);
        return;
      }
    }
  }
  if constexpr (sizeof(To) == 1 && !V::kStoresBytes) {
    float wholes[kBatch];
    FAKEQUANT_UNROLLED
    for (int part = 0; part < Parts; ++part) held[part].store(wholes + part * V::kWidth);
    to_low_bytes(wholes, kBatch, to);
  } else {
    FAKEQUANT_UNROLLED
    for (int part = 0; part < Parts; ++part) held[part].store(to + part * V::kWidth);
  }
}

template <class V, class Variant, bool Prelude, class From = typename V::Element, class To = From,
          class F, class Params, class Counted>
FAKEQUANT_FORMULA void map_batch(const F& formula, const Tile<typename V::Element>& tile,
                                 const Params& params, Counted& tallies,
                                 std::int64_t start) noexcept {
  using Io = LaneIo<V, F, Params, Variant, Counted, From>;
  std::uint32_t bits = 0;
  if constexpr (Prelude) {
    static_assert(V::kWidth == kBatch);
    tile.other_prefetch.request(start);
    Io io{tile, params, tallies, bits, start, 0, nullptr};
    formula.prelude(io);
  } else {
    if constexpr (Variant::kPlain) {
      V held[kBatch / V::kWidth];
      FAKEQUANT_UNROLLED
      for (int lane = 0; lane < kBatch; lane += V::kWidth) {
        Io io{tile, params, tallies, bits, start + lane, lane, held + lane / V::kWidth};
        formula.apply(io);
      }
      if constexpr (F::kOutputs > 0) store_batch<F, From, To>(held, tile, start);
    } else {
      if (rarely(tile.has_extras)) prefetch_and_screen<F, V, From>(tile, start);
      for (int lane = 0; lane < kBatch; lane += V::kWidth) {
        Io io{tile, params, tallies, bits, start + lane, lane, nullptr};
        formula.apply(io);
      }
    }
  }
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
