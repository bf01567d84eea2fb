// -Ofast changes no bit, and neither does the flush-to-zero that linking with it turns on.
#include "fast_math.hpp"

#include <cfenv>
#include <cmath>
#include <limits>

#include "expect.hpp"

namespace {

/// Blocks of 32: zeros, subnormals, values that are not finite, and ties that a reciprocal moves.
std::vector<float> hard_inputs() {
  using Limits = std::numeric_limits<float>;
  std::vector<float> x(32, 0);
  for (int i = -16; i < 16; ++i) x.push_back(static_cast<float>(i) * 0x1p-130F);
  x.insert(x.end(), {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(), -0.0F});
  for (int i = -200; i <= 200; ++i) x.push_back(static_cast<float>(i + 0.5) / 10);
  return x;
}

bool flushes_to_zero() {
  const volatile float least = std::numeric_limits<float>::min();
  const volatile float half = least / 2;
  return half == 0;
}

}  // namespace

int main() {
  std::fenv_t after_ofast;
  std::fegetenv(&after_ofast);
#if defined(__linux__)
  expect(flushes_to_zero(), "linking with -Ofast turned on flush-to-zero");
#endif
  std::fesetenv(FE_DFL_ENV);
  expect(!flushes_to_zero(), "the reference keeps subnormals");
  const std::vector<float> x = hard_inputs();
  std::vector<float> dy(x.size());
  for (std::size_t i = 0; i < dy.size(); ++i) dy[i] = std::sin(static_cast<float>(i));
  const Bits reference = results(x, dy);

  const fakequant::InstructionSet best = fakequant::instruction_set();
  for (const fakequant::InstructionSet set : {best, fakequant::InstructionSet::scalar}) {
    std::printf("%s\n", fakequant::to_string(set).c_str());
    fakequant::experimental::use_instruction_set(set);
    std::fesetenv(FE_DFL_ENV);
    expect(results_with_ofast(x, dy) == reference, "-Ofast gives the same bits");
    std::fesetenv(&after_ofast);
    expect(results(x, dy) == reference, "flush-to-zero gives the same bits");
    expect(results_with_ofast(x, dy) == reference, "both together give the same bits");
  }
}
