// Timing a kernel beside a memcpy of the same tensor.
#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <fakequant/fakequant.hpp>
#include <functional>
#include <random>
#include <string>
#include <vector>

namespace bench {

namespace fq = fakequant;

using Work = std::function<void()>;

/// The tensors of one step: normal x and dy, and room for y and dx.
template <class T>
struct Step {
  fq::Shape shape;
  fq::Shape strides;
  std::vector<T> x_values, dy_values, y_values, dx_values;

  Step(const fq::Shape& extents, const fq::Shape& steps)
      : shape(extents),
        strides(steps),
        x_values(normal(1)),
        dy_values(normal(2)),
        y_values(x_values),
        dx_values(x_values) {}

  fq::View<T> x() { return fq::view(x_values.data(), shape, strides); }
  fq::View<T> dy() { return fq::view(dy_values.data(), shape, strides); }
  fq::View<T> y() { return fq::view(y_values.data(), shape, strides); }
  fq::View<T> dx() { return fq::view(dx_values.data(), shape, strides); }

  void copy() { std::memcpy(y_values.data(), x_values.data(), x_values.size() * sizeof(T)); }

 private:
  std::vector<T> normal(unsigned seed) const {
    constexpr std::size_t kFresh = 100003;  // repeated from there on, to start quickly
    std::mt19937 generator(seed);
    std::normal_distribution<float> distribution;
    std::vector<T> values(static_cast<std::size_t>(shape.elements()));
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = i < kFresh ? static_cast<T>(distribution(generator)) : values[i - kFresh];
    }
    return values;
  }
};

inline fq::Shape dense(const fq::Shape& shape) {
  const float any = 0;
  return fq::view(&any, shape).strides();
}

inline double seconds_of(const Work& work, int repeats) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) {
    work();
    benchmark::ClobberMemory();
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
}

inline double median(std::vector<double> values) {
  const auto middle = values.begin() + static_cast<std::ptrdiff_t>(values.size() / 2);
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

/// Runs the two in turn, and reports the ratio of their median times as the counter `name`.
inline void time_beside(benchmark::State& state, const Work& work, const char* name,
                        const Work& baseline, std::int64_t elements) {
  const int repeats = static_cast<int>(std::max<std::int64_t>(1, 65536 / elements));
  std::vector<double> ours;
  std::vector<double> theirs;
  work();
  for ([[maybe_unused]] const auto iteration : state) {
    theirs.push_back(seconds_of(baseline, repeats));
    ours.push_back(seconds_of(work, repeats));
    state.SetIterationTime(ours.back());
  }
  state.counters[name] = median(ours) / median(theirs);
  state.counters["ns_each"] = median(ours) * 1e9 / static_cast<double>(elements);
}

/// Registers a benchmark that runs for about 100 million elements, or at least 9 times.
template <class Body>
void add(const std::string& name, std::int64_t elements, Body body) {
  const std::int64_t iterations = std::clamp<std::int64_t>(100'000'000 / elements, 9, 201);
  benchmark::RegisterBenchmark(name.c_str(), body)
      ->UseManualTime()
      ->Iterations(iterations)
      ->Unit(benchmark::kMicrosecond);
}

}  // namespace bench
