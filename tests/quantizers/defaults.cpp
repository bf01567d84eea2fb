// What a user gets with no setting at all must not be a trap.
#include <fakequant/model.hpp>

#include <algorithm>
#include <cmath>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using Buffer64 = std::vector<std::int64_t>;

NdArray<float> normal_rows(int seed, float size = 1) {
  Floats values = Dice(seed).normals(16 * 256);
  for (float& value : values) value *= size;
  return NdArray<float>({16, 256}, values);
}

TEST_CASE("under scales that are fitted to it, every weight gets its gradient") {
  const Scheme scheme = parse_scheme(
      GENERATE("bitnet", "int4 group:32 half_range", "gguf:q4_0", "gguf:q4_k", "mxfp4"));
  INFO(to_string(scheme));
  const NdArray<float> x = normal_rows(1);
  const NdArray<float> dy = normal_rows(2);
  CHECK(values_of(dynamic_fake_quant_backward(dy, x, scheme)) == values_of(dy));

  AnyQuantizer layer(scheme, "dynamic");
  Context context;
  layer.forward(x, context);
  CHECK(values_of(layer.backward(dy, x, context)) == values_of(dy));

  std::vector<unsigned char> bits(SteMask::bytes_for(x.size()));
  DynamicBuffers buffers;
  buffers.mask = SteMask(bits.data(), bits.size());
  NdArray<float> result(x.shape());
  dynamic_fake_quant(x, scheme, result, buffers);
  fake_quant_backward(dy, buffers.mask, result);
  CHECK(values_of(result) == values_of(dy));

  Options clipped;
  clipped.ste = Ste::clipped;
  const auto wanted = values_of(fake_quant_backward(dy, x, dynamic_qparams(x, scheme)));
  CHECK(wanted != values_of(dy));
  CHECK(values_of(layer.backward(dy, x, context, clipped)) == wanted);
}

TEST_CASE("the default start loses no more than the plain fit") {
  const char* method = GENERATE("lsq", "tqt", "pact", "dsq");
  const int bits = GENERATE(2, 3, 4, 8, 12);
  const Granularity groups = GENERATE(per_tensor(), per_channel(0), per_group(-1, 32));
  NdArray<float> x = normal_rows(3);
  if (GENERATE(false, true)) x.data()[5] = 200;
  for (const Scheme& scheme : {symmetric(qint(bits), groups), affine(quint(bits), groups)}) {
    if (method == std::string("tqt") && scheme.symmetry == Symmetry::affine) continue;
    INFO(method << " " << to_string(scheme));
    AnyQuantizer layer(scheme, method);
    layer.forward(x);
    CHECK(health(x, layer.qparams()).sqnr_db >
          health(x, dynamic_qparams(x, layer.scheme())).sqnr_db - 1);
  }
}

TEST_CASE("the start called paper is that of lsq_initialize") {
  const Scheme scheme = symmetric(qint8);
  const NdArray<float> x = normal_rows(4);
  double sum = 0;
  for (const double value : values_of(x)) sum += std::abs(value);
  AnyQuantizer layer(scheme, "lsq", "paper");
  layer.forward(x);
  CHECK_THAT(layer.qparams().scale()[0], WithinRel(2 * sum / 4096 / std::sqrt(127.0), 1e-6));
}

/// Adam on the squared error of a quantized weight. It returns the relative error at the end.
double fit(AnyQuantizer layer, NdArray<float> w, const NdArray<float>& target, float rate) {
  NdArray<float> dw(w.shape());
  NdArray<float> dy(w.shape());
  Context context;
  layer.forward(w);
  std::vector<Parameter> arrays = layer.parameters();
  const auto count = static_cast<std::size_t>(w.size());
  arrays.push_back({"w", {w.data(), count}, {dw.data(), count}});
  std::vector<Floats> means(arrays.size(), Floats(count));
  std::vector<Floats> squares = means;
  double error = 0;
  double whole = 0;
  for (int step = 1; step <= 200; ++step) {
    layer.forward(w, dy, context);
    error = whole = 0;
    for (std::size_t i = 0; i < count; ++i) {
      error += std::pow(dy.data()[i] -= target.data()[i], 2);
      whole += std::pow(target.data()[i], 2);
    }
    layer.zero_gradients();
    layer.backward(dy, w, context, dw);
    for (std::size_t k = 0; k < arrays.size(); ++k) {
      for (std::size_t i = 0; i < arrays[k].values.size(); ++i) {
        const float g = arrays[k].gradients[i];
        const double mean = (means[k][i] += 0.1F * (g - means[k][i])) / (1 - std::pow(0.9, step));
        const double square =
            (squares[k][i] += 0.001F * (g * g - squares[k][i])) / (1 - std::pow(0.999, step));
        arrays[k].values[i] -= static_cast<float>(rate * mean / (std::sqrt(square) + 1e-8));
      }
    }
  }
  return std::sqrt(error / whole);
}

TEST_CASE("a weight of zeros learns about as well as one that starts at its target") {
  const auto [method, text] = GENERATE(table<const char*, const char*>({{"lsq", "int4 channel"},
                                                                        {"lsq", "gguf:q4_0"},
                                                                        {"tqt", "int4 channel"},
                                                                        {"pact", "int4"},
                                                                        {"pact", "uint4 channel"},
                                                                        {"dsq", "int4 channel"},
                                                                        {"pareto", "int2 channel"},
                                                                        {"pareto", "int[-1,1]"}}));
  const float size = GENERATE(0.002F, 0.02F, 0.5F);
  INFO(method << " " << text << " " << size);
  const AnyQuantizer layer(parse_scheme(text), method);
  const NdArray<float> target = normal_rows(5, size);
  CHECK(fit(layer, NdArray<float>(target.shape()), target, size / 20) <
        1.5 * fit(layer, target, target, size / 20));
}

TEST_CASE("a group that started as zeros follows in training, after a load too, unless frozen") {
  const Scheme scheme = symmetric(qint8, per_channel(0));
  AnyQuantizer first(scheme, "pact");
  first.forward(NdArray<float>({2, 1}, Floats{0, 1}));
  AnyQuantizer layer(scheme, "pact");
  layer.load_state(first.state());
  const auto uppers_after = [&](float value) {
    layer.forward(NdArray<float>({2, 1}, Floats{value, value}));
    return Values{std::round(127.0 * layer.qparams().scale()[0]),
                  std::round(127.0 * layer.qparams().scale()[1])};
  };
  const double other = uppers_after(0)[1];
  CHECK(uppers_after(-5) == Values{5, other});
  CHECK(uppers_after(3) == Values{5, other});
  layer.eval();
  CHECK(uppers_after(9) == Values{5, other});
  layer.train();
  layer.freeze();
  CHECK(uppers_after(9) == Values{5, other});
}

TEST_CASE("a quantizer leaves a mask's infinities as they are, and an op does if asked") {
  const char* method = GENERATE("min_max", "moving_average", "mse", "dynamic", "lsq", "pact");
  const auto size = static_cast<std::size_t>(GENERATE(3, 64, 100003));
  Floats mask(size);
  for (std::size_t i = 1; i < size; i += i) mask[i] = -kInf;
  AnyQuantizer layer(affine(quint8), method);
  Floats y = mask;
  layer.forward(y, y);
  CHECK(y == mask);

  using Halves = std::vector<Eigen::bfloat16>;
  const Halves x{Eigen::bfloat16(7), Eigen::bfloat16(2.25F), Eigen::bfloat16(kInf)};
  Options keeping;
  keeping.keeps_infinities = true;
  CHECK(values_of(dynamic_fake_quant(x, symmetric(qint4), keeping).y) == Values{7, 2, kInf});
  CHECK(values_of(dynamic_fake_quant(x, symmetric(qint4)).y) == Values{7, 2, 7});
}

template <class Observer>
void merge_among(std::vector<Observer>& workers) {
  Buffer64 all;
  for (const Observer& worker : workers) {
    const Buffer64 own = to_buffer(worker);
    all.insert(all.end(), own.begin(), own.end());
  }
  for (Observer& worker : workers) merge_all_steps(worker, all);
}

TEST_CASE("what one merge gave the workers counts once in the next") {
  const Scheme scheme = symmetric(qint8);
  std::vector<HistogramObserver<>> counting(2, HistogramObserver<>(scheme));
  for (auto& worker : counting) worker.observe(Floats{1, 2, kNaN});
  merge_among(counting);
  merge_among(counting);
  CHECK(counting[0].histogram().total() == 4);
  CHECK(counting[0].non_finite_count() == 2);

  std::vector<HistogramObserver<>> other_node(2, HistogramObserver<>(scheme));
  other_node[0].observe(Floats{3});
  merge_among(other_node);
  std::vector<HistogramObserver<>> leaders{counting[0], other_node[0]};
  merge_among(leaders);
  CHECK(leaders[0].histogram().total() == 5);

  counting[1].observe(Floats{3});
  CHECK_MISUSE("would count twice", merge_among(counting));

  std::vector<MinMaxObserver> ranging(3, MinMaxObserver(scheme));
  for (int round = 1; round <= 3; ++round) {
    for (auto& worker : ranging) worker.observe(Floats{static_cast<float>(round), kNaN});
    ranging[0].observe(Floats{kNaN});
    merge_among(ranging);
    CHECK(ranging[2].non_finite_count() == 4 * round);
  }

  std::vector<QuantizerSet> sets(2);
  for (QuantizerSet& set : sets) set.add("x", {scheme, "mse"}).forward(Floats{1, 2});
  merge_among(sets);
  const State once = sets[0].state();
  merge_among(sets);
  CHECK(sets[0].state() == once);
}

TEST_CASE("a rule that earlier ones hide is refused") {
  QuantizerSet set;
  set.add("fc.weight", {});
  CHECK_REFUSED("'fc.*' never counts",
                set.apply({{"*.weight", symmetric(qint8)}, {"fc.*", symmetric(qint4)}}));
  CHECK(set["fc.weight"].is_float());
}

}  // namespace
}  // namespace fakequant::test
