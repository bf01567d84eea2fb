#include "fakequant/compat/tensorflow.hpp"

#include <cmath>
#include <limits>
#include <vector>

#include <fakequant/fakequant.hpp>
#include "support/records.hpp"

namespace fakequant::test {
namespace {

namespace tf = compat::tensorflow;
using Floats = std::vector<float>;

struct Recorded {
  Array<float> x;
  Array<float> dy;
  tf::Attributes attributes;

  explicit Recorded(const Case& c)
      : x(c.array<float>("x")),
        dy(c.array<float>("dy")),
        attributes{static_cast<int>(c.integer("num_bits")), c.flag("narrow_range")} {}
};

void check_gradients(const Case& c, const tf::Gradients<NdArray<float>>& got) {
  check_same_values(got.inputs, c.array<float>("dx").values);
  check_sums(got.min, c.array<float>("dmin").values, c.array<float>("below").values);
  check_sums(got.max, c.array<float>("dmax").values, c.array<float>("above").values);
}

TEST_CASE("TensorFlow's fake_quant_with_min_max_args gives its bits", "[tensorflow]") {
  for (const Case& c : cases("tensorflow", "fake_quant_with_min_max_args")) {
    INFO(c.label());
    const auto [x, dy, attributes] = Recorded(c);
    const auto min = static_cast<float>(c.real("min"));
    const auto max = static_cast<float>(c.real("max"));
    check_same_bits(tf::fake_quant_with_min_max_args(x.view(), min, max, attributes),
                    c.array<float>("y").values);
    check_same_values(
        tf::fake_quant_with_min_max_args_gradient(dy.view(), x.view(), min, max, attributes),
        c.array<float>("dx").values);
  }
}

TEST_CASE("TensorFlow's fake_quant_with_min_max_vars gives its bits", "[tensorflow]") {
  for (const Case& c : cases("tensorflow", "fake_quant_with_min_max_vars")) {
    const auto [x, dy, attributes] = Recorded(c);
    const float min = c.array<float>("min").values[0];
    const float max = c.array<float>("max").values[0];
    INFO(c.label() << ", range " << min << " to " << max);
    check_same_bits(tf::fake_quant_with_min_max_vars(x.view(), min, max, attributes),
                    c.array<float>("y").values);
    check_gradients(
        c, tf::fake_quant_with_min_max_vars_gradient(dy.view(), x.view(), min, max, attributes));
    if (min == max) continue;

    const QParams q = tf::qparams(min, max, attributes);
    check_same_bits(fake_quant(x.view(), q), c.array<float>("y").values);
    Floats flushed = x.values;
    for (float& value : flushed) value = std::isnormal(value) ? value : 0;
    check_same_values(fake_quant_backward(dy.values, flushed, q), c.array<float>("dx").values);
  }
}

TEST_CASE("TensorFlow's per-channel op gives its bits", "[tensorflow]") {
  for (const Case& c : cases("tensorflow", "fake_quant_with_min_max_vars_per_channel")) {
    INFO(c.label());
    const auto [x, dy, attributes] = Recorded(c);
    const Floats min = c.array<float>("min").values;
    const Floats max = c.array<float>("max").values;
    check_same_bits(tf::fake_quant_with_min_max_vars_per_channel(x.view(), min, max, attributes),
                    c.array<float>("y").values);
    check_gradients(c, tf::fake_quant_with_min_max_vars_per_channel_gradient(dy.view(), x.view(),
                                                                             min, max, attributes));
  }
}

TEST_CASE("TensorFlow's ops fill the caller's buffers", "[tensorflow]") {
  const Floats x{-9, -0.5F, 0.5F, 9};
  const Floats dy{1, 2, 3, 4};
  const Floats lows(4, -1);
  const Floats highs(4, 2);
  Floats out(4);
  tf::fake_quant_with_min_max_args(x, -1, 2, out, {2});
  CHECK(out == Floats{-1, 0, 1, 2});
  tf::fake_quant_with_min_max_vars(x, -2, 1, out, {2});
  CHECK(out == Floats{-2, 0, 1, 1});
  tf::fake_quant_with_min_max_vars_per_channel(x, lows, highs, out, {2});
  CHECK(out == Floats{-1, 0, 1, 2});

  tf::fake_quant_with_min_max_args_gradient(dy, x, -1, 2, out, {2});
  CHECK(out == Floats{0, 2, 3, 0});
  Floats dmin{10};
  Floats dmax{10};
  tf::fake_quant_with_min_max_vars_gradient(dy, x, -1, 2, {{}, add_to(dmin), dmax}, {2});
  CHECK(dmin == Floats{11});
  CHECK(dmax == Floats{4});
  tf::fake_quant_with_min_max_vars_per_channel_gradient(dy, x, lows, highs, {{}, out, {}}, {2});
  CHECK(out == Floats{1, 0, 0, 0});
}

TEST_CASE("TensorFlow's ops refuse ranges that have no step", "[tensorflow]") {
  const Floats x{1, 2};
  CHECK_THROWS_WITH(tf::fake_quant_with_min_max_args(x, 0, 0), ContainsSubstring("min < max"));
  CHECK_THROWS_WITH(tf::fake_quant_with_min_max_vars(x, 2, 1), ContainsSubstring("got [2,1]"));
  CHECK_THROWS_WITH(tf::fake_quant_with_min_max_vars(x, -3e38F, 3e38F),
                    ContainsSubstring("min < max"));
  CHECK_THROWS_WITH(tf::fake_quant_with_min_max_vars(x, 0, std::numeric_limits<float>::infinity()),
                    ContainsSubstring("finite"));
  CHECK_THROWS_WITH(tf::fake_quant_with_min_max_args(x, -6, 6, {17}),
                    ContainsSubstring("num_bits"));
  CHECK_THROWS_WITH(tf::fake_quant_with_min_max_vars_per_channel(x, Floats{0}, x),
                    ContainsSubstring("needs 2 minima, got 1"));
}

}  // namespace
}  // namespace fakequant::test
