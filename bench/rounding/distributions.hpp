// The tensors that are measured when the user gives none.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "rounding/tensor.hpp"

namespace rounding {

/// Turns two independent uniform numbers in (0, 1) into one sample.
using Sampler = double (*)(double, double);

inline double cosine_of_turn(double turn) { return std::cos(6.283185307179586 * turn); }

inline double normal_sample(double u, double v) {
  return std::sqrt(-2 * std::log(u)) * cosine_of_turn(v);
}

/// Bailey's polar method, with four degrees of freedom.
inline double student_t_sample(double u, double v) {
  return 2 * std::sqrt(1 / std::sqrt(u) - 1) * cosine_of_turn(v);
}

inline const std::map<std::string, Sampler>& samplers() {
  static const std::map<std::string, Sampler> table{
      {"normal", normal_sample},
      {"laplace", [](double u, double v) { return std::log(u / v); }},
      {"student_t", student_t_sample},
      {"uniform", [](double u, double /*unused*/) { return 2 * u - 1; }},
      {"relu", [](double u, double v) { return std::max(normal_sample(u, v), 0.0); }},
  };
  return table;
}

inline Source distribution(const std::string& name, const Extents& shape, std::uint64_t seed) {
  const auto load = [sample = samplers().at(name), size = elements(shape), seed] {
    std::mt19937_64 engine(seed);
    const auto uniform = [&] { return (static_cast<double>(engine() >> 12) + 0.5) * 0x1p-52; };
    std::vector<float> values(static_cast<std::size_t>(size));
    for (float& value : values) {
      const double first = uniform();
      value = static_cast<float>(sample(first, uniform()));
    }
    return values;
  };
  return {name, shape, "F32", load};
}

}  // namespace rounding
