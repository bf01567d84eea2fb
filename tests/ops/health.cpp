#include "fakequant/ops/health.hpp"

#include <cmath>
#include <cstdint>
#include <set>
#include <vector>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

TEST_CASE("Health reports each kind of loss", "[health]") {
  const Floats x{-10, -8.4F, 0, 0.25F, 1, 7.4F, 9, 11, kNaN, -kInf};
  const QParams q(symmetric(qint4), {1.0F});
  for_each_instruction_set([&] {
    const Health got = health(x, q);
    CHECK_THAT(got.sqnr_db, WithinAbs(10 * std::log10(428.3825 / 24.3825), 1e-5));
    CHECK(got.clipped_low_share == 1.0 / 8);
    CHECK(got.clipped_high_share == 2.0 / 8);
    CHECK(got.flushed_share == 1.0 / 8);
    CHECK(got.levels_used == 4);
    CHECK(got.non_finite == 2);
  });
}

TEST_CASE("Health agrees with the ops that it describes", "[health]") {
  Scheme scheme = GENERATE(affine(quint4), symmetric(qint8), symmetric(qint32),
                           symmetric(float4_e2m1fn), symmetric(float8_e4m3fn), symmetric(nf4));
  scheme.granularity = per_channel(1);
  scheme.rounding = GENERATE(Rounding::half_even, Rounding::stochastic);
  INFO(to_string(scheme));
  Floats values = Dice(1).normals(600);
  for (std::size_t i = 0; i < 200; ++i) values[i] *= 3;
  const View<float> x = view(values.data(), {200, 3}, {1, 200});
  const bool wide = scheme.format.bits() > 16;
  const QParams q =
      FixedRangeObserver(scheme, Values(3, wide ? -1e6 : -1), Values{2, 1.5, 1}).qparams();

  for_each_runner(x.shape(), [&](const Options& options) {
    const NdArray<float> y = fake_quant(x, q, options);
    const NdArray<float> passed = fake_quant_backward(x, x, q, options);
    const auto codes = quantize(x, q, options).codes;
    double signal = 0;
    double noise = 0;
    Values shares(3);
    std::set<std::int64_t> levels;
    for (std::size_t i = 0; i < 600; ++i) {
      const double value = values[i % 3 * 200 + i / 3];
      signal += value * value;
      noise += (y[i] - value) * (y[i] - value);
      if (passed[i] == 0) shares[value < 0 ? 0 : 1] += 1.0 / 600;
      if (y[i] == 0) shares[2] += 1.0 / 600;
      const bool signed_zero = y[i] == 0 && scheme.format.kind() == FormatKind::floating;
      levels.insert(signed_zero ? 0 : codes[i]);
    }
    const Health got = health(x, q, options);
    CHECK_THAT(got.sqnr_db, WithinAbs(10 * std::log10(signal / noise), 1e-4));
    CHECK(within({got.clipped_low_share, got.clipped_high_share, got.flushed_share}, shares,
                 {1, 1, 1}, 1e-12));
    CHECK(got.levels_used == static_cast<std::int64_t>(levels.size()));
  });
}

TEST_CASE("Health leaves out an odd value of a long tensor", "[health]") {
  const QParams q(symmetric(qint4), 1.0F);
  for (const float odd : {kNaN, kInf, -kInf}) {
    Floats x(64, 2.25F);
    x[40] = odd;
    const Health got = health(x, q);
    CHECK_THAT(got.sqnr_db, WithinAbs(20 * std::log10(9.0), 1e-5));
    CHECK(got.clipped_low_share + got.clipped_high_share == 0);
    CHECK(got.levels_used == 1);
  }
}

TEST_CASE("Health counts the levels of a wide format, and both zeros as one", "[health]") {
  Floats x{0, -0.0F, kNaN};
  for (int i = 0; i < 3000; ++i) x.push_back(static_cast<float>((i % 1000 + 1) * 4096));
  Scheme scheme = symmetric(qint32);
  scheme.convention = Convention::megengine_tqt;  // it keeps the sign of a zero
  CHECK(health(x, QParams(scheme, 1.0F)).levels_used == 1001);
  CHECK(health(Values(x.begin(), x.end()), QParams(scheme, 1.0F)).levels_used == 1001);
  CHECK(health(Floats{5}, QParams(scheme, 1.0F)).levels_used == 1);
}

TEST_CASE("Health finds a level that one value of a long tensor uses", "[health]") {
  const QParams q(symmetric(qint8, per_channel(0)), Floats{1, 1});
  for (const float rare : {-128.0F, -4.0F, 4.0F, 9.0F, 127.0F}) {
    for (const std::size_t place : {0, 5000, 70'001, 80'005}) {
      Floats x(2 * 40'003);
      for (std::size_t i = 0; i < x.size(); ++i) x[i] = i % 5 == 0 ? kNaN : float(i % 7) - 3;
      x[place] = rare;
      const auto tensor = view(x.data(), {2, 40'003});
      for_each_runner(tensor.shape(), [&](const Options& options) {
        CHECK(health(tensor, q, options).levels_used == 8);
        const std::vector<Health> rows = group_health(tensor, q, options);
        CHECK(rows[place / 40'003].levels_used == 8);
        CHECK(rows[1 - place / 40'003].levels_used == 7);
      });
    }
  }
}

TEST_CASE("Health has an answer for odd tensors", "[health]") {
  const QParams q(symmetric(qint8), {1.0F});
  CHECK(health(Floats{1, 0, -2}, q).sqnr_db == kInf);
  for (const Floats& nothing : {Floats{}, Floats{kNaN}}) {
    const Health got = health(nothing, q);
    CHECK(Values{got.sqnr_db, got.clipped_low_share, got.clipped_high_share, got.flushed_share} ==
          Values{kInf, 0, 0, 0});
    CHECK(got.levels_used == 0);
  }
  // All of the signal is lost, though no float holds its square.
  for (const float x : {3e38F, 1e-30F, 1e-44F}) CHECK(health(Floats{x}, q).sqnr_db == 0);

  const QParams signs(symmetric(Codebook{-1, 1}, per_channel(0)), {1.0F, 1.0F});
  CHECK_THAT(health(Floats{0, 3}, signs).sqnr_db, WithinAbs(10 * std::log10(9.0 / 5), 1e-6));
  CHECK_REFUSED("health: per_channel(0) of a 3 tensor needs 3 scales", health(Floats(3), signs));
}

}  // namespace
}  // namespace fakequant::test
