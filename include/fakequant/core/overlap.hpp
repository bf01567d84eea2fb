// How a tensor lies in memory, and whether two share any.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <numeric>

#include "fakequant/core/any_view.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// The axes longer than one, by falling size of stride. Broadcast axes come first.
FAKEQUANT_NOINLINE inline Shape memory_order(const Layout& tensor) {
  const auto weight = [&](std::int64_t axis) {
    return static_cast<std::uint64_t>(std::abs(tensor.strides[static_cast<int>(axis)])) - 1;
  };
  Shape order;
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    int at = order.rank();
    order.push_back(axis);
    for (; at > 0 && weight(order[at - 1]) < weight(axis); --at) order[at] = order[at - 1];
    order[at] = axis;
  }
  return order;
}

/// The strides of a dense tensor that has this one's shape and order of axes.
inline Shape dense_strides_like(const Layout& tensor) {
  const Shape order = memory_order(tensor);
  Shape strides = row_major_strides(tensor.shape);
  std::int64_t stride = 1;
  for (int i = order.rank() - 1; i >= 0; --i) {
    strides[static_cast<int>(order[i])] = stride;
    stride *= tensor.shape[static_cast<int>(order[i])];
  }
  return strides;
}

/// Whether each of `count` axes steps over all that come after it. `axis_at(i)` gives the i-th.
template <class AxisAt>
FAKEQUANT_INLINE bool axes_nest(const Layout& tensor, int count, AxisAt axis_at) {
  std::int64_t reach = 0;
  for (int i = count - 1; i >= 0; --i) {
    const int axis = axis_at(i);
    const std::int64_t stride = std::abs(tensor.strides[axis]);
    if (stride <= reach) return false;
    reach += stride * (tensor.shape[axis] - 1);
  }
  return true;
}

/// True unless the axes nest in some order, as those of a slice or transpose do. Most tensors are
/// row-major, and need no sorting.
inline bool may_overlap_itself(const Layout& tensor) {
  if (axes_nest(tensor, tensor.shape.rank(), [](int i) { return i; })) return false;
  const Shape order = memory_order(tensor);
  return !axes_nest(tensor, order.rank(), [&](int i) { return static_cast<int>(order[i]); });
}

struct ByteRange {
  std::intptr_t begin;
  std::intptr_t end;
};

inline ByteRange byte_range(const Layout& tensor) {
  const int bytes = info(tensor.type).bytes;
  const auto start = reinterpret_cast<std::intptr_t>(tensor.data);
  ByteRange range{start, start + bytes};
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    const std::int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * bytes;
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

FAKEQUANT_NOINLINE inline bool same_geometry(const Layout& a, const Layout& b) {
  if (a.shape != b.shape || info(a.type).bytes != info(b.type).bytes) return false;
  for (int axis = 0; axis < a.shape.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

/// Whether `distance` separates two elements of a tensor that does not overlap itself.
// NOLINTNEXTLINE(misc-no-recursion)
FAKEQUANT_COLD inline bool spans(const Layout& tensor, const Shape& order, int from,
                                 std::int64_t distance) {
  if (from == order.rank()) return distance == 0;
  const int axis = static_cast<int>(order[from]);
  const std::int64_t stride = std::abs(tensor.strides[axis]);
  const std::int64_t below = distance / stride;
  for (std::int64_t steps = below; steps <= below + 1 && steps < tensor.shape[axis]; ++steps) {
    if (spans(tensor, order, from + 1, std::abs(distance - steps * stride))) return true;
  }
  return false;
}

/// For tensors whose byte ranges meet. It is exact if they have the same shape and strides, as two
/// blocks of a matrix do. For others it may answer true wrongly.
FAKEQUANT_COLD inline bool interleaving_collides(const Layout& a, const Layout& b) {
  const std::int64_t bytes = info(a.type).bytes;
  const std::int64_t gap =
      std::abs(reinterpret_cast<std::intptr_t>(a.data) - reinterpret_cast<std::intptr_t>(b.data));
  if (info(b.type).bytes != bytes || gap % bytes != 0) return true;
  if (same_geometry(a, b) && !may_overlap_itself(a)) {
    return spans(a, memory_order(a), 0, gap / bytes);
  }
  std::int64_t lattice = 0;
  for (const Layout* tensor : {&a, &b}) {
    for (const std::int64_t axis : memory_order(*tensor)) {
      lattice = std::gcd(lattice, tensor->strides[static_cast<int>(axis)]);
    }
  }
  return lattice == 0 || gap / bytes % lattice == 0;
}

inline bool may_overlap(const Layout& a, const Layout& b) {
  if (a.size() == 0 || b.size() == 0) return false;
  const ByteRange first = byte_range(a);
  const ByteRange second = byte_range(b);
  return first.begin < second.end && second.begin < first.end && interleaving_collides(a, b);
}

inline bool same_elements(const Layout& a, const Layout& b) {
  return a.data == b.data && same_geometry(a, b);
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
