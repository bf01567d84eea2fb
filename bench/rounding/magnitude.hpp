// Bringing every tensor to one magnitude, by a power of two, so that its own does not count.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <vector>

#include "fakequant/scheme/scheme.hpp"

namespace rounding {

/// The exponent of a tensor's largest value when it is measured. It is this high so that groups far
/// below that value still lie above the library's least scale, with room left to round upward.
inline constexpr int kStandardExponent = 120;

/// Multiplies by the power of two that takes `largest`, which is positive, to that exponent.
class Standardizer {
 public:
  explicit Standardizer(double largest) {
    // In two factors, since the one that a subnormal double needs is not a double.
    const int shift = kStandardExponent - std::ilogb(largest);
    first_ = std::ldexp(1.0, shift / 2);
    second_ = std::ldexp(1.0, shift - shift / 2);
  }

  float operator()(double x) const { return static_cast<float>(x * first_ * second_); }

 private:
  double first_;
  double second_;
};

/// Whether a scheme has limits or storage of its own, and so is measured on the values as they are.
inline bool minds_magnitude(const fakequant::Scheme& scheme) {
  return scheme.scale_type || scheme.tensor_scale ||
         (scheme.scale_rule != fakequant::ScaleRule::nvfp4 && scheme.least_scale > 0.0F);
}

/// The values at the standard magnitude or at their own, with NaN for each that is not finite.
inline std::vector<float> to_measure(std::vector<float> values, bool own_magnitude) {
  float largest = 0;
  for (float& x : values) {
    if (std::isfinite(x)) {
      largest = std::max(largest, std::abs(x));
    } else {
      x = std::numeric_limits<float>::quiet_NaN();
    }
  }
  // Doubles that a float cannot hold were read at the standard magnitude.
  if (own_magnitude && largest > 0 && std::ilogb(largest) >= kStandardExponent)
    throw std::invalid_argument("its values lie outside the range that stored scales are for");
  if (largest > 0 && !own_magnitude)
    std::transform(values.begin(), values.end(), values.begin(), Standardizer(largest));
  return values;
}

/// Of the values that are not NaN.
struct Magnitudes {
  double count = 0;
  double sum = 0;
  double energy = 0;

  explicit Magnitudes(const std::vector<float>& values) {
    for (const double x : values) {
      if (std::isnan(x)) continue;
      ++count;
      sum += std::abs(x);
      energy += x * x;
    }
  }

  double mean() const { return sum / count; }
  double rms() const { return energy > 0 ? std::sqrt(energy / count) : 0; }
};

}  // namespace rounding
