// What holds for every scheme, element type, shape and magnitude, searched on seeded cases.
#include <algorithm>
#include <cmath>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

Format any_format(Dice& dice) {
  if (dice.one_in(2)) return random_integer_format(dice);
  return dice.one_in(3) ? random_codebook(dice) : random_float_format(dice);
}

Format usual_format(Dice& dice) {
  if (dice.one_in(2)) return random_integer_format(dice, 16);
  return dice.one_in(4) ? Format(nf4) : random_named_float(dice);
}

double top_of(Type type) { return reference::saturate(type, {kInf})[0]; }

/// Finite values up to a random magnitude, which is often the largest that the type holds.
Values extreme_values(Dice& dice, const Problem& problem) {
  const double top = top_of(problem.x.type());
  const int lowest = problem.x.type() == Type::half ? -26 : -150;
  const double reach =
      dice.one_in(2) ? top : std::ldexp(1, static_cast<int>(dice.between(lowest, 15)));
  Values values(problem.group.size());
  for (double& value : values) {
    value = reach * (dice.one_in(4) ? dice.pick({-1.0, 0.0, 1.0}) : dice.uniform(-1, 1));
  }
  return values;
}

/// Parameters that fit other values of about the same size, so that some of x is clipped.
QParams nearby_qparams(Dice& dice, Problem& problem) {
  const Values x = problem.x.values();
  Values others = x;
  const double factor = dice.pick({0.3, 1.0, 1.7, 40.0});
  for (double& value : others) value *= factor;
  problem.x.assign(reference::saturate(problem.x.type(), others));
  QParams fitted;
  with_reals(problem.x, [&](auto values) { fitted = dynamic_qparams(values, problem.scheme); });
  problem.x.assign(x);
  if (problem.scheme.scale_rule != ScaleRule::fit || dice.one_in(2)) return fitted;
  // No fit gives such scales, whose outer levels are beyond every float.
  return {problem.scheme,
          Floats(fitted.scale().size(), static_cast<float>(dice.uniform(1e37, 3e38))),
          fitted.zero_point()};
}

Verdict all_finite(const Buffer& y) {
  const Values values = values_of(y);
  const auto odd =
      std::find_if(values.begin(), values.end(), [](double v) { return !std::isfinite(v); });
  return {odd == values.end() ? "" : "a value is " + std::to_string(*odd)};
}

/// Calls `use` with the forward of each new quantizer that takes the scheme.
void for_each_quantizer(Problem& problem, Buffer& y, const std::function<void(const char*)>& use) {
  const Scheme& scheme = problem.scheme;
  const auto run = [&](const char* name, auto quantizer) {
    quantizer.set_noise(kProblemNoise);
    with_reals(problem.x, [&](auto x) { quantizer.forward(x, out(y)); });
    use(name);
  };
  run("FakeQuantize", FakeQuantize(scheme));
  if (scheme.scale_rule != ScaleRule::fit) return;
  run("LSQ", LsqQuantizer(scheme));
  run("PACT", PactQuantizer(scheme));
  run("TQT", TqtQuantizer(scheme));
  if (scheme.format.kind() == FormatKind::integer && scheme.format.bits() < 24) {
    run("DSQ", DsqQuantizer(scheme));
  }
}

Options with_noise() {
  Options options;
  options.noise = kProblemNoise;
  return options;
}

TEST_CASE("finite values give finite values") {
  for_each_problem({400, 2, Data::finite}, any_format, [](Dice& dice, Problem& problem) {
    problem.x.assign(extreme_values(dice, problem));
    const QParams q = nearby_qparams(dice, problem);
    Buffer y = random_buffer(dice, companion_type(dice, problem.x.type()), problem.x);
    for_each_runner(problem.shape(), [&](const Options& options) {
      with_reals(problem.x,
                 [&](auto x) { dynamic_fake_quant(x, problem.scheme, out(y), options); });
      REQUIRE(all_finite(y));
      with_reals(problem.x, [&](auto x) { fake_quant(x, q, out(y), options); });
      REQUIRE(all_finite(y));
    });
    for_each_quantizer(problem, y, [&](const char* name) {
      INFO(name);
      REQUIRE(all_finite(y));
    });
  });
}

TEST_CASE("fake_quant is dequantize of quantize, at any magnitude") {
  for_each_problem({400, 0, Data::finite}, any_format, [](Dice& dice, Problem& problem) {
    problem.x.assign(extreme_values(dice, problem));
    const QParams q = nearby_qparams(dice, problem);
    Buffer fake = dense_buffer(companion_type(dice, problem.x.type()), problem.shape());
    Buffer real = fake;
    NdArray<std::int64_t> codes(problem.shape());
    for_each_instruction_set([&] {
      with_reals(problem.x, [&](auto x) {
        fake_quant(x, q, out(fake), with_noise());
        quantize(x, q, codes, with_noise());
      });
      with_reals(real, [&](auto y) { dequantize(codes, q, y); });
      const auto same = reference::keeps_negative_zero(problem.scheme) ? same_values : same_bits;
      REQUIRE(same(values_of(real), values_of(fake)));
    });
  });
}

TEST_CASE("a power of two passes through every way of fitting a scale") {
  for_each_problem({250, 0, Data::finite}, usual_format, [](Dice& dice, Problem& problem) {
    Scheme& scheme = problem.scheme;
    if (scheme.format.kind() == FormatKind::integer &&
        scheme.scale_rule <= ScaleRule::power_of_two) {
      scheme.least_scale = 0x1p-126F;
    }
    const Type type = problem.x.type();
    const auto power =
        static_cast<int>(type == Type::half ? dice.between(-8, 12) : dice.between(-74, 78));
    INFO("times 2^" << power);
    Values x(problem.group.size());
    for (double& value : x) value = std::exp2(dice.uniform(-6, 2)) * dice.pick({-1, 1});
    x = reference::narrow(type, x);

    Buffer y = dense_buffer(type == Type::float64 ? type : Type::float32, problem.shape());
    const auto results = [&](int exponent) {
      Values scaled = x;
      for (double& value : scaled) value = std::ldexp(value, exponent);
      problem.x.assign(scaled);
      Values all;
      const auto keep = [&](const std::string& name) {
        // TQT's threshold is a logarithm, whose rounding depends on its size.
        if (name == "TQT") return;
        for (const double value : y.values()) all.push_back(std::ldexp(value, -exponent));
      };
      with_reals(problem.x, [&](auto in) { dynamic_fake_quant(in, scheme, out(y), with_noise()); });
      keep("dynamic");
      for_each_quantizer(problem, y, keep);
      return all;
    };
    REQUIRE(same_bits(results(power), results(0)));
  });
}

TEST_CASE("every forward counts the values that are not finite") {
  for_each_problem({60, 2, Data::wild}, usual_format, [](Dice& dice, Problem& problem) {
    const std::int64_t want =
        reference::extremes(per_tensor(), problem.shape(), problem.x.values()).non_finite;
    const QParams q = qparams_of(problem);
    Buffer y = random_buffer(dice, problem.x.type(), problem.x);
    for_each_runner(problem.shape(), [&](Options options) {
      std::int64_t count = 7;
      options.non_finite = &count;
      with_reals(problem.x, [&](auto x) {
        fake_quant(x, q, out(y), options);
        REQUIRE(count == 7 + want);
        dynamic_fake_quant(x, problem.scheme, out(y), options);
        REQUIRE(count == 7 + 2 * want);
        fake_quant_backward(in(problem.dy), x, q, overwrite(y), options);
        REQUIRE(count == 7 + 2 * want);
      });
      y.assign(problem.x.values());
      with_reals(y, [&](auto x) { fake_quant(x, q, x, options); });
      REQUIRE(count == 7 + 3 * want);
    });
  });
}

}  // namespace
}  // namespace fakequant::test
