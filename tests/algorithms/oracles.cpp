// Searches, GPTQ, learned rounding, rotation and ternary, against the records of their oracles.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <string>
#include <vector>

#include "support/harness.hpp"
#include "support/records.hpp"

namespace fakequant::test {
namespace {

std::vector<Case> recorded(const std::string& op) { return cases("methods", op); }

Scheme scheme_of(const Case& c) { return parse_scheme(c.text("scheme")); }

/// Within a few last places of the largest value that is wanted.
template <class Got>
Verdict agrees(const Got& got, const Case& c, const std::string& name, double tolerance = 1e-6) {
  const Values want = c.array<double>(name).values;
  double largest = 0;
  for (const double value : want) largest = std::max(largest, std::abs(value));
  return within(values_of(got), want, Values(want.size(), largest), tolerance);
}

TEST_CASE("the search chooses the scales of llmcompressor, AutoRound and four over six") {
  for (const Case& c : recorded("search")) {
    INFO(c.label());
    const SearchSettings search{c.array<float>("importance").values,
                                c.array<float>("ratios").values, false};
    const QParams q = search_qparams(c.array<float>("x").view(), scheme_of(c), search);
    const Floats want = c.array<float>("scale").values;
    REQUIRE(q.scale().size() == want.size());
    std::size_t differing = 0;
    for (std::size_t i = 0; i < want.size(); ++i)
      differing += q.scale()[i] != Approx(want[i]).epsilon(1e-6);
    CHECK(differing == 0);
  }
}

TEST_CASE("GPTQ chooses llmcompressor's codes") {
  const Case data = recorded("gptq_data").at(0);
  const Array<float> w = data.array<float>("w");
  InputMoments moments(w.shape[1]);
  moments.accumulate(data.array<float>("inputs").view());
  for (const Case& c : recorded("gptq")) {
    INFO(c.label());
    const QParams q(scheme_of(c), c.array<float>("scale").view(),
                    c.array<float>("zero_point").view());
    const auto fitted = gptq(w.view(), q, moments, {c.flag("act_order"), 0, 0.01});
    check_same_values(values_of(fitted.y), c.array<float>("y").values);
  }
}

TEST_CASE("AutoRound has its oracle's values and gradients") {
  for (const Case& c : recorded("auto_round")) {
    INFO(c.label());
    const Array<float> x = c.array<float>("x");
    const Array<float> v = c.array<float>("v");
    const QParams q(scheme_of(c), c.array<float>("scale").view(),
                    c.array<float>("zero_point").view());
    const auto y = learned_round(x.view(), q, v.view(), LearnedRounding::auto_round);
    check_same_values(values_of(y), c.array<float>("y").values);
    const auto gradients = learned_round_backward(c.array<float>("dy").view(), x.view(), q,
                                                  v.view(), LearnedRounding::auto_round);
    CHECK(agrees(gradients.x, c, "dx"));
    CHECK(agrees(gradients.v, c, "dv"));
    CHECK(agrees(gradients.scale, c, "d_scale", 2e-5));
  }
}

TEST_CASE("AdaRound has Brevitas's start, values, gradient and penalty") {
  const Case c = recorded("ada_round").at(0);
  const Array<float> x = c.array<float>("x");
  const Array<float> v = c.array<float>("v");
  const QParams q(parse_scheme("int8 channel"), c.array<float>("scale").view());
  Array<float> result = like(x);
  ada_round_initialize(x.view(), q, result.view());
  CHECK(agrees(result.values, c, "first"));
  CHECK(agrees(learned_round(x.view(), q, v.view(), LearnedRounding::ada_round), c, "y"));
  check_same_values(
      values_of(learned_round(x.view(), q, v.view(), LearnedRounding::hard_ada_round)),
      c.array<float>("hard").values);
  learned_round_backward(c.array<float>("dy").view(), x.view(), q, v.view(),
                         LearnedRounding::ada_round, {{}, result.view()});
  CHECK(agrees(result.values, c, "dv"));
  CHECK(ada_round_penalty(v.view(), c.real("beta"), 0.01, result.view()) ==
        Approx(c.real("penalty")).epsilon(1e-6));
  CHECK(agrees(result.values, c, "d_penalty", 1e-5));
}

TEST_CASE("the rotation is that of compressed-tensors, and with signs that of torchao") {
  for (const Case& c : recorded("hadamard")) {
    INFO(c.label());
    const Rotation rotation{c.integer("size"), c.array<float>("signs").values};
    CHECK(agrees(hadamard(c.array<float>("x").view(), rotation), c, "y"));
    CHECK(agrees(inverse_hadamard(c.array<float>("y").view(), rotation), c, "x"));
  }
}

TEST_CASE("BitNet's weights, gradients and inputs are those of transformers") {
  Options unclipped;
  unclipped.ste = Ste::identity;
  const Scheme scheme = parse_scheme("bitnet");
  for (const Case& c : recorded("bitnet")) {
    const Array<float> x = c.array<float>("x");
    CHECK(agrees(dynamic_fake_quant(x.view(), scheme).y, c, "y"));
    const auto dx =
        dynamic_fake_quant_backward(c.array<float>("dy").view(), x.view(), scheme, unclipped);
    check_same_values(values_of(dx), c.array<float>("dx").values);
  }
  const Case inputs = recorded("bitnet_inputs").at(0);
  const Scheme of_inputs = parse_scheme("int8 token pytorch");
  CHECK(agrees(dynamic_fake_quant(inputs.array<float>("x").view(), of_inputs).y, inputs, "y"));
}

TEST_CASE("ParetoQ has torchao's values and gradients") {
  for (const Case& c : recorded("pareto")) {
    INFO(c.label());
    const Array<float> x = c.array<float>("x");
    const Array<float> alpha = c.array<float>("alpha");
    const ParetoParams params{scheme_of(c), alpha.view()};
    for_each_instruction_set([&] {
      check_same_values(values_of(pareto(x.view(), params)), c.array<float>("y").values);
      const auto gradients = pareto_backward(c.array<float>("dy").view(), x.view(), params);
      check_same_values(values_of(gradients.x), c.array<float>("dx").values);
      CHECK(agrees(gradients.alpha, c, "d_alpha", 1e-5));
    });
  }
}

}  // namespace
}  // namespace fakequant::test
