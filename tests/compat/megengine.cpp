#include "fakequant/compat/megengine.hpp"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <sstream>
#include <string>
#include <vector>

#include <fakequant/fakequant.hpp>
#include "support/records.hpp"

namespace fakequant::test {
namespace {

namespace mge = compat::megengine;
using Floats = std::vector<float>;
using mge::QuantMode;

mge::Parameter parameter(const Case& c, const std::string& name) {
  const Array<float> array = c.array<float>(name);
  return array.view();
}

mge::QParams qparams_of(const Case& c, const std::string& prefix = "") {
  const bool symmetric = c.text(prefix + "mode") == "symmetric";
  return mge::create_qparams(symmetric ? QuantMode::symmetric : QuantMode::asymmetric,
                             c.text(prefix + "dtype"), parameter(c, prefix + "scale"),
                             c.has("zero_point") ? parameter(c, "zero_point") : mge::Parameter());
}

/// MegEngine's kernels read subnormals as zero, and ours do not.
Array<float> flushed_input(const Case& c) {
  Array<float> x = c.array<float>("x");
  for (float& value : x.values) value = std::isnormal(value) ? value : std::copysign(0.0F, value);
  return x;
}

TEST_CASE("MegEngine's types are those of its table", "[megengine]") {
  for (const Case& c : cases("megengine", "dtype_meta")) {
    INFO(c.label());
    const mge::QuantDtypeMeta meta = mge::quant_dtype(c.text("name"));
    CHECK(meta == mge::QuantDtypeMeta{c.text("name"), c.text("cname"), c.text("np_dtype_str"),
                                      c.integer("qmin"), c.integer("qmax")});
    CHECK(meta.is_unsigned() == c.flag("is_unsigned"));
  }
  CHECK_THROWS_WITH(mge::quant_dtype("int8"), ContainsSubstring("qint32; got 'int8'"));
}

TEST_CASE("MegEngine's get_quantized_dtype exports and refuses as it does there", "[megengine]") {
  for (const Case& c : cases("megengine", "get_quantized_dtype")) {
    INFO(c.label());
    mge::QParams q = mge::create_qparams(QuantMode::symmetric, c.text("dtype"), 0.25F);
    if (c.has("zero_point")) q.zero_point = static_cast<float>(c.real("zero_point"));
    if (c.flag("refused")) {
      CHECK_THROWS_AS(mge::get_quantized_dtype(q), std::invalid_argument);
      continue;
    }
    const mge::QuantizedDtype dtype = mge::get_quantized_dtype(q);
    CHECK(dtype.name == c.text("out_name"));
    CHECK(dtype.np_dtype_str == c.text("out_storage"));
    CHECK(dtype.scale == c.real("out_scale"));
    CHECK(dtype.zero_point.value_or(-99) ==
          (c.has("out_zero_point") ? c.integer("out_zero_point") : -99));
  }
  CHECK_THROWS_WITH(
      mge::get_quantized_dtype(mge::create_qparams(QuantMode::asymmetric, "quint8", 1, 2.5F)),
      ContainsSubstring("integer"));
}

TEST_CASE("MegEngine's QParams compare, update and print", "[megengine]") {
  const mge::QParams full =
      mge::create_qparams(QuantMode::asymmetric, "quint8", Floats{0.5F, 2}, 3);
  mge::QParams q = mge::create_qparams();
  CHECK(to_string(q) == "QParams(mode=symmetric, dtype_meta=None, scale=None, zero_point=None)");
  CHECK(q != full);
  q.update(full);
  CHECK(q == full);
  q.zero_point = 4;
  CHECK(q != full);

  const mge::LSQParams lsq{full, 0.25F};
  mge::LSQParams other{full};
  CHECK(other != lsq);
  CHECK(other != full);
  other.update(lsq);
  CHECK(other == lsq);
  q.update(lsq);
  CHECK(q == full);
  std::ostringstream printed;
  printed << lsq;
  CHECK(
      printed.str() ==
      "QParams(mode=asymmetric, dtype_meta=quint8, scale=[0.5, 2], zero_point=3, grad_scale=0.25)");
}

TEST_CASE("MegEngine's Round gives its bits", "[megengine]") {
  for (const Case& c : cases("megengine", "round")) {
    Floats x = c.array<float>("x").values;
    check_same_bits(mge::round(x), c.array<float>("y").values);
    mge::round(x, x);
    check_same_bits(x, c.array<float>("y").values);
    mge::round_backward(c.array<float>("dy").values, x);
    check_same_bits(x, c.array<float>("dx").values);
  }
}

TEST_CASE("MegEngine's fake_quant_tensor gives its bits", "[megengine]") {
  for (const Case& c : cases("megengine", "fake_quant_tensor")) {
    INFO(c.label());
    const Array<float> x = c.array<float>("x");
    const Array<float> dy = c.array<float>("dy");
    const mge::QParams q = qparams_of(c);
    check_same_bits(mge::fake_quant_tensor(x.view(), q), c.array<float>("y").values);
    check_same_bits(mge::fake_quant_tensor_backward(dy.view(), x.view(), q),
                    c.array<float>("dx").values);
  }
}

TEST_CASE("MegEngine's fake_quant_bias gives its bits, and so does the main API's", "[megengine]") {
  for (const Case& c : cases("megengine", "fake_quant_bias")) {
    INFO(c.label());
    const Floats bias = c.array<float>("bias").values;
    const auto got = mge::fake_quant_bias(bias, qparams_of(c, "x_"), qparams_of(c, "w_"));
    check_same_bits(got.bias, c.array<float>("y").values);
    REQUIRE(got.qparams.has_value() == c.has("scale"));
    if (!got.qparams) continue;
    CHECK(*got.qparams ==
          mge::create_qparams(QuantMode::symmetric, c.text("dtype"), parameter(c, "scale")));

    const Floats scales = c.array<float>("w_scale").values;
    Scheme scheme = symmetric(qint8, scales.size() == 1 ? per_tensor() : per_channel(0));
    scheme.rounding = Rounding::half_away;
    const QParams input(symmetric(qint8), c.array<float>("x_scale").values);
    check_same_bits(fake_quant_bias(bias, input, QParams(scheme, scales)).y, got.bias);
  }
}

TEST_CASE("MegEngine's TQT gives its bits", "[megengine]") {
  for (const Case& c : cases("megengine", "tqt")) {
    INFO(c.label());
    const Array<float> x = c.array<float>("x");
    const Array<float> dy = c.array<float>("dy");
    const Array<float> scale = c.array<float>("scale");
    const std::int64_t qmin = c.integer("qmin");
    const std::int64_t qmax = c.integer("qmax");
    check_same_bits(mge::tqt_forward(qmin, qmax, x.view(), scale.view()),
                    c.array<float>("y").values);
    const auto got = mge::tqt_backward(qmin, qmax, dy.view(), x.view(), scale.view());
    check_same_values(got.inp, c.array<float>("dx").values);
    check_sums(got.scale, c.array<float>("dscale").values, c.array<float>("magnitude").values);
  }
}

TEST_CASE("MegEngine's LSQ gives its bits, and the step gradient of its own forward",
          "[megengine]") {
  for (const Case& c : cases("megengine", "lsq")) {
    INFO(c.label());
    const Array<float> x = flushed_input(c);
    const Array<float> dy = c.array<float>("dy");
    const Array<float> step = c.array<float>("scale");
    const Array<float> zero_point = c.array<float>("zero_point");
    const std::int64_t qmin = c.integer("qmin");
    const std::int64_t qmax = c.integer("qmax");
    const double factor = c.real("scale_grad");
    check_same_bits(mge::lsq_forward(qmin, qmax, x.view(), step.view(), zero_point.view()),
                    c.array<float>("y").values);
    const auto got =
        mge::lsq_backward(qmin, qmax, dy.view(), x.view(), step.view(), zero_point.view(), factor);
    check_same_values(got.inp, c.array<float>("dx").values);

    // A clipped value is (end - z) * s, but MegEngine differentiates end * s.
    std::vector<double> want = c.array<double>("dscale").values;
    std::vector<double> magnitude = c.array<double>("magnitude").values;
    for (std::size_t i = 0; i < want.size(); ++i) {
      want[i] -= zero_point.values[i] * factor * c.array<double>("clipped_dy").values[i];
      magnitude[i] +=
          std::abs(zero_point.values[i]) * factor * c.array<double>("clipped_magnitude").values[i];
    }
    check_sums(got.scale, want, magnitude);
  }
}

TEST_CASE("MegEngine's ops fill the caller's buffers, and broadcast one zero point",
          "[megengine]") {
  const Floats x{2.5F, 100};
  const Floats dy{1, 2};
  const Floats steps{1, 2};
  const mge::QParams q = mge::create_qparams(QuantMode::asymmetric, "quint4", steps, 3);
  Floats out(2);
  mge::fake_quant_tensor(x, q, out);
  CHECK(out == Floats{3, 24});
  mge::fake_quant_tensor_backward(dy, x, q, out);
  CHECK(out == Floats{1, 0});
  mge::lsq_forward(0, 15, x, steps, Floats{3}, out);
  CHECK(out == Floats{3, 24});
  mge::lsq_backward(0, 15, dy, x, steps, Floats{3}, 2, {{}, add_to(out)});
  CHECK(out == Floats{3 + 1, 24 + 48});
  mge::tqt_forward(-8, 7, x, Floats{0, 1}, out);
  CHECK(out == Floats{3, 14});
  mge::tqt_backward(-8, 7, dy, x, Floats{0, 1}, {out});
  CHECK(out == Floats{1, 0});
  CHECK(mge::fake_quant_tensor(Floats{}, mge::create_qparams(QuantMode::symmetric, "qint8", 1))
            .empty());
}

TEST_CASE("MegEngine's ops refuse bad parameters", "[megengine]") {
  const Floats x{1, 2, 3};
  CHECK_THROWS_WITH(
      mge::fake_quant_tensor(x, mge::create_qparams(QuantMode::asymmetric, "quint8", 1)),
      ContainsSubstring("zero_point=None"));
  CHECK_THROWS_WITH(
      mge::fake_quant_tensor(x, mge::create_qparams(QuantMode::symmetric, "qint8", 0)),
      ContainsSubstring("positive"));
  CHECK_THROWS_WITH(mge::tqt_forward(-8, 7, x, Floats{1, 2}),
                    ContainsSubstring("a 2 scale cannot be broadcast to 3"));
  CHECK_THROWS_WITH(mge::lsq_forward(-8, 7, x, Floats{1}, x),
                    ContainsSubstring("zero point cannot be broadcast"));
  CHECK_THROWS_WITH(mge::lsq_forward(7, -8, x, Floats{1}), ContainsSubstring("qmin < qmax"));
}

}  // namespace
}  // namespace fakequant::test
