// Which scales and zero points a scheme accepts.
#pragma once

#include <cfloat>
#include <cstdint>

#include "fakequant/core/element.hpp"
#include "fakequant/core/scheme.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// For a positive value. A plain conversion gives 0 for a subnormal under flush-to-zero.
inline double exact_double(float value) {
  const std::uint32_t bits = bits_of(value);
  return bits < 0x800000U ? bits * 0x1p-149 : value;
}
inline double exact_double(double value) { return value; }

inline bool is_whole(double value) {
  return static_cast<double>(static_cast<std::int64_t>(value)) == value;
}

/// What a positive finite scale lacks, or null.
FAKEQUANT_NOINLINE inline const char* fault_of_scale(const Scheme& scheme, double scale,
                                                     double tensor_scale) {
  const ScaleRule rule = scheme.scale_rule;
  if (rule == ScaleRule::nvfp4) {
    const int exponent = std::max(exponent_of(scale), -6);
    if (scale > 448 || !is_whole(scale * power_of_two<double>(3 - exponent)))
      return "an E4M3 value";
    if (scale * tensor_scale > FLT_MAX) return "small enough to multiply by the tensor scale";
  } else if (!has_free_scale(rule) && bits_of(scale) << 12 != 0) {
    return "a power of two";
  }
  const bool inverted = uses_reciprocal(scheme.convention) || rule == ScaleRule::nvfp4;
  return inverted && scale * tensor_scale < 0x1p-127 ? "large enough to have a reciprocal"
                                                     : nullptr;
}

[[noreturn]] inline void refuse_scale_bytes(const char* op) {
  fail(op, {"the scales are bytes, as scale_codes gives them; pass their values, as "
            "QParams::scale() has them"});
}

/// Some of the bytes that store MX and NVFP4 scales would pass for scales themselves.
inline void check_scale_type(const char* op, const Scheme& scheme, ElementType type) {
  const bool stored = is_mx(scheme.scale_rule) || scheme.scale_rule == ScaleRule::nvfp4;
  if (stored && type == ElementType::uint8) refuse_scale_bytes(op);
}

template <class T>
void check_scales(const char* op, const Scheme& scheme, const T* scales, std::int64_t count,
                  float tensor_scale) {
  if (!is_positive_finite(tensor_scale) || tensor_scale < 0x1p-126F) {
    fail(op, {"the tensor scale must be positive, finite and normal, got ", tensor_scale});
  }
  if (tensor_scale != 1 && scheme.scale_rule != ScaleRule::nvfp4) {
    fail(op, {"only the nvfp4 scale rule has a tensor scale, got ", tensor_scale});
  }
  const bool is_free = has_free_scale(scheme.scale_rule);
  for (std::int64_t i = 0; i < count; ++i) {
    if (!is_positive_finite(scales[i])) {
      fail(op, {"scale ", i, " must be positive and finite, got ", scales[i]});
    }
    if (is_free && scales[i] >= T(0x1p-126)) continue;
    if (const char* fault = fault_of_scale(scheme, exact_double(scales[i]), tensor_scale)) {
      fail(op, {"scale ", i, " of '", scheme, "' must be ", fault, ", got ", scales[i]});
    }
  }
}

template <class T>
void check_zero_points(const char* op, const Scheme& scheme, const T* zero_points,
                       std::int64_t count) {
  const auto [qmin, qmax] = scheme.format.codes();
  const bool symmetric = scheme.symmetry == Symmetry::symmetric;
  const bool fixed = symmetric || is_wide({qmin, qmax});
  const bool any = allows_any_zero_point(scheme.convention);
  const std::int64_t usual = default_zero_point(scheme);
  for (std::int64_t i = 0; i < count; ++i) {
    const double z = zero_points[i];
    if (!is_finite(z)) fail(op, {"zero point ", i, " must be finite, got ", z});
    if (fixed && z != static_cast<double>(usual)) {
      fail(op, {"zero point ", i, " must be ", usual, " for ",
                symmetric ? "symmetric " : "a range beyond 2^24, ", scheme.format, ", got ", z});
    }
    if (!fixed && !any &&
        (z < static_cast<double>(qmin) || z > static_cast<double>(qmax) || !is_whole(z))) {
      fail(op, {"zero point ", i, " must be an integer in [", qmin, ",", qmax, "], got ", z});
    }
  }
}

/// Parameters of rank 0 or 1 are flat, and checked by count; others must match the grid.
inline void check_fits_grid(const char* op, const char* name, const Shape& parameters,
                            const Granularity& granularity, const Shape& tensor,
                            const Shape& grid) {
  const bool counted = parameters.elements() == grid.elements();
  if (counted && (parameters.rank() <= 1 || same_grid(parameters, grid))) return;
  const std::string subject = join({granularity, " of a ", tensor, " tensor needs "});
  if (counted) fail(op, {subject, name, " of shape ", grid, ", got ", parameters});
  fail(op, {subject, grid.elements(), " ", name, ", got ", parameters.elements()});
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
