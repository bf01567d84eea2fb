// QuantizerSet: names, sharing, states and workers. The expected scales follow from exact ranges.
#include <fakequant/model.hpp>

#include <set>

#include "quantizers/heap.hpp"
#include "quantizers/known_scales.hpp"
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using Buffer64 = std::vector<std::int64_t>;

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
