#include "fakequant/compat/onnx.hpp"

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <fakequant/fakequant.hpp>
#include "support/records.hpp"

namespace fakequant::test {
namespace {

namespace onnx = compat::onnx;
using Floats = std::vector<float>;

Format type_of(const Case& c) {
  const std::map<std::string, Format> types{{"UINT8", quint8},
                                            {"INT8", qint8},
                                            {"UINT16", quint16},
                                            {"INT16", qint16},
                                            {"UINT4", quint4},
                                            {"INT4", qint4},
                                            {"UINT2", quint2},
                                            {"INT2", qint2},
                                            {"FLOAT8E4M3FN", float8_e4m3fn},
                                            {"FLOAT8E5M2", float8_e5m2},
                                            {"FLOAT8E4M3FNUZ", float8_e4m3fnuz},
                                            {"FLOAT8E5M2FNUZ", float8_e5m2fnuz},
                                            {"FLOAT4E2M1", float4_e2m1fn}};
  return types.at(c.text("type"));
}

template <class Real>
void replay_linear_pair(const Case& c) {
  const Array<Real> x = c.array<Real>("x");
  const Array<Real> scale = c.array<Real>("scale");
  const Array<std::int32_t> zero_point = c.array<std::int32_t>("zero_point");
  onnx::Attributes attributes;
  attributes.dtype = type_of(c);
  if (c.has("axis")) attributes.axis = static_cast<int>(c.integer("axis"));
  if (c.has("block_size")) attributes.block_size = c.integer("block_size");

  if (c.has("precision")) attributes.precision = onnx::Precision::float32;

  const auto codes =
      onnx::quantize_linear<std::int32_t>(x.view(), scale.view(), zero_point.view(), attributes);
  const Floats y = c.array<float>("y").values;
  check_same_bits(codes, c.array<std::int32_t>("codes").values);
  check_same_bits(onnx::dequantize_linear<Real>(codes, scale.view(), zero_point.view(), attributes),
                  y);
  if (sizeof(Real) == 2 && !c.has("precision")) return;
  check_same_bits(fake_quant(x.view(), onnx::qparams(scale.view(), zero_point.view(), attributes)),
                  y);
}

TEST_CASE("QuantizeLinear and DequantizeLinear give ONNX's bits, as fake_quant does", "[onnx]") {
  for (const Case& c : cases("onnx", "linear_pair")) {
    INFO(c.label());
    if (c.text("real") == "float16") {
      replay_linear_pair<Eigen::half>(c);
    } else if (c.text("real") == "bfloat16") {
      replay_linear_pair<Eigen::bfloat16>(c);
    } else {
      replay_linear_pair<float>(c);
    }
  }
}

template <class Real, class Scale>
void replay_mixed_types(const Case& c) {
  onnx::Attributes attributes;
  attributes.dtype = type_of(c);
  if (c.has("precision")) attributes.precision = onnx::Precision::float32;
  check_same_bits(onnx::quantize_linear<std::int32_t>(
                      c.array<Real>("x").view(), c.array<Scale>("scale").view(), {}, attributes),
                  c.array<std::int32_t>("codes").values);
}

TEST_CASE("QuantizeLinear divides in the type of the scale, whatever that of x", "[onnx]") {
  for (const Case& c : cases("onnx", "mixed_types")) {
    INFO(c.label());
    if (c.text("real") == "float16") {
      replay_mixed_types<Eigen::half, float>(c);
    } else {
      replay_mixed_types<float, Eigen::half>(c);
    }
  }
  // In bfloat16, 257 is a tie between 256 and 258, and goes to the even one.
  const std::vector<Eigen::bfloat16> one{Eigen::bfloat16(1)};
  const std::vector<std::int16_t> zero{0};
  CHECK(onnx::quantize_linear<std::int16_t>(Floats{257}, one, zero)[0] == 256);
  CHECK(onnx::quantize_linear<std::int16_t>(std::vector<double>{257}, one, zero)[0] == 256);
}

TEST_CASE("DequantizeLinear overflows to infinity, as ONNX Runtime does", "[onnx]") {
  for (const Case& c : cases("onnx", "overflowing_values")) {
    check_same_bits(onnx::dequantize_linear<Eigen::half>(c.array<std::int8_t>("codes").view(),
                                                         c.array<Eigen::half>("scale").view()),
                    c.array<float>("y").values);
  }
}

TEST_CASE("ONNX's ops refuse the bytes of stored scales", "[onnx]") {
  const std::vector<std::uint8_t> half_as_e8m0{126};
  CHECK_THROWS_WITH(onnx::dequantize_linear(std::vector<std::int8_t>{1}, half_as_e8m0),
                    ContainsSubstring("the scales are bytes"));
  CHECK_THROWS_WITH(onnx::quantize_linear(Floats{1}, half_as_e8m0),
                    ContainsSubstring("the scales are bytes"));
}

TEST_CASE("Codes pack and unpack in ONNX's order", "[onnx]") {
  int compared = 0;
  for (const Case& c : cases("onnx", "linear_pair")) {
    if (!c.has("packed")) continue;
    INFO(c.label());
    const Array<std::int8_t> codes = c.array<std::int8_t>("codes");
    const std::vector<std::uint8_t> bytes = c.array<std::uint8_t>("packed").values;
    CHECK(pack(codes.view(), type_of(c)) == bytes);
    Array<std::int8_t> unpacked = like(codes);
    unpack(bytes, type_of(c), unpacked.view());
    CHECK(unpacked.values == codes.values);
    ++compared;
  }
  CHECK(compared >= 30);
}

TEST_CASE("DynamicQuantizeLinear gives ONNX's bits", "[onnx]") {
  for (const Case& c : cases("onnx", "dynamic_quantize_linear")) {
    INFO(c.label());
    const auto got = onnx::dynamic_quantize_linear(c.array<float>("x").values);
    check_same_bits(got.codes, c.array<float>("codes").values);
    check_same_bits(got.qparams.scale(), c.array<float>("scale").values);
    check_same_bits(got.qparams.zero_point(), c.array<float>("zero_point").values);
  }
}

TEST_CASE("ONNX's type of code follows the zero point, and is uint8 without one", "[onnx]") {
  const Floats x{-300, -1, 300};
  const Floats scale{1};
  CHECK(onnx::quantize_linear(x, scale) == std::vector<std::uint8_t>{0, 0, 255});
  std::vector<std::int8_t> codes(3);
  CHECK(onnx::quantize_linear(x, scale, std::vector<std::int8_t>{-3}, codes).clipped == 2);
  CHECK(codes == std::vector<std::int8_t>{-128, -4, 127});
  Floats y(3);
  onnx::dequantize_linear(codes, scale, {}, y);
  CHECK(y == Floats{-128, -4, 127});
  CHECK(onnx::dequantize_linear(std::vector<std::int32_t>{-70000}, scale) == Floats{-70000});
}

TEST_CASE("ONNX's ops refuse scales that fit no mode", "[onnx]") {
  const NdArray<float> x({2, 2}, {1, 2, 3, 4});
  CHECK_THROWS_WITH(onnx::quantize_linear(x, x),
                    ContainsSubstring("a 2x2 scale needs a block_size"));
  CHECK_THROWS_WITH(onnx::quantize_linear(x, x, {}, {1, 2}),
                    ContainsSubstring("needs 2 scales, got 4"));
  CHECK_THROWS_WITH(onnx::quantize_linear(x, x, {}, {1, -1}), ContainsSubstring("negative"));
  CHECK_THROWS_WITH(onnx::quantize_linear(x, Floats{1}, std::vector<std::int64_t>{0}),
                    ContainsSubstring("no int64 codes"));
}

}  // namespace
}  // namespace fakequant::test
