// Tensors whose memory a traversal crosses, and long tensors of codes of every type.
#include <cmath>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

struct Crossed {
  Shape shape;
  Shape strides;
};

/// Whole and partial patches and bands, very short rows and columns, padding, reversed axes, and
/// rows that get gaps in a band.
const Crossed kCrossed[] = {
    {{128, 64}, {1, 128}},       {{301, 331}, {1, 304}}, {{3, 1000}, {1, 3}},
    {{3000, 3}, {1, 3000}},      {{70, 90}, {1, -70}},   {{2, 37, 9, 10}, {3330, 1, 370, 37}},
    {{33, 20, 7}, {1, 280, 40}}, {{75, 1280}, {1, 75}},  {{2, 19, 16, 16}, {4864, 1, 304, 19}}};

/// Whole numbers that every real type holds, with no period that a shape has.
Values counting(const Shape& shape, int lowest, int count) {
  Values values(static_cast<std::size_t>(shape.elements()));
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = lowest + static_cast<double>((i + i / 251) % static_cast<std::size_t>(count));
  return values;
}

TEST_CASE("an operand in another order of axes is read, written and added to") {
  const QParams ones(symmetric(qint8), 1.0F);
  for (const Crossed& layout : kCrossed) {
    const Shape& shape = layout.shape;
    const Values values = counting(shape, -60, 113);
    Values doubled = values;
    for (double& each : doubled) each *= 2;
    Buffer x = dense_buffer(Type::float32, shape);
    x.assign(values);
    for (const Type type : {Type::float32, Type::half}) {
      INFO(to_string(shape) << " with strides " << to_string(layout.strides));
      for_each_runner(shape, [&](const Options& options) {
        Buffer y(type, shape, layout.strides);
        fake_quant(view_as<float>(x), ones, out(y), options);
        REQUIRE(same_values(values_of(y), values));
        fake_quant_backward(in(y), view_as<float>(x), ones, add_to(out(y)), options);
        REQUIRE(same_values(values_of(y), doubled));
      });
    }
  }
}

TEST_CASE("a backward gives the same where x alone lies in another order") {
  const Shape shape = GENERATE(Shape{70, 96}, Shape{520, 1024});
  Scheme scheme = symmetric(qint4, per_group(-1, 32));
  scheme.rounding = GENERATE(Rounding::half_even, Rounding::stochastic);
  Dice dice(1);
  Buffer x = dense_buffer(Type::float32, shape);
  x.assign(values_of(dice.normals(static_cast<std::size_t>(shape.elements()))));
  Floats scales = dice.normals(static_cast<std::size_t>(shape.elements() / 32));
  for (float& scale : scales) scale = 0.1F + std::abs(scale) / 10;
  const QParams q(scheme, scales);
  Options options;
  options.noise = kProblemNoise;
  Buffer dense = dense_buffer(Type::float32, shape);
  Buffer crossed(Type::float32, shape, {1, shape[0]});
  for (Buffer* gradient : {&dense, &crossed}) {
    gradient->assign(counting(shape, 1, 113));
    fake_quant_backward(in(*gradient), view_as<float>(x), q, overwrite(*gradient), options);
  }
  CHECK(same_bits(values_of(crossed), values_of(dense)));
}

TEST_CASE("a dynamic op and a rotation write every part of a crossed output") {
  const Shape shape{290, 256};
  Buffer x = dense_buffer(Type::float32, shape);
  x.assign(values_of(Dice(1).normals(290 * 256)));
  for_each_runner(shape, [&](const Options& options) {
    Buffer dense = dense_buffer(Type::float32, shape);
    Buffer crossed(Type::float32, shape, {1, 290});
    for (Buffer* y : {&dense, &crossed})
      dynamic_fake_quant(view_as<float>(x), parse_scheme("int4 group:32"), out(*y), options);
    REQUIRE(same_bits(values_of(crossed), values_of(dense)));
    for (const Rotation& rotation : {Rotation{32}, Rotation{2, {}, 0}}) {
      for (Buffer* y : {&dense, &crossed}) hadamard(view_as<float>(x), rotation, out(*y), options);
      REQUIRE(same_bits(values_of(crossed), values_of(dense)));
    }
  });
}

template <class Code>
void check_packing(Type type, const Crossed& layout, int bits, bool is_signed) {
  INFO(to_string(layout.shape) << ", " << bits << " bits in " << sizeof(Code) << " bytes");
  const IntFormat format = is_signed ? qint(bits) : quint(bits);
  const Values values = counting(layout.shape, static_cast<int>(format.qmin), 1 << bits);
  std::vector<std::uint8_t> want((values.size() * bits + 7) / 8);
  for (std::size_t at = 0; at < values.size() * bits; ++at) {
    const auto code = static_cast<unsigned>(static_cast<int>(values[at / bits]));
    want[at / 8] |= static_cast<std::uint8_t>((code >> at % bits & 1U) << at % 8);
  }
  for_each_instruction_set([&] {
    Buffer codes(type, layout.shape, layout.strides);
    unpack(want, format, view_as<Code>(codes), bits);
    REQUIRE(same_values(values_of(codes), values));
    REQUIRE(pack(view_as<Code>(codes), format, bits) == want);
  });
}

TEST_CASE("long tensors of codes pack bit by bit, in any type and layout") {
  for (int bits = 1; bits <= 8; ++bits) {
    for (const Crossed& layout : {Crossed{{4099}, {1}}, kCrossed[4]}) {
      check_packing<std::int8_t>(Type::int8, layout, bits, true);
      check_packing<std::uint8_t>(Type::uint8, layout, bits, false);
      check_packing<std::int16_t>(Type::int16, layout, bits, bits % 2 == 0);
      check_packing<std::int32_t>(Type::int32, layout, bits, bits % 2 == 1);
    }
  }
}

template <class Code>
void check_stray_code(Code stray) {
  const QParams q(symmetric(IntFormat{-7, 7}), 1.0F);
  for (std::size_t place = 0; place < 4200; place += 131) {
    std::vector<Code> codes(4200, 7);
    codes[place] = stray;
    for_each_instruction_set([&] {
      CHECK_REFUSED(("got " + std::to_string(stray)).c_str(), dequantize(codes, q));
      CHECK_REFUSED("lie in [-7,7]", pack(codes, q.scheme().format));
    });
  }
}

TEST_CASE("one stray code is found anywhere in a long tensor") {
  check_stray_code<std::int8_t>(-8);
  check_stray_code<std::uint8_t>(249);
  check_stray_code<std::int16_t>(256);
  check_stray_code<std::int32_t>(8);
  check_stray_code<std::int64_t>(std::int64_t{1} << 32);

  std::vector<std::uint8_t> bytes(2100, 0x11);
  bytes[2000] = 0x81;
  std::vector<std::int8_t> codes(4200, 5);
  CHECK_REFUSED("got -8", unpack(bytes, IntFormat{-7, 7}, codes));
  CHECK(std::accumulate(codes.begin(), codes.end(), 0) == 5 * 4200);
}

}  // namespace
}  // namespace fakequant::test
