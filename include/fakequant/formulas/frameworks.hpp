// The arithmetic of Paddle and of TensorFlow, for their conventions and for their ops in compat/.
#pragma once

#include "fakequant/formulas/lane_math.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Paddle's parameter is the threshold, the value of the highest level `bound`. It multiplies x by
/// this, and guards a threshold that is nearly zero.
template <class V>
FAKEQUANT_FORMULA V paddle_multiplier(const V& threshold, const V& bound) noexcept {
  using T = typename V::Element;
  return bound * (V(1) / (threshold + keep(threshold <= V(T(1e-30)), V(T(1e-6)))));
}

template <class V>
FAKEQUANT_FORMULA V paddle_value(const V& level, const V& threshold, const V& bound) noexcept {
  return level * threshold / bound;
}

/// TensorFlow clamps x to the values of the end levels, and counts its steps from the lower one.
template <class V>
struct NudgedRange {
  V low;
  V high;
  V steps_to_zero;

  FAKEQUANT_FORMULA static NudgedRange of(const V& s, const V& z, const V& qmin,
                                          const V& qmax) noexcept {
    return {(qmin - z) * s, (qmax - z) * s, z - qmin};
  }

  /// x in steps from zero. `factor` is the scale if it `divides`, and else the scale's inverse.
  FAKEQUANT_FORMULA V scaled(const V& x, const V& factor, bool divides = true) const noexcept {
    const V above_low = clamp(x, low, high) - low;
    return (divides ? above_low / factor : above_low * factor) - steps_to_zero;
  }

  FAKEQUANT_FORMULA static V round(const V& scaled) noexcept { return floor(scaled + V(0.5)); }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
