// Extents, strides and coordinates, without allocation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <string>
#include <type_traits>
#include <utility>

#include "fakequant/core/error.hpp"

namespace fakequant {

/// The most axes that a tensor may have.
inline constexpr int max_rank = 8;

namespace detail {

/// Lets one braced list mix integer types.
struct Extent {
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  constexpr Extent(Integer extent) : value(static_cast<std::int64_t>(extent)) {}
  std::int64_t value;
};

template <class Range>
using RangeElement =
    std::decay_t<decltype(std::declval<const Range&>()[std::size(std::declval<const Range&>())])>;

}  // namespace detail

/// One integer for each axis.
class Shape {
 public:
  Shape() = default;

  FAKEQUANT_TAGGED FAKEQUANT_NOINLINE Shape(std::initializer_list<detail::Extent> extents) {
    for (const detail::Extent& extent : extents) push_back(extent.value);
  }

  /// From any container of integers, Eigen's `dimensions()` included.
  template <class Range, std::enable_if_t<std::is_integral_v<detail::RangeElement<Range>>, int> = 0>
  FAKEQUANT_INLINE Shape(const Range& extents) {
    const auto rank = static_cast<std::size_t>(std::size(extents));
    for (std::size_t axis = 0; axis < rank; ++axis) {
      push_back(static_cast<std::int64_t>(extents[axis]));
    }
  }

  FAKEQUANT_TAGGED void push_back(std::int64_t extent) {
    if (rank_ == max_rank) refuse_more_axes();
    extents_[rank_++] = extent;
  }

  int rank() const { return rank_; }
  std::int64_t operator[](int axis) const { return extents_[axis]; }
  std::int64_t& operator[](int axis) { return extents_[axis]; }
  const std::int64_t* begin() const { return extents_; }
  const std::int64_t* end() const { return extents_ + rank_; }

  /// The product of the extents.
  std::int64_t elements() const {
    std::uint64_t product = 1;
    for (const std::int64_t extent : *this) product *= static_cast<std::uint64_t>(extent);
    return static_cast<std::int64_t>(product);
  }

  friend bool operator==(const Shape& a, const Shape& b) {
    if (a.rank_ != b.rank_) return false;
    for (int axis = 0; axis < a.rank_; ++axis) {
      if (a[axis] != b[axis]) return false;
    }
    return true;
  }
  friend bool operator!=(const Shape& a, const Shape& b) { return !(a == b); }

 private:
  [[noreturn]] FAKEQUANT_TAGGED FAKEQUANT_COLD static void refuse_more_axes() {
    detail::fail("Shape", {"a tensor may have at most ", max_rank, " axes"});
  }

  std::int64_t extents_[max_rank] = {};
  int rank_ = 0;
};

/// "4x6", or "scalar" for no axes.
FAKEQUANT_COLD inline std::string to_string(const Shape& shape) {
  std::string text;
  for (const std::int64_t extent : shape) text += detail::join({text.empty() ? "" : "x", extent});
  return text.empty() ? "scalar" : text;
}

namespace detail {

template <class = void>
FAKEQUANT_BOUNDARY Shape row_major_strides(const Shape& shape, std::int64_t innermost = 1) {
  Shape strides = shape;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = innermost;
    innermost *= shape[axis];
  }
  return strides;
}
FAKEQUANT_PREBUILT(row_major_strides<>);

/// Where row i starts in a lower triangle that is stored row by row, with its diagonal.
constexpr std::int64_t triangle_row(std::int64_t i) { return i * (i + 1) / 2; }

/// The axes in the order of a row-major traversal.
FAKEQUANT_TAGGED inline Shape index_order(int rank) {
  Shape order;
  for (int axis = 0; axis < rank; ++axis) order.push_back(axis);
  return order;
}

/// Refuses negative extents, and shapes of more than 2^56 elements.
template <class = void>
FAKEQUANT_BOUNDARY const Shape& check_shape(const char* op, const Shape& shape) {
  double elements = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0) fail(op, {"extents cannot be negative, got ", shape});
    if (extent > 0) elements *= static_cast<double>(extent);
  }
  if (elements > 0x1p56) fail(op, {"a ", shape, " tensor has more than 2^56 elements"});
  return shape;
}
FAKEQUANT_PREBUILT(check_shape<>);

}  // namespace detail
}  // namespace fakequant
