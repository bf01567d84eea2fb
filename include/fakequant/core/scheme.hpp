// Schemes: everything about a quantizer but its scales and zero points.
#pragma once

#include <cfloat>
#include <cstdint>
#include <optional>
#include <string>

#include "fakequant/core/convention.hpp"
#include "fakequant/core/granularity.hpp"
#include "fakequant/core/scale_rule.hpp"

namespace fakequant {

// Checkpoints store these enumerations by value: add to their ends only.

/// Which neighbouring level a value goes to.
enum class Rounding { half_even, half_away, half_up, floor, ceil, toward_zero, stochastic };

enum class Symmetry {
  symmetric,  ///< the zero point is 0, or mid-range for a format of one sign
  affine,     ///< each group has a zero point
};

struct Scheme {
  Format format;
  Granularity granularity;
  Symmetry symmetry = Symmetry::symmetric;
  ScaleRule scale_rule = ScaleRule::fit;
  Rounding rounding = Rounding::half_even;
  Convention convention = Convention::onnx;

  /// The smallest scale that is fitted or learned. By default it is 2^-23 for an integer format,
  /// which leaves an int32 bias some range, and 2^-126 for any other that would lose by that.
  std::optional<float> least_scale = {};
};

inline bool operator==(const Scheme& a, const Scheme& b) {
  return a.format == b.format && a.granularity == b.granularity && a.symmetry == b.symmetry &&
         a.scale_rule == b.scale_rule && a.rounding == b.rounding && a.convention == b.convention &&
         a.least_scale == b.least_scale;
}
inline bool operator!=(const Scheme& a, const Scheme& b) { return !(a == b); }

namespace detail {

inline constexpr NamedRow kRoundings[] = {{"half_even"}, {"half_away"},   {"half_up"},   {"floor"},
                                          {"ceil"},      {"toward_zero"}, {"stochastic"}};
inline constexpr NamedRow kSymmetries[] = {{"symmetric"}, {"affine"}};

}  // namespace detail

inline std::string to_string(Rounding value) { return detail::name_of(value, detail::kRoundings); }
inline std::string to_string(Symmetry value) { return detail::name_of(value, detail::kSymmetries); }

FAKEQUANT_COLD inline std::string to_string(const Scheme& scheme) {
  return detail::join(
      {scheme.symmetry, " ", scheme.format, " ", scheme.granularity, " ", scheme.scale_rule, " ",
       scheme.rounding, " ", scheme.convention,
       scheme.least_scale ? detail::join({" least_scale ", *scheme.least_scale}) : ""});
}

namespace detail {

inline const ScaleStorage& storage_of(const Scheme& scheme) {
  return info(scheme.scale_rule).storage;
}

/// Whether a float cannot hold each level and each difference of two.
constexpr bool is_wide(const IntFormat& range) {
  constexpr std::int64_t kExact = std::int64_t{1} << 24;
  return range.qmax >= kExact || range.qmin <= -kExact || range.qmax - range.qmin >= kExact;
}

/// The least scale of an integer format, unless its scheme has another; and the scale of a range
/// that holds only zero, where a smaller one would gain nothing.
inline constexpr float kUsualLeastScale = 0x1p-23F;

/// For a storage that has no least scale of its own.
inline float least_scale(const Scheme& scheme) {
  const Format& format = scheme.format;
  // From this bias on, a small float holds every normal float in full under the usual scale.
  constexpr int kDeepBias = 104;
  const bool usual = format.kind() == FormatKind::integer || format.floating().bias >= kDeepBias;
  return scheme.least_scale.value_or(usual ? kUsualLeastScale : FLT_MIN);
}

/// The zero point of a scheme that is given none.
inline std::int64_t default_zero_point(const Scheme& scheme) {
  const auto [qmin, qmax] = scheme.format.codes();
  if (scheme.format.kind() != FormatKind::integer || scheme.symmetry == Symmetry::affine ||
      (qmin < 0 && qmax > 0)) {
    return 0;
  }
  return qmin + (qmax - qmin + 1) / 2;
}

/// Whether each group has a zero point of its own.
inline bool has_zero_point(const Scheme& scheme) {
  return scheme.symmetry == Symmetry::affine && !is_wide(scheme.format.codes());
}

/// Why the parts of a scheme do not go together, or null.
FAKEQUANT_TAGGED inline const char* conflict_in(const Scheme& scheme) {
  if (!has_row(scheme.rounding, kRoundings) || !has_row(scheme.symmetry, kSymmetries) ||
      !has_row(scheme.convention, ConventionRow::kRows) ||
      !has_row(scheme.scale_rule, kScaleRules)) {
    return "one of its settings is unknown";
  }
  const FormatKind kind = scheme.format.kind();
  const auto [qmin, qmax] = scheme.format.codes();
  const ConventionRow& convention = info(scheme.convention);
  const ScaleFit::Kind fit = info(scheme.scale_rule).fit.kind;
  const bool affine = scheme.symmetry == Symmetry::affine;
  const bool centred = !affine && default_zero_point(scheme) == 0;
  if (kind != FormatKind::integer) {
    if (affine) return "only integer formats have zero points";
    if (!convention.is_simple()) return "that convention is for integer formats";
    if (fit == ScaleFit::kHalfRange) return "half_range is for integer formats";
  } else {
    if (!affine && qmax - qmin == 1) return "symmetric 1-bit has no step; use Codebook{-1, 1}";
    if (is_wide({qmin, qmax}) && (default_zero_point(scheme) != 0 || qmin > 0 || qmax < 0)) {
      return "a range beyond 2^24 needs a zero point of 0 within it";
    }
    if (affine && fit == ScaleFit::kHalfRange) return "half_range is for symmetric schemes";
  }
  if (!centred && convention.zero_point == ConventionRow::kNone)
    return "that convention has no zero point";
  if (fit == ScaleFit::kExponent &&
      (!centred || kind == FormatKind::codebook || scheme.format.bits() > 16 ||
       scheme.format.highest() < 1 || !convention.is_simple())) {
    return "MX scales are for symmetric small floats and signed integers of up to 16 bits, in the "
           "onnx or pytorch convention";
  }
  if (fit == ScaleFit::kExponent && kind == FormatKind::integer && convention.inverts_scale()) {
    return "the smallest MX integer step has no reciprocal; use the onnx convention";
  }
  if (storage_of(scheme).has_tensor_scale && kind != FormatKind::floating) {
    return "nvfp4 scales are for small floats";
  }
  if (scheme.least_scale) {
    if (storage_of(scheme).least != 0) return "that scale rule has its own least scale";
    const float least = *scheme.least_scale;
    if (!is_finite(least) || least < FLT_MIN || least > 1)
      return "least_scale must be from 2^-126 to 1";
  }
  return nullptr;
}

template <class = void>
FAKEQUANT_BOUNDARY const Scheme& check_scheme(const char* op, const Scheme& scheme) {
  check_granularity(op, scheme.granularity);
  if (const char* conflict = conflict_in(scheme)) {
    fail(op, {"the scheme '", scheme, "' has no meaning: ", conflict});
  }
  return scheme;
}
FAKEQUANT_PREBUILT(check_scheme<>);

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
