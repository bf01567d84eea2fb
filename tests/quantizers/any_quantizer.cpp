// AnyQuantizer and the methods. The expected values are those of the quantizers that it holds.
#include <fakequant/model.hpp>

#include "quantizers/known_scales.hpp"
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

/// Two steps of training and one of evaluation: each y and dx.
Floats results_of(AnyQuantizer& quantizer) {
  Floats results;
  Context context;
  for (int step = 0; step < 3; ++step) {
    if (step == 2) quantizer.eval();
    const Floats x = Dice(step).normals(64);
    for (const float y : quantizer.forward(x, context)) results.push_back(y);
    for (const float dx : quantizer.backward(x, x, context)) results.push_back(dx);
  }
  return results;
}

template <class Quantizer>
void check_holds(Quantizer plain) {
  AnyQuantizer any = plain;
  const Floats x = Dice(7).normals(64);
  Context context;
  Context plain_context;
  const Floats y = any.forward(x, context);
  CHECK(y == plain.forward(x, plain_context));
  CHECK(any.backward(x, x, context) == plain.backward(x, x, plain_context));
  Floats again(x.size());
  any.replay(x, context, again);
  CHECK(again == y);
  CHECK(any.qparams() == plain.qparams());
  CHECK(any.state() == plain.state());
}

/// A class of a user's own, which is held as it is.
struct OwnQuantizer : FakeQuantize<> {
  OwnQuantizer() : FakeQuantize(kNibbles) {}
};

TEST_CASE("AnyQuantizer gives the results and the state of what it holds") {
  Scheme noisy = kNibbles;
  noisy.rounding = Rounding::stochastic;
  FakeQuantize observed(noisy);
  observed.set_noise({1, 2, 3});
  check_holds(observed);
  check_holds(LsqQuantizer(kNibbles));
  check_holds(OwnQuantizer());
}

TEST_CASE("a method's name makes the quantizer of that name") {
  const Scheme& s = kNibbles;
  const std::vector<std::pair<const char*, State>> cases{
      {"min_max", FakeQuantize(MinMaxObserver(s)).state()},
      {"abs_max", FakeQuantize(AbsMaxObserver(s)).state()},
      {"moving_average", FakeQuantize(s).state()},
      {" Moving_Average ( 0.99 ) ", FakeQuantize(MovingAverageObserver(s, 0.99)).state()},
      {"sliding_window(7)", FakeQuantize(SlidingWindowObserver(s, 7)).state()},
      {"fixed_range(-1, 6)", FakeQuantize(FixedRangeObserver(s, -1, 6)).state()},
      {"lsq", LsqQuantizer(s).state()},
      {"tqt", TqtQuantizer(s).state()},
      {"pact", PactQuantizer(s).state()},
      {"dsq", DsqQuantizer(s).state()}};
  for (const auto& [method, state] : cases) CHECK(AnyQuantizer(s, method).state() == state);

  Floats x = Dice(3).normals(4000);
  x[0] = 9;
  HistogramObserver counts(s, Mse(), 64);
  counts.observe(x);
  const std::vector<std::pair<const char*, Interval>> readings{
      {"percentile(90, 64)", Percentile(90)(counts.histogram(), s)},
      {"mse(64)", Mse()(counts.histogram(), s)},
      {"entropy(64)", Entropy()(counts.histogram(), s)}};
  for (const auto& [method, range] : readings) {
    AnyQuantizer any(s, method);
    any.forward(x);
    CHECK(any.qparams() == FixedRangeObserver(s, range.lower, range.upper).qparams());
  }

  AnyQuantizer soft(s, "dsq(0.25)");
  soft.forward(x);
  CHECK(soft.parameters()[0].values[0] == 0.25F);
  AnyQuantizer unlearned(s, "lsq(0)");
  results_of(unlearned);
  CHECK(unlearned.parameters()[0].gradients[0] == 0);
}

TEST_CASE("a bad method or start is refused by name") {
  const auto make = [](const char* method, const char* start = "") {
    return AnyQuantizer(kNibbles, method, start);
  };
  CHECK_REFUSED(
      "unknown method 'ema'; the methods are float, dynamic, min_max, abs_max, moving_average, ",
      make("ema"));
  CHECK_REFUSED("lsq, tqt, pact, dsq and pareto", make("minmax"));
  CHECK_REFUSED("unknown method ''", make(""));
  for (const char* text :
       {"mse(", "mse()", "mse(64", "mse(64,)", "mse(64)x", "mse(64, 1)", "mse 64"})
    CHECK_REFUSED("the method is written mse(bins), got 'mse", make(text));
  CHECK_REFUSED("fixed_range(lower, upper)", make("fixed_range"));
  CHECK_REFUSED("whole number, got 2.5", make("sliding_window(2.5)"));
  CHECK_REFUSED("must be in [0, 1], got 2", make("moving_average(2)"));
  CHECK_REFUSED("'min_max' learns nothing", make("min_max", "mse"));
  CHECK_REFUSED("a method that observes, such as 'min_max', got 'tqt'", make("lsq", "tqt"));
  CHECK_MISUSE("only a quantizer that learns", make("min_max").initialize({kNibbles, 1.0F}));
}

TEST_CASE("the methods float and dynamic keep no parameters") {
  const Floats x{-1, 0.3F, 6.5F};
  AnyQuantizer plain;
  Context context;
  CHECK(plain.is_float());
  CHECK(plain.forward(x, context) == x);
  CHECK(plain.backward(x, x, context) == x);
  CHECK_MISUSE("a float layer has no scheme", plain.scheme());

  AnyQuantizer dynamic(kNibbles, "dynamic");
  dynamic.eval();
  CHECK(dynamic.forward(x) == Floats{-1, 0.5F, 6.5F});
  CHECK(scale_used(dynamic, up_to(4)) == 4);
  CHECK(!dynamic.ready());
  CHECK_MISUSE("ask its forward's context", dynamic.qparams());
}

TEST_CASE("AnyQuantizer takes each type of element") {
  const auto check = [](auto zero) {
    using T = decltype(zero);
    const std::vector<T> x{T(0), T(2.75), T(30)};
    CHECK(values_of(AnyQuantizer(kNibbles, "lsq", "min_max").forward(x)) == Values{0, 2, 30});
  };
  check(Eigen::half());
  check(Eigen::bfloat16());
  check(double());
}

/// It has only the members that FakeQuantize needs, and only for floats.
struct LastValue {
  float last = 0;
  static Scheme scheme() { return kNibbles; }
  void observe(View<const float> x, const Options& /*options*/) { last = x.data()[0]; }
  bool ready() const { return last > 0; }
  QParams qparams() const { return {kNibbles, last}; }
};

TEST_CASE("a user's observer fails only where it lacks a member") {
  QuantizerSet set;
  CHECK(scale_used(set.add("own", FakeQuantize(LastValue())), {3}) == 3);
  CHECK_MISUSE("own: AnyQuantizer: its observer has no state()", set.state());
  CHECK_MISUSE("no observe() for double", set["own"].forward(Values{1}));
  CHECK_MISUSE("no accumulate() and commit()", set.share("twin", "own").forward(Floats{1}));
}

}  // namespace
}  // namespace fakequant::test
