// The ways in which integer runtimes round. docs/integer.md defines each.
#pragma once

#include <string>

#include "fakequant/core/error.hpp"

namespace fakequant {

/// How a sum of products is brought to the output's scale.
enum class Requantization {
  double_rounding,          ///< a 32-bit multiplier, and then a shift whose ties go away from zero
  double_rounding_half_up,  ///< the same, but the shift's ties go up
  single_rounding,          ///< the same multiplier, rounded once
  short_multiplier,         ///< a 16-bit multiplier, rounded once
  float64,                  ///< a product of doubles, with ties away from zero
  float32,                  ///< a product of floats, with ties to even
  float32_with_zero_point   ///< the same, but the zero point is added before it is rounded
};

/// How two tensors with their own scales are added.
enum class Addition {
  double_rounding,  ///< each is requantized to a fine scale, and so is their sum to the output's
  single_rounding,  ///< the same, but the two inputs are rounded once
  shared_shift,     ///< two 21-bit multipliers with one shift
  float32           ///< fused products of the codes, in floats
};

/// How the codes of a window are averaged.
enum class Averaging {
  raw_codes,                ///< their mean, with ties away from zero; it cannot rescale
  double_rounding,          ///< their sum is requantized, by a multiplier over their number
  double_rounding_half_up,  ///< the same with ties up, a ratio of floats, and zero points apart
  float32_codes,            ///< their sum times a float, plus a float that holds both zero points
  float32_levels,           ///< the sum of their levels times a float
  float32_values            ///< their dequantized values are added up as floats, and quantized
};

/// A clamp that is fused into the layer before it.
enum class FusedActivation { none, relu, relu6 };

namespace detail {

struct RequantizationRow {
  enum Product { kFixedPoint, kDouble, kFloat, kFloatWithZeroPoint };

  const char* name;
  Product product;
  /// Which way a first rounding moves the threshold of a negative sum; 0 if there is only one.
  int negative_slack = 0;
  int multiplier_bits = 32;

  constexpr bool is_float() const { return product >= kFloat; }
};

inline constexpr RequantizationRow kRequantizations[] = {
    {"double_rounding", RequantizationRow::kFixedPoint, -1},
    {"double_rounding_half_up", RequantizationRow::kFixedPoint, 1},
    {"single_rounding", RequantizationRow::kFixedPoint},
    {"short_multiplier", RequantizationRow::kFixedPoint, 0, 16},
    {"float64", RequantizationRow::kDouble},
    {"float32", RequantizationRow::kFloat},
    {"float32_with_zero_point", RequantizationRow::kFloatWithZeroPoint}};
inline constexpr NamedRow kAdditions[] = {
    {"double_rounding"}, {"single_rounding"}, {"shared_shift"}, {"float32"}};
inline constexpr NamedRow kAveragings[] = {
    {"raw_codes"},     {"double_rounding"}, {"double_rounding_half_up"},
    {"float32_codes"}, {"float32_levels"},  {"float32_values"}};
inline constexpr NamedRow kActivations[] = {{"none"}, {"relu"}, {"relu6"}};

constexpr const RequantizationRow& info(Requantization value) {
  return row_of(value, kRequantizations);
}

template <class Enum, class Rows>
FAKEQUANT_TAGGED Enum check_known(const char* op, const char* what, Enum value, const Rows& rows) {
  if (!has_row(value, rows)) fail(op, {"unknown ", what, " ", static_cast<int>(value)});
  return value;
}

}  // namespace detail

inline std::string to_string(Requantization value) {
  return detail::name_of(value, detail::kRequantizations);
}
inline std::string to_string(Addition value) { return detail::name_of(value, detail::kAdditions); }
inline std::string to_string(Averaging value) {
  return detail::name_of(value, detail::kAveragings);
}
inline std::string to_string(FusedActivation value) {
  return detail::name_of(value, detail::kActivations);
}

}  // namespace fakequant
