// Finding the group of an element by its position in a traversal.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/core/bits.hpp"
#include "fakequant/core/shape.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Axes cut into blocks, outermost first. Groups are numbered in the order that they are met.
class GroupMap {
 public:
  struct Axis {
    std::int64_t extent;
    std::int64_t block;
    std::int64_t groups;
  };

  /// Part of the innermost axis. Its position t is in group `group + (phase + t) / block`.
  struct Segment {
    std::int64_t done;  // positions before it
    std::int64_t length;
    std::int64_t group;
    std::int64_t phase;
  };

  GroupMap() { axes_[0] = {1, 1, 1}; }

  /// Adds an axis inside the others, and merges it into its neighbour if it can.
  void append(const Axis& axis) {
    Axis& last = axes_[rank_ - 1];
    if (axis.groups == 1) {
      last = {last.extent * axis.extent, last.block * axis.extent, last.groups};
    } else if (last.block == 1 && (last.extent == 1 || axis.groups * axis.block == axis.extent)) {
      last = {last.extent * axis.extent, axis.block, last.groups * axis.groups};
    } else {
      axes_[rank_++] = axis;
    }
  }

  int rank() const { return rank_; }
  const Axis& axis(int i) const { return axes_[i]; }
  const Axis& outer() const { return axes_[0]; }
  const Axis& inner() const { return axes_[rank_ - 1]; }

  /// Counts each block of the innermost axis as one position.
  void collapse_inner_blocks() { axes_[rank_ - 1] = {inner().groups, 1, inner().groups}; }

  /// The segment that starts at position `first`, to the end of its row.
  Segment segment_at(std::int64_t first) const {
    std::int64_t index[max_rank];
    split(first, index);
    return segment_at(index, 0, INT64_MAX);
  }

  /// Calls `visit(segment)` for the segments of positions [first, first + count).
  template <class Visit>
  FAKEQUANT_INLINE void for_each_segment(std::int64_t first, std::int64_t count,
                                         Visit visit) const {
    std::int64_t index[max_rank];
    split(first, index);
    for (std::int64_t done = 0; done < count;) {
      const Segment segment = segment_at(index, done, count - done);
      visit(segment);
      done += segment.length;
      int axis = rank_ - 1;
      do {
        index[axis--] = 0;
      } while (axis >= 0 && ++index[axis] == axes_[axis].extent);
    }
  }

 private:
  FAKEQUANT_NOINLINE void split(std::int64_t position, std::int64_t* index) const {
    for (int axis = rank_ - 1; axis > 0; --axis) {
      index[axis] = position % axes_[axis].extent;
      position /= axes_[axis].extent;
    }
    index[0] = position;
  }

  FAKEQUANT_NOINLINE Segment segment_at(const std::int64_t* index, std::int64_t done,
                                        std::int64_t limit) const {
    Segment segment{done, std::min(limit, inner().extent - index[rank_ - 1]), 0, 0};
    for (int axis = 0; axis < rank_; ++axis) {
      const std::int64_t block = axes_[axis].block;
      const std::int64_t before = block == 1 ? index[axis] : index[axis] / block;
      segment.group = segment.group * axes_[axis].groups + before;
      segment.phase = index[axis] - before * block;
    }
    return segment;
  }

  int rank_ = 1;
  Axis axes_[max_rank];
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
