#include "fakequant/ops/batch_norm.hpp"

#include <cmath>
#include <cstddef>
#include <functional>
#include <vector>

#include "fakequant/ops/batch_statistics.hpp"
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

// A convolution along one axis, from 2 channels to 3, and the batch norm after it.
constexpr std::size_t kChannels = 3;
constexpr std::size_t kTaps = 6;  // of each output channel
constexpr std::size_t kLength = 9;
constexpr double kEpsilon = 1e-3;

Values normals(std::uint64_t seed, std::size_t count) {
  return values_of(Dice(seed).normals(count));
}

const Values kInput = normals(1, 2 * (kLength + 2));
const Values kUpstream = normals(2, kLength* kChannels);
const Values kRunningMean{0.3, -1, 2};
const Values kRunningVariance{0.5, 2, 0};

struct Layer {
  Values weight = normals(3, kChannels* kTaps);
  Values bias{0.2, -0.4, 1};
  Values gamma{1.5, 0, -0.7};
  Values beta{0.1, 0.6, -2};
};

template <class Container>
auto as_weight(Container& values) {
  return view(values.data(), {kChannels, 2, 3});
}

template <class Container>
auto as_output(Container& values) {
  return view(values.data(), {kLength, kChannels});
}

/// Calls `visit(output index, weight index, input value)` for each product of the convolution.
void for_each_product(const std::function<void(std::size_t, std::size_t, double)>& visit) {
  for (std::size_t i = 0; i < kLength * kChannels; ++i) {
    for (std::size_t tap = 0; tap < kTaps; ++tap) {
      visit(i, i % kChannels * kTaps + tap,
            kInput[tap / 3 * (kLength + 2) + i / kChannels + tap % 3]);
    }
  }
}

Values convolve(const Values& weight, const Values& bias) {
  Values y(kLength * kChannels);
  for (std::size_t i = 0; i < y.size(); ++i) y[i] = bias[i % kChannels];
  for_each_product([&](std::size_t i, std::size_t w, double x) { y[i] += weight[w] * x; });
  return y;
}

void add_convolve_gradients(const Values& dy, Values& d_weight, Values& d_bias) {
  for (std::size_t i = 0; i < dy.size(); ++i) d_bias[i % kChannels] += dy[i];
  for_each_product([&](std::size_t i, std::size_t w, double x) { d_weight[w] += dy[i] * x; });
}

enum class Statistics { frozen, live, live_on_deployed_weights };

Values unfolded(const Layer& layer, Statistics statistics) {
  Values y = convolve(layer.weight, layer.bias);
  Values mean = kRunningMean;
  Values variance = kRunningVariance;
  if (statistics != Statistics::frozen) {
    mean = variance = Values(kChannels);
    for (std::size_t i = 0; i < y.size(); ++i) mean[i % kChannels] += y[i] / kLength;
    for (std::size_t i = 0; i < y.size(); ++i) {
      variance[i % kChannels] += std::pow(y[i] - mean[i % kChannels], 2) / kLength;
    }
  }
  for (std::size_t i = 0; i < y.size(); ++i) {
    const std::size_t c = i % kChannels;
    y[i] = layer.gamma[c] * (y[i] - mean[c]) / std::sqrt(variance[c] + kEpsilon) + layer.beta[c];
  }
  return y;
}

Values finite_differences(Values Layer::*parameter, Statistics statistics) {
  Values gradient((Layer().*parameter).size());
  for (std::size_t k = 0; k < gradient.size(); ++k) {
    for (const double step : {1e-5, -1e-5}) {
      Layer moved;
      (moved.*parameter)[k] += step;
      const Values y = unfolded(moved, statistics);
      for (std::size_t i = 0; i < y.size(); ++i) gradient[k] += kUpstream[i] * y[i] / (2 * step);
    }
  }
  return gradient;
}

struct Pass {
  Values y;
  Layer gradients{Values(kChannels * kTaps), Values(kChannels), Values(kChannels),
                  Values(kChannels)};
};

Pass folded_pass(const Layer& layer, Statistics statistics) {
  const bool live = statistics != Statistics::frozen;
  const bool twice = statistics == Statistics::live_on_deployed_weights;
  const Values z = convolve(layer.weight, layer.bias);
  const BatchStatistics<double> batch = batch_statistics(as_output(z), -1);
  const FoldParams running{layer.gamma, layer.beta, kRunningMean, kRunningVariance,
                           layer.bias,  0,          kEpsilon};
  FoldParams params = running;
  if (live) {
    params.mean = batch.mean;
    params.variance = batch.variance;
  }
  Values source = layer.weight;
  if (twice) {
    fold_batch_norm(as_weight(source), running, as_weight(source), {});
    params.prefolded_variance = kRunningVariance;
  }
  const auto folded = fold_batch_norm(as_weight(source), params);

  Pass pass{convolve(values_of(folded.weight), folded.bias)};
  Layer& d = pass.gradients;
  Values d_bias(kChannels);
  add_convolve_gradients(kUpstream, d.weight, d_bias);
  const auto back =
      fold_batch_norm_backward(as_weight(d.weight), d_bias, as_weight(source), params);
  d = {values_of(back.weight), back.bias, back.gamma, back.beta};
  if (twice) {
    fold_batch_norm_backward(as_weight(d.weight), {}, as_weight(layer.weight), running,
                             {as_weight(d.weight), add_to(d.gamma)});
  }
  if (live) {
    Values dz(z.size());
    batch_statistics_backward(back.mean, back.variance, as_output(z), -1, batch.mean,
                              as_output(dz));
    add_convolve_gradients(dz, d.weight, d.bias);
  }
  return pass;
}

Verdict near(const Values& got, const Values& want, double tolerance) {
  return within(got, want, Values(want.size(), 1), tolerance);
}

TEST_CASE("A folded layer has the values and gradients of the unfolded one", "[batch_norm]") {
  const Statistics statistics =
      GENERATE(Statistics::frozen, Statistics::live, Statistics::live_on_deployed_weights);
  INFO(static_cast<int>(statistics));
  for_each_instruction_set([&] {
    const Pass pass = folded_pass(Layer(), statistics);
    CHECK(near(pass.y, unfolded(Layer(), statistics), 1e-12));
    for (const auto parameter : {&Layer::weight, &Layer::bias, &Layer::gamma, &Layer::beta}) {
      CHECK(near(pass.gradients.*parameter, finite_differences(parameter, statistics), 1e-7));
    }
    CHECK(std::abs(pass.gradients.gamma[1]) > 0.01);  // a gamma of zero can recover
  });
}

TEST_CASE("Folding follows any channel axis and storage order", "[batch_norm]") {
  const int axis = GENERATE(0, 1, -1);
  const Shape shape{3, 3, 3};
  const Shape strides = GENERATE(Shape{9, 3, 1}, Shape{1, 3, 9});
  const Floats weight = Dice(4).normals(27);
  const Floats gamma{4, 0, -1};
  const Floats ones{1, 1, 1};
  const FoldParams params{gamma, ones, ones, Floats{4, 4, 4}, {}, axis, 0};
  Floats folded(27);
  Floats bias(3);
  Floats d_gamma(3);
  const auto tensor = [&](auto& values) { return view(values.data(), shape, strides); };
  fold_batch_norm(tensor(weight), params, tensor(folded), bias);
  fold_batch_norm_backward(tensor(weight), {}, tensor(weight), params, {{}, d_gamma});

  Values want_d_gamma(3);
  for (std::size_t i = 0; i < 27; ++i) {
    const std::size_t channel = i / static_cast<std::size_t>(strides[(axis + 3) % 3]) % 3;
    CHECK(folded[i] == weight[i] * gamma[channel] / 2);
    want_d_gamma[channel] += weight[i] * weight[i] / 2;
  }
  CHECK(bias == Floats{-1, 1, 1.5});
  CHECK(near(values_of(d_gamma), want_d_gamma, 1e-5));
}

TEST_CASE("Batch statistics keep their precision under a large mean", "[batch_norm]") {
  Floats x(3000);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = 1e6F + static_cast<float>(i % 3);
  const auto statistics = batch_statistics(view(x.data(), {1, 3000}), 0);
  CHECK(statistics.mean == Floats{1000001});
  CHECK_THAT(statistics.variance[0], WithinAbs(2.0 / 3, 1e-7));
  CHECK_REFUSED("a 2x0 tensor has no statistics", batch_statistics(view(x.data(), {2, 0}), 0));
}

TEST_CASE("Folding refuses bad arguments before it writes", "[batch_norm]") {
  const Floats two{1, 2};
  Floats weight{3, 4};
  Floats bias{5, 6};
  const auto fold = [&](const FoldParams& params) {
    fold_batch_norm(weight, params, weight, bias);
  };
  CHECK_REFUSED("needs 2 gammas, got 1", fold({Floats{1}, two, two, two}));
  CHECK_REFUSED("needs 2 variances, got 0", fold({two, two, two, {}}));
  CHECK_REFUSED("means must be finite", fold({two, two, Floats{1, kNaN}, two}));
  CHECK_REFUSED("number 1 is -1", fold({two, two, two, Floats{1, -1}}));
  CHECK_REFUSED("zero with a positive epsilon", fold({two, two, two, Floats{1, 0}, {}, 0, 0}));
  CHECK_REFUSED("epsilon must be", fold({two, two, two, two, {}, 0, -1}));
  CHECK_REFUSED("names an axis", fold({two, two, two, two, {}, 1}));
  CHECK_REFUSED("overlaps", fold({two, two, two, two, bias}));
  CHECK(weight == Floats{3, 4});
  CHECK(bias == Floats{5, 6});
}

TEST_CASE("Folding and the bias follow the output channels of each kind of convolution") {
  struct Convolution {
    Shape shape;
    Granularity channels;
    std::size_t (*channel_of)(std::size_t element);
  };
  // Each has 6 output channels: in 2 groups; depthwise; depthwise with a multiplier of 2, channels
  // last; transposed; and transposed in 2 groups.
  const Convolution kinds[] = {
      {{6, 2, 1, 3}, per_channel(0), [](std::size_t i) { return i / 6; }},
      {{1, 2, 3, 6}, per_channel(3), [](std::size_t i) { return i % 6; }},
      {{2, 3, 3, 2}, per_block({2, 3, 1, 1}), [](std::size_t i) { return i % 6; }},
      {{2, 6, 1, 3}, per_channel(1), [](std::size_t i) { return i / 3 % 6; }},
      {{4, 3, 1, 3}, per_block({2, 1, 1, 3}), [](std::size_t i) {
         return i / 18 * 3 + i / 3 % 3;
       }}};
  const Values gamma{2, -4, 8, 16, 32, 64};
  const Values ones(6, 1);
  const Values variance(6, 4);
  for (const Convolution& kind : kinds) {
    INFO(to_string(kind.shape));
    const NdArray<double> weight(kind.shape, Values(36, 127));
    const NdArray<double> upstream(kind.shape, normals(5, 36));
    FoldParams params{gamma, ones, ones, variance};
    params.epsilon = 0;
    params.channels = kind.channels;
    const auto folded = fold_batch_norm(weight, params);
    Values d_gamma(6);
    for (std::size_t i = 0; i < 36; ++i) {
      CHECK(folded.weight[i] == 127 * gamma[kind.channel_of(i)] / 2);
      d_gamma[kind.channel_of(i)] += upstream[i] * 127 / 2;
    }
    CHECK(folded.bias == Values{0, 3, -3, -7, -15, -31});
    const Values got = fold_batch_norm_backward(upstream, {}, weight, params).gamma;
    for (std::size_t k = 0; k < 6; ++k) CHECK(got[k] == Approx(d_gamma[k]));

    const QParams q =
        dynamic_qparams(folded.weight, symmetric(IntFormat{-127, 127}, kind.channels));
    CHECK(fake_quant_bias(Values(6, 11.25), QParams(affine(qint8), 1.0F), q).y ==
          Values{11, 12, 12, 8, 16, 0});
  }
  const QParams tiles =
      dynamic_qparams(NdArray<float>({4, 1, 6}), symmetric(qint8, per_block({2, 1, 2})));
  CHECK_REFUSED("1 for each output channel",
                fake_quant_bias(ones, QParams(affine(qint8), 1.0F), tiles));
}

}  // namespace
}  // namespace fakequant::test
