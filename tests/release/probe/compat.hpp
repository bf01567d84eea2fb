// The ops of compat/. Its observers and quantizers are in subjects.hpp.
#pragma once

#include <cstdint>
#include <fakequant/compat/megengine.hpp>
#include <fakequant/compat/mqbench.hpp>
#include <fakequant/compat/onnx.hpp>
#include <fakequant/compat/paddle.hpp>
#include <fakequant/compat/pytorch.hpp>
#include <fakequant/compat/tensorflow.hpp>
#include <string>
#include <utility>
#include <vector>

#include "schemes.hpp"

namespace probe {

inline const std::vector<std::int32_t> kZeroPoints{7, 8, 3};

/// A scale for each channel, for a 4-bit format.
inline Floats channel_scales(const Sample& sample) {
  return around(step_for(sample.magnitude, 15), 3);
}

/// Each op of a framework, under one format and variant. `run` gets the op's name first.
template <class Run>
void on_ops(const std::string& framework, const std::vector<std::string>& ops,
            const std::string& name, const Run& run) {
  for (const std::string& op : ops) {
    on_samples(framework + "." + op + "/" + name,
               [&](Digest& add, const Sample& s, auto& x, auto& dy) { run(op, add, s, x, dy); });
  }
}

inline void pytorch_ops() {
  namespace pt = fq::compat::pytorch;
  const auto run = [](const std::string& op, Digest& add, const Sample& s, auto& x, auto& dy) {
    const Floats scale = channel_scales(s);
    const Floats fractional{7.5F, 8, 2.25F};
    if (op == "per_tensor") {
      const auto y = pt::fake_quantize_per_tensor_affine_cachemask(x, scale[0], 7, 0, 15);
      add(pt::fake_quantize_per_tensor_affine(x, scale[0], 7, 0, 15), y.output, y.mask,
          pt::fake_quantize_per_tensor_affine_cachemask_backward(dy, y.mask));
    } else if (op == "per_channel" || op == "per_channel_float_zero_point") {
      const fq::AnyView z = op == "per_channel" ? fq::AnyView(kZeroPoints) : fractional;
      const auto y = pt::fake_quantize_per_channel_affine_cachemask(x, scale, z, 0, 0, 15);
      add(pt::fake_quantize_per_channel_affine(x, scale, z, 0, 0, 15), y.output, y.mask,
          pt::fake_quantize_per_channel_affine_cachemask_backward(dy, y.mask));
    } else if (op == "learnable_per_tensor") {
      const Floats one{scale[0]};
      const Floats z{6.5F};
      const auto back =
          pt::fake_quantize_learnable_per_tensor_affine_backward(dy, x, one, z, 0, 15, 0.3);
      add(pt::fake_quantize_learnable_per_tensor_affine(x, one, z, 0, 15), back.x, back.scale,
          back.zero_point);
    } else if (op == "learnable_per_channel") {
      const auto back = pt::fake_quantize_learnable_per_channel_affine_backward(
          dy, x, scale, fractional, 0, 0, 15);
      add(pt::fake_quantize_learnable_per_channel_affine(x, scale, fractional, 0, 0, 15), back.x,
          back.scale, back.zero_point);
    } else if (op == "quantize") {
      const auto codes = pt::quantize_per_channel<pt::DType::qint8>(x, scale, kZeroPoints, 0);
      add(pt::quantize_per_tensor<pt::DType::quint8>(x, scale[0], 7), codes, pt::dequantize(codes));
    } else {
      Floats least(3, 0);
      Floats most = scale;
      Floats step(3, 1);
      std::vector<std::int32_t> z(3);
      const auto y = pt::fused_moving_avg_obs_fake_quant(x, true, true, least, most, step, z, 0.3,
                                                         0, 15, 0, true, op == "fused_symmetric");
      add(y.output, y.mask, least, most, step, z);
    }
  };
  on_ops("pytorch",
         {"per_tensor", "per_channel", "per_channel_float_zero_point", "learnable_per_tensor",
          "learnable_per_channel", "quantize", "fused", "fused_symmetric"},
         "int:quint4/plain", run);
}

inline void mqbench_ops() {
  namespace mq = fq::compat::mqbench;
  on_samples("mqbench.dsq/int:quint4/plain", [](Digest& add, const Sample& s, auto& x, auto& dy) {
    const Floats scale = channel_scales(s);
    add(mq::dsq_function_per_tensor(x, scale[0], 7, 0, 15, 0.4),
        mq::dsq_function_per_tensor_backward(dy, x, scale[0], 7, 0, 15, 0.4),
        mq::dsq_function_per_channel(x, scale, kZeroPoints, 0, 15, 0, 0.2),
        mq::dsq_function_per_channel_backward(dy, x, scale, kZeroPoints, 0, 15, 0, 0.2));
  });
}

inline void paddle_ops(const std::string& variant, fq::compat::paddle::RoundType round_type) {
  namespace pd = fq::compat::paddle;
  const pd::Attributes with{4, round_type, 0, false, 0.9F, 2};
  const auto run = [&](const std::string& op, Digest& add, const Sample& s, auto& x, auto& dy) {
    if (op == "abs_max") {
      for (const auto& result :
           {pd::fake_quantize_abs_max(x, with), pd::fake_quantize_dequantize_abs_max(x, with),
            pd::fake_channel_wise_quantize_abs_max(x, with),
            pd::fake_channel_wise_quantize_dequantize_abs_max(x, with)}) {
        add(result.out, result.out_scale);
      }
    } else if (op == "range_abs_max") {
      pd::Window window;
      for (const auto* batch : {&x, &dy, &dy}) {
        add(pd::fake_quantize_range_abs_max(*batch, window, with));
        add(window.scale, window.iter, window.scales);
      }
    } else if (op == "moving_average") {
      pd::MovingAverage average;
      add(pd::fake_quantize_moving_average_abs_max(x, average, with));
      add(pd::fake_quantize_dequantize_moving_average_abs_max(x, average, with));
      add(pd::moving_average_abs_max_scale(x, average, with));
      add(average.scale, average.accum, average.state);
    } else if (op == "linear") {
      const Floats scale = around(7 * step_for(s.magnitude, 15), 3);
      for (const std::int64_t qmax : {7, 448, 57344}) {
        const auto levels = pd::quantize_linear(x, scale, {0, qmax, round_type});
        add(levels, pd::dequantize_linear<ElementOf<decltype(x)>>(levels, scale, {0, qmax}));
      }
      pd::LinearState state;
      add(pd::quantize_linear(x, state, {-1, 7, round_type, false}));
      add(state.scale, state.accum, state.state);
    } else {
      auto dx = zeros_like(dy);
      pd::fake_quantize_dequantize_grad(dy, dx);
      add(dx, fq::fake_quant(x, given_qparams(pd::scheme(with), s.magnitude)));
    }
  };
  on_ops("paddle", {"abs_max", "range_abs_max", "moving_average", "linear", "scheme"},
         "int:qint4/" + variant, run);
}

inline void megengine_ops() {
  namespace mge = fq::compat::megengine;
  const auto run = [](const std::string& op, Digest& add, const Sample& s, auto& x, auto& dy) {
    const fq::NdArray<float> scale({3, 1, 1}, channel_scales(s));
    const fq::NdArray<float> z({3, 1, 1}, {7.5F, 8, 3});
    if (op == "round") {
      auto dx = zeros_like(dy);
      mge::round_backward(dy, dx);
      add(mge::round(x), dx);
    } else if (op == "fake_quant_tensor") {
      const auto q = mge::create_qparams(mge::QuantMode::asymmetric, "quint4", scale, z);
      add(mge::fake_quant_tensor(x, q), mge::fake_quant_tensor_backward(dy, x, q));
    } else if (op == "fake_quant_bias") {
      const auto q = mge::create_qparams(mge::QuantMode::symmetric, "qint8", 0.03F);
      const auto w = mge::create_qparams(mge::QuantMode::symmetric, "qint8_narrow", scale[0]);
      add(mge::fake_quant_bias(x, q, w).bias, mge::to_string(q), mge::get_quantized_dtype(w).name);
    } else if (op == "tqt") {
      const Floats exponent{static_cast<float>(std::ilogb(scale[1]))};
      const auto back = mge::tqt_backward(-8, 7, dy, x, exponent);
      add(mge::tqt_forward(-8, 7, x, exponent), back.inp, back.scale);
    } else {
      const auto back = mge::lsq_backward(0, 15, dy, x, scale, z, 0.3);
      add(mge::lsq_forward(0, 15, x, scale, z), back.inp, back.scale);
    }
  };
  on_ops("megengine", {"round", "fake_quant_tensor", "fake_quant_bias", "tqt", "lsq"},
         "int:quint4/plain", run);
}

inline void tensorflow_ops(const std::string& name, fq::compat::tensorflow::Attributes with) {
  namespace tf = fq::compat::tensorflow;
  const auto run = [&](const std::string& op, Digest& add, const Sample& s, auto& x, auto& dy) {
    // Ranges with the steps whose ties are in the data. A whole tensor takes the exact one.
    const int levels = (1 << with.num_bits) - (with.narrow_range ? 2 : 1);
    const int below = levels / 2;
    const double step = step_for(s.magnitude, levels);
    const Floats most = around(step * (levels - below), 40);
    Floats least = around(step * below, 40);
    for (float& value : least) value = -value;
    if (op == "args") {
      add(tf::fake_quant_with_min_max_args(x, least[1], most[1], with),
          tf::fake_quant_with_min_max_args_gradient(dy, x, least[1], most[1], with));
    } else if (op == "vars") {
      const auto back = tf::fake_quant_with_min_max_vars_gradient(dy, x, least[1], most[1], with);
      add(tf::fake_quant_with_min_max_vars(x, least[1], most[1], with), back.inputs, back.min,
          back.max, tf::qparams(least[1], most[1], with));
    } else {
      const auto back =
          tf::fake_quant_with_min_max_vars_per_channel_gradient(dy, x, least, most, with);
      add(tf::fake_quant_with_min_max_vars_per_channel(x, least, most, with), back.inputs, back.min,
          back.max);
    }
  };
  on_ops("tensorflow", {"args", "vars", "per_channel"}, name, run);
}

/// The variant is the type of the scale, and the precision if it is not the scale's.
template <class Scale>
void onnx_ops(const std::string& variant, fq::compat::onnx::Precision precision) {
  namespace onnx = fq::compat::onnx;
  for (const std::string name : {"int:quint4", "int:qint8", "float:e4m3fn", "float:e2m1fn"}) {
    const fq::Format& format = formats().at(name);
    const auto run = [&](const std::string& op, Digest& add, const Sample& s, auto& x, auto&) {
      const double step = step_for(s.magnitude, format.highest() - format.lowest());
      for (const auto& [with, grid] :
           {std::pair{onnx::Attributes{0, 0, format, precision}, fq::Shape{3}},
            std::pair{onnx::Attributes{2, 16, format, precision}, fq::Shape{3, 2, 3}}}) {
        const Floats steps = around(step, grid.elements());
        const auto scale = array_of<Scale>(grid, {steps.begin(), steps.end()});
        const auto z = array_of<std::int16_t>(grid, std::vector<double>(steps.size(), 7));
        const fq::AnyView zero_point = name == "int:quint4" ? z : fq::AnyView();
        if (op == "quantize_linear") {
          add(onnx::quantize_linear<std::int16_t>(x, scale, zero_point, with));
        } else {
          fq::NdArray<std::int16_t> codes(kShape);
          for (std::size_t i = 0; i < codes.size(); ++i)
            codes[i] = static_cast<std::int16_t>(i % 16);
          add(onnx::dequantize_linear<ElementOf<decltype(x)>>(codes, scale, zero_point, with));
        }
      }
    };
    on_ops("onnx", {"quantize_linear", "dequantize_linear"}, name + "/" + variant, run);
  }
}

inline void compat_ops() {
  namespace onnx = fq::compat::onnx;
  pytorch_ops();
  mqbench_ops();
  paddle_ops("ties_to_even", fq::compat::paddle::RoundType::ties_to_even);
  paddle_ops("ties_from_zero", fq::compat::paddle::RoundType::ties_from_zero);
  megengine_ops();
  tensorflow_ops("int:quint8/plain", {});
  tensorflow_ops("int:quint4/narrow_range", {4, true});
  report("onnx.dequantize_linear/int:qint8/byte_scale/none/none", [](Digest& add) {
    add(onnx::dequantize_linear(std::vector<std::int8_t>{1}, std::vector<std::uint8_t>{126}));
  });
  onnx_ops<float>("float_scale", onnx::Precision::of_scale);
  onnx_ops<Eigen::half>("half_scale", onnx::Precision::of_scale);
  onnx_ops<Eigen::half>("half_scale+float32", onnx::Precision::float32);
  onnx_ops<Eigen::bfloat16>("bfloat16_scale", onnx::Precision::of_scale);
  on_samples(
      "onnx.dynamic_quantize_linear/int:quint8/plain",
      [](Digest& add, const Sample&, auto& x, auto&) { add(onnx::dynamic_quantize_linear(x)); });
}

}  // namespace probe
