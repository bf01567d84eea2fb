// One traversal of a tensor: its elements in memory order, numbered from 0 and taken 32 at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "fakequant/core/arena.hpp"
#include "fakequant/kernels/elements.hpp"
#include "fakequant/kernels/group_map.hpp"
#include "fakequant/scheme/granularity.hpp"

namespace fakequant::detail {

/// Kernels take whole batches of this many elements. Sums and masks are defined by it.
inline constexpr int kBatch = 32;

/// The shortest run that the loop for short runs takes. With this length, sixteen neighbouring
/// elements belong to at most four runs, whose parameters one shuffle can put in place.
inline constexpr int kLeastShortRun = 5;

/// The shortest run that pays for inverting its scale. In the L2 cache the forward then takes a
/// sixth less time.
inline constexpr int kLeastInvertedRun = 256;

/// How many elements, or parameters, are staged at a time.
inline constexpr std::int64_t kTile = 1024;

/// How many elements stay in L1 between two passes.
inline constexpr std::int64_t kMostCached = 4 * kTile;

/// From this many elements on, a tensor is taken to come from main memory. A job with more than two
/// tensors, or with two passes, gains from prefetching at half of that. In the cache, it costs a
/// quarter more time.
inline constexpr std::int64_t kLeastUncached = 4096 * kTile;

namespace FAKEQUANT_ABI {

/// A kernel reads one value of each parameter for each cell. Where the groups lie in runs of at
/// least a batch, a cell is a run. Otherwise each element is a cell. See docs/architecture.md.
struct Plan {
  Shape order;  // of the axes, outermost first
  Shape grid;
  std::int64_t size = 0;
  std::int64_t groups = 0;
  GroupMap elements;
  GroupMap cells;
  std::int64_t run = 1;     // elements in a cell
  std::int64_t period = 0;  // cells after which the groups repeat, if that is worth using
  bool permuted = false;    // whether groups are met in another order than row-major

  FAKEQUANT_NOINLINE Plan(const Shape& shape, const Shape& block, const Shape& counts,
                          const Shape& axis_order)
      : grid(counts), size(shape.elements()), groups(grid.elements()) {
    // `order` and `cells` are built value by value. Copying a struct that has just been written
    // stalls the CPU until those writes finish, which shows in a small call.
    for (const std::int64_t axis : axis_order) order.push_back(axis);
    if (size == 0) return;
    int previous = -1;
    for (const std::int64_t entry : order) {
      const int axis = static_cast<int>(entry);
      const GroupMap::Axis next{shape[axis], std::min(block[axis], shape[axis]), grid[axis]};
      elements.append(next);
      cells.append(next);
      if (grid[axis] == 1) continue;
      permuted = permuted || axis < previous;
      previous = axis;
    }
    cut_cells(kBatch);
  }

  /// The plan for a kernel that takes runs of any length, where that beats a cell for each element.
  Plan with_short_runs() const {
    Plan plan = *this;
    if (size > 0 && run == 1 && period == 0) plan.cut_cells(4);
    return plan;
  }

  /// How many cells a ring of parameters has. It holds whole periods, and is long enough that a
  /// batch does not have to wait for the totals that the batch before it has just written.
  std::int64_t ring() const {
    const std::int64_t aligned = std::lcm(period, std::int64_t{kBatch});
    const std::int64_t unit = aligned <= kTile ? aligned : period;
    return unit * divide_up(aligned <= kTile ? 128 : 512, unit);
  }

  /// One block of the outermost axis is the shortest part of the traversal that has only whole
  /// groups.
  std::int64_t outer_block_size() const {
    return size / elements.outer().extent * elements.outer().block;
  }
  std::int64_t outer_block_groups() const { return groups / elements.outer().groups; }

  /// Moves one value for each group into the order of traversal (`gather`), or back into row-major
  /// order (`scatter`). It copies them only if the two orders differ.
  template <class T>
  FAKEQUANT_NOINLINE T* reorder(Way way, const void* values, Arena& arena) const {
    auto* given = static_cast<T*>(const_cast<void*>(values));
    if (!permuted) return given;
    T* moved = arena.take<T>(groups);
    const bool gathers = way == Way::gather;
    copy_positions(Strided(grid, row_major_strides(grid), order), way, gathers ? given : moved,
                   sizeof(T), 0, groups, gathers ? moved : given);
    return moved;
  }

 private:
  /// Makes each run a cell if the runs are long enough, and finds the period.
  void cut_cells(std::int64_t least_run) {
    const GroupMap::Axis& inner = elements.inner();
    if (inner.block >= least_run &&
        (elements.rank() == 1 || inner.groups * inner.block == inner.extent)) {
      run = inner.block;
      cells.collapse_inner_blocks();
    }
    if (cells.rank() > 1 && cells.outer().groups == 1 && cells.outer().extent >= 4) {
      period = size / run / cells.outer().extent;
      if (period > 64 * kTile) period = 0;
    }
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
