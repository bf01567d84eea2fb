// Granularity: which elements share a scale. Every kind comes down to a block shape.
#pragma once

#include <cstdint>
#include <string>

#include "fakequant/core/bits.hpp"
#include "fakequant/core/shape.hpp"

namespace fakequant {

enum class GranularityKind { tensor, channel, token, group, block };

/// Made by `per_tensor`, `per_channel`, `per_token`, `per_group` and `per_block`.
struct Granularity {
  GranularityKind kind = GranularityKind::tensor;
  int axis = 0;  ///< of a channel or a group
  Shape block;   ///< the size of a group, or the extents of a block
};

inline bool operator==(const Granularity& a, const Granularity& b) {
  return a.kind == b.kind && a.axis == b.axis && a.block == b.block;
}
inline bool operator!=(const Granularity& a, const Granularity& b) { return !(a == b); }

FAKEQUANT_COLD inline std::string to_string(const Granularity& granularity) {
  switch (granularity.kind) {
    case GranularityKind::tensor:
      return "per_tensor()";
    case GranularityKind::channel:
      return detail::join({"per_channel(", granularity.axis, ")"});
    case GranularityKind::token:
      return "per_token()";
    case GranularityKind::group:
      return detail::join({"per_group(", granularity.axis, ", ", granularity.block[0], ")"});
    default:
      return detail::join({"per_block(", granularity.block, ")"});
  }
}

namespace detail {

/// The block extent of an axis that is never cut.
inline constexpr std::int64_t kWholeAxis = INT64_MAX;

/// Whether the groups have a given size, rather than following the tensor's axes.
inline bool has_block(const Granularity& granularity) {
  return granularity.kind == GranularityKind::group || granularity.kind == GranularityKind::block;
}

template <class = void>
FAKEQUANT_BOUNDARY const Granularity& check_granularity(const char* op,
                                                        const Granularity& granularity) {
  const GranularityKind kind = granularity.kind;
  if (kind < GranularityKind::tensor || kind > GranularityKind::block) {
    fail(op, {"unknown granularity ", static_cast<int>(kind)});
  }
  bool sized = !has_block(granularity) || granularity.block.rank() > 0;
  for (const std::int64_t extent : granularity.block) sized = sized && extent > 0;
  if (!sized) fail(op, {"group sizes must be positive, got ", granularity});
  return granularity;
}
FAKEQUANT_PREBUILT(check_granularity<>);

/// The extent of one group along each axis of a tensor of this shape.
template <class = void>
FAKEQUANT_BOUNDARY Shape block_shape(const char* op, const Granularity& granularity,
                                     const Shape& shape) {
  const int rank = shape.rank();
  const GranularityKind kind = granularity.kind;
  Shape block = shape;
  const bool spans_others = kind == GranularityKind::tensor || kind == GranularityKind::channel;
  for (int i = 0; i < rank; ++i) block[i] = spans_others ? kWholeAxis : 1;
  if (kind == GranularityKind::tensor) return block;

  int axis = granularity.axis;
  if (kind == GranularityKind::token) axis = -1;
  if (kind == GranularityKind::block) axis = -granularity.block.rank();
  if (axis < -rank || axis >= rank) {
    fail(op, {granularity, " names an axis that a ", shape, " tensor lacks"});
  }
  if (axis < 0) axis += rank;
  if (kind == GranularityKind::block) {
    for (const std::int64_t extent : granularity.block) block[axis++] = extent;
  } else if (kind == GranularityKind::group) {
    block[axis] = granularity.block[0];
  } else {
    block[axis] = kind == GranularityKind::channel ? 1 : kWholeAxis;
  }
  return block;
}
FAKEQUANT_PREBUILT(block_shape<>);

FAKEQUANT_INLINE Shape count_blocks(const Shape& shape, const Shape& block) {
  Shape grid = shape;
  for (int i = 0; i < shape.rank(); ++i) {
    grid[i] = block[i] == kWholeAxis ? 1 : divide_up(shape[i], block[i]);
  }
  return grid;
}

/// Grids of one rank must be equal. Across ranks, axes of extent 1 do not count.
template <class = void>
FAKEQUANT_BOUNDARY bool same_grid(const Shape& a, const Shape& b) {
  if (a.rank() == b.rank()) return a == b;
  const auto squeezed = [](const Shape& grid) {
    Shape kept;
    for (const std::int64_t extent : grid) {
      if (extent != 1) kept.push_back(extent);
    }
    return kept;
  };
  return squeezed(a) == squeezed(b);
}
FAKEQUANT_PREBUILT(same_grid<>);

}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// One scale.
inline Granularity per_tensor() { return {}; }

/// One scale for each index along `axis`.
inline Granularity per_channel(int axis) { return {GranularityKind::channel, axis, {}}; }

/// One scale for each run along the last axis.
inline Granularity per_token() { return {GranularityKind::token, 0, {}}; }

/// One scale for every `size` neighbours along `axis`. The last group may be short.
inline Granularity per_group(int axis, std::int64_t size) {
  return detail::check_granularity("per_group", {GranularityKind::group, axis, {size}});
}

/// One scale for each block of these extents, over the last axes. The last blocks may be short.
inline Granularity per_block(const Shape& extents) {
  return detail::check_granularity("per_block", {GranularityKind::block, 0, extents});
}

/// How many groups lie along each axis of a tensor. Parameters are row-major over this grid.
inline Shape grid_shape(const Granularity& granularity, const Shape& tensor) {
  constexpr const char* kOp = "grid_shape";
  detail::check_granularity(kOp, granularity);
  detail::check_shape(kOp, tensor);
  return detail::count_blocks(tensor, detail::block_shape(kOp, granularity, tensor));
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
