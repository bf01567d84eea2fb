// Which scale settings the estimators and observers take, and what they make of them.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

float as_half(float value) { return static_cast<float>(Eigen::half(value)); }

Floats wave(std::size_t size) {
  Floats x(size);
  for (std::size_t i = 0; i < size; ++i) x[i] = std::sin(0.37F * float(i)) * float(1 + i % 7) / 9;
  return x;
}

TEST_CASE("LSQ learns a signed scale, straight through its storage") {
  const Floats x{0.33F, -0.12F, 2, -2};
  const Floats raw{-0.1F};
  const LsqParams params{parse_scheme("int4 peak scale_type half signed_scales"), raw, {}, 1.0};
  const float s = as_half(-0.1F);
  CHECK(lsq(x, params) == Floats{-3 * s, 1 * s, -8 * s, 7 * s});
  const auto gradients = lsq_backward(Floats{1, 2, 3, 4}, x, params);
  CHECK(gradients.x == Floats{1, 2, 0, 0});
  CHECK_THAT(gradients.scale.at(0),
             WithinAbs((-3 - 0.33 / s) + 2 * (1 + 0.12 / s) + 3 * -8 + 4 * 7, 1e-5));
  CHECK(to_qparams(params).scale()[0] == s);
}

TEST_CASE("LSQ learns an offset, whose gradient is that of the clipped values") {
  const Floats x{-1, 0.33F, 0.9F, 5};
  const Floats scale{0.1F};
  const Floats offset{0.21F};
  for (const std::string convention : {"onnx", "pytorch"}) {
    const LsqParams params{parse_scheme("uint4 offset scale_type half " + convention), scale,
                           offset, 0.5};
    const float s = as_half(0.1F);
    const float o = as_half(0.21F);
    CHECK(lsq(x, params) == Floats{o, s + o, 7 * s + o, 15 * s + o});
    const auto gradients = lsq_backward(Floats{1, 2, 3, 4}, x, params);
    CHECK(gradients.x == Floats{0, 2, 3, 0});
    CHECK(gradients.zero_point == Floats{2.5F});
    const double slopes = 2 * (1 - (0.33 - o) / s) + 3 * (7 - (0.9 - o) / s) + 4 * 15;
    CHECK_THAT(gradients.scale.at(0), WithinAbs(slopes / 2, 1e-5));
  }
}

TEST_CASE("an LSQ layer takes searched nested scales exactly") {
  const Scheme scheme =
      parse_scheme(GENERATE("gguf:q2_k", "gguf:q4_k", "gguf:q6_k", "gguf:iq4_xs"));
  const Floats x = Dice(1).normals(64 * 256);
  const QParams searched = search_qparams(x, scheme);
  LsqQuantizer layer(scheme);
  layer.initialize(searched);
  CHECK(layer.forward(x) == fake_quant(x, searched));
}

TEST_CASE("an LSQ layer starts from the fit, and its parameters stay storable as it learns") {
  const Floats x = wave(512);
  for (const char* text :
       {"gguf:q4_0", "gguf:q4_1", "gguf:q4_k fit", "gguf:q6_k peak", "gguf:iq4_nl"}) {
    INFO(text);
    const Scheme scheme = parse_scheme(text);
    LsqQuantizer layer(scheme);
    Context context;
    CHECK(layer.forward(x, context) == dynamic_fake_quant(x, scheme).y);
    layer.backward(x, x, context);
    for (const Parameter& p : layer.parameters()) {
      for (std::size_t i = 0; i < p.values.size(); ++i)
        p.values[i] -= std::copysign(0.005F, p.gradients[i]);
    }
    const QParams q = layer.qparams();
    CHECK(q != dynamic_qparams(x, scheme));
    CHECK(QParams(scheme, q.scale(), q.zero_point()) == q);
    CHECK(layer.forward(x) == fake_quant(x, q));
    const std::vector<double> wide(x.begin(), x.end());
    CHECK(layer.forward(wide) == fake_quant(wide, q));

    LsqQuantizer resumed(scheme);
    resumed.load_state(layer.state());
    CHECK(resumed.qparams() == q);
    LsqQuantizer zeros(scheme);
    zeros.initialize(Floats(512, 0));
    const QParams first = zeros.qparams();
    for (const float scale : first.scale()) CHECK(scale != 0);
  }
  LsqQuantizer half(parse_scheme("int4 scale_type half"));
  CHECK_REFUSED("the storage of its scales differs",
                LsqQuantizer(symmetric(qint4)).load_state(half.state()));
  CHECK_REFUSED("the storage of its scales differs",
                half.load_state(LsqQuantizer(symmetric(qint4)).state()));
  const Floats three(3, 1);
  CHECK_REFUSED("a multiple of 8 scales",
                to_qparams(LsqParams{parse_scheme("gguf:iq4_xs"), three}));
}

TEST_CASE("observers and the other estimators store positive scales") {
  const Floats x = wave(64);
  const Scheme free = parse_scheme("uint4");
  const Scheme stored = parse_scheme("uint4 scale_type half");
  const auto check = [&](auto plain, auto narrow) {
    plain.forward(x);
    const Floats y = narrow.forward(x);
    const QParams q = narrow.qparams();
    CHECK(q.scale()[0] == as_half(plain.qparams().scale()[0]));
    CHECK(y == fake_quant(x, q));
  };
  check(FakeQuantize(free), FakeQuantize(stored));
  check(LsqQuantizer(free), LsqQuantizer(stored));
  check(PactQuantizer(free), PactQuantizer(stored));
  check(DsqQuantizer(free), DsqQuantizer(stored));
  check(TqtQuantizer(symmetric(qint4)), TqtQuantizer(parse_scheme("int4 scale_type half")));
  const Floats huge{40};
  CHECK(to_qparams(TqtParams{parse_scheme("int4 scale_type half"), huge}).scale()[0] == 32768);
}

TEST_CASE("what relies on a positive step refuses signs, offsets and searches") {
  const QParams plain(symmetric(qint8), 1.0F);
  for (const char* text :
       {"int4 signed_scales", "int4 least_scale 0", "uint4 offset", "int4 group:4 search"}) {
    INFO(text);
    const Scheme scheme = parse_scheme(text);
    const char* reason = "those are for fake_quant, quantize, the dynamic ops and LSQ";
    CHECK_REFUSED(reason, MinMaxObserver(scheme));
    CHECK_REFUSED(reason, HistogramObserver(scheme));
    CHECK_REFUSED(reason, FixedRangeObserver(scheme, -1, 1));
    CHECK_REFUSED(reason, FakeQuantize(scheme));
    CHECK_REFUSED(reason, PactQuantizer(scheme));
    CHECK_REFUSED(reason, TqtQuantizer(scheme));
    CHECK_REFUSED(reason, DsqQuantizer(scheme));
    CHECK_REFUSED(reason, QFunctional(QParams(scheme, 1.0F)));
    CHECK_REFUSED(reason, fake_quant_bias(Floats{1}, plain, QParams(scheme, 1.0F)));
    CHECK_REFUSED(reason, fake_quant_bias(Floats{1}, QParams(scheme, 1.0F), plain));
    Floats average{0};
    CHECK_REFUSED(reason, moving_abs_max_fake_quant(Floats{1}, scheme, {average}));
  }
}

}  // namespace
}  // namespace fakequant::test
