// The learned quantizers as layers.
#include <numeric>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

/// One field of each of a quantizer's parameters, end to end.
Values joined(const std::vector<Parameter>& parameters, Span<float> Parameter::*field) {
  Values all;
  for (const Parameter& parameter : parameters) {
    all.insert(all.end(), (parameter.*field).begin(), (parameter.*field).end());
  }
  return all;
}

/// The gradients that the op of each quantizer gives, end to end.
Values joined(std::initializer_list<Floats> arrays) {
  Values all;
  for (const Floats& array : arrays) all.insert(all.end(), array.begin(), array.end());
  return all;
}

using Tensor = NdArray<float>;

Values op_gradients(LsqQuantizer& quantizer, const Tensor& dy, const Tensor& x) {
  const auto p = quantizer.parameters();
  const auto g = lsq_backward(dy, x, {quantizer.scheme(), p[0].values, p[1].values});
  return joined({g.scale, g.zero_point});
}

Values op_gradients(TqtQuantizer& quantizer, const Tensor& dy, const Tensor& x) {
  return joined(
      {tqt_backward(dy, x, {quantizer.scheme(), quantizer.parameters()[0].values}).log2_threshold});
}

Values op_gradients(PactQuantizer& quantizer, const Tensor& dy, const Tensor& x) {
  const auto p = quantizer.parameters();
  const auto g = pact_backward(dy, x, {quantizer.scheme(), p[1].values, p[0].values});
  return joined({g.upper, g.lower});
}

Values op_gradients(DsqQuantizer& quantizer, const Tensor& dy, const Tensor& x) {
  const auto p = quantizer.parameters();
  const auto g = dsq_backward(dy, x, {quantizer.scheme(), p[0].values, p[2].values, p[1].values});
  return joined({g.alpha, g.upper, g.lower});
}

/// Writes the gradient of half the mean squared error over y, and returns that error.
double squared_error(Tensor& y, const Tensor& x) {
  double sum = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const float error = y[i] - x[i];
    sum += error * error;
    y[i] = error / static_cast<float>(x.size());
  }
  return sum / static_cast<double>(x.size());
}

/// Moves each parameter by 0.01 against the sign of its gradient.
void descend(const std::vector<Parameter>& parameters) {
  for (const Parameter& parameter : parameters) {
    for (std::size_t i = 0; i < parameter.values.size(); ++i) {
      if (parameter.gradients[i] != 0)
        parameter.values[i] -= std::copysign(0.01F, parameter.gradients[i]);
    }
  }
}

TEMPLATE_TEST_CASE("a learned quantizer", "", LsqQuantizer, TqtQuantizer, PactQuantizer,
                   DsqQuantizer) {
  const Scheme scheme = affine(qint(3), per_channel(0));
  const Tensor x({2, 200}, Dice(12).normals(400));
  const Tensor dy({2, 200}, Dice(13).normals(400));
  TestType quantizer(scheme);
  Context context;

  SECTION("takes its parameters from the first forward in training, and deploys what it trains") {
    CHECK_MISUSE("no parameters before", quantizer.parameters());
    quantizer.eval();
    CHECK_MISUSE("no parameters before", quantizer.forward(x));
    quantizer.train();
    const Tensor y = quantizer.forward(x);
    CHECK(same_bits(values_of(y), values_of(dequantize(quantize(x, quantizer.qparams())))));
    const State before = quantizer.state();
    quantizer.forward(dy);
    CHECK_REFUSED("cannot become 3", quantizer.forward(Tensor({3, 200})));
    CHECK(quantizer.state() == before);
  }
  SECTION("adds up the gradients of its op, at the parameters of each forward") {
    quantizer.forward(x, context);
    Values want = op_gradients(quantizer, dy, x);
    quantizer.backward(dy, x, context, {});
    CHECK(joined(quantizer.parameters(), &Parameter::gradients) == want);
    const Span<float> values = quantizer.parameters()[0].values;
    for (float& value : values) value += 1;
    quantizer.backward(dy, x, context, {});
    for (double& gradient : want) gradient *= 2;
    CHECK(joined(quantizer.parameters(), &Parameter::gradients) == want);
    quantizer.zero_gradients();
    CHECK(joined(quantizer.parameters(), &Parameter::gradients) == Values(want.size()));
  }
  SECTION("passes x and dy through when it is switched off") {
    quantizer.set_quantizing(false);
    CHECK(values_of(quantizer.forward(x, context)) == values_of(x));
    CHECK(values_of(quantizer.backward(dy, x, context)) == values_of(dy));
  }
  SECTION("trains a range that starts far too narrow") {
    Tensor small = x;
    for (float& value : small) value /= 16;
    quantizer.initialize(small);
    double error = 0;
    for (int step = 0; step < 400; ++step) {
      Tensor y = quantizer.forward(x, context);
      error = squared_error(y, x);
      if (step == 0) CHECK(error > 0.5);
      quantizer.zero_gradients();
      quantizer.backward(y, x, context, {});
      descend(quantizer.parameters());
    }
    // The best uniform 8 levels leave a normal variable an error of 0.037; a step of 1, of 1 / 12.
    CHECK(error < 0.1);
  }
  SECTION("resumes from its state, and refuses one that does not fit") {
    quantizer.forward(x, context);
    quantizer.backward(dy, x, context, {});
    TestType resumed(scheme);
    resumed.initialize(dy);
    const std::vector<Parameter> held = resumed.parameters();
    resumed.load_state(quantizer.state());
    CHECK(joined(held, &Parameter::values) == joined(quantizer.parameters(), &Parameter::values));
    CHECK(joined(held, &Parameter::gradients) ==
          joined(quantizer.parameters(), &Parameter::gradients));

    State damaged = quantizer.state();
    damaged[held[0].name] = Floats{1, kNaN};
    CHECK_REFUSED("holds nan", resumed.load_state(damaged));
    CHECK_REFUSED("not that of a", resumed.load_state(weight_fake_quantize().state()));
    CHECK(resumed.state() == quantizer.state());
  }
}

TEST_CASE("a learned quantizer does not start from a batch with no finite value") {
  TqtQuantizer quantizer(symmetric(qint4));
  TqtQuantizer fresh = quantizer;
  Context context;
  const Floats odd{kNaN, kInf};
  CHECK(same_bits(values_of(quantizer.forward(odd, context)), values_of(odd)));
  CHECK(quantizer.backward(Floats{2, 3}, odd, context) == Floats{2, 3});
  CHECK_FALSE(quantizer.ready());
  const Floats x{0.3F, -2};
  CHECK(quantizer.forward(x) == fresh.forward(x));

  quantizer.parameters()[0].values[0] = kInf;
  CHECK_REFUSED("TqtQuantizer: ", quantizer.forward(x));
}

TEST_CASE("a symmetric scheme has no zero point or lower end to learn") {
  const auto names = [](auto quantizer) {
    quantizer.initialize(Floats{1});
    std::string all;
    for (const Parameter& parameter : quantizer.parameters())
      all += std::string(parameter.name) + " ";
    return all;
  };
  CHECK(names(LsqQuantizer(symmetric(float4_e2m1fn))) == "scale ");
  CHECK(names(LsqQuantizer(affine(quint4))) == "scale zero_point ");
  CHECK(names(PactQuantizer(symmetric(qint4))) == "upper ");
  CHECK(names(DsqQuantizer(symmetric(qint4))) == "alpha upper ");
}

TEST_CASE("a learned quantizer refuses bad settings, and parameters that have diverged") {
  CHECK_REFUSED("alpha must lie between 0 and 1", DsqQuantizer(affine(quint4), 1));
  CHECK_REFUSED("gradient scale must be finite", LsqQuantizer(affine(quint4), kNaN));
  LsqQuantizer quantizer(symmetric(qint4));
  Floats x{1.1F};
  quantizer.initialize(x);
  quantizer.parameters()[0].values[0] = kInf;
  CHECK_REFUSED("scales must be finite", quantizer.forward(x, x));
  CHECK(x == Floats{1.1F});
}

/// The relative squared error after Adam has trained zero weights, and their quantizer, toward
/// values of deviation 0.1.
template <class Quantizer>
double error_from_zero(Quantizer quantizer) {
  Floats target = Dice(21).normals(64);
  for (float& value : target) value *= 0.1F;
  Floats w(64);
  Floats error(64);
  Floats dw(64);
  Values mean(70);
  Values square(70);
  Context context;
  for (int step = 1; step <= 2000; ++step) {
    quantizer.forward(w, error, context);
    for (std::size_t i = 0; i < w.size(); ++i) error[i] -= target[i];
    quantizer.backward(error, w, context, dw);
    std::vector<Parameter> all = quantizer.parameters();
    all.push_back({"weights", w, dw});
    const double rate = 1e-3 * std::sqrt(1 - std::pow(0.999, step)) / (1 - std::pow(0.9, step));
    std::size_t at = 0;
    for (const Parameter& parameter : all) {
      for (std::size_t i = 0; i < parameter.values.size(); ++i, ++at) {
        const double gradient = parameter.gradients[i];
        mean[at] += 0.1 * (gradient - mean[at]);
        square[at] += 0.001 * (gradient * gradient - square[at]);
        parameter.values[i] -= static_cast<float>(rate * mean[at] / (std::sqrt(square[at]) + 1e-8));
      }
    }
    quantizer.zero_gradients();
  }
  return std::inner_product(error.begin(), error.end(), error.begin(), 0.0) /
         std::inner_product(target.begin(), target.end(), target.begin(), 0.0);
}

TEST_CASE("weights that start at zero can be trained") {
  CHECK(error_from_zero(TqtQuantizer(symmetric(qint8))) < 0.01);
  CHECK(error_from_zero(LsqQuantizer(affine(quint8))) < 0.01);
  CHECK(error_from_zero(PactQuantizer(affine(quint8))) < 0.01);
  CHECK(error_from_zero(DsqQuantizer(symmetric(qint8))) < 0.01);
}

TEST_CASE("a learned quantizer says why it has no parameters") {
  LsqQuantizer quantizer(symmetric(qint4));
  CHECK_MISUSE("neither has happened", quantizer.qparams());
  quantizer.set_quantizing(false);
  quantizer.forward(Floats{1});
  CHECK_MISUSE("quantizing is off", quantizer.qparams());
  quantizer.set_quantizing(true);
  quantizer.eval();
  CHECK_MISUSE("it is in evaluation", quantizer.forward(Floats{1}));
  quantizer.train();
  quantizer.forward(Floats{kNaN});
  CHECK_MISUSE("met no finite value", quantizer.qparams());
}

}  // namespace
}  // namespace fakequant::test
