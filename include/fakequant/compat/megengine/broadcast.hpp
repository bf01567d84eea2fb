// From MegEngine's broadcast parameters to a granularity, steps and zero points.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/ops/learned.hpp"

namespace fakequant::detail {

/// Under `megengine_tqt`, `scale` holds log2 of the step. The zero point may be left out.
struct BroadcastParams {
  Convention convention;
  IntFormat range;
  AnyView scale;
  AnyView zero_point = {};
  Shape tensor = {};

  BroadcastParams against(const Layout& x) const {
    return {convention, range, scale, zero_point, x.shape};
  }
};

inline namespace FAKEQUANT_ABI {

/// The extents of `shape` under those of `whole`, aligned at the last axis.
inline Shape broadcast_extents(const char* op, const char* name, const Shape& shape,
                               const Shape& whole) {
  Shape extents = whole;
  const int added = whole.rank() - shape.rank();
  bool fits = added >= 0 || shape.elements() == 1;
  for (int axis = 0; axis < whole.rank(); ++axis) {
    extents[axis] = axis < added ? 1 : shape[axis - added];
    fits = fits && (extents[axis] == 1 || extents[axis] == whole[axis]);
  }
  if (!fits)
    fail(op, {"a ", to_string(shape), " ", name, " cannot be broadcast to ", to_string(whole)});
  return extents;
}

/// 2^x for x in [-126, 127], as a series. Unlike libm's, it is the same everywhere.
inline double portable_exp2(double x) {
  using V = One<double>;
  const V whole = round_half_even(V(x));
  const V rest = (V(x) - whole) * V(kLn2);
  V series(1);
  for (int k = 15; k >= 1; --k) series = V(1) + series * rest / V(k);
  return (series * V(power_of_two<double>(static_cast<int>(whole.value)))).value;
}

}  // namespace FAKEQUANT_ABI

template <>
struct Learned<BroadcastParams> {
  FAKEQUANT_INLINE static Scheme scheme(const char* op, const BroadcastParams& params) {
    if (!params.scale.layout().given) fail(op, {"the scale is missing"});
    Shape block = broadcast_extents(op, "scale", params.scale.shape(), params.tensor);
    for (int axis = 0; axis < block.rank(); ++axis) {
      block[axis] = block[axis] == 1 ? std::max<std::int64_t>(params.tensor[axis], 1) : 1;
    }
    const Granularity granularity =
        params.scale.layout().size() == 1 ? per_tensor() : per_block(block);
    return {params.range,   granularity,         Symmetry::affine,
            ScaleRule::fit, Rounding::half_away, params.convention};
  }

  static const AnyView& lead(const BroadcastParams& params) { return params.scale; }

  template <class T>
  static Mapped<T> map(const RawReader<T>& reader, const Scheme& scheme,
                       const BroadcastParams& params) {
    const T* scale = reader.read(params.scale, "scales");
    if (params.convention == Convention::megengine_tqt) {
      T* steps = reader.room();
      for (std::int64_t i = 0; i < reader.groups(); ++i) {
        steps[i] = static_cast<T>(portable_exp2(std::clamp<double>(scale[i], -126, 127)));
      }
      scale = steps;
    }
    check_scales(reader.op(), scheme, scale, reader.groups(), 1);
    return {scale, zero_points(reader, params)};
  }

 private:
  /// A copy, broadcast to the shape of the scale.
  template <class T>
  static const T* zero_points(const RawReader<T>& reader, const BroadcastParams& params) {
    Layout spread = params.zero_point.layout();
    T* copy = reader.constant(0);
    if (spread.size() == 0) return copy;
    const Shape& grid = params.scale.shape();
    const Shape extents = broadcast_extents(reader.op(), "zero point", spread.shape, grid);
    Shape strides = extents;
    for (int axis = 0; axis < grid.rank(); ++axis) {
      strides[axis] =
          extents[axis] == 1 ? 0 : spread.strides[axis - grid.rank() + spread.shape.rank()];
    }
    spread.shape = grid;
    spread.strides = strides;
    std::copy_n(read_values<T>(spread, reader.arena()), reader.groups(), copy);
    return reader.finite(copy, reader.groups(), "zero points");
  }
};

}  // namespace fakequant::detail
