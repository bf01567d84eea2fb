// A learned clipping range, as PACT and DSQ have it.
//
// The range in use is [min(lower, 0), max(upper, 0)], and becomes QParams as an observed one does.
// With no `lower`, it starts at 0 under an affine scheme, and at -upper under a symmetric one.
// Gradients pass straight through the bounds at 0 and the rounding of the zero point.
#pragma once

#include "fakequant/ops/learned.hpp"

namespace fakequant::detail {

inline constexpr Learned kUpperEnds{"upper", Learned::kAlways, "upper ends", "upper gradients"};
inline constexpr Learned kLowerEnds{"lower", Learned::kIfAffine, "lower ends", "lower gradients"};

namespace FAKEQUANT_ABI {

inline const Scheme& check_clip_range(const char* op, const Scheme& scheme, const Layout& lower) {
  if (lower.size() > 0 && !has_zero_point(scheme)) {
    fail(op, {"'", scheme, "' has no zero point, and so no lower end to learn"});
  }
  return check_learnable(op, scheme);
}

template <class V>
struct ClipEnds {
  V lower;
  V upper;
};

/// The range in use, from the raw ends.
template <class V>
FAKEQUANT_FORMULA ClipEnds<V> clip_ends(const V& lower, const V& upper, bool mirrored) noexcept {
  const V most = max(upper, V(0));
  return {mirrored ? V(0) - most : min(lower, V(0)), most};
}

/// The part of a descriptor whose last two raw arrays, from number `First`, are the ends.
template <int First = 0>
struct ClipRange : EstimatorBase {
  enum { kUpper = First, kLower, kRaws };
  static constexpr bool kGroupsAreValid = true;

  RangeToScale rule;
  bool mirrored;

  template <class Params>
  ClipRange(const Scheme& scheme, const Params& /*params*/)
      : rule(scheme), mirrored(scheme.symmetry == Symmetry::symmetric) {}

  template <class V>
  FAKEQUANT_FORMULA Group<V> group(const V* raw) const noexcept {
    const auto [lower, upper] = clip_ends(raw[kLower], raw[kUpper], mirrored);
    if constexpr (std::is_same_v<typename V::Element, float>) {
      return rule(lower, upper);
    } else {
      const auto fitted =
          rule(One<float>(range_end(lower.value)), One<float>(range_end(upper.value)));
      return {V(fitted.scale.value), V(fitted.zero_point.value)};
    }
  }

  static double first_value(int k, const Start& start) {
    return k == kLower ? start.lower : start.upper;
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
