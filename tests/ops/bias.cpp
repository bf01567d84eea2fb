#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include <fakequant/fakequant.hpp>
#include "support/catch.hpp"

namespace fakequant {
namespace {

using Floats = std::vector<float>;

QParams per_tensor_step(float step) { return QParams(symmetric(qint8), {step}); }

TEST_CASE("A bias is rounded at input scale times weight scale", "[bias]") {
  const QParams input(affine(quint8), {0.5F}, {3.0F});
  const Floats bias{0.3F, -0.3125F, 1000.06F};
  const auto got = fake_quant_bias(bias, input, per_tensor_step(0.25F));
  CHECK(got.y == Floats{0.25F, -0.25F, 1000});
  CHECK(got.clipped == 0);
  CHECK(got.qparams == QParams(symmetric(qint32), {0.125F}));
  CHECK(quantize(bias, got.qparams).codes == std::vector<std::int32_t>{2, -2, 8000});
}

TEST_CASE("A bias follows its weight's channels and rounding", "[bias]") {
  Scheme scheme = symmetric(qint4, per_channel(3));
  scheme.rounding = Rounding::half_away;
  const QParams weight(scheme, {2.0F, 4.0F, 16.0F});
  Floats bias{2.5F, -5, 3.9F};
  const auto got = fake_quant_bias(view(bias.data(), {1, 3, 1, 1}), per_tensor_step(0.5F), weight);
  CHECK(Floats(got.y.begin(), got.y.end()) == Floats{3, -6, 0});
  CHECK(got.qparams.scheme().granularity == per_channel(1));
  CHECK(fake_quant_bias(bias, per_tensor_step(0.5F), weight, bias).clipped == 0);
  CHECK(bias == Floats{3, -6, 0});
}

TEST_CASE("A bias beyond int32 saturates, is counted and gets no gradient", "[bias]") {
  const QParams tiny = per_tensor_step(0x1p-16F);
  const Floats bias{3, -3, 0.5F, -0.5F, 0.25F};
  const auto got = fake_quant_bias(bias, tiny, tiny);
  CHECK(got.y == Floats{0.5F, -0.5F, 0.5F, -0.5F, 0.25F});
  CHECK(got.clipped == 3);
  CHECK(quantize(bias, got.qparams).codes ==
        std::vector<std::int32_t>{INT32_MAX, INT32_MIN, INT32_MAX, INT32_MIN, 1 << 30});
  CHECK(fake_quant_backward(Floats{1, 2, 3, 4, 5}, bias, got.qparams) == Floats{0, 0, 0, 4, 5});

  const auto odd = fake_quant_bias(
      std::vector<double>{std::nan(""), std::numeric_limits<double>::infinity()}, tiny, tiny);
  CHECK(std::isnan(odd.y[0]));
  CHECK(odd.y[1] == INT32_MAX * 0x1p-32);
  CHECK(odd.clipped == 1);
}

TEST_CASE("A bias is refused scales that no accumulator has", "[bias]") {
  const Floats bias{1, 2, 3};
  const QParams one = per_tensor_step(1);
  const QParams channels(symmetric(qint8, per_channel(0)), {1.0F, 2.0F});
  const QParams groups(symmetric(qint8, per_group(1, 32)), {1.0F, 2.0F, 3.0F});
  const QParams small_float(symmetric(float8_e4m3fn), {1.0F});
  CHECK_THROWS_WITH(fake_quant_bias(bias, one, channels),
                    ContainsSubstring("needs 3 weight scales, got 2"));
  CHECK_THROWS_WITH(fake_quant_bias(bias, channels, one),
                    ContainsSubstring("the input needs 1 scale"));
  CHECK_THROWS_WITH(fake_quant_bias(bias, one, groups), ContainsSubstring("per_group"));
  CHECK_THROWS_WITH(fake_quant_bias(bias, one, small_float), ContainsSubstring("integer formats"));
  CHECK_THROWS_WITH(fake_quant_bias(bias, per_tensor_step(1e-30F), per_tensor_step(1e-30F)),
                    ContainsSubstring("product"));
}

}  // namespace
}  // namespace fakequant
