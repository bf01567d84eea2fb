// LSQ, TQT, PACT and DSQ: their forwards, their gradients and where they start.
#include <cmath>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using reference::Group;
using reference::Outcome;

Format narrow_integer(Dice& dice) { return random_integer_format(dice, 12); }

Format learnable(Dice& dice) {
  if (!dice.one_in(4)) return narrow_integer(dice);
  return dice.one_in(2) ? random_named_float(dice) : Format(nf4);
}

/// A gradient that is a sum, and the magnitudes that its error is measured against.
struct Sums {
  Values total;
  Values magnitude;

  explicit Sums(std::size_t count) : total(count), magnitude(count) {}
  void add(std::size_t group, double term, double size = 0) {
    total[group] += term;
    magnitude[group] += std::abs(term) + std::abs(size) + 1e-30;
  }
};

/// Calls `run`, which returns the gradients of the parameters, on every runner.
void check_sums(const Problem& problem, const std::vector<Sums>& want, double tolerance,
                const std::function<std::vector<Values>(const Options&)>& run) {
  std::vector<Values> first;
  for_each_runner(problem.shape(), [&](const Options& options) {
    const std::vector<Values> got = run(options);
    if (first.empty()) first = got;
    for (std::size_t k = 0; k < want.size(); ++k) {
      INFO("parameter " << k);
      REQUIRE(within(got[k], want[k].total, want[k].magnitude, tolerance));
      REQUIRE(same_bits(got[k], first[k]));
    }
  });
}

/// Adds `factor(group) * dy * dy/ds` for each element, by LSQ's rule.
Sums scale_gradient(const Problem& problem, const std::vector<Outcome>& outcomes,
                    const Values& factor) {
  const Values dy = problem.dy.values();
  Sums sums(factor.size());
  for (std::size_t i = 0; i < dy.size(); ++i) {
    const Outcome& at = outcomes[i];
    if (std::isnan(at.y)) continue;
    const double weight = dy[i] * factor[problem.group[i]];
    // PyTorch's order of operations rounds both sides of the difference.
    const bool cancels = at.inside && problem.scheme.convention == Convention::pytorch;
    sums.add(problem.group[i], weight * (at.inside ? at.steps - at.position : at.steps),
             cancels ? weight * at.steps : 0);
  }
  return sums;
}

/// The range whose levels are the problem's own, or nearly: the parameters are fitted anew.
reference::Extremes refit_to_range(Problem& problem, const Scheme& scheme) {
  reference::Extremes range;
  for (const Group& group : problem.params) {
    const double upper = std::max(scheme.format.highest() - group.zero_point, 0.0) * group.scale;
    const double lower = std::min(scheme.format.lowest() - group.zero_point, 0.0) * group.scale;
    range.most.push_back(static_cast<float>(upper));
    range.least.push_back(static_cast<float>(scheme.symmetry == Symmetry::affine ? lower : -upper));
  }
  problem.scheme = scheme;
  problem.params = reference::fit(scheme, range);
  return range;
}

double elements_in_group(const Problem& problem) {
  return static_cast<double>(std::count(problem.group.begin(), problem.group.end(), 0U));
}

TEST_CASE("LSQ and LSQ+ follow the definitions") {
  for_each_problem({250, 10, Data::wild}, learnable, [](Dice& dice, Problem& problem) {
    const Scheme& scheme = problem.scheme;
    const bool shifts = scheme.symmetry == Symmetry::affine;
    const double top = scheme.format.highest() - (shifts ? 0 : reference::middle(scheme));
    const bool by_default = top >= 1 && dice.one_in(2);
    const double g = by_default ? 1 / std::sqrt(elements_in_group(problem) * top) : 0.375;
    Floats scale;
    Floats zero_point;
    Values factor;
    for (Group& group : problem.params) {
      const int sign = dice.one_in(5) ? -1 : 1;
      scale.push_back(static_cast<float>(sign * group.scale));
      factor.push_back(sign * g);
      if (!shifts) continue;
      zero_point.push_back(static_cast<float>(group.zero_point + dice.uniform(-1, 1)));
      group.zero_point = std::clamp<double>(std::nearbyint(zero_point.back()) + 0.0,
                                            scheme.format.lowest(), scheme.format.highest());
    }
    LsqParams params{scheme, scale, zero_point};
    if (!by_default) params.gradient_scale = g;
    REQUIRE(same_params(to_qparams(params), problem.params));

    const std::vector<Outcome> outcomes = problem.outcomes();
    const Values dy = problem.dy.values();
    Sums dz(zero_point.size());
    for (std::size_t i = 0; shifts && i < dy.size(); ++i) {
      if (outcomes[i].inside || std::isnan(outcomes[i].y)) continue;
      dz.add(problem.group[i], -dy[i] * problem.params[problem.group[i]].scale * g);
    }
    const std::vector<Sums> want{scale_gradient(problem, outcomes, factor), dz};
    check_sums(problem, want, 1e-6, [&](const Options& options) {
      Buffer y = random_buffer(dice, problem.x.type(), problem.x);
      Buffer dx = random_buffer(dice, problem.dy.type(), problem.x);
      std::vector<Values> got{Values(scale.size()), Values(zero_point.size())};
      const Gradient target = dice.one_in(4) ? Gradient() : overwrite(dx);
      with_reals(problem.x, [&](auto x) {
        lsq(x, params, out(y), options);
        lsq_backward(in(problem.dy), x, params, {target, got[0], got[1]}, options);
      });
      REQUIRE(same_forward(y, scheme, column(outcomes, &Outcome::y)));
      if (target.layout().given) REQUIRE(same_bits(values_of(dx), passed(outcomes, dy)));
      return got;
    });
  });
}

TEST_CASE("TQT follows the definitions") {
  const auto format = [](Dice& dice) {
    return Format(qint(static_cast<int>(dice.between(2, 10))));
  };
  for_each_problem({60, 2, Data::wild}, format, [](Dice& dice, Problem& problem) {
    problem.scheme.symmetry = Symmetry::symmetric;
    Floats threshold;
    Values factor;
    for (Group& group : problem.params) {
      const double half_range = std::exp2(problem.scheme.format.bits() - 1);
      threshold.push_back(static_cast<float>(std::log2(group.scale * half_range)));
      group = {std::exp2(std::ceil(threshold.back())) / half_range};
      factor.push_back(group.scale * std::log(2.0));
    }
    const TqtParams params{problem.scheme, threshold};
    REQUIRE(same_params(to_qparams(params), problem.params));
    const std::vector<Outcome> outcomes = problem.outcomes();
    check_sums(problem, {scale_gradient(problem, outcomes, factor)}, 1e-6,
               [&](const Options& options) {
                 Buffer y = random_buffer(dice, problem.x.type(), problem.x);
                 Buffer dx = random_buffer(dice, problem.dy.type(), problem.x);
                 std::vector<Values> got{Values(threshold.size())};
                 with_reals(problem.x, [&](auto x) {
                   tqt(x, params, out(y), options);
                   tqt_backward(in(problem.dy), x, params, {overwrite(dx), got[0]}, options);
                 });
                 REQUIRE(same_forward(y, problem.scheme, column(outcomes, &Outcome::y)));
                 REQUIRE(same_bits(values_of(dx), passed(outcomes, problem.dy.values())));
                 return got;
               });
  });
}

TEST_CASE("PACT follows the definitions") {
  for_each_problem({80, 3, Data::wild}, learnable, [](Dice& dice, Problem& problem) {
    const Scheme given = problem.scheme;
    const bool mirrored = given.symmetry == Symmetry::symmetric;
    Scheme used = given;
    if (mirrored && given.format.kind() == FormatKind::integer) {
      const auto middle = static_cast<std::int64_t>(reference::middle(given));
      const auto reach =
          std::min(middle - given.format.codes().qmin, given.format.codes().qmax - middle);
      used.format = IntFormat{middle - reach, middle + reach};
    }
    const reference::Extremes range = refit_to_range(problem, used);
    const Floats upper = floats_of(range.most);
    const Floats lower = mirrored ? Floats() : floats_of(range.least);
    const PactParams params{given, lower, upper};
    REQUIRE(same_params(to_qparams(params), problem.params));

    const Values x = problem.x.values();
    Values want_dx = problem.dy.values();
    std::vector<Sums> want{Sums(upper.size()), Sums(lower.size())};
    for (std::size_t i = 0; i < x.size(); ++i) {
      const std::size_t group = problem.group[i];
      if (x[i] > range.most[group]) want[0].add(group, want_dx[i]);
      if (x[i] < range.least[group])
        want[mirrored ? 0 : 1].add(group, mirrored ? -want_dx[i] : want_dx[i]);
      if (!(range.least[group] <= x[i] && x[i] <= range.most[group])) want_dx[i] = 0;
    }
    const Values want_y = column(problem.outcomes(), &Outcome::y);
    check_sums(problem, want, 1e-6, [&](const Options& options) {
      Buffer y = random_buffer(dice, problem.x.type(), problem.x);
      Buffer dx = random_buffer(dice, problem.dy.type(), problem.x);
      std::vector<Values> got{Values(upper.size()), Values(lower.size())};
      with_reals(problem.x, [&](auto typed) {
        pact(typed, params, out(y), options);
        pact_backward(in(problem.dy), typed, params, {overwrite(dx), got[1], got[0]}, options);
      });
      REQUIRE(same_forward(y, used, want_y));
      REQUIRE(same_bits(values_of(dx), want_dx));
      return got;
    });
  });
}

/// DSQ's curve through the levels `first` to `last`, at a position counted in steps.
double soft_level(double position, double alpha, double first, double last) {
  const double clipped = std::clamp(position, first, last);
  const double middle = std::floor(clipped) + 0.5;
  return middle + std::tanh(std::log(2 / alpha - 1) * (clipped - middle)) / (1 - alpha) / 2;
}

template <class Function>
double slope_at(double point, Function function) {
  return (function(point + 1e-6) - function(point - 1e-6)) / 2e-6;
}

TEST_CASE("DSQ's gradients are the finite differences of its soft curve") {
  const bool shifts = GENERATE(false, true);
  const double alpha = GENERATE(0.02, 0.4, 0.9);
  const double lower = shifts ? -0.75 : -1.75;
  const double upper = shifts ? 3 : 1.75;
  const Scheme scheme = shifts ? affine(qint4) : symmetric(qint4);
  const DsqParams params{scheme, Values{alpha}, shifts ? Values{lower} : Values(), Values{upper}};
  const auto soft = [&](double x, double a, double high, double low, double rounding) {
    const double step = shifts ? (high - low) / 15 : high / 7;
    const double origin = shifts ? low : 0;
    const double level = soft_level((x - origin) / step, a, shifts ? 0 : -8, shifts ? 15 : 7);
    return origin + (level + rounding) * step;
  };
  Dice dice(4);
  for (int trial = 0; trial < 60; ++trial) {
    const double x = dice.uniform(-2.5, 3.5);
    const double dy = dice.normal();
    INFO("x = " << x << ", alpha = " << alpha << ", shifts = " << shifts);
    // Straight through: the distance to the hard level, in steps, counts as a constant.
    const double rounding = (dsq(Values{x}, params)[0] - soft(x, alpha, upper, lower, 0)) / 0.25;
    REQUIRE(std::abs(rounding) <= 0.5);
    Values want{dy * slope_at(x, [&](double v) { return soft(v, alpha, upper, lower, rounding); }),
                dy * slope_at(alpha, [&](double v) { return soft(x, v, upper, lower, rounding); }),
                dy * slope_at(upper, [&](double v) { return soft(x, alpha, v, lower, rounding); }),
                dy * slope_at(lower, [&](double v) { return soft(x, alpha, upper, v, rounding); })};
    const auto got = dsq_backward(Values{dy}, Values{x}, params);
    REQUIRE(within({got.x[0], got.alpha[0], got.upper[0], shifts ? got.lower[0] : 0}, want,
                   Values(4, dy), 1e-7));
  }
}

TEST_CASE("DSQ follows the derivatives of its soft curve") {
  for_each_problem({100, 3, Data::wild}, narrow_integer, [](Dice& dice, Problem& problem) {
    Scheme scheme = problem.scheme;
    scheme.convention = dice.pick({Convention::onnx, Convention::pytorch, Convention::mqbench_dsq});
    const bool shifts = scheme.symmetry == Symmetry::affine;
    const reference::Extremes range = refit_to_range(problem, scheme);
    Floats alpha(dice.one_in(2) ? 1 : range.most.size());
    for (float& value : alpha) value = static_cast<float>(dice.uniform(0.05, 0.8));
    const DsqParams params{scheme, alpha, shifts ? floats_of(range.least) : Floats(),
                           floats_of(range.most)};
    REQUIRE(same_params(to_qparams(params), problem.params));

    const double first = scheme.format.lowest();
    const double last = scheme.format.highest();
    const double middle = reference::middle(scheme);
    const double steps = shifts ? last - first : std::min(middle - first, last - middle);
    const std::vector<Outcome> outcomes = problem.outcomes();
    const Values dy = problem.dy.values();
    Values want_dx(dy.size());
    std::vector<Sums> want{Sums(alpha.size()), Sums(range.most.size()),
                           Sums(shifts ? range.most.size() : 0)};
    for (std::size_t i = 0; i < dy.size(); ++i) {
      const Outcome& at = outcomes[i];
      if (std::isnan(at.y)) continue;
      const std::size_t group = problem.group[i];
      const double z = problem.params[group].zero_point;
      const double place =
          reference::narrow(std::max(problem.x.type(), Type::float32), at.position + z);
      const bool inside = first <= place && place <= last;
      const double a = alpha[group % alpha.size()];
      const double d = inside ? at.position - std::floor(at.position) - 0.5 : 0;
      const double steepness = std::log(2 / a - 1);
      const double curve = std::tanh(steepness * d);
      const double slope = inside ? steepness * (1 - curve * curve) / (1 - a) / 2 : 0;
      const double by_alpha = curve / (1 - a) - 2 * d * (1 - curve * curve) / (a * (2 - a));
      const double by_scale = at.steps - (inside ? slope * at.position : 0);
      const double by_upper = (by_scale + (shifts ? (slope - 1) * (first - z) : 0)) / steps;
      const double weight = dy[i] * problem.params[group].scale / (1 - a) / 2;
      want_dx[i] = dy[i] * slope;
      want[0].add(group % alpha.size(), weight * by_alpha, inside ? 5 * weight : 0);
      want[1].add(group, dy[i] * by_upper, 2 * dy[i]);
      if (shifts) want[2].add(group, dy[i] * (1 - slope - by_upper), 2 * dy[i]);
    }
    Values first_dx;
    check_sums(problem, want, 2e-6, [&](const Options& options) {
      Buffer y = random_buffer(dice, problem.x.type(), problem.x);
      Buffer dx = random_buffer(dice, std::max(problem.x.type(), Type::float32), problem.x);
      std::vector<Values> got{want[0].magnitude, want[1].magnitude, want[2].magnitude};
      with_reals(problem.x, [&](auto x) {
        dsq(x, params, out(y), options);
        dsq_backward(in(problem.dy), x, params, {overwrite(dx), got[0], got[2], got[1]}, options);
      });
      if (first_dx.empty()) first_dx = dx.values();
      REQUIRE(same_forward(y, scheme, column(outcomes, &Outcome::y)));
      REQUIRE(within(first_dx, want_dx, dy, 2e-6));
      REQUIRE(same_bits(values_of(dx), first_dx));
      return got;
    });
  });
}

TEST_CASE("the gradient of a parameter can be added to, in a strided buffer") {
  const NdArray<float> x({2, 2}, {5, 0.25F, -9, 1});
  const NdArray<float> dy({2, 2}, {2, 4, 1, 3});
  Floats held{10, -1, 20};
  lsq_backward(dy, x, {symmetric(qint4, per_channel(0)), Floats{0.5F, 1}, {}, 1.0},
               {{}, add_to(view(held.data(), {2}, {2}))});
  CHECK(held == Floats{10 + 2 * 7 + 4 * -0.5F, -1, 20 + 1 * -8});
}

TEST_CASE("LSQ starts at the paper's step, from each group's finite values") {
  const auto format = [](Dice& dice) { return Format(qint(static_cast<int>(dice.between(2, 8)))); };
  for_each_problem({60, 2, Data::wild}, format, [](Dice& /*dice*/, Problem& problem) {
    problem.scheme.symmetry = Symmetry::symmetric;
    Values x = problem.x.values();
    Values want(problem.params.size());
    Values count(want.size());
    for (std::size_t i = 0; i < x.size(); ++i) {
      if (!std::isfinite(x[i])) continue;
      want[problem.group[i]] += std::abs(x[i]);
      ++count[problem.group[i]];
    }
    Sums step(want.size());
    for (std::size_t i = 0; i < want.size(); ++i) {
      const double mean = want[i] / std::max(count[i], 1.0);
      const double highest = problem.scheme.format.highest();
      step.add(i, std::clamp<double>(mean > 0 ? 2 * mean / std::sqrt(highest) : 1 / highest,
                                     0x1p-23, std::numeric_limits<float>::max()));
    }
    check_sums(problem, {step}, 1e-6, [&](const Options& options) {
      std::vector<Values> got{Values(want.size())};
      with_reals(problem.x,
                 [&](auto typed) { lsq_initialize(typed, problem.scheme, got[0], options); });
      return got;
    });
  });
}

TEST_CASE("the other initializers start from LSQ's range, but no wider than the data") {
  const Floats spiky{0, 0, 0, 0, 0, 0, 0, -8};
  const Floats even{-1, 2, 2, -1};
  Floats upper(1);
  Floats lower(1);
  clip_range_initialize(spiky, symmetric(IntFormat{-4, 4}), {}, upper);
  CHECK(upper[0] == 4);  // 4 steps of 2 * 1 / sqrt(4)
  tqt_initialize(spiky, symmetric(IntFormat{-4, 4}), upper);
  CHECK(upper[0] == 2);
  clip_range_initialize(even, affine(quint8), lower, upper);
  CHECK(Floats{lower[0], upper[0]} == Floats{-1, 2});

  Floats scale(1);
  Floats zero_point(1);
  lsq_initialize(even, affine(IntFormat{0, 6}), scale, zero_point);
  CHECK(Floats{scale[0], zero_point[0]} == Floats{1.5F, 2});  // 2 * 1.5 / sqrt(6 - 2)
}

TEST_CASE("any finite raw parameter gives finite results") {
  const float raw = GENERATE(0.0F, -0.0F, 1e-45F, -1e-30F, -5.0F, 1e30F, -3e38F, 3e38F);
  INFO("raw parameter " << raw);
  const Floats p{raw};
  const Floats x{-1.5F, 0, 0.3F, 2, 1e6F};
  const Floats dy(x.size(), 0x1p-10F);
  const Scheme scheme = affine(quint4);
  const auto by_lsq = lsq_backward(dy, x, {scheme, p, p});
  const auto by_tqt = tqt_backward(dy, x, {scheme, p});
  const auto by_pact = pact_backward(dy, x, {scheme, p, p});
  const auto by_dsq = dsq_backward(dy, x, {scheme, p, p, p});
  for (const Floats& result :
       {lsq(x, {scheme, p, p}), tqt(x, {scheme, p}), pact(x, {scheme, p, p}),
        dsq(x, {scheme, p, p, p}), by_lsq.x, by_lsq.scale, by_lsq.zero_point, by_tqt.log2_threshold,
        by_pact.upper, by_pact.lower, by_dsq.x, by_dsq.alpha, by_dsq.upper, by_dsq.lower}) {
    CHECK(std::all_of(result.begin(), result.end(), [](float v) { return std::isfinite(v); }));
  }
}

}  // namespace
}  // namespace fakequant::test
