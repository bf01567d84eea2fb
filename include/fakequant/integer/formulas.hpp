// How integer runtimes add, multiply and average codes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/integer/multiplier.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

struct MultiplyCodes : CodeFormula {
  enum Input { kA, kB, kInputs };

  RequantizationRow mode;
  float zero_points[2];
  Multiplier by;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V product = (io.input(kA) - V(zero_points[0])) * (io.input(kB) - V(zero_points[1]));
    io.output(kY, code_of(requantized(mode, product, V(by.factor), V(by.slack), V(zero_point))));
  }
};

/// Every `Addition` but `float32`: each input's level is requantized, and then their sum is.
struct AddCodes : CodeFormula {
  enum Input { kA, kB, kInputs };

  double lift = 1;
  float zero_points[2];
  FixedPointRounding inputs[2];
  FixedPointRounding output;

  FAKEQUANT_LAZY AddCodes(const CodeFormula& result, Addition mode, const Coding& a,
                          const Coding& b, float output_scale)
      : CodeFormula(result), zero_points{a.zero_point, b.zero_point} {
    using V = One<double>;
    const float scales[] = {a.scale, b.scale};
    const One<float> larger = max(One<float>(a.scale), One<float>(b.scale));
    if (mode == Addition::shared_shift) {
      const auto ratio = [&](One<float> s) { return finite_ratio(s / One<float>(output_scale)); };
      const V unit(power_of_two<double>(std::max(exponent_of(ratio(larger)), -200) - 20));
      for (int k = 0; k < 2; ++k)
        inputs[k].factor = round_half_even(V(ratio(One<float>(scales[k]))) / unit).value;
      output.factor = unit.value;
      return;
    }
    lift = 0x1p20;
    const auto last = Requantization::double_rounding;
    const auto first = mode == Addition::double_rounding ? last : Requantization::single_rounding;
    const V twice = V(2) * V(larger.value);
    for (int k = 0; k < 2; ++k)
      inputs[k] = {first, multiplier_of((V(scales[k]) / twice).value, first)};
    output = {last, multiplier_of((twice / (V(lift) * V(output_scale))).value, last)};
  }

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V a = inputs[0]((io.input(kA) - V(zero_points[0])) * V(lift));
    const V b = inputs[1]((io.input(kB) - V(zero_points[1])) * V(lift));
    io.output(kY, code_of(output(a + b)));
  }
};

/// `Addition::float32`, in lanes of floats.
struct AddCodesInFloats : CodeFormula {
  enum Input { kA, kB, kInputs };

  float ratios[2];
  float offset;

  FAKEQUANT_LAZY AddCodesInFloats(const CodeFormula& result, const Coding& a, const Coding& b,
                                  float output_scale)
      : CodeFormula(result) {
    using F = One<float>;
    const F most(0x1p100F);  // keeps the offset finite
    const F first = min(F(a.scale) / F(output_scale), most);
    const F second = min(F(b.scale) / F(output_scale), most);
    ratios[0] = first.value;
    ratios[1] = second.value;
    offset = (F(zero_point) - fma(first, F(a.zero_point), second * F(b.zero_point))).value;
  }

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V sum = fma(io.input(kA), V(ratios[0]), fma(io.input(kB), V(ratios[1]), V(offset)));
    io.output(kY, clamped(round_half_even(sum)));
  }
};

/// The average of `count` codes: `add` each to a total that starts at 0, and ask for its `code`.
template <class = void>
class AverageCodes {
 public:
  AverageCodes(Averaging mode, const Coding& input, const Coding& output, std::int64_t count)
      : mode_(mode), input_(input), output_(output), count_(count) {
    const F ratio = F(input.scale) / F(output.scale);
    const F spread = F(input.scale) / (F(count) * F(output.scale));
    by_.factor =
        finite_ratio(mode == Averaging::float32_codes ? ratio * (F(1) / F(count)) : spread);
    if (mode == Averaging::double_rounding_half_up) {
      by_ = multiplier_of(by_.factor, Requantization::double_rounding_half_up);
    } else if (mode == Averaging::double_rounding) {
      const auto twice = Requantization::double_rounding;
      const Multiplier whole = multiplier_of((V(input.scale) / V(output.scale)).value, twice);
      const int room = std::min({exponent_of(V(count).value), 32, 31 + whole.exponent});
      by_ =
          fixed_point((std::int64_t{whole.mantissa} << room) / count, whole.exponent - room, twice);
    }
  }

  std::int64_t count() const { return count_; }

  /// These two take lanes of doubles.
  template <class D>
  FAKEQUANT_FORMULA D add(const D& total, const D& code) const noexcept {
    if (mode_ != Averaging::float32_values) return total + code;
    return round_to_float(total + round_to_float((code - D(input_.zero_point)) * D(input_.scale)));
  }

  template <class D>
  FAKEQUANT_FORMULA D code(const D& total) const noexcept {
    // Scales near the ends of float can give a NaN, which becomes the lowest code.
    return min(max(unclamped(total), D(V(output_.codes.qmin).value)),
               D(V(output_.codes.qmax).value));
  }

 private:
  using F = One<float>;
  using V = One<double>;

  /// One operation on floats gives what it gives on doubles, rounded to a float.
  template <class D>
  FAKEQUANT_FORMULA D unclamped(const D& total) const noexcept {
    const D zero(output_.zero_point);
    const V zeros = V(count_) * V(input_.zero_point);
    switch (mode_) {
      case Averaging::raw_codes:
        return nearest_away(total / D(V(count_).value));
      case Averaging::double_rounding:
        return requantized(Requantization::double_rounding, total - D(zeros.value), by_) + zero;
      case Averaging::double_rounding_half_up: {
        const F shift = F(input_.zero_point) * F(input_.scale) / F(output_.scale);
        return requantized(Requantization::double_rounding_half_up, total, by_) + zero -
               nearest_away(D(shift.value));
      }
      case Averaging::float32_codes: {
        const F offset = F(output_.zero_point) - F(zeros.value) * F(by_.factor);
        const D product = round_to_float(round_to_float(total) * D(F(by_.factor).value));
        return round_half_even(round_to_float(product + D(offset.value)));
      }
      case Averaging::float32_levels:
        return requantized(Requantization::float32, total - D(zeros.value), by_) + zero;
      default: {
        const D mean = round_to_float(total / D(F(count_).value));
        return round_half_even(round_to_float(round_to_float(mean / D(output_.scale)) + zero));
      }
    }
  }

  Averaging mode_;
  Coding input_;
  Coding output_;
  std::int64_t count_;
  Multiplier by_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
