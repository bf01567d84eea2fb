// BitNet and ParetoQ: their starts, their half scales, and their way into TQ2_0.
#include <string>

#include <fakequant/deploy/gguf.hpp>
#include <fakequant/model.hpp>
#include "algorithms/data.hpp"

namespace fakequant::test {
namespace {

/// The values that llama.cpp would read.
Rows through_gguf(const Rows& w, const QParams& q) {
  CHECK(deploy::gguf::type_of(q.scheme()).name == std::string("TQ2_0"));
  const auto bytes = deploy::gguf::encode(quantize(w, q));
  return dequantize(deploy::gguf::decode(bytes, parse_scheme("gguf:tq2_0"), w.rows(), w.cols()));
}

TEST_CASE("the rule mean_abs takes each group's mean finite magnitude") {
  const Floats x{1, -3, kNaN, 0.5F, kInf, -kInf, 0, 0};
  const auto fitted = dynamic_fake_quant(x, parse_scheme("int[-1,1] group:2 mean_abs"));
  CHECK(values_of(fitted.qparams.scale()) == Values{2, 0.5, 0x1p-23, 0x1p-23});
  CHECK(same_bits(values_of(fitted.y), {0, -2, kNaN, 0.5, 0x1p-23, -0x1p-23, 0, 0}));
  CHECK(dynamic_qparams(Floats{0}, parse_scheme("bitnet")).scale()[0] == 1e-5F);
  CHECK(dynamic_qparams(Floats{3e38F, -3e38F}, parse_scheme("bitnet")).scale()[0] == 3e38F);
  CHECK_REFUSED("mean_abs is for symmetric", parse_scheme("uint2 mean_abs"));
  CHECK_REFUSED("cannot take the mean magnitudes", MinMaxObserver(parse_scheme("bitnet")));
}

TEST_CASE("BitNet with a half scale is written as TQ2_0, and with a float one is refused") {
  const Rows w = random_rows(3, 512);
  const auto trained = dynamic_fake_quant(w, parse_scheme("bitnet:half"));
  CHECK(trained.qparams.scale()[0] == static_cast<float>(Eigen::half(w.cwiseAbs().mean())));
  CHECK(through_gguf(w, trained.qparams) == trained.y);
  CHECK_REFUSED("not of the type that GGUF stores", deploy::gguf::type_of(parse_scheme("bitnet")));
}

TEST_CASE("ParetoQ starts at the largest magnitude, or at 1 bit at the mean") {
  const Floats x{1, -3, 0, 0};
  Floats alpha(2);
  for (const std::string format : {"int2", "int[-1,1]"}) {
    pareto_initialize(x, parse_scheme(format + " group:2"), alpha);
    CHECK(alpha == Floats{3, 1});
  }
  pareto_initialize(x, parse_scheme("codebook[2]{-1,1} group:2"), alpha);
  CHECK(alpha == Floats{2, 1});

  ParetoQuantizer layer(parse_scheme("int[-1,1]"));
  layer.initialize(QParams(parse_scheme("int[-1,1]"), 0.5F));
  CHECK(layer.parameters().at(0).values[0] == 0.75F);
  for (const char* text : {"int3", "uint2", "int2 affine", "int[-1,1] offset", "nf4"})
    CHECK_REFUSED("from 3 bits on, ParetoQ is lsq", ParetoQuantizer(parse_scheme(text)));
}

TEST_CASE("ParetoQ learns through half scales, saves, and is written as TQ2_0") {
  const Rows w = random_rows(3, 256);
  for (const char* text : {"int[-1,1] channel scale_type half", "gguf:tq2_0"}) {
    INFO(text);
    AnyQuantizer layer(parse_scheme(text), "pareto");
    Context context;
    for (int step = 0; step < 40; ++step) {
      const Rows gap = layer.forward(w, context) - w;
      layer.zero_gradients();
      layer.backward(gap, w, context);
      const Parameter alpha = layer.parameters().at(0);
      for (int i = 0; i < 3; ++i) alpha.values[i] -= 0.2F * alpha.gradients[i];
    }
    AnyQuantizer loaded(parse_scheme(text), "pareto");
    loaded.load_state(layer.state());
    const Rows y = loaded.forward(w);
    // The best three levels leave 0.19 of the variance of a normal.
    CHECK((y - w).squaredNorm() < 0.2F * w.squaredNorm());
    CHECK(through_gguf(w, loaded.qparams()) == y);
  }
}

}  // namespace
}  // namespace fakequant::test
