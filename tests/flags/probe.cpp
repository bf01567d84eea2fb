// Prints a hash for each kind of result: on the scalar path and the vector one, in the standard
// floating-point mode and in an unusual one. run.py builds it under many flags, and compares.
#include <array>
#include <cinttypes>
#include <cstdio>

#include "support/unusual_floats.hpp"

#if defined(PROBE_AS_ANOTHER_COMPILER)
// The system's headers need __GNUC__, so they come before it goes.
#include <Eigen/Core>
#include <atomic>
#include <charconv>
#include <list>
#include <map>
#include <mutex>
#include <numeric>
#include <optional>
#include <random>
#include <unsupported/Eigen/CXX11/Tensor>
#include <variant>
#undef __GNUC__
#endif

#include <fakequant/compat/megengine.hpp>
#include <fakequant/compat/mqbench.hpp>
#include <fakequant/compat/onnx.hpp>
#include <fakequant/compat/paddle.hpp>
#include <fakequant/compat/pytorch.hpp>
#include <fakequant/compat/tensorflow.hpp>
#include <fakequant/model.hpp>

#include "flags/probe.hpp"

namespace fakequant::test {
namespace {

std::vector<Scheme> probe_schemes() {
  const Granularity rows = per_channel(0);
  std::vector<Scheme> all{symmetric(qint8),
                          affine(quint4, per_channel(1)),
                          symmetric(qint4, per_group(-1, 8)),
                          symmetric(qint32, rows),
                          symmetric(float8_e5m2fnuz, rows),
                          symmetric(FloatFormat{4, 0}, rows),
                          symmetric(Codebook{-0.7F, -0.1F, 0.3F, 1.1F}, rows),
                          mxfp8(ScaleRule::mx_even),
                          mxfp4(),
                          mxint8(),
                          nvfp4()};
  for (int mode = 0; mode <= static_cast<int>(Rounding::stochastic); ++mode) {
    for (Scheme scheme :
         {affine(quint4, rows), symmetric(float8_e4m3fn, rows), symmetric(nf4, rows)}) {
      scheme.rounding = static_cast<Rounding>(mode);
      all.push_back(scheme);
    }
  }
  for (int order = 1; order <= static_cast<int>(Convention::tensorflow); ++order) {
    all.push_back(symmetric(qint4, rows));
    all.back().convention = static_cast<Convention>(order);
  }
  for (const ScaleRule rule : {ScaleRule::half_range, ScaleRule::power_of_two}) {
    all.push_back(symmetric(qint4, rows));
    all.back().scale_rule = rule;
  }
  for (const char* text :
       {"gguf:q4_0", "gguf:q4_1", "gguf:iq4_nl", "nvfp4:transformer_engine",
        "uint4 offset group:16 search scale_type bfloat16",
        "int3 group:5 search scale_type half signed_scales nested(15, int[-32,31])"}) {
    all.push_back(parse_scheme(text));
  }
  return all;
}

Options with_noise() {
  Options options;
  options.noise = Noise{1, 2, 3};
  return options;
}

template <class T>
void probe_forward(Hashes& out, const std::string& type) {
  const NdArray<T> x = probe_tensor<T>(1);
  for (const Scheme& scheme : probe_schemes()) {
    out.begin("forward of " + type + ", " + to_string(scheme));
    Options options = with_noise();
    std::int64_t non_finite = 0;
    options.non_finite = &non_finite;
    const auto result = dynamic_fake_quant(x, scheme, options);
    out.add(result.qparams);
    out.add(result.y);
    out.add_one(non_finite);
  }
}

void probe_fixed_ops(Hashes& out, const NdArray<float>& x, const NdArray<float>& dy) {
  for (const Scheme& scheme : probe_schemes()) {
    out.begin("backward, codes and health, " + to_string(scheme));
    const QParams q = dynamic_qparams(dy, scheme);
    out.add(fake_quant_backward(dy, x, q, with_noise()));
    const auto quantized = quantize<std::int64_t>(x, q, with_noise());
    out.add(quantized.codes);
    out.add(std::array{quantized.counts.nan, quantized.counts.clipped});
    out.add(dequantize(quantized));
    const Health report = health(x, q, with_noise());
    out.add(std::array{report.clipped_low_share, report.clipped_high_share, report.flushed_share});
    out.add_one(report.levels_used);
  }
  out.begin("parameters from doubles");
  const volatile double tenth = 0.1;
  out.add(QParams(affine(quint8), tenth, 3));
  out.add(QParams(symmetric(qint8, per_channel(0)), std::vector<double>{0.1, 0.7, 1e-40}));
  out.add(
      fake_quant_bias(x, QParams(affine(quint8), tenth), dynamic_qparams(dy, symmetric(qint8))).y);
}

template <class Quantizer>
void probe_learned(Hashes& out, const std::string& name, Quantizer quantizer,
                   const NdArray<float>& x, const NdArray<float>& dy) {
  out.begin(name + ", " + to_string(quantizer.scheme()));
  Context context;
  out.add(quantizer.forward(x, context));
  out.add(quantizer.backward(dy, x, context));
  out.add(quantizer.state());
}

template <class Observer>
void probe_observer(Hashes& out, const std::string& name, Observer observer) {
  out.begin(name + ", " + to_string(observer.scheme()));
  for (std::uint32_t step = 0; step < 4; ++step) {
    observer.observe(probe_tensor<float>(step, step < 2));
    out.add(observer.qparams());
  }
  out.add(observer.state());
}

void probe_state(Hashes& out, const NdArray<float>& x, const NdArray<float>& dy) {
  for (const Scheme& scheme : {symmetric(qint4, per_channel(0)), affine(quint4, per_group(1, 9))}) {
    probe_learned(out, "LSQ", LsqQuantizer(scheme), x, dy);
    probe_learned(out, "TQT", TqtQuantizer(scheme), x, dy);
    probe_learned(out, "PACT", PactQuantizer(scheme), x, dy);
    probe_learned(out, "DSQ", DsqQuantizer(scheme), x, dy);
    probe_observer(out, "abs-max", AbsMaxObserver(scheme));
    probe_observer(out, "moving average", MovingAverageObserver(scheme, 0.7));
    probe_observer(out, "sliding window", SlidingWindowObserver(scheme, 2));
  }
  for (const Scheme& scheme : {symmetric(float4_e2m1fn), affine(quint4, per_channel(0))}) {
    probe_observer(out, "percentile", HistogramObserver(scheme, Percentile(93.3), 32));
    probe_observer(out, "entropy", HistogramObserver(scheme, Entropy(), 32));
    probe_observer(out, "MSE", HistogramObserver(scheme, Mse(), 32));
  }
  out.begin("moving abs-max");
  std::vector<float> averages(12);
  for (const NdArray<float>* batch : {&dy, &x}) {
    out.add(moving_abs_max_fake_quant(*batch, symmetric(qint8, per_token()), {averages, 0.7}).y);
  }
  out.add(averages);
}

void probe_layers(Hashes& out, const NdArray<float>& x, const NdArray<float>& dy) {
  out.begin("batch norm");
  const auto batch = batch_statistics(dy, 0);
  const FoldParams params{batch.variance, batch.mean, batch.mean, batch.variance};
  const auto folded = fold_batch_norm(x, params);
  const auto gradients = fold_batch_norm_backward(dy, folded.bias, dy, params);
  out.add(folded.weight);
  for (const auto* values :
       {&batch.variance, &folded.bias, &gradients.gamma, &gradients.variance}) {
    out.add(*values);
  }

  out.begin("functional ops");
  FloatFunctional<> functional(activation_fake_quantize());
  Context context;
  out.add(functional.add_relu(dy, probe_tensor<float>(5, true), context));
  out.add(FloatFunctional<>::mul_scalar(x, 0.1));
  const auto codes = quantize<std::uint8_t>(x, functional.quantizer().qparams());
  out.add(QFunctional::from_float(functional).mul(codes, codes).codes);
  for (const auto& moved :
       {QFunctional::add_scalar(codes, 3.3), QFunctional::mul_scalar(codes, -0.3)}) {
    out.add(moved.codes);
    out.add(moved.qparams);
  }
}

void probe_integers(Hashes& out, const NdArray<float>& values) {
  const std::int64_t rows = values.shape()[0];
  const std::int64_t columns = values.shape()[1];
  const std::vector<float> bias(values.begin(), values.begin() + rows);
  for (int mode = 0; mode < 7; ++mode) {
    out.begin("integer layers, " + to_string(static_cast<Requantization>(mode)));
    const IntegerRuntime runtime(static_cast<Requantization>(mode), static_cast<Addition>(mode % 4),
                                 static_cast<Averaging>(mode % 6));
    FakeQuantize quantizer = activation_fake_quantize();
    FakeQuantize weights = weight_fake_quantize();
    Context input;
    const NdArray<float> x = quantizer.forward(values, input);
    NdArray<int> levels(x.shape());
    NdArray<int> sums(x.shape());
    NdArray<float> y(x.shape());
    NdArray<float> dx(x.shape());
    IntegerProduct product("product", runtime, LayerKind::depthwise, FusedActivation::relu6);
    product.levels(x, input, weights, values, bias, sums, levels);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] *= levels[i];
    product.forward(quantizer, sums, 0, y);
    product.backward(quantizer, values, dx);
    out.add(y);
    out.add(dx);
    for (const LayerKind kind : {LayerKind::add, LayerKind::multiply}) {
      IntegerElementwise("pair", runtime, kind)
          .forward(quantizer, x, input, y, product.context(), dx);
      out.add(dx);
    }
    NdArray<float> means({rows, columns / 3});
    IntegerAverage("mean", runtime, LayerKind::mean, {{1, 3}}).forward(x, input, means);
    out.add(means);
  }
}

void probe_methods(Hashes& out, const NdArray<float>& x, const NdArray<float>& dy) {
  out.begin("search");
  Scheme scheme = affine(quint4, per_group(-1, 8));
  const QParams q = search_qparams(x, scheme);
  out.add(q);
  out.add(search_qparams(x, nvfp4()));
  out.begin("GPTQ");
  InputMoments moments(kProbeShape[1]);
  moments.accumulate(dy);
  out.add(moments.state());
  out.add(gptq(probe_tensor<float>(5, true), scheme, moments).y);
  out.begin("rotation");
  out.add(hadamard(view(x.data(), {kProbeShape.elements() / 32 * 32}), {32}));
  out.begin("learned rounding");
  out.add(learned_round(x, q, dy, LearnedRounding::ada_round));
  out.begin("ternary");
  scheme = symmetric(IntFormat{-1, 1}, per_token());
  scheme.scale_rule = ScaleRule::mean_abs;
  out.add(dynamic_qparams(x, scheme));
}

void probe_frameworks(Hashes& out, const NdArray<float>& x) {
  namespace torch = compat::pytorch;
  probe_observer(out, "PyTorch's average", torch::MovingAveragePerChannelMinMaxObserver());
  probe_observer(out, "PyTorch's histogram", torch::HistogramObserver({}, 48));
  compat::mqbench::ObserverArgs powers;
  powers.pot_scale = true;
  probe_observer(out, "MQBench's average", compat::mqbench::EMAMinMaxObserver(powers));

  const volatile double tenth = 0.1;
  out.begin("PyTorch");
  out.add(torch::fake_quantize_per_tensor_affine(x, tenth, 3, 0, 15));
  out.add(torch::default_fused_per_channel_wt_fake_quant().forward(x));
  out.add(torch::default_embedding_fake_quant().forward(x));
  out.add(torch::QFunctional{tenth, 1}.state());
  out.begin("Paddle");
  compat::paddle::MovingAverage average;
  out.add(compat::paddle::fake_channel_wise_quantize_dequantize_abs_max(x).out);
  out.add(compat::paddle::fake_quantize_moving_average_abs_max(x, average));
  out.add(std::array{average.scale, average.accum, average.state});
  out.begin("TensorFlow");
  out.add(compat::tensorflow::fake_quant_with_min_max_args(x, -0.7F, 2.3F));
  out.add(compat::tensorflow::fake_quant_with_min_max_vars(x, -0.7F, 2.3F));
  out.begin("MegEngine");
  out.add(compat::megengine::tqt_forward(-8, 7, x, std::vector<double>{-1.3}));
  out.begin("ONNX");
  const std::vector<Eigen::half> scale{from_bytes<Eigen::half>(std::uint16_t{0x224C})};
  out.add(compat::onnx::quantize_linear(x, scale));
}

void print_hashes(const std::string& setting) {
  Hashes out;
  const NdArray<float> x = probe_tensor<float>(2);
  const NdArray<float> dy = probe_tensor<float>(3, true);
  probe_forward<float>(out, "float");
  probe_forward<double>(out, "double");
  probe_forward<Eigen::half>(out, "half");
  probe_forward<Eigen::bfloat16>(out, "bfloat16");
  probe_fixed_ops(out, x, dy);
  probe_state(out, x, dy);
  probe_layers(out, x, dy);
  probe_integers(out, dy);
  probe_methods(out, x, dy);
  probe_frameworks(out, x);
  for (const auto& [name, hash] : out.all()) {
    std::printf("%s\t%s\t%016" PRIx64 "\n", setting.c_str(), name.c_str(), hash);
  }
}

}  // namespace
}  // namespace fakequant::test

int main() {
  namespace fq = fakequant;
  std::fesetenv(FE_DFL_ENV);
  for (const fq::InstructionSet set : {fq::instruction_set(), fq::InstructionSet::scalar}) {
    fq::experimental::use_instruction_set(set);
    fq::test::print_hashes(to_string(set));
    const fq::test::UnusualFloats unusual(FE_DOWNWARD);
    fq::test::print_hashes(to_string(set) + " in an unusual mode");
  }
}
