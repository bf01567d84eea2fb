// InputMoments and GPTQ, against their definitions.
#include <Eigen/Cholesky>
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include <fakequant/deploy/gguf.hpp>
#include "algorithms/data.hpp"

namespace fakequant::test {
namespace {

InputMoments moments_of(const Rows& inputs, const Options& options = {}) {
  InputMoments moments(inputs.cols());
  moments.accumulate(view_of(inputs), options);
  return moments;
}

/// The squared error of the layer's output.
double output_error(const Rows& y, const Rows& w, const Rows& inputs) {
  double sum = 0;
  for (Eigen::Index row = 0; row < w.rows(); ++row) {
    for (Eigen::Index token = 0; token < inputs.rows(); ++token) {
      const float* x = &inputs(token, 0);
      const double gap = std::inner_product(x, x + w.cols(), &y(row, 0), 0.0) -
                         std::inner_product(x, x + w.cols(), &w(row, 0), 0.0);
      sum += gap * gap;
    }
  }
  return sum;
}

TEST_CASE("moments are the mean products of the inputs, at any magnitude") {
  const Rows x = correlated_inputs(530, 50);
  for (const float size : {1.0F, 0x1p100F, 0x1p-100F}) {
    const Rows scaled = x * size;
    InputMoments moments(50);
    moments.accumulate(view(scaled.data(), {2, 260, 50}));
    moments.accumulate(scaled.bottomRows(10));
    moments.accumulate(Rows(0, 50));
    CHECK(moments.tokens() == 530);
    Values got, want, magnitudes;
    for (int i = 0; i < 50; ++i) {
      for (const int j : {0, i, 47, 49}) {
        got.push_back(moments.moment(i, j) / size / size);
        want.push_back(0);
        magnitudes.push_back(0);
        for (int t = 0; t < 530; ++t) {
          want.back() += double{x(t, i)} * x(t, j) / 530;
          magnitudes.back() += std::abs(double{x(t, i)} * x(t, j)) / 530;
        }
      }
    }
    CHECK(within(got, want, magnitudes, 2e-6));
    CHECK(moments.importance()[7] == moments.moment(7, 7));
  }
}

TEST_CASE("moments merge across workers, and save") {
  const Rows first = correlated_inputs(20, 9, 1);
  const Rows second = correlated_inputs(30, 9, 2);
  InputMoments both = moments_of(first);
  both.accumulate(second);
  InputMoments merged = moments_of(first);
  merged.merge(moments_of(second));
  CHECK(merged.state() == both.state());

  InputMoments worker = moments_of(first);
  std::vector<std::int64_t> gathered = to_buffer(worker);
  for (const std::int64_t word : to_buffer(moments_of(second))) gathered.push_back(word);
  merge_all_steps(worker, gathered);
  CHECK(worker.state() == both.state());

  InputMoments loaded(9);
  loaded.load_state(both.state());
  CHECK(loaded.tokens() == 50);
  CHECK(loaded.moment(2, 5) == both.moment(5, 2));
  loaded.reset();
  CHECK(loaded.state() == InputMoments(9).state());
}

TEST_CASE("moments refuse what is not finite or does not fit, and lose nothing") {
  Rows x = correlated_inputs(5, 100);
  InputMoments moments = moments_of(x);
  const State before = moments.state();
  Options failing;
  failing.executor = [](std::int64_t /*count*/, Task task) {
    task(0, 1);
    throw std::length_error("no threads");
  };
  CHECK_FAILS(std::length_error, "no threads", moments.accumulate(x, failing));
  CHECK_REFUSED("must have 100 elements, got 100x5", moments.accumulate(x.transpose()));
  CHECK_REFUSED("within the range of float", moments.accumulate(Values(100, 1e39)));
  x(3, 3) = kInf;
  CHECK_REFUSED("but 1 are NaN or infinite", moments.accumulate(x));
  CHECK_REFUSED("cannot merge 3 columns into 100", moments.merge(InputMoments(3)));
  CHECK_REFUSED("needs 5050 values, got 6", moments.load_state(InputMoments(3).state()));
  CHECK_REFUSED("not that of a InputMoments", moments.load_state(MinMaxObserver({}).state()));
  for (const double bad : {double{kNaN}, 1e300, -1.0}) {
    State damaged = before;
    std::get<Values>(damaged["sums"])[2] = bad;
    CHECK_REFUSED("finite", moments.load_state(damaged));
  }
  CHECK(moments.state() == before);
  CHECK_REFUSED("no moment of 100", moments.moment(100, 0));
  CHECK_REFUSED("from 1 to 65536 inputs, got 0", InputMoments(0));
  CHECK_REFUSED("got 65537", InputMoments(65537));
}

/// The moments, with their diagonal raised as the settings say.
Eigen::MatrixXd raised(const InputMoments& moments, const GptqSettings& settings) {
  const Eigen::Index n = moments.columns();
  Eigen::MatrixXd h(n, n);
  for (Eigen::Index i = 0; i < n * n; ++i) h.data()[i] = moments.moment(i / n, i % n);
  const double mean = h.trace() / static_cast<double>(n);
  for (Eigen::Index i = 0; i < n; ++i)
    h(i, i) += settings.shrinkage * h(i, i) + settings.damping.value_or(0) * mean;
  return h;
}

Eigen::MatrixXd inverse_of(const Eigen::MatrixXd& h) {
  return h.llt().solve(Eigen::MatrixXd::Identity(h.rows(), h.rows()));
}

/// The paper's form, in doubles: it inverts the moments, and takes each column out of the inverse.
Rows by_the_paper(const Rows& w, const QParams& q, const InputMoments& moments,
                  const GptqSettings& settings) {
  const Eigen::Index n = w.cols();
  const Values squares = moments.importance();
  Eigen::MatrixXd inverse = inverse_of(raised(moments, settings));
  std::vector<Eigen::Index> order(squares.size());
  std::iota(order.begin(), order.end(), 0);
  if (settings.act_order)
    std::stable_sort(order.begin(), order.end(),
                     [&](auto a, auto b) { return squares[a] > squares[b]; });
  Eigen::MatrixXd rest = w.cast<double>();
  Rows y = w;
  for (const Eigen::Index j : order) {
    const Eigen::MatrixXd rounded = fake_quant(rest, q);
    const Eigen::VectorXd column = inverse.col(j);
    for (Eigen::Index row = 0; row < w.rows(); ++row) {
      y(row, j) = static_cast<float>(rounded(row, j));
      const double error = (rest(row, j) - rounded(row, j)) / column[j];
      for (Eigen::Index k = 0; k < n; ++k) rest(row, k) -= error * column[k];
    }
    for (Eigen::Index i = 0; i < n * n; ++i)
      inverse.data()[i] -= column.data()[i / n] * column.data()[i % n] / column.data()[j];
  }
  return y;
}

TEST_CASE("GPTQ gives the codes of the paper's form, on each kind of format") {
  const Rows w = random_rows(3, 100);
  const InputMoments moments = moments_of(correlated_inputs(150, 100));
  bool act_order = false;
  for (const char* text : {"int3 group:32", "uint4 offset channel", "nf4 block:2x20", "nvfp4"}) {
    INFO(text);
    const QParams q = dynamic_qparams(w, parse_scheme(text));
    const GptqSettings settings{act_order = !act_order, 0.2, 0.03};
    const Rows y = gptq(w, q, moments, settings).y;
    CHECK(quantize(y, q).codes == quantize(by_the_paper(w, q, moments, settings), q).codes);
    CHECK(y != fake_quant(w, q));
  }
}

TEST_CASE("GPTQ searches each group on the values that the groups before it have moved it to") {
  const Rows w = random_rows(3, 60);
  const InputMoments moments = moments_of(correlated_inputs(150, 60));
  const GptqSettings settings{false, 0.2, 0.03};
  for (const char* text : {"int3 group:32", "uint4 offset group:20", "nvfp4 tensor_scale 0.002"}) {
    INFO(text);
    const Scheme scheme = parse_scheme(text);
    const auto fitted = gptq(w, scheme, moments, settings);
    CHECK(fitted.y == gptq(w, fitted.qparams, moments, settings).y);
    const Eigen::MatrixXd h = raised(moments, settings);
    const Eigen::MatrixXd errors = (w - fitted.y).cast<double>();
    for (Eigen::Index first = 0, size = scheme.granularity.block[0]; first < 60; first += size) {
      const Eigen::Index rest = 60 - first;
      const Eigen::Index width = std::min(size, rest);
      const Eigen::MatrixXd inverse = inverse_of(h.bottomRightCorner(rest, rest));
      Rows moved = w.middleCols(first, width);
      Values importance;
      for (Eigen::Index j = 0; j < width; ++j) {
        importance.push_back(1 / inverse_of(h.bottomRightCorner(rest - j, rest - j))(0, 0));
        for (Eigen::Index k = 0; k < first; ++k) {
          const double share = h.row(k).tail(rest).dot(inverse.col(j));
          for (int r = 0; r < 3; ++r) moved(r, j) += static_cast<float>(errors(r, k) * share);
        }
      }
      const QParams want = search_qparams(moved, scheme, {importance});
      for (Eigen::Index r = 0; r < 3; ++r) {
        const auto group = static_cast<std::size_t>(r * fitted.qparams.grid()[1] + first / size);
        CHECK(fitted.qparams.scale()[group] == Approx(want.scale().data()[r]).epsilon(1e-4));
      }
    }
  }
}

TEST_CASE("GPTQ beats the nearest levels on other inputs, and its result encodes as it is") {
  const Rows w = random_rows(5, 256) * 0.05F;
  const InputMoments moments = moments_of(correlated_inputs(600, 256));
  const Rows unseen = correlated_inputs(50, 256, 9);
  for (const char* name : {"q4_0", "q5_1", "q2_k", "q4_k", "q6_k", "iq4_xs", "mxfp4", "tq2_0"}) {
    INFO(name);
    const Scheme scheme = parse_scheme(std::string("gguf:") + name);
    const auto fitted = gptq(w, scheme, moments);
    CHECK(output_error(fitted.y, w, unseen) <
          0.6 * output_error(dynamic_fake_quant(w, scheme).y, w, unseen));
    const auto bytes = deploy::gguf::encode(quantize(fitted.y, fitted.qparams));
    CHECK(dequantize(deploy::gguf::decode(bytes, scheme, 5, 256)) == fitted.y);
  }
}

TEST_CASE("GPTQ has the same bits on any instruction set, threads and layout") {
  const Rows w = random_rows(53, 100);
  const Rows inputs = correlated_inputs(60, 100);
  const Scheme scheme = parse_scheme("int4 group:20 peak signed_scales");
  const InputMoments moments = moments_of(inputs);
  const auto want = gptq(w, scheme, moments);
  for_each_runner({1 << 20}, [&](const Options& options) {
    CHECK(moments_of(inputs, options).state() == moments.state());
    const auto got = gptq(w, scheme, moments, {}, options);
    CHECK(got.y == want.y);
    CHECK(got.qparams == want.qparams);
  });
  InputMoments by_columns(100);
  by_columns.accumulate(Eigen::MatrixXf(inputs));
  CHECK(gptq(Eigen::MatrixXf(w), scheme, by_columns).y == want.y);
  const Eigen::MatrixXd wide = gptq(Eigen::MatrixXd(w.cast<double>()), scheme, moments).y;
  CHECK(wide == fake_quant(Eigen::MatrixXd(want.y.cast<double>()), want.qparams));
  const auto filters = gptq(view(w.data(), {53, 5, 20}), scheme, moments);
  CHECK(values_of(filters.y) == values_of(want.y));
}

TEST_CASE("dead inputs and too few tokens give a sound result") {
  const Rows w = random_rows(16, 96);
  const Scheme scheme = parse_scheme("gguf:q4_0");
  const Rows unseen = correlated_inputs(60, 96, 9);
  const double nearest = output_error(dynamic_fake_quant(w, scheme).y, w, unseen);
  for (const int tokens : {0, 1, 2, 8}) {
    INFO(tokens);
    const auto fitted = gptq(w, scheme, moments_of(correlated_inputs(tokens, 96)));
    CHECK(output_error(fitted.y, w, unseen) < 1.1 * nearest);
  }
  const auto blind = gptq(w, scheme, moments_of(Rows::Zero(10, 96)));
  CHECK(blind.y == fake_quant(w, search_qparams(w, scheme)));

  Rows inputs = correlated_inputs(300, 96);
  inputs.col(5).setZero();
  for (const GptqSettings& settings : {GptqSettings(), GptqSettings{true, 0, 0}}) {
    const auto fitted = gptq(w, scheme, moments_of(inputs), settings);
    CHECK(fitted.y.col(5) == fake_quant(w, fitted.qparams).col(5));
    CHECK(output_error(fitted.y, w, inputs) < 0.5 * output_error(blind.y, w, inputs));
  }
  const Rows huge = w.cwiseMax(-1.0F).cwiseMin(1.0F) * 3e38F;
  CHECK(gptq(huge, parse_scheme("int2"), moments_of(inputs)).y.allFinite());
  CHECK(gptq(Rows(0, 96), scheme, moments_of(inputs)).y.rows() == 0);
}

TEST_CASE("GPTQ refuses what it cannot round") {
  Rows w = random_rows(2, 8);
  const Scheme scheme = parse_scheme("int4 channel");
  const InputMoments moments = moments_of(correlated_inputs(2, 8));
  CHECK_REFUSED("outputs x 8 inputs, as the moments are, got 8x2",
                gptq(Rows(w.transpose()), scheme, moments));
  CHECK_REFUSED("got 8", gptq(Floats(8), scheme, moments));
  CHECK_REFUSED("nearest level, got floor", gptq(w, parse_scheme("int4 floor"), moments));
  CHECK_REFUSED("got stochastic", gptq(w, parse_scheme("int4 stochastic"), moments));
  CHECK_REFUSED("the shrinkage must be", gptq(w, scheme, moments, {true, -1}));
  CHECK_REFUSED("the damping must be", gptq(w, scheme, moments, {true, 0, kNaN}));
  CHECK_REFUSED("not positive definite", gptq(w, scheme, moments, {true, 0, 0}));
  CHECK_REFUSED("scales", gptq(w, QParams(scheme, Floats(3, 1)), moments));
  w(1, 1) = kNaN;
  CHECK_REFUSED("w must be finite", gptq(w, scheme, moments));
}

}  // namespace
}  // namespace fakequant::test
