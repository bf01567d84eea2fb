// Real quantization: values to integer codes and back.
#pragma once

#include <cstdint>
#include <utility>

#include "fakequant/ops/codes.hpp"
#include "fakequant/ops/fake_quant.hpp"

namespace fakequant {

/// What `quantize` could not keep.
struct QuantizeCounts {
  std::int64_t nan = 0;      ///< written as the format's NaN, or else as the code of zero
  std::int64_t clipped = 0;  ///< written as the nearest end
};

/// Codes, and the parameters that give them values.
template <class Codes>
struct QuantizedTensor {
  Codes codes;
  QParams qparams;
  QuantizeCounts counts = {};
};

template <class Codes>
QuantizedTensor(Codes, QParams) -> QuantizedTensor<Codes>;

namespace detail {

FAKEQUANT_INLINE QuantizeCounts counts_of(const Results& of_encode) {
  using Count = Encode<float>::Count;
  return {of_encode.counts.values[Count::kNans], of_encode.counts.values[Count::kClipped]};
}

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY QuantizeCounts quantize_op(const Layout& x, const AnyQParams& q,
                                              const Layout& codes, const Where& options) {
  const Scheme& scheme = q.scheme();
  CallOn<T, Where> call("quantize", x, scheme.granularity, options);
  const auto group = call.params_for_codes(q);
  call.use_rounding(scheme.rounding);
  call.count_non_finite();
  const IntFormat range = scheme.format.codes();
  return counts_of(
      call.run(Encode<T>(group.levels, range), group, call.output_codes(codes, "codes", range)));
}
FAKEQUANT_PREBUILT_OP(quantize_op);

template <class T>
FAKEQUANT_TAGGED void check_codes_of(const Call<T>& call, const Layout& codes,
                                     const Format& format) {
  check_codes(call.op(), codes, format);
}

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void dequantize_op(const Layout& codes, const AnyQParams& q, const Layout& y,
                                      const Where& options,
                                      Overflow overflow = Overflow::saturate) {
  CallOn<T, Where> call("dequantize", codes, q.scheme().granularity, options, "the codes");
  const auto group = call.params(q);
  const auto y_out = call.output(y, "y");
  check_codes_of(call, codes, q.scheme().format);
  call.template run_decoding<Decode<T>>(group, y_out, overflow);
}
FAKEQUANT_PREBUILT_OP(dequantize_op);

}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// Writes each element's code: an integer level, a small float's bits, or a codebook index.
template <class X>
QuantizeCounts quantize(const X& x, const AnyQParams& q, const AnyOutput& codes,
                        const Options& options = {}) {
  return detail::quantize_op<detail::RealOf<X>>(AnyView(x), q, codes, options);
}

/// The same, into a new tensor of `Code`.
template <class Code = std::int32_t, class X>
QuantizedTensor<detail::Owning<X, Code>> quantize(const X& x, const QParams& q,
                                                  const Options& options = {}) {
  QuantizeCounts counts;
  auto codes = detail::filled_like<Code>(
      x, [&](const auto& in, auto& out) { counts = quantize(in, q, out, options); });
  return {std::move(codes), q, counts};
}

/// Writes each code's value: the bits that `fake_quant` gives.
template <class Codes, class Y, class = detail::ElementOf<Codes>, class = detail::Writable<Y>>
void dequantize(const Codes& codes, const AnyQParams& q, Y&& y, const Options& options = {}) {
  detail::dequantize_op<detail::RealOf<Y>>(detail::view_of_codes(codes), q, AnyOutput(y), options);
}

/// The same, into a new tensor of `Real`.
template <class Real = float, class Codes>
detail::Owning<Codes, Real> dequantize(const Codes& codes, const AnyQParams& q,
                                       const Options& options = {}) {
  return detail::filled_like<Real>(codes,
                                   [&](const auto& in, auto& y) { dequantize(in, q, y, options); });
}

/// The same, with the tensor's own parameters.
template <class Real = float, class Codes>
detail::Owning<Codes, Real> dequantize(const QuantizedTensor<Codes>& tensor,
                                       const Options& options = {}) {
  return dequantize<Real>(tensor.codes, tensor.qparams, options);
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
