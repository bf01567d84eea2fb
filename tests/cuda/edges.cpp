// What is particular to the CUDA ops: parameters that only a kernel sees, state in device memory,
// and the arithmetic of their indices and quotients.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "cuda/trial.hpp"

namespace fakequant::test::on_device {
namespace {

/// Whether each row is all NaN, or has none. A row that is mixed gives 2.
std::vector<int> nan_rows(const Buffer& matrix) {
  const Values values = matrix.values();
  const auto length = static_cast<std::size_t>(matrix.shape()[1]);
  std::vector<int> rows;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const int is_nan = std::isnan(values[i]) ? 1 : 0;
    if (i % length == 0) rows.push_back(is_nan);
    if (rows.back() != is_nan) rows.back() = 2;
  }
  return rows;
}

Buffer ones(const Shape& shape, Type type = Type::float32) {
  return filled(dense_buffer(type, shape), Values(static_cast<std::size_t>(shape.elements()), 1));
}

TEST_CASE("a Divider is exact, on both sides of 2^32") {
  Dice dice(1);
  int wrong = 0;
  for (int i = 0; i < 20000; ++i) {
    const std::int64_t divisor = dice.between(1, std::int64_t{1} << dice.between(1, 56));
    const std::int64_t multiple =
        dice.between(1, std::int64_t{1} << dice.between(1, 61)) / divisor * divisor;
    for (const std::int64_t number : {multiple, multiple + divisor - 1, std::int64_t{INT32_MAX}})
      wrong += detail::gpu::Divider(divisor).quotient(number) != number / divisor ? 1 : 0;
  }
  CHECK(wrong == 0);
}

TEST_CASE("the groups of a tensor beyond 2^32 elements are found") {
  const Shape shape{100003, 70000};
  const Shape block{128, 48};
  const Shape grid = detail::count_blocks(shape, block);
  const detail::gpu::Geometry geometry(shape, block, grid, {0, 1});
  CHECK(geometry.group_at(shape.elements() - 1) == grid.elements() - 1);
  const detail::gpu::Members last = geometry.members(grid.elements() - 1);
  CHECK(last.count == 100003 % 128 * (70000 % 48));
  CHECK(geometry.position(last, last.count - 1) == shape.elements() - 1);
  CHECK(geometry.position(last, 0) == 100003 / 128 * 128 * std::int64_t{70000} + 70000 / 48 * 48);
}

TEST_CASE("a parameter that the CPU would refuse gives NaN for its group alone") {
  struct Case {
    const char* words;
    double scale;
    double zero_point = 0;
  };
  for (const std::int64_t length : {32, 5}) {
    for (const Case& bad : std::vector<Case>{{"int8", 0},
                                             {"int8", -1},
                                             {"int8", kInf},
                                             {"int8", kNaN},
                                             {"int8", 1, 3},
                                             {"int8 pytorch", 0x1p-140},
                                             {"uint4", 1, 16},
                                             {"uint4", 1, 0.5},
                                             {"uint4", 1, kNaN},
                                             {"int8 power_of_two", 3},
                                             {"int8 scale_type half", 0.1},
                                             {"int8 scale_type half", 1e6},
                                             {"int8 scale_type half", 0x1p-25},
                                             {"uint4 offset", 1, kInf},
                                             {"uint4 offset scale_type half", 1, 0.1}}) {
      INFO(bad.words << ' ' << bad.scale << ' ' << bad.zero_point << ' ' << length);
      Scheme scheme = parse_scheme(bad.words);
      scheme.granularity = per_channel(0);
      Buffer x = ones({3, length});
      Buffer y = x;
      Buffer codes = ones({3, length}, Type::int32);
      Buffer counts = ones({2}, Type::int64);
      Buffer scale = filled(Type::float32, {0.5, bad.scale, 0.5});
      Buffer zero_point = filled(Type::float32, {0, bad.zero_point, 0});
      const QParamsView q{scheme, in(scale), in(zero_point)};
      CHECK_REFUSED("", fake_quant(view_as<float>(x), q, out(y)));
      cuda::fake_quant(Session().queue(), view_as<float>(x), q, out(y));
      CHECK(nan_rows(y) == std::vector{0, 1, 0});
      y = x;
      cuda::fake_quant_backward(Session().queue(), in(x), view_as<float>(x), q, overwrite(y));
      CHECK(nan_rows(y) == std::vector{0, 1, 0});
      cuda::quantize(Session().queue(), view_as<float>(x), q, out(codes), out(counts));
      CHECK(counts.values()[0] == static_cast<double>(length));
    }
  }
}

TEST_CASE("so do a bad nest, raw value, average, code, sign and mask") {
  Buffer x = ones({2, 256});
  Buffer y = x;
  const auto floats = view_as<float>(x);
  const auto check_rows = [&](const std::vector<int>& want) {
    CHECK(nan_rows(y) == want);
    y = x;
  };
  Values scales(16, 0.5);
  scales[11] = 0.5001;
  Buffer nested = filled(Type::float32, scales);
  cuda::fake_quant(Session().queue(), floats, {parse_scheme("gguf:iq4_xs"), in(nested)}, out(y));
  check_rows({0, 1});

  const Scheme rows = parse_scheme("int4 channel");
  Buffer raw = filled(Type::float32, {kInf, 1});
  Buffer gradient = ones({2});
  cuda::pact(Session().queue(), floats, {rows, {}, in(raw)}, out(y));
  check_rows({1, 0});
  cuda::pact_backward(Session().queue(), in(x), floats, {rows, {}, in(raw)},
                      {overwrite(y), {}, overwrite(gradient)});
  check_rows({1, 0});
  CHECK(same_values(gradient.values(), {kNaN, 0}));

  Buffer averages = filled(Type::float32, {1, -1});
  cuda::moving_abs_max_fake_quant(Session().queue(), floats, rows, {out(averages)}, out(y));
  check_rows({0, 1});

  Values numbers(512, 7);
  std::fill_n(numbers.begin(), 256, 16);
  Buffer codes = filled(dense_buffer(Type::uint8, {2, 256}), numbers);
  Buffer one = ones({1});
  cuda::dequantize(Session().queue(), view_as<std::uint8_t>(codes), {symmetric(nf4), in(one)},
                   view_as<float>(y));
  check_rows({1, 0});

  Buffer signs = filled(Type::float32, {1, 2});
  cuda::hadamard(Session().queue(), floats, {2, in(signs)}, out(y));
  check_rows({1, 1});

  Buffer unsaved = ones({SteMask::bytes_for(512)}, Type::uint8);
  cuda::fake_quant_backward(Session().queue(), floats,
                            SteMask(unsaved.data(), SteMask::bytes_for(512)), overwrite(y));
  check_rows({1, 1});
}

TEST_CASE("a quotient by the corrected product rounds as a true one does") {
  Dice dice(6);
  for (const char* words : {"int16 group:16", "int8 group:16 ceil", "e5m2 group:16",
                            "e4m3fn group:16 floor", "nf4 group:16"}) {
    INFO(words);
    Values scales;
    Values values;
    for (int group = 0; group < 200; ++group) {
      const auto scale = static_cast<float>(
          std::ldexp(dice.uniform(1, 2), static_cast<int>(dice.between(-140, 110))));
      scales.push_back(scale);
      for (int i = 0; i < 16; ++i) {
        const float tie = scale * static_cast<float>(dice.between(-60, 60)) / 4;
        values.push_back(i < 14 ? std::nextafter(tie, dice.pick({-kInf, tie, kInf}))
                                : dice.pick({-0.0F, 0x1p-149F, -0x1.8p-148F}));
      }
    }
    Trial trial =
        make_trial(dice, parse_scheme(words), dense_buffer(Type::float32, {200, 16}), true);
    trial.x.assign(values);
    check_given(trial, QParams(trial.scheme, floats_of(scales)));
  }
}

TEST_CASE("a level that a half cannot hold saturates") {
  Buffer x = filled(Type::half, Values(32, 65504));
  Buffer scale = filled(Type::float32, {40000});
  cuda::fake_quant(Session().queue(), view_as<Eigen::half>(x), {symmetric(qint8), in(scale)},
                   out(x));
  CHECK(x.values() == Values(32, 65504));
}

TEST_CASE("sums are within 1e-6 of their terms' magnitudes, and the same in every run") {
  Dice dice(7);
  Trial trial =
      make_trial(dice, symmetric(qint4), dense_buffer(Type::float32, {90000}), true, false);
  Buffer scale = filled(Type::float32, {0.25});
  double want = 0;
  double magnitudes = 0;
  const Values x = trial.x.values();
  const Values dy = trial.dy.values();
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double level = std::nearbyint(4 * x[i]);
    const double term = dy[i] * (level < -8 ? -8 : level > 7 ? 7 : level - 4 * x[i]);
    want += term;
    magnitudes += std::abs(term);
  }
  Pair runs{ones({1})};
  for (Buffer* run : {&runs.got, &runs.want}) {
    cuda::lsq_backward(Session().queue(), in(trial.dy), view_as<float>(trial.x),
                       {trial.scheme, in(scale), {}, 1.0}, {{}, overwrite(*run)});
  }
  CHECK(within(runs.got.values(), {want}, {magnitudes}, 1e-6));
  CHECK(runs.same());
}

TEST_CASE("the seed is read from memory, and a shard gets the noise of its place") {
  Dice dice(8);
  Trial trial = make_trial(dice, parse_scheme("int4 group:32 stochastic"),
                           dense_buffer(Type::bfloat16, {4, 64}), true);
  const auto x = view_as<Eigen::bfloat16>(trial.x);
  Buffer seed = filled(Type::int64, {41});
  Pair y{trial.like_x()};
  for (const Shard& shard :
       {Shard{{4, 64}, {9, 128}}, Shard{{67108862, 0}, {std::int64_t{1} << 27, 64}},
        Shard{{1, 0}, {5, 4294967200}}}) {
    Options options = trial.options;
    options.shard = shard;
    options.noise->seed += 41;
    dynamic_fake_quant(x, trial.scheme, out(y.want), options);
    options.noise = trial.options.noise;
    options.seed_offset = static_cast<const std::uint64_t*>(seed.data());
    cuda::dynamic_fake_quant(Session().queue(), x, trial.scheme, out(y.got), options);
    CHECK(y.same());
    dynamic_fake_quant(x, trial.scheme, out(y.got), options);
    CHECK(y.same());
  }
}

TEST_CASE("ranges, their average and their parameters are an observer's") {
  Dice dice(9);
  MovingAverageObserver observer(affine(quint8, per_channel(0)), 0.75);
  Buffer lower = filled(Type::float64, Values(3, kInf));
  Buffer upper = filled(Type::float64, Values(3, -kInf));
  Buffer least = lower;
  Buffer most = lower;
  Buffer scale = ones({3});
  Buffer zero_point = ones({3}, Type::uint8);
  for (int step = 0; step < 3; ++step) {
    Trial trial = make_trial(dice, observer.scheme(), dense_buffer(Type::float32, {3, 32}), true);
    Values values = trial.x.values();
    if (step == 1) std::fill_n(values.begin(), 32, kNaN);
    trial.x.assign(values);
    observer.observe(view_as<float>(trial.x));
    cuda::min_max(Session().queue(), view_as<float>(trial.x), per_channel(0), out(least),
                  out(most));
    cuda::moving_average(Session().queue(), in(least), in(most), 0.75, out(lower), out(upper));
    cuda::range_qparams(Session().queue(), in(lower), in(upper), observer.scheme(),
                        {out(scale), out(zero_point)});
    CHECK(same_bits(lower.values(), values_of(observer.lower())));
    CHECK(same_bits(upper.values(), values_of(observer.upper())));
    CHECK(same_bits(scale.values(), values_of(observer.qparams().scale())));
    CHECK(same_bits(zero_point.values(), values_of(observer.qparams().zero_point())));
  }
}

TEST_CASE(
    "a user's own estimator, AdaRound's penalty, the identity estimator and writing in place") {
  Dice dice(10);
  Trial trial = make_trial(dice, parse_scheme("int4 group:32"),
                           dense_buffer(Type::float32, {4, 32}), true, false);
  const auto x = view_as<float>(trial.x);
  Buffer scale = filled(Type::float32, {0.25, 0.5, 1, 0});
  const StepParams params{trial.scheme, in(scale)};
  Pair y{trial.like_x()};
  Pair sums = trial.group_output();
  own_forward(x, params, out(y.got));
  fake_quant(x, to_qparams(params), out(y.want));
  CHECK(y.same());
  const Values levels = y.want.values();
  Buffer dy = ones({4, 32});
  own_backward(in(dy), x, params, {overwrite(y.got), overwrite(sums.got)});
  CHECK(y.got.values() == Values(128, 0.5));
  Values want(4);
  for (std::size_t i = 0; i < levels.size(); ++i)
    want[i / 32] += levels[i] / std::max(scale.values()[i / 32], 0.125);
  CHECK(sums.got.values() == want);

  Buffer penalty = ones({1}, Type::float64);
  cuda::ada_round_penalty(Session().queue(), x, 3, 0.5, overwrite(y.got), out(penalty));
  CHECK(penalty.values()[0] ==
        Approx(ada_round_penalty(x, 3, 0.5, overwrite(y.want))).epsilon(1e-6));
  CHECK(y.same());

  Options identity;
  identity.ste = Ste::identity;
  cuda::dynamic_fake_quant_backward(Session().queue(), in(trial.dy), x, trial.scheme,
                                    overwrite(y.got), identity);
  CHECK(y.got.values() == trial.dy.values());

  for (const char* words : {"int4 group:32", "int4 tensor", "int4 group:5 search"}) {
    Buffer own = trial.x;
    dynamic_fake_quant(x, parse_scheme(words), out(y.want));
    cuda::dynamic_fake_quant(Session().queue(), view_as<float>(own), parse_scheme(words), out(own));
    CHECK(same_bits(own.values(), y.want.values()));
  }
}

TEST_CASE("an empty tensor gives the CPU's parameters, and gradients and counts of zero") {
  Buffer memory = ones({1});
  const auto x = view(static_cast<float*>(memory.data()), {2, 0});
  Buffer scale = filled(Type::float32, {7, 7});
  for (const char* words : {"int8 channel", "int4 channel search", "int[-1,1] channel mean_abs"}) {
    cuda::dynamic_fake_quant(Session().queue(), x, parse_scheme(words), x, {out(scale)});
    const QParams want = dynamic_qparams(x, parse_scheme(words));
    if (parse_scheme(words).scale_rule == ScaleRule::fit)
      CHECK(same_bits(scale.values(), values_of(want.scale())));
  }
  Buffer gradient = ones({2});
  cuda::lsq_backward(Session().queue(), x, x, {parse_scheme("int8 channel"), in(scale)},
                     {x, overwrite(gradient)});
  CHECK(gradient.values() == Values{0, 0});
  Buffer counts = ones({2}, Type::int64);
  cuda::quantize(Session().queue(), x, {parse_scheme("int8 channel"), in(scale)},
                 view(static_cast<std::int8_t*>(memory.data()), {2, 0}), out(counts));
  CHECK(counts.values() == Values{0, 0});
}

TEST_CASE("bad arguments are refused before anything is written") {
  Buffer x = ones({4, 32});
  Buffer y = filled(x, Values(128, 7));
  Buffer scale = ones({4});
  Buffer bytes = ones({64}, Type::uint8);
  const auto floats = view_as<float>(x);
  const Scheme rows = parse_scheme("int8 channel");
  CHECK_REFUSED("needs 32 scales",
                cuda::fake_quant(Session().queue(), floats,
                                 {parse_scheme("int8 column"), in(scale)}, out(y)));
  CHECK_REFUSED("must have the shape of x",
                cuda::fake_quant(Session().queue(), floats, {rows, in(scale)}, out(scale)));
  CHECK_REFUSED("4 offsets", cuda::fake_quant(Session().queue(), floats,
                                              {parse_scheme("gguf:q4_1"), in(scale)}, out(y)));
  CHECK_REFUSED("options.noise", cuda::dynamic_fake_quant(Session().queue(), floats,
                                                          parse_scheme("int8 stochastic"), out(y)));
  CHECK_REFUSED("rows of a multiple", cuda::dynamic_fake_quant(Session().queue(), floats,
                                                               parse_scheme("gguf:q4_k"), out(y)));
  CHECK_REFUSED("aligned to 8",
                cuda::fake_quant(Session().queue(), floats, {rows, in(scale)}, out(y),
                                 SteMask(static_cast<char*>(bytes.data()) + 1, 63)));
  CHECK_REFUSED("room for 2 int64", cuda::quantize(Session().queue(), floats, {rows, in(scale)},
                                                   out(bytes), out(scale)));
  CHECK(y.values() == Values(128, 7));
}

}  // namespace
}  // namespace fakequant::test::on_device
