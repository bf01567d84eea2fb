// The ops whose parameters come from the tensor.
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using reference::Outcome;

/// Keeps the NaNs and infinities, but not the values so large that a scale must be held back.
void tame(Buffer& x) {
  Values values = x.values();
  for (double& value : values) value = std::isfinite(value) && std::abs(value) > 1e11 ? 1 : value;
  x.assign(values);
}

TEST_CASE("dynamic ops fit each group's finite values, and then follow the definitions") {
  const auto format = [](Dice& dice) { return random_integer_format(dice); };
  for_each_problem({300, 10, Data::wild}, format, [](Dice& dice, Problem& problem) {
    Scheme& scheme = problem.scheme;
    scheme.scale_rule = dice.pick({ScaleRule::fit, ScaleRule::fit, ScaleRule::power_of_two});
    if (scheme.symmetry == Symmetry::symmetric && dice.one_in(3)) {
      scheme.scale_rule = ScaleRule::half_range;
    }
    tame(problem.x);
    check_dynamic_against_reference(dice, problem);
  });
}

TEST_CASE("a dynamic op in place gives what it returns, with the parameters that it used") {
  const Shape shape{70, 130};
  for (const Granularity& granularity :
       {per_tensor(), per_token(), per_channel(1), per_group(-1, 32), per_block({16, 16})}) {
    INFO(to_string(granularity));
    const Scheme scheme = affine(quint4, granularity);
    NdArray<float> x(shape, Dice(2).normals(shape.elements()));
    const auto result = dynamic_fake_quant(x, scheme);
    CHECK(same_params(result.qparams, reference::fit(scheme, reference::extremes(granularity, shape,
                                                                                 values_of(x)))));
    CHECK(result.qparams.grid() == reference::grid(granularity, shape));
    CHECK(same_bits(values_of(result.y), values_of(fake_quant(x, result.qparams))));
    dynamic_fake_quant(x, scheme, x);
    CHECK(same_bits(values_of(x), values_of(result.y)));
  }
}

TEST_CASE("under the default symmetric rule the largest element is not clipped") {
  const NdArray<float> x({500, 3}, Dice(3).normals(1500));
  const NdArray<float> dy({500, 3}, Floats(1500, 1));
  for (const Format& format : {Format(qint2), Format(qint4), Format(quint8), Format(qint16)}) {
    const auto dx = fake_quant_backward(dy, x, dynamic_qparams(x, symmetric(format, per_token())));
    CHECK(same_bits(values_of(dx), values_of(dy)));
  }
}

TEST_CASE("the largest finite values give finite results") {
  const float huge = std::numeric_limits<float>::max();
  for (Scheme scheme : {symmetric(qint8), symmetric(qint2), affine(quint8), affine(quint(1))}) {
    for (const ScaleRule rule : {ScaleRule::fit, ScaleRule::power_of_two}) {
      scheme.scale_rule = rule;
      INFO(to_string(scheme));
      for (const float y : dynamic_fake_quant(Floats{-huge, huge, 1, -kInf, kInf}, scheme).y) {
        CHECK(std::isfinite(y));
      }
      CHECK(std::isfinite(dynamic_qparams(Values{-1e300, 1e300}, scheme).scale()[0]));
    }
  }
}

TEST_CASE("the moving abs-max is seeded by the first batch, and is updated before it is used") {
  const auto format = [](Dice& dice) { return Format(qint(static_cast<int>(dice.between(2, 8)))); };
  for_each_problem({60, 1, Data::finite}, format, [](Dice& dice, Problem& problem) {
    problem.scheme.symmetry = Symmetry::symmetric;
    const Scheme& scheme = problem.scheme;
    const auto now = reference::extremes(scheme.granularity, problem.shape(), problem.x.values());
    Floats before(problem.params.size());
    Values want(before.size());
    for (std::size_t i = 0; i < want.size(); ++i) {
      const double abs_max = std::max(-now.least[i], now.most[i]);
      before[i] = dice.one_in(3) ? 0 : static_cast<float>(dice.uniform(0.1, 4));
      want[i] = before[i] == 0 ? abs_max : 0.75 * before[i] + 0.25 * abs_max;
    }
    for_each_runner(problem.shape(), [&](const Options& options) {
      Floats average = before;
      Buffer y = random_buffer(dice, problem.x.type(), problem.x);
      with_reals(problem.x, [&](auto x) {
        moving_abs_max_fake_quant(x, scheme, {average, 0.75}, out(y), options);
      });
      REQUIRE(within(values_of(average), want, want, 0x1p-24));
      problem.params = reference::fit(scheme, {Values(want.size()), values_of(average)});
      REQUIRE(same_forward(y, scheme, column(problem.outcomes(), &Outcome::y)));
    });
  });
}

TEST_CASE("the moving abs-max decays by 0.9, skips what is not finite, and can be frozen") {
  const Scheme scheme = symmetric(qint4);
  Floats average{0};
  moving_abs_max_fake_quant(Floats{1, -7}, scheme, {average});
  CHECK(average[0] == 7);
  moving_abs_max_fake_quant(Floats{kNaN, kInf}, scheme, {average});
  CHECK(average[0] == 7);
  CHECK(moving_abs_max_fake_quant(Floats{70, 2.25F}, scheme, {average, 1}).y == Floats{7, 2});
  const auto result = moving_abs_max_fake_quant(Floats{77, kInf}, scheme, {average});
  CHECK(average[0] == 14);
  CHECK(result.qparams.scale()[0] == 2);
}

}  // namespace
}  // namespace fakequant::test
