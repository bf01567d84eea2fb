// Scale rules. Each is one row of a table, which pairs a way to fit a scale to a group with a way
// to store it. formulas/scale.hpp follows the row.
#pragma once

#include "fakequant/core/format.hpp"

namespace fakequant {

/// How a range becomes a scale. Checkpoints store these by value, so add to the end only.
enum class ScaleRule {
  fit,           ///< the range just fits; a symmetric one leaves an unpaired level out
  half_range,    ///< absmax / ((qmax - qmin) / 2), as in PyTorch
  power_of_two,  ///< `fit`, raised to a power of two
  mx_floor,      ///< MX: the exponent of absmax, less that of the highest level
  mx_ceil,       ///< MX: one more, unless absmax is a power of two
  mx_rceil,      ///< MX: one more if absmax would be clipped
  mx_even,       ///< MX: one more if absmax rounds up to the next power of two
  nvfp4,         ///< an E4M3 scale for each group, under one float scale for the tensor
};

namespace detail {

/// Which scale a group's values ask for.
struct ScaleFit {
  /// The ends of the range land on the end levels; absmax lands at half the span of the levels; or
  /// absmax lands in the binade of the highest level, by a power of two.
  enum Kind { kEnds, kHalfRange, kExponent };
  /// When `kExponent` takes the next power of two instead.
  enum Raise { kNever, kUnlessExact, kIfClipped, kIfRoundedUp };

  Kind kind;
  Raise raise = kNever;
};

/// Which numbers a scale can be.
struct ScaleStorage {
  /// Any float, a float that is a power of two, a bare exponent, or a value of `format`.
  enum Kind { kFloat, kPowerOfTwo, kExponent, kSmallFloat };

  Kind kind;
  const char* holds;  // completes "the scale must be"
  int bits;
  double least = 0;  // 0 leaves it to the scheme
  FloatFormat format = {0, 0};
  bool has_tensor_scale = false;  // one float that multiplies every stored scale
};

inline constexpr ScaleStorage kFloatScales{ScaleStorage::kFloat, "a float", 32};
inline constexpr ScaleStorage kPowerOfTwoScales{ScaleStorage::kPowerOfTwo, "a power of two", 32};
inline constexpr ScaleStorage kE8m0Scales{ScaleStorage::kExponent, "a power of two", 8, 0x1p-127};
inline constexpr ScaleStorage kE4m3UnderFloat{
    ScaleStorage::kSmallFloat, "an E4M3 value", 8, 0x1p-6, float8_e4m3fn, true};

struct ScaleRuleRow {
  const char* name;
  ScaleFit fit;
  ScaleStorage storage;
};

inline constexpr ScaleRuleRow kScaleRules[] = {
    {"fit", {ScaleFit::kEnds}, kFloatScales},
    {"half_range", {ScaleFit::kHalfRange}, kFloatScales},
    {"power_of_two", {ScaleFit::kEnds}, kPowerOfTwoScales},
    {"mx_floor", {ScaleFit::kExponent, ScaleFit::kNever}, kE8m0Scales},
    {"mx_ceil", {ScaleFit::kExponent, ScaleFit::kUnlessExact}, kE8m0Scales},
    {"mx_rceil", {ScaleFit::kExponent, ScaleFit::kIfClipped}, kE8m0Scales},
    {"mx_even", {ScaleFit::kExponent, ScaleFit::kIfRoundedUp}, kE8m0Scales},
    {"nvfp4", {ScaleFit::kEnds}, kE4m3UnderFloat},
};

constexpr const ScaleRuleRow& info(ScaleRule rule) { return row_of(rule, kScaleRules); }

}  // namespace detail

inline std::string to_string(ScaleRule rule) { return detail::name_of(rule, detail::kScaleRules); }

}  // namespace fakequant
