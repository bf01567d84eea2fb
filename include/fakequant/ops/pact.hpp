// Parameterized clipping activation (Choi et al., 2018).
#pragma once

#include <vector>

#include "fakequant/ops/clip_range.hpp"

namespace fakequant {

/// See clip_range.hpp. A symmetric integer format loses its unpaired lowest level, so that the
/// forward clips where the gradient does.
struct PactParams {
  Scheme scheme;
  AnyView lower;  ///< may be `{}`
  AnyView upper;
};

struct PactGradientBuffers {
  Gradient x = {};
  Gradient lower = {};
  Gradient upper = {};
};

template <class Tensor>
struct PactGradients {
  Tensor x;
  std::vector<detail::ComputeOf<Tensor>> lower;
  std::vector<detail::ComputeOf<Tensor>> upper;
};

namespace detail {

template <>
struct Learned<PactParams> {
  FAKEQUANT_INLINE static Scheme scheme(const char* op, const PactParams& params) {
    Scheme scheme = check_clip_range(op, params.scheme, params.lower.layout().size());
    if (scheme.symmetry == Symmetry::symmetric && scheme.scale_rule == ScaleRule::fit &&
        scheme.format.kind() == FormatKind::integer) {
      const std::int64_t middle = default_zero_point(scheme);
      const std::int64_t reach =
          std::min(middle - scheme.format.codes().qmin, scheme.format.codes().qmax - middle);
      scheme.format = IntFormat{middle - reach, middle + reach};
    }
    return scheme;
  }

  static const AnyView& lead(const PactParams& params) { return params.upper; }

  template <class T>
  static ClipRange<T> map(const RawReader<T>& reader, const Scheme& scheme,
                          const PactParams& params) {
    return map_clip_range(reader, scheme, params.upper, params.lower);
  }
};

inline namespace FAKEQUANT_ABI {

template <class T>
void pact_backward_op(const Layout& dy, const Layout& x, const PactParams& params,
                      const PactGradientBuffers& gradients, const Options& options) {
  using V = One<double>;
  LearnedCall<T, PactParams> learned("pact_backward", x, params, options);
  learned.backward(dy, gradients.x);
  learned.gradient(gradients.upper, "upper gradients", params.upper);
  learned.gradient(gradients.lower, "lower gradients", params.lower);
  learned.call.param(learned.mapped.lower);
  learned.call.param(learned.mapped.upper);
  const Results results = learned.call.run(PactBackward());
  const bool mirrored = params.scheme.symmetry == Symmetry::symmetric;
  learned.write(gradients.upper, [&](std::int64_t i) {
    return V(results.sums[1][i]) - V(mirrored ? results.sums[0][i] : 0);
  });
  learned.write(gradients.lower, [&](std::int64_t i) { return V(results.sums[0][i]); });
}

}  // namespace FAKEQUANT_ABI
}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// `fake_quant` with `to_qparams(params)`.
template <class X>
void pact(const X& x, const PactParams& params, const AnyOutput& y, const Options& options = {}) {
  detail::learned_forward_op<detail::RealOf<X>>("pact", AnyView(x).layout(), params, y.layout(),
                                                options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> pact(const X& x, const PactParams& params, const Options& options = {}) {
  return detail::learned_forward("pact", x, params, options);
}

/// dx = dy within the range, ends included. Each end gets the dy of the values beyond it.
template <class X>
void pact_backward(const AnyView& dy, const X& x, const PactParams& params,
                   const PactGradientBuffers& gradients, const Options& options = {}) {
  detail::pact_backward_op<detail::RealOf<X>>(dy.layout(), AnyView(x).layout(), params, gradients,
                                              options);
}

/// The same, into new arrays.
template <class X>
PactGradients<detail::Owning<X>> pact_backward(const AnyView& dy, const X& x,
                                               const PactParams& params,
                                               const Options& options = {}) {
  const AnyView input(x);
  PactGradients<detail::Owning<X>> result{detail::make_like<X>(input.shape()),
                                          detail::gradient_for<X>(params.lower),
                                          detail::gradient_for<X>(params.upper)};
  detail::pact_backward_op<detail::RealOf<X>>(dy.layout(), input.layout(), params,
                                              {result.x, result.lower, result.upper}, options);
  return result;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
