// Puts every float through each named format, and compares the SIMD path with the scalar one.
#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

#include <fakequant/fakequant.hpp>

namespace fq = fakequant;

namespace {

constexpr std::uint64_t kAllFloats = std::uint64_t{1} << 32;
constexpr std::size_t kBatch = 1 << 14;

struct Results {
  std::vector<float> y = std::vector<float>(kBatch);
  std::vector<std::int16_t> codes = std::vector<std::int16_t>(kBatch);
  std::vector<float> dx = std::vector<float>(kBatch);

  void compute(fq::InstructionSet set, const std::vector<float>& x, const fq::QParams& q,
               const fq::Options& options) {
    static const std::vector<float> ones(kBatch, 1);
    fq::experimental::use_instruction_set(set);
    fq::fake_quant(x, q, y, options);
    fq::quantize(x, q, codes, options);
    fq::fake_quant_backward(ones, x, q, dx, options);
  }
};

bool same(float a, float b) {
  return (a == b && std::signbit(a) == std::signbit(b)) || (std::isnan(a) && std::isnan(b));
}

/// How many of the floats gave another value, code or gradient.
std::uint64_t sweep(const fq::QParams& q, fq::InstructionSet simd, std::uint64_t stride) {
  std::vector<float> x(kBatch);
  Results want;
  Results got;
  fq::Options options;
  std::uint64_t differences = 0;
  for (std::uint64_t next = 0; next < kAllFloats;) {
    options.noise = fq::Noise{0, 0, next};
    for (float& value : x) {
      const auto bits = static_cast<std::uint32_t>(next);
      std::memcpy(&value, &bits, sizeof value);
      next += stride;
    }
    want.compute(fq::InstructionSet::scalar, x, q, options);
    got.compute(simd, x, q, options);
    for (std::size_t i = 0; i < kBatch; ++i) {
      if (same(got.y[i], want.y[i]) && got.codes[i] == want.codes[i] && got.dx[i] == want.dx[i])
        continue;
      if (differences++ == 0) std::printf("first difference at x = %a\n", x[i]);
    }
  }
  return differences;
}

}  // namespace

int main(int argc, char** argv) {
  std::uint64_t stride = 1;
  bool all_roundings = false;
  CLI::App app(
      "Compares the SIMD path with the scalar one, for every float and each named format.");
  app.add_option("--stride", stride, "Take only every Nth bit pattern")
      ->check(CLI::Range(1, 1 << 18));
  app.add_flag("--all-roundings", all_roundings, "Sweep all seven roundings, not only half_even");
  CLI11_PARSE(app, argc, argv);

  const fq::InstructionSet simd = fq::instruction_set();
  if (simd == fq::InstructionSet::scalar) {
    std::puts("This machine has no SIMD path to compare.");
    return 2;
  }
  std::uint64_t total = 0;
  for (const fq::Format& format : std::vector<fq::Format>{
           fq::float8_e4m3fn, fq::float8_e5m2, fq::float8_e4m3fnuz, fq::float8_e5m2fnuz,
           fq::float6_e3m2fn, fq::float6_e2m3fn, fq::float4_e2m1fn, fq::nf4, fq::qint8}) {
    for (int rounding = 0; rounding < (all_roundings ? 7 : 1); ++rounding) {
      fq::Scheme scheme = fq::symmetric(format);
      scheme.rounding = static_cast<fq::Rounding>(rounding);
      const std::uint64_t differences = sweep(fq::QParams(scheme, {1}), simd, stride);
      std::printf("%-14s %-12s %s differences\n", to_string(format).c_str(),
                  to_string(scheme.rounding).c_str(), std::to_string(differences).c_str());
      std::fflush(stdout);
      total += differences;
    }
  }
  return total == 0 ? 0 : 1;
}
