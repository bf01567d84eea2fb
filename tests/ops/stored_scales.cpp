// Scale types, signs, offsets, nests and the search, against their definitions.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using Rows = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// Its second row is all zeros, and the rows differ in size.
Rows normal_rows(Eigen::Index rows, Eigen::Index columns) {
  std::mt19937 random(3);
  std::normal_distribution<float> normal;
  Rows x = Rows::NullaryExpr(rows, columns, [&] { return normal(random); });
  for (Eigen::Index row = 0; row < rows; ++row)
    x.row(row) *= row == 1 ? 0 : 0.1F * float(1 + row % 5);
  return x;
}

float as_half(float value) { return static_cast<float>(Eigen::half(value)); }
float as_bfloat16(float value) { return static_cast<float>(Eigen::bfloat16(value)); }

Floats scales_of(const QParams& q) { return {q.scale().begin(), q.scale().end()}; }
Floats offsets_of(const QParams& q) { return {q.zero_point().begin(), q.zero_point().end()}; }
Floats fitted(const Floats& x, const char* scheme) {
  return scales_of(dynamic_qparams(x, parse_scheme(scheme)));
}

const char* const kSchemes[] = {"gguf:q4_0",
                                "gguf:q4_1",
                                "gguf:q8_0",
                                "gguf:q2_k",
                                "gguf:q6_k",
                                "gguf:q4_k fit",
                                "gguf:q3_k peak",
                                "gguf:iq4_xs",
                                "gguf:iq4_nl peak",
                                "gguf:q5_1 pytorch half_away",
                                "gguf:q4_0 pytorch",
                                "int4 offset channel",
                                "uint4 group:24 search signed_scales scale_type bfloat16",
                                "e2m1fn group:16 search",
                                "int3 column peak signed_scales",
                                "int4 group:32 scale_type e4m3",
                                "nvfp4:transformer_engine tensor_scale 200"};

TEST_CASE("a fitted scale is rounded to its type before the codes are chosen") {
  const Floats x{0.9F, -0.37F, 0.11F};
  CHECK(fitted(x, "int4 scale_type half") == Floats{as_half(0.9F / 7)});
  CHECK(fitted(x, "int4 scale_type bfloat16") == Floats{as_bfloat16(0.9F / 7)});
  CHECK(fitted(x, "int4 scale_type e4m3") == Floats{0.125F});
  CHECK(fitted(x, "int4 scale_type e8m0") == Floats{0.25F});
  CHECK(fitted(x, "int4 power_of_two scale_type half") == Floats{0.25F});
  CHECK(dynamic_fake_quant(Floats{0.9F, 0.32F}, parse_scheme("int4 scale_type e4m3")).y ==
        Floats{0.875F, 0.375F});
  CHECK(fitted({1e30F}, "int4 scale_type half") == Floats{65504});
  CHECK(fitted({1e30F}, "int4 power_of_two scale_type half") == Floats{32768});
  CHECK(fitted({1e-30F}, "int4 scale_type half") == Floats{0x1p-23F});
  CHECK(fitted({1e-30F}, "int4 scale_type e4m3") == Floats{0x1p-9F});
  CHECK(fitted({1e-30F}, "int4 scale_type half signed_scales") == Floats{0});
  CHECK(scale_codes(dynamic_qparams(x, parse_scheme("int4 scale_type e8m0"))).at(0) == 125);
  CHECK(scale_codes(dynamic_qparams(x, parse_scheme("int4 scale_type e4m3"))).at(0) == 0x20);
}

TEST_CASE("the peak lands on the farthest level, and an offset on the least value") {
  CHECK(fitted({2, -1}, "int4 peak signed_scales") == Floats{-0.25F});
  CHECK(fitted({-2, 2}, "int4 peak signed_scales") == Floats{0.25F});
  CHECK(fitted({-3, 1}, "int[-2,6] peak signed_scales") == Floats{-0.5F});
  const QParams q = dynamic_qparams(Floats{5, 8.75F, kNaN}, parse_scheme("int4 offset"));
  CHECK(scales_of(q) == Floats{0.25F});
  CHECK(offsets_of(q) == Floats{7});
  CHECK(fake_quant(Floats{0, 5.3F, 100}, q) == Floats{5, 5.25F, 8.75F});
  CHECK(quantize(Floats{kNaN}, QParams(q.scheme(), 0.5F, 1.0F)).codes.at(0) == -2);
  CHECK(dynamic_fake_quant(Floats{0.3F, 0.3F}, parse_scheme("gguf:q4_1")).y ==
        Floats(2, as_half(0.3F)));
}

TEST_CASE("a scale of zero gives the offset, and passes the gradient of finite values") {
  const Floats x{0, -3, 1000, kInf};
  for (const char* scheme : {"int4 signed_scales", "uint4 least_scale 0 pytorch",
                             "nf4 signed_scales", "e2m1fn signed_scales"}) {
    const QParams q(parse_scheme(scheme), 0.0F);
    CHECK(fake_quant(x, q) == Floats(4, 0));
    CHECK(fake_quant_backward(Floats(4, 1), x, q) == Floats{1, 1, 1, 0});
  }
  CHECK(fake_quant(x, QParams(parse_scheme("uint4 offset signed_scales"), 0.0F, 2.5F)) ==
        Floats(4, 2.5F));
}

TEST_CASE("nested scales are codes under an outer scale that puts the peak on the farthest") {
  const Scheme scheme =
      parse_scheme("int4 group:1 peak scale_type half signed_scales nested(4, int[-8,7])");
  const float outer = as_half(0.7F / -8 / -8);
  CHECK(scales_of(dynamic_qparams(Floats{0.7F, -0.3F, 0.01F, -0.69F}, scheme)) ==
        Floats{-8 * outer, 3 * outer, 0, 7 * outer});
  CHECK_NOTHROW(QParams(scheme, Floats{0.75F, -0.25F, 0, 1}));
  CHECK_REFUSED("scales 0 to 3", QParams(scheme, Floats{9, 1, 0, 0}));
  CHECK_REFUSED("times a half that they share", QParams(scheme, Floats(4, 0.1F)));
  const Scheme wide =
      parse_scheme("int4 group:1 scale_type bfloat16 signed_scales nested(2, int[-8,7])");
  CHECK_NOTHROW(QParams(wide, Floats{0x3p-126F, 0x2p-126F}));
  CHECK_REFUSED("that they share", QParams(wide, Floats{0x3p-127F, 0x2p-127F}));
  CHECK_REFUSED("a multiple of 4 scales, got 3", QParams(scheme, Floats(3, 1)));
  CHECK_REFUSED("rows of a multiple of 4 times 1 elements, got 6",
                dynamic_qparams(Rows::Ones(2, 6), scheme));
  CHECK_REFUSED("got 6", fake_quant(Rows::Ones(2, 6), QParams(scheme, Floats(12, 1))));
}

TEST_CASE("integer levels follow their definition under any sign, zero or offset") {
  const Rows x = normal_rows(6, 512);
  for (const char* text :
       {"gguf:q4_0", "gguf:q5_1", "gguf:q2_k", "gguf:q6_k", "int4 offset group:8"}) {
    INFO(text);
    const Scheme scheme = parse_scheme(text);
    const QParams q = dynamic_qparams(x, scheme);
    const Rows wider = x * 1.3F;
    Values y;
    Values passed;
    for (Eigen::Index i = 0; i < x.size(); ++i) {
      const auto group = static_cast<std::size_t>(i / scheme.granularity.block[0]);
      const float s = q.scale()[group];
      const float offset = q.zero_point()[group];
      const double level = s == 0 ? 0 : std::nearbyint((wider.data()[i] - offset) / s);
      const double code = std::clamp(level, scheme.format.lowest(), scheme.format.highest());
      const volatile auto product = static_cast<float>(code * s);
      y.push_back(product + offset);
      passed.push_back(code == level ? 1 : 0);
    }
    for_each_instruction_set([&] {
      CHECK(same_values(values_of(fake_quant(wider, q)), y));
      CHECK(same_bits(values_of(fake_quant_backward(Rows::Ones(6, 512), wider, q)), passed));
    });
  }
}

TEST_CASE("every scale setting gives the same bits by every route") {
  Rows x = normal_rows(5, 512);
  x(2, 3) = kNaN;
  x(2, 40) = -kInf;
  const Eigen::MatrixXf columns = x;
  const Rows ones = Rows::Ones(5, 512);
  for (const char* text : kSchemes) {
    INFO(text);
    const Scheme scheme = parse_scheme(text);
    const auto first = dynamic_fake_quant(x, scheme);
    const QParams& q = first.qparams;
    const Values want = values_of(first.y);
    CHECK(QParams(scheme, scales_of(q), offsets_of(q), q.tensor_scale()) == q);
    for_each_instruction_set([&] {
      CHECK(dynamic_qparams(x, scheme) == q);
      CHECK(dynamic_qparams(columns, scheme) == q);
      CHECK(dynamic_qparams(x.cast<double>(), scheme) == q);
      CHECK(same_bits(values_of(Rows(dynamic_fake_quant(columns, scheme).y)), want));
      CHECK(same_bits(values_of(fake_quant(x, QParamsView{scheme, q.scale(), q.zero_point()})),
                      want));
      Rows y(5, 512);
      std::vector<char> bytes(SteMask::bytes_for(x.size()));
      const SteMask mask(bytes.data(), bytes.size());
      fake_quant(x, q, y, mask);
      CHECK(same_bits(values_of(y), want));
      fake_quant_backward(ones, mask, y);
      Options clipped;
      clipped.ste = Ste::clipped;
      CHECK(y == dynamic_fake_quant_backward(ones, x, scheme, clipped));
      y = dequantize(quantize(x, q));
      y(2, 3) = kNaN;
      CHECK(same_bits(values_of(y), want));
    });
  }
}

TEST_CASE("a search has the same bits on any threads") {
  const Rows x = normal_rows(130, 256);
  const Scheme scheme = parse_scheme("int2 group:64 search");
  const QParams want = dynamic_qparams(x, scheme);
  for_each_runner({1 << 20}, [&](const Options& options) {
    CHECK(dynamic_qparams(x, scheme, options) == want);
  });
}

TEST_CASE("no group's search is worse than its plain fit, at any magnitude") {
  const Rows x = normal_rows(40, 24);
  for (const std::string text : {"int3", "uint3", "uint3 offset", "nf4", "e2m1fn"}) {
    INFO(text);
    const auto errors = [&](const std::string& rule, float size) -> Eigen::ArrayXd {
      const Rows y =
          dynamic_fake_quant(x * size, parse_scheme(text + " group:32 least_scale 1e-37" + rule)).y;
      return (y.cast<double>() / size - x.cast<double>()).rowwise().squaredNorm();
    };
    const Eigen::ArrayXd searched = errors(" search", 1);
    CHECK((searched <= errors("", 1) * (1 + 1e-6)).all());
    CHECK(searched.sum() < 0.9 * errors("", 1).sum());
    CHECK((errors(" search", 0x1p100F) == searched).all());
    CHECK((errors(" search", 0x1p-100F) == searched).all());
  }
}

TEST_CASE("a short codebook's fast loop breaks ties as the general one does") {
  for (const Codebook& book : {nf4, Codebook{-1, 1}, Codebook{-3, -1e-9F, 0.1F, 0.7F, 90}}) {
    Floats x{kInf, -kInf, kNaN, 0, -0.0F, 1e-8F, 3e-8F, 7e-8F};
    for (std::size_t i = 1; i < book.levels().size(); ++i) {
      float value = (book.levels()[i - 1] + book.levels()[i]) / 2;
      for (int step = 0; step < 8; ++step) value = std::nextafter(value, -kInf);
      for (int step = 0; step < 16; ++step) x.push_back(value = std::nextafter(value, kInf));
    }
    const QParams q(symmetric(book), 1.0F);
    Floats decoded = dequantize(quantize(x, q));
    decoded[2] = kNaN;
    CHECK(same_bits(values_of(fake_quant(x, q)), values_of(decoded)));
  }
}

TEST_CASE("a signed scale or an offset cannot overflow a half") {
  const std::vector<Eigen::half> x{Eigen::half(65000), Eigen::half(-65000)};
  CHECK(values_of(fake_quant(x, QParams(parse_scheme("int4 signed_scales"), -4e4F))) ==
        Values{65504, -65504});
  CHECK(values_of(fake_quant(x, QParams(parse_scheme("uint4 offset"), 1.0F, 7e4F))) ==
        Values{65504, 65504});
}

TEST_CASE("NVFP4 fits its block scales under a given tensor scale, with each vendor's least") {
  Floats x(32, 0.003F);
  x[0] = 2688;
  CHECK(dynamic_fake_quant(x, nvfp4()).y.back() == 0);
  CHECK(dynamic_fake_quant(x, parse_scheme("nvfp4:modelopt")).y.back() == 1.5F * 0x1p-9F);
  CHECK(fitted(x, "nvfp4:transformer_engine") == Floats{448, 0});

  const Rows whole = normal_rows(5, 32);
  const auto together = dynamic_fake_quant(whole, nvfp4());
  Scheme shared = nvfp4();
  shared.tensor_scale = together.qparams.tensor_scale();
  CHECK(dynamic_fake_quant(whole.topRows(3), shared).y == together.y.topRows(3));
  MinMaxObserver observer(shared);
  observer.observe(whole.topRows(3));
  CHECK(fake_quant(whole.topRows(3), observer.qparams()) == together.y.topRows(3));
  CHECK(QParams(shared, Floats{1}).tensor_scale() == *shared.tensor_scale);
  CHECK_REFUSED("but the parameters have 2", QParams(shared, Floats{1}, Floats{}, 2));
}

TEST_CASE(
    "settings that do not go together, and parameters that a scheme cannot store, are refused") {
  CHECK_REFUSED("peak is for symmetric schemes with signed_scales", parse_scheme("int4 peak"));
  CHECK_REFUSED("its own scale type", parse_scheme("mxfp4 scale_type half"));
  CHECK_REFUSED("have no sign", parse_scheme("nvfp4 signed_scales"));
  CHECK_REFUSED("powers of two cannot be", parse_scheme("int4 scale_type e8m0 signed_scales"));
  CHECK_REFUSED("onnx and pytorch conventions", parse_scheme("int4 offset megengine"));
  CHECK_REFUSED("the rules fit and search", parse_scheme("gguf:q4_1 peak"));
  CHECK_REFUSED("only the nvfp4 scale rule", parse_scheme("int4 tensor_scale 2"));
  CHECK_REFUSED("from 2^-117", parse_scheme("nvfp4 tensor_scale 0"));
  for (const char* words : {"nvfp4", "nvfp4:modelopt", "nvfp4:transformer_engine"}) {
    const std::vector<float> zeros(16);
    Scheme own = parse_scheme(words);
    own.tensor_scale = dynamic_qparams(zeros, own).tensor_scale();
    CHECK(dynamic_fake_quant(zeros, own).y == zeros);
  }
  CHECK_REFUSED("a value of the type", parse_scheme("nvfp4 least_scale 0.001"));
  CHECK_REFUSED("from 2 to 32 groups", parse_scheme("gguf:q4_k nested(33, int[0,63])"));
  CHECK_REFUSED("fit in a byte", parse_scheme("gguf:q4_k nested(8, int[0,256])"));
  CHECK_REFUSED("nested scales need", parse_scheme("gguf:q4_k positive_scales"));
  CHECK_REFUSED("with no zero points", parse_scheme("gguf:q4_k affine"));

  CHECK_REFUSED("must be a half, got 0.1", QParams(parse_scheme("gguf:q4_0"), 0.1F));
  CHECK_REFUSED("offset 0 of", QParams(parse_scheme("gguf:q4_1"), 1.0F, 0.1F));
  CHECK_REFUSED("must be finite", QParams(parse_scheme("gguf:q4_0"), kNaN));
  CHECK_REFUSED("positive and finite", QParams(parse_scheme("int4 scale_type half"), -1.0F));
  CHECK_REFUSED("zero or positive", QParams(parse_scheme("int4 least_scale 0"), -1.0F));
  Floats x(32, 1);
  const Floats one{1};
  CHECK_REFUSED("needs 1 offsets, got 0",
                fake_quant(x, QParamsView{parse_scheme("gguf:q4_1"), one}));
  std::vector<int> whole(1);
  CHECK_REFUSED("offsets",
                dynamic_fake_quant(x, parse_scheme("gguf:q4_1"), x, DynamicBuffers{{}, whole}));
}

}  // namespace
}  // namespace fakequant::test
