// One traversal of a tensor: its elements in memory order, numbered from 0 and taken 32 at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "fakequant/core/granularity.hpp"
#include "fakequant/kernels/group_map.hpp"
#include "fakequant/kernels/strided.hpp"

namespace fakequant::detail {

/// Kernels take whole batches of this many elements. Sums and masks are defined by it.
inline constexpr int kBatch = 32;

/// Sixteen neighbouring elements meet at most four runs of this length.
inline constexpr int kLeastShortRun = 5;

/// How many elements, or parameters, are staged at a time.
inline constexpr std::int64_t kTile = 1024;

/// How many elements stay in L1 between two passes.
inline constexpr std::int64_t kCachedPiece = 4 * kTile;

/// From this many elements on, a tensor is taken to come from main memory.
inline constexpr std::int64_t kLeastUncached = 4096 * kTile;

inline namespace FAKEQUANT_ABI {

/// A cell is what has one parameter in a kernel: a run of at least a batch of elements of the same
/// group, or else a single element.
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

  FAKEQUANT_NOINLINE Plan(const Shape& shape, const Shape& block, const Shape& axis_order)
      : grid(count_blocks(shape, block)), size(shape.elements()), groups(grid.elements()) {
    // The order and the cells are built up, since a wide copy would wait for recent stores.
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

  /// The length of a ring of parameters: whole periods, and enough for sums not to wait on each
  /// other.
  std::int64_t ring() const {
    const std::int64_t aligned = std::lcm(period, std::int64_t{kBatch});
    const std::int64_t unit = aligned <= kTile ? aligned : period;
    return unit * divide_up(aligned <= kTile ? 128 : 512, unit);
  }

  /// A slab is one block of the outermost axis: the least part of the traversal with whole groups.
  std::int64_t slab_size() const { return size / elements.outer().extent * elements.outer().block; }
  std::int64_t slab_groups() const { return groups / elements.outer().groups; }

  /// Copies one value for each group between row-major order and the order of traversal.
  void reorder(Strided::Way direction, void* row_major, int bytes, void* traversed) const {
    Strided(grid, row_major_strides(grid), order)
        .copy(direction, row_major, bytes, 0, groups, traversed);
  }

 private:
  /// Until it finds a run, the cells are the elements.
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
