#include "fakequant/compat/paddle.hpp"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include <fakequant/fakequant.hpp>
#include "support/records.hpp"

namespace fakequant::test {
namespace {

namespace paddle = compat::paddle;
using Floats = std::vector<float>;

std::int64_t integer_or(const Case& c, const char* name, std::int64_t usual) {
  return c.has(name) ? c.integer(name) : usual;
}

paddle::Attributes attributes_of(const Case& c) {
  paddle::Attributes attributes;
  attributes.bit_length = static_cast<int>(integer_or(c, "bit_length", 8));
  attributes.round_type = static_cast<paddle::RoundType>(integer_or(c, "round_type", 1));
  attributes.quant_axis = static_cast<int>(integer_or(c, "quant_axis", 0));
  attributes.is_test = integer_or(c, "is_test", 0) != 0;
  attributes.window_size = integer_or(c, "window_size", 1);
  if (c.has("moving_rate")) attributes.moving_rate = static_cast<float>(c.real("moving_rate"));
  return attributes;
}

paddle::LinearAttributes linear_attributes_of(const Case& c) {
  return {static_cast<int>(c.integer("quant_axis")), c.integer("qmax"),
          static_cast<paddle::RoundType>(c.integer("round_type")), integer_or(c, "is_test", 0) != 0,
          integer_or(c, "only_observer", 0) != 0};
}

float scalar(const Case& c, const char* name, std::int64_t step = 0) {
  return c.array<float>(name).values.at(static_cast<std::size_t>(step));
}

template <class Op>
void replay_abs_max(const char* name, Op op) {
  for (const Case& c : cases("paddle", name)) {
    if (integer_or(c, "is_test", 0) != 0) continue;
    INFO(c.label());
    const auto check = [&](const auto& x) {
      const auto got = op(x.view(), attributes_of(c));
      check_same_bits(got.out, c.array<float>("out").values);
      check_same_bits(got.out_scale, c.array<float>("scale").values);
    };
    integer_or(c, "half", 0) != 0 ? check(c.array<Eigen::half>("x")) : check(c.array<float>("x"));
  }
}

/// Every batch of a recorded sequence trains, but the last.
template <class Step>
void replay_sequence(const Case& c, Step step) {
  const Array<float> x = c.array<float>("x");
  for (std::int64_t i = 0; i < x.shape[0]; ++i) {
    INFO(c.label() << ", step " << i);
    check_same_bits(step(x.step(i).values, i, i + 1 == x.shape[0]),
                    c.array<float>("out").step(i).values);
  }
}

void check_average(const Case& c, std::int64_t i, const Floats& got) {
  check_same_bits(got, Floats{scalar(c, "scale", i), scalar(c, "accum", i), scalar(c, "state", i)});
}

template <class Op>
void replay_moving_average(const char* name, const paddle::MovingAverage& first, Op op) {
  for (const Case& c : cases("paddle", name)) {
    paddle::MovingAverage average = first;
    paddle::Attributes attributes = attributes_of(c);
    replay_sequence(c, [&](const Floats& x, std::int64_t i, bool is_test) {
      attributes.is_test = is_test;
      Floats out = op(x, average, attributes);
      check_average(c, i, {average.scale, average.accum, average.state});
      return out;
    });
  }
}

TEST_CASE("Paddle's abs-max ops give its bits", "[paddle]") {
  replay_abs_max("fake_quantize_abs_max", [](const auto& x, const auto& with) {
    return paddle::fake_quantize_abs_max(x, with);
  });
  replay_abs_max("fake_quantize_dequantize_abs_max", [](const auto& x, const auto& with) {
    return paddle::fake_quantize_dequantize_abs_max(x, with);
  });
  replay_abs_max("fake_channel_wise_quantize_abs_max", [](const auto& x, const auto& with) {
    return paddle::fake_channel_wise_quantize_abs_max(x, with);
  });
  replay_abs_max("fake_channel_wise_quantize_dequantize_abs_max",
                 [](const auto& x, const auto& with) {
                   return paddle::fake_channel_wise_quantize_dequantize_abs_max(x, with);
                 });
}

TEST_CASE("Paddle's channel-wise op reads out_scale under is_test, and works in place",
          "[paddle]") {
  for (const Case& c : cases("paddle", "fake_channel_wise_quantize_abs_max")) {
    INFO(c.label());
    Array<float> x = c.array<float>("x");
    const Floats recorded = c.array<float>("scale").values;
    Floats scale = c.flag("is_test") ? recorded : Floats(recorded.size());
    paddle::fake_channel_wise_quantize_abs_max(x.view(), x.view(), scale, attributes_of(c));
    check_same_bits(x.values, c.array<float>("out").values);
    check_same_bits(scale, recorded);
  }
}

TEST_CASE("Paddle's window evicts as it does there", "[paddle]") {
  for (const Case& c : cases("paddle", "fake_quantize_range_abs_max")) {
    paddle::Window window{scalar(c, "first_scale")};
    paddle::Attributes attributes = attributes_of(c);
    replay_sequence(c, [&](const Floats& x, std::int64_t i, bool is_test) {
      attributes.is_test = is_test;
      Floats out = paddle::fake_quantize_range_abs_max(x, window, attributes);
      CHECK(window.scale == scalar(c, "scale", i));
      CHECK(window.iter == c.array<std::int64_t>("iter").step(i).values[0]);
      check_same_bits(window.scales, c.array<float>("window").step(i).values);
      return out;
    });
  }
}

TEST_CASE("Paddle's moving averages give its bits", "[paddle]") {
  replay_moving_average("fake_quantize_moving_average_abs_max", {}, [](auto&... arguments) {
    return paddle::fake_quantize_moving_average_abs_max(arguments...);
  });
  replay_moving_average(
      "fake_quantize_dequantize_moving_average_abs_max", {}, [](auto&... arguments) {
        return paddle::fake_quantize_dequantize_moving_average_abs_max(arguments...);
      });
  replay_moving_average("moving_average_abs_max_scale", {0, 0, 0}, [](auto&... arguments) {
    return paddle::moving_average_abs_max_scale(arguments...);
  });
}

TEST_CASE("Paddle's quantize_linear trains per tensor", "[paddle]") {
  for (const Case& c : cases("paddle", "quantize_linear")) {
    paddle::LinearState state;
    paddle::LinearAttributes attributes = linear_attributes_of(c);
    replay_sequence(c, [&](const Floats& x, std::int64_t i, bool is_test) {
      attributes.is_test = is_test;
      Floats out = paddle::quantize_linear(x, state, attributes);
      check_average(c, i, {state.scale.at(0), state.accum, state.state});
      return out;
    });
  }
}

TEST_CASE("Paddle's quantize_linear and dequantize_linear give its bits", "[paddle]") {
  for (const Case& c : cases("paddle", "linear_pair")) {
    INFO(c.label());
    const Array<float> x = c.array<float>("x");
    const Floats scale = c.array<float>("scale").values;
    const paddle::LinearAttributes attributes = linear_attributes_of(c);
    paddle::LinearState state;
    const NdArray<float> codes = attributes.is_test
                                     ? paddle::quantize_linear(x.view(), scale, attributes)
                                     : paddle::quantize_linear(x.view(), state, attributes);
    if (!attributes.is_test) check_same_bits(state.scale, scale);
    Array<float> recorded = c.array<float>("codes");
    check_same_bits(paddle::dequantize_linear(recorded.view(), scale, attributes),
                    c.array<float>("y").values);
    // Paddle's cast to E4M3 sends some values just beyond 448 to NaN, and saturates the rest.
    for (std::size_t i = 0; i < x.values.size() && attributes.qmax == 448; ++i) {
      if (std::isnan(recorded.values[i])) recorded.values[i] = std::copysign(448.0F, x.values[i]);
    }
    check_same_bits(codes, recorded.values);
  }
  for (const Case& c : cases("paddle", "fake_dequantize_max_abs")) {
    const Array<std::int8_t> codes = c.array<std::int8_t>("x");
    Array<float> y = like(c.array<float>("x"));
    paddle::dequantize_linear(codes.view(), c.array<float>("scale").values, y.view(),
                              {-1, c.integer("max_range")});
    check_same_bits(y.values, c.array<float>("out").values);
  }
}

TEST_CASE("Paddle's gradient is the identity", "[paddle]") {
  for (const Case& c : cases("paddle", "grad")) {
    Array<float> dx = like(c.array<float>("dy"));
    const Array<float> dy = c.array<float>("dy");
    paddle::fake_quantize_dequantize_grad(dy.view(), dx.view());
    check_same_bits(dx.values, c.array<float>("dx").values);
  }
}

TEST_CASE("Paddle's scheme gives its bits wherever a step makes up the threshold", "[paddle]") {
  int compared = 0;
  for (const Case& c : cases("paddle", "fake_quantize_dequantize_abs_max")) {
    INFO(c.label());
    const Scheme scheme = paddle::scheme(attributes_of(c));
    const auto bound = static_cast<float>(scheme.format.highest());
    const float step = scalar(c, "scale") / bound;
    if (c.flag("half") || step < 1e-20F || step * bound != scalar(c, "scale")) continue;
    check_same_bits(fake_quant(c.array<float>("x").values, QParams(scheme, {step})),
                    c.array<float>("out").values);
    ++compared;
  }
  CHECK(compared >= 8);
}

TEST_CASE("Paddle's ops take their threshold from the finite values", "[paddle]") {
  const float infinity = std::numeric_limits<float>::infinity();
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const auto got = paddle::fake_quantize_abs_max(Floats{nan, infinity, -infinity, -127, 2.5F});
  check_same_bits(got.out, Floats{nan, 127, -127, -127, 3});
  CHECK(got.out_scale == Floats{127});
  CHECK(paddle::fake_quantize_abs_max(Floats{}).out_scale == Floats{0});
  CHECK(paddle::fake_quantize_abs_max(std::vector<double>{254, -1}).out ==
        std::vector<double>{127, -1});

  paddle::MovingAverage average;
  paddle::Window window;
  CHECK(paddle::fake_quantize_moving_average_abs_max(Floats{}, average).empty());
  CHECK(paddle::fake_quantize_range_abs_max(Floats{}, window).empty());
  CHECK(average.state == 1);
  CHECK(window.iter == 0);
}

TEST_CASE("Paddle's ops refuse bad arguments and keep their state", "[paddle]") {
  const Floats x{1, -2, 3};
  Floats too_short(2);
  CHECK_THROWS_WITH(paddle::fake_quantize_abs_max(x, {1}),
                    ContainsSubstring("bit_length must be from 2 to 16, got 1"));
  CHECK_THROWS_WITH(paddle::fake_quantize_abs_max(x, {8, static_cast<paddle::RoundType>(2)}),
                    ContainsSubstring("round_type"));
  CHECK_THROWS_WITH(paddle::quantize_linear(x, Floats{1, 2}),
                    ContainsSubstring("needs 3 scales, got 2"));
  CHECK_THROWS_WITH(paddle::quantize_linear(x, Floats{1, -2, 1}),
                    ContainsSubstring("not negative, got -2"));
  CHECK_THROWS_WITH(paddle::quantize_linear(x, x, {0, 127, paddle::RoundType::ties_to_even, false}),
                    ContainsSubstring("LinearState"));

  paddle::Attributes attributes;
  attributes.moving_rate = 2;
  paddle::MovingAverage average;
  CHECK_THROWS_WITH(paddle::moving_average_abs_max_scale(x, average, attributes),
                    ContainsSubstring("got 2"));
  CHECK_THROWS_WITH(paddle::moving_average_abs_max_scale(x, average, too_short),
                    ContainsSubstring("shape of x"));
  CHECK(average.accum == 1);

  paddle::Window window{1, 4, {1, 1}};
  CHECK_THROWS_WITH(paddle::fake_quantize_range_abs_max(x, window),
                    ContainsSubstring("the window holds 2"));
  CHECK(window.iter == 4);
}

}  // namespace
}  // namespace fakequant::test
