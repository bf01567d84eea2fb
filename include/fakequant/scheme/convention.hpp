// Conventions: the frameworks agree on what quantization means, but not on the order of its float
// operations. Each convention is one row of a table, and formulas/general.hpp follows the row.
#pragma once

#include <cstdint>

#include "fakequant/core/error.hpp"

namespace fakequant {

/// The order of the float operations, and where the gradient stops. It never sets the rounding.
/// Checkpoints store these by value, so add to the end only.
enum class Convention {
  onnx,                      ///< round(x / s) + z
  pytorch,                   ///< round(x * (1 / s)) + z
  pytorch_float_zero_point,  ///< round(fma(x, 1 / s, z)), for any finite z
  megengine,                 ///< round(x / s) + z, for any finite z
  megengine_lsq,             ///< round(clamp(x / s + z)), for any finite z
  megengine_tqt,             ///< round(x / s); the gradient passes to half a step past each end
  mqbench_dsq,               ///< round(clamp(x / s + z))
  paddle,                    ///< round((qmax * (1 / S)) * x), back by (q * S) / qmax; S = s * qmax
  tensorflow,                ///< round((clamp(x, lo, hi) - lo) / s - (z - qmin))
};

namespace detail {

struct ConventionRow {
  /// How x becomes a number of steps: x / s, x * (1 / s), fma(x, 1 / s, z), or as in
  /// formulas/frameworks.hpp.
  enum Scaling : std::uint8_t { kDivide, kReciprocal, kFused, kPaddle, kTensorFlow };
  /// Which zero points it takes.
  enum ZeroPoint : std::uint8_t { kNone, kWhole, kAny };
  /// The order of rounding, adding the zero point, and clamping.
  enum Order : std::uint8_t { kRoundAddClamp, kAddRoundClamp, kAddClampRound };
  /// What must be in range for the gradient to pass: the rounded level, the unrounded one, that
  /// with half a step to spare, or x itself.
  enum Passing : std::uint8_t { kRounded, kUnrounded, kHalfStep, kValue };
  /// Quirks: adding z first leaves a -0 as it is; ends beyond 2^24 are taken as the nearest floats.
  enum Quirk : std::uint8_t { kUsual, kNegativeZero, kFloatEnds };

  const char* name;
  Scaling scaling;
  ZeroPoint zero_point;
  Order order = kRoundAddClamp;
  Passing passing = kRounded;
  Quirk quirk = kUsual;

  /// Only a simple convention takes formats other than integers, and gets the fast loops.
  constexpr bool is_simple() const {
    return (scaling == kDivide || scaling == kReciprocal) && zero_point == kWhole &&
           order == kRoundAddClamp && passing == kRounded;
  }
  constexpr bool inverts_scale() const { return scaling == kReciprocal || scaling == kFused; }

  /// A zero point with a fraction that is added after rounding leaves that fraction in the levels.
  constexpr bool has_fractional_levels() const {
    return zero_point == kAny && order == kRoundAddClamp;
  }

  static const ConventionRow kRows[];
};

inline constexpr ConventionRow ConventionRow::kRows[] = {
    {"onnx", kDivide, kWhole},
    {"pytorch", kReciprocal, kWhole},
    {"pytorch_float_zero_point", kFused, kAny, kAddRoundClamp},
    {"megengine", kDivide, kAny, kRoundAddClamp, kRounded, kFloatEnds},
    {"megengine_lsq", kDivide, kAny, kAddClampRound, kUnrounded, kNegativeZero},
    {"megengine_tqt", kDivide, kNone, kRoundAddClamp, kHalfStep},
    {"mqbench_dsq", kDivide, kWhole, kAddClampRound, kUnrounded},
    {"paddle", kPaddle, kNone},
    {"tensorflow", kTensorFlow, kWhole, kRoundAddClamp, kValue},
};

constexpr const ConventionRow& info(Convention value) {
  return row_of(value, ConventionRow::kRows);
}

}  // namespace detail

inline std::string to_string(Convention value) {
  return detail::name_of(value, detail::ConventionRow::kRows);
}

}  // namespace fakequant
