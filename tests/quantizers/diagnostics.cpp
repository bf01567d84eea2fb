// The health of groups and of a set, and the control of oscillation.
#include <fakequant/model.hpp>

#include <cmath>
#include <thread>

#include "quantizers/heap.hpp"
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

const Scheme kSteps = symmetric(qint4);
const QParams kWholeSteps(kSteps, 1.0F);

Values shares_of(const Health& health) {
  return {health.clipped_low_share, health.clipped_high_share, health.flushed_share,
          static_cast<double>(health.levels_used), static_cast<double>(health.non_finite)};
}

TEST_CASE("each group has the health that it has alone") {
  const Shape block = GENERATE(Shape{1, 70}, Shape{5, 1}, Shape{2, 32});
  const Shape strides = GENERATE(Shape{70, 1}, Shape{1, 5});
  Floats values = Dice(1).normals(350);
  values[3] = kNaN;
  values[349] = kInf;
  const Shape grid = grid_shape(per_block(block), {5, 70});
  Floats scales;
  for (int i = 0; i < grid.elements(); ++i) scales.push_back(0.1F * static_cast<float>(1 + i % 4));
  const QParams q(symmetric(qint4, per_block(block)), scales);
  for_each_instruction_set([&] {
    const std::vector<Health> groups = group_health(view(values.data(), {5, 70}, strides), q);
    REQUIRE(groups.size() == scales.size());
    for (int i = 0; i < grid.elements(); ++i) {
      const std::int64_t row = i / grid[1] * block[0];
      const std::int64_t column = i % grid[1] * block[1];
      const Shape shape{std::min(block[0], 5 - row), std::min(block[1], 70 - column)};
      const Health alone =
          health(view(&values[row * strides[0] + column * strides[1]], shape, strides),
                 QParams(kSteps, scales[i]));
      CHECK(shares_of(groups[i]) == shares_of(alone));
      CHECK_THAT(groups[i].sqnr_db, WithinAbs(alone.sqnr_db, 1e-4));
    }
  });
}

TEST_CASE("a report ranks the layers and channels of all the forwards that were measured") {
  QuantizerSet set;
  for (const char* name : {"exact", "coarse", "broken\n", "idle"})
    set.add(name, {kSteps, "fixed_range(-7, 7)"});
  set.add("float", {});
  set["coarse"].forward(Floats{100});
  set.set_measuring(true);
  CHECK_MISUSE("nothing has been measured", set.report());
  set.set_channel_axis("c*", -1);
  set["exact"].forward(Floats{1, 2});
  set["float"].forward(Floats{1, 2});
  set["broken\n"].forward(Floats{1, kNaN});
  Floats in_place{0.25F, 3, 10};
  set["coarse"].forward(in_place, in_place);
  set["coarse"].forward(Floats{0.25F, 4, 4});
  set.set_measuring(false);
  set["exact"].forward(Floats{100});

  // "coarse" has a signal of 141.125 and a noise of 9.125; its last channel has 116 and 9.
  CHECK(to_string(set.report(2)) ==
        "   SQNR dB      low %     high %  flushed %     levels   NaN, inf  layer\n"
        "       inf       0.00       0.00       0.00          1          1  broken?\n"
        "     11.89       0.00      16.67      33.33          3          0  coarse\n"
        "       inf       0.00       0.00       0.00          2          0  exact\n"
        "\n"
        "   SQNR dB      low %     high %  flushed %     levels   NaN, inf  channel\n"
        "      0.00       0.00       0.00     100.00          1          0  coarse[0]\n"
        "     11.10       0.00      50.00       0.00          1          0  coarse[2]\n");
  CHECK(set.report().layers[1].channels[1].sqnr_db == kInf);

  set.set_measuring(true);
  set["coarse"].forward(Floats(3, 1));
  set["coarse"].forward(Floats(4, 1));
  const HealthReport again = set.report();
  CHECK(again.layers.size() == 1);
  CHECK(again.layers[0].health.sqnr_db == kInf);
  CHECK(again.channels.empty());

  CHECK_REFUSED("the pattern 'z' matches no layer", set.set_channel_axis("z", 0));
  set.set_channel_axis("exact", 1);
  CHECK_REFUSED("exact: measuring: per_channel(1) names an axis", set["exact"].forward(Floats{1}));
}

TEST_CASE("measuring changes no result, and sees the forward's own noise") {
  Scheme noisy = kSteps;
  noisy.rounding = Rounding::stochastic;
  QuantizerSet set;
  set.add("a", {noisy, "fixed_range(-7, 7)"});
  QuantizerSet unmeasured = set;
  set.set_measuring(true);
  std::vector<Eigen::half> y(1000, Eigen::half(0.5F));
  const Values expected = values_of(unmeasured["a"].forward(y));
  set["a"].forward(y, y);
  CHECK(values_of(y) == expected);
  const auto zeros = static_cast<double>(std::count(expected.begin(), expected.end(), 0));
  CHECK(set.report().layers[0].health.flushed_share == zeros / 1000);
}

TEST_CASE("threads may measure at once in evaluation") {
  QuantizerSet set;
  set.add("a", {kSteps, "fixed_range(-7, 7)"});
  set.eval();
  set.set_measuring(true);
  const auto work = [&] {
    for (int i = 0; i < 50; ++i) set["a"].forward(Floats{1, kNaN});
  };
  std::thread other(work);
  work();
  other.join();
  CHECK(set.report().layers[0].health.non_finite == 100);
}

TEST_CASE("dampening pulls a weight toward its level, between the end levels") {
  const Floats w{1.25F, -2.375F, 7.25F, -8.25F, 100, -kInf, 3};
  for_each_instruction_set([&] {
    Floats dw(w.size(), 1);
    CHECK(dampening_penalty(w, kWholeSteps, 0.5, add_to(dw)) ==
          0.5 * (0.25 * 0.25 + 0.375 * 0.375));
    CHECK(dw == Floats{1.25F, 0.625F, 1, 1, 1, 1, 1});
  });
  Values dw(2);
  const QParams negative(parse_scheme("gguf:q4_0"), Floats{-2});
  CHECK(dampening_penalty(Values{15.5, -14.5}, negative, 2, dw) == 2 * 0.25);
  CHECK(dw == Values{-2, 0});
  CHECK(dampening_penalty(Floats{4.5F, 7}, QParams(symmetric(float4_e2m1fn), 1.0F), 1, {}) == 0.25);
  CHECK(dampening_penalty(Floats{0.875F, 2}, QParams(symmetric(Codebook{-1, 0, 1}), 1.0F), 64,
                          {}) == 1);
  CHECK(std::isnan(dampening_penalty(Floats{kNaN}, kWholeSteps, 1, {})));
  CHECK_REFUSED("the strength must be finite and not negative",
                dampening_penalty(w, kWholeSteps, -1, {}));
}

TEST_CASE("the schedules follow their cosines") {
  const auto rise = [](double t) { return (1 - std::cos(std::acos(-1.0) * t)) / 2; };
  for (const double t : {0.0, 0.1, 0.25, 0.5, 0.9, 1.0}) {
    CHECK_THAT(freezing_threshold(t), WithinAbs(0.1 - 0.09 * rise(t), 1e-15));
    CHECK_THAT(dampening_strength(t), WithinAbs(0.1 * rise(std::max(t - 0.25, 0.0) / 0.75), 1e-15));
  }
  CHECK_REFUSED("the progress must be in [0, 1], got 2", freezing_threshold(2));
}

TEST_CASE("only a change that reverses the last one is an oscillation") {
  // Both formats have the levels -1, 0, 1, 2 and 3.
  const Scheme scheme = GENERATE(symmetric(qint4), symmetric(float4_e2m1fn));
  OscillationTracker tracker(scheme, 0.5);
  // It climbs; it flips each time; it flips after a rest; it moves within one level.
  for (const Floats& w : {Floats{-1, 0, -1, 0.1F}, Floats{0, 1, -2, -0.1F}, Floats{1, 0, -2, 0.1F},
                          Floats{3, 1, -1, -0.1F}}) {
    tracker.update(w, QParams(scheme, 1.0F));
  }
  CHECK(values_of(tracker.frequency()) == Values{0, 0.75, 0.5, 0});
  CHECK(values_of(tracker.frozen()) == Values(4, 0));
}

TEST_CASE("a weight is frozen at its average level, and follows the scale from then on") {
  const Scheme scheme = GENERATE(symmetric(qint4), symmetric(float4_e2m1fn));
  const QParams q(scheme, 1.0F);
  OscillationTracker tracker(scheme, 0.75);
  OscillationTracker resumed = tracker;
  // The second weight, in row-major order, has the frequencies 0, 0, 1/4 and 7/16. The last is at
  // -2, but its average level is nearer to -3.
  Floats memory{0.3F, 1.2F, 0, 2.2F};
  const View<float> w = view(memory.data(), {2, 2}, {1, 2});
  for (const float value : {-3.0F, -2.0F, -3.0F, -2.0F}) {
    CHECK(values_of(resumed.frozen()) == Values(resumed.frozen().size(), 0));
    resumed = OscillationTracker(scheme, 0.75);
    resumed.load_state(tracker.state());
    memory[2] = value;
    for (OscillationTracker* each : {&tracker, &resumed}) each->update(w, q, 0.25);
  }
  CHECK(resumed.state() == tracker.state());
  CHECK(values_of(tracker.frozen()) == Values{0, 1, 0, 0});

  const QParams doubled(scheme, 2.0F);
  std::int64_t before = 0;
  for (int step = 0; step < 20; ++step) {
    before = heap::allocations;
    memory[2] = 4;
    tracker.update(w, doubled, 0.25);
    tracker.pin(w, doubled);
  }
  const std::int64_t after = heap::allocations;
  CHECK(after == before);
  CHECK(memory == Floats{0.3F, 1.2F, -6, 2.2F});

  NdArray<Eigen::half> narrow({2, 2});
  tracker.pin(narrow, q);
  CHECK(values_of(narrow) == Values{0, -3, 0, 0});
}

TEST_CASE("a tracker refuses bad input, and stays as it was") {
  OscillationTracker tracker(kSteps);
  Floats w{1, 2};
  tracker.update(w, kWholeSteps);
  const State before = tracker.state();
  CHECK_REFUSED("1 of the weights are NaN", tracker.update(Floats{3, kNaN}, kWholeSteps));
  CHECK_REFUSED("it follows a 2 tensor, got 3", tracker.update(Floats(3), kWholeSteps));
  CHECK_REFUSED("the threshold must be in", tracker.update(w, kWholeSteps, -1));
  CHECK_REFUSED("got parameters of", tracker.pin(w, QParams(symmetric(qint8), 1.0F)));
  CHECK_REFUSED("share memory", tracker.pin(view(w.data(), {2}, {0}), kWholeSteps));
  CHECK_REFUSED("its decay is", tracker.load_state(OscillationTracker(kSteps, 0.5).state()));
  const auto load_with = [&](const char* name, const StateArray& array) {
    State state = before;
    state[name] = array;
    tracker.load_state(state);
  };
  using Wholes = std::vector<std::int64_t>;
  CHECK_REFUSED("'level' must be in [-8, 7], got 8", load_with("level", Wholes{0, 8}));
  CHECK_REFUSED("'average' must be in", load_with("average", Values{0, kNaN}));
  CHECK_REFUSED("needs 2 values", load_with("frozen", Wholes{0}));
  CHECK(tracker.state() == before);
  CHECK_REFUSED("up to 16 bits", OscillationTracker(symmetric(qint32)));
  CHECK_REFUSED("nearest level, got floor", OscillationTracker(parse_scheme("int4 floor")));
}

}  // namespace
}  // namespace fakequant::test
