// Finding a tensor's elements by their position in a traversal.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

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
  std::int64_t inner_stride() const { return stride_[rank_ - 1]; }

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

  enum class Way { gather, scatter };

  /// Copies positions [first, first + count) between the tensor and a dense buffer.
  FAKEQUANT_NOINLINE void copy(Way direction, void* tensor, int bytes, std::int64_t first,
                               std::int64_t count, void* buffer) const {
    for_each_run(first, count, [&](std::int64_t done, std::int64_t offset, std::int64_t length) {
      Cursor from{static_cast<char*>(tensor) + offset * bytes, inner_stride() * bytes};
      Cursor to{static_cast<char*>(buffer) + done * bytes, bytes};
      if (direction == Way::scatter) std::swap(from, to);
      if (from.step == to.step) {
        std::memcpy(to.start, from.start, static_cast<std::size_t>(length * bytes));
      } else if (bytes == 4) {
        copy_each<4>(from, to, length);
      } else if (bytes == 2) {
        copy_each<2>(from, to, length);
      } else if (bytes == 8) {
        copy_each<8>(from, to, length);
      } else {
        copy_each<1>(from, to, length);
      }
    });
  }

 private:
  struct Cursor {
    char* start;
    std::int64_t step;
  };

  template <std::size_t Bytes>
  static void copy_each(Cursor from, Cursor to, std::int64_t count) {
    for (std::int64_t i = 0; i < count; ++i) {
      std::memcpy(to.start + i * to.step, from.start + i * from.step, Bytes);
    }
  }

  int rank_;
  std::int64_t extent_[max_rank];
  std::int64_t stride_[max_rank];
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
