// The usual schemes, made and checked in one call.
#pragma once

#include "fakequant/scheme/checks.hpp"

namespace fakequant {
namespace detail {

template <class = void>
FAKEQUANT_BOUNDARY Scheme make_scheme(const char* op, const Format& format,
                                      const Granularity& granularity, Symmetry symmetry,
                                      ScaleRule rule = ScaleRule::fit) {
  return check_scheme(op, {format, granularity, symmetry, rule});
}
FAKEQUANT_PREBUILT(make_scheme<>);

}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// Scales only.
inline Scheme symmetric(const Format& format, const Granularity& granularity = per_tensor()) {
  return detail::make_scheme("symmetric", format, granularity, Symmetry::symmetric);
}

/// Scales and zero points, for an integer format.
inline Scheme affine(const Format& format, const Granularity& granularity = per_tensor()) {
  return detail::make_scheme("affine", format, granularity, Symmetry::affine);
}

/// OCP microscaling of any element format: a power-of-two scale for every 32 along the last axis.
inline Scheme mx(const Format& element, ScaleRule rule = ScaleRule::mx_floor) {
  if (detail::info(rule).fit.kind != detail::ScaleFit::kExponent)
    detail::fail("mx", {"needs an mx_ scale rule, got ", rule});
  return detail::make_scheme("mx", element, per_group(-1, 32), Symmetry::symmetric, rule);
}

/// MX with E4M3 elements.
inline Scheme mxfp8(ScaleRule rule = ScaleRule::mx_floor) { return mx(float8_e4m3fn, rule); }

/// MX with E2M3 elements.
inline Scheme mxfp6(ScaleRule rule = ScaleRule::mx_floor) { return mx(float6_e2m3fn, rule); }

/// MX with E2M1 elements.
inline Scheme mxfp4(ScaleRule rule = ScaleRule::mx_floor) { return mx(float4_e2m1fn, rule); }

/// MX with elements in [-127, 127]. Its scale is the step: the stored power of two over 64.
inline Scheme mxint8(ScaleRule rule = ScaleRule::mx_floor) {
  return mx(IntFormat{-127, 127}, rule);
}

/// E2M1 elements, an E4M3 scale for every 16 along the last axis, and a scale for the tensor.
inline Scheme nvfp4() {
  return {float4_e2m1fn,    per_group(-1, 16),   Symmetry::symmetric,
          ScaleRule::nvfp4, Rounding::half_even, Convention::pytorch};
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
