// The groups of a tensor one after another, each with its elements in row-major order.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/formulas/scale.hpp"
#include "fakequant/kernels/operand.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// The extents of a group that no end of the tensor cuts short.
inline Shape whole_group(const Shape& shape, Shape block) {
  for (int axis = 0; axis < shape.rank(); ++axis) block[axis] = std::min(block[axis], shape[axis]);
  return block;
}

template <class T>
class GroupReader {
 public:
  /// `importance` is empty, or repeats along the elements in whole rows.
  GroupReader(const Layout& x, const Shape& block, Span<const float> importance,
              std::int64_t first_group, Arena& arena)
      : x_(x),
        block_(whole_group(x.shape, block)),
        strides_(row_major_strides(x.shape)),
        origin_(x.shape),
        importance_(importance),
        arena_(arena) {
    input_.open(x, index_order(x.shape.rank()), kWindow);
    is_direct_ = input_.is_direct();
    bool is_cut = false;
    for (int axis = x.shape.rank() - 1; axis >= 0; --axis) {
      const std::int64_t groups = divide_up(x.shape[axis], block_[axis]);
      origin_[axis] = first_group % groups * block_[axis];
      first_group /= groups;
      reads_ahead_ = reads_ahead_ && (!is_cut || block_[axis] == 1);
      is_cut = is_cut || groups > 1;
    }
    if (reads_ahead_) input_.continue_to(x.size());
  }

  /// Writes the next group's elements, and any importances, `stride` apart. It returns how many.
  std::int64_t read(float* values, float* weights, std::int64_t stride) {
    const int last = block_.rank() - 1;
    const auto extent = [&](int axis) {
      return std::min(block_[axis], x_.shape[axis] - origin_[axis]);
    };
    std::int64_t position = 0;
    for (int axis = 0; axis <= last; ++axis) position += origin_[axis] * strides_[axis];
    const std::int64_t length = last < 0 ? 1 : extent(last);
    std::int64_t index[max_rank] = {};
    std::int64_t count = 0;
    for (int axis = 0; axis >= 0; count += length) {
      copy_run(position, length, values + count * stride, weights + count * stride, stride);
      for (axis = last - 1; axis >= 0 && ++index[axis] == extent(axis); index[axis--] = 0)
        position -= (index[axis] - 1) * strides_[axis];
      if (axis >= 0) position += strides_[axis];
    }
    for (int axis = last; axis >= 0 && (origin_[axis] += block_[axis]) >= x_.shape[axis]; --axis)
      origin_[axis] = 0;
    return count;
  }

 private:
  static constexpr std::int64_t kWindow = 4096;

  FAKEQUANT_INLINE void copy_run(std::int64_t position, std::int64_t length, float* values,
                                 float* weights, std::int64_t stride) {
    for (std::int64_t done = 0; done < length; done += kWindow) {
      const std::int64_t count = std::min(kWindow, length - done);
      const T* from = is_direct_ ? static_cast<const T*>(x_.data) + position + done
                                 : staged(position + done, count);
      for (std::int64_t i = 0; i < count; ++i) values[(done + i) * stride] = range_end(from[i]);
    }
    if (importance_.empty()) return;
    const float* from =
        importance_.data() + static_cast<std::size_t>(position) % importance_.size();
    for (std::int64_t i = 0; i < length; ++i) weights[i * stride] = from[i];
  }

  const T* staged(std::int64_t position, std::int64_t count) {
    if (position < begin_ || position + count > end_) {
      begin_ = position;
      end_ = std::min(x_.size(), position + (reads_ahead_ ? kWindow : count));
      window_ = input_.read(begin_, end_ - begin_, arena_);
    }
    return window_ + (position - begin_);
  }

  const Layout& x_;
  Shape block_;
  Shape strides_;
  Shape origin_;  // of the next group
  Span<const float> importance_;
  Arena& arena_;
  Operand<T> input_;
  bool is_direct_;
  bool reads_ahead_ = true;  // whether each group starts where the one before it ends
  const T* window_ = nullptr;
  std::int64_t begin_ = 0;
  std::int64_t end_ = 0;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
