// Trained quantization thresholds (Jain et al., 2020): a learned power-of-two step.
#pragma once

#include <vector>

#include "fakequant/ops/learned.hpp"

namespace fakequant {

/// The step in use is 2^ceil(log2_threshold) / 2^(bits - 1), or / 2^bits for an affine unsigned
/// format, from the scheme's least scale to 2^95. The gradient passes straight through the ceiling
/// and those bounds.
struct TqtParams {
  Scheme scheme;
  AnyView log2_threshold;
};

struct TqtGradientBuffers {
  Gradient x = {};
  Gradient log2_threshold = {};
};

template <class Tensor>
struct TqtGradients {
  Tensor x;
  std::vector<detail::ComputeOf<Tensor>> log2_threshold;
};

namespace detail {

template <>
struct Learned<TqtParams> {
  FAKEQUANT_INLINE static Scheme scheme(const char* op, const TqtParams& params) {
    Scheme scheme = params.scheme;
    if (scheme.scale_rule == ScaleRule::power_of_two) scheme.scale_rule = ScaleRule::fit;
    check_learnable(op, scheme);
    scheme.scale_rule = ScaleRule::power_of_two;
    return scheme;
  }

  static const AnyView& lead(const TqtParams& params) { return params.log2_threshold; }

  template <class T>
  static Mapped<T> map(const RawReader<T>& reader, const Scheme& scheme, const TqtParams& params) {
    using V = One<T>;
    const T* raw = reader.read(params.log2_threshold, "thresholds");
    const double zero_point = fixed_zero_point(scheme);
    const double highest = scheme.format.highest() - zero_point;
    const bool integer = scheme.format.kind() == FormatKind::integer;
    // log2 of the threshold in steps: of the first power of two that no level exceeds or, for
    // integers, reaches.
    int steps = highest > 0 ? exponent_of(highest) : 0;
    if (highest > 0 && (integer || highest > power_of_two<double>(steps))) ++steps;
    const double least = least_scale(scheme);
    const int least_exponent =
        exponent_of(least) + (least > power_of_two<double>(exponent_of(least)) ? 1 : 0);
    T* scale = reader.room();
    for (std::int64_t i = 0; i < reader.groups(); ++i) {
      const V exponent =
          clamp(ceil(V(raw[i])) - V(static_cast<T>(steps)), V(least_exponent), V(95));
      scale[i] = power_of_two<T>(static_cast<int>(exponent.value));
    }
    return {scale, reader.constant(static_cast<T>(zero_point))};
  }
};

inline namespace FAKEQUANT_ABI {

template <class T>
void tqt_backward_op(const Layout& dy, const Layout& x, const TqtParams& params,
                     const TqtGradientBuffers& gradients, const Options& options) {
  using V = One<double>;
  LearnedCall<T, TqtParams> learned("tqt_backward", x, params, options);
  const LsqBackward<T> formula(learned.quantizer());
  learned.backward(dy, gradients.x);
  learned.gradient(gradients.log2_threshold, "threshold gradients", params.log2_threshold);
  const Results results = learned.call.run(formula, 1);
  learned.write(gradients.log2_threshold, [&](std::int64_t i) {
    return V(results.sums[0][i]) * V(learned.mapped.scale[i]) * V(kLn2);
  });
}

}  // namespace FAKEQUANT_ABI
}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// Writes log2 of the upper end that `clip_range_initialize` gives. Where that end is 0, it takes
/// the depth of the lower end, or else 1.
template <class X>
void tqt_initialize(const X& x, const Scheme& scheme, const AnyOutput& log2_threshold,
                    const Options& options = {}) {
  using V = detail::One<double>;
  constexpr const char* kOp = "tqt_initialize";
  const AnyView input(x);
  const Scheme checked = detail::Learned<TqtParams>::scheme(kOp, {scheme, {}});
  detail::Call<detail::RealOf<X>> call(kOp, input.layout(), checked.granularity, options);
  if (call.empty()) return;
  detail::initial_output(call, log2_threshold.layout(), "thresholds");
  const detail::Start start = detail::starting_point(call, checked, false);
  double* values = start.upper;
  for (std::int64_t i = 0; i < call.groups(); ++i) {
    const double end = values[i] > 0 ? values[i] : start.lower[i] < 0 ? -start.lower[i] : 1;
    const double least = detail::least_scale(checked);
    values[i] = (V(detail::portable_log(std::max(end, least))) / V(detail::kLn2)).value;
  }
  detail::write_values(values, log2_threshold.layout(), call.arena());
}

/// `fake_quant` with `to_qparams(params)`.
template <class X>
void tqt(const X& x, const TqtParams& params, const AnyOutput& y, const Options& options = {}) {
  detail::learned_forward_op<detail::RealOf<X>>("tqt", AnyView(x).layout(), params, y.layout(),
                                                options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> tqt(const X& x, const TqtParams& params, const Options& options = {}) {
  return detail::learned_forward("tqt", x, params, options);
}

/// dx as in LSQ. The threshold gets LSQ's unscaled dy/ds, times s ln 2.
template <class X>
void tqt_backward(const AnyView& dy, const X& x, const TqtParams& params,
                  const TqtGradientBuffers& gradients, const Options& options = {}) {
  detail::tqt_backward_op<detail::RealOf<X>>(dy.layout(), AnyView(x).layout(), params, gradients,
                                             options);
}

/// The same, into new arrays.
template <class X>
TqtGradients<detail::Owning<X>> tqt_backward(const AnyView& dy, const X& x, const TqtParams& params,
                                             const Options& options = {}) {
  const AnyView input(x);
  TqtGradients<detail::Owning<X>> result{detail::make_like<X>(input.shape()),
                                         detail::gradient_for<X>(params.log2_threshold)};
  detail::tqt_backward_op<detail::RealOf<X>>(dy.layout(), input.layout(), params,
                                             {result.x, result.log2_threshold}, options);
  return result;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
