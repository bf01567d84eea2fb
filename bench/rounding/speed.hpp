// The time of each scheme beside that of a copy, on Google Benchmark.
#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <limits>
#include <vector>

#include "fakequant/ops/dynamic.hpp"
#include "rounding/distributions.hpp"
#include "rounding/log.hpp"
#include "rounding/results.hpp"

namespace rounding {

/// Keeps the fastest repetition, and prints nothing.
struct FastestRun : benchmark::BenchmarkReporter {
  double nanoseconds = std::numeric_limits<double>::infinity();

  bool ReportContext(const Context& /*context*/) override { return true; }

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.run_type != Run::RT_Iteration) continue;
      nanoseconds = std::min(nanoseconds, run.GetAdjustedRealTime());
    }
  }
};

inline double nanoseconds_of(const std::function<void()>& work) {
  const auto loop = [&](benchmark::State& state) {
    for ([[maybe_unused]] const auto iteration : state) {
      work();
      benchmark::ClobberMemory();
    }
  };
  benchmark::RegisterBenchmark("work", loop)->Iterations(2)->Repetitions(7);
  FastestRun fastest;
  benchmark::RunSpecifiedBenchmarks(&fastest, "work");
  benchmark::ClearRegisteredBenchmarks();
  return fastest.nanoseconds;
}

/// Times finding the scales and quantizing, on 4 MiB of normal floats.
inline std::vector<Speed> time_candidates(const std::vector<Candidate>& candidates, Log& log) {
  const Extents shape{1024, 1024};
  const std::vector<float> x = distribution("normal", shape, 0).load();
  std::vector<float> y(x.size());
  fq::Options options;
  options.noise = fq::Noise();
  std::vector<Speed> speeds;
  for (const Candidate& candidate : candidates) {
    log.progress("timing",
                 static_cast<double>(speeds.size()) / static_cast<double>(candidates.size()),
                 candidate.format);
    const double copy =
        nanoseconds_of([&] { std::memcpy(y.data(), x.data(), x.size() * sizeof(float)); });
    const double time = nanoseconds_of([&] {
      const auto from = fq::view(x.data(), shape);
      const auto to = fq::view(y.data(), shape);
      if (candidate.is_searched) return fq::fake_quant(from, candidate.fit(from), to, options);
      fq::dynamic_fake_quant(from, candidate.scheme, to, options);
    });
    speeds.push_back({time / static_cast<double>(x.size()), time / copy});
  }
  return speeds;
}

}  // namespace rounding
