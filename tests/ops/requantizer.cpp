// The Requantizer against its definitions in 128-bit integers, and the ops on codes by hand.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include <fakequant/model.hpp>
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

__extension__ using Wide = __int128;
using Codes = std::vector<int>;

Wide up(Wide value, int bits) {
  return bits == 0 ? value : (value + (Wide{1} << (bits - 1))) >> bits;
}

/// The code before it is clamped, as docs/integer.md defines it.
double defined(Requantization mode, std::int64_t sum, float sx, float sw, float sy, float zero) {
  const volatile float product = static_cast<float>(sum) * (sx * sw / sy);
  if (mode == Requantization::float32) return std::nearbyint(product) + static_cast<double>(zero);
  if (mode == Requantization::float32_with_zero_point) return std::nearbyint(product + zero);
  const double ratio = static_cast<double>(sx) * sw / sy;
  if (mode == Requantization::float64) return std::round(static_cast<double>(sum) * ratio) + zero;
  int e = 0;
  Wide m = std::llround(std::frexp(ratio, &e) * 0x1p31);
  if (m == Wide{1} << 31) {
    m /= 2;
    ++e;
  }
  if (e < -31) return zero;
  const int r = std::max(-e, 0);
  const Wide h = up(sum * (Wide{1} << std::max(e, 0)) * m, 31);
  Wide level = up(h, r);
  if (mode == Requantization::double_rounding && h < 0) level = -up(-h, r);
  if (mode == Requantization::single_rounding) level = up(sum * m, 31 - e);
  if (mode == Requantization::short_multiplier)
    level = up(sum * (std::min<Wide>(up(m, 16), 32767) << 16), 31 - e);
  return static_cast<double>(level) + zero;
}

/// Sums of every size, most of them next to the threshold between two codes.
template <class Sum, class Code>
void check_definition(std::mt19937_64& random, Requantization mode, const Shape& shape, int axis,
                      bool strided) {
  const auto uniform = [&](double low, double high) {
    return std::uniform_real_distribution<double>(low, high)(random);
  };
  const IntFormat format{std::numeric_limits<Code>::min(), std::numeric_limits<Code>::max()};
  const double most = sizeof(Sum) == 8 && random() % 2 == 0 ? 0x1p47 : INT32_MAX;
  const bool simple = random() % 3 == 0;
  const auto scale = [&](double power) {
    return static_cast<float>(std::exp2(simple ? std::round(power) : power));
  };
  const float sx = scale(uniform(-1, 0));
  const float sy = scale(uniform(0, 1));
  const auto zero = static_cast<float>(
      std::round(uniform(static_cast<double>(format.qmin), static_cast<double>(format.qmax))));
  const double highest = random() % 2 == 0 ? -1.1 : 24;
  Floats sw(static_cast<std::size_t>(random() % 4 == 0 ? 1 : shape[axis]));
  for (float& each : sw) each = scale(uniform(-34, highest));

  const std::int64_t run = detail::row_major_strides(shape)[axis];
  std::vector<Sum> sums;
  Values want;
  for (std::int64_t i = 0; i < shape.elements(); ++i) {
    const float w = sw[static_cast<std::size_t>(i / run % shape[axis]) % sw.size()];
    const double ratio = static_cast<double>(sx) * w / sy;
    const double reach = std::min(most * ratio, 1.2 * static_cast<double>(format.qmax));
    double sum = (std::floor(uniform(-reach, reach)) + 0.5) / ratio + uniform(-2, 2);
    if (i % 11 == 0) sum = i % 2 == 0 ? most : -most - 1;
    if (i % 7 == 0) sum = uniform(-1, 1) * std::exp2(uniform(0, 31));
    sums.push_back(static_cast<Sum>(std::clamp(sum, -most - 1, most)));
    want.push_back(std::clamp<double>(defined(mode, sums.back(), sx, w, sy, zero),
                                      static_cast<double>(format.qmin),
                                      static_cast<double>(format.qmax)));
  }
  const Requantizer requantizer(QParams(affine(qint8), sx),
                                QParams(symmetric(qint8, per_channel(0)), sw),
                                QParams(affine(format), sy, zero), mode);
  const std::size_t step = strided ? 2 : 1;
  for_each_runner(shape, [&](const Options& options) {
    std::vector<Code> codes(sums.size() * step);
    requantizer.apply(view(sums.data(), shape), axis,
                      view(codes.data(), shape,
                           detail::row_major_strides(shape, static_cast<std::int64_t>(step))),
                      options);
    std::int64_t wrong = 0;
    for (std::size_t i = 0; i < want.size(); ++i) wrong += codes[i * step] != want[i];
    INFO(to_string(mode) << " of " << to_string(shape) << " along " << axis << ", sums to "
                         << most);
    CHECK(wrong == 0);
  });
}

TEST_CASE("Each rounding of a Requantizer follows its definition", "[requantizer]") {
  std::mt19937_64 random(7);
  for (int value = 0; value < 7; ++value) {
    const auto mode = static_cast<Requantization>(value);
    for (const Shape& shape :
         {Shape{1, 5, 1}, Shape{41, 37, 1}, Shape{3, 13, 9}, Shape{2, 3, 141}}) {
      for (int trial = 0; trial < 3; ++trial) {
        check_definition<std::int32_t, std::int8_t>(random, mode, shape, 1, trial == 0);
        check_definition<std::int32_t, std::uint8_t>(random, mode, shape, 1, false);
        check_definition<std::int64_t, std::int16_t>(random, mode, shape, 1, false);
      }
    }
  }
  check_definition<std::int32_t, std::int8_t>(random, Requantization::double_rounding, {1900, 37},
                                              1, false);
  check_definition<std::int32_t, std::int16_t>(random, Requantization::float32, {7, 10001}, 0,
                                               false);
}

TEST_CASE("A Requantizer clamps for its activation, and refuses what it cannot do",
          "[requantizer]") {
  const QParams one(affine(qint8), 1.0F);
  const QParams output(affine(qint8), 4.0F, -3);  // 6 is at 1.5 levels
  const auto codes = [&](Requantization mode, FusedActivation activation, const QParams& to) {
    std::vector<std::int8_t> result(3);
    Requantizer(one, one, to, mode, activation).apply(Codes{-40, 4, 4000}, 0, result);
    return Codes(result.begin(), result.end());
  };
  CHECK(codes(Requantization::float64, FusedActivation::none, output) == Codes{-13, -2, 127});
  CHECK(codes(Requantization::float64, FusedActivation::relu, output) == Codes{-3, -2, 127});
  CHECK(codes(Requantization::float64, FusedActivation::relu6, output) == Codes{-3, -2, -1});
  CHECK(codes(Requantization::float32, FusedActivation::relu6, output) == Codes{-3, -2, -2});
  CHECK(codes(Requantization::float64, FusedActivation::relu6, QParams(affine(qint8), 1e-30F)) ==
        Codes{0, 127, 127});

  const auto mode = Requantization::double_rounding;
  const QParams two(symmetric(qint8, per_channel(0)), {1.0F, 2.0F});
  const Requantizer requantizer(one, two, one, mode);
  std::vector<std::int8_t> result{9, 9, 9};
  CHECK_REFUSED("needs 3 weight scales, got 2", requantizer.apply(Codes(3), 0, result));
  CHECK_REFUSED("must be int32 or int64, got float", requantizer.apply(Floats(2), 0, result));
  CHECK_REFUSED("must have the shape of the sums", requantizer.apply(Codes(2), 0, result));
  CHECK_REFUSED(
      "integers that hold [0,255]",
      Requantizer(one, one, QParams(affine(quint8), 1.0F), mode).apply(Codes(3), 0, result));
  CHECK(result == std::vector<std::int8_t>{9, 9, 9});
  CHECK_REFUSED("the input needs 1 scale", Requantizer(two, one, one, mode));
  CHECK_REFUSED("the QParams of the weight are empty", Requantizer(one, QParams(), one, mode));
  CHECK_REFUSED("the output needs integer codes",
                Requantizer(one, one, QParams(symmetric(float8_e5m2), 1.0F), mode));
  CHECK_REFUSED("for each output channel",
                Requantizer(one, QParams(symmetric(qint8, per_group(0, 2)), {1.0F}), one, mode));
  CHECK_REFUSED("unknown requantization 9",
                Requantizer(one, one, one, static_cast<Requantization>(9)));
}

TEST_CASE("Codes are added, multiplied and averaged", "[requantizer]") {
  const QParams halves(affine(qint8), 0.5F, 1);
  const QParams ones(affine(qint8), 1.0F, -2);
  const Codes a{2, 0, 6, 127};   // 0.5, -0.5, 2.5 and 63
  const Codes b{0, -4, -1, 98};  // 2, -2, 1 and 100
  Codes got(4);
  integer_add(a, halves, b, ones, ones, Addition::double_rounding, FusedActivation::none, got);
  CHECK(got == Codes{1, -5, 2, 127});
  integer_add(a, halves, b, ones, ones, Addition::shared_shift, FusedActivation::none, got);
  CHECK(got == Codes{1, -4, 2, 127});
  integer_add(a, halves, b, ones, ones, Addition::float32, FusedActivation::relu6, got);
  CHECK(got == Codes{0, -2, 2, 4});
  integer_multiply(a, halves, b, ones, ones, Requantization::float32, FusedActivation::none, got);
  CHECK(got == Codes{-1, -1, 0, 127});

  // Channels first, with a padded column on the left.
  const Codes image{1, 2, 4, 0, -3, -4};
  integer_average(view(image.data(), {2, 1, 3}), ones, {{1, 1, 2}, {}, {0, 0, 1}}, ones,
                  Averaging::raw_codes, view(got.data(), {2, 2}));
  CHECK(got == Codes{1, 3, 0, -4});

  const auto pool = [&](const PoolWindows& windows, const QParams& to) {
    integer_average(a, ones, windows, to, Averaging::raw_codes, got);
  };
  CHECK_REFUSED("the same format, scale and zero point", pool({{1}}, halves));
  CHECK_REFUSED("must have the shape 2, got 4", pool({{2}}, ones));
  CHECK_REFUSED("need 1 axes, got 1x2", pool({{1, 2}}, ones));
  CHECK_REFUSED("a 5 window does not fit", pool({{5}}, ones));
  CHECK_REFUSED("a stride of 1 or more", pool({{1}, {0}}, ones));
  CHECK_REFUSED("the padding must be", pool({{2}, {1}, {2}}, ones));
  CHECK_REFUSED("lie in [-128,127], got 128",
                integer_add(Codes(4, 128), ones, b, ones, ones, Addition::float32,
                            FusedActivation::none, got));
  CHECK_REFUSED(
      "b must be integer codes",
      integer_add(a, ones, Floats(4), ones, ones, Addition::float32, FusedActivation::none, got));
  CHECK_REFUSED("up to 8 bits", integer_add(a, ones, b, QParams(affine(qint16), 1.0F), ones,
                                            Addition::float32, FusedActivation::none, got));
  CHECK(got == Codes{1, 3, 0, -4});
}

TEST_CASE("The levels of a tensor are its codes less their zero points", "[requantizer]") {
  Scheme scheme = affine(quint8, per_channel(0));
  scheme.rounding = Rounding::floor;
  const QParams q(scheme, {0.1F, 0.7F}, {200.0F, 0.0F});
  Codes codes(512);
  for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<int>(i % 256);
  NdArray<float> y = dequantize(view(codes.data(), {2, 256}), q);
  y[511] = kNaN;
  NdArray<double> levels(y.shape());
  CHECK(levels_of(y, q, levels) == 1);
  for (std::size_t i = 0; i < 256; ++i) codes[i] -= 200;
  codes[511] = 0;
  CHECK(values_of(levels) == values_of(codes));
  NdArray<std::int8_t> bytes(y.shape());
  CHECK_REFUSED("integers that hold [-200,255]", levels_of(y, q, bytes));
}

}  // namespace
}  // namespace fakequant::test
