// The noise of stochastic rounding. Each statistic must lie within five standard deviations.
#include <cmath>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

constexpr std::size_t kCount = 1 << 15;

QParams stochastic(const Format& format, float scale = 1) {
  Scheme scheme = symmetric(format);
  scheme.rounding = Rounding::stochastic;
  return {scheme, {scale}};
}

Options with_noise(const Noise& noise) {
  Options options;
  options.noise = noise;
  return options;
}

/// 1 for each element that rounds up, else 0.
Floats tosses(const Options& options, float fraction = 0.5F) {
  return fake_quant(Floats(kCount, fraction), stochastic(qint8), options);
}

double deviations(double hits, double trials, double chance) {
  return std::abs(hits - trials * chance) / std::sqrt(trials * chance * (1 - chance));
}

double deviations_of_agreement(const Floats& a, const Floats& b, std::size_t lag = 0) {
  const float* first = a.data();
  const float* second = b.data() + lag;
  double agreements = 0;
  for (std::size_t i = 0; i + lag < kCount; ++i) agreements += first[i] == second[i] ? 1 : 0;
  return deviations(agreements, static_cast<double>(kCount - lag), 0.5);
}

TEST_CASE("a value rounds up as often as its fraction says") {
  for (const float x : {0.25F, 0.001F, 0.999F, -0.25F, 100.5F, -77.9F}) {
    INFO("x = " << x);
    const Floats y = tosses(with_noise({}), x);
    const auto up = std::count(y.begin(), y.end(), std::ceil(x));
    CHECK(up + std::count(y.begin(), y.end(), std::floor(x)) == static_cast<std::int64_t>(kCount));
    CHECK(deviations(static_cast<double>(up), kCount, x - std::floor(x)) < 5);
  }
}

TEST_CASE("a value on a level never moves") {
  for (const float x : {0.0F, 1.0F, -128.0F, 127.0F})
    CHECK(tosses(with_noise({1}), x) == Floats(kCount, x));
}

TEST_CASE("seeds, streams and steps give independent noise, also when shifted") {
  const Noise noises[] = {{0, 0, 0}, {1, 0, 0}, {0, 1, 0},
                          {0, 0, 1}, {0, 1, 1}, {0, 0, 1ULL << 32}};
  std::vector<Floats> earlier;
  for (const Noise& noise : noises) {
    const Floats y = tosses(with_noise(noise));
    CHECK(y == tosses(with_noise(noise)));
    for (const Floats& other : earlier) {
      CHECK(deviations_of_agreement(y, other) < 5);
      CHECK(deviations_of_agreement(other, y, 1) < 5);
    }
    earlier.push_back(y);
  }
}

TEST_CASE("neighbours along any axis get independent noise") {
  const Floats y = tosses(with_noise({3, 1, 4}));
  for (const std::size_t lag : {1, 2, 3, 4, 8, 9, 16, 32, 64, 256, 768, 1024, 4096, 16384}) {
    INFO("lag " << lag);
    CHECK(deviations_of_agreement(y, y, lag) < 5);
  }
}

TEST_CASE("elements 2^32 apart get independent noise") {
  Options far = with_noise({});
  far.shard = Shard{{1LL << 32}, {1LL << 33}};
  CHECK(deviations_of_agreement(tosses(with_noise({})), tosses(far)) < 5);
}

TEST_CASE("one element is unbiased over many steps") {
  const QParams q = stochastic(qint8);
  Floats up(8);
  for (std::uint64_t step = 0; step < 2000; ++step) {
    const Floats y = fake_quant(Floats(8, 0.25F), q, with_noise({0, 0, step}));
    for (std::size_t i = 0; i < y.size(); ++i) up[i] += y[i];
  }
  for (const float hits : up) CHECK(deviations(hits, 2000, 0.25) < 5);
}

TEST_CASE("shards split by rows, columns or both give the bits of the whole") {
  const Shape shape{37, 200};
  const Floats x = Dice(9).normals(shape.elements());
  const Floats dy(x.size(), 1);
  const QParams q = stochastic(qint2, 0.7F);
  Scheme blocks = mxfp4();
  blocks.rounding = Rounding::stochastic;
  // The second origin makes the indices of the tensor pass 2^32.
  const std::int64_t top = GENERATE(0LL, (1LL << 32) / 200 - 10);
  const auto run = [&](std::int64_t rows, std::int64_t columns) {
    std::vector<Floats> results(3, Floats(x.size()));
    Options options = with_noise({5, 6, 7});
    for (std::int64_t row = 0; row < shape[0]; row += rows) {
      for (std::int64_t column = 0; column < shape[1]; column += columns) {
        const Shape extent{std::min(rows, shape[0] - row), std::min(columns, shape[1] - column)};
        const auto part = [&](auto& whole) {
          return view(&whole[row * 200 + column], extent, {200, 1});
        };
        options.shard = Shard{{top + row, column}, {top + shape[0], shape[1]}};
        fake_quant(part(x), q, part(results[0]), options);
        fake_quant_backward(part(dy), part(x), q, part(results[1]), options);
        dynamic_fake_quant(part(x), blocks, part(results[2]), options);
      }
    }
    return results;
  };
  const std::vector<Floats> whole = run(37, 200);
  if (top == 0) CHECK(whole[0] == fake_quant(x, q, with_noise({5, 6, 7})));
  for_each_instruction_set([&] {
    CHECK(run(10, 200) == whole);
    CHECK(run(37, 64) == whole);
    CHECK(run(1, 96) == whole);
  });
}

TEST_CASE("LSQ's gradients over shards add up to those of the whole") {
  const Floats x = Dice(10).normals(100);
  const Floats dy(100, 1);
  const LsqParams params{symmetric(qint2), Floats{0.1F}};
  Floats sum{0};
  Options options;
  for (const std::int64_t origin : {0, 50}) {
    options.shard = Shard{{origin}, {100}};
    lsq_backward(view(&dy[origin], {50}), view(&x[origin], {50}), params, {{}, add_to(sum)},
                 options);
  }
  CHECK(sum[0] == Approx(lsq_backward(dy, x, params).scale[0]).epsilon(1e-5));
}

}  // namespace
}  // namespace fakequant::test
