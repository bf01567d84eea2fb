// Scale rules and scale types. A rule is one row of a table, which pairs a way to fit a scale to a
// group with a way to store it. A type is another way to store it. formulas/scale.hpp follows them.
#pragma once

#include <cstddef>

#include "fakequant/scheme/format.hpp"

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
  peak,          ///< the value of the greatest magnitude lands on the farthest level, by its sign
  search,        ///< the scale, and any offset, with the least squared error among many
  mean_abs,      ///< the mean magnitude itself, as in BitNet
};

/// What a scale is stored as, where that is not a float. Checkpoints store these by value too.
enum class ScaleType { half, bfloat16, e4m3, e8m0 };

/// Each scale is one of the `codes` times an outer scale, which so many neighbouring `groups`
/// share. Offsets are made in the same way, under an outer scale of their own.
struct NestedScales {
  int groups;
  IntFormat codes;
};

inline bool operator==(const NestedScales& a, const NestedScales& b) {
  return a.groups == b.groups && a.codes.qmin == b.codes.qmin && a.codes.qmax == b.codes.qmax;
}
inline bool operator!=(const NestedScales& a, const NestedScales& b) { return !(a == b); }

namespace detail {

/// The most groups that share an outer scale.
inline constexpr int kMostNested = 32;

/// The most scales that a search tries.
inline constexpr std::size_t kMostCandidates = 256;

/// Which scale a group's values ask for.
struct ScaleFit {
  /// The ends of the range land on the end levels; absmax lands at half the span of the levels;
  /// absmax lands in the binade of the highest level, by a power of two; the peak lands on the
  /// farthest level; scales around that of `kEnds` or `kPeak` are tried on the values; or the mean
  /// magnitude is one step.
  enum Kind { kEnds, kHalfRange, kExponent, kPeak, kSearch, kMean };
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
  double least = 0;  // the default for a fitted scale that cannot be zero
  FloatFormat format = {0, 0};
  bool has_tensor_scale = false;  // one float that multiplies every stored scale

  /// Whether a positive finite number is one of them.
  FAKEQUANT_TAGGED FAKEQUANT_NOINLINE bool has(double size) const {
    if (kind != kSmallFloat) return kind == kFloat || bits_of(size) << 12 == 0;
    const int exponent = std::max(exponent_of(size), 1 - format.bias);
    return size <= largest_value(format) &&
           is_whole(size * power_of_two<double>(format.mantissa_bits - exponent));
  }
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
    {"peak", {ScaleFit::kPeak}, kFloatScales},
    {"search", {ScaleFit::kSearch}, kFloatScales},
    {"mean_abs", {ScaleFit::kMean}, kFloatScales},
};

inline constexpr FloatFormat kHalfFormat{5, 10, FloatSpecials::ieee};
inline constexpr FloatFormat kBfloat16Format{8, 7, FloatSpecials::ieee};

struct ScaleTypeRow {
  const char* name;
  ScaleStorage storage;
};

inline constexpr ScaleTypeRow kScaleTypes[] = {
    {"half", {ScaleStorage::kSmallFloat, "a half", 16, 0x1p-24, kHalfFormat}},
    {"bfloat16", {ScaleStorage::kSmallFloat, "a bfloat16", 16, 0x1p-126, kBfloat16Format}},
    {"e4m3", {ScaleStorage::kSmallFloat, "an E4M3 value", 8, 0x1p-9, float8_e4m3fn}},
    {"e8m0", {ScaleStorage::kPowerOfTwo, "a power of two", 8}},
};

constexpr const ScaleRuleRow& info(ScaleRule rule) { return row_of(rule, kScaleRules); }
constexpr const ScaleTypeRow& info(ScaleType type) { return row_of(type, kScaleTypes); }

}  // namespace detail

inline std::string to_string(ScaleRule rule) { return detail::name_of(rule, detail::kScaleRules); }
inline std::string to_string(ScaleType type) { return detail::name_of(type, detail::kScaleTypes); }

}  // namespace fakequant
