// The backward of `fake_quant` with a slope of the user's own.
#pragma once

#include "fakequant/ops/fake_quant.hpp"

namespace fakequant {
namespace detail::FAKEQUANT_ABI {

/// A few elements at a time, as lanes of type V. docs/extending.md lists what lanes can do.
template <class V>
struct Sample {
  V x;
  V scaled;                 ///< x / scale
  V rounded;                ///< y / scale
  typename V::Mask inside;  ///< where x was not clamped

  FAKEQUANT_INLINE static V constant(double value) { return V(typename V::Element(value)); }
};

template <class T, class Slope>
struct SlopeBackward : LevelFormula<T> {
  enum Input { kX, kDy, kInputs };
  enum Output { kDx, kOutputs };
  const Slope* slope;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const auto at = this->level(io);
    const Sample<V> sample{at.x, at.position(), at.steps(), at.inside()};
    io.output(kDx, select(is_nan(at.x), V(0), io.input(kDy) * (*slope)(sample)));
  }
};

}  // namespace detail::FAKEQUANT_ABI

namespace experimental {

using detail::Sample;

/// The backward of `fake_quant`, as dx = dy * slope(sample); 0 where x is NaN. `slope` is a generic
/// lambda that takes a Sample and does not throw.
template <class X, class Slope>
FAKEQUANT_TAGGED void estimator_backward(const AnyView& dy, const X& x, const AnyQParams& q,
                                         const Slope& slope, const Gradient& dx,
                                         const Options& options = {}) {
  using T = detail::RealOf<X>;
  const AnyView input(x);
  detail::Call<T> call("estimator_backward", input, q.scheme().granularity, options);
  const auto group = call.params(q);
  call.use_rounding(q.scheme().rounding);
  const auto dy_in = call.input(dy, "dy");
  call.run(detail::SlopeBackward<T, Slope>{detail::LevelFormula<T>(group.levels), &slope}, group,
           dy_in, call.gradient(dx, "dx"));
}

}  // namespace experimental
}  // namespace fakequant
