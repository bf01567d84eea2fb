// Small floats and codebooks, against their definitions.
#include <cmath>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

QParams unscaled(const Format& format, Rounding rounding = Rounding::half_even) {
  Scheme scheme = symmetric(format);
  scheme.rounding = rounding;
  return {scheme, {1}};
}

/// The finite levels in rising order, with one zero.
Floats levels_of(const FloatFormat& format) {
  Floats levels;
  for (std::int64_t code = 0; code <= Format(format).codes().qmax; ++code) {
    const double value = reference::decode(format, code);
    if (std::isfinite(value)) levels.push_back(static_cast<float>(value + 0.0));
  }
  std::sort(levels.begin(), levels.end());
  levels.erase(std::unique(levels.begin(), levels.end()), levels.end());
  return levels;
}

/// Every format of 3 to 8 bits whose values are floats.
std::vector<FloatFormat> byte_formats() {
  std::vector<FloatFormat> formats;
  for (int exponent = 1; exponent <= 7; ++exponent) {
    for (int mantissa = exponent == 1 ? 1 : 0; exponent + mantissa <= 7; ++mantissa) {
      for (int specials = 0; specials < 4; ++specials) {
        formats.push_back({exponent, mantissa, static_cast<FloatSpecials>(specials)});
      }
    }
  }
  return formats;
}

TEST_CASE("small floats follow the definitions, under any layout and rounding") {
  for_each_problem({300, 4, Data::wild}, random_float_format, check_against_reference);
}

TEST_CASE("codebooks follow the definitions, under any layout and rounding") {
  for_each_problem({150, 2, Data::wild}, random_codebook, check_against_reference);
}

TEST_CASE("the named formats have their published ranges") {
  struct Row {
    FloatFormat format;
    int bits;
    int bias;
    double largest;
    double smallest;
    int nan_code;
  };
  for (const Row& row :
       {Row{float8_e4m3fn, 8, 7, 448, 0x1p-9, 0x7F}, Row{float8_e5m2, 8, 15, 57344, 0x1p-16, 0x7E},
        Row{float8_e4m3fnuz, 8, 8, 240, 0x1p-10, 0x80},
        Row{float8_e5m2fnuz, 8, 16, 57344, 0x1p-17, 0x80}, Row{float6_e3m2fn, 6, 3, 28, 0.0625, 0},
        Row{float6_e2m3fn, 6, 1, 7.5, 0.125, 0}, Row{float4_e2m1fn, 4, 1, 6, 0.5, 0}}) {
    INFO(to_string(row.format));
    const QParams q = unscaled(row.format, Rounding::ceil);
    CHECK(Format(row.format).bits() == row.bits);
    CHECK(row.format.bias == row.bias);
    CHECK(same_bits(values_of(fake_quant(Floats{kInf, -1e30F, 1e-30F, kNaN}, q)),
                    {row.largest, -row.largest, row.smallest, kNaN}));
    const auto encoded = quantize<std::uint8_t>(Floats{kNaN}, q);
    CHECK(encoded.codes[0] == row.nan_code);
    CHECK(encoded.counts.nan == 1);
  }
}

TEST_CASE("every code of every format of up to a byte decodes to its value, and back") {
  for_each_instruction_set([] {
    for (const FloatFormat& format : byte_formats()) {
      INFO(to_string(format));
      std::vector<std::uint8_t> codes;
      Values want;
      for (std::int64_t code = 0; code <= Format(format).codes().qmax; ++code) {
        codes.push_back(static_cast<std::uint8_t>(code));
        want.push_back(reference::decode(format, code));
      }
      const Floats values = dequantize(codes, unscaled(format));
      REQUIRE(same_bits(values_of(values), want));
      auto again = quantize<std::uint8_t>(values, unscaled(format)).codes;
      for (std::size_t i = 0; i < codes.size(); ++i) {
        if (!std::isfinite(want[i])) again[i] = codes[i];
      }
      REQUIRE(again == codes);
    }
  });
}

TEST_CASE("between each two levels, each rounding takes the neighbour that its name says") {
  for (const FloatFormat& format : byte_formats()) {
    INFO(to_string(format));
    const Floats levels = levels_of(format);
    Floats x;
    Values want[6];
    for (std::size_t i = 0; i + 1 < levels.size(); ++i) {
      const float below = levels[i];
      const float above = levels[i + 1];
      const float tie = (below + above) / 2;
      const float inner = tie > 0 ? below : above;
      const float outer = tie > 0 ? above : below;
      const float even = reference::encode(format, below) % 2 == 0 ? below : above;
      x.insert(x.end(), {std::nextafter(tie, -kInf), tie, std::nextafter(tie, kInf)});
      want[0].insert(want[0].end(), {below, even, above});
      want[1].insert(want[1].end(), {below, outer, above});
      want[2].insert(want[2].end(), {below, above, above});
      want[3].insert(want[3].end(), 3, below);
      want[4].insert(want[4].end(), 3, above);
      want[5].insert(want[5].end(), 3, inner);
    }
    for_each_instruction_set([&] {
      for (int mode = 0; mode < 6; ++mode) {
        const QParams q = unscaled(format, static_cast<Rounding>(mode));
        INFO(to_string(q.scheme()));
        REQUIRE(same_values(values_of(fake_quant(x, q)), want[mode]));
      }
    });
  }
}

TEST_CASE("E5M10 and E8M7 round as half and bfloat16 do") {
  Dice dice(5);
  Floats x(3000);
  for (float& value : x)
    value = static_cast<float>(dice.uniform(-1, 1) * std::exp2(dice.between(-26, 15)));
  const Eigen::Map<Eigen::ArrayXf> array(x.data(), 3000);
  CHECK(same_bits(values_of(fake_quant(x, unscaled(reference::kHalf))),
                  values_of(array.cast<Eigen::half>().eval())));
  CHECK(same_bits(values_of(fake_quant(x, unscaled(reference::kBfloat16))),
                  values_of(array.cast<Eigen::bfloat16>().eval())));
}

TEST_CASE("a small float keeps -0 unless its code is NaN's") {
  const Floats x{-0.0F, -1e-20F};
  CHECK(same_bits(values_of(fake_quant(x, unscaled(float8_e4m3fn))), {-0.0, -0.0}));
  CHECK(same_bits(values_of(fake_quant(x, unscaled(float8_e4m3fnuz))), {0, 0}));
}

TEST_CASE("the gradient of a small float passes until the value would round past the largest") {
  const Floats x{448, 464, 465, -464, -465};
  CHECK(fake_quant_backward(Floats(5, 1), x, unscaled(float8_e4m3fn)) == Floats{1, 1, 0, 1, 0});
}

TEST_CASE("NF4 divides by the absolute maximum and takes the nearest level") {
  const Floats x{-4, 4, 0.1F, 0.2F, -2.1F, 2.9F, kNaN};
  const QParams q = dynamic_qparams(x, symmetric(nf4, per_group(-1, 64)));
  CHECK(q.scale()[0] == 4);
  CHECK(quantize(x, q).codes == std::vector<std::int32_t>{0, 15, 7, 8, 2, 14, 7});
  CHECK(fake_quant(x, q)[5] == 4 * 0.7229568362236023F);
}

TEST_CASE("a codebook sends a tie to the lower level") {
  const QParams sign = unscaled(Codebook{-1, 1});
  CHECK(fake_quant(Floats{-0.1F, 0, 0.1F, 9}, sign) == Floats{-1, -1, 1, 1});
}

TEST_CASE("stochastic rounding is unbiased between uneven levels") {
  Options options;
  options.noise = Noise{1, 2, 3};
  struct Row {
    Format format;
    float x;
    float below;
    float above;
  };
  for (const Row& row : {Row{float4_e2m1fn, 4.5F, 4, 6}, Row{float4_e2m1fn, -0.125F, -0.5F, 0},
                         Row{float8_e5m2, 136, 128, 160}, Row{Codebook{-3, 1, 9}, 3, 1, 9}}) {
    INFO(to_string(row.format) << " at " << row.x);
    const Floats y =
        fake_quant(Floats(40000, row.x), unscaled(row.format, Rounding::stochastic), options);
    const auto up = std::count(y.begin(), y.end(), row.above);
    CHECK(up + std::count(y.begin(), y.end(), row.below) == 40000);
    const double share = (row.x - row.below) / (row.above - row.below);
    CHECK(std::abs(static_cast<double>(up) - 40000 * share) <
          5 * std::sqrt(40000 * share * (1 - share)));
  }
}

TEST_CASE("a format that cannot exist is refused") {
  CHECK_REFUSED("1 to 8 exponent bits", Format(FloatFormat{0, 3}));
  CHECK_REFUSED("got E9M2", Format(FloatFormat{9, 2}));
  CHECK_REFUSED("at most 24 bits", Format(FloatFormat{8, 23, FloatSpecials::ieee}));
  CHECK_REFUSED("no code left", Format(FloatFormat{1, 0, FloatSpecials::nan_all_ones}));
  CHECK_REFUSED("outside the range of float", Format(FloatFormat{8, 7}));
  CHECK_REFUSED("outside the range of float",
                Format(FloatFormat{4, 3, FloatSpecials::nan_all_ones, 200}));
  CHECK_REFUSED("from 2 to 256 levels, got 1", Codebook(Floats{1}));
  CHECK_REFUSED("from 2 to 256 levels, got 257", Codebook(Floats(257)));
  CHECK_REFUSED("finite and rising, but level 2", Format(Codebook{0, 1, 1}));
  CHECK_REFUSED("finite and rising, but level 1", Format(Codebook{0, kNaN, 1}));
}

}  // namespace
}  // namespace fakequant::test
