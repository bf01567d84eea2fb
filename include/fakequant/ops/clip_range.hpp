// A learned clipping range, as PACT and DSQ have it.
//
// The range in use is [min(lower, 0), max(upper, 0)], and becomes QParams as an observed one does.
// With no `lower`, it starts at 0 under an affine scheme, and at -upper under a symmetric one.
// Gradients pass straight through the bounds at 0 and the rounding of the zero point.
#pragma once

#include "fakequant/ops/learned.hpp"

namespace fakequant {
namespace detail {
inline namespace FAKEQUANT_ABI {

inline const Scheme& check_clip_range(const char* op, const Scheme& scheme,
                                      std::int64_t lower_ends) {
  if (lower_ends > 0 && !has_zero_point(scheme)) {
    fail(op, {"'", scheme, "' has no zero point, and so no lower end to learn"});
  }
  return check_learnable(op, scheme);
}

template <class T>
struct ClipRange : Mapped<T> {
  const T* lower;
  const T* upper;
};

template <class T>
ClipRange<T> map_clip_range(const RawReader<T>& reader, const Scheme& scheme,
                            const AnyView& raw_upper, const AnyView& raw_lower) {
  using V = One<T>;
  const std::int64_t groups = reader.groups();
  const T* high = reader.read(raw_upper, "upper ends");
  const T* low = raw_lower.layout().size() > 0 ? reader.read(raw_lower, "lower ends") : nullptr;
  T* upper = reader.room();
  T* lower = reader.constant(0);
  for (std::int64_t i = 0; i < groups; ++i) {
    upper[i] = max(V(high[i]), V(0)).value;
    if (low != nullptr) lower[i] = min(V(low[i]), V(0)).value;
    if (scheme.symmetry == Symmetry::symmetric) lower[i] = -upper[i];
  }
  const Fitted fitted = fit_scheme<T>(scheme, lower, upper, groups, reader.arena());
  return {{as_compute_type(fitted.scale, groups, reader.room()),
           as_compute_type(fitted.zero_point, groups, reader.room())},
          lower,
          upper};
}

}  // namespace FAKEQUANT_ABI
}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// Writes a first range for `pact` or `dsq`: that of LSQ's first step, but no wider than x's own.
/// `lower` may be `{}`.
template <class X>
void clip_range_initialize(const X& x, const Scheme& scheme, const AnyOutput& lower,
                           const AnyOutput& upper, const Options& options = {}) {
  constexpr const char* kOp = "clip_range_initialize";
  const AnyView input(x);
  const std::int64_t lower_ends = lower.layout().size();
  detail::Call<detail::RealOf<X>> call(
      kOp, input.layout(), detail::check_clip_range(kOp, scheme, lower_ends).granularity, options);
  if (call.empty()) return;
  detail::initial_output(call, upper.layout(), "upper ends");
  if (lower_ends > 0) detail::initial_output(call, lower.layout(), "lower ends");
  const detail::Start start = detail::starting_point(call, scheme, lower_ends > 0);
  detail::write_values(start.upper, upper.layout(), call.arena());
  detail::write_values(start.lower, lower.layout(), call.arena());
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
