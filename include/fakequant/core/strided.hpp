// Finding a tensor's elements by their position in a traversal.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/core/shape.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// A tensor's axes in the order of traversal, with those that continue each other merged.
class Strided {
 public:
  Strided() = default;

  /// `order` lists axes, outermost first, and may leave out those of extent 1.
  FAKEQUANT_NOINLINE Strided(const Shape& shape, const Shape& strides, const Shape& order)
      : rank_(0) {
    for (const std::int64_t axis : order) {
      const std::int64_t extent = shape[static_cast<int>(axis)];
      const std::int64_t stride = strides[static_cast<int>(axis)];
      if (extent == 1) continue;
      if (rank_ == 0 || stride_[rank_ - 1] != stride * extent) extent_[rank_++] = 1;
      extent_[rank_ - 1] *= extent;
      stride_[rank_ - 1] = stride;
    }
    if (rank_ == 0) extent_[0] = stride_[0] = rank_ = 1;
  }

  bool is_dense() const { return rank_ == 1 && stride_[0] == 1; }
  int rank() const { return rank_; }
  std::int64_t extent(int axis) const { return extent_[axis]; }
  std::int64_t stride(int axis) const { return stride_[axis]; }
  std::int64_t inner_stride() const { return stride_[rank_ - 1]; }

  /// How many neighbouring positions are neighbours in memory too.
  std::int64_t dense_length() const { return inner_stride() == 1 ? extent_[rank_ - 1] : 1; }

  /// Calls `visit(done, offset, length)` for each evenly spaced run of positions
  /// [first, first + count), where `done` counts the positions before the run.
  template <class Visit>
  FAKEQUANT_INLINE void for_each_run(std::int64_t first, std::int64_t count, Visit visit) const {
    const int inner = rank_ - 1;
    std::int64_t index[max_rank];
    std::int64_t offset = 0;
    for (int axis = inner; axis >= 0; --axis) {
      index[axis] = axis == 0 ? first : first % extent_[axis];
      if (axis > 0) first /= extent_[axis];
      offset += index[axis] * stride_[axis];
    }
    for (std::int64_t done = 0; done < count;) {
      const std::int64_t length = std::min(count - done, extent_[inner] - index[inner]);
      visit(done, offset, length);
      done += length;
      offset += length * stride_[inner];
      index[inner] += length;
      for (int axis = inner; axis > 0 && index[axis] == extent_[axis]; --axis) {
        offset += stride_[axis - 1] - extent_[axis] * stride_[axis];
        index[axis] = 0;
        ++index[axis - 1];
      }
    }
  }

  /// How the traversal crosses an axis whose elements are neighbours in memory, other than its own
  /// innermost: it takes `rows` steps along that axis, with `row` positions in each.
  struct Crossing {
    std::int64_t row = 0;
    std::int64_t rows = 0;  // 0 if there is no such axis
  };

  Crossing crossing() const {
    if (inner_stride() == 0 || inner_stride() == 1) return {};
    std::int64_t row = 1;
    for (int axis = rank_ - 1; axis > 0; --axis) {
      row *= extent_[axis];
      if (stride_[axis - 1] == 1) return {row, extent_[axis - 1]};
    }
    return {};
  }

 private:
  int rank_;
  std::int64_t extent_[max_rank];
  std::int64_t stride_[max_rank];
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
