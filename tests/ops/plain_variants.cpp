// Each op's plain variants, beside its general one, on the values at which a level changes.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

/// A NaN and other odd values; and the levels, two more past each end and the ties between them
/// all, each with the floats beside it. The result is whole batches.
Floats around_every_level(const Scheme& scheme) {
  std::vector<std::int32_t> codes;
  for (auto code = scheme.format.codes().qmin; code <= scheme.format.codes().qmax; ++code)
    codes.push_back(static_cast<std::int32_t>(code));
  Floats levels = floats_of(values_of(dequantize(codes, QParams(symmetric(scheme.format), 1.0F))));
  levels.erase(
      std::remove_if(levels.begin(), levels.end(), [](float v) { return !std::isfinite(v); }),
      levels.end());
  std::sort(levels.begin(), levels.end());
  for (int k = 0; k < 2; ++k) {
    levels.push_back(2 * levels.back() - levels[levels.size() - 2]);
    levels.insert(levels.begin(), 2 * levels[0] - levels[1]);
  }
  Floats x{kNaN, kInf, -kInf, 0, -0.0F, 1e-42F, -1e-42F, 3e38F, -3e38F};
  for (std::size_t i = 1; i < levels.size(); ++i) {
    for (const float at : {levels[i], (levels[i - 1] + levels[i]) / 2})
      x.insert(x.end(), {std::nextafter(at, -kInf), at, std::nextafter(at, kInf)});
  }
  x.resize((x.size() + 31) / 32 * 32, 0.5F);
  return x;
}

std::map<std::string, Values> results_of_each_op(const Floats& x, const QParams& q) {
  std::map<std::string, Values> results;
  const Floats dy = Dice(1).normals(x.size());
  results["backward"] = values_of(fake_quant_backward(dy, x, q));
  const auto real = quantize(x, q);
  results["codes"] = values_of(real.codes);
  results["counts"] = {static_cast<double>(real.counts.nan),
                       static_cast<double>(real.counts.clipped)};
  results["decoded"] = values_of(dequantize(real));

  // An infinite term would hide the others of a sum.
  Floats bounded = x;
  for (float& value : bounded) value = std::clamp(value, -1e6F, 1e6F);
  Floats finite = bounded;
  finite[0] = 0;
  const Health report = health(finite, q);
  results["health"] = {report.sqnr_db, report.clipped_low_share, report.clipped_high_share,
                       report.flushed_share, static_cast<double>(report.levels_used)};
  LsqParams params{q.scheme(), q.scale()};
  if (q.scheme().symmetry != Symmetry::symmetric) params.zero_point = q.zero_point();
  const auto learned = lsq_backward(dy, bounded, params);
  results["lsq dx"] = values_of(learned.x);
  results["lsq scale"] = values_of(learned.scale);

  Floats v(x.size());
  ada_round_initialize(x, q, v);
  results["first v"] = values_of(v);
  for (const auto method :
       {LearnedRounding::auto_round, LearnedRounding::ada_round, LearnedRounding::hard_ada_round}) {
    const std::string name = "method " + std::to_string(static_cast<int>(method));
    const auto gradients = learned_round_backward(dy, bounded, q, dy, method);
    results[name + " y"] = values_of(learned_round(x, q, dy, method));
    results[name + " dx"] = values_of(gradients.x);
    results[name + " dv"] = values_of(gradients.v);
    results[name + " scale"] = values_of(gradients.scale);
  }
  return results;
}

TEST_CASE("the plain variants of each op agree with the scalar path beside every level") {
  // The highest level is an even number of steps in e4m3fn, and an odd one in the other floats.
  const char* words = GENERATE("int4", "uint4", "uint4 offset", "int4 signed_scales", "e4m3fn",
                               "e5m2", "e2m1fn", "e3m2fn", "nf4", "nf4 signed_scales",
                               "codebook[3]{-1,1,4}", "codebook[4]{-9,-5,-2,-1}");
  INFO(words);
  const Scheme scheme = parse_scheme(words);
  const float scale = scheme.signed_scales ? -2 : 2;
  const QParams q(scheme, Floats{scale},
                  scheme.symmetry == Symmetry::symmetric ? Floats{} : Floats{3});
  Floats x = around_every_level(scheme);
  for (float& value : x) value *= 2;

  std::map<std::string, Values> first;
  for_each_instruction_set([&] {
    const auto results = results_of_each_op(x, q);
    if (first.empty()) first = results;
    for (const auto& result : results) {
      INFO(result.first);
      CHECK(same_bits(result.second, first[result.first]));
    }
  });
}

}  // namespace
}  // namespace fakequant::test
