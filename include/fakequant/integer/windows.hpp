// The windows of a pooling, and the walk over them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/core/arena.hpp"
#include "fakequant/core/shape.hpp"

namespace fakequant {

/// Each has an entry for every axis of the tensor, so a 2x2 pooling of channels last is
/// `PoolWindows{{1, 2, 2, 1}}`. A mean is a window that covers whole axes. Padding is never
/// counted.
struct PoolWindows {
  Shape size;
  Shape stride = {};      ///< the size, if left out
  Shape pad_before = {};  ///< none, if left out
  Shape pad_after = {};
};

namespace detail::FAKEQUANT_ABI {

/// The windows of a row-major tensor. Trailing axes that they leave alone make a row.
template <class = void>
class WindowWalk {
 public:
  WindowWalk(const char* op, const Shape& shape, const PoolWindows& windows)
      : shape_(shape), pooled_(shape), windows_(windows) {
    Shape zeros = shape;
    for (int axis = 0; axis < shape.rank(); ++axis) zeros[axis] = 0;
    if (windows.stride.rank() == 0) windows_.stride = windows.size;
    if (windows.pad_before.rank() == 0) windows_.pad_before = zeros;
    if (windows.pad_after.rank() == 0) windows_.pad_after = zeros;
    const auto& [size, stride, before, after] = windows_;
    for (const Shape* part : {&size, &stride, &before, &after}) {
      if (part->rank() != shape.rank())
        fail(op, {"the windows of a ", shape, " tensor need ", shape.rank(), " axes, got ", *part});
    }
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (size[axis] < 1 || size[axis] > INT32_MAX || stride[axis] < 1)
        fail(op, {"windows need a size in [1, 2^31) and a stride of 1 or more, got ", size, " and ",
                  stride});
      if (std::min(before[axis], after[axis]) < 0 ||
          std::max(before[axis], after[axis]) >= size[axis])
        fail(op, {"the padding must be from 0 to less than the window's ", size, ", got ", before,
                  " and ", after});
      const std::int64_t spare = before[axis] + shape[axis] + after[axis] - size[axis];
      if (spare < 0 && shape[axis] > 0)
        fail(op, {"a ", size, " window does not fit a ", shape, " tensor"});
      pooled_[axis] = shape[axis] > 0 ? spare / stride[axis] + 1 : 0;
      if (size[axis] > 1 || stride[axis] > 1) axes_ = axis + 1;
    }
    for (int axis = axes_; axis < shape.rank(); ++axis) row_ *= shape[axis];
  }

  const Shape& pooled() const { return pooled_; }
  std::int64_t row() const { return row_; }

  /// Whether one window with no padding covers each image, with channels first or last.
  bool is_global() const {
    const auto covers = [&](int first, int end) {
      for (int axis = 0; axis < shape_.rank(); ++axis) {
        const std::int64_t wanted = axis >= first && axis < end ? shape_[axis] : 1;
        if (windows_.size[axis] != wanted ||
            windows_.pad_before[axis] + windows_.pad_after[axis] > 0)
          return false;
      }
      return true;
    };
    return covers(1, shape_.rank() - 1) || covers(2, shape_.rank());
  }

  /// Neighbouring windows of one size, along the last axis that has any.
  struct Line {
    std::int64_t output;         // where the first one's row of the output starts
    const std::int64_t* inputs;  // where its rows of the input start, in row-major order
    std::int64_t count;          // of those
    std::int64_t windows;
    std::int64_t step;  // in the input, from one window to the next
  };

  /// The most outputs of a line.
  std::int64_t longest_line() const { return row_ * (axes_ > 0 ? pooled_[axes_ - 1] : 1); }

  /// Calls `visit(line)` for all the windows, in order.
  template <class Visit>
  void for_each(Arena& arena, Visit visit) const {
    std::int64_t most = 1;
    for (int axis = 0; axis < axes_; ++axis) most *= std::min(windows_.size[axis], shape_[axis]);
    auto* inputs = arena.borrow<std::int64_t>(most);
    const Shape strides = row_major_strides(shape_);
    std::int64_t index[max_rank] = {};
    for (std::int64_t output = 0, end = pooled_.elements(); output < end;) {
      Line line{output, inputs, 1, 1, 0};
      inputs[0] = 0;
      for (int axis = axes_ - 1; axis >= 0; --axis) {
        const std::int64_t stride = windows_.stride[axis];
        const std::int64_t start = index[axis] * stride - windows_.pad_before[axis];
        const std::int64_t first = std::max<std::int64_t>(start, 0);
        const std::int64_t length = std::min(start + windows_.size[axis], shape_[axis]) - first;
        for (std::int64_t k = length - 1; k >= 0; --k) {
          for (std::int64_t i = 0; i < line.count; ++i)
            inputs[k * line.count + i] = inputs[i] + (first + k) * strides[axis];
        }
        line.count *= length;
        if (axis < axes_ - 1 || length < windows_.size[axis]) continue;
        line.windows += (shape_[axis] - start - length) / stride;
        line.step = line.windows > 1 ? stride * row_ : 0;
        index[axis] += line.windows - 1;
      }
      visit(line);
      output += line.windows * row_;
      for (int axis = axes_ - 1; axis >= 0 && ++index[axis] == pooled_[axis]; --axis)
        index[axis] = 0;
    }
  }

 private:
  Shape shape_;
  Shape pooled_;
  PoolWindows windows_;
  int axes_ = 0;
  std::int64_t row_ = 1;
};

}  // namespace detail::FAKEQUANT_ABI
}  // namespace fakequant
