// Scales for small floats and codebooks, MX and NVFP4, and the bytes that they are stored in.
#include <cmath>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using Bytes = std::vector<std::uint8_t>;

constexpr ScaleRule kMxRules[] = {ScaleRule::mx_floor, ScaleRule::mx_ceil, ScaleRule::mx_rceil,
                                  ScaleRule::mx_even};

/// Multiplies each group by its own power of two, and keeps finite values below 2^120.
void spread_magnitudes(Dice& dice, Problem& problem, int least, int most) {
  Values factor(problem.params.size());
  for (double& value : factor) value = std::exp2(dice.one_in(2) ? 0 : dice.between(least, most));
  Values x = problem.x.values();
  for (std::size_t i = 0; i < x.size(); ++i) {
    x[i] *= factor[problem.group[i]];
    if (std::isfinite(x[i]) && std::abs(x[i]) > 0x1p120) x[i] = 1;
  }
  problem.x.assign(x);
}

TEST_CASE("free scales fit small floats and codebooks") {
  const auto format = [](Dice& dice) {
    return dice.one_in(2) ? random_named_float(dice) : random_codebook(dice);
  };
  for_each_problem({100, 1, Data::finite}, format, [](Dice& dice, Problem& problem) {
    problem.scheme.scale_rule =
        dice.pick({ScaleRule::fit, ScaleRule::fit, ScaleRule::power_of_two});
    check_dynamic_against_reference(dice, problem);
  });
}

TEST_CASE("MX follows the definitions, under each rule and for blocks of any shape") {
  const auto format = [](Dice& dice) {
    return dice.one_in(5) ? Format(IntFormat{-127, 127}) : random_named_float(dice);
  };
  for_each_problem({200, 3, Data::wild}, format, [](Dice& dice, Problem& problem) {
    Scheme& scheme = problem.scheme;
    scheme.symmetry = Symmetry::symmetric;
    scheme.scale_rule = kMxRules[dice.between(0, 3)];
    if (scheme.format.kind() == FormatKind::integer) scheme.convention = Convention::onnx;
    spread_magnitudes(dice, problem, -150, 100);
    check_dynamic_against_reference(dice, problem);
    check_against_reference(dice, problem);
  });
}

TEST_CASE("NVFP4 follows the definitions, for blocks of any shape") {
  const auto format = [](Dice& /*dice*/) { return Format(float4_e2m1fn); };
  for_each_problem({80, 2, Data::wild}, format, [](Dice& dice, Problem& problem) {
    problem.scheme.scale_rule = ScaleRule::nvfp4;
    spread_magnitudes(dice, problem, -12, 4);
    check_dynamic_against_reference(dice, problem);
    check_against_reference(dice, problem);
  });
}

TEST_CASE("each MX rule raises the exponent from its published threshold on") {
  const auto after = [](float value) { return std::nextafter(value, kInf); };
  const std::pair<Scheme, float> first_raised[] = {
      {mxfp4(ScaleRule::mx_floor), 2},           {mxfp8(ScaleRule::mx_floor), 2},
      {mxfp4(ScaleRule::mx_ceil), after(1)},     {mxfp8(ScaleRule::mx_ceil), after(1)},
      {mxfp4(ScaleRule::mx_rceil), after(1.5F)}, {mxfp8(ScaleRule::mx_rceil), after(1.75F)},
      {mxfp4(ScaleRule::mx_even), 1.75F},        {mxfp8(ScaleRule::mx_even), 1.9375F}};
  for_each_instruction_set([&] {
    for (const auto& [scheme, mantissa] : first_raised) {
      const int top_exponent = scheme.format == float4_e2m1fn ? 2 : 8;
      const NdArray<float> x({2, 1}, {std::nextafter(mantissa, 0.0F) * 8, mantissa * -8});
      const auto byte = static_cast<std::uint8_t>(127 + 3 - top_exponent);
      CHECK(scale_codes(dynamic_qparams(x, scheme)) ==
            Bytes{byte, static_cast<std::uint8_t>(byte + 1)});
    }
  });
}

TEST_CASE("an all-zero MX block stores the byte 0, and a short last block has its own scale") {
  Floats x(35);
  x[33] = 1.5F;
  for (const Scheme& scheme : {mxfp8(), mxfp6(), mxfp4(), mxint8()}) {
    INFO(to_string(scheme));
    const auto result = dynamic_fake_quant(x, scheme);
    CHECK(result.y == x);
    CHECK(result.qparams.scale().size() == 2);
    CHECK(scale_codes(result.qparams)[0] == 0);
  }
  const QParams q = dynamic_qparams(x, mxint8());
  CHECK(scale_codes(q)[1] == 127);
  CHECK(quantize(x, q).codes[33] == 96);
}

TEST_CASE("NVFP4 has a scale for the tensor and an E4M3 scale for every 16 elements") {
  Floats x(48);
  x[0] = -5376;
  x[16] = 36;
  x[17] = 16;
  const auto result = dynamic_fake_quant(x, nvfp4());
  CHECK(result.qparams.tensor_scale() == 2);
  CHECK(values_of(result.qparams.scale()) == Values{448, 3, 0x1p-6});
  CHECK(scale_codes(result.qparams) == Bytes{0x7E, 0x44, 0x08});
  CHECK(Floats{result.y[16], result.y[17]} == Floats{36, 18});
  CHECK(dynamic_fake_quant(Floats(16), nvfp4()).y == Floats(16));
}

TEST_CASE("observers and FakeQuantize give block formats the parameters of the dynamic op") {
  const NdArray<float> x({6, 70}, Dice(6).normals(420));
  for (const Scheme& scheme :
       {mxfp8(ScaleRule::mx_rceil), mxint8(), nvfp4(), symmetric(nf4, per_group(-1, 64)),
        symmetric(float8_e4m3fn, per_block({4, 32}))}) {
    INFO(to_string(scheme));
    const auto want =
        reference::fit(scheme, reference::extremes(scheme.granularity, x.shape(), values_of(x)));
    MinMaxObserver observer(scheme);
    observer.observe(x);
    CHECK(same_params(observer.qparams(), want));
    FakeQuantize quantizer(scheme);
    CHECK(same_bits(values_of(quantizer.forward(x)), values_of(dynamic_fake_quant(x, scheme).y)));
  }
}

TEST_CASE("codes pack in row-major order, the first in the low bits") {
  CHECK(pack(std::vector<int>{1, -2, 7, -8, 3}, qint4) == Bytes{0xE1, 0x87, 0x03});
  CHECK(pack(std::vector<int>{1, -2, 0, -1, 1}, qint2) == Bytes{0xC9, 0x01});
  CHECK(pack(std::vector<int>{3, 0, 1}, quint2) == Bytes{0x13});
  CHECK(pack(std::vector<int>{}, qint4).empty());
  Eigen::Matrix2i column_major;
  column_major << 1, 2, 3, 4;
  CHECK(pack(column_major, quint4) == Bytes{0x21, 0x43});
}

TEST_CASE("codes of 1 to 8 bits are one stream of bits") {
  CHECK(pack(std::vector<int>{-4, 3, -1}, qint(3), 3) == Bytes{0xDC, 0x01});
  CHECK(pack(std::vector<int>{-4, 3, -1}, qint(3)) == Bytes{0x3C, 0x0F});
  CHECK(pack(std::vector<int>{31, 1}, quint(5)) == Bytes{0x3F, 0x00});
  for (int bits = 1; bits <= 8; ++bits) {
    for (const IntFormat& format : {qint(bits), quint(bits)}) {
      std::vector<std::int64_t> codes;
      for (std::int64_t code = format.qmin; code <= format.qmax; ++code) codes.push_back(code);
      codes.push_back(format.qmin);
      Bytes want((codes.size() * bits + 7) / 8);
      for (std::size_t bit = 0; bit < codes.size() * bits; ++bit)
        want[bit / 8] |= (static_cast<std::uint64_t>(codes[bit / bits]) >> bit % bits & 1)
                         << bit % 8;
      CHECK(pack(codes, format, bits) == want);
      std::vector<std::int64_t> unpacked(codes.size());
      unpack(want, format, unpacked, bits);
      CHECK(unpacked == codes);
    }
  }
}

TEST_CASE("unpacked codes give the training forward") {
  const Shape shape{5, 37};
  const NdArray<float> x(shape, Dice(7).normals(185));
  for (const Scheme& scheme : {symmetric(qint4, per_channel(0)), affine(quint4, per_group(1, 8)),
                               affine(qint2), affine(quint(3)), symmetric(Codebook{-1, 1}),
                               symmetric(nf4, per_token()), mxfp4(), nvfp4()}) {
    INFO(to_string(scheme));
    const auto forward = dynamic_fake_quant(x, scheme);
    const Bytes bytes = pack(quantize(x, forward.qparams).codes, scheme.format);
    CHECK(bytes.size() == (scheme.format.bits() <= 2 ? 47 : 93));
    std::vector<std::int8_t> memory(185);
    const auto transposed = view(memory.data(), shape, {1, 5});
    unpack(bytes, scheme.format, transposed);
    CHECK(same_bits(values_of(dequantize(transposed, forward.qparams)), values_of(forward.y)));
  }
}

TEST_CASE("bad codes and bytes are refused, and nothing is written") {
  std::vector<std::uint8_t> codes(3, 9);
  CHECK_REFUSED("do not fit in 8 bits", pack(codes, quint(9)));
  CHECK_REFUSED("do not fit in 3 bits", pack(codes, quint4, 3));
  CHECK_REFUSED("from 1 to 8 bits, got 9", pack(codes, quint4, 9));
  CHECK_REFUSED("lie in [-8,7], got 9", pack(codes, qint4));
  CHECK_REFUSED("needs 2 bytes, got 1", unpack(Bytes{1}, quint4, codes));
  CHECK_REFUSED("hold [-8,7], got uint8", unpack(Bytes{1, 1}, qint4, codes));
  CHECK_REFUSED("lie in [0,7], got 15", unpack(Bytes{0x01, 0x0F}, quint(3), codes));
  CHECK_REFUSED("overlaps", unpack(Span<const std::uint8_t>(codes.data(), 2), quint4, codes));
  CHECK_REFUSED("plain floats", scale_codes(QParams(symmetric(qint4), {1})));
  CHECK(codes == Bytes(3, 9));
}

TEST_CASE("a combination with no meaning is refused by name") {
  const Floats one{1};
  const auto with = [](Scheme scheme, ScaleRule rule, Convention convention = Convention::onnx) {
    scheme.scale_rule = rule;
    scheme.convention = convention;
    return QParams(scheme, {1});
  };
  CHECK_REFUSED("only integer formats have zero points", affine(float8_e4m3fn));
  CHECK_REFUSED("affine codebook[16]", affine(nf4));
  CHECK_REFUSED("MX scales are for", mx(nf4));
  CHECK_REFUSED("MX scales are for", mx(quint8));
  CHECK_REFUSED("needs an mx_ scale rule, got fit", mxfp4(ScaleRule::fit));
  CHECK_REFUSED("nvfp4 scales are for small floats", with(symmetric(qint4), ScaleRule::nvfp4));
  CHECK_REFUSED("half_range is for integer", with(symmetric(nf4), ScaleRule::half_range));
  CHECK_REFUSED("convention is for integer",
                with(symmetric(nf4), ScaleRule::fit, Convention::paddle));
  CHECK_REFUSED("must be a power of two, got 3", QParams(mxfp8(), {3}));
  CHECK_REFUSED("must be an E4M3 value, got 17", QParams(nvfp4(), {17}));
  CHECK_REFUSED("only the nvfp4 scale rule has a tensor scale", QParams(mxfp8(), one, {}, 2));
  CHECK_REFUSED("tensor scale must be positive", QParams(nvfp4(), one, {}, 0));
  CHECK_REFUSED("mx_floor rule is not a free float", lsq(one, {mxfp4(), one}));
  CHECK_REFUSED("nvfp4 rule is not a free float", PactQuantizer(nvfp4()));
  CHECK_REFUSED("DSQ needs evenly spaced levels", DsqQuantizer(symmetric(float4_e2m1fn)));
}

}  // namespace
}  // namespace fakequant::test
