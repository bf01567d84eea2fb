// An estimator that the library does not have, and the series that such estimators use.
#include <cmath>
#include <fakequant/extending.hpp>

#include "support/harness.hpp"

namespace fakequant {
namespace test {

/// Learns log2 of the step. The last two fields let a test break what the descriptor must give.
struct LogStepParams {
  Scheme scheme;
  AnyView exponent;
  float factor = 1;
  float zero_point = 0;
};

struct LogStepGradientBuffers {
  Gradient x = {}, exponent = {};
};

template <class Tensor>
struct LogStepGradients {
  Tensor x;
  std::vector<detail::ComputeOf<Tensor>> exponent;
};

}  // namespace test

template <>
struct experimental::Estimator<test::LogStepParams> : detail::EstimatorBase {
  enum { kExponent, kRaws };
  static constexpr Names kNames{"log_step", "log_step_backward", "LogStepQuantizer"};
  static constexpr Learned kLearned[] = {{"exponent"}};
  float factor;
  float zero_point;

  Estimator(const Scheme& /*scheme*/, const test::LogStepParams& params)
      : factor(params.factor), zero_point(params.zero_point) {}

  template <class S>
  static auto fields(S& s) {
    return std::array{&s.exponent};
  }

  template <class V>
  FAKEQUANT_FORMULA detail::Group<V> group(const V* raw) const noexcept {
    return {portable_exp2(raw[kExponent]) * V(factor), V(zero_point)};
  }

  template <class T>
  static auto formula(const detail::LevelMap<T>& levels) {
    return detail::LsqBackward<T>(levels);
  }

  static Number gradient(int /*k*/, const GroupSums& at) {
    return at.sums[0] * at.group.scale * Number(detail::kLn2);
  }
};

namespace test {

FAKEQUANT_ESTIMATOR_OP(log_step, LogStep);

namespace {

TEST_CASE("an estimator of one's own has a forward, a backward and parameters to deploy") {
  const Floats x{1.125F, 100};  // 2.25 steps, and one that is clipped at 7
  const Floats exponent{-1};
  const LogStepParams params{symmetric(qint4), exponent};
  CHECK(log_step(x, params) == Floats{1, 3.5F});
  CHECK(to_qparams(params) == QParams(symmetric(qint4), 0.5F));

  const auto gradients = log_step_backward(Floats{4, 1}, x, params);
  CHECK(gradients.x == Floats{4, 0});
  CHECK(gradients.exponent == Floats{static_cast<float>((4 * -0.25 + 7) * 0.5 * std::log(2.0))});
}

TEST_CASE("a descriptor that gives what QParams would refuse is refused, before any write") {
  const Floats x{1, 2};
  const Floats exponent{0};
  const auto check = [&](const char* text, const LogStepParams& params) {
    Floats out{7, 7};
    CHECK_REFUSED(text, log_step(x, params, out));
    CHECK_REFUSED(text, log_step_backward(x, x, params, {out}));
    CHECK_REFUSED(text, to_qparams(params));
    CHECK(out == Floats{7, 7});
  };
  for (const float factor : {0.0F, -1.0F, kInf, kNaN}) {
    check("scale 0 must be positive and finite", {symmetric(qint8), exponent, factor});
  }
  check("zero point 0 must be 128", {symmetric(quint8), exponent, 1, 0});
  check("zero point 0 must be an integer in [0,255]", {affine(quint8), exponent, 1, 0.5F});
}

/// Checks a function of lanes against libm's in long double, and that each instruction set gives
/// the same bits.
template <class T, class Series, class Exact>
void check_series(const std::vector<T>& x, Series series, Exact exact) {
  const std::vector<T> ones(x.size(), 1);
  std::vector<T> first;
  for_each_instruction_set([&] {
    std::vector<T> got(x.size());
    experimental::estimator_backward(ones, x, QParams(symmetric(qint8), 1.0F), series, got);
    long double worst = 0;
    for (std::size_t i = 0; i < x.size(); ++i) {
      const long double want = exact(static_cast<long double>(x[i]));
      const long double error = got[i] == want ? 0 : std::abs(got[i] / want - 1);
      if (!(error <= worst) && !std::isnan(worst)) worst = error;
    }
    CHECK(worst <= 3 * std::numeric_limits<T>::epsilon());
    if (first.empty()) first = got;
    CHECK((got == first));
  });
}

template <class T>
void check_both_series() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> positives{Limits::min(), Limits::max()};
  std::vector<T> exponents{-Limits::infinity(), Limits::infinity()};
  for (int i = -2000; i <= 2000; ++i) {
    positives.push_back(std::exp2(static_cast<T>(i) / 2001 * (Limits::max_exponent - 2)));
    positives.push_back(1 + static_cast<T>(i) / 4001);
    exponents.push_back(static_cast<T>(i) / 15);
  }
  check_series(
      positives, [](const auto& at) { return portable_log(at.x); },
      [](long double x) { return std::log(x); });
  check_series(
      exponents, [](const auto& at) { return portable_exp2(at.x); },
      [](long double x) { return std::exp2(std::clamp(x, -126.0L, 127.0L)); });
}

TEST_CASE("the logarithm and the power of lanes are good to a few units in the last place") {
  check_both_series<float>();
  check_both_series<double>();
}

}  // namespace
}  // namespace test
}  // namespace fakequant
