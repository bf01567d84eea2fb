// Every case under Google Benchmark, as a multiple of the time of its baseline: mostly a memcpy.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "case.hpp"

namespace bench {
namespace {

double seconds_of(const Work& work, int repeats) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) {
    work();
    benchmark::ClobberMemory();
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
}

double median(std::vector<double> values) {
  const auto middle = values.begin() + static_cast<std::ptrdiff_t>(values.size() / 2);
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

/// Runs the step and its baseline in turn, and reports the ratio of their median times.
void time_beside_baseline(benchmark::State& state, const Case& timed) {
  Tensors tensors(timed);
  const Job job = timed.ready(tensors.buffers());
  const Work baseline = job.baseline();
  std::vector<double> ours;
  std::vector<double> theirs;
  job.step();
  for ([[maybe_unused]] const auto iteration : state) {
    theirs.push_back(seconds_of(baseline, timed.batch()));
    ours.push_back(seconds_of(job.step, timed.batch()));
    state.SetIterationTime(ours.back());
  }
  state.counters[timed.counter] = median(ours) / median(theirs);
  state.counters["ns_each"] = median(ours) * 1e9 / static_cast<double>(timed.elements);
}

/// Registers a benchmark that runs for about 100 million elements, or at least 9 times.
void add(const Case& timed) {
  const std::int64_t iterations = std::clamp<std::int64_t>(100'000'000 / timed.elements, 9, 201);
  benchmark::RegisterBenchmark(timed.name.c_str(), time_beside_baseline, timed)
      ->UseManualTime()
      ->Iterations(iterations)
      ->Unit(benchmark::kMicrosecond);
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::AddCustomContext("instruction_set", bench::instruction_set());
  for (const bench::Case& timed : bench::cases()) bench::add(timed);
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
