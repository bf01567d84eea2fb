// ONNX's QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear.
#pragma once

#include <cstdint>
#include <optional>

#include "fakequant/ops/dynamic.hpp"
#include "fakequant/ops/quantize.hpp"

namespace fakequant {
namespace compat::onnx {

/// The type in which `quantize_linear` divides. It matters for scales of half or bfloat16.
enum class Precision { of_scale, float32 };

/// The scale picks the mode: one value, one for each index along `axis`, or blocks along it.
struct Attributes {
  int axis = 1;
  std::int64_t block_size = 0;
  /// The type of the codes. By default it is that of integer zero points, or else of the codes that
  /// are dequantized, or else uint8. Small floats and types below 8 bits must be named.
  std::optional<Format> dtype = {};
  Precision precision = Precision::of_scale;
};

}  // namespace compat::onnx

namespace detail {
inline namespace FAKEQUANT_ABI {

inline QParamsView onnx_params(const char* op, const AnyView& scale, const AnyView& zero_point,
                               const compat::onnx::Attributes& attributes, ElementType fallback) {
  const ElementType held = zero_point.layout().type;
  const ElementInfo& type = info(is_real(held) ? fallback : held);
  if (!attributes.dtype && type.bytes > 4) {
    fail(op, {"ONNX has no ", type.name, " codes; name their type in `dtype`"});
  }
  if (scale.layout().type == ElementType::uint8) refuse_scale_bytes(op);
  if (attributes.block_size < 0) {
    fail(op, {"block_size cannot be negative, got ", attributes.block_size});
  }
  if (attributes.block_size == 0 && scale.shape().rank() > 1) {
    fail(op, {"a ", to_string(scale.shape()), " scale needs a block_size"});
  }
  Scheme scheme{attributes.dtype ? *attributes.dtype : IntFormat{type.lowest, type.highest},
                per_tensor()};
  if (scheme.format.kind() == FormatKind::integer) scheme.symmetry = Symmetry::affine;
  if (attributes.block_size > 0) {
    scheme.granularity = per_group(attributes.axis, attributes.block_size);
  } else if (scale.layout().size() != 1) {
    scheme.granularity = per_channel(attributes.axis);
  }
  return {scheme, scale, zero_point};
}

/// Shows a formula x / s in place of x, and 1 in place of s.
template <class Io>
struct DividedIo {
  using V = typename Io::V;
  Io& io;
  V quotient;

  FAKEQUANT_FORMULA V input(int /*k*/) const noexcept { return quotient; }
  FAKEQUANT_FORMULA V param(int k) const noexcept { return k == 0 ? V(1) : io.param(k); }
  FAKEQUANT_FORMULA V noise() const noexcept { return V(0); }
  FAKEQUANT_FORMULA void output(const V& code) const noexcept { io.output(code); }
  FAKEQUANT_FORMULA void count(int k, const typename V::Mask& mask) const noexcept {
    io.count(k, mask);
  }
};

/// Rounds x, and then x / s, to the 16-bit type of the scale.
template <class T>
struct EncodeNarrowQuotient : Encode<T> {
  static constexpr int kCommonWidth = 0;
  SmallFloat<T> precision;
  T largest;

  EncodeNarrowQuotient(const LevelMap<T>& levels, const IntFormat& codes, ElementType type)
      : Encode<T>(levels, codes),
        precision(type == ElementType::float16 ? FloatFormat{5, 10, FloatSpecials::ieee}
                                               : FloatFormat{8, 7, FloatSpecials::ieee}),
        largest(static_cast<T>(info(type).largest_finite)) {}

  template <class V>
  FAKEQUANT_FORMULA V narrowed(const V& value) const noexcept {
    const V nearest = precision.round(value);
    return select(magnitude(nearest) > V(largest), with_sign_of(infinity<V>(), value), nearest);
  }

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    DividedIo<Io> divided{io, narrowed(narrowed(io.input(0)) / io.param(0))};
    Encode<T>::template apply<Variant>(divided);
  }
};

template <class X>
QuantizeCounts onnx_quantize(const Layout& x, const QParamsView& q,
                             compat::onnx::Precision precision, const Layout& y,
                             const Options& options) {
  using T = RealOf<X>;
  const ElementType type = q.scale.layout().type;
  if (precision != compat::onnx::Precision::of_scale || type > ElementType::bfloat16) {
    return quantize_op<T>(x, q, y, options);
  }
  const IntFormat codes = q.scheme.format.codes();
  Call<T> call("QuantizeLinear", x, q.scheme.granularity, options);
  const EncodeNarrowQuotient<T> formula(call.use_params(q), codes, type);
  call.output_codes(y, "y", codes);
  call.count_non_finite();
  const Counts counts = call.run(formula).counts;
  return {counts.values[0], counts.values[1]};
}

template <class T, class Code>
void onnx_dequantize(const Layout& x, const AnyView& scale, const AnyView& zero_point,
                     const Layout& y, const compat::onnx::Attributes& attributes,
                     const Options& options) {
  const QParamsView q = onnx_params("DequantizeLinear", scale, zero_point, attributes, x.type);
  dequantize_op<T, Code>(x, q, y, options, Overflow::infinite);
}

}  // namespace FAKEQUANT_ABI
}  // namespace detail

namespace compat::onnx {
inline namespace FAKEQUANT_ABI {

/// What a QuantizeLinear node stands for, to train with `fake_quant`, which has Precision::float32.
/// It refers to the two tensors.
inline QParamsView qparams(const AnyView& y_scale, const AnyView& y_zero_point = {},
                           const Attributes& attributes = {}) {
  return detail::onnx_params("QuantizeLinear", y_scale, y_zero_point, attributes,
                             detail::ElementType::uint8);
}

/// y = saturate(round(x / y_scale) + y_zero_point). A small float is written as its bits.
template <class X>
QuantizeCounts quantize_linear(const X& x, const AnyView& y_scale, const AnyView& y_zero_point,
                               const AnyOutput& y, const Attributes& attributes = {},
                               const Options& options = {}) {
  return detail::onnx_quantize<X>(AnyView(x).layout(), qparams(y_scale, y_zero_point, attributes),
                                  attributes.precision, y.layout(), options);
}

/// The same, into a new tensor of `Code`.
template <class Code = std::uint8_t, class X>
detail::Owning<X, Code> quantize_linear(const X& x, const AnyView& y_scale,
                                        const AnyView& y_zero_point = {},
                                        const Attributes& attributes = {},
                                        const Options& options = {}) {
  return detail::filled_like<Code>(x, [&](const detail::Layout& in, auto& y) {
    detail::onnx_quantize<X>(in, qparams(y_scale, y_zero_point, attributes), attributes.precision,
                             detail::Layout(y), options);
  });
}

/// y = (x - x_zero_point) * x_scale.
template <class Codes, class Y, class = detail::Writable<Y>>
void dequantize_linear(const Codes& x, const AnyView& x_scale, const AnyView& x_zero_point, Y&& y,
                       const Attributes& attributes = {}, const Options& options = {}) {
  detail::onnx_dequantize<detail::RealOf<Y>, detail::ElementOf<Codes>>(
      AnyView(x).layout(), x_scale, x_zero_point, AnyOutput(y).layout(), attributes, options);
}

/// The same, into a new tensor of `Real`.
template <class Real = float, class Codes>
detail::Owning<Codes, Real> dequantize_linear(const Codes& x, const AnyView& x_scale,
                                              const AnyView& x_zero_point = {},
                                              const Attributes& attributes = {},
                                              const Options& options = {}) {
  return detail::filled_like<Real>(x, [&](const detail::Layout& in, auto& y) {
    detail::onnx_dequantize<detail::ComputeType<Real>, detail::ElementOf<Codes>>(
        in, x_scale, x_zero_point, detail::Layout(y), attributes, options);
  });
}

/// uint8 codes, with the scale and zero point that fit x.
template <class X>
QuantizedTensor<detail::Owning<X, std::uint8_t>> dynamic_quantize_linear(
    const X& x, const Options& options = {}) {
  return quantize<std::uint8_t>(x, dynamic_qparams(x, affine(quint8), options), options);
}

}  // namespace FAKEQUANT_ABI
}  // namespace compat::onnx
}  // namespace fakequant
