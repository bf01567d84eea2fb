// A gradient estimator of the user's own, on the library's kernels.
#pragma once

#include "fakequant/ops/fake_quant.hpp"

namespace fakequant {
namespace experimental {

/// A few elements at a time, as lanes of type V. Lanes have + - * /, comparisons that give masks,
/// & and | on masks, and select, min, max, magnitude, floor, ceil, fma and small_tanh.
template <class V>
struct Sample {
  V x;
  V scaled;                 ///< x / scale
  V rounded;                ///< y / scale
  typename V::Mask inside;  ///< where the clipped estimator passes the gradient

  FAKEQUANT_INLINE static V constant(double value) {
    return V(static_cast<typename V::Element>(value));
  }
};

}  // namespace experimental

namespace detail {
inline namespace FAKEQUANT_ABI {

template <class T, class Slope>
struct EstimatorBackward : LevelFormula<T> {
  static constexpr int kInputs = 2;
  const Slope* slope;

  EstimatorBackward(const LevelMap<T>& levels, const Slope& estimator)
      : LevelFormula<T>(levels), slope(&estimator) {}

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const LevelMap<T>& levels = this->levels;
    const V x = io.input(0);
    const V z = io.param(1);
    const Level<V> at = this->template level<Variant>(io);
    const experimental::Sample<V> sample{x, levels.template position<Variant>(at, z),
                                         levels.template offset<Variant>(at.q, z),
                                         this->template inside<Variant>(at, io)};
    io.output(select(is_nan(x), V(0), io.input(1) * (*slope)(sample)));
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace detail

namespace experimental {
inline namespace FAKEQUANT_ABI {

/// The backward of `fake_quant`, as dx = dy * slope(sample); 0 where x is NaN. `slope` is a generic
/// lambda that takes a Sample and does not throw.
template <class X, class Slope>
void estimator_backward(const AnyView& dy, const X& x, const AnyQParams& q, const Slope& slope,
                        const Gradient& dx, const Options& options = {}) {
  using T = detail::RealOf<X>;
  const AnyView input(x);
  detail::Call<T> call("estimator_backward", input.layout(), q.scheme().granularity, options);
  const detail::EstimatorBackward<T, Slope> formula(call.use_params(q), slope);
  call.use_rounding(q.scheme().rounding);
  call.input(dy.layout(), "dy");
  call.output(dx, "dx");
  call.run(formula);
}

}  // namespace FAKEQUANT_ABI
}  // namespace experimental
}  // namespace fakequant
