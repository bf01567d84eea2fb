// The presets against the real runtimes, and what they refuse.
#include <cstdint>
#include <string>
#include <vector>

#include <fakequant/deploy/integer.hpp>
#include "support/given_quantizer.hpp"
#include "support/harness.hpp"
#include "support/records.hpp"

namespace fakequant::test {
namespace {

using deploy::integer_runtime;

template <class Enum>
Enum named(const std::string& name) {
  int value = 0;
  while (to_string(static_cast<Enum>(value)) != name) REQUIRE(++value < 10);
  return static_cast<Enum>(value);
}

IntegerRuntime runtime_of(const Case& c) {
  if (c.text("runtime") != "litert-optimized") return integer_runtime(c.text("runtime"));
  return {Requantization::double_rounding_half_up, Addition::single_rounding,
          Averaging::double_rounding_half_up};
}

QParams coding(const Case& c, const std::string& name) {
  const std::string type = c.text("dtype");
  const Format format = type == "int8" ? qint8 : type == "uint8" ? quint8 : qint16;
  return {affine(format), c.real(name + "_scale"), c.real(name + "_zero_point")};
}

NdArray<float> values(const Case& c, const std::string& name) {
  return dequantize(c.array<int>(name).view(), coding(c, name));
}

/// TensorFlow's SAME padding, before the first element.
std::int64_t padding_of(const Case& c, std::int64_t side, std::int64_t new_side) {
  return std::max<std::int64_t>((new_side - 1) * c.integer("stride") + c.integer("window") - side,
                                0);
}

/// A convolution of one square image, by its definition. A dense layer has a window of 1.
void convolve(const Case& c, const NdArray<int>& x, const NdArray<int>& w,
              NdArray<std::int64_t>& y) {
  const bool dense = x.shape().rank() == 2;
  const std::int64_t channels = w.shape()[0];
  const std::int64_t window = w.shape()[1];
  const std::int64_t depth = x.shape()[x.shape().rank() - 1];
  const std::int64_t side = x.shape()[dense ? 0 : 1];
  const std::int64_t new_side = y.shape()[dense ? 0 : 1];
  const std::int64_t before = padding_of(c, side, new_side) / 2;
  const std::int64_t stride = c.integer("stride");
  const std::int64_t inputs = w.shape()[3];
  for (std::int64_t i = 0; i < y.shape().elements(); ++i) {
    const std::int64_t channel = i % channels;
    for (std::int64_t k = 0; k < window * window * inputs; ++k) {
      const std::int64_t row = i / channels / new_side * stride - before + k / inputs / window;
      const std::int64_t column = i / channels % new_side * stride - before + k / inputs % window;
      if (row < 0 || row >= side || column < 0 || column >= side) continue;
      y.data()[i] += std::int64_t{w.data()[channel * window * window * inputs + k]} *
                     x.data()[(row * side + column) * depth + (inputs == 1 ? channel : k % inputs)];
    }
  }
}

TEST_CASE("A product layer gives each runtime's codes", "[integer]") {
  for (const Case& c : cases("integer", "product")) {
    INFO(c.label());
    const IntegerRuntime runtime = runtime_of(c);
    const auto kind = named<LayerKind>(c.text("kind"));
    const Floats scales = c.array<float>("weight_scale").values;
    Scheme scheme = runtime.weight_scheme(kind, static_cast<int>(c.integer("weight_bits")));
    if (scales.size() == 1) scheme.granularity = per_tensor();
    if (c.text("dtype") == "uint8" && !c.flag("unsigned")) scheme.format = IntFormat{-127, 127};
    const QParams q(scheme, scales);
    auto weight_quantizer = quantizer_with(q);
    auto output_quantizer = quantizer_with(coding(c, "y"));
    IntegerProduct layer("layer", runtime, kind, named<FusedActivation>(c.text("activation")),
                         {per_channel(0), static_cast<int>(c.integer("bias_bits"))});

    const NdArray<float> x = values(c, "x");
    const NdArray<float> weight = dequantize(c.array<int>("weight").view(), q);
    const NdArray<float> want = values(c, "y");
    NdArray<int> x_levels(x.shape());
    NdArray<int> weight_levels(weight.shape());
    NdArray<std::int64_t> sums(want.shape());
    layer.levels(x, context_with(coding(c, "x")), weight_quantizer, weight,
                 c.array<float>("bias").values, x_levels, weight_levels);
    check_same_values(layer.bias_codes(), c.array<double>("bias_codes").values);
    convolve(c, x_levels, weight_levels, sums);
    for_each_instruction_set([&] {
      NdArray<float> y(want.shape());
      layer.forward(output_quantizer, sums, -1, y);
      check_same_values(y, want);
    });
  }
}

TEST_CASE("An add or a multiply gives each runtime's codes", "[integer]") {
  for (const Case& c : cases("integer", "pair")) {
    INFO(c.label());
    IntegerElementwise layer("layer", runtime_of(c), named<LayerKind>(c.text("kind")),
                             named<FusedActivation>(c.text("activation")));
    auto quantizer = quantizer_with(coding(c, "y"));
    const NdArray<float> want = values(c, "y");
    for_each_instruction_set([&] {
      NdArray<float> y(want.shape());
      layer.forward(quantizer, values(c, "x"), context_with(coding(c, "x")), values(c, "x2"),
                    context_with(coding(c, "x2")), y);
      check_same_values(y, want);
    });
  }
}

TEST_CASE("A pooling or a mean gives each runtime's codes", "[integer]") {
  for (const Case& c : cases("integer", "average")) {
    INFO(c.label());
    const NdArray<float> x = values(c, "x");
    const NdArray<float> want = values(c, "y");
    const std::int64_t size = c.integer("window");
    const std::int64_t stride = c.integer("stride");
    const std::int64_t padding = padding_of(c, x.shape()[1], x.shape()[1] / stride);
    const std::int64_t before = padding / 2;
    IntegerAverage layer("layer", runtime_of(c), named<LayerKind>(c.text("kind")),
                         {{1, size, size, 1},
                          {1, stride, stride, 1},
                          {0, before, before, 0},
                          {0, padding - before, padding - before, 0}});
    auto quantizer = quantizer_with(coding(c, "y"));
    NdArray<float> y(want.shape());
    layer.forward(quantizer, x, context_with(coding(c, "x")), y);
    check_same_values(y, want);
    if (coding(c, "x") != coding(c, "y")) continue;
    NdArray<float> unscaled(want.shape());
    layer.forward(x, context_with(coding(c, "x")), unscaled);
    check_same_values(unscaled, want);
  }
}

TEST_CASE("A preset gives its runtime's schemes", "[integer]") {
  const IntegerRuntime micro = integer_runtime("tflite-micro");
  const IntegerRuntime onnx = integer_runtime("onnxruntime");
  CHECK(micro.activation_scheme() == affine(qint8));
  CHECK(micro.activation_scheme(16) == symmetric(qint16));
  CHECK(onnx.activation_scheme() == affine(quint8));
  CHECK(micro.weight_scheme(LayerKind::depthwise, 8, 3) ==
        symmetric(IntFormat{-127, 127}, per_channel(3)));
  CHECK(micro.weight_scheme(LayerKind::conv, 4) == symmetric(qint4, per_channel(0)));
  CHECK(micro.weight_scheme(LayerKind::dense, 4) == symmetric(qint4));
  CHECK(onnx.weight_scheme(LayerKind::conv) == symmetric(IntFormat{1, 255}, per_channel(0)));

  CHECK_REFUSED("'tflite' is none of tflite-micro, litert-reference", integer_runtime("tflite"));
  CHECK_REFUSED("no kernels for activations of 16 bits", onnx.activation_scheme(16));
  CHECK_REFUSED("no conv kernel for 8-bit activations, 4-bit weights",
                onnx.weight_scheme(LayerKind::conv, 4));
  CHECK_REFUSED("no depthwise kernel", micro.weight_scheme(LayerKind::depthwise, 4));
  CHECK_REFUSED("has no transposed_conv kernel", micro.weight_scheme(LayerKind::transposed_conv));
  CHECK_REFUSED("a convolution or a dense one, got add", micro.weight_scheme(LayerKind::add));
}

TEST_CASE("A preset names the layer that breaks a constraint, and the remedy", "[integer]") {
  const IntegerRuntime micro = integer_runtime("tflite-micro");
  const IntegerRuntime xnnpack = integer_runtime("xnnpack");
  const IntegerRuntime onnx = integer_runtime("onnxruntime");
  const QParams bytes(affine(qint8), 1.0F, 3);
  const QParams words(symmetric(qint16), 1.0F);
  const QParams weight(symmetric(IntFormat{-127, 127}), 1.0F);
  const auto conv = [&](const IntegerRuntime& runtime, const QParams& in, const QParams& w,
                        const QParams& out) {
    return rules_of(runtime).requantization("stem", LayerKind::conv, in, w, out, 9);
  };
  CHECK_REFUSED("stem: tflite-micro needs symmetric weights", conv(micro, bytes, bytes, bytes));
  CHECK_REFUSED("use its weight_scheme()",
                conv(micro, bytes, QParams(symmetric(qint8), 1.0F), bytes));
  CHECK_REFUSED("use its weight_scheme()",
                conv(micro, bytes, QParams(symmetric(quint8), 1.0F), bytes));
  CHECK_REFUSED("a zero point of 0 at 16 bits",
                conv(micro, QParams(affine(qint16), 1.0F, 1), weight, words));
  CHECK_REFUSED("one format for a layer's activations", conv(micro, bytes, weight, words));
  CHECK_REFUSED("16-bit activations, 4-bit weights",
                conv(micro, words, QParams(symmetric(qint4), 1.0F), words));
  CHECK_REFUSED("stem: onnxruntime has no conv kernel with int[-128,127]",
                conv(onnx, bytes, weight, bytes));
  CHECK_REFUSED("below 256", conv(xnnpack, bytes, weight, QParams(affine(qint8), 0x1p-8F)));
  CHECK(conv(xnnpack, bytes, weight, QParams(affine(qint8), 0x1.01p-8F)) ==
        Requantization::float32);
  CHECK_REFUSED("head: tflite-micro takes 4-bit weights in a dense layer only with one scale",
                rules_of(micro).requantization(
                    "head", LayerKind::dense, bytes,
                    QParams(symmetric(qint4, per_channel(0)), {1.0F, 2.0F}), bytes, 8));
  CHECK_REFUSED(
      "no dense kernel for 16-bit activations, 8-bit weights and a 32-bit bias",
      rules_of(micro).requantization("head", LayerKind::dense, words, weight, words, 8, 32));
  CHECK_REFUSED("skip: tflite-micro has no add kernel",
                rules_of(micro).addition("skip", words, words, words, 16));
  CHECK_REFUSED(
      "the last 1 of 17 elements",
      rules_of(xnnpack).addition("skip", bytes, bytes, QParams(affine(qint8), 2048.0F), 17));
  CHECK_REFUSED(
      "pool: xnnpack needs the same format, scale and zero point",
      rules_of(xnnpack).averaging("pool", LayerKind::average_pool, bytes,
                                  QParams(affine(qint8), 1.0F, 4), {1, 4, 4, 2}, {{1, 2, 2, 1}}));
  CHECK_REFUSED("a mean only over each whole image",
                rules_of(micro).averaging("mean", LayerKind::mean, bytes, bytes, {1, 4, 4, 2},
                                          {{1, 4, 4, 2}}));
  CHECK_REFUSED("join: onnxruntime needs the same", onnx.check_same_qparams("join", bytes, words));
}

TEST_CASE("ONNX Runtime's saturating pairs are refused by the weight's own levels", "[integer]") {
  auto quantizer = quantizer_with(QParams(symmetric(IntFormat{-127, 127}), 1.0F));
  const auto run = [&](const char* runtime, LayerKind kind, const Format& input, float level) {
    IntegerProduct layer("stem", integer_runtime(runtime), kind);
    Floats levels(2);
    layer.levels(Floats(2), context_with(QParams(affine(input), 1.0F)), quantizer, Floats{1, level},
                 {}, levels, levels);
    return levels[1];
  };
  CHECK_REFUSED("stem: without VNNI", run("onnxruntime", LayerKind::conv, quint8, -65));
  CHECK_REFUSED("stem: without VNNI", run("onnxruntime-qlinear", LayerKind::dense, quint8, 65));
  CHECK(run("onnxruntime", LayerKind::conv, quint8, -64) == -64);
  CHECK(run("onnxruntime", LayerKind::depthwise, quint8, 127) == 127);
  CHECK(run("onnxruntime-qlinear", LayerKind::conv, qint8, 127) == 127);
}

}  // namespace
}  // namespace fakequant::test
