// Learned step size quantization (Esser et al., 2020), and LSQ+ with a learned zero point.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "fakequant/ops/learned.hpp"

namespace fakequant {

/// The step in use is max(|scale|, the scheme's least scale). The zero point in use is rounded and
/// clamped to the format. Gradients pass straight through the floor, the rounding and the clamp.
struct LsqParams {
  Scheme scheme;
  AnyView scale;
  AnyView zero_point = {};  ///< for LSQ+, with an affine scheme
  /// Multiplies both parameter gradients. By default 1 / sqrt(group size * highest level).
  std::optional<double> gradient_scale = {};
};

struct LsqGradientBuffers {
  Gradient x = {};
  Gradient scale = {};
  Gradient zero_point = {};
};

template <class Tensor>
struct LsqGradients {
  Tensor x;
  std::vector<detail::ComputeOf<Tensor>> scale;
  std::vector<detail::ComputeOf<Tensor>> zero_point;
};

namespace detail {

template <>
struct Learned<LsqParams> {
  FAKEQUANT_INLINE static const Scheme& scheme(const char* op, const LsqParams& params) {
    if (params.zero_point.layout().size() > 0 && !has_zero_point(params.scheme)) {
      fail(op, {"'", params.scheme, "' has no zero point to learn"});
    }
    return check_learnable(op, params.scheme);
  }

  static const AnyView& lead(const LsqParams& params) { return params.scale; }

  template <class T>
  static Mapped<T> map(const RawReader<T>& reader, const Scheme& scheme, const LsqParams& params) {
    const T* scale = reader.read(params.scale, "scales", LsqStep{least_scale(scheme)});
    if (params.zero_point.layout().size() == 0) {
      return {scale, reader.constant(static_cast<T>(fixed_zero_point(scheme)))};
    }
    const LsqZeroPoint<T> in_range{static_cast<T>(scheme.format.lowest()),
                                   static_cast<T>(scheme.format.highest())};
    return {scale, reader.read(params.zero_point, "zero points", in_range)};
  }
};

inline namespace FAKEQUANT_ABI {

inline double check_gradient_scale(const char* op, double factor) {
  if (!is_finite(factor)) fail(op, {"the gradient scale must be finite, got ", factor});
  return factor;
}

inline double lsq_gradient_scale(const char* op, const LsqParams& params, const Shape& whole,
                                 const Shape& block) {
  if (params.gradient_scale) return check_gradient_scale(op, *params.gradient_scale);
  std::int64_t size = 1;
  for (int axis = 0; axis < whole.rank(); ++axis) size *= std::min(whole[axis], block[axis]);
  const double steps =
      params.scheme.format.highest() - static_cast<double>(default_zero_point(params.scheme));
  return (One<double>(1) / One<double>(exact::square_root(
                               std::max(1.0, static_cast<double>(size) * std::max(steps, 1.0)))))
      .value;
}

template <class T>
void lsq_backward_op(const Layout& dy, const Layout& x, const LsqParams& params,
                     const LsqGradientBuffers& gradients, const Options& options) {
  LearnedCall<T, LsqParams> learned("lsq_backward", x, params, options);
  const LsqBackward<T> formula(learned.quantizer());
  const double factor =
      lsq_gradient_scale(learned.call.op(), params, options.shard ? options.shard->whole : x.shape,
                         learned.call.block());
  learned.backward(dy, gradients.x);
  learned.gradient(gradients.scale, "scale gradients", params.scale);
  learned.gradient(gradients.zero_point, "zero point gradients", params.zero_point);
  const T* raw = read_values<T>(params.scale.layout(), learned.call.arena());

  const Results results =
      learned.call.run(formula, gradients.zero_point.layout().size() > 0 ? 2 : 1);
  learned.write(gradients.scale, [&](std::int64_t i) {
    return lsq_step_gradient(results.sums[0][i], One<double>(raw[i]), factor);
  });
  learned.write(gradients.zero_point, [&](std::int64_t i) {
    return lsq_zero_point_gradient(results.sums[1][i], learned.mapped.scale[i], factor);
  });
}

}  // namespace FAKEQUANT_ABI
}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// Writes the paper's first step, 2 mean|x| / sqrt(highest level), for each group. If asked for
/// zero points, it places them as min-max calibration would, and counts levels from there.
template <class X>
void lsq_initialize(const X& x, const Scheme& scheme, const AnyOutput& scale,
                    const AnyOutput& zero_point = {}, const Options& options = {}) {
  constexpr const char* kOp = "lsq_initialize";
  const AnyView input(x);
  detail::Call<detail::RealOf<X>> call(kOp, input.layout(),
                                       detail::check_learnable(kOp, scheme).granularity, options);
  if (call.empty()) return;
  const bool shifts = zero_point.layout().size() > 0;
  detail::initial_output(call, scale.layout(), "scales");
  if (shifts) detail::initial_output(call, zero_point.layout(), "zero points");
  const detail::Start start =
      detail::starting_point(call, scheme, shifts && detail::has_zero_point(scheme));
  detail::write_values(start.scale, scale.layout(), call.arena());
  detail::write_values(start.zero_point, zero_point.layout(), call.arena());
}

/// The same, with no zero points.
template <class X, class Given, detail::IfOptions<Given> = 0>
void lsq_initialize(const X& x, const Scheme& scheme, const AnyOutput& scale,
                    const Given& options) {
  lsq_initialize(x, scheme, scale, AnyOutput(), options);
}

/// `fake_quant` with `to_qparams(params)`.
template <class X>
void lsq(const X& x, const LsqParams& params, const AnyOutput& y, const Options& options = {}) {
  detail::learned_forward_op<detail::RealOf<X>>("lsq", AnyView(x).layout(), params, y.layout(),
                                                options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> lsq(const X& x, const LsqParams& params, const Options& options = {}) {
  return detail::learned_forward("lsq", x, params, options);
}

/// All gradients in one pass. Inside the range: dx = dy, dy/ds = round(x / s) - x / s, dy/dz = 0.
/// Outside it: dx = 0, dy/ds = q - z, dy/dz = -s.
template <class X>
void lsq_backward(const AnyView& dy, const X& x, const LsqParams& params,
                  const LsqGradientBuffers& gradients, const Options& options = {}) {
  detail::lsq_backward_op<detail::RealOf<X>>(dy.layout(), AnyView(x).layout(), params, gradients,
                                             options);
}

/// The same, into new arrays.
template <class X>
LsqGradients<detail::Owning<X>> lsq_backward(const AnyView& dy, const X& x, const LsqParams& params,
                                             const Options& options = {}) {
  const AnyView input(x);
  LsqGradients<detail::Owning<X>> result{detail::make_like<X>(input.shape()),
                                         detail::gradient_for<X>(params.scale),
                                         detail::gradient_for<X>(params.zero_point)};
  detail::lsq_backward_op<detail::RealOf<X>>(dy.layout(), input.layout(), params,
                                             {result.x, result.scale, result.zero_point}, options);
  return result;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
