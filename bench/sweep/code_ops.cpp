// The calls that write or read integer codes: quantizing, packing, the codecs and integer layers.
#include <fakequant/deploy/bitsandbytes.hpp>
#include <fakequant/deploy/compressed_tensors.hpp>
#include <fakequant/deploy/gguf.hpp>
#include <fakequant/deploy/integer.hpp>
#include <fakequant/deploy/nvidia.hpp>
#include <fakequant/deploy/onnxruntime.hpp>
#include <memory>

#include "op.hpp"

namespace sweep {
namespace {

using Floats = Step<float>;

template <class Code>
void add_codes(Ops& ops, const std::string& type) {
  ops.call("quantize<" + type + ">", Relative::forward, kOnAll,
           [](const auto& s) { fq::quantize(s.x, s.q, s.template as<Code>(s.y, s.y), s.options); });
  ops.add("dequantize<" + type + ">", Relative::forward, kOnAll, [](const auto& s) {
    return [&s, real = s.template quantized<Code>(s.q)] { fq::dequantize(real.codes, s.q, s.y); };
  });
  constexpr unsigned kOnFormats = kOnCodes & ~(1U << kGroups);
  ops.add_on_floats("pack<" + type + ">", Relative::forward, kOnFormats, [](const Floats& s) {
    return [&s, real = s.quantized<Code>(s.q)] { fq::pack(real.codes, s.scheme.format); };
  });
  ops.add_on_floats("unpack<" + type + ">", Relative::forward, kOnFormats, [](const Floats& s) {
    return [&s, bytes = fq::pack(s.quantized<Code>(s.q).codes, s.scheme.format)] {
      fq::unpack(bytes, s.scheme.format, s.as<Code>(s.y, s.y));
    };
  });
}

/// `decode(encoded, step)` reads what `encode` wrote.
template <class Encode, class Decode>
void add_codec(Ops& ops, const std::string& name, Encode encode, Decode decode) {
  ops.add_on_floats(name + "::encode", Relative::forward, kOnCodes, [=](const Floats& s) {
    return [encode, real = s.quantized<std::int32_t>(s.q)] { encode(real); };
  });
  ops.add_on_floats(
      name + "::decode", Relative::forward, kOnCodes & ~kOnLayouts, [=](const Floats& s) {
        return [&s, decode, bytes = encode(s.quantized<std::int32_t>(s.q))] { decode(bytes, s); };
      });
}

void add_codecs(Ops& ops) {
  using namespace fq::deploy;
  add_codec(
      ops, "gguf", [](const auto& real) { return gguf::encode(real); },
      [](const auto& bytes, const Floats& s) { gguf::decode(bytes, s.scheme, kSide, kSide); });
#define SWEEP_CODEC(target)                                                \
  add_codec(                                                               \
      ops, #target, [](const auto& real) { return target::encode(real); }, \
      [](const auto& layer, const Floats& /*step*/) { target::decode(layer); })
  SWEEP_CODEC(onnxruntime);
  SWEEP_CODEC(compressed_tensors);
  SWEEP_CODEC(bitsandbytes);
  SWEEP_CODEC(nvidia);
#undef SWEEP_CODEC
}

/// `work(step, codes, result)` has the int8 codes of x, and room for as many.
template <class Run>
void add_on_bytes(Ops& ops, const std::string& name, Relative relative, Run work) {
  ops.add_on_floats(name, relative, kOnLayouts, [work](const Floats& s) {
    return [&s, work, real = s.quantized<std::int8_t>(s.q)] {
      work(s, real, s.as<std::int8_t>(s.y, s.y));
    };
  });
}

fq::PoolWindows halving(const fq::Shape& shape) {
  return {shape.rank() == 2 ? fq::Shape{2, 2} : fq::Shape{1, 1, 2, 2}};
}

fq::Shape halved(fq::Shape shape) {
  for (const int axis : {shape.rank() - 2, shape.rank() - 1}) shape[axis] /= 2;
  return shape;
}

void add_arithmetic(Ops& ops) {
  ops.call("levels_of", Relative::forward, kOnAll & ~(1U << kArithmetic),
           [](const auto& s) { fq::levels_of(s.x, s.q, s.template as<std::int32_t>(s.y, s.y)); });
  ops.add_on_floats("Requantizer", Relative::forward, kOnLayouts, [](const Floats& s) {
    const fq::QParams weight(fq::symmetric(fq::qint8, fq::per_channel(1)), s.for_channels(0.1F, 1));
    const fq::Requantizer by(s.q, weight, s.q, fq::Requantization::double_rounding);
    return [&s, by, sums = s.quantized<std::int32_t>(s.q)] {
      by.apply(sums.codes, 1, s.as<std::int8_t>(s.y, s.y));
    };
  });
  for (const auto mode : {fq::Addition::double_rounding, fq::Addition::float32}) {
    add_on_bytes(ops, "integer_add(" + to_string(mode) + ")", Relative::ste_step,
                 [mode](const Floats& s, const auto& a, const auto& result) {
                   fq::integer_add(a.codes, s.q, a.codes, s.q, s.q, mode, fq::FusedActivation::none,
                                   result);
                 });
  }
  add_on_bytes(ops, "integer_multiply", Relative::ste_step,
               [](const Floats& s, const auto& a, const auto& result) {
                 fq::integer_multiply(a.codes, s.q, a.codes, s.q, s.q,
                                      fq::Requantization::double_rounding,
                                      fq::FusedActivation::none, result);
               });
  add_on_bytes(ops, "integer_average", Relative::ste_step,
               [](const Floats& s, const auto& a, const auto& result) {
                 fq::integer_average(a.codes, s.q, halving(s.x.shape()), s.q,
                                     fq::Averaging::raw_codes,
                                     fq::view(result.data(), halved(s.x.shape())));
               });
  add_on_bytes(ops, "QFunctional::add", Relative::ste_step,
               [](const Floats& s, const auto& a, const auto& result) {
                 fq::QFunctional(s.q).add(a, a, result);
               });
  add_on_bytes(ops, "QFunctional::mul_scalar", Relative::ste_step,
               [](const Floats& /*step*/, const auto& a, const auto& /*result*/) {
                 fq::QFunctional::mul_scalar(a, -2);
               });
}

void add_layers(Ops& ops) {
  struct Layer {
    fq::FakeQuantize<> input = fq::activation_fake_quantize(fq::qint8);
    fq::FakeQuantize<> output = input;
    fq::Context context;
  };
  const auto after_input = [](const Floats& s) {
    auto layer = std::make_shared<Layer>();
    layer->input.forward(s.x, s.as<float>(s.spare, s.x), layer->context);
    return layer;
  };
  const fq::IntegerRuntime micro = fq::deploy::integer_runtime("tflite-micro");
  ops.add_on_floats("IntegerElementwise", Relative::lsq_step, kOnLayouts, [=](const Floats& s) {
    return [&s, l = after_input(s), a = s.as<float>(s.spare, s.x),
            add = fq::IntegerElementwise("add", micro, fq::LayerKind::add)]() mutable {
      add.forward(l->output, a, l->context, a, l->context, s.y);
      add.backward(l->output, s.dy, a, a, s.dx, {});
    };
  });
  ops.add_on_floats("IntegerAverage", Relative::lsq_step, kOnLayouts, [=](const Floats& s) {
    return [&s, l = after_input(s), y = fq::view(s.y.data(), halved(s.x.shape())),
            pool = fq::IntegerAverage("pool", micro, fq::LayerKind::average_pool,
                                      halving(s.x.shape()))]() mutable {
      pool.forward(s.as<float>(s.spare, s.x), l->context, y);
      pool.backward(y, s.dx);
    };
  });
}

}  // namespace

void add_code_ops(Ops& ops) {
  add_codes<std::int32_t>(ops, "int32");
  add_codes<std::int16_t>(ops, "int16");
  add_codes<std::int8_t>(ops, "int8");
  add_codecs(ops);
  add_arithmetic(ops);
  add_layers(ops);
}

}  // namespace sweep
