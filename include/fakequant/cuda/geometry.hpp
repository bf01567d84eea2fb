// Where the groups of a tensor lie. A position counts elements, and a number counts groups, both in
// the order of the traversal.
#pragma once

#include <cstdint>

#include "fakequant/cuda/indexing.hpp"
#include "fakequant/kernels/group_map.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// The groups that one launch takes.
struct Window {
  std::int64_t first;
  std::int64_t count;

  FAKEQUANT_FORMULA bool has(std::int64_t number) const {
    return static_cast<std::uint64_t>(number - first) < static_cast<std::uint64_t>(count);
  }
};

/// The elements of one group.
struct Members {
  std::int64_t number;
  std::int64_t start;  // the position of the first
  std::int64_t count;
};

class Geometry {
 public:
  Geometry(const Shape& shape, const Shape& block, const Shape& grid, const Shape& order)
      : size_(shape.elements()), groups_(grid.elements()) {
    GroupMap map;
    for (const std::int64_t entry : order) {
      const int axis = static_cast<int>(entry);
      if (size_ > 0) map.append({shape[axis], std::min(block[axis], shape[axis]), grid[axis]});
    }
    rank_ = map.rank();
    std::int64_t stride = 1;
    for (int k = 0; k < rank_; ++k) {
      const GroupMap::Axis& axis = map.axis(rank_ - 1 - k);
      axes_[k] = {Divider(axis.extent), Divider(axis.block), Divider(axis.groups), stride};
      if (axis.block > 1 && ++spanned_ == 1) run_ = axes_[k].block;
      if (axis.block > 1) (spanned_ == 1 ? step_ : run_step_) = stride;
      group_size_ *= axis.block;
      stride *= axis.extent;
    }
  }

  FAKEQUANT_FORMULA std::int64_t size() const { return size_; }
  std::int64_t groups() const { return groups_; }
  std::int64_t group_size() const { return group_size_; }  // of a whole one

  /// Whether a group, or all of the tensor, is one run of positions.
  bool is_flat() const { return rank_ == 1; }

  /// Whether each so many positions, from a multiple of that on, lie in one group.
  bool is_along(int width) const {
    return axes_[0].extent.divisor() % width == 0 && axes_[0].block.divisor() % width == 0;
  }

  /// Whether they lie in as many groups, which have neighbouring numbers.
  bool is_across(int width = 1) const {
    return axes_[0].extent.divisor() % width == 0 && axes_[0].block.divisor() == 1;
  }

  /// How many positions the CPU takes as one cell: see Plan.
  std::int64_t cpu_run() const {
    const std::int64_t run = axes_[0].block.divisor();
    return run >= 32 && (rank_ == 1 || axes_[0].extent.divisor() % run == 0) ? run : 1;
  }

  /// The positions from `first` on that hold all of a window's groups, and maybe others.
  Window positions_of(const Window& window) const {
    const Axis& outer = axes_[rank_ - 1];
    const std::int64_t groups = groups_ / outer.groups.divisor();
    const std::int64_t elements = outer.block.divisor() * outer.stride;
    const std::int64_t first = window.first / groups * elements;
    return {first,
            std::min(size_, divide_up(window.first + window.count, groups) * elements) - first};
  }

  FAKEQUANT_FORMULA std::int64_t group_at(std::int64_t position) const {
    if (rank_ == 1) return axes_[0].block.quotient(position);
    std::int64_t number = 0;
    std::int64_t unit = 1;
    FAKEQUANT_ROLLED
    for (int k = 0; k < rank_; ++k) {
      number += axes_[k].block.quotient(axes_[k].extent.split(position)) * unit;
      unit *= axes_[k].groups.divisor();
    }
    return number;
  }

  FAKEQUANT_FORMULA Members members(std::int64_t number) const {
    if (rank_ == 1) {
      const std::int64_t start = number * group_size_;
      return {number, start, size_ - start < group_size_ ? size_ - start : group_size_};
    }
    Members all{number, 0, 1};
    FAKEQUANT_ROLLED
    for (int k = 0; k < rank_; ++k) {
      const auto [origin, length] = axes_[k].next(number);
      all.start += origin * axes_[k].stride;
      all.count *= length;
    }
    return all;
  }

  /// The position of a group's i-th element.
  FAKEQUANT_FORMULA std::int64_t position(const Members& group, std::int64_t i) const {
    if (spanned_ < 2) return group.start + i * step_;
    if (spanned_ == 2 && group.count == group_size_) {
      const std::int64_t in_run = run_.split(i);
      return group.start + in_run * step_ + i * run_step_;
    }
    std::int64_t position = group.start;
    std::int64_t number = group.number;
    FAKEQUANT_ROLLED
    for (int k = 0; k < rank_; ++k) {
      const Axis& axis = axes_[k];
      const std::int64_t length = axis.next(number).count;
      const std::int64_t rest =
          length == axis.block.divisor() ? axis.block.quotient(i) : i / length;
      position += (i - rest * length) * axis.stride;
      i = rest;
    }
    return position;
  }

 private:
  struct Axis {
    Divider extent;
    Divider block;
    Divider groups;
    std::int64_t stride;

    /// Takes this axis from a group's number, and returns the part of it that the group spans.
    FAKEQUANT_FORMULA Window next(std::int64_t& number) const {
      const std::int64_t origin = groups.split(number) * block.divisor();
      const std::int64_t left = extent.divisor() - origin;
      return {origin, left < block.divisor() ? left : block.divisor()};
    }
  };

  std::int64_t size_;
  std::int64_t groups_;
  std::int64_t group_size_ = 1;
  int spanned_ = 0;        // how many axes a group spans
  Divider run_;            // its length along the first of those
  std::int64_t step_ = 1;  // the strides of the first two
  std::int64_t run_step_ = 0;
  int rank_;
  Axis axes_[max_rank] = {};  // from the innermost on
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
