#include "fakequant/functional/float_functional.hpp"

#include "fakequant/functional/qfunctional.hpp"
#include "fakequant/observers/min_max.hpp"
#include "fakequant/quantizers/learned.hpp"
#include "support/catch.hpp"

namespace fq = fakequant;
using Floats = std::vector<float>;
using Bytes = std::vector<std::uint8_t>;

namespace {

/// Frozen on the levels 0, 1, ..., 15.
fq::FloatFunctional<> whole_numbers() {
  fq::FloatFunctional f(fq::activation_fake_quantize(fq::quint4));
  f.quantizer().forward(Floats{0, 15});
  f.quantizer().eval();
  return f;
}

Floats noise(std::size_t count, unsigned seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) value = normal(engine);
  return values;
}

fq::QuantizedTensor<Bytes> calibrated(const Floats& x, const fq::Scheme& scheme) {
  fq::MinMaxObserver observer(scheme);
  observer.observe(x);
  return fq::quantize<std::uint8_t>(x, observer.qparams());
}

}  // namespace

TEST_CASE("FloatFunctional quantizes a result, and stops the gradient where it clipped") {
  auto f = whole_numbers();
  const Floats a{1.25F, 10, -3, -0.5F};
  const Floats b{2, 8, 1, 0.25F};
  const Floats dy{2, 3, 5, 7};
  Floats da(4);
  Floats db(4);
  fq::Context context;

  CHECK(f.add(a, b, context) == Floats{3, 15, 0, 0});
  f.add_backward(dy, a, b, context, {da, db});
  CHECK(da == Floats{2, 0, 0, 7});
  CHECK(db == da);

  CHECK(f.add_relu(a, b, context) == Floats{3, 15, 0, 0});
  f.add_relu_backward(dy, a, b, context, {da, {}});
  CHECK(da == Floats{2, 0, 0, 0});

  CHECK(f.mul(a, b, context) == Floats{2, 15, 0, 0});
  f.mul_backward(dy, a, b, context, {da, db});
  CHECK(da == Floats{4, 0, 0, 1.75F});
  CHECK(db == Floats{2.5F, 0, 0, -3.5F});

  CHECK(f.cat(std::vector{a, b}, 0, context) == Floats{1, 10, 0, 0, 2, 8, 1, 0});
  f.cat_backward(Floats{1, 2, 3, 4, 5, 6, 7, 8}, {a, b}, 0, context, {da, db});
  CHECK(da == Floats{1, 2, 0, 4});
  CHECK(db == Floats{5, 6, 7, 8});
}

TEST_CASE("FloatFunctional observes after the ReLU, and never a scalar op") {
  fq::FloatFunctional f(fq::activation_fake_quantize());
  CHECK(f.add_scalar(Floats{1, 2}, 0.25) == Floats{1.25F, 2.25F});
  CHECK(f.mul_scalar(Floats{1, 2}, -0.25) == Floats{-0.25F, -0.5F});
  CHECK_FALSE(f.quantizer().ready());
  fq::Context context;
  f.add_relu(Floats{-5, 1}, Floats{1, 2}, context);
  CHECK(f.quantizer().observer().lower()[0] == 0);
  CHECK(f.quantizer().observer().upper()[0] == 3);

  fq::FloatFunctional loaded(fq::activation_fake_quantize());
  loaded.load_state(f.state());
  CHECK(loaded.quantizer().qparams() == f.quantizer().qparams());
}

TEST_CASE("The functional ops take Eigen types in either order, and broadcast") {
  fq::PlainFunctional f;
  fq::Context context;
  const Eigen::ArrayXXf a = Eigen::ArrayXXf::NullaryExpr(
      5, 40, [](Eigen::Index i, Eigen::Index j) { return static_cast<float>(i - j); });
  const Eigen::Array<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor> dy = a + 3;
  const Eigen::ArrayXf gate = Eigen::ArrayXf::LinSpaced(40, 1, 40);
  CHECK((f.mul(a, gate, context) == a.rowwise() * gate.transpose()).all());
  CHECK((f.add(a, dy * 2, context) == a + dy * 2).all());

  Eigen::ArrayXXf da(5, 40);
  Eigen::ArrayXf dgate = Eigen::ArrayXf::Ones(40);
  f.mul_backward(dy, a, gate, context, {da, fq::add_to(dgate)});
  CHECK((da == dy.rowwise() * gate.transpose()).all());
  CHECK((dgate == 1 + (dy * a).colwise().sum().transpose()).all());

  Eigen::ArrayXXf joined(5, 43);
  f.cat({dy, a.leftCols(0), a.leftCols(3)}, -1, joined, context);
  CHECK((joined.leftCols(40) == dy).all());
  CHECK((joined.rightCols(3) == a.leftCols(3)).all());
}

TEST_CASE("The functional ops work in place, on one tensor twice, on 16 bits and on nothing") {
  auto f = whole_numbers();
  fq::Context context;
  Floats x{1, 2, 5};
  Floats dx(3);
  CHECK(f.mul(x, x, context) == Floats{1, 4, 15});
  f.mul_backward(Floats{1, 1, 1}, x, x, context, {dx, fq::add_to(dx)});
  CHECK(dx == Floats{2, 4, 0});
  f.add(x, x, x, context);
  CHECK(x == Floats{2, 4, 10});

  // In half precision 2.5 + 2^-11 is the tie 2.5.
  const std::vector<Eigen::half> narrow{Eigen::half(2.5F)};
  CHECK(f.add(narrow, Floats{0x1p-11F}, context)[0] == Eigen::half(2));

  Floats bias_gradient{9};
  CHECK(f.add(Floats{}, Floats{1}, context).empty());
  f.add_backward(Floats{}, Floats{}, Floats{1}, context, {{}, bias_gradient});
  CHECK(bias_gradient == Floats{0});
}

TEST_CASE("FloatFunctional trains a learned quantizer") {
  const Floats a = noise(50, 1);
  const Floats b = noise(50, 2);
  const Floats dy = noise(50, 3);
  fq::LsqQuantizer alone(fq::symmetric(fq::qint4));
  fq::FloatFunctional f(alone);
  fq::Context context;
  const Floats sum = fq::PlainFunctional().add(a, b, context);
  const Floats y = alone.forward(sum, context);
  const Floats want = alone.backward(dy, sum, context);
  Floats da(50);
  CHECK(f.add(a, b, context) == y);
  f.add_backward(dy, a, b, context, {da, {}});
  CHECK(da == want);
  CHECK(f.state() == alone.state());
}

TEST_CASE("The functional ops refuse bad arguments before they write") {
  auto f = whole_numbers();
  fq::Context context;
  Floats a{1, 2};
  const Floats three{1, 2, 3};
  Floats out{9, 9};
  Floats longer{9, 9, 9};
  CHECK_THROWS_WITH(f.add(a, three, out, context),
                    ContainsSubstring("cannot broadcast a 2 with a 3"));
  CHECK_THROWS_WITH(f.add(a, a, longer, context), ContainsSubstring("y must have the shape 2"));
  CHECK_THROWS_WITH(f.add(a, std::vector<double>{1, 2}, out, context),
                    ContainsSubstring("got double"));
  CHECK_THROWS_WITH(f.cat({a, fq::view(a.data(), {1, 2})}, 0, out, context),
                    ContainsSubstring("cannot join"));
  CHECK_THROWS_WITH(f.cat({a}, 1, out, context), ContainsSubstring("no axis 1"));
  CHECK_THROWS_WITH(f.cat(std::vector<Floats>{}, 0, context), ContainsSubstring("at least one"));
  CHECK_THROWS_AS(f.add_backward(a, a, a, context, {out, {}}), std::logic_error);
  f.mul(a, a, context);
  CHECK_THROWS_WITH(f.mul_backward(a, a, a, context, {out, longer}),
                    ContainsSubstring("must have the shape 2"));
  CHECK_THROWS_WITH(f.mul_backward(a, a, a, context, {out, out}), ContainsSubstring("add_to"));
  CHECK_THROWS_WITH(f.mul_backward(a, a, a, context, {out, a}),
                    ContainsSubstring("overlaps an operand"));
  CHECK_THROWS_WITH(f.cat_backward(a, {a}, 0, context, {out, out}),
                    ContainsSubstring("as many gradients"));

  fq::FloatFunctional untrained(fq::activation_fake_quantize());
  untrained.quantizer().eval();
  CHECK_THROWS_AS(untrained.add(a, a, out, context), std::logic_error);
  CHECK(out == Floats{9, 9});
}

TEST_CASE("QFunctional gives the codes of what FloatFunctional trained on") {
  const fq::Format format = GENERATE(fq::Format(fq::quint8), fq::Format(fq::quint4),
                                     fq::Format(fq::float8_e4m3fn), fq::Format(fq::nf4));
  fq::FloatFunctional trained(fq::activation_fake_quantize(format));
  const auto qa = calibrated(noise(301, 1), trained.quantizer().scheme());
  const auto qb = calibrated(noise(301, 2), fq::affine(fq::quint8));
  const Floats a = fq::dequantize(qa);
  const Floats b = fq::dequantize(qb);
  fq::Context context;
  trained.add(a, b, context);
  trained.quantizer().eval();

  const auto deployed = fq::QFunctional::from_float(trained);
  CHECK(fq::dequantize(deployed.add(qa, qb)) == trained.add(a, b, context));
  CHECK(fq::dequantize(deployed.add_relu(qa, qb)) == trained.add_relu(a, b, context));
  CHECK(fq::dequantize(deployed.mul(qa, qb)) == trained.mul(a, b, context));
  CHECK(fq::dequantize(deployed.cat(std::vector{qa, qb}, 0)) ==
        trained.cat(std::vector{a, b}, 0, context));
}

TEST_CASE("QFunctional's cat gives each element the noise of its place, and counts what clipped") {
  fq::Scheme scheme = fq::affine(fq::quint4);
  scheme.rounding = fq::Rounding::stochastic;
  const fq::QParams q(scheme, {0.2F}, {7});
  fq::Options options;
  options.noise = fq::Noise{1, 2, 3};
  const auto part = calibrated(noise(100, 1), fq::affine(fq::quint8));
  const Floats values = fq::dequantize(part);
  fq::Context context;
  const auto want = fq::quantize<std::uint8_t>(
      fq::PlainFunctional().cat(std::vector{values, values}, 0, context), q, options);
  const auto got = fq::QFunctional(q).cat(std::vector{part, part}, 0, options);
  CHECK(got.codes == want.codes);
  CHECK(got.counts.clipped == want.counts.clipped);
  CHECK(got.counts.clipped > 0);
}

TEST_CASE("QFunctional's scalar ops move the parameters") {
  using Q = fq::QFunctional;
  const fq::QuantizedTensor<std::vector<std::int8_t>> a{
      {-8, 0, 7}, fq::QParams(fq::symmetric(fq::qint4), {0.5F})};
  // 1.1 is snapped to two steps.
  CHECK(Q::add_scalar(a, 1.1).codes == a.codes);
  CHECK(fq::dequantize(Q::add_scalar(a, 1.1)) == Floats{-3, 1, 4.5F});
  // 7.5, 11.5 and 15 lie on a grid from 0 with twice the step.
  CHECK(fq::dequantize(Q::add_scalar(a, 11.5)) == Floats{8, 12, 15});
  CHECK(Q::mul_scalar(a, 3).qparams == fq::QParams(a.qparams.scheme(), {1.5F}));
  CHECK(fq::dequantize(Q::mul_scalar(a, -2)) == Floats{8, 0, -7});
  CHECK(fq::dequantize(Q::mul_scalar(a, 0)) == Floats{0, 0, 0});
  CHECK_THROWS_WITH(Q::add_scalar(a, std::nan("")), ContainsSubstring("finite"));
  CHECK_THROWS_WITH(Q::mul_scalar(a, 1e300), ContainsSubstring("beyond the normal floats"));
}

TEST_CASE("QFunctional saves its parameters, and refuses what it cannot compute") {
  const fq::Scheme scheme = fq::affine(fq::quint4);
  const fq::QFunctional saved(fq::QParams(scheme, {0.25F}, {3}));
  fq::QFunctional f(fq::QParams(scheme, {1}));
  f.load_state(saved.state());
  CHECK(f.qparams() == saved.qparams());
  fq::State damaged = saved.state();
  damaged["zero_point"] = Floats{16};
  CHECK_THROWS_WITH(f.load_state(damaged), ContainsSubstring("[0,15]"));
  CHECK(f.qparams() == saved.qparams());

  const fq::QParams channels(fq::affine(fq::quint4, fq::per_channel(0)), Floats{1, 2});
  const fq::QuantizedTensor<Bytes> good{{1, 2}, f.qparams()};
  const fq::QuantizedTensor<Bytes> too_high{{1, 16}, f.qparams()};
  const fq::QuantizedTensor<Bytes> per_channel{{1, 2}, channels};
  Bytes codes{9, 9, 9, 9};
  CHECK_THROWS_WITH(fq::QFunctional(channels), ContainsSubstring("one scale"));
  CHECK_THROWS_WITH(f.add(good, per_channel), ContainsSubstring("one scale"));
  CHECK_THROWS_WITH(f.cat(std::vector{good, too_high}, 0, codes), ContainsSubstring("got 16"));
  CHECK_THROWS_WITH(fq::QFunctional(fq::QParams(fq::symmetric(fq::qint8), {1})).mul(good, good),
                    ContainsSubstring("hold [-128,127]"));
  CHECK(codes == Bytes{9, 9, 9, 9});
}
