// Rules that configure a set.
#include <fakequant/model.hpp>

#include "quantizers/known_scales.hpp"
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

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

TEST_CASE("a rule takes every method by its name") {
  for (const char* method : {"float", "dynamic", "min_max", "abs_max", "moving_average(0.5)",
                             "sliding_window(3)", "fixed_range(-0.5, 3)", "percentile(99)", "mse",
                             "entropy", "lsq", "tqt", "pact", "dsq(0.3)", "pareto"}) {
    INFO(method);
    const Scheme scheme = parse_scheme(method == std::string("pareto") ? "int[-1,1]" : "int8");
    QuantizerSet set;
    set.add("a", {});
    set.apply({{"a", scheme, method}});
    QuantizerSet expected;
    expected.add("a", {scheme, method});
    CHECK(set.state() == expected.state());
  }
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

}  // namespace
}  // namespace fakequant::test
