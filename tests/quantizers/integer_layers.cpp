// Training through a runtime's integers. tests/deploy/integer.cpp compares the forwards with
// theirs.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include <fakequant/deploy/integer.hpp>
#include "support/given_quantizer.hpp"
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using Matrix = Eigen::MatrixXf;
using Array = Eigen::ArrayXXf;

const IntFormat kWeights{-127, 127};

IntegerRuntime micro() { return deploy::integer_runtime("tflite-micro"); }

/// Numbers in [-1, 1] that follow no pattern of the quantizers'.
Matrix scattered(Eigen::Index rows, Eigen::Index columns, float seed) {
  Matrix values(rows, columns);
  for (Eigen::Index i = 0; i < values.size(); ++i)
    values.data()[i] = std::sin(seed * static_cast<float>((i + 1) * (i + 2)));
  return values;
}

void check_near(const Matrix& got, const Matrix& want) {
  REQUIRE(want.norm() > 0);
  CHECK((got - want).norm() < 1e-5F * want.norm());
}

/// LSQ with the given step and zero point, and gradients that are not scaled.
LsqQuantizer lsq_with(float step, float zero_point) {
  LsqQuantizer quantizer(affine(qint8), 1.0);
  quantizer.initialize(Floats{1});
  quantizer.parameters()[0].values[0] = step;
  quantizer.parameters()[1].values[0] = zero_point;
  return quantizer;
}

TEST_CASE("A weight's codes need a type that holds them", "[integer]") {
  auto inputs = quantizer_with(QParams(affine(quint8), 1.0F, 0));
  const IntegerRuntime runtime = deploy::integer_runtime("onnxruntime");
  AnyQuantizer weights(runtime.weight_scheme(LayerKind::dense), "dynamic");
  Context input;
  const Matrix x = inputs.forward(Matrix(Matrix::Ones(1, 1)), input);
  Matrix levels = x;
  IntegerProduct layer("c", runtime, LayerKind::dense);
  layer.levels(x, input, weights, x, {}, levels, levels);
  Eigen::MatrixX<std::int8_t> signed_codes(1, 1);
  CHECK_REFUSED("c: the codes must be integers that hold [1,255], got int8",
                layer.weight_codes(signed_codes));
  Eigen::MatrixX<std::uint8_t> codes(1, 1);
  layer.weight_codes(codes);
  CHECK(codes(0, 0) == 255);
}

TEST_CASE("A product layer has the gradients of the real layer that it stands for", "[integer]") {
  const QParams input(affine(qint8), 0.25F, -5);
  const QParams weight_q(symmetric(kWeights, per_channel(0)), {0.031F, 0.019F, 0.05F});
  const Matrix x = fake_quant(Matrix(2 * scattered(400, 6, 0.7F)), input);
  const Matrix weight = 2.5F * scattered(3, 6, 1.3F);
  const Eigen::RowVectorXf bias = scattered(1, 3, 2.1F);
  const Matrix dy = scattered(400, 3, 0.3F);
  const float step = 0.047F;
  auto weights = quantizer_with(weight_q);
  LsqQuantizer outputs = lsq_with(step, -100);

  IntegerProduct layer("dense", micro(), LayerKind::dense, FusedActivation::relu6);
  Matrix x_levels = x;
  Matrix w_levels = weight;
  Matrix y = dy;
  Matrix d_sums = dy;
  Eigen::RowVectorXf d_bias(3);
  Matrix dx = Matrix::Ones(400, 6);
  Matrix d_weight = weight;
  layer.levels(x, context_with(input), weights, weight, bias, x_levels, w_levels);
  layer.forward(outputs, Matrix(x_levels * w_levels.transpose()), 1, y);
  layer.backward(outputs, dy, d_sums, d_bias);
  layer.levels_backward(Matrix(d_sums * w_levels), Matrix(d_sums.transpose() * x_levels), weights,
                        weight, add_to(dx), d_weight);

  const Matrix used = fake_quant(weight, weight_q);
  const Array real = (x * used.transpose()).rowwise() + fake_quant_bias(bias, input, weight_q).y;
  const Matrix passed = (real > 1e-4F && real < 6).select(dy, 0);
  check_near(d_bias, passed.colwise().sum());
  check_near(dx, (passed * used).array() + 1);
  check_near(d_weight, fake_quant_backward(Matrix(passed.transpose() * x), weight, weight_q));
  CHECK(layer.codes().qmin == -100);
  CHECK(layer.codes().qmax == 28);

  // The step's gradient is that of the runtime's codes, which are often not the nearest ones.
  const Array clamped = real.max(0).min(6);
  const Array nearest = fake_quant(clamped, layer.context().qparams());
  REQUIRE((nearest != y.array()).count() > 20);
  const auto slope = [&](const Array& values) {
    return (dy.array() * (values - clamped)).sum() / step;
  };
  const float got = outputs.parameters()[0].gradients[0];
  CHECK(std::abs(got - slope(y)) < 0.25F * std::abs(slope(nearest) - slope(y)));
}

TEST_CASE("A product layer takes sums of any exact type, and refuses the others", "[integer]") {
  const Context input = context_with(QParams(affine(qint8), 1.0F, -128));
  auto weights = quantizer_with(QParams(symmetric(kWeights), 1.0F));
  auto outputs = quantizer_with(QParams(affine(qint8), 0x1p18F));
  IntegerProduct layer("wide", micro(), LayerKind::dense);
  Floats y{-1};
  CHECK_MISUSE("wide: call levels() first", layer.forward(outputs, Floats{0}, 0, y));

  // 518 * 127 * 255 is just below 2^24. Negative weights cannot add to a positive sum.
  const auto prepare = [&](Eigen::Index positive) {
    Matrix weight = Matrix::Constant(1, 1000, -127);
    weight.leftCols(positive).setConstant(127);
    Eigen::MatrixXi levels(1, 1000);
    layer.levels(Matrix(weight * 0), input, weights, weight, Floats{0x1p19F}, levels, levels);
  };
  const auto output = [&](const AnyView& sums) {
    layer.forward(outputs, sums, 0, y);
    return y[0] / 0x1p18F;
  };
  prepare(518);
  CHECK(output(Floats{518 * 127 * 255}) == 66);
  CHECK_REFUSED("wide: 1 of the sums are not whole", output(Floats{0.5F}));
  CHECK_REFUSED("wide: 1 of the sums are not whole", output(Floats{kNaN}));
  CHECK_REFUSED("larger than the weight allows", output(Floats{0x1p24F}));
  CHECK_MISUSE("a forward that ran to its end", layer.backward(outputs, y, y));
  prepare(519);
  CHECK_REFUSED(
      "reach 16807815, and float is exact only to 2^24; multiply the levels as double, int32 or "
      "int64",
      output(Floats{0}));
  CHECK(output(std::vector<double>{-0x1p20}) == -2);
  std::vector<double> d_sums{1};
  layer.backward(outputs, Floats{3}, add_to(d_sums));
  CHECK(d_sums[0] == 4);
  CHECK(output(std::vector<std::int32_t>{-(1 << 20)}) == -2);
  CHECK(output(std::vector<std::int64_t>{-(1 << 20)}) == -2);
  CHECK_REFUSED("got int16", output(std::vector<std::int16_t>{0}));
  outputs.observer().q = QParams(affine(qint8), 0x1p-7F);
  CHECK_REFUSED("wide: in channel 0, tflite-micro overflows", output(std::vector<double>{0}));
}

TEST_CASE("A nearly dead channel keeps its bias", "[integer]") {
  const int bits = GENERATE(8, 16);
  const Context input = context_with(QParams(micro().activation_scheme(bits), 0x1p-13F));
  auto weights = weight_fake_quantize(kWeights);
  auto outputs = quantizer_with(QParams(micro().activation_scheme(bits), 0x1p-5F));
  const Matrix weight = (Matrix(2, 1) << 1e-9F, 127).finished();
  const Matrix x = Matrix::Constant(1, 1, 0x1p-7F);
  Matrix x_levels = x;
  Matrix w_levels = weight;
  Matrix y(1, 2);
  IntegerProduct layer("dead", micro(), LayerKind::dense);
  layer.levels(x, input, weights, weight, Floats{1.5F, 1}, x_levels, w_levels);
  layer.forward(outputs, Matrix(x_levels * w_levels.transpose()), 1, y);
  CHECK(values_of(y) == Values{1.5, 2});
  // The least scale is 2^-23, and 1.5 * 2^30 is the most steps that fit.
  CHECK(values_of(layer.weight_qparams().scale()) == Values{0x1p-17, 1});
  CHECK(values_of(layer.bias_codes()) == Values{0x1.8p30, 0x1p13});
  if (bits == 16) return;
  IntegerProduct strict("dead", micro(), LayerKind::dense, FusedActivation::none,
                        {per_channel(0), {}, false});
  CHECK_REFUSED("dead: in channel 0, a bias of",
                strict.levels(x, input, weights, weight, Floats{1.5F, 1}, x_levels, w_levels));
  CHECK_REFUSED("biases must be finite",
                layer.levels(x, input, weights, weight, Floats{kInf, 1}, x_levels, w_levels));
  CHECK_REFUSED("needs 2 biases, got 1",
                layer.levels(x, input, weights, weight, Floats{1}, x_levels, w_levels));
  CHECK_REFUSED("an input holds 1 NaNs",
                layer.levels(Matrix(x * kNaN), input, weights, weight, {}, x_levels, w_levels));
}

TEST_CASE("A scale is widened for the largest sum too", "[integer]") {
  auto weights = quantizer_with(QParams(symmetric(kWeights), 1.0F));
  IntegerProduct layer("long", micro(), LayerKind::dense);
  for (const int terms : {66311, 66312}) {
    Matrix weight = Matrix::Constant(1, terms, 127);
    Matrix x(1, 0);
    layer.levels(x, context_with(QParams(affine(qint8), 1.0F, -128)), weights, weight, {}, x,
                 weight);
    CHECK(layer.weight_qparams().scale()[0] == (terms == 66311 ? 1 : 2));
    CHECK(weight(0, 0) == (terms == 66311 ? 127 : 64));
  }
}

TEST_CASE("A transposed convolution in groups widens the channel that has the bias", "[integer]") {
  // Input i feeds the outputs 2i and 2i + 1, through 2 taps each.
  const NdArray<float> weight({2, 2, 2}, {127, 0, 254, 2, 0, 0, -508, 4});
  const Floats bias{3, 4, 1024, 8};
  const IntegerRuntime runtime(Requantization::single_rounding, Addition::float32,
                               Averaging::raw_codes);
  FakeQuantize weights(symmetric(kWeights, per_block({1, 1, 2})));
  IntegerProduct layer("up", runtime, LayerKind::transposed_conv);
  NdArray<int> levels(weight.shape());
  Floats x{1, 1};
  layer.levels(x, context_with(QParams(affine(qint8), 1.0F)), weights, weight, bias, x, levels);
  CHECK(values_of(levels) == Values{127, 0, 127, 1, 0, 0, -127, 1});
  CHECK(values_of(layer.weight_qparams().scale()) == Values{1, 2, 0x1p-20, 4});
  CHECK(values_of(layer.bias_codes()) == Values{3, 2, 0x1p30, 2});
}

TEST_CASE("A layer whose tensors are not all quantized computes in floats", "[integer]") {
  const QParams q(affine(qint8), 0.25F);
  const bool quantizes_input = GENERATE(false, true);
  const Matrix x = fake_quant(scattered(5, 4, 0.7F), q);
  const Matrix weight = scattered(2, 4, 1.3F);
  const Eigen::RowVectorXf bias = Eigen::RowVector2f(0.5, -0.25);
  const QParams weight_q(symmetric(kWeights), 0.125F);
  auto weights = quantizer_with(weight_q);
  auto outputs = quantizer_with(q);
  outputs.set_quantizing(false);
  IntegerProduct layer("plain", micro(), LayerKind::dense, FusedActivation::relu);
  Matrix x_levels = x;
  Matrix w_levels = weight;
  Matrix y(5, 2);
  layer.levels(x, quantizes_input ? context_with(q) : Context(), weights, weight, bias, x_levels,
               w_levels);
  layer.forward(outputs, Matrix(x_levels * w_levels.transpose()), 1, y);
  check_near(y, ((x * fake_quant(weight, weight_q).transpose()).rowwise() + bias).cwiseMax(0));
  CHECK_MISUSE("was not in integers", layer.codes());
}

TEST_CASE("An add and a multiply pass gradients where nothing was clipped", "[integer]") {
  const bool multiplies = GENERATE(false, true);
  const QParams q(affine(qint8), 0.125F, 3);
  const Context context = context_with(q);
  const Array a = fake_quant(Matrix(3 * scattered(9, 7, 0.7F)), q);
  const Array b = fake_quant(Matrix(3 * scattered(9, 7, 1.9F)), q);
  const Array dy = scattered(9, 7, 0.3F);
  auto outputs = quantizer_with(QParams(affine(qint8), 0x1p-6F));
  IntegerElementwise layer("pair", micro(), multiplies ? LayerKind::multiply : LayerKind::add,
                           FusedActivation::relu);
  Array y = a;
  Array da = a;
  Array db = Array::Ones(9, 7);
  layer.forward(outputs, a, context, b, context, y);
  layer.backward(outputs, dy, a, b, da, add_to(db));
  const Array real = multiplies ? Array(a * b) : Array(a + b);
  const Array passed = (real > 0 && real < 2).select(dy, 0);
  check_near(y, real.max(0).min(127.0F / 64));
  check_near(da, multiplies ? Array(passed * b) : passed);
  check_near(db, (multiplies ? Array(passed * a) : passed) + 1);
  CHECK_REFUSED("dy must have the shape of y", layer.backward(outputs, Floats(2), a, b, da, db));
  CHECK_REFUSED("from add to multiply, got conv",
                IntegerElementwise("pair", micro(), LayerKind::conv));
}

TEST_CASE("An average shares each gradient among its window", "[integer]") {
  const QParams q(affine(qint8), 0.5F);
  IntegerAverage pool("pool", micro(), LayerKind::average_pool, {{3}, {2}, {1}, {1}});
  Floats y(3);
  Floats dx(5);
  pool.forward(Floats{1, 1.5F, 2, -6, 0.5F}, context_with(q), y);
  CHECK(y == Floats{1.5F, -1, -3});
  CHECK(pool.context().qparams() == q);
  pool.backward(Floats{2, 30, 200}, dx);
  CHECK(dx == Floats{1, 11, 10, 110, 100});

  // The second mean is clipped, so its gradient goes to the step alone.
  IntegerAverage mean("mean", micro(), LayerKind::mean, {{1, 2, 1}});
  LsqQuantizer outputs = lsq_with(0.25F, 0);
  const Floats x{1, 2, 40, 50};
  Floats means(2);
  Floats d_rows(4);
  mean.forward(outputs, view(x.data(), {2, 2, 1}), context_with(q), means);
  CHECK(means == Floats{1.5F, 31.75F});
  mean.backward(outputs, Floats{4, 2}, view(d_rows.data(), {2, 2, 1}));
  CHECK(d_rows == Floats{2, 2, 0, 0});
  CHECK_MISUSE("needs the quantizer of its forward", mean.backward(means, d_rows));
  CHECK(outputs.parameters()[0].gradients[0] == 2 * 127);
}

}  // namespace
}  // namespace fakequant::test
