// The data: each element type with each kind of value, the same on every machine.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "digest.hpp"

namespace probe {

inline constexpr int kSteps = 6;
inline const fq::Shape kShape{3, 2, 40};

/// Scales are these times a power of two, and each channel has values midway between their levels.
inline constexpr std::array<double, 3> kScaleFactors{1.1, 1, 0.75};

enum class Data { ordinary, nonfinite, tiny, subnormal, huge, zero_groups, all_zero };

/// Values within (-4, 4), none of them zero. A third are ties of a 4-bit or an 8-bit format.
inline std::vector<double> draw(std::int64_t count, std::uint64_t seed) {
  std::mt19937_64 engine(seed);
  const auto uniform = [&] { return std::ldexp(static_cast<double>(engine() >> 11), -52) - 1; };
  std::vector<double> values;
  for (std::int64_t i = 0; i < count; ++i) {
    double value = 2 * uniform();
    value += 2 * uniform();
    if (i % 3 == 0) {
      const double step = kScaleFactors.at(3 * i / count) / (i % 2 == 0 ? 4 : 64);
      value = (std::floor(0.9 * value / step) + 0.5) * step;
    }
    values.push_back(value);
  }
  return values;
}

template <class T>
fq::NdArray<T> array_of(const fq::Shape& shape, const std::vector<double>& values) {
  fq::NdArray<T> array(shape);
  for (std::size_t i = 0; i < array.size(); ++i) array[i] = static_cast<T>(values[i]);
  return array;
}

template <class T>
struct Batch {
  fq::NdArray<T> x;
  fq::NdArray<T> dy;
};

/// Batches that shrink from step to step, so that an object which forgets gives other results.
struct Sample {
  using AnyBatch =
      std::variant<Batch<Eigen::half>, Batch<Eigen::bfloat16>, Batch<float>, Batch<double>>;

  std::string name;  ///< element/data
  Data data;
  double magnitude;  ///< the finite values lie within four times this
  std::vector<AnyBatch> batches;

  /// Calls `use(x, dy)` with the arrays of one step.
  template <class Use>
  void with(int step, const Use& use) const {
    std::visit([&](const auto& batch) { use(batch.x, batch.dy); }, batches.at(step));
  }
};

template <class T>
double magnitude_of(Data data) {
  using Limits = std::numeric_limits<T>;
  if (data == Data::tiny) return std::is_same_v<T, Eigen::half> ? 0x1p-12 : 0x1p-33;
  if (data == Data::subnormal) return static_cast<double>(Limits::min()) / 4;
  if (data == Data::huge) return static_cast<double>(Limits::max()) / 4;
  return 1;
}

template <class T>
Batch<T> make_batch(const fq::Shape& shape, Data data, int step) {
  std::vector<double> x = draw(shape.elements(), 2 * step + 1);
  // The largest magnitude, and ties of the steps that are fitted to it.
  x[1] = -3.99;
  x[4] = x[1] / 2;
  x[5] = x[1] * 2.5 / 7;
  x[7] = x[1] * 62.5 / 127;
  for (double& value : x) value *= magnitude_of<T>(data) * (1 - step / 8.0);
  if (data == Data::nonfinite) {
    x[2] = x[x.size() - 1] = std::numeric_limits<double>::quiet_NaN();
    x[37] = std::numeric_limits<double>::infinity();
    x[100] = -std::numeric_limits<double>::infinity();
  }
  const std::size_t zeros = data == Data::all_zero      ? x.size()
                            : data == Data::zero_groups ? x.size() / 3
                                                        : 0;
  for (std::size_t i = 0; i < zeros; ++i) x[i] = i % 7 == 0 ? -0.0 : 0.0;
  return {array_of<T>(shape, x), array_of<T>(shape, draw(shape.elements(), 2 * step + 2))};
}

template <class T>
void add_samples(const std::string& element, std::vector<Sample>& all) {
  const std::pair<const char*, Data> kinds[] = {
      {"ordinary", Data::ordinary}, {"nonfinite", Data::nonfinite},
      {"tiny", Data::tiny},         {"subnormal", Data::subnormal},
      {"huge", Data::huge},         {"zero_groups", Data::zero_groups},
      {"all_zero", Data::all_zero}};
  for (const auto& [name, data] : kinds) {
    Sample sample{element + "/" + name, data, magnitude_of<T>(data), {}};
    for (int step = 0; step < kSteps; ++step) {
      sample.batches.emplace_back(make_batch<T>(kShape, data, step));
    }
    all.push_back(std::move(sample));
  }
}

inline const std::vector<Sample>& samples() {
  static const std::vector<Sample> all = [] {
    std::vector<Sample> made;
    add_samples<Eigen::half>("half", made);
    add_samples<Eigen::bfloat16>("bfloat16", made);
    add_samples<float>("float", made);
    add_samples<double>("double", made);
    return made;
  }();
  return all;
}

template <class Array>
using ElementOf = std::decay_t<decltype(*std::declval<Array>().data())>;

template <class T>
fq::NdArray<T> zeros_like(const fq::NdArray<T>& array) {
  return fq::NdArray<T>(array.shape());
}

/// Reports a case for each sample, from `run(digest, sample, x, dy)`. The name is
/// op/format/variant.
template <class Run>
void on_samples(const std::string& name, const Run& run) {
  for (const Sample& sample : samples()) {
    report(name + "/" + sample.name, [&](Digest& digest) {
      sample.with(0, [&](const auto& x, const auto& dy) { run(digest, sample, x, dy); });
    });
  }
}

}  // namespace probe
