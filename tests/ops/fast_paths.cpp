// The loops that only some schemes, shapes and data take, which random problems seldom meet.
#include <cmath>
#include <string>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

/// Dense normal floats, with a scale and a zero point of its own for each group.
Problem dense_problem(Dice& dice, const Scheme& scheme, const Shape& shape) {
  const Buffer blank = dense_buffer(Type::float32, shape);
  Problem problem{scheme, blank, blank, reference::groups(scheme.granularity, shape), {}};
  problem.x.assign(values_of(dice.normals(problem.group.size())));
  problem.params.resize(reference::grid(scheme.granularity, shape).elements());
  for (reference::Group& group : problem.params) {
    group.scale = static_cast<float>(dice.uniform(0.1, 1));
    if (scheme.symmetry == Symmetry::affine)
      group.zero_point = static_cast<double>(dice.between(0, 15));
  }
  return problem;
}

void check_forward(Problem& problem) {
  INFO(problem.label());
  const QParams q = qparams_of(problem);
  const Values want = column(problem.outcomes(), &reference::Outcome::y);
  for_each_runner(problem.shape(), [&](const Options& options) {
    Buffer y = dense_buffer(Type::float32, problem.shape());
    fake_quant(view_as<float>(problem.x), q, out(y), options);
    REQUIRE(same_bits(values_of(y), want));
  });
}

/// Checks the values, their negatives and the floats beside them, at a scale of 1.
void check_forward_around(const Scheme& scheme, const Values& points) {
  Values x;
  for (const double point : points) {
    for (const auto at : {static_cast<float>(point), static_cast<float>(-point)}) {
      x.insert(x.end(), {std::nextafter(at, -kInf), at, std::nextafter(at, kInf)});
    }
  }
  Dice dice(1);
  Problem problem = dense_problem(dice, scheme, {x.size()});
  problem.params = {{1, 0}};
  problem.x.assign(x);
  check_forward(problem);
}

void check_extremes(const Granularity& granularity, const Shape& shape, const Floats& x) {
  INFO(to_string(granularity) << " of " << to_string(shape));
  const auto want = reference::extremes(granularity, shape, values_of(x));
  for_each_runner(shape, [&](const Options& options) {
    MinMaxObserver observer(affine(quint8, granularity));
    observer.observe(view(x.data(), shape), options);
    REQUIRE(same_values(values_of(observer.lower()), want.least));
    REQUIRE(same_values(values_of(observer.upper()), want.most));
    REQUIRE(observer.non_finite_count() == want.non_finite);
  });
}

TEST_CASE("each fixed rounding is exact beside the ties of every binade") {
  Values points{0, kInf, 3e38};
  for (int exponent = -3; exponent <= 25; ++exponent) {
    for (const double offset : {-1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5}) {
      points.push_back(std::ldexp(1, exponent) + offset);
    }
  }
  for (const int bits : {4, 22, 23, 24, 25}) {
    for (int mode = 0; mode < static_cast<int>(Rounding::stochastic); ++mode) {
      Scheme scheme = symmetric(qint(bits));
      scheme.rounding = static_cast<Rounding>(mode);
      check_forward_around(scheme, points);
    }
  }
}

TEST_CASE("long runs are exact beside every tie, under scales of any size") {
  Dice dice(1);
  for (const int exponent : {-125, -61, -59, -7, 0, 59, 61}) {
    for (const int bits : {4, 8, 20, 22}) {
      Problem problem = dense_problem(dice, affine(quint(bits), per_channel(0)), {24, 256});
      Values x;
      for (reference::Group& group : problem.params) {
        group.scale = static_cast<float>(std::ldexp(dice.uniform(1, 2), exponent));
        x.insert(x.end(), {kNaN, kInf, -kInf, 3e38, -3e38, -0.0, -1e-42});
        for (std::int64_t i = 0; i < 83; ++i) {
          const std::int64_t level = i < 4 ? (1 << bits) - i : dice.between(-2, 1 << bits);
          const auto tie = static_cast<float>(
              (static_cast<double>(level) - group.zero_point - 0.5) * group.scale);
          x.insert(x.end(), {std::nextafter(tie, -kInf), tie, std::nextafter(tie, kInf)});
        }
      }
      problem.x.assign(x);
      check_forward(problem);
    }
  }
}

TEST_CASE("a small float of any precision is exact beside its levels and their ties") {
  for (int mantissa = 1; mantissa <= 12; ++mantissa) {
    const FloatFormat format{2, mantissa, FloatSpecials::none};
    const std::int64_t top = Format(format).codes().qmax / 2;
    Values points{kInf};
    for (std::int64_t code = 0; code < top; ++code) {
      const double level = reference::decode(format, code);
      const double step = reference::decode(format, code + 1) - level;
      points.insert(points.end(), {level, level + step / 4, level + step / 2, level + step});
    }
    check_forward_around(symmetric(format), points);
  }
}

TEST_CASE("groups shorter than a batch each get their own parameters") {
  Dice dice(2);
  for (std::int64_t run = 2; run <= 33; ++run) {
    for (const Scheme& scheme :
         {affine(quint4, per_group(-1, run)), symmetric(qint4, per_group(-1, run))}) {
      for (const Shape& shape : {Shape{150, run}, Shape{3, 701}, Shape{2100 * run}}) {
        if (shape.rank() == 1 && run % 10 != 3) continue;
        Problem problem = dense_problem(dice, scheme, shape);
        check_forward(problem);
      }
    }
  }
}

TEST_CASE("NVFP4 is exact in long rows, beside its ties and on odd values") {
  Dice dice(4);
  for (const float tensor_scale : {1.0F, 0.37F, 0x1p-100F}) {
    Problem problem = dense_problem(dice, nvfp4(), {3, 1600});
    for (reference::Group& group : problem.params) {
      group = {reference::decode(float8_e4m3fn, dice.between(8, 126)), 0, tensor_scale};
    }
    Values x;
    for (const std::size_t group : problem.group) {
      const double quarters = static_cast<double>(dice.between(-30, 30));
      const auto at = static_cast<float>(quarters / 4 * problem.params[group].scale * tensor_scale);
      const float choices[]{at, std::nextafter(at, kInf), std::nextafter(at, -kInf)};
      const float odd[]{kNaN, kInf, -kInf, -0.0F, 3e38F};
      x.push_back(x.size() % 37 == 0 ? odd[x.size() % 5] : choices[x.size() % 3]);
    }
    problem.x.assign(x);
    check_forward(problem);
  }
}

TEST_CASE("one bad parameter is found anywhere among many good ones") {
  const struct {
    const char* scheme;
    float scale;
    float zero_point;
    const char* message;
  } faults[] = {{"int4", 0, 0, "positive and finite"},
                {"int4", -1, 0, "positive and finite"},
                {"int4", kInf, 0, "positive and finite"},
                {"int4 signed_scales", kNaN, 0, "finite"},
                {"int4 pytorch", 1e-39F, 0, "reciprocal"},
                {"int4 power_of_two", 3, 0, "a power of two"},
                {"int4 scale_type half", 1 + 0x1p-11F, 0, "a half"},
                {"int4 scale_type half", 0x1p-25F, 0, "a half"},
                {"int4 scale_type e4m3", 480, 0, "an E4M3 value"},
                {"int4", 1, 1, "must be 0"},
                {"uint4", 1, 16, "an integer in [0,15]"},
                {"uint4", 1, -1, "an integer in [0,15]"},
                {"uint4", 1, 1e-40F, "an integer in [0,15]"},
                {"uint4", 1, 2.5F, "an integer in [0,15]"},
                {"uint4", 1, kNaN, "finite"},
                {"uint4 offset scale_type half", 1, 1 + 0x1p-11F, "a half"}};
  for (const auto& fault : faults) {
    const Scheme scheme = parse_scheme(std::string(fault.scheme) + " channel");
    for (const std::size_t place : {0, 31, 32, 77, 99}) {
      INFO(fault.scheme << " at " << place);
      Floats scale(100, 1);
      Floats zero_point(100, scheme.symmetry == Symmetry::symmetric ? 0 : 2);
      CHECK(QParams(scheme, scale, zero_point).scale().size() == 100);
      scale[place] = fault.scale;
      zero_point[place] = fault.zero_point;
      CHECK_REFUSED(fault.message, QParams(scheme, scale, zero_point));
    }
  }
}

TEST_CASE("extremes are found in clean data, and around a single odd value") {
  Dice dice(3);
  std::vector<std::pair<Granularity, Shape>> cases{{per_tensor(), {70'001}}};
  for (const std::int64_t run : {4, 7, 8, 9, 16, 17, 32, 40, 128, 129}) {
    cases.emplace_back(per_channel(0), Shape{43, run});
    cases.emplace_back(per_channel(1), Shape{9, 11, run});
  }
  for (const std::int64_t channels : {3, 64, 1000, 1001, 1048}) {
    cases.emplace_back(per_channel(1), Shape{75'000 / channels, channels});
  }
  for (const auto& [granularity, shape] : cases) {
    const Floats clean = dice.normals(static_cast<std::size_t>(shape.elements()));
    check_extremes(granularity, shape, clean);
    for (const float odd : {kNaN, kInf, -kInf, 3e38F}) {
      Floats x = clean;
      x[static_cast<std::size_t>(dice.between(0, shape.elements() - 1))] = odd;
      check_extremes(granularity, shape, x);
    }
    check_extremes(granularity, shape, Floats(clean.size(), 3e38F));
  }
}

TEST_CASE("an extreme of zero is +0, whatever the shape") {
  const Floats x(64 * 256, -0.0F);
  for (const Granularity& granularity : {per_tensor(), per_channel(1), per_group(1, 32)}) {
    for_each_instruction_set([&] {
      MinMaxObserver observer(affine(quint8, granularity));
      observer.observe(view(x.data(), {64, 256}));
      const Values zeros(observer.lower().size(), 0.0);
      CHECK(same_bits(values_of(observer.lower()), zeros));
      CHECK(same_bits(values_of(observer.upper()), zeros));
    });
  }
}

TEST_CASE("a tensor that is too large for the caches gives what its rows give") {
  const Shape shape{4096, 1024};
  const Floats row = Dice(4).normals(1024);
  Floats x;
  for (int i = 0; i < shape[0]; ++i) x.insert(x.end(), row.begin(), row.end());
  const Scheme scheme = symmetric(qint4, per_group(-1, 32));
  dynamic_fake_quant(view(x.data(), shape), scheme, view(x.data(), shape));

  Dice dice(5);
  Problem problem = dense_problem(dice, scheme, {1024});
  problem.x.assign(values_of(row));
  problem.params =
      reference::fit(scheme, reference::extremes(scheme.granularity, {1024}, values_of(row)));
  const Floats want = floats_of(column(problem.outcomes(), &reference::Outcome::y));
  bool same = true;
  for (auto at = x.begin(); at != x.end(); at += 1024)
    same = same && std::equal(want.begin(), want.end(), at);
  CHECK(same);
}

}  // namespace
}  // namespace fakequant::test
