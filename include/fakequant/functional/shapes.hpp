// The shapes of the functional ops: broadcasting, concatenation and scratch tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "fakequant/core/arena.hpp"
#include "fakequant/core/overlap.hpp"
#include "fakequant/scheme/granularity.hpp"

namespace fakequant::detail {

/// An argument that is a braced list or any contiguous container, for the length of the call.
template <class T>
struct List : Span<const T> {
  using Span<const T>::Span;
  List(const std::initializer_list<T>& items) : Span<const T>(items.begin(), items.size()) {}
};

namespace FAKEQUANT_ABI {

/// NumPy's rule: axes are matched from the last, and an extent of 1 is repeated.
inline Shape broadcast_shape(const char* op, const Layout& a, const Layout& b) {
  if (!a.given || !b.given) fail(op, {"an operand is missing"});
  const bool a_leads = a.shape.rank() >= b.shape.rank();
  Shape shape = a_leads ? a.shape : b.shape;
  int axis = std::abs(a.shape.rank() - b.shape.rank());
  for (const std::int64_t extent : a_leads ? b.shape : a.shape) {
    if (shape[axis] == 1) shape[axis] = extent;
    if (extent != 1 && extent != shape[axis]) {
      fail(op, {"cannot broadcast a ", a.shape, " with a ", b.shape, " tensor"});
    }
    ++axis;
  }
  return check_shape(op, shape);
}

/// The tensor, repeated to fill a shape that it broadcasts to.
inline Layout stretched(const Layout& tensor, const Shape& shape) {
  Layout result = tensor;
  result.shape = result.strides = shape;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const int own = axis - (shape.rank() - tensor.shape.rank());
    result.strides[axis] = own < 0 || tensor.shape[own] == 1 ? 0 : tensor.strides[own];
  }
  return result;
}

/// One group for each element of an operand that is broadcast to `shape`.
inline Granularity repeats_of(const Shape& operand, const Shape& shape) {
  Shape block = shape;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const int own = axis - (shape.rank() - operand.rank());
    block[axis] = own < 0 || operand[own] == 1 ? kWholeAxis : 1;
  }
  return per_block(block);
}

/// Tensors laid end to end along one axis.
class Concatenation {
 public:
  /// `shape_of(part)` gives the shape of each of the parts.
  template <class Parts, class ShapeOf>
  Concatenation(const char* op, const Parts& parts, int axis, ShapeOf shape_of) {
    if (parts.empty()) fail(op, {"needs at least one tensor"});
    const Shape first = shape_of(parts[0]);
    if (axis < -first.rank() || axis >= first.rank()) {
      fail(op, {"a ", first, " tensor has no axis ", axis});
    }
    axis_ = axis < 0 ? axis + first.rank() : axis;
    shape_ = first;
    for (std::size_t i = 1; i < parts.size(); ++i) {
      const Shape part = shape_of(parts[i]);
      Shape across = part;
      across[axis_] = first[axis_];
      if (across != first) {
        fail(op, {"cannot join a ", first, " and a ", part, " tensor along axis ", axis});
      }
      shape_[axis_] += part[axis_];
      check_shape(op, shape_);
    }
  }

  const Shape& shape() const { return shape_; }
  int axis() const { return axis_; }

  /// The place in `whole` of a part that starts at `offset` along the axis.
  Layout slice(Layout whole, std::int64_t offset, const Shape& part) const {
    whole.shape = part;
    if (whole.size() > 0) {
      whole.data =
          static_cast<char*>(whole.data) + offset * whole.strides[axis_] * info(whole.type).bytes;
    }
    return whole;
  }

 private:
  Shape shape_;
  int axis_;
};

inline void check_shape_is(const char* op, const Layout& tensor, const char* name,
                           const Shape& shape) {
  if (!tensor.given) fail(op, {name, " is missing"});
  if (tensor.shape != shape) {
    fail(op, {name, " must have the shape ", shape, ", got ", tensor.shape});
  }
}

/// Dense scratch memory with the shape of `tensor`, and its order of axes.
template <class T>
View<T> scratch_like(const Layout& tensor, Arena& arena) {
  return View<T>(arena.borrow<T>(tensor.size()), tensor.shape, dense_strides_like(tensor));
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
