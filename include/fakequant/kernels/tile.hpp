// What passes between the traversal and a kernel.
#pragma once

#include <atomic>
#include <bitset>
#include <cstdint>

#include "fakequant/core/options.hpp"
#include "fakequant/formulas/operands.hpp"
#include "fakequant/kernels/noise.hpp"
#include "fakequant/kernels/plan.hpp"
#include "fakequant/kernels/prefetch.hpp"
#include "fakequant/kernels/streaming.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

inline constexpr float kLaneNumbers[kBatch] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10,
                                               11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21,
                                               22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

/// Steps through a tile's cells, a batch at a time. Cells index its parameters and totals.
struct CellCursor {
  std::int64_t run;  // elements in a cell; 1 gives each lane a cell of its own
  std::int64_t cell;
  std::int64_t left;  // elements left in this cell, if `run` is not 1
  std::int64_t ring;  // the cell at which it wraps around to 0; a batch may read past it

  FAKEQUANT_FORMULA bool is_per_lane() const noexcept { return run == 1; }

  FAKEQUANT_FORMULA void advance(std::int64_t cells) noexcept {
    cell += cells;
    if (cell >= ring) cell -= ring;
  }

  /// Moves on by whole batches. Only the last of them may reach the next cell or wrap around.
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

/// How a kernel writes an output. Only the first is ever streamed.
enum class Store : unsigned char { plain, accumulated, streamed };

/// What a kernel is given at one time: whole batches of dense values.
template <class T>
struct Tile {
  std::int64_t size;
  std::uint32_t valid;  // the lanes of a batch that are real; the rest hold zeros
  CellCursor cursor;
  bool is_uncached;  // if not, nothing is prefetched or streamed
  bool has_extras;   // whether it is uncached, or is to be screened
  T* screen;         // two batches of sums of the input, which stay finite only if it is; or null
  Prefetch prefetch[kMaxOperands];  // of the inputs, for the map loop
  Prefetch other_prefetch;          // for the other loops
  const T* inputs[kMaxOperands];
  const T* params[kMaxOperands];
  T* outputs[kMaxOperands];
  Store stores[kMaxOperands];
  const T* noise;
  unsigned char* mask;     // four bytes a batch, or null
  int sums;                // how many of the formula's sums are wanted
  T* terms[kMaxOperands];  // what each element adds to each sum
  void* totals[kMaxOperands];
  std::int64_t* counts;

  FAKEQUANT_FORMULA bool is_padded() const noexcept { return valid != ~std::uint32_t{0}; }
};

template <class T>
using Kernel = void (*)(const void* formula, const Tile<T>* tile) noexcept;

/// A kernel and its whole operands. Parameters are in the order of traversal.
template <class T>
struct Job {
  Kernel<T> kernel = nullptr;
  Kernel<T> short_run_kernel = nullptr;   // for cells shorter than a batch; optional
  Kernel<T> converting_kernel = nullptr;  // for aligned tiles in their own element types; optional
  Entry<const Tile<T>*, int> add_terms = nullptr;  // adds the terms of one sum to its totals
  void (*watch)(void* watcher, const Tile<T>& tile) = nullptr;  // sees each tile after the kernel
  void* watcher = nullptr;
  const void* formula = nullptr;
  const Executor* executor = nullptr;
  int input_count = 0;
  int param_count = 0;
  int output_count = 0;
  int term_count = 0;
  const Layout* inputs[kMaxOperands];
  ParamOperand<T> params[kMaxOperands];
  OutputOperand outputs[kMaxOperands];
  const Layout* later_output = nullptr;  // of the next pass over the same positions, to prefetch
  const NoiseSource* noise = nullptr;
  unsigned char* mask = nullptr;
  std::atomic<std::int64_t>* non_finite = nullptr;  // counts those of the first input, if it is set
  bool keeps_infinities = false;  // copies those to the first output; it needs `non_finite`
  bool screens = false;           // whether its formula has `kScreensInput`
  bool is_aligned = false;        // whether no batch has two groups
  bool may_invert = false;        // whether `InvertedInteger` is safe, and worth it

  /// Whether those are the types of all its inputs, and of its first output or one of that size.
  bool has_types(ElementType from, ElementType to) const {
    const Layout* output = outputs[0].tensor;
    bool has = output != nullptr &&
               (is_real(to) || is_real(output->type) ? output->type == to
                                                     : info(output->type).bytes == info(to).bytes);
    for (int k = 0; k < input_count; ++k) has = has && inputs[k]->type == from;
    return has;
  }

  void bind(const InputOperand& input) { inputs[input_count++] = input.tensor; }
  void bind(const ParamOperand<T>& param) { params[param_count++] = param; }
  void bind(const OutputOperand& output) { outputs[output_count++] = output; }
  void bind(const GroupOperands<T>& group) {
    bind(group.scale);
    bind(group.zero_point);
  }
  template <class Operand, std::size_t Count>
  void bind(const std::array<Operand, Count>& operands) {
    for (const Operand& operand : operands) bind(operand);
  }
};

FAKEQUANT_FORMULA int count_bits(std::uint32_t bits) noexcept {
  return static_cast<int>(std::bitset<32>(bits).count());
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
