// From MegEngine's broadcast parameters to a granularity, steps and zero points.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/functional/shapes.hpp"
#include "fakequant/ops/fake_quant.hpp"
#include "fakequant/ops/learned_call.hpp"

namespace fakequant::detail {

/// Under `megengine_tqt`, `scale` holds log2 of the step. The zero point may be left out.
struct BroadcastParams {
  Convention convention;
  IntFormat range;
  AnyView scale;
  AnyView zero_point = {};
};

namespace FAKEQUANT_ABI {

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
  if (!fits) fail(op, {"a ", shape, " ", name, " cannot be broadcast to ", whole});
  return extents;
}

inline Scheme megengine_scheme(const char* op, const BroadcastParams& params, const Shape& tensor) {
  if (!params.scale.layout().given) fail(op, {"the scale is missing"});
  Shape block = broadcast_extents(op, "scale", params.scale.shape(), tensor);
  for (int axis = 0; axis < block.rank(); ++axis) {
    block[axis] = block[axis] == 1 ? std::max<std::int64_t>(tensor[axis], 1) : 1;
  }
  const Granularity granularity =
      params.scale.layout().size() == 1 ? per_tensor() : per_block(block);
  return {params.range,   granularity,         Symmetry::affine,
          ScaleRule::fit, Rounding::half_away, params.convention};
}

/// A call with its steps and zero points read and checked.
template <class T>
struct MegEngineCall : LearnedCall<T> {
  const T* steps;
  GroupOperands<T> group;

  MegEngineCall(const char* op, const Layout& x, const BroadcastParams& params,
                const Options& options)
      : MegEngineCall(op, x, params, megengine_scheme(op, params, x.shape), options) {}

 private:
  MegEngineCall(const char* op, const Layout& x, const BroadcastParams& params,
                const Scheme& scheme, const Options& options)
      : LearnedCall<T>(op, x, scheme.granularity, options),
        steps(read_steps({*this, params.scale}, params, scheme)),
        group(this->params(scheme, steps, read_zero_points({*this, params.scale}, params))) {}

  static const T* read_steps(const RawReader<T>& reader, const BroadcastParams& params,
                             const Scheme& scheme) {
    const T* scale = reader.read_finite(params.scale, "scales");
    if (params.convention == Convention::megengine_tqt) {
      T* powers = reader.room();
      for (std::int64_t i = 0; i < reader.groups(); ++i) {
        powers[i] = static_cast<T>(portable_exp2(One<double>(scale[i])).value);
      }
      scale = powers;
    }
    check_scales(reader.op(), scheme, scale, reader.groups(), 1);
    return scale;
  }

  /// A copy, broadcast to the shape of the scale; or null.
  static const T* read_zero_points(const RawReader<T>& reader, const BroadcastParams& params) {
    const Layout& given = params.zero_point;
    if (given.size() == 0) return nullptr;
    broadcast_extents(reader.op(), "zero point", given.shape, params.scale.shape());
    T* copy = reader.room();
    std::copy_n(read_values<T>(stretched(given, params.scale.shape()), reader.arena()),
                reader.groups(), copy);
    return check_finite(reader.op(), copy, reader.groups(), "zero points");
  }
};

}  // namespace FAKEQUANT_ABI

template <class T>
FAKEQUANT_BOUNDARY void megengine_forward(const char* op, const Layout& x,
                                          const BroadcastParams& params, const Layout& y,
                                          const Options& options) {
  MegEngineCall<T> call(op, x, params, options);
  // TQT keeps the sign of a zero, unless zero is an end of the range and takes its place.
  if (params.range.qmin == 0 || params.range.qmax == 0) call.group.levels.adds_zero_point = true;
  call.run_forward(call.group, call.output(y, "y"), Overflow::infinite);
}
FAKEQUANT_PREBUILT_OP(megengine_forward);

}  // namespace fakequant::detail
