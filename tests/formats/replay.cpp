// Small floats against ml_dtypes and gfloat, and block formats against torchao.
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include <fakequant/fakequant.hpp>
#include "support/records.hpp"

namespace fakequant::test {
namespace {

using Bytes = std::vector<std::uint8_t>;
using Floats = std::vector<float>;

FloatFormat format_of(const Case& c) {
  if (!c.has("format")) {
    return {static_cast<int>(c.integer("exponent_bits")),
            static_cast<int>(c.integer("mantissa_bits"))};
  }
  const std::map<std::string, FloatFormat> formats{
      {"float8_e4m3fn", float8_e4m3fn},
      {"float8_e5m2", float8_e5m2},
      {"float8_e4m3fnuz", float8_e4m3fnuz},
      {"float8_e5m2fnuz", float8_e5m2fnuz},
      {"float6_e3m2fn", float6_e3m2fn},
      {"float6_e2m3fn", float6_e2m3fn},
      {"float4_e2m1fn", float4_e2m1fn},
      {"float8_e4m3", {4, 3, FloatSpecials::ieee}},
      {"float8_e3m4", {3, 4, FloatSpecials::ieee}},
      {"float8_e4m3b11fnuz", {4, 3, FloatSpecials::nan_negative_zero, 11}}};
  return formats.at(c.text("format"));
}

/// Checks the value of every code, and the code and value of every input.
void check_elements(const Case& c, Rounding rounding, const std::string& codes_name) {
  Scheme scheme = symmetric(format_of(c));
  scheme.rounding = rounding;
  const QParams q(scheme, {1.0F});
  const Floats values = c.array<float>("values").values;
  Bytes every_code(values.size());
  std::iota(every_code.begin(), every_code.end(), std::uint8_t{0});
  check_same_bits(dequantize(every_code, q), values);

  const Floats x = c.array<float>("x").values;
  const Bytes codes = c.array<std::uint8_t>(codes_name).values;
  Floats y;
  for (const std::uint8_t code : codes) y.push_back(values.at(code));
  check_same_bits(quantize<std::uint8_t>(x, q).codes, codes);
  check_same_bits(fake_quant(x, q), y);
  check_same_bits(fake_quant(c.array<double>("x").values, q), y);
}

/// Checks the values and the stored codes, and returns the parameters.
QParams check_blocks(const Case& c, const Scheme& scheme) {
  const Array<float> x = c.array<float>("x");
  const auto got = dynamic_fake_quant(x.view(), scheme);
  check_same_bits(got.y, c.array<float>("y").values);
  const auto stored = quantize<std::uint8_t>(x.view(), got.qparams);
  const Bytes bytes = scheme.format.bits() == 4 ? pack(stored.codes, scheme.format)
                                                : Bytes(stored.codes.begin(), stored.codes.end());
  check_same_bits(bytes, c.array<std::uint8_t>("codes").values);
  check_same_bits(dequantize(stored), got.y);
  return got.qparams;
}

TEST_CASE("Every code, midpoint and neighbour agrees with ml_dtypes", "[replay]") {
  for (const Case& c : cases("formats", "ml_dtypes")) {
    INFO(c.label());
    check_elements(c, Rounding::half_even, "codes");
  }
}

TEST_CASE("Every code, midpoint and neighbour agrees with gfloat in each rounding", "[replay]") {
  for (const Case& c : cases("formats", "gfloat")) {
    for (const Rounding rounding : {Rounding::half_even, Rounding::half_away, Rounding::floor,
                                    Rounding::ceil, Rounding::toward_zero}) {
      INFO(c.label() << ", " << to_string(rounding));
      check_elements(c, rounding, to_string(rounding));
    }
  }
}

TEST_CASE("MX blocks agree with torchao under each scale rule", "[replay]") {
  const std::map<std::string, ScaleRule> rules{{"floor", ScaleRule::mx_floor},
                                               {"ceil", ScaleRule::mx_ceil},
                                               {"rceil", ScaleRule::mx_rceil},
                                               {"even", ScaleRule::mx_even}};
  for (const Case& c : cases("formats", "mx")) {
    INFO(c.label());
    const QParams q = check_blocks(c, mx(format_of(c), rules.at(c.text("rule"))));
    check_same_bits(scale_codes(q), c.array<std::uint8_t>("scale_codes").values);
  }
}

TEST_CASE("MXINT8 blocks agree with gfloat", "[replay]") {
  for (const Case& c : cases("formats", "mxint8")) {
    const Array<float> x = c.array<float>("x");
    check_same_bits(dynamic_fake_quant(x.view(), mxint8()).y, c.array<float>("y").values);
  }
}

TEST_CASE("NVFP4 blocks and both of their scales agree with torchao", "[replay]") {
  for (const Case& c : cases("formats", "nvfp4")) {
    INFO(c.label());
    const Floats scale = c.array<float>("scale").values;
    if (c.has("tensor_scale")) {
      const QParams q = check_blocks(c, nvfp4());
      check_same_bits(q.scale(), scale);
      CHECK(q.tensor_scale() == c.array<float>("tensor_scale").values[0]);
    } else {
      const Array<float> x = c.array<float>("x");
      check_same_bits(fake_quant(x.view(), QParams(nvfp4(), scale)), c.array<float>("y").values);
    }
  }
}

}  // namespace
}  // namespace fakequant::test
