// Counting the values of a tensor into bins.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <mutex>

#include "fakequant/core/overlap.hpp"
#include "fakequant/formulas/histogram.hpp"
#include "fakequant/kernels/choose.hpp"
#include "fakequant/kernels/run.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// One thread's 32-bit counts. Neighbouring values go to different copies of the table, so that a
/// run of equal ones, such as a ReLU's zeros, does not wait on one counter.
template <class T>
class Tally {
 public:
  /// How many values it may be given between `clear` and `add_to`.
  static constexpr std::int64_t kCapacity = std::int64_t{1} << 31;

  /// It keeps only one copy if four would not stay in the cache, or if there are too few values to
  /// pay for clearing them.
  Tally(std::int64_t counts, std::int64_t values, Arena& arena)
      : counts_(counts),
        spacing_(counts < kMostCopied && values > kCopies * counts ? counts + 1 : 0),
        table_(arena.borrow<std::uint32_t>(size())) {}

  void clear() { std::fill_n(table_, size(), 0U); }

  /// Takes the outputs of a binning formula.
  void count(const Tile<T>& tile) {
    const T* const outputs = tile.outputs[0];
    if (tile.is_padded()) {
      for (int i = 0; i < count_bits(tile.valid); ++i) ++table_[slot(outputs + i)];
      return;
    }
    std::uint32_t* const copies[kCopies] = {table_, table_ + spacing_, table_ + 2 * spacing_,
                                            table_ + 3 * spacing_};
    const auto count_four = [&](const T* four) {
      ++copies[0][slot(four)];
      ++copies[1][slot(four + 1)];
      ++copies[2][slot(four + 2)];
      ++copies[3][slot(four + 3)];
    };
    const std::int64_t size = tile.size;
    const Prefetch next_tile = Prefetch::at(tile.inputs[0], size, sizeof(T));
    for (std::int64_t start = 0; start < size; start += kBatch) {
      next_tile.request(start);
      FAKEQUANT_UNROLLED
      for (int i = 0; i < kBatch; i += kCopies) count_four(outputs + start + i);
    }
  }

  void add_to(std::int64_t* totals) const {
    const std::int64_t spacing = spacing_;
    const std::uint32_t* const end = table_ + 1 + counts_;
    for (const std::uint32_t* at = table_ + 1; at < end; ++at) {
      *totals++ += spacing == 0 ? *at : *at + at[spacing] + at[2 * spacing] + at[3 * spacing];
    }
  }

 private:
  static constexpr int kCopies = 4;
  static constexpr std::int64_t kMostCopied = 1 << 18;

  std::int64_t size() const { return (kCopies - 1) * spacing_ + counts_ + 1; }

  FAKEQUANT_INLINE static BitsOf<T> slot(const T* output) {
    BitsOf<T> bits;
    std::memcpy(&bits, output, sizeof bits);
    return bits;
  }

  std::int64_t counts_;
  std::int64_t spacing_;
  std::uint32_t* table_;
};

/// Adds the values of x to `counts`, where a binning formula puts them. Each of its `params` has a
/// value for each group of `block`, in row-major order.
template <class F, class T, std::size_t Count>
void count_bins(const F& formula, const Layout& x, const Shape& block,
                const std::array<const T*, Count>& params, Span<std::int64_t> counts,
                const Executor& executor) {
  static_assert(Count == F::kParams && F::kInputs == 1 && F::kOutputs == 1);
  const Plan plan(x.shape, block, count_blocks(x.shape, block), memory_order(x));
  if (plan.size == 0) return;
  Arena arena;
  Job<T> job;
  job.bind(InputOperand{&x});
  job.bind(OutputOperand{});  // it stays in the tile
  for (const T* values : params)
    job.bind(ParamOperand<T>{plan.reorder<T>(Way::gather, values, arena), false});
  set_formula(job, formula);

  // Each chunk clears a table and adds it up, so it needs many more values than the table has.
  const auto table = static_cast<std::int64_t>(counts.size());
  const std::int64_t chunk = divide_up(std::max(chunk_size(plan, false), 8 * table), kTile) * kTile;
  std::mutex adding;
  const auto count_chunks = [&](std::int64_t first, std::int64_t last) {
    const std::int64_t end = std::min(plan.size, last * chunk);
    Arena own_arena;
    Tally<T> tally(table, end - first * chunk, own_arena);
    TileIterator<T> tiles(plan, job, own_arena);
    for (std::int64_t begin = first * chunk; begin < end; begin += Tally<T>::kCapacity) {
      tally.clear();
      for (tiles.seek(begin, std::min(end, begin + Tally<T>::kCapacity)); tiles.next();) {
        tiles.kernel(&formula, &tiles.tile);
        tally.count(tiles.tile);
      }
      const std::lock_guard<std::mutex> lock(adding);
      tally.add_to(counts.data());
    }
  };
  run_tasks(executor, divide_up(plan.size, chunk), Task(count_chunks));
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
