// Differentiable soft quantization (Gong et al., 2019). The forward is hard; the backward follows
// a tanh through each cell.
#pragma once

#include <vector>

#include "fakequant/ops/clip_range.hpp"

namespace fakequant {

/// For the range, see clip_range.hpp. The alpha in use is clamped to [2^-10, 1 - 2^-10], straight
/// through. Near 0 the curve is a staircase; near 1, a line.
struct DsqParams {
  Scheme scheme;
  AnyView alpha;  ///< one for each group, or one for all
  AnyView lower;  ///< may be `{}`
  AnyView upper;
};

struct DsqGradientBuffers {
  Gradient x = {};
  Gradient alpha = {};
  Gradient lower = {};
  Gradient upper = {};
};

template <class Tensor>
struct DsqGradients {
  Tensor x;
  std::vector<detail::ComputeOf<Tensor>> alpha;
  std::vector<detail::ComputeOf<Tensor>> lower;
  std::vector<detail::ComputeOf<Tensor>> upper;
};

namespace detail {

template <class T>
struct DsqMapped : Mapped<T> {
  const T* alpha;
};

template <>
struct Learned<DsqParams> {
  FAKEQUANT_INLINE static const Scheme& scheme(const char* op, const DsqParams& params) {
    const Format& format = params.scheme.format;
    if (format.kind() != FormatKind::integer || is_wide(format.codes())) {
      fail(op, {"DSQ needs evenly spaced levels, at most 2^24 of them, got ", format});
    }
    return check_clip_range(op, params.scheme, params.lower.layout().size());
  }

  static const AnyView& lead(const DsqParams& params) { return params.upper; }

  template <class T>
  static DsqMapped<T> map(const RawReader<T>& reader, const Scheme& scheme,
                          const DsqParams& params) {
    const Mapped<T> range = map_clip_range(reader, scheme, params.upper, params.lower);
    const Layout& alpha = params.alpha.layout();
    return {range, alpha.size() == 1
                       ? reader.finite(read_values<T>(alpha, reader.arena()), 1, "alphas")
                       : reader.read(params.alpha, "alphas")};
  }
};

inline namespace FAKEQUANT_ABI {

/// Adds DsqBackward's parameters 2 to 4, from one alpha or one for each group.
template <class T>
void use_dsq_curves(Call<T>& call, const T* alpha, std::int64_t count) {
  T* values[3];
  for (T*& array : values) array = call.arena().template take<T>(count);
  for (std::int64_t i = 0; i < count; ++i) {
    const DsqCurve curve(std::clamp<double>(alpha[i], 0x1p-10, 1 - 0x1p-10));
    values[0][i] = static_cast<T>(curve.steepness);
    values[1][i] = static_cast<T>(curve.height);
    values[2][i] = static_cast<T>(curve.drift);
  }
  for (const T* array : values) {
    if (count == 1) {
      call.shared_param(*array);
    } else {
      call.param(array);
    }
  }
}

template <class T>
void dsq_backward_op(const Layout& dy, const Layout& x, const DsqParams& params,
                     const DsqGradientBuffers& gradients, const Options& options) {
  using V = One<double>;
  LearnedCall<T, DsqParams> learned("dsq_backward", x, params, options);
  const DsqBackward<T> formula(learned.quantizer());
  const std::int64_t alphas = params.alpha.layout().size();
  learned.backward(dy, gradients.x);
  learned.gradient(gradients.alpha, "alpha gradients", params.alpha);
  learned.gradient(gradients.upper, "upper gradients", params.upper);
  learned.gradient(gradients.lower, "lower gradients", params.lower);
  use_dsq_curves(learned.call, learned.mapped.alpha, alphas);
  const Results results = learned.call.run(formula);

  learned.write(gradients.alpha, [&](std::int64_t i) {
    V sum(0);
    for (std::int64_t group = i; group < learned.call.groups(); group += alphas) {
      sum = sum + V(results.sums[2][group]) * V(learned.mapped.scale[group]);
    }
    return sum * V(0.5);
  });
  // s = (upper - lower) / steps and z = qmin - lower / s, taken at the range that the grid spans.
  const Format& format = params.scheme.format;
  const bool affine = params.scheme.symmetry == Symmetry::affine;
  const V steps(affine ? format.highest() - format.lowest() : RangeToScale(params.scheme).reach());
  const auto upper = [&](std::int64_t i) {
    const V shift = affine ? V(format.lowest()) - V(learned.mapped.zero_point[i]) : V(0);
    return (V(results.sums[0][i]) + V(results.sums[1][i]) * shift) / steps;
  };
  learned.write(gradients.upper, upper);
  learned.write(gradients.lower,
                [&](std::int64_t i) { return V(0) - V(results.sums[1][i]) - upper(i); });
}

}  // namespace FAKEQUANT_ABI
}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// `fake_quant` with `to_qparams(params)`.
template <class X>
void dsq(const X& x, const DsqParams& params, const AnyOutput& y, const Options& options = {}) {
  detail::learned_forward_op<detail::RealOf<X>>("dsq", AnyView(x).layout(), params, y.layout(),
                                                options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> dsq(const X& x, const DsqParams& params, const Options& options = {}) {
  return detail::learned_forward("dsq", x, params, options);
}

/// All gradients in one pass: those of the soft curve, rounded straight through to the hard level.
template <class X>
void dsq_backward(const AnyView& dy, const X& x, const DsqParams& params,
                  const DsqGradientBuffers& gradients, const Options& options = {}) {
  detail::dsq_backward_op<detail::RealOf<X>>(dy.layout(), AnyView(x).layout(), params, gradients,
                                             options);
}

/// The same, into new arrays.
template <class X>
DsqGradients<detail::Owning<X>> dsq_backward(const AnyView& dy, const X& x, const DsqParams& params,
                                             const Options& options = {}) {
  const AnyView input(x);
  DsqGradients<detail::Owning<X>> result{
      detail::make_like<X>(input.shape()), detail::gradient_for<X>(params.alpha),
      detail::gradient_for<X>(params.lower), detail::gradient_for<X>(params.upper)};
  detail::dsq_backward_op<detail::RealOf<X>>(dy.layout(), input.layout(), params,
                                             {result.x, result.alpha, result.lower, result.upper},
                                             options);
  return result;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
