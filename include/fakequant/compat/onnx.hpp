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

FAKEQUANT_TAGGED inline QParamsView onnx_params(const char* op, const AnyView& scale,
                                                const AnyView& zero_point,
                                                const compat::onnx::Attributes& attributes,
                                                ElementType fallback) {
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
    fail(op, {"a ", scale.shape(), " scale needs a block_size"});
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

/// Rounds x, and then x / s, to the 16-bit type of the scale.
template <class T>
struct EncodeNarrowQuotient : Encode<T> {
  using PlainVariants = VariantList<Aligned<PlainInteger<>>>;
  static constexpr bool kHasConventionLoops = false;
  using ShortRunVariants = VariantList<>;
  using ConvertedTypes = VariantList<>;

  SmallFloat<T> precision;
  T largest;

  EncodeNarrowQuotient(const LevelMap<T>& map, const IntFormat& codes, ElementType type)
      : Encode<T>(map, codes),
        precision(type == ElementType::float16 ? FloatFormat{5, 10, FloatSpecials::ieee}
                                               : FloatFormat{8, 7, FloatSpecials::ieee}),
        largest(static_cast<T>(info(type).largest_finite)) {}

  template <class V>
  FAKEQUANT_FORMULA V narrowed(const V& value) const noexcept {
    const V nearest = precision.round(value);
    return select(magnitude(nearest) > V(largest), with_sign_of(infinity<V>(), value), nearest);
  }

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const Group<V> given = this->group(io);
    const V quotient = narrowed(narrowed(io.input(Formula::kX)) / given.scale);
    this->write_code(
        level_of<typename Io::Variant>(this->levels, quotient, Group<V>{V(1), given.zero_point},
                                       io.noise_source()),
        io);
  }
};

template <class T>
FAKEQUANT_BOUNDARY QuantizeCounts onnx_quantize(const Layout& x, const QParamsView& q,
                                                compat::onnx::Precision precision, const Layout& y,
                                                const Options& options) {
  const ElementType type = q.scale.layout().type;
  if (precision != compat::onnx::Precision::of_scale || !is_real(type) || info(type).bytes != 2) {
    return quantize_op<T>(x, q, y, options);
  }
  const IntFormat codes = q.scheme.format.codes();
  Call<T> call("QuantizeLinear", x, q.scheme.granularity, options);
  const auto group = call.params(q);
  call.count_non_finite();
  return counts_of(call.run(EncodeNarrowQuotient<T>(group.levels, codes, type), group,
                            call.output_codes(y, "y", codes)));
}
FAKEQUANT_PREBUILT_OP(onnx_quantize);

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
  return detail::onnx_quantize<detail::RealOf<X>>(
      AnyView(x), qparams(y_scale, y_zero_point, attributes), attributes.precision, y, options);
}

/// The same, into a new tensor of `Code`.
template <class Code = std::uint8_t, class X>
detail::Owning<X, Code> quantize_linear(const X& x, const AnyView& y_scale,
                                        const AnyView& y_zero_point = {},
                                        const Attributes& attributes = {},
                                        const Options& options = {}) {
  return detail::filled_like<Code>(x, [&](const auto& in, auto& y) {
    quantize_linear(in, y_scale, y_zero_point, AnyOutput(y), attributes, options);
  });
}

/// y = (x - x_zero_point) * x_scale.
template <class Codes, class Y, class = detail::Writable<Y>>
void dequantize_linear(const Codes& x, const AnyView& x_scale, const AnyView& x_zero_point, Y&& y,
                       const Attributes& attributes = {}, const Options& options = {}) {
  const AnyView codes = detail::view_of_codes(x);
  const QParamsView q = detail::onnx_params("DequantizeLinear", x_scale, x_zero_point, attributes,
                                            codes.layout().type);
  detail::dequantize_op<detail::RealOf<Y>>(codes, q, AnyOutput(y), options,
                                           detail::Overflow::infinite);
}

/// The same, into a new tensor of `Real`.
template <class Real = float, class Codes>
detail::Owning<Codes, Real> dequantize_linear(const Codes& x, const AnyView& x_scale,
                                              const AnyView& x_zero_point = {},
                                              const Attributes& attributes = {},
                                              const Options& options = {}) {
  return detail::filled_like<Real>(x, [&](const auto& in, auto& y) {
    dequantize_linear(in, x_scale, x_zero_point, y, attributes, options);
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
