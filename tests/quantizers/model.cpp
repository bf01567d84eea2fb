// AnyQuantizer, QuantizerSet and rules. The expected values are those of the quantizers that they
// hold, or follow from ranges whose scales are exact.
#include <fakequant/model.hpp>

#include <cmath>
#include <set>

#include "quantizers/heap.hpp"
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using Buffer64 = std::vector<std::int64_t>;

const Scheme kNibbles = affine(quint4);  // a range of [0, 15 s] has the scale s

Floats up_to(float scale) { return {0, 15 * scale}; }

float scale_used(AnyQuantizer& quantizer, const Floats& x) {
  Context context;
  quantizer.forward(x, context);
  return context.quantized() ? context.qparams().scale()[0] : 0;
}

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
  CHECK_REFUSED("unknown method 'minmax'; the nearest are min_max", make("minmax"));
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

TEST_CASE("a copy of a quantizer or a set is one of its own") {
  QuantizerSet set;
  AnyQuantizer& first = set.add("a", {kNibbles, "min_max"});
  set.share("b", "a");
  for (int i = 0; i < 100; ++i) set.add(std::to_string(i), {});
  CHECK(&first == &set["a"]);
  CHECK(scale_used(first, up_to(1)) == 1);

  AnyQuantizer alone = std::move(set["b"]);
  CHECK(scale_used(alone, up_to(8)) == 8);
  QuantizerSet copy = set;
  copy["b"].forward(up_to(4));
  copy.eval();
  CHECK(scale_used(copy["a"], up_to(1)) == 4);
  CHECK(scale_used(set["b"], up_to(1)) == 1);

  set["b"] = alone;
  CHECK(set["a"].qparams().scale()[0] == 8);
}

TEST_CASE("a set names the layer in its errors") {
  QuantizerSet set;
  set.add("conv1.weight", {kNibbles, "min_max"});
  CHECK_REFUSED("it has 'conv1.weight' already", set.add("conv1.weight", {}));
  CHECK_REFUSED("a name cannot be empty", set.add("", {}));
  CHECK_REFUSED("named 'conv1.wieght'; the nearest is 'conv1.weight'", set["conv1.wieght"]);
  CHECK_REFUSED("no quantizer named 'x'", set.share("y", "x"));
  CHECK(set.names() == std::vector<std::string>{"conv1.weight"});
  set.eval();
  CHECK_MISUSE("conv1.weight: FakeQuantize: it cannot", set["conv1.weight"].forward(up_to(1)));
  CHECK_THROWS_WITH(per_group(0, 0),
                    "per_group: group sizes must be positive, got per_group(0, 0)");
}

TEST_CASE("names that share have equal parameters in a step, which sees the range of them all") {
  QuantizerSet set;
  AnyQuantizer& left = set.add("left", {kNibbles, "moving_average(0.5)"});
  AnyQuantizer& right = set.share("right", "left");
  set.set_quantizing(false);
  left.forward(up_to(2));
  right.forward(up_to(4));
  set.set_quantizing(true);

  CHECK(scale_used(left, up_to(12)) == 4);
  CHECK_REFUSED("left: ", left.forward(up_to(99), Floats(3)));
  CHECK(scale_used(right, up_to(1)) == 4);
  CHECK(left.qparams().scale()[0] == 4);

  QuantizerSet resumed = set;
  resumed.eval();
  resumed.load_state(set.state());
  for (QuantizerSet* each : {&set, &resumed}) {
    CHECK(scale_used((*each)["right"], up_to(2)) == (4 + 12) / 2.0F);
    CHECK(scale_used((*each)["left"], up_to(1)) == 8);
    each->eval();
    CHECK(scale_used((*each)["left"], up_to(1)) == (8 + 2) / 2.0F);
  }
}

TEST_CASE("with no calibration, the first tensor starts a shared range") {
  QuantizerSet set;
  set.add("in", {kNibbles, "min_max"});
  set.share("pool", "in");
  CHECK(scale_used(set["in"], up_to(2)) == 2);
  CHECK(scale_used(set["pool"], up_to(4)) == 2);
  CHECK(scale_used(set["in"], up_to(1)) == 4);
}

TEST_CASE("a set lists a shared parameter once, with the gradient of each name") {
  QuantizerSet set;
  set.add("a", {symmetric(qint4), "lsq(1)"}).initialize({symmetric(qint4), 1.0F});
  set.share("b", "a");
  set.add("c", {kNibbles, "pact"});
  set.add("d", {kNibbles, "min_max"});
  CHECK_MISUSE("c: QuantizerSet: it has no parameters yet", set.parameters());
  CHECK(set["c"].parameters().empty());
  set["c"].forward(up_to(1));
  const std::vector<Parameter> all = set.parameters();
  std::vector<std::string> names;
  for (const Parameter& each : all) names.emplace_back(each.name);
  CHECK(names == std::vector<std::string>{"a.scale", "c.upper", "c.lower"});
  CHECK(set.state().count("b.scale") == 0);

  // A clipped value's dy/ds is the end level.
  const auto step = [&](const char* name, float x) {
    Context context;
    set[name].forward(Floats{x}, context);
    return set[name].backward(Floats{1}, Floats{x}, context)[0];
  };
  step("a", 100);
  step("b", -100);
  CHECK(all[0].gradients[0] == 7 - 8);
  set.zero_gradients();
  CHECK(all[0].gradients[0] == 0);

  set["d"].forward(up_to(1));
  set.freeze();
  CHECK(step("a", 1.25F) == 1);
  CHECK(all[0].gradients[0] == 0);
  CHECK(set.parameters().empty());
  CHECK(scale_used(set["d"], up_to(2)) == 1);
  QuantizerSet resumed = set;
  set.unfreeze();
  CHECK(set.parameters().size() == 3);
  CHECK(scale_used(set["d"], up_to(2)) == 2);
  set.load_state(resumed.state());
  CHECK(set["a"].is_frozen());
}

TEST_CASE("each name has a stream of its own, whatever the order") {
  Scheme noisy = kNibbles;
  noisy.rounding = Rounding::stochastic;
  AnyQuantizer prototype(noisy, "fixed_range(0, 15)");
  prototype.set_noise({1, 1});
  const Floats halves(64, 0.5F);
  std::set<Floats> results;
  for (const auto& [seed, first, second] :
       {std::tuple(5, "a", "b"), {5, "b", "a"}, {6, "a", "b"}}) {
    QuantizerSet set(seed);
    set.add(first, prototype);
    set.add(second, {}) = prototype;
    for (const char* name : {"a", "b"}) results.insert(set[name].forward(halves));
  }
  CHECK(results.size() == 4);
}

QuantizerSet mixed_set() {
  QuantizerSet set;
  set.add("fc", {kNibbles, "sliding_window(2)"});
  set.add("fc.weight", {kNibbles, "lsq"});
  set.add("fc.output", {kNibbles, "pact", "mse(32)"});
  set.share("pool", "fc.output");
  set.add("logits", {});
  return set;
}

Floats step_of(QuantizerSet& set, int seed) {
  Floats x = Dice(seed).normals(64);
  for (const std::string& name : set.names()) x = set[name].forward(x);
  return x;
}

TEST_CASE("a set resumes from its state, in calibration too") {
  const int saved_after = GENERATE(0, 1, 3);
  QuantizerSet set = mixed_set();
  QuantizerSet resumed = mixed_set();
  step_of(resumed, 9);
  for (int step = 0; step < 5; ++step) {
    if (step == saved_after) resumed.load_state(set.state());
    for (QuantizerSet* each : {&set, &resumed}) each->set_quantizing(step >= 2);
    const Floats y = step_of(set, step);
    if (step >= saved_after) CHECK(step_of(resumed, step) == y);
  }
  CHECK(resumed.state() == set.state());
}

TEST_CASE("a set loads all of a state or none, and keeps its spans and contexts") {
  QuantizerSet set = mixed_set();
  QuantizerSet other = mixed_set();
  step_of(set, 1);
  step_of(other, 2);
  const Floats x = up_to(0.01F);
  Context context;
  set["fc"].forward(x, context);
  const Parameter scale = set.parameters()[0];
  const State before = set.state();
  const auto without = [&](const char* array) {
    State state = other.state();
    state.erase(array);
    return state;
  };
  CHECK_REFUSED("fc.output: PactQuantizer: the state has no array named 'upper'",
                set.load_state(without("fc.output.upper")));
  CHECK_REFUSED("logits: QuantizerSet: the state has no", set.load_state(without("logits.kind")));
  for (const char* name : {"pool", "more"}) {
    State state = other.state();
    insert_state(state, name, other["fc"].state());
    CHECK_REFUSED("the state has a quantizer named", set.load_state(state));
  }
  State good = other.state();
  good["epoch"] = Buffer64{3};
  for (std::int64_t nth = 1;; nth += 7) {
    CHECK(set.state() == before);
    heap::failing = heap::allocations + nth;
    try {
      set.load_state(good);
      break;
    } catch (const std::bad_alloc&) {
    }
  }
  heap::failing = -1;
  CHECK(set.state() == other.state());
  CHECK(scale.values[0] == other.parameters()[0].values[0]);
  CHECK(set["fc"].backward(x, x, context) == x);

  set.add("fc.observer", {});
  CHECK_MISUSE("fc.observer: QuantizerSet: its arrays have the names", set.state());
}

Buffer64 gathered(const std::vector<QuantizerSet>& workers) {
  Buffer64 all;
  for (const QuantizerSet& worker : workers) {
    for (const std::int64_t word : to_buffer(worker)) all.push_back(word);
    all.push_back(0);
  }
  return all;
}

TEST_CASE("workers that calibrate apart start from the range of all their data") {
  QuantizerSet set;
  set.add("x", {kNibbles, "lsq", "min_max"});
  set.add("y", {kNibbles, "min_max"});
  set.share("z", "y");
  set.set_quantizing(false);
  std::vector<QuantizerSet> workers(3, set);
  workers[0]["x"].forward(up_to(4));
  workers[1]["x"].forward(up_to(2));
  workers[1]["z"].forward(up_to(8));
  const Buffer64 all = gathered(workers);
  for (QuantizerSet& worker : workers) {
    merge_all_steps(worker, all);
    worker.set_quantizing(true);
    CHECK(worker["x"].qparams().scale()[0] == 4);
    CHECK(worker["y"].qparams().scale()[0] == 8);
  }

  workers[1].parameters()[0].values[0] = 5;
  const State before = workers[0].state();
  CHECK_MISUSE("x: merge_all_steps: the workers have different learned",
               merge_all_steps(workers[0], gathered(workers)));
  set.add("more", {});
  CHECK_REFUSED("has 2 quantizers, but a buffer has 3",
                merge_all_steps(workers[0], to_buffer(set)));
  CHECK(workers[0].state() == before);
}

TEST_CASE("workers that merge each step move their averages as one process") {
  QuantizerSet set;
  set.add("average", {kNibbles, "moving_average(0.5)"});
  set.add("learned", {kNibbles, "lsq", "min_max"});
  set.set_committing(false);
  std::vector<QuantizerSet> workers(2, set);
  const auto step = [&](const Floats& scales, const Floats& used) {
    for (std::size_t i = 0; i < 2; ++i) {
      CHECK(Floats{scale_used(workers[i]["average"], up_to(scales[i])),
                   scale_used(workers[i]["learned"], up_to(scales[i]))} == used);
    }
    const Buffer64 all = gathered(workers);
    for (QuantizerSet& worker : workers) {
      merge_current_step(worker, all);
      worker.commit();
    }
  };
  step({2, 4}, {0, 0});
  step({12, 1}, {4, 4});
  step({1, 1}, {8, 4});
  CHECK(workers[0].state() == workers[1].state());
}

TEST_CASE("a learned quantizer starts at the parameters that it is given") {
  const char* method = GENERATE("lsq", "tqt", "pact", "dsq");
  Scheme scheme = GENERATE(symmetric(qint8), symmetric(quint4), affine(quint8), affine(qint4));
  scheme.granularity = per_channel(0);
  INFO(method << " " << to_string(scheme));
  const bool shifts = scheme.symmetry == Symmetry::affine && method != std::string("tqt");
  const QParams q(scheme, {0.25F, 0x1p-12F, 8}, shifts ? Floats{3, 0, 7} : Floats{});
  AnyQuantizer quantizer(scheme, method);
  quantizer.initialize(q);
  quantizer.forward(NdArray<float>({3, 2}));
  CHECK(values_of(quantizer.qparams().scale()) == values_of(q.scale()));
  CHECK(values_of(quantizer.qparams().zero_point()) == values_of(q.zero_point()));

  const State before = quantizer.state();
  CHECK_REFUSED("cannot become 2", quantizer.initialize({scheme, Floats{1, 1}}));
  CHECK_REFUSED("empty QParams", quantizer.initialize(QParams()));
  scheme.format = qint(6);
  CHECK_REFUSED("cannot start from parameters of", quantizer.initialize({scheme, Floats(3, 1)}));
  CHECK(quantizer.state() == before);
}

TEST_CASE("a start keeps signs and the half range, and replaces a scale of zero") {
  Scheme halved = symmetric(qint4);
  halved.scale_rule = ScaleRule::half_range;
  DsqQuantizer soft(halved);
  soft.initialize(QParams(halved, 2.0F));
  CHECK(soft.parameters()[1].values[0] == 15);

  const Scheme blocks = parse_scheme("gguf:q4_0");
  LsqQuantizer learned(blocks);
  learned.initialize(QParams(blocks, Floats{-2, 0}));
  CHECK(values_of(learned.qparams().scale()) == Values{-2, 0.125});
}

TEST_CASE("a fitted start loses what calibration loses, and the default start stays") {
  const Scheme scheme = symmetric(qint8);
  const Floats x = Dice(4).normals(4096);
  const QParams fitted = dynamic_qparams(x, scheme);
  // Rounding to a step s adds noise of the power s^2 / 12.
  const double expected = -10 * std::log10(std::pow(fitted.scale()[0], 2) / 12);
  for (const char* method : {"lsq", "pact", "dsq"}) {
    AnyQuantizer quantizer(scheme, method, "min_max");
    quantizer.forward(x);
    CHECK_THAT(health(x, quantizer.qparams()).sqnr_db, WithinAbs(expected, 0.3));
  }
  LsqQuantizer released(scheme);
  for (const char* start : {"", "default"})
    CHECK(AnyQuantizer(scheme, "lsq", start).forward(x) == released.forward(x));
}

TEST_CASE("a forward that fails neither calibrates nor starts") {
  AnyQuantizer quantizer(kNibbles, "lsq", "min_max");
  const State before = quantizer.state();
  CHECK_REFUSED("y must have the shape", quantizer.forward(up_to(8), Floats(3)));
  CHECK(quantizer.state() == before);
  quantizer.set_observing(false);
  CHECK_MISUSE("observing is off", quantizer.forward(up_to(8)));
  quantizer.set_observing(true);
  CHECK(scale_used(quantizer, {kNaN}) == 0);
  CHECK(scale_used(quantizer, up_to(2)) == 2);
  CHECK_REFUSED("calibrating a start", AnyQuantizer(kNibbles, "lsq").load_state(before));
}

TEST_CASE("the first rule that matches changes the parts that it gives") {
  const Scheme bytes = symmetric(qint8);
  QuantizerSet set;
  for (const char* name : {"a.weight", "b.weight", "c.weight", "a.output", "b.output"})
    set.add(name, {bytes, "tqt", "min_max"});
  set.share("pool.output", "b.output");
  set.add("input", {});
  set.add("untouched", weight_fake_quantize());
  AnyQuantizer& held = set["a.weight"];
  set.set_quantizing(false);
  set.apply({{"pool.*", {}, "float"},
             {"[!bc].weight", kNibbles},
             {"b.w?ight", {}, "lsq", "default"},
             {"*.weight", kNibbles, "abs_max"},
             {"*.output", {}, "pact"},
             {"input", kNibbles}});

  QuantizerSet expected;
  expected.add("a.weight", {kNibbles, "tqt", "min_max"});
  expected.add("b.weight", {bytes, "lsq"});
  expected.add("c.weight", {kNibbles, "abs_max"});
  expected.add("a.output", {bytes, "pact", "min_max"});
  expected.add("b.output", {});
  expected.share("pool.output", "b.output");
  expected.add("input", {kNibbles, "dynamic"});
  expected.add("untouched", weight_fake_quantize());
  expected.set_quantizing(false);
  CHECK(set.state() == expected.state());
  CHECK(held.scheme().format == kNibbles.format);
}

TEST_CASE("a bad rule is named, and changes nothing") {
  QuantizerSet set;
  set.add("a", {kNibbles, "min_max"});
  set.add("b", weight_fake_quantize());
  set.add("c", {});
  const State before = set.state();
  const auto apply = [&](const QuantizerRule& rule) { set.apply({{"a", {}, "lsq"}, rule}); };
  CHECK_REFUSED("the rule 'A' matches no layer", apply({"A", kNibbles}));
  CHECK_REFUSED("the rule 'a': its pattern is there twice", apply({"a", kNibbles}));
  CHECK_REFUSED("the rule '[a]': AnyQuantizer: unknown method 'lqs'", apply({"[a]", {}, "lqs"}));
  CHECK_REFUSED("b, by the rule 'b': QuantizerSet: the quantizer was not", apply({"b", kNibbles}));
  CHECK_REFUSED("c, by the rule 'c': QuantizerSet: the layer has no scheme",
                apply({"c", {}, "lsq"}));
  CHECK_REFUSED("c, by the rule 'c': ", apply({"c", parse_scheme("gguf:q4_0"), "pact"}));
  CHECK_REFUSED("learns nothing", set.apply({{"a", {}, "", "mse"}}));
  CHECK(set.state() == before);
}

TEST_CASE("a steady step of a set allocates nothing") {
  QuantizerSet set;
  set.add("a layer with a name too long for a short string", {kNibbles, "moving_average"});
  set.share("shared", set.names()[0]);
  for (const char* method : {"float", "dynamic"}) set.add(method, {kNibbles, method});
  set.add("learned", {kNibbles, "dsq", "min_max"});
  const std::vector<std::string> names = set.names();
  const Floats x = Dice(5).normals(100);
  Floats y(x.size());
  Context context;
  std::int64_t before = 0;
  for (int step = 0; step < 3; ++step) {
    before = heap::allocations;
    set.zero_gradients();
    for (const std::string& name : names) {
      set[name].forward(x, y, context);
      set[name].backward(y, x, context, y);
    }
  }
  const std::int64_t after = heap::allocations;
  CHECK(after == before);
}

}  // namespace
}  // namespace fakequant::test
