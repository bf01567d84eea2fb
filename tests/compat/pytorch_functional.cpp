#include "compat/pytorch_settings.hpp"
#include "fakequant/compat/pytorch.hpp"
#include "support/harness.hpp"
#include "support/records.hpp"

namespace fq = fakequant;
namespace pt = fq::compat::pytorch;
using namespace fq::test;
using Quantized = fq::QuantizedTensor<fq::NdArray<std::int32_t>>;

namespace {

constexpr const char* kOps[] = {"add", "add_relu", "mul", "cat", "add_scalar", "mul_scalar"};

struct Step {
  Array<float> a, b, dy;
  Array<float> y = like(dy);
  Array<float> da = like(a);
  Array<float> db = like(b);
};

template <class Functional>
void forward_and_backward(Functional& f, const std::string& op, const Case& c, Step& s) {
  const auto a = s.a.view();
  const auto b = s.b.view();
  const auto dy = s.dy.view();
  fq::Context context;
  if (op == "add") {
    f.add(a, b, s.y.view(), context);
    f.add_backward(dy, a, b, context, {s.da.view(), s.db.view()});
  } else if (op == "add_relu") {
    f.add_relu(a, b, s.y.view(), context);
    f.add_relu_backward(dy, a, b, context, {s.da.view(), s.db.view()});
  } else if (op == "mul") {
    f.mul(a, b, s.y.view(), context);
    f.mul_backward(dy, a, b, context, {s.da.view(), s.db.view()});
  } else if (op == "cat") {
    const auto dim = static_cast<int>(c.integer("dim"));
    f.cat({a, b}, dim, s.y.view(), context);
    f.cat_backward(dy, {a, b}, dim, context, {s.da.view(), s.db.view()});
  } else if (op == "add_scalar") {
    f.add_scalar(a, c.real("other"), s.y.view());
    f.add_scalar_backward(dy, s.da.view());
  } else {
    f.mul_scalar(a, c.real("other"), s.y.view());
    f.mul_scalar_backward(dy, c.real("other"), s.da.view());
  }
}

/// The gradient of a broadcast operand is a sum, with recorded magnitudes; any other is exact.
void check_gradient(const Case& c, const std::string& name, std::int64_t step,
                    const Array<float>& got) {
  const auto want = c.array<float>(name).step(step).values;
  if (c.has(name + "_terms")) {
    check_sums(got.values, want, c.array<float>(name + "_terms").step(step).values);
  } else {
    check_same_values(got.values, want);
  }
}

template <class Functional>
void replay_float(Functional& f, const std::string& op, const Case& c) {
  INFO(c.label());
  const auto a = c.array<float>("a");
  const auto b = c.has("b") ? c.array<float>("b") : a;
  for (std::int64_t step = 0; step < a.shape[0]; ++step) {
    Step s{a.step(step), b.step(step), c.array<float>("dy").step(step)};
    forward_and_backward(f, op, c, s);
    check_same_bits(s.y.values, c.array<float>("y").step(step).values);
    check_gradient(c, "da", step, s.da);
    if (c.has("b")) check_gradient(c, "db", step, s.db);
  }
}

Quantized quantized(const Case& c, const std::string& name) {
  const auto codes = c.array<std::int32_t>(name);
  return {{codes.shape, codes.values},
          {pt::scheme(pt::iinfo(dtype_named(c.text("dtype")))),
           {static_cast<float>(c.real(name + "_scale"))},
           {static_cast<float>(c.real(name + "_zero_point"))}}};
}

Quantized run_quantized(const pt::QFunctional& f, const std::string& op, const Case& c) {
  const Quantized a = quantized(c, "a");
  if (op == "add_scalar") return pt::QFunctional::add_scalar(a, c.real("other"));
  if (op == "mul_scalar") return pt::QFunctional::mul_scalar(a, c.real("other"));
  const Quantized b = quantized(c, "b");
  if (op == "cat") return f.cat(std::vector{a, b}, static_cast<int>(c.integer("dim")));
  if (op == "mul") return f.mul(a, b);
  return op == "add" ? f.add(a, b) : f.add_relu(a, b);
}

}  // namespace

TEST_CASE(
    "pytorch: FloatFunctional has PyTorch's values and gradients, and converts to its scale") {
  for_each_instruction_set([] {
    for (const std::string op : kOps) {
      for (const Case& c : cases("pytorch_functional", "float_" + op)) {
        pt::FloatFunctional f(pt::default_fake_quant());
        replay_float(f, op, c);
        if (c.has("other")) {
          CHECK(f.state() == pt::default_fake_quant().state());
        } else {
          const auto converted = pt::QFunctional::from_float(f);
          CHECK(converted.scale == c.real("scale"));
          CHECK(converted.zero_point == c.integer("zero_point"));
        }
      }
    }
  });
}

TEST_CASE("pytorch: FXFloatFunctional has PyTorch's values and gradients") {
  for_each_instruction_set([] {
    pt::FXFloatFunctional f;
    for (const std::string op : kOps) {
      for (const Case& c : cases("pytorch_functional", "fx_" + op)) replay_float(f, op, c);
    }
  });
}

TEST_CASE("pytorch: QFunctional has PyTorch's codes, scales and zero points") {
  for_each_instruction_set([] {
    for (const std::string op : kOps) {
      for (const Case& c : cases("pytorch_functional", "quantized_" + op)) {
        INFO(c.label());
        const Quantized want = quantized(c, "y");
        const Quantized got = run_quantized({c.real("y_scale"), c.integer("y_zero_point")}, op, c);
        CHECK(got.codes.shape() == want.codes.shape());
        check_same_bits(got.codes, want.codes);
        CHECK(got.qparams == want.qparams);
      }
    }
  });
}

TEST_CASE("pytorch: QFunctional keeps its scale and zero point in its state") {
  pt::QFunctional loaded;
  CHECK(loaded.scale == 1);
  CHECK(loaded.zero_point == 0);
  fq::State state = pt::QFunctional{0.25, 37}.state();
  loaded.load_state(state);
  state["scale"] = std::vector<float>{0};
  state["zero_point"] = std::vector<std::int64_t>{1};
  CHECK_THROWS_WITH(loaded.load_state(state), ContainsSubstring("positive"));
  CHECK(loaded.scale == 0.25);
  CHECK(loaded.zero_point == 37);
}
