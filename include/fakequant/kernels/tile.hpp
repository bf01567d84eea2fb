// What passes between the traversal and a kernel.
#pragma once

#include <atomic>
#include <cstdint>

#include "fakequant/core/any_view.hpp"
#include "fakequant/core/options.hpp"
#include "fakequant/formulas/formula.hpp"
#include "fakequant/kernels/noise.hpp"
#include "fakequant/kernels/plan.hpp"
#include "fakequant/kernels/prefetch.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

inline constexpr float kLaneNumbers[kBatch] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10,
                                               11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21,
                                               22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

/// Steps through a tile's cells, a batch at a time. Cells index its parameters and totals.
struct CellCursor {
  std::int64_t run;  // elements in a cell; 1 gives each lane a cell of its own
  std::int64_t cell;
  std::int64_t left;  // elements left in this cell, if `run` is not 1
  std::int64_t ring;  // the cell that is cell 0 again; a batch may read past it

  FAKEQUANT_FORMULA bool is_per_lane() const noexcept { return run == 1; }

  FAKEQUANT_FORMULA void advance(std::int64_t cells) noexcept {
    cell += cells;
    if (cell >= ring) cell -= ring;
  }

  /// Moves on by whole batches, of which only the last may reach the next cell or pass the ring.
  FAKEQUANT_FORMULA void consume(std::int64_t elements) noexcept {
    if (is_per_lane()) return advance(elements);
    left -= elements - kBatch;
    consume_batch();
  }

  /// The same for one batch, where `run` is not 1.
  FAKEQUANT_FORMULA void consume_batch() noexcept {
    left -= kBatch;
    leave_if_done();
  }

  FAKEQUANT_FORMULA void leave_if_done() noexcept {
    if (left > 0) return;
    left += run;
    if (rarely(++cell == ring)) cell = 0;
  }
};

/// Whole batches of dense values.
template <class T>
struct Tile {
  std::int64_t size;
  std::uint32_t valid;  // the lanes of a batch that are real; the rest hold zeros
  CellCursor cursor;
  Prefetch prefetch[kMaxInputs];  // for the map loop
  Prefetch prefetch_output;       // for the other loops
  const T* inputs[kMaxInputs];
  T* output;
  bool accumulates;
  const T* noise;
  unsigned char* mask;  // four bytes a batch, or null
  const T* params[kMaxParams];
  int sums;  // how many of the formula's sums are wanted
  T* terms[kMaxSums];
  void* totals[kMaxSums];
  std::int64_t* counts;
};

template <class T>
using Kernel = void (*)(const void* formula, const Tile<T>* tile) noexcept;

/// A value for each group; or, if `shared`, one for all.
template <class T>
struct Param {
  const T* values;
  bool shared;
};

/// A kernel and its whole operands. Parameters are in the order of traversal.
template <class T>
struct Job {
  Kernel<T> kernel = nullptr;
  Kernel<T> short_run_kernel = nullptr;            // for cells shorter than a batch; optional
  Entry<const Tile<T>*, int> add_terms = nullptr;  // of one sum to its totals
  const void* formula = nullptr;
  const Executor* executor = nullptr;
  int input_count = 0;
  int param_count = 0;
  int term_count = 0;
  const Layout* inputs[kMaxInputs];
  Param<T> params[kMaxParams];
  const Layout* output = nullptr;        // one that is not given is computed and dropped
  const Layout* later_output = nullptr;  // of the next pass over the same positions
  bool accumulates = false;
  IntFormat codes{INT64_MIN, INT64_MAX};
  const NoiseSource* noise = nullptr;
  unsigned char* mask = nullptr;
  std::atomic<std::int64_t>* non_finite = nullptr;  // counts those of input 0, if it is set
};

struct Counts {
  std::int64_t values[kMaxCounts] = {};
};

FAKEQUANT_FORMULA int count_bits(std::uint32_t bits) noexcept {
#if defined(__GNUC__)
  return __builtin_popcount(bits);
#else
  int count = 0;
  for (; bits != 0; bits &= bits - 1) ++count;
  return count;
#endif
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
