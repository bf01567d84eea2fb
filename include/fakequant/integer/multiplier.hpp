// An integer runtime's way from a sum to a code. Doubles hold every sum and multiplier exactly, so
// one formula serves every width. integer/requantize_loop.hpp is its fast variant for 32-bit sums.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "fakequant/formulas/formula.hpp"
#include "fakequant/integer/arithmetic.hpp"

namespace fakequant::detail {

/// The parameters of a tensor of codes that has one scale.
struct Coding {
  float scale;
  float zero_point;
  IntFormat codes;

  FAKEQUANT_TAGGED double lowest_level() const {
    return static_cast<double>(codes.qmin) - zero_point;
  }
  FAKEQUANT_TAGGED double highest_level() const {
    return static_cast<double>(codes.qmax) - zero_point;
  }
};

/// What a sum is multiplied by. In fixed point, `factor` is `mantissa * 2^(exponent - 31)`.
struct Multiplier {
  double factor = 0;
  double slack = 0;  // how far a first rounding moves each threshold, in levels
  std::int32_t mantissa = 0;
  int exponent = -1;
};

namespace FAKEQUANT_ABI {

FAKEQUANT_LAZY Multiplier fixed_point(std::int64_t mantissa, int exponent, Requantization mode) {
  // Any sum but 0 saturates long before this.
  exponent = std::min(exponent, 64);
  const bool rounds_twice = info(mode).negative_slack != 0 && exponent < 0;
  return {(One<double>(mantissa) * One<double>(power_of_two<double>(exponent - 31))).value,
          rounds_twice ? power_of_two<double>(exponent - 1) : 0,
          static_cast<std::int32_t>(mantissa), exponent};
}

/// The multiplier that stands for a ratio that is not negative.
FAKEQUANT_LAZY Multiplier multiplier_of(double ratio, Requantization mode) {
  using V = One<double>;
  if (ratio == 0) return {};
  int exponent = exponent_of(ratio) + 1;
  if (info(mode).product != RequantizationRow::kFixedPoint) return {ratio, 0, 0, exponent};
  if (exponent > 64) return fixed_point(INT32_MAX, exponent, mode);
  const V scaled = V(ratio) * V(power_of_two<double>(31 - exponent));
  auto mantissa = static_cast<std::int64_t>(floor(scaled + V(0.5)).value);
  if (mantissa > INT32_MAX) {
    mantissa /= 2;
    ++exponent;
  }
  if (exponent < -31) return {};
  if (info(mode).multiplier_bits == 16)
    mantissa = std::min<std::int64_t>((mantissa + 0x8000) >> 16, INT16_MAX) << 16;
  return fixed_point(mantissa, exponent, mode);
}

/// A float for a ratio. One that overflows becomes the largest, so that a sum of 0 stays 0.
FAKEQUANT_INLINE double finite_ratio(One<float> ratio) {
  return min(ratio, One<float>(FLT_MAX)).value;
}

/// The multiplier of a product of two scales, over the output's.
FAKEQUANT_LAZY Multiplier multiplier_of(float first, float second, float output,
                                        Requantization mode) {
  using F = One<float>;
  using V = One<double>;
  return multiplier_of(info(mode).is_float() ? finite_ratio(F(first) * F(second) / F(output))
                                             : (V(first) * V(second) / V(output)).value,
                       mode);
}

/// The nearest whole number, with ties away from zero. An odd last bit moves only the ties.
template <class V>
FAKEQUANT_FORMULA V nearest_away(const V& a) noexcept {
  return round_half_even(bit_or(a, V::from_bits(1)));
}

/// What is added before the floor. Two roundings in a row are one with a moved threshold.
template <class V>
FAKEQUANT_FORMULA V threshold_offset(const RequantizationRow& mode, const V& sum,
                                     const V& slack) noexcept {
  return V(0.5) + select(sum < V(0), slack * V(mode.negative_slack), slack);
}

/// The floor of sum * factor + offset, with no rounding on the way.
template <class V>
FAKEQUANT_FORMULA V exact_floor(const V& sum, const V& factor, const V& offset) noexcept {
  const V guess = floor(fma(sum, factor, offset));
  // The sum may have been rounded up to a whole number. The sign of this remainder is exact.
  return guess - keep(fma(sum, factor, offset - guess) < V(0), V(1));
}

/// A fixed-point rounding with one multiplier for all sums.
struct FixedPointRounding {
  double factor = 0;
  double offsets[2] = {0.5, 0.5};  // for sums that are not negative, and for the others

  FixedPointRounding() = default;
  FAKEQUANT_INLINE FixedPointRounding(Requantization mode, const Multiplier& by)
      : factor(by.factor) {
    for (int k = 0; k < 2; ++k)
      offsets[k] = threshold_offset(info(mode), One<double>(-k), One<double>(by.slack)).value;
  }

  template <class V>
  FAKEQUANT_FORMULA V operator()(const V& sum) const noexcept {
    return exact_floor(sum, V(factor), select(sum < V(0), V(offsets[1]), V(offsets[0])));
  }
};

/// The level of a sum, in lanes of doubles.
template <class V>
FAKEQUANT_FORMULA V requantized(const RequantizationRow& mode, const V& sum, const V& factor,
                                const V& slack, const V& zero_point = V(0)) noexcept {
  if (mode.product == RequantizationRow::kDouble) return nearest_away(sum * factor);
  if (mode.is_float()) {
    const V product = round_to_float(round_to_float(sum) * factor);
    if (mode.product == RequantizationRow::kFloat) return round_half_even(product);
    return round_half_even(round_to_float(product + zero_point)) - zero_point;
  }
  return exact_floor(sum, factor, threshold_offset(mode, sum, slack));
}

template <class V>
FAKEQUANT_FORMULA V requantized(Requantization mode, const V& sum, const Multiplier& by) noexcept {
  return requantized(info(mode), sum, V(by.factor), V(by.slack));
}

/// The output's codes that an activation leaves.
FAKEQUANT_LAZY IntFormat activated_codes(const Coding& output, FusedActivation activation,
                                         bool in_floats) {
  using F = One<float>;
  if (activation == FusedActivation::none) return output.codes;
  const F zero(output.zero_point);
  const F six = F(6) / F(output.scale);
  const F top = in_floats ? round_half_even(six + zero) : nearest_away(min(six, F(0x1p20F))) + zero;
  const F highest(output.codes.qmax);
  return {static_cast<std::int64_t>(zero.value),
          static_cast<std::int64_t>(
              (activation == FusedActivation::relu ? highest : min(top, highest)).value)};
}

/// The last step of each of these formulas: from a level to a clamped code.
struct CodeFormula : Formula {
  float zero_point;
  IntFormat codes;

  template <class V>
  FAKEQUANT_FORMULA V clamped(const V& code) const noexcept {
    using T = typename V::Element;
    return clamp(code, V(static_cast<T>(codes.qmin)), V(static_cast<T>(codes.qmax)));
  }

  template <class V>
  FAKEQUANT_FORMULA V code_of(const V& level) const noexcept {
    return clamped(level + V(zero_point));
  }
};

struct RequantizeSums : CodeFormula {
  enum Param { kBias, kFactor, kSlack, kParams };

  RequantizationRow mode;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V sum = io.input(kX) + io.param(kBias);
    io.output(kY,
              code_of(requantized(mode, sum, io.param(kFactor), io.param(kSlack), V(zero_point))));
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
