// Every case under Google Benchmark, as a multiple of the time of its baseline: mostly a memcpy.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <vector>

#include "case.hpp"

namespace bench {
namespace {

/// The fastest call of a 10 ms burst of at least two, as in bench/peers/timing.py. A call is so
/// many `repeats` of the work.
double seconds_of(const Work& work, int repeats) {
  double best = 1e9;
  double spent = 0;
  for (int calls = 0; spent < (calls > 1 ? 0.01 : 0.05); ++calls) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) {
      work();
      benchmark::ClobberMemory();
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
    spent += taken.count();
  }
  return best / repeats;
}

double median(std::vector<double> values) {
  const auto middle = values.begin() + static_cast<std::ptrdiff_t>(values.size() / 2);
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

/// Runs the step and its baseline in turn, and reports the median ratio of their times.
void time_beside_baseline(benchmark::State& state, const Case& timed) {
  Tensors tensors(timed);
  const Job job = timed.ready(tensors.buffers());
  const Work baseline = job.baseline();
  std::vector<double> ours;
  std::vector<double> ratios;
  job.step();
  for ([[maybe_unused]] const auto iteration : state) {
    const double theirs = seconds_of(baseline, timed.batch());
    ours.push_back(seconds_of(job.step, timed.batch()));
    ratios.push_back(ours.back() / theirs);
    state.SetIterationTime(ours.back());
  }
  state.counters[timed.counter] = median(ratios);
  state.counters["ns_each"] = median(ours) * 1e9 / static_cast<double>(timed.elements);
}

void add(const Case& timed) {
  constexpr int kTurns = 9;
  benchmark::RegisterBenchmark(timed.name.c_str(), time_beside_baseline, timed)
      ->UseManualTime()
      ->Iterations(kTurns)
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
