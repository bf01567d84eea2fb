// PyTorch's stateless ops. The learnable ones lose their leading underscore.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fakequant/compat/pytorch/types.hpp"
#include "fakequant/functional/arithmetic.hpp"
#include "fakequant/ops/lsq.hpp"
#include "fakequant/ops/quantize.hpp"

namespace fakequant::compat::pytorch {

/// A fake-quantized tensor, and 1 for each element whose gradient passes.
template <class Tensor>
struct Masked {
  Tensor output;
  fakequant::detail::Owning<Tensor, std::uint8_t> mask;
};

}  // namespace fakequant::compat::pytorch

namespace fakequant::detail {
namespace FAKEQUANT_ABI {

/// 1 where the gradient passes: everywhere, unless `clips`.
template <class T>
struct TorchMask : LevelFormula<T> {
  static constexpr int kStagedWidth = 16;
  bool clips;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const typename Io::V one(1);
    io.output(Formula::kY, clips ? keep(this->level(io).inside(), one) : one);
  }
};

inline QParams torch_tensor_params(const IntFormat& range, double scale, std::int64_t zero_point) {
  return {compat::pytorch::scheme(range), scale, zero_point};
}

/// The element type of the zero points chooses the arithmetic.
inline QParamsView torch_channel_params(const IntFormat& range, const AnyView& scale,
                                        const AnyView& zero_point, int axis) {
  Scheme scheme = compat::pytorch::scheme(range, per_channel(axis));
  if (is_real(zero_point.layout().type)) scheme.convention = Convention::pytorch_float_zero_point;
  return {scheme, scale, zero_point};
}

template <compat::pytorch::DType Type>
struct TorchCode {
  using DType = compat::pytorch::DType;
  static_assert(Type == DType::quint8 || Type == DType::qint8 || Type == DType::qint32,
                "fakequant: a quantized tensor holds quint8, qint8 or qint32");
  using type =
      std::conditional_t<Type == DType::quint8, std::uint8_t,
                         std::conditional_t<Type == DType::qint8, std::int8_t, std::int32_t>>;
};

}  // namespace FAKEQUANT_ABI

/// Unless `quantizes`, x passes through and the mask is all ones.
template <class T>
FAKEQUANT_BOUNDARY void torch_cachemask_op(const char* op, const Layout& x, const AnyQParams& q,
                                           bool quantizes, const Layout& y, const Layout& mask,
                                           const Options& options) {
  if (quantizes) {
    fake_quant_op<T>(x, q, y, nullptr, options, op, Overflow::infinite);
  } else {
    copy_op<T>(op, x, y, /*is_forward=*/true, options);
  }
  Call<T> call(op, x, q.scheme().granularity, options);
  const auto group = call.params(q);
  call.run(TorchMask<T>{LevelFormula<T>(group.levels), quantizes}, group,
           call.output_codes(mask, "the mask", {0, 1}));
}
FAKEQUANT_PREBUILT_OP(torch_cachemask_op);

template <class T>
FAKEQUANT_BOUNDARY void torch_gate_op(const char* op, const Layout& dy, const Layout& mask,
                                      const Layout& dx, const Options& options) {
  Call<T> call(op, dy, per_tensor(), options, "grad");
  const auto mask_in = call.input(mask, "the mask", true);
  call.run(Arithmetic{{}, Operation::gate}, mask_in, call.output(dx, "dx"));
}
FAKEQUANT_PREBUILT_OP(torch_gate_op);

template <class X>
FAKEQUANT_TAGGED compat::pytorch::Masked<Owning<X>> torch_cachemask(const char* op, const Layout& x,
                                                                    const AnyQParams& q,
                                                                    bool quantizes,
                                                                    const Options& options) {
  compat::pytorch::Masked<Owning<X>> result{make_like<X>(x.shape),
                                            make_like<Owning<X>, std::uint8_t>(x.shape)};
  torch_cachemask_op<RealOf<X>>(op, x, q, quantizes, Layout(result.output), Layout(result.mask),
                                options);
  return result;
}

template <class Grad>
FAKEQUANT_TAGGED Owning<Grad> torch_cachemask_backward(const char* op, const Grad& grad,
                                                       const Layout& mask, const Options& options) {
  return filled_like(grad, [&](const auto& dy, auto& dx) {
    torch_gate_op<RealOf<Grad>>(op, Layout(dy), mask, Layout(dx), options);
  });
}

}  // namespace fakequant::detail

namespace fakequant::compat::pytorch {
inline namespace FAKEQUANT_ABI {

/// (clamp(round(x * (1 / scale)) + zero_point, quant_min, quant_max) - zero_point) * scale.
template <class X>
detail::Owning<X> fake_quantize_per_tensor_affine(const X& x, double scale, std::int64_t zero_point,
                                                  std::int64_t quant_min, std::int64_t quant_max,
                                                  const Options& options = {}) {
  return detail::fake_quant_like(
      x, detail::torch_tensor_params({quant_min, quant_max}, scale, zero_point), options,
      detail::Overflow::infinite);
}

/// The same, with its mask.
template <class X>
Masked<detail::Owning<X>> fake_quantize_per_tensor_affine_cachemask(const X& x, double scale,
                                                                    std::int64_t zero_point,
                                                                    std::int64_t quant_min,
                                                                    std::int64_t quant_max,
                                                                    const Options& options = {}) {
  return detail::torch_cachemask<X>(
      "fake_quantize_per_tensor_affine_cachemask", AnyView(x),
      detail::torch_tensor_params({quant_min, quant_max}, scale, zero_point), true, options);
}

/// `grad` where the mask is set, else 0.
template <class Grad>
detail::Owning<Grad> fake_quantize_per_tensor_affine_cachemask_backward(
    const Grad& grad, const AnyView& mask, const Options& options = {}) {
  return detail::torch_cachemask_backward("fake_quantize_per_tensor_affine_cachemask_backward",
                                          grad, mask, options);
}

/// Zero points of an integer type are added after rounding, and those of a float type before.
template <class X>
detail::Owning<X> fake_quantize_per_channel_affine(const X& x, const AnyView& scale,
                                                   const AnyView& zero_point, int axis,
                                                   std::int64_t quant_min, std::int64_t quant_max,
                                                   const Options& options = {}) {
  return detail::fake_quant_like(
      x, detail::torch_channel_params({quant_min, quant_max}, scale, zero_point, axis), options,
      detail::Overflow::infinite);
}

/// The same, with its mask.
template <class X>
Masked<detail::Owning<X>> fake_quantize_per_channel_affine_cachemask(
    const X& x, const AnyView& scale, const AnyView& zero_point, int axis, std::int64_t quant_min,
    std::int64_t quant_max, const Options& options = {}) {
  return detail::torch_cachemask<X>(
      "fake_quantize_per_channel_affine_cachemask", AnyView(x),
      detail::torch_channel_params({quant_min, quant_max}, scale, zero_point, axis), true, options);
}

/// `grad` where the mask is set, else 0.
template <class Grad>
detail::Owning<Grad> fake_quantize_per_channel_affine_cachemask_backward(
    const Grad& grad, const AnyView& mask, const Options& options = {}) {
  return detail::torch_cachemask_backward("fake_quantize_per_channel_affine_cachemask_backward",
                                          grad, mask, options);
}

/// `lsq`, with one scale and one zero point, which is rounded and clamped.
template <class X>
detail::Owning<X> fake_quantize_learnable_per_tensor_affine(
    const X& x, const AnyView& scale, const AnyView& zero_point, std::int64_t quant_min,
    std::int64_t quant_max, double grad_factor = 1, const Options& options = {}) {
  const LsqParams params{scheme({quant_min, quant_max}), scale, zero_point, grad_factor};
  return detail::learned_forward(x, params, options, detail::Overflow::infinite);
}

/// `grad_factor` multiplies the gradients of the scale and the zero point.
template <class X>
LsqGradients<detail::Owning<X>> fake_quantize_learnable_per_tensor_affine_backward(
    const AnyView& grad, const X& x, const AnyView& scale, const AnyView& zero_point,
    std::int64_t quant_min, std::int64_t quant_max, double grad_factor = 1,
    const Options& options = {}) {
  return lsq_backward(grad, x, {scheme({quant_min, quant_max}), scale, zero_point, grad_factor},
                      options);
}

/// `lsq`, with a scale and a zero point for each index along `axis`.
template <class X>
detail::Owning<X> fake_quantize_learnable_per_channel_affine(
    const X& x, const AnyView& scale, const AnyView& zero_point, int axis, std::int64_t quant_min,
    std::int64_t quant_max, double grad_factor = 1, const Options& options = {}) {
  const LsqParams params{scheme({quant_min, quant_max}, per_channel(axis)), scale, zero_point,
                         grad_factor};
  return detail::learned_forward(x, params, options, detail::Overflow::infinite);
}

/// `grad_factor` multiplies the gradients of the scales and the zero points.
template <class X>
LsqGradients<detail::Owning<X>> fake_quantize_learnable_per_channel_affine_backward(
    const AnyView& grad, const X& x, const AnyView& scale, const AnyView& zero_point, int axis,
    std::int64_t quant_min, std::int64_t quant_max, double grad_factor = 1,
    const Options& options = {}) {
  return lsq_backward(
      grad, x, {scheme({quant_min, quant_max}, per_channel(axis)), scale, zero_point, grad_factor},
      options);
}

/// The dtype is a template argument, since it is the element type of the codes.
template <DType Type, class X, class Code = typename detail::TorchCode<Type>::type>
QuantizedTensor<detail::Owning<X, Code>> quantize_per_tensor(const X& x, double scale,
                                                             std::int64_t zero_point,
                                                             const Options& options = {}) {
  return quantize<Code>(x, detail::torch_tensor_params(iinfo(Type), scale, zero_point), options);
}

/// The same, with a scale and an integer zero point for each index along `axis`.
template <DType Type, class X, class Scales, class ZeroPoints,
          class Code = typename detail::TorchCode<Type>::type>
QuantizedTensor<detail::Owning<X, Code>> quantize_per_channel(const X& x, const Scales& scales,
                                                              const ZeroPoints& zero_points,
                                                              int axis,
                                                              const Options& options = {}) {
  return quantize<Code>(x, QParams(scheme(iinfo(Type), per_channel(axis)), scales, zero_points),
                        options);
}

using fakequant::dequantize;

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::compat::pytorch
