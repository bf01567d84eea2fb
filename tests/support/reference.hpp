// Fake quantization one element at a time, from the definitions. It shares only the vocabulary with
// the library. Every number is held in a double, and narrowed after each operation.
#pragma once

#include <cstdint>
#include <vector>

#include "fakequant/scheme/scheme.hpp"

namespace fakequant::test {

using Values = std::vector<double>;

enum class Type {
  half,
  bfloat16,
  float32,
  float64,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64
};

namespace reference {

inline constexpr FloatFormat kHalf{5, 10, FloatSpecials::ieee};
inline constexpr FloatFormat kBfloat16{8, 7, FloatSpecials::ieee};

/// The nearest value of a real type.
double narrow(Type type, double value);
Values narrow(Type type, Values values);

/// The nearest finite values, as a forward writes them.
Values saturate(Type type, Values values);

/// The value of a small float's bit pattern.
double decode(const FloatFormat& format, std::int64_t code);

/// The bit pattern of one of its values. NaN gives 0 where it has none.
std::int64_t encode(const FloatFormat& format, double value);

double largest(const FloatFormat& format);

/// The parameters of one group.
struct Group {
  double scale = 1;
  double zero_point = 0;
  double tensor_scale = 1;
};

/// What becomes of one element.
struct Outcome {
  double position;  ///< x / s, in the convention's order of operations
  double steps;     ///< y / s
  double code;
  double y;
  bool inside;  ///< whether the clipped estimator passes the gradient
};

/// `type` is that of x. Stochastic rounding goes up if the fraction exceeds `noise`.
Outcome quantize(const Scheme& scheme, Type type, double x, const Group& group, double noise = 0);

/// Whether fake quantization can give a -0 that integer codes cannot.
bool keeps_negative_zero(const Scheme& scheme);

/// The zero point of a symmetric scheme.
double middle(const Scheme& scheme);

Shape grid(const Granularity& granularity, const Shape& shape);

/// The group of each element, both in row-major order.
std::vector<std::size_t> groups(const Granularity& granularity, const Shape& shape);

/// The finite extremes of each group; +inf and -inf where it has none.
struct Extremes {
  Values least;
  Values most;
  std::int64_t non_finite = 0;
};

Extremes extremes(const Granularity& granularity, const Shape& shape, const Values& x);

/// The parameters that the scheme's rule gives each group.
std::vector<Group> fit(const Scheme& scheme, const Extremes& extremes);

}  // namespace reference
}  // namespace fakequant::test
