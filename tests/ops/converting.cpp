// The loops that convert elements in registers, beside the same calls on floats.
#include <cstdint>
#include <iterator>
#include <limits>
#include <string>
#include <vector>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

constexpr const char* kHotSchemes[] = {"int8",         "int4 pytorch", "uint8",
                                       "uint4 offset", "e4m3fn",       "nf4"};

/// Every bit pattern, in an order that puts NaNs among the numbers, and then a short batch.
template <class Real>
std::vector<Real> every_value() {
  std::vector<Real> values(65536 + 13);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = Eigen::numext::bit_cast<Real>(static_cast<std::uint16_t>(i * 40503));
  return values;
}

template <class Real>
Values narrowed_to(const Floats& floats) {
  return values_of(std::vector<Real>(floats.begin(), floats.end()));
}

template <class Real>
void check_short_reals(const Scheme& scheme, float scale) {
  const std::vector<Real> x = every_value<Real>();
  const std::vector<Real> dy(x.rbegin(), x.rend());
  const Floats wide_x(x.begin(), x.end());
  const Floats wide_dy(dy.begin(), dy.end());
  const Floats zero_point = scheme.symmetry == Symmetry::symmetric ? Floats{} : Floats{3};
  const QParams q(scheme, Floats{scale}, zero_point);
  for_each_runner({x.size()}, [&](const Options& options) {
    CHECK(
        same_bits(values_of(fake_quant(x, q, options)), narrowed_to<Real>(fake_quant(wide_x, q))));
    CHECK(same_bits(values_of(fake_quant_backward(dy, x, q, options)),
                    narrowed_to<Real>(fake_quant_backward(wide_dy, wide_x, q))));
  });
}

TEST_CASE("16-bit floats get the results of floats, narrowed once") {
  for (const char* words : kHotSchemes) {
    INFO(words);
    // Under the first scale, some levels are ties between two values of bfloat16.
    for (const float scale : {3.0F, 0.0371F}) {
      check_short_reals<Eigen::bfloat16>(parse_scheme(words), scale);
      check_short_reals<Eigen::half>(parse_scheme(words), scale);
    }
  }
}

template <class Real>
void check_kept_infinities(const char* words, std::size_t place) {
  const Floats normals = Dice(1).normals(70000);
  std::vector<Real> x(normals.begin(), normals.end());
  const QParams q = dynamic_qparams(x, parse_scheme(words));
  Values want = values_of(fake_quant(x, q));
  for (const std::size_t at : {place, place + 9}) {
    x[at] = Real(-kInf);
    want[at] = -kInf;
  }
  for_each_runner({x.size()}, [&](Options options) {
    std::int64_t count = 0;
    options.non_finite = &count;
    options.keeps_infinities = true;
    CHECK(same_bits(values_of(fake_quant(x, q, options)), want));
    CHECK(count == 2);
  });
}

TEST_CASE("an infinity is kept and counted once, wherever it lies in a long tensor") {
  for (const char* words : {"int8", "int4 group:16", "e4m3fn group:32", "int8 paddle"}) {
    for (const std::size_t place : {0, 40000, 69990}) {
      INFO(words << " at " << place);
      check_kept_infinities<float>(words, place);
      check_kept_infinities<Eigen::bfloat16>(words, place);
    }
  }
}

TEST_CASE("a learned step of bfloat16 has the sums of floats") {
  const Floats normals = Dice(1).normals(4096);
  const std::vector<Eigen::bfloat16> x(normals.begin(), normals.end());
  const std::vector<Eigen::bfloat16> dy(x.rbegin(), x.rend());
  const Floats scale(32, 0.21F);
  const LsqParams params{parse_scheme("int4 group:128"), scale};
  const auto want = lsq_backward(Floats(dy.begin(), dy.end()), Floats(x.begin(), x.end()), params);
  const auto got = lsq_backward(dy, x, params);
  CHECK(same_bits(values_of(got.x), values_of(want.x)));
  CHECK(same_bits(values_of(got.scale), values_of(want.scale)));
}

/// No loop converts to or from 64-bit codes.
template <class Code>
void check_codes_of_type(const Floats& x, const QParams& q) {
  if (q.scheme().format.codes().qmin < std::numeric_limits<Code>::min() ||
      q.scheme().format.codes().qmax > std::numeric_limits<Code>::max()) {
    return;
  }
  const auto want = quantize<std::int64_t>(x, q);
  const auto got = quantize<Code>(x, q);
  CHECK(same_bits(values_of(got.codes), values_of(want.codes)));
  CHECK(got.counts.nan == 2);
  CHECK(got.counts.clipped == want.counts.clipped);
  CHECK(same_bits(values_of(dequantize(got)), values_of(dequantize(want))));
}

TEST_CASE("codes are the same in every type that holds them") {
  std::vector<const char*> schemes(std::begin(kHotSchemes), std::end(kHotSchemes));
  schemes.insert(schemes.end(), {"int16", "uint16"});
  for (const char* words : schemes) {
    for (const char* groups : {" tensor", " group:32", " group:16"}) {
      INFO(words << groups);
      Floats x = Dice(1).normals(2048 + (groups[1] == 't' ? 13 : 0));
      const QParams q = dynamic_qparams(x, parse_scheme(std::string(words) + groups));
      for (float& value : x) value *= 1.1F;
      x[70] = x.back() = kNaN;
      check_codes_of_type<std::int8_t>(x, q);
      check_codes_of_type<std::uint8_t>(x, q);
      check_codes_of_type<std::int16_t>(x, q);
      check_codes_of_type<std::uint16_t>(x, q);
      check_codes_of_type<std::int32_t>(x, q);
    }
  }
}

}  // namespace
}  // namespace fakequant::test
