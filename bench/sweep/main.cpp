// Times every op under many settings, and prints the calls in order of cost against their bounds.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <optional>
#include <random>
#include <regex>
#include <stdexcept>

#include "op.hpp"

namespace sweep {
namespace {

constexpr double kMostRelatives = 3;
constexpr const char* kRelativeOps[] = {"fake_quant", "fake_quant_backward", "LsqQuantizer",
                                        "MinMaxObserver", "HistogramObserver"};

/// The calls that have a bound of their own, in copies; or none, where that is 0. The first counts.
struct OwnBound {
  std::regex calls;
  double copies;
};

const OwnBound kOwnBounds[] = {
    {std::regex(" (double|spaced)"), 0},
    {std::regex("^search_qparams|^(dynamic|AnyQ|lsq_init).* gguf:(q._k|iq4)"), 70},
    {std::regex("^fake_quant( bitsandbytes:)? ?nf4$"), 4.5},
    {std::regex("^dynamic_fake_quant nvfp4$"), 4},
    {std::regex("^fake_quant (transposed|to-channels-last)$"), 5},
    {std::regex("^megengine::fake_quant_tensor$"), 2},
    {std::regex("^DsqQuantizer group:32$"), 9},
    {std::regex("^pack.* int4$"), 1},
    {std::regex("^health$"), 4},
    {std::regex("^(HistogramObserver|Percentile|Mse|Entropy) .*(channel|column)( |$)"), 1000}};

/// The best of three calls, or of fewer if they are slow.
double seconds_of(const Work& work) {
  double best = 1e9;
  for (int call = 0; call < (best < 0.02 ? 3 : 1); ++call) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
  }
  return best;
}

/// The memory of x, dy and three outputs, for any element type and layout.
class Memory {
 public:
  AnyStep step(const Setting& setting) {
    const std::string& element = setting[kElement];
    if (element == "half") return typed<Eigen::half>(setting);
    if (element == "bfloat16") return typed<Eigen::bfloat16>(setting);
    return element == "double" ? AnyStep(typed<double>(setting)) : AnyStep(typed<float>(setting));
  }

  void copy() { std::memcpy(buffers_[2].data(), buffers_[0].data(), kElements * sizeof(float)); }

 private:
  template <class T>
  Step<T> typed(const Setting& setting) {
    const Layout& layout = layouts()[setting.choices[kLayout]];
    const auto tensor = [&](std::size_t k) {
      T* const data = reinterpret_cast<T*>(buffers_[k].data());
      if (k < 2 && filled_ != setting[kElement])
        std::transform(normal_.begin() + k, normal_.end() - 1 + k, data,
                       [](float x) { return T(x); });
      return fq::view(data, layout.shape, k == 0 ? layout.strides : layout.other_strides);
    };
    Step<T> s{{}, {}, {}, tensor(0), tensor(1), tensor(2), tensor(3), tensor(4)};
    filled_ = setting[kElement];
    s.scheme = setting.scheme();
    s.q = fq::dynamic_qparams(s.x, s.scheme);
    s.options.noise = fq::Noise{1, 2, 3};
    return s;
  }

  static std::vector<float> normal_values() {
    std::vector<float> values(2 * kElements);
    std::mt19937 generator(1);
    std::normal_distribution<float> distribution;
    for (float& value : values) value = distribution(generator);
    return values;
  }

  std::vector<float> normal_ = normal_values();
  std::vector<std::vector<double>> buffers_{5, std::vector<double>(2 * kElements)};
  std::optional<std::string> filled_;  // the element type of x and dy
};

/// The best times of a call, of a copy and of the call's relative.
struct Result {
  std::string call;
  const char* relative;
  double seconds;
  double copy_seconds;
  double relative_seconds;
  double of_bound = 0;  // 0 if there is no bound

  double copies() const { return seconds / copy_seconds; }
  double relatives() const { return seconds / relative_seconds; }

  void take_best(const Result& again) {
    seconds = std::min(seconds, again.seconds);
    copy_seconds = std::min(copy_seconds, again.copy_seconds);
    relative_seconds = std::min(relative_seconds, again.relative_seconds);
  }
};

double share_of_bound(const Result& result) {
  for (const OwnBound& own : kOwnBounds) {
    if (std::regex_search(result.call, own.calls))
      return own.copies > 0 ? result.copies() / own.copies : 0;
  }
  return result.relatives() / kMostRelatives;
}

class Sweep {
 public:
  Sweep() {
    add_main_ops(ops_);
    add_code_ops(ops_);
    add_compat_ops(ops_);
    for (const char* name : kRelativeOps) {
      const auto is_named = [&](const Op& op) { return op.name == name; };
      relatives_.push_back(std::find_if(ops_.begin(), ops_.end(), is_named)->ready(usual_));
    }
  }

  /// A setting or a call that the library refuses is left out.
  void run(const Setting& setting, const std::regex& filter, std::vector<Result>& results) {
    std::optional<AnyStep> step;
    for (const Op& op : ops_) {
      const std::string call = op.name + setting.words();
      if ((setting.unusual() & ~op.factors) != 0 || !std::regex_search(call, filter)) continue;
      try {
        if (!step) step = memory_.step(setting);
        if (const Work work = op.ready(*step)) results.push_back(timed(call, op.relative, work));
      } catch (const std::invalid_argument&) {
        if (!step) return;
      }
    }
  }

 private:
  Result timed(const std::string& call, Relative relative, const Work& work) {
    work();
    const auto k = static_cast<std::size_t>(relative);
    return {call, kRelativeOps[k], seconds_of(work), seconds_of([&] { usual_memory_.copy(); }),
            seconds_of(relatives_[k])};
  }

  Ops ops_;
  Memory memory_;
  Memory usual_memory_;
  AnyStep usual_ = usual_memory_.step({});
  std::vector<Work> relatives_;
};

void print(std::vector<Result> results) {
  for (Result& result : results) result.of_bound = share_of_bound(result);
  std::stable_sort(results.begin(), results.end(),
                   [](const Result& a, const Result& b) { return a.of_bound > b.of_bound; });
  std::printf("%8s %8s %9s  %-19s  %s\n", "Of bound", "Copies", "Relatives", "Relative", "Call");
  std::size_t bounded = 0;
  std::size_t within[3] = {};
  for (const Result& r : results) {
    r.of_bound > 0 ? std::printf("%8.2f", r.of_bound) : std::printf("%8s", "-");
    std::printf(" %8.2f %9.2f  %-19s  %s\n", r.copies(), r.relatives(), r.relative, r.call.c_str());
    if (r.of_bound == 0) continue;
    ++bounded;
    for (int k = 0; k < 3; ++k) within[k] += r.of_bound <= 1 << k ? 1 : 0;
  }
  std::printf(
      "Of %zu calls with a bound, on %s: %zu are within it, %zu within twice that, and %zu "
      "within four times.\n",
      bounded, to_string(fq::instruction_set()).c_str(), within[0], within[1], within[2]);
}

}  // namespace
}  // namespace sweep

int main(int argc, char** argv) {
  CLI::App app("Times every op on 2^20 elements under many settings, on one thread.");
  std::string filter;
  int crossed = 40;
  int rounds = 3;
  unsigned seed = 0;
  bool scalar = false;
  bool avx2 = false;
  app.add_option("--filter", filter, "Only the calls in which this regular expression is found");
  app.add_option("--crossed", crossed, "How many settings differ from the usual in two factors")
      ->capture_default_str()
      ->check(CLI::NonNegativeNumber);
  app.add_option("--rounds", rounds, "Passes over the calls, of which each time is the best")
      ->capture_default_str()
      ->check(CLI::PositiveNumber);
  app.add_option("--seed", seed, "Chooses those settings");
  app.add_flag("--avx2", avx2, "Use AVX2, on a machine that also has AVX-512")
      ->excludes(app.add_flag("--scalar", scalar, "Use no vector instructions"));
  CLI11_PARSE(app, argc, argv);

  std::regex calls;
  try {
    calls = filter;
  } catch (const std::regex_error& error) {
    return app.exit(CLI::ValidationError("--filter", error.what()));
  }
  try {
    using Set = sweep::fq::InstructionSet;
    if (scalar || avx2)
      sweep::fq::experimental::use_instruction_set(avx2 ? Set::avx2 : Set::scalar);
  } catch (const std::invalid_argument& error) {
    return app.exit(CLI::ValidationError("--avx2", error.what()));
  }
  sweep::Sweep timer;
  std::vector<sweep::Result> results;
  for (int round = 0; round < rounds; ++round) {
    std::vector<sweep::Result> again;
    for (const auto& setting : sweep::settings(crossed, seed)) timer.run(setting, calls, again);
    if (round == 0) results = again;
    for (std::size_t i = 0; i < results.size(); ++i) results[i].take_best(again.at(i));
  }
  if (results.empty()) return app.exit(CLI::ValidationError("--filter", "no call matches it"));
  sweep::print(std::move(results));
}
