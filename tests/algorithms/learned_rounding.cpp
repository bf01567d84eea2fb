// AutoRound and AdaRound on each kind of format, against their definitions.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "algorithms/data.hpp"

namespace fakequant::test {
namespace {

using Method = LearnedRounding;

const char* const kSchemes[] = {"gguf:q4_0", "gguf:q4_1",   "gguf:q3_k",           "nvfp4",
                                "mxfp6",     "gguf:iq4_nl", "uint3 column pytorch"};

Rows filled(const Rows& like, float value) {
  return Rows::Constant(like.rows(), like.cols(), value);
}

Rows rounded(const Rows& x, const QParams& q, Rounding rounding) {
  Scheme scheme = q.scheme();
  scheme.rounding = rounding;
  return fake_quant(x, QParams(scheme, q.scale(), q.zero_point(), q.tensor_scale()));
}

TEST_CASE("learned rounding starts at the nearest level, and chooses between the two around x") {
  const Rows x = random_rows(3, 256);
  for (const char* text : kSchemes) {
    INFO(text);
    const QParams q = search_qparams(x, parse_scheme(text));
    const Rows below = rounded(x, q, Rounding::floor);
    const Rows above = rounded(x, q, Rounding::ceil);
    const Rows nearest = fake_quant(x, q);
    // An x that is exactly on a level has that and the next.
    const auto same = [&](const Rows& got, const Rows& want) {
      return ((got - want).array().abs() < 2e-6F || (below - x).array().abs() < 1e-6F).all();
    };
    for_each_instruction_set([&] {
      CHECK(learned_round(x, q, filled(x, 0), Method::auto_round) == nearest);
      CHECK(same(learned_round(x, q, filled(x, -0.5F), Method::auto_round), below));
      CHECK(same(learned_round(x, q, filled(x, -1e-3F), Method::hard_ada_round), below));
      CHECK(same(learned_round(x, q, filled(x, 0), Method::hard_ada_round), above));
      CHECK(same(learned_round(x, q, filled(x, 0), Method::ada_round), (below + above) / 2));
      CHECK(same(learned_round(x, q, filled(x, 9), Method::ada_round), above));
      Rows v = x;
      ada_round_initialize(x, q, v);
      const Rows clipped = x.cwiseMax(below.cwiseMin(above)).cwiseMin(below.cwiseMax(above));
      CHECK(same(learned_round(x, q, v, Method::ada_round), clipped));
      CHECK(learned_round(x, q, v, Method::hard_ada_round) == nearest);
    });
  }
}

TEST_CASE("the level above a negative power of two is the next one") {
  const QParams q(symmetric(float4_e2m1fn), 1.0F);
  CHECK(learned_round(Floats{-4, -2, 2, 6, -9}, q, Floats(5), Method::hard_ada_round) ==
        Floats{-3, -1.5F, 3, 6, -6});
}

TEST_CASE("with v at zero, AutoRound's other gradients are LSQ's") {
  const Rows x = random_rows(4, 64);
  const Rows dy = random_rows(4, 64, 3);
  for (const char* text : {"gguf:q4_0", "gguf:q4_1", "uint3 column", "nf4 group:16"}) {
    INFO(text);
    const QParams q = search_qparams(x, parse_scheme(text), {{}, {0.7F}});
    const bool shifts = q.scheme().symmetry != Symmetry::symmetric;
    const auto want =
        lsq_backward(dy, x, {q.scheme(), q.scale(), shifts ? q.zero_point() : AnyView(), 1.0});
    for_each_instruction_set([&] {
      const auto got = learned_round_backward(Eigen::MatrixXf(dy), Eigen::MatrixXf(x), q,
                                              filled(x, 0), Method::auto_round);
      CHECK(got.x == want.x);
      CHECK(
          within(values_of(got.scale), values_of(want.scale), Values(want.scale.size(), 50), 1e-6));
      CHECK(within(values_of(got.zero_point), values_of(want.zero_point),
                   Values(want.zero_point.size(), 10), 1e-6));
    });
  }
}

TEST_CASE("AdaRound's gradient of v is the slope of its forward, and so is its penalty's") {
  const Eigen::MatrixXd x = random_rows(2, 256).cast<double>();
  const Eigen::MatrixXd v = random_rows(2, 256, 4).cast<double>() * 2;
  const Eigen::MatrixXd step = Eigen::MatrixXd::Constant(2, 256, 1e-6);
  const Values ones(512, 1);
  for (const char* text : kSchemes) {
    INFO(text);
    const QParams q = search_qparams(x, parse_scheme(text));
    const Eigen::MatrixXd slope = (learned_round(x, q, v + step, Method::ada_round) -
                                   learned_round(x, q, v - step, Method::ada_round)) /
                                  2e-6;
    const auto got = learned_round_backward(step * 1e6, x, q, v, Method::ada_round);
    CHECK(within(values_of(got.v), values_of(slope), ones, 1e-7));
    CHECK(learned_round_backward(step, x, q, v, Method::hard_ada_round).v.isZero(0));
  }
  for (const double value : {-3.0, -1.0, 0.0, 0.3, 2.0}) {
    const auto penalty = [](double at) {
      const double h = std::clamp(1.2 / (1 + std::exp(-at)) - 0.1, 0.0, 1.0);
      return 0.5 * (1 - std::pow(std::abs(2 * h - 1), 3));
    };
    Values gradient{1};
    CHECK(ada_round_penalty(Values{value}, 3, 0.5, add_to(gradient)) ==
          Approx(penalty(value)).margin(1e-12));
    CHECK(gradient[0] - 1 ==
          Approx((penalty(value + 1e-6) - penalty(value - 1e-6)) / 2e-6).margin(1e-8));
  }
}

TEST_CASE("learned rounding keeps a NaN, clips an infinity, and gives neither a gradient") {
  const Floats x{kNaN, kInf, -kInf, 1.2F, 1.2F};
  const Floats v{0, 0, 0, kNaN, 3};
  for (const char* text : {"int4", "e2m1fn", "codebook[4]{-6,1,2,6}"}) {
    const QParams q(parse_scheme(text), 1.0F);
    const Floats ends = fake_quant(x, q);
    for (const Method method : {Method::auto_round, Method::ada_round, Method::hard_ada_round}) {
      INFO(text << " " << static_cast<int>(method));
      const Floats y = learned_round(x, q, v, method);
      CHECK(same_values({y[0], y[1], y[2], y[3]}, {kNaN, ends[1], ends[2], kNaN}));
      const auto gradients = learned_round_backward(Floats{1, 1, 1, 1, 0}, x, q, v, method);
      CHECK(gradients.x == Floats(5));
      CHECK(gradients.v == Floats(5));
      CHECK(gradients.scale == Floats{ends[1] + ends[2]});
    }
  }
}

TEST_CASE("learned rounding refuses what it cannot do") {
  Floats x(4), one(1);
  const QParams q(parse_scheme("int4"), 1.0F);
  CHECK_REFUSED("v must have the shape of x", learned_round(x, q, one, Method::auto_round));
  CHECK_REFUSED("unknown method 3", learned_round(x, q, x, static_cast<Method>(3)));
  CHECK_REFUSED("nearest level",
                ada_round_initialize(x, QParams(parse_scheme("int4 ceil"), 1.0F), x));
  CHECK_REFUSED("onnx and pytorch",
                learned_round(x, QParams(parse_scheme("int4 paddle"), 1.0F), x, Method::ada_round));
  CHECK_REFUSED("no zero point to learn",
                learned_round_backward(x, x, q, x, Method::ada_round, {{}, {}, {}, one}));
  Floats two(2);
  CHECK_REFUSED("scale gradients",
                learned_round_backward(x, x, q, x, Method::ada_round, {{}, {}, two}));
  CHECK_REFUSED("beta must be", ada_round_penalty(x, 0.5, 1, {}));
}

}  // namespace
}  // namespace fakequant::test
