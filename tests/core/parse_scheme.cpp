// Schemes as text.
#include <cfenv>
#include <cmath>
#include <cstdint>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include <fakequant/scheme/names.hpp>
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

TEST_CASE("short words name the schemes that the functions make") {
  CHECK(parse_scheme("int4") == symmetric(qint4));
  CHECK(parse_scheme("uint8 token") == affine(quint8, per_token()));
  CHECK(parse_scheme("symmetric uint8 column") == symmetric(quint8, per_channel(1)));
  CHECK(parse_scheme(" NF4\tGroup:64\r\n") == symmetric(nf4, per_group(-1, 64)));
  CHECK(parse_scheme("e4m3fn block:128x64") == symmetric(float8_e4m3fn, per_block({128, 64})));
  CHECK(parse_scheme("e5m2 channel") == symmetric(float8_e5m2, per_channel(0)));
  CHECK(parse_scheme("e2m1fn") == symmetric(float4_e2m1fn));
  CHECK(parse_scheme("codebook[3]{ -1, 0, .5 }") == symmetric(Codebook{-1, 0, 0.5F}));
  CHECK(parse_scheme("nvfp4") == nvfp4());
  CHECK(parse_scheme("mxfp4") == mxfp4());
  CHECK(parse_scheme("mxfp6:even") == mxfp6(ScaleRule::mx_even));
  CHECK(parse_scheme("mxfp6_e3m2:ceil") == mx(float6_e3m2fn, ScaleRule::mx_ceil));
  CHECK(parse_scheme("mxfp8_e5m2") == mx(float8_e5m2));
  CHECK(parse_scheme("mxfp8:rceil") == mxfp8(ScaleRule::mx_rceil));
  CHECK(parse_scheme("mxint8:floor") == mxint8());

  Scheme q4k{quint4, per_group(-1, 32), Symmetry::offset, ScaleRule::search};
  q4k.scale_type = ScaleType::half;
  q4k.signed_scales = true;
  q4k.nested = NestedScales{8, {0, 63}};
  CHECK(parse_scheme("GGUF:Q4_K") == q4k);
  CHECK(to_string(q4k) ==
        "offset int[0,15] per_group(-1, 32) search half_even onnx scale_type half signed_scales "
        "nested(8, int[0,63])");
  q4k.rounding = Rounding::stochastic;
  CHECK(parse_scheme("gguf:q4_k stochastic") == q4k);
  CHECK_FALSE(parse_scheme("gguf:q8_0 positive_scales").signed_scales);
}

TEST_CASE("a codebook's text tells it from every other") {
  CHECK(to_string(Format(nf4)) == "codebook[16]:nf4");
  CHECK(to_string(Format(Codebook{-1, 0.1F, 3e20F})) == "codebook[3]{-1,0.1,3e+20}");
}

TEST_CASE("parse_scheme reads what to_string writes") {
  for (const detail::ShortName& row : detail::kShortNames) {
    const Scheme scheme = parse_scheme(row.name);
    CHECK(parse_scheme(to_string(scheme)) == scheme);
  }
  std::mt19937 random(1);
  const auto below = [&](int count) {
    return static_cast<int>(random() % static_cast<unsigned>(count));
  };
  const auto real = [&] { return std::ldexp(static_cast<float>(below(1 << 24)), -24 - below(90)); };
  int valid = 0;
  for (int trial = 0; trial < 6000; ++trial) {
    Scheme s;
    try {
      Floats levels{-real()};
      for (int i = below(20); i >= 0; --i) levels.push_back(std::abs(levels.back()) * 2 + real());
      FloatFormat small{1 + below(8), below(6), static_cast<FloatSpecials>(below(4))};
      if (below(3) == 0) small.bias = below(60) - 20;
      const int kind = below(4);
      s.format = kind == 0   ? Format(small)
                 : kind == 1 ? Format(Codebook(levels))
                             : Format(IntFormat{-below(130), below(130)});
      const Granularity all[] = {per_tensor(),
                                 per_token(),
                                 per_channel(below(9) - 4),
                                 per_group(-1, 1 + below(64)),
                                 per_group(below(3), INT64_MAX),
                                 per_block({1 + below(9), 2, 3})};
      s.granularity = all[below(6)];
      s.symmetry = static_cast<Symmetry>(below(2) * below(3));
      s.scale_rule = static_cast<ScaleRule>(below(2) * below(10));
      s.rounding = static_cast<Rounding>(below(7));
      s.convention = static_cast<Convention>(below(3) == 0 ? below(9) : 0);
      if (below(4) == 0) s.least_scale = real() * static_cast<float>(below(2));
      if (below(2) == 0) s.scale_type = static_cast<ScaleType>(below(4));
      s.signed_scales = below(2) == 0;
      if (below(4) == 0) s.nested = NestedScales{2 + below(31), {-below(100), 1 + below(100)}};
      if (s.scale_rule == ScaleRule::nvfp4) s.tensor_scale = real();
      detail::check_scheme("test", s);
    } catch (const std::invalid_argument&) {
      continue;
    }
    ++valid;
    std::fesetround(trial % 2 == 0 ? FE_DOWNWARD : FE_TONEAREST);
    const std::string text = to_string(s);
    std::fesetround(trial % 3 == 0 ? FE_UPWARD : FE_TONEAREST);
    const Scheme read = parse_scheme(text);
    std::fesetround(FE_TONEAREST);
    if (read != s || text != to_string(s)) FAIL(text);
  }
  CHECK(valid > 1000);
}

TEST_CASE("bad text gets its cause, and the nearest names") {
  CHECK_REFUSED("'gguf:q4_km' is no known word; the nearest are gguf:q4_k,",
                parse_scheme("gguf:Q4_KM"));
  CHECK_REFUSED("the nearest are gguf:q4_0,", parse_scheme("q4_0"));
  CHECK_REFUSED("the nearest are int4, uint4 and", parse_scheme("qint4"));
  CHECK_REFUSED("the nearest are int8,", parse_scheme("qint8"));
  CHECK_REFUSED("the nearest are uint8,", parse_scheme("quint8"));
  CHECK_REFUSED("the nearest are e4m3fn, e5m2 and mxfp8", parse_scheme("FP8"));
  CHECK_REFUSED("the nearest are e2m3fn, e3m2fn and mxfp6", parse_scheme("fp6"));
  CHECK_REFUSED("the nearest are e2m1fn, mxfp4 and nvfp4", parse_scheme("fp4 channel"));
  CHECK_REFUSED("the nearest are half_away,", parse_scheme("int4 halfaway"));
  CHECK_REFUSED("the nearest are scale_type bfloat16,", parse_scheme("int4 scale_type float16"));
  CHECK_REFUSED("the nearest are mx_ceil,", parse_scheme("mxfp4:cel"));
  CHECK_REFUSED("'gguf:q4_0' must be the first word", parse_scheme("floor gguf:q4_0"));
  CHECK_REFUSED("names no format", parse_scheme(""));
  CHECK_REFUSED("names no format", parse_scheme("channel"));
  CHECK_REFUSED("'int8' gives the format a second time", parse_scheme("int4 int8"));
  CHECK_REFUSED("gives the rounding a second time", parse_scheme("int4 floor ceil"));
  CHECK_REFUSED("from 1 to 32 bits, got 40", parse_scheme("int40"));
  CHECK_REFUSED("is too large", parse_scheme("int4294967300"));
  CHECK_REFUSED("must be positive", parse_scheme("int4 group:0"));
  CHECK_REFUSED("needs as many levels, got 2", parse_scheme("codebook[3]{0,1}"));
  CHECK_REFUSED("must come after a small float", parse_scheme("int4 bias 3"));
  CHECK_REFUSED("only integer formats have offsets", parse_scheme("nf4 offset"));
  CHECK_REFUSED("'int4?\?' is no known word", parse_scheme(std::string("int4\0\x1b", 6)));
  CHECK_REFUSED("at most 8192 bytes", parse_scheme(std::string(9000, 'a')));
}

}  // namespace
}  // namespace fakequant::test
