// Paddle's ops whose threshold is the largest magnitude of this call's tensor.
#pragma once

#include <cstddef>
#include <vector>

#include "fakequant/compat/paddle/call.hpp"

namespace fakequant {
namespace compat::paddle {

template <class Tensor>
struct AbsMaxResult {
  Tensor out;
  std::vector<detail::ComputeOf<Tensor>> out_scale;
};

}  // namespace compat::paddle

namespace detail {

struct PaddleAbsMaxOp {
  const char* name;
  bool channel_wise;
  PaddleOutput output;

  FAKEQUANT_INLINE Granularity granularity(const compat::paddle::Attributes& attributes) const {
    return channel_wise ? per_channel(attributes.quant_axis) : per_tensor();
  }
};

FAKEQUANT_TAGGED inline bool reads_out_scale(const PaddleAbsMaxOp& op,
                                             const compat::paddle::Attributes& attributes) {
  return attributes.is_test && op.channel_wise && op.output == PaddleOutput::levels;
}

template <class T>
FAKEQUANT_BOUNDARY void paddle_abs_max(const PaddleAbsMaxOp& op, const Layout& x, const Layout& out,
                                       const Layout& out_scale,
                                       const compat::paddle::Attributes& attributes,
                                       const Options& options) {
  const PaddleLevels levels = paddle_levels(op.name, attributes);
  PaddleCall<T> call(op.name, x, op.granularity(attributes), out, options);
  if (!is_real(out_scale.type))
    fail(op.name, {"scales must be real, got ", info(out_scale.type).name});
  if (reads_out_scale(op, attributes)) {
    return call.quantize(call.group_values(out_scale, "scales"), levels, op.output);
  }
  call.group_output(out_scale, "scales");
  const T* thresholds = call.abs_max();
  call.quantize(thresholds, levels, op.output);
  write_values(thresholds, out_scale, call.arena());
}
FAKEQUANT_PREBUILT_OP(paddle_abs_max);

template <class X>
FAKEQUANT_TAGGED compat::paddle::AbsMaxResult<Owning<X>> paddle_abs_max_like(
    const PaddleAbsMaxOp& op, const X& x, const compat::paddle::Attributes& attributes,
    const Options& options) {
  if (reads_out_scale(op, attributes)) fail(op.name, {"is_test needs the scales, in out_scale"});
  const AnyView input(x);
  const Shape grid = grid_shape(op.granularity(attributes), input.shape());
  compat::paddle::AbsMaxResult<Owning<X>> result{make_like<X>(input.shape()), {}};
  result.out_scale.resize(static_cast<std::size_t>(grid.elements()));
  paddle_abs_max<RealOf<X>>(op, input, Layout(result.out), Layout(result.out_scale), attributes,
                            options);
  return result;
}

}  // namespace detail

namespace compat::paddle {
inline namespace FAKEQUANT_ABI {

/// Each op has a form that fills `out` and `out_scale`, and one that returns new arrays.
#define FAKEQUANT_PADDLE_OP(name, channel_wise, output)                                            \
  template <class X>                                                                               \
  void name(const X& x, const AnyOutput& out, const AnyOutput& out_scale,                          \
            const Attributes& attributes = {}, const Options& options = {}) {                      \
    detail::paddle_abs_max<detail::RealOf<X>>({#name, channel_wise, detail::PaddleOutput::output}, \
                                              AnyView(x), out, out_scale, attributes, options);    \
  }                                                                                                \
  template <class X>                                                                               \
  AbsMaxResult<detail::Owning<X>> name(const X& x, const Attributes& attributes = {},              \
                                       const Options& options = {}) {                              \
    return detail::paddle_abs_max_like({#name, channel_wise, detail::PaddleOutput::output}, x,     \
                                       attributes, options);                                       \
  }

/// Writes the levels, and the threshold if `out_scale` is given.
FAKEQUANT_PADDLE_OP(fake_quantize_abs_max, false, levels)
/// Writes the values of the levels, and the threshold if `out_scale` is given.
FAKEQUANT_PADDLE_OP(fake_quantize_dequantize_abs_max, false, values)
/// Writes the levels, and each channel's threshold. With `is_test` it reads `out_scale` instead.
FAKEQUANT_PADDLE_OP(fake_channel_wise_quantize_abs_max, true, levels)
/// Writes the values of the levels, and each channel's threshold if `out_scale` is given.
FAKEQUANT_PADDLE_OP(fake_channel_wise_quantize_dequantize_abs_max, true, values)
#undef FAKEQUANT_PADDLE_OP

}  // namespace FAKEQUANT_ABI
}  // namespace compat::paddle
}  // namespace fakequant
