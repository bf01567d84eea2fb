// The fast Walsh-Hadamard transform of runs along one axis. Every path multiplies first, and then
// takes the sums and differences of elements 1, 2, 4 and more apart, so all give the same bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "fakequant/core/overlap.hpp"
#include "fakequant/kernels/operand.hpp"
#include "fakequant/kernels/run.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// A tile is whole blocks. A block is a run whose elements lie `spacing` apart, with as many runs
/// side by side.
template <class T>
struct HadamardTile {
  std::int64_t spacing;  // 1, or a multiple of a batch
  std::int64_t block;
  const T* before;  // factors for the elements of a block, or of a batch if that is longer
  const T* after;   // the same, or null
};

struct HadamardLoop {
  template <class Isa, class T>
  FAKEQUANT_FORMULA static void run(HadamardTile<T> tile, const T* x, T* y,
                                    std::int64_t count) noexcept {
    constexpr bool kFloat = std::is_same_v<T, float>;
    using Batch = std::conditional_t<kFloat, typename Isa::template Lanes<T, kBatch>, One<T>>;
    using V = std::conditional_t<kFloat, typename Isa::template Lanes<T, 16>, One<T>>;
    if constexpr (Batch::kWidth == kBatch && !std::is_same_v<Isa, ScalarIsa>) {
      if (tile.spacing == 1 && in_registers<Batch, 16>(tile, x, y, count)) return;
    }
    const std::int64_t period = std::max<std::int64_t>(tile.block, kBatch);
    const std::int64_t in_lanes = tile.spacing == 1 ? tile.block : 1;
    const std::int64_t first = std::max<std::int64_t>(tile.spacing, Batch::kWidth);
    for (std::int64_t start = 0; start < count; start += period, x += period, y += period) {
      for (std::int64_t i = 0; i < period; i += Batch::kWidth) {
        const Batch scaled = Batch::load(x + i) * Batch::load(tile.before + i);
        put(mix_lanes<1>(scaled, in_lanes), y, i, first >= tile.block ? tile.after : nullptr);
      }
      std::int64_t distance = first;
      for (; 4 * distance <= tile.block; distance *= 4)
        mix<V, 4>(y, period, distance, 4 * distance == tile.block ? tile.after : nullptr);
      if (distance < tile.block) mix<V, 2>(y, period, distance, tile.after);
    }
  }

 private:
  /// The usual sizes, from `Size` to 128, in one pass. It returns whether the tile has one of them.
  template <class V, int Size, class T>
  FAKEQUANT_FORMULA static bool in_registers(const HadamardTile<T>& tile, const T* x, T* y,
                                             std::int64_t count) noexcept {
    if (tile.block != Size) {
      if constexpr (Size < 4 * kBatch) return in_registers<V, 2 * Size>(tile, x, y, count);
      return false;
    }
    constexpr int kBatches = std::max(Size / kBatch, 1);
    const T* before = tile.before;
    const T* after = tile.after;
    for (const T* end = x + count; x < end; x += kBatches * kBatch, y += kBatches * kBatch) {
      V v[kBatches];
      FAKEQUANT_UNROLLED
      for (std::int64_t k = 0; k < kBatches; ++k) {
        v[k] = mix_lanes<1>(V::load(x + k * kBatch) * V::load(before + k * kBatch), Size);
        if (k % 2 == 1) mix_pair(v[k - 1], v[k]);
      }
      FAKEQUANT_UNROLLED
      for (std::int64_t k = 0; k + 2 < kBatches; ++k) mix_pair(v[k], v[k + 2]);
      FAKEQUANT_UNROLLED
      for (std::int64_t k = 0; k < kBatches; ++k) put(v[k], y, k * kBatch, after);
    }
    return true;
  }

  template <class V>
  FAKEQUANT_FORMULA static void mix_pair(V& a, V& b) noexcept {
    const V difference = a - b;
    a = a + b;
    b = difference;
  }

  template <class V, class T>
  FAKEQUANT_FORMULA static void put(const V& value, T* y, std::int64_t at,
                                    const T* after) noexcept {
    (after != nullptr ? value * V::load(after + at) : value).store(y + at);
  }

  template <int Distance, class V>
  FAKEQUANT_FORMULA static V mix_lanes(const V& a, std::int64_t size) noexcept {
    if constexpr (Distance < V::kWidth) {
      if (Distance < size) return mix_lanes<2 * Distance>(a.template butterfly<Distance>(), size);
    }
    return a;
  }

  /// One stage, or two with `Ways` of 4.
  template <class V, int Ways, class T>
  FAKEQUANT_FORMULA static void mix(T* y, std::int64_t count, std::int64_t distance,
                                    const T* after) noexcept {
    for (std::int64_t start = 0; start < count; start += Ways * distance) {
      for (std::int64_t at = start; at < start + distance; at += V::kWidth) {
        const V a = V::load(y + at);
        const V b = V::load(y + at + distance);
        if constexpr (Ways == 2) {
          put(a + b, y, at, after);
          put(a - b, y, at + distance, after);
        } else {
          const V c = V::load(y + at + 2 * distance);
          const V d = V::load(y + at + 3 * distance);
          put((a + b) + (c + d), y, at, after);
          put((a - b) + (c - d), y, at + distance, after);
          put((a + b) - (c + d), y, at + 2 * distance, after);
          put((a - b) - (c - d), y, at + 3 * distance, after);
        }
      }
    }
  }
};

/// `signs` has `size` values, or is null. x is not empty, and `size` divides its axis.
template <class T>
void rotate_runs(const Layout& x, int axis, std::int64_t size, const T* signs, bool inverse,
                 const Layout& y, const Executor& executor) {
  constexpr std::int64_t kInTile = 4 * kTile;
  // Where the two orders differ, only a traversal along the runs can go through a band.
  Shape order = memory_order(y);
  if (order[order.rank() - 1] != axis) order = memory_order(x);
  int place = static_cast<int>(std::find(order.begin(), order.end(), axis) - order.begin());
  std::int64_t inner = 1;
  for (int i = place + 1; i < order.rank(); ++i) inner *= x.shape[static_cast<int>(order[i])];
  if (inner < kBatch) {
    // There are too few runs side by side to fill the lanes, so they are gathered one by one.
    for (; place + 1 < order.rank(); ++place) std::swap(order[place], order[place + 1]);
    inner = 1;
  }
  const std::int64_t spacing =
      inner == 1 ? 1
                 : kBatch * std::clamp<std::int64_t>(kInTile / size / kBatch, 1, inner / kBatch);
  const std::int64_t period = std::max<std::int64_t>(size * spacing, kBatch);
  const std::int64_t in_tile = inner == 1 ? std::max(period, kInTile) : period;
  const std::int64_t across = divide_up(inner, spacing);
  const std::int64_t tiles =
      inner == 1 ? divide_up(x.size(), in_tile) : x.size() / (size * inner) * across;

  Arena shared;
  T* before = shared.take<T>(period);
  T* after = signs != nullptr && inverse ? shared.take<T>(period) : nullptr;
  const One<T> factor(exact::square_root(1 / static_cast<double>(size)));
  for (std::int64_t i = 0; i < period; i += spacing) {
    const T sign = signs != nullptr ? signs[i / spacing % size] : 1;
    std::fill_n(before + i, spacing, inverse ? factor.value : (factor * One<T>(sign)).value);
    if (after != nullptr) std::fill_n(after + i, spacing, sign);
  }
  const HadamardTile<T> tile{spacing, size * spacing, before, after};
  const auto kernel = wide_entry<T, HadamardLoop, HadamardTile<T>, const T*, T*, std::int64_t>();

  const std::int64_t in_task = divide_up(kLeastChunk, in_tile);
  const auto rotate = [&](std::int64_t begin, std::int64_t end) {
    Arena arena;
    Operand<T> input;
    Operand<T> output;
    input.open(x, order, in_tile);
    output.open(y, order, in_tile);
    const std::int64_t stop = inner == 1 ? std::min(x.size(), end * in_task * in_tile) : 0;
    input.continue_to(stop);
    output.continue_to(stop);
    T* rows = inner == 1 ? nullptr : arena.take<T>(in_tile);
    for (std::int64_t k = begin * in_task; k < std::min(tiles, end * in_task); ++k) {
      if (inner == 1) {
        const std::int64_t at = k * in_tile;
        const std::int64_t count = std::min(in_tile, x.size() - at);
        const T* from = input.read(at, count, arena);
        kernel(tile, from, output.room(at, count, arena), count);
        output.write(at, count, {}, arena);
        continue;
      }
      const std::int64_t at = k / across * size * inner + k % across * spacing;
      const std::int64_t count = std::min(spacing, inner - k % across * spacing);
      for (std::int64_t i = 0; i < size; ++i) {
        T* rest = std::copy_n(input.read(at + i * inner, count, arena), count, rows + i * spacing);
        std::fill_n(rest, spacing - count, T(0));
      }
      kernel(tile, rows, rows, in_tile);
      for (std::int64_t i = 0; i < size; ++i)
        output.store(rows + i * spacing, at + i * inner, count, {}, arena);
    }
  };
  run_tasks(executor, divide_up(tiles, in_task), Task(rotate));
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
