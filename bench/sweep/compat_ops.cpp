// The frameworks' ops, with eight bits. A backward is timed with its forward.
#include <fakequant/compat/megengine.hpp>
#include <fakequant/compat/mqbench.hpp>
#include <fakequant/compat/onnx.hpp>
#include <fakequant/compat/paddle.hpp>
#include <fakequant/compat/pytorch.hpp>
#include <fakequant/compat/tensorflow.hpp>

#include "op.hpp"

namespace sweep {
namespace {

using namespace fq::compat;

constexpr float kStep = 0.03F;
constexpr std::array<float, 1> kSteps{kStep};
constexpr std::array<float, 1> kZeroPoints{3};

template <class Layer, class Context = fq::Context>
void add_layer(Ops& ops, const char* name, Relative relative, const Layer& fresh) {
  ops.add(name, relative, kOnTensors, [fresh](const auto& s) {
    return [&s, layer = fresh, context = Context()]() mutable {
      layer.forward(s.x, s.y, context);
      layer.backward(s.dy, s.x, context, s.dx);
    };
  });
}

void add_pytorch(Ops& ops) {
  using namespace pytorch;
  ops.call("pytorch::per_tensor_affine", Relative::forward, kOnTensors,
           [](const auto& s) { fake_quantize_per_tensor_affine(s.x, kStep, 3, -128, 127); });
  ops.call("pytorch::cachemask_backward", Relative::ste_step, kOnTensors, [](const auto& s) {
    const auto y = fake_quantize_per_tensor_affine_cachemask(s.x, kStep, 3, -128, 127);
    fake_quantize_per_tensor_affine_cachemask_backward(s.dy, y.mask);
  });
  ops.add("pytorch::per_channel_affine(float)", Relative::forward, kOnTensors, [](const auto& s) {
    return [&s, scale = s.for_channels(kStep), zero_point = s.for_channels(2.5F)] {
      fake_quantize_per_channel_affine(s.x, scale, zero_point, 0, -128, 127);
    };
  });
  ops.call("pytorch::learnable_backward", Relative::lsq_step, kOnTensors, [](const auto& s) {
    fake_quantize_learnable_per_tensor_affine(s.x, kSteps, kZeroPoints, -128, 127);
    fake_quantize_learnable_per_tensor_affine_backward(s.dy, s.x, kSteps, kZeroPoints, -128, 127);
  });
  ops.call("pytorch::quantize_per_tensor", Relative::forward, kOnTensors,
           [](const auto& s) { quantize_per_tensor<DType::qint8>(s.x, kStep, 3); });
  add_layer(ops, "pytorch::FakeQuantize", Relative::ste_step, default_fake_quant());
  add_layer(ops, "pytorch::embedding_fake_quant", Relative::ste_step,
            default_embedding_fake_quant());
  add_layer(ops, "pytorch::FusedMovingAvgObsFakeQuantize", Relative::ste_step,
            default_fused_per_channel_wt_fake_quant());
  ops.add("pytorch::HistogramObserver", Relative::histogram, kOnTensors, [](const auto& s) {
    return [&s, observer = HistogramObserver()]() mutable { observer.observe(s.x); };
  });
}

void add_megengine(Ops& ops) {
  using namespace megengine;
  ops.call("megengine::round", Relative::forward, kOnTensors,
           [](const auto& s) { round(s.x, s.y); });
  const QParams q = create_qparams(QuantMode::asymmetric, "quint8", kStep, 128.0F);
  ops.call("megengine::fake_quant_tensor", Relative::forward, kOnTensors,
           [q](const auto& s) { fake_quant_tensor(s.x, q, s.y); });
  ops.call("megengine::fake_quant_tensor_backward", Relative::ste_step, kOnTensors,
           [q](const auto& s) {
             fake_quant_tensor(s.x, q, s.y);
             fake_quant_tensor_backward(s.dy, s.x, q, s.dx);
           });
  ops.call("megengine::tqt_backward", Relative::lsq_step, kOnTensors, [](const auto& s) {
    std::array<float, 1> exponent{-5};
    std::array<float, 1> gradient{};
    tqt_forward(-128, 127, s.x, exponent, s.y);
    tqt_backward(-128, 127, s.dy, s.x, exponent, {s.dx, gradient});
  });
  ops.call("megengine::lsq_backward", Relative::lsq_step, kOnTensors, [](const auto& s) {
    std::array<float, 1> gradient{};
    lsq_forward(-128, 127, s.x, kSteps, kZeroPoints, s.y);
    lsq_backward(-128, 127, s.dy, s.x, kSteps, kZeroPoints, 1, {s.dx, gradient});
  });
}

void add_mqbench(Ops& ops) {
  using namespace mqbench;
  add_layer(ops, "mqbench::DSQFakeQuantize", Relative::lsq_step,
            DSQFakeQuantize<EMAMinMaxObserver>(EMAMinMaxObserver()));
  add_layer<PACTFakeQuantize, PactContext>(ops, "mqbench::PACTFakeQuantize", Relative::lsq_step,
                                           PACTFakeQuantize());
}

void add_paddle(Ops& ops) {
  using namespace paddle;
  ops.call("paddle::abs_max", Relative::forward, kOnTensors,
           [](const auto& s) { fake_quantize_dequantize_abs_max(s.x, s.y, fq::AnyOutput()); });
  ops.call("paddle::channel_wise_abs_max", Relative::forward, kOnTensors, [](const auto& s) {
    fake_channel_wise_quantize_dequantize_abs_max(s.x, s.y, fq::AnyOutput());
  });
  ops.add("paddle::range_abs_max", Relative::forward, kOnTensors, [](const auto& s) {
    return [&s, window = Window()]() mutable { fake_quantize_range_abs_max(s.x, window, s.y); };
  });
  ops.add("paddle::quantize_linear", Relative::forward, kOnTensors, [](const auto& s) {
    return [&s, scale = s.for_channels(4)] { quantize_linear(s.x, scale, s.y); };
  });
  ops.add("paddle::dequantize_linear", Relative::forward, kOnTensors, [](const auto& s) {
    return [&s, scale = s.for_channels(4)] { dequantize_linear(s.x, scale, s.y); };
  });
}

void add_tensorflow(Ops& ops) {
  using namespace tensorflow;
  ops.call("tensorflow::min_max_args", Relative::forward, kOnTensors,
           [](const auto& s) { fake_quant_with_min_max_args(s.x, -3, 3, s.y); });
  ops.call("tensorflow::min_max_vars", Relative::forward, kOnTensors,
           [](const auto& s) { fake_quant_with_min_max_vars(s.x, -3, 3, s.y); });
  ops.add("tensorflow::per_channel_gradient", Relative::lsq_step, kOnTensors, [](const auto& s) {
    const int last = s.x.shape().rank() - 1;
    return [&s, low = s.for_channels(-3, last), high = s.for_channels(3, last),
            gradient = s.for_channels(0, last)]() mutable {
      fake_quant_with_min_max_vars_per_channel(s.x, low, high, s.y);
      fake_quant_with_min_max_vars_per_channel_gradient(s.dy, s.x, low, high, {s.dx, gradient});
    };
  });
}

template <class Scale>
void add_onnx(Ops& ops, const char* name) {
  ops.call(name, Relative::forward, kOnTensors, [](const auto& s) {
    const std::array scale{Scale(kStep)};
    const std::array<std::int8_t, 1> zero_point{3};
    onnx::quantize_linear(s.x, scale, zero_point, s.template as<std::int8_t>(s.y, s.y));
  });
}

}  // namespace

void add_compat_ops(Ops& ops) {
  add_pytorch(ops);
  add_megengine(ops);
  add_mqbench(ops);
  add_paddle(ops);
  add_tensorflow(ops);
  add_onnx<float>(ops, "onnx::quantize_linear");
  add_onnx<Eigen::half>(ops, "onnx::quantize_linear(half scale)");
}

}  // namespace sweep
