// Which scales and zero points a scheme accepts.
#pragma once

#include <cfloat>
#include <cstdint>

#include "fakequant/core/element.hpp"
#include "fakequant/core/scheme.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Widens a positive value. A plain conversion would give 0 for a subnormal under flush-to-zero.
inline double exact_double(float value) {
  const std::uint32_t bits = bits_of(value);
  return bits < 0x800000U ? bits * 0x1p-149 : value;
}
inline double exact_double(double value) { return value; }

inline bool is_whole(double value) {
  return static_cast<double>(static_cast<std::int64_t>(value)) == value;
}

/// What a positive finite scale must be and is not, or null if the scheme accepts it.
FAKEQUANT_NOINLINE inline const char* fault_of_scale(const Scheme& scheme, double scale,
                                                     double tensor_scale) {
  const ScaleStorage& storage = storage_of(scheme);
  if (storage.kind == ScaleStorage::kSmallFloat) {
    const int exponent = std::max(exponent_of(scale), 1 - storage.format.bias);
    const double steps = scale * power_of_two<double>(storage.format.mantissa_bits - exponent);
    if (scale > largest_value(storage.format) || !is_whole(steps)) return storage.holds;
  } else if (storage.kind != ScaleStorage::kFloat && bits_of(scale) << 12 != 0) {
    return storage.holds;
  }
  if (storage.has_tensor_scale && scale * tensor_scale > FLT_MAX)
    return "small enough to multiply by the tensor scale";
  const bool inverted = info(scheme.convention).inverts_scale() || storage.has_tensor_scale;
  return inverted && scale * tensor_scale < 0x1p-127 ? "large enough to have a reciprocal"
                                                     : nullptr;
}

[[noreturn]] inline void refuse_scale_bytes(const char* op) {
  fail(op, {"the scales are bytes, as scale_codes gives them; pass their values, as "
            "QParams::scale() has them"});
}

/// Some of the bytes that store MX and NVFP4 scales would pass for scales themselves.
inline void check_scale_type(const char* op, const Scheme& scheme, ElementType type) {
  if (storage_of(scheme).bits == 8 && type == ElementType::uint8) refuse_scale_bytes(op);
}

template <class T>
void check_scales(const char* op, const Scheme& scheme, const T* scales, std::int64_t count,
                  float tensor_scale) {
  if (!is_positive_finite(tensor_scale) || tensor_scale < 0x1p-126F) {
    fail(op, {"the tensor scale must be positive, finite and normal, got ", tensor_scale});
  }
  if (tensor_scale != 1 && !storage_of(scheme).has_tensor_scale) {
    fail(op, {"only the nvfp4 scale rule has a tensor scale, got ", tensor_scale});
  }
  const bool is_free = storage_of(scheme).kind == ScaleStorage::kFloat;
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
  const bool fixed = !has_zero_point(scheme);
  const bool any = info(scheme.convention).zero_point == ConventionRow::kAny;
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

}  // namespace fakequant::detail::FAKEQUANT_ABI
