// Cases that fake-quantization libraries are known to get wrong.
#include <cmath>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using Codes = std::vector<std::int32_t>;

TEST_CASE("a tie is rounded before the zero point is added, at any granularity") {
  for_each_instruction_set([] {
    CHECK(fake_quant(Floats{0.25F}, QParams(affine(quint8), {0.5F}, {3})) == Floats{0});
    const Floats x{0.125F, 0.625F, -0.625F, 1.875F, -2.125F};
    for (const QParams& q : {QParams(symmetric(qint4), {0.25F}),
                             QParams(symmetric(qint4, per_channel(0)), Floats(5, 0.25F))}) {
      CHECK(fake_quant(x, q) == Floats{0, 0.5F, -0.5F, 1.75F, -2});
      CHECK(fake_quant_backward(Floats(5, 1), x, q) == Floats{1, 1, 1, 0, 1});
    }
  });
}

TEST_CASE("a zero point on a tie goes to the even side, wherever it is computed") {
  const Floats x{-1.25F, 126.25F};
  const Scheme scheme = affine(quint8);
  MinMaxObserver observer(scheme);
  observer.observe(x);
  for (const QParams& q : {observer.qparams(), dynamic_qparams(x, scheme),
                           to_qparams(PactParams{scheme, Floats{x[0]}, Floats{x[1]}})}) {
    CHECK(q == QParams(scheme, {0.5F}, {2}));
  }
}

TEST_CASE("division and the reciprocal give different codes, and each agrees with its own fake") {
  for (const auto& [convention, code] :
       {std::pair{Convention::onnx, 15}, {Convention::pytorch, 16}}) {
    Scheme scheme = symmetric(qint8);
    scheme.convention = convention;
    const QParams q(scheme, {0.1F});
    CHECK(quantize(Floats{1.55F}, q).codes == Codes{code});
    CHECK(fake_quant(Floats{1.55F}, q) == Floats{static_cast<float>(code) * 0.1F});
  }
}

TEST_CASE("a symmetric range is divided by 7, unless the rule says 7.5") {
  Scheme scheme = symmetric(qint4);
  CHECK(dynamic_qparams(Floats{-2, 3.5F}, scheme).scale()[0] == 0.5F);
  scheme.scale_rule = ScaleRule::half_range;
  CHECK(dynamic_qparams(Floats{-2, 3.5F}, scheme).scale()[0] == 3.5F / 7.5F);
}

TEST_CASE("infinities saturate, NaN stays NaN, and integers never wrap") {
  for_each_instruction_set([] {
    const QParams q(symmetric(qint4), {0.5F});
    const Floats odd{kInf, -kInf, kNaN};
    CHECK(same_bits(values_of(fake_quant(odd, q)), {3.5, -4, kNaN}));
    CHECK(quantize(odd, q).codes == Codes{7, -8, 0});
    CHECK(quantize(Floats{3, -3}, QParams(symmetric(qint32), {2e-10F})).codes ==
          Codes{INT32_MAX, INT32_MIN});
    CHECK(quantize<std::uint32_t>(Floats{3, -3}, QParams(affine(quint(32)), {2e-10F})).codes ==
          std::vector<std::uint32_t>{UINT32_MAX, 0});
  });
}

/// Element (i, j) of this tensor is number i + j of its memory, so only the last is the last.
struct BeyondInt32 {
  static constexpr std::int64_t kSide = 46368;
  Floats memory = Floats(2 * kSide - 1, kNaN);
  View<float> x = view(memory.data(), {kSide, kSide}, {1, 1});

  BeyondInt32() { memory.back() = 3; }
};

TEST_CASE_METHOD(BeyondInt32, "more than 2^31 elements are read to the last", "[huge][slow]") {
  MinMaxObserver observer(symmetric(qint8));
  observer.observe(x);
  CHECK(observer.upper()[0] == 3);
  CHECK(observer.non_finite_count() == kSide * kSide - 1);
}

// Hidden, since it needs 2 GiB.
TEST_CASE_METHOD(BeyondInt32, "more than 2^31 elements are written to the last", "[.][huge]") {
  NdArray<std::uint8_t> codes(x.shape());
  Floats scale(kSide, 1);
  scale.back() = 0.5F;
  const QParams q(affine(quint8, per_channel(0)), scale, Floats(kSide, 9));
  CHECK(quantize(x, q, codes).nan == kSide * kSide - 1);
  CHECK(codes[codes.size() - 2] == 9);
  CHECK(codes[codes.size() - 1] == 15);
}

TEST_CASE("a degenerate range gives a scale with a reciprocal, and no NaN") {
  for (const Floats& x : {Floats(40, 0), Floats(40, 2.5F), Floats(40, -1e-42F), Floats{-7}}) {
    for (const Scheme& scheme :
         {symmetric(qint8), affine(quint8), symmetric(float8_e5m2), symmetric(nf4), nvfp4()}) {
      INFO(to_string(scheme) << " of " << x[0]);
      const auto result = dynamic_fake_quant(x, scheme);
      const float scale = result.qparams.scale()[0] * result.qparams.tensor_scale();
      CHECK((scale > 0 && std::isfinite(scale) && std::isfinite(1 / scale)));
      CHECK(std::abs(result.y[0] - x[0]) <= 1e-6F);
    }
  }
}

TEST_CASE("a range widens to hold 0") {
  CHECK(dynamic_fake_quant(Floats{2, 10}, affine(quint8)).y[1] == 10);
  CHECK(dynamic_qparams(Floats{-2, -10}, affine(quint8)).zero_point()[0] == 255);
}

TEST_CASE("a sum of half-precision terms does not stall") {
  const std::vector<Eigen::half> x(5000, Eigen::half(9));
  const std::vector<Eigen::half> dy(5000, Eigen::half(1));
  CHECK(lsq_backward(dy, x, {symmetric(qint2), Floats{1}, {}, 1.0}).scale == Floats{5000});
}

TEST_CASE("a long sum of equal terms stays within 1e-6") {
  const Floats x{9};
  const Floats dy{0.1F};
  for (const Shape& shape : {Shape{1, 1'000'000}, Shape{300'000, 3}}) {
    const LsqParams params{symmetric(qint2, per_channel(shape[0] == 1 ? 0 : 1)),
                           Floats(shape[0] == 1 ? 1 : 3, 1),
                           {},
                           1.0};
    Values sum(shape[0] == 1 ? 1 : 3);
    lsq_backward(view(dy.data(), shape, {0, 0}), view(x.data(), shape, {0, 0}), params, {{}, sum});
    const Values want(sum.size(), static_cast<double>(std::max(shape[0], shape[1])) * dy[0]);
    CHECK(within(sum, want, want, 1e-6));
  }
}

TEST_CASE("a step that is driven below zero stays positive, and can recover") {
  Floats raw{0.01F - 0.01F * 3};
  const LsqParams params{symmetric(qint4), raw, {}, 1.0};
  CHECK(to_qparams(params).scale()[0] == -raw[0]);
  const Floats x{-3, 1, 3.5F};
  for (const float start : {raw[0], 0.0F}) {
    raw[0] = start;
    for (int step = 0; step < 200; ++step) {
      Floats error = lsq(x, params);
      for (std::size_t i = 0; i < x.size(); ++i) error[i] -= x[i];
      raw[0] -= 0.002F * lsq_backward(error, x, params).scale[0];
    }
    CHECK(to_qparams(params).scale()[0] == Approx(0.5).margin(0.07));
  }
}

TEST_CASE("a learned zero point is rounded and clamped alike in forward and backward") {
  for (const auto& [raw, top] : {std::pair{2.7F, 12.0F}, {-4.0F, 15.0F}, {99.0F, 0.0F}}) {
    const LsqParams params{affine(quint4), Floats{1}, Floats{raw}, 1.0};
    CHECK(lsq(Floats{100}, params) == Floats{top});
    CHECK(lsq_backward(Floats{1}, Floats{100}, params).scale == Floats{top});
  }
}

TEST_CASE("TQT rounds its threshold up to a power of two, and the threshold gets a gradient") {
  const TqtParams params{symmetric(qint8), Floats{std::log2(3.0F)}};
  CHECK(to_qparams(params).scale()[0] == 1.0F / 32);
  CHECK(tqt(Floats{2.5F}, params) == Floats{2.5F});
  CHECK(tqt_backward(Floats{1}, Floats{9}, params).log2_threshold[0] ==
        Approx(127 * std::log(2) / 32));
}

TEST_CASE("a clipped value gives its gradient to the scale, or to x under the identity estimator") {
  const auto gradients =
      lsq_backward(Floats{2}, Floats{5}, {symmetric(qint4), Floats{0.5F}, {}, 1.0});
  CHECK(gradients.x == Floats{0});
  CHECK(gradients.scale == Floats{14});
  const QParams q(symmetric(qint8), {1});
  Options options;
  CHECK(fake_quant_backward(Floats{1, 1}, Floats{0.3F, 500}, q, options) == Floats{1, 0});
  options.ste = Ste::identity;
  CHECK(fake_quant_backward(Floats{1, 1}, Floats{0.3F, 500}, q, options) == Floats{1, 1});
}

}  // namespace
}  // namespace fakequant::test
