// MegEngine's Round, fake_quant_tensor and fake_quant_bias.
#pragma once

#include <optional>
#include <utility>

#include "fakequant/compat/megengine/broadcast.hpp"
#include "fakequant/compat/megengine/qparams.hpp"

namespace fakequant {
namespace compat::megengine {

template <class Tensor>
struct BiasResult {
  Tensor bias;
  std::optional<QParams> qparams;  ///< empty if the bias was left as it is
};

}  // namespace compat::megengine

namespace detail {
inline namespace FAKEQUANT_ABI {

struct RoundHalfAway : Formula {
  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(round_half_away(io.input(0)));
  }
};

template <class T>
void megengine_round(const Layout& x, const Layout& y, const Options& options) {
  Call<T> call("round", x, per_tensor(), options);
  call.output(y, "y");
  call.run(RoundHalfAway());
}

inline BroadcastParams megengine_params(const char* op, const compat::megengine::QParams& q) {
  const bool shifts = q.mode == compat::megengine::QuantMode::asymmetric;
  if (!q.dtype_meta || q.scale.empty() || (shifts && q.zero_point.empty())) {
    fail(op, {"needs a dtype, a scale and, if asymmetric, a zero point, got ", to_string(q)});
  }
  return {Convention::megengine,
          {q.dtype_meta->qmin, q.dtype_meta->qmax},
          q.scale.view(),
          shifts ? AnyView(q.zero_point.view()) : AnyView()};
}

template <class T>
void megengine_fake_quant(const Layout& x, const compat::megengine::QParams& q, const Layout& y,
                          const Options& options) {
  constexpr const char* kOp = "fake_quant_tensor";
  learned_forward_op<T>(kOp, x, megengine_params(kOp, q).against(x), y, options,
                        Overflow::infinite);
}

template <class T>
void megengine_fake_quant_backward(const Layout& dy, const Layout& x,
                                   const compat::megengine::QParams& q, const Gradient& dx,
                                   const Options& options) {
  constexpr const char* kOp = "fake_quant_tensor_backward";
  const BroadcastParams params = megengine_params(kOp, q).against(x);
  LearnedCall<T, BroadcastParams> learned(kOp, x, params, options);
  learned.call.input(dy, "dy");
  learned.call.output(dx, "dx");
  if (options.ste == Ste::identity) return pass_op<T>(kOp, dy, nullptr, dx, options);
  learned.call.run(ClippedBackward<T>(learned.quantizer()));
}

inline std::optional<compat::megengine::QParams> megengine_bias_qparams(
    const compat::megengine::QParams& input, const compat::megengine::QParams& weight) {
  using compat::megengine::QuantMode;
  for (const auto* q : {&input, &weight}) {
    const bool stored_as_int8 = q->dtype_meta && q->dtype_meta->np_dtype_str == "int8";
    if (q->scale.empty() || q->mode != QuantMode::symmetric || !stored_as_int8) return std::nullopt;
  }
  if (input.scale.values().size() != 1) {
    fail("fake_quant_bias", {"the input needs 1 scale, got ", input.scale.values().size()});
  }
  const StandardFloats floats;
  NdArray<float> scale(weight.scale.shape(), weight.scale.values());
  for (float& value : scale)
    value = (One<float>(input.scale.values()[0]) * One<float>(value)).value;
  return compat::megengine::create_qparams(QuantMode::symmetric, "qint32", scale);
}

}  // namespace FAKEQUANT_ABI
}  // namespace detail

namespace compat::megengine {
inline namespace FAKEQUANT_ABI {

/// To the nearest whole number, ties away from zero.
template <class X>
void round(const X& x, const AnyOutput& y, const Options& options = {}) {
  detail::megengine_round<detail::RealOf<X>>(AnyView(x).layout(), y.layout(), options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> round(const X& x, const Options& options = {}) {
  return detail::filled_like<detail::ElementOf<X>>(x, [&](const detail::Layout& in, auto& y) {
    detail::megengine_round<detail::RealOf<X>>(in, detail::Layout(y), options);
  });
}

/// Straight through: dx = dy.
template <class Dy>
void round_backward(const Dy& dy, const Gradient& dx, const Options& options = {}) {
  detail::pass_op<detail::RealOf<Dy>>("round_backward", AnyView(dy).layout(), nullptr, dx, options);
}

/// y = (clamp(round(inp / s) + z, qmin, qmax) - z) * s. z is any float if asymmetric, else 0.
template <class X>
void fake_quant_tensor(const X& inp, const QParams& qparams, const AnyOutput& y,
                       const Options& options = {}) {
  detail::megengine_fake_quant<detail::RealOf<X>>(AnyView(inp).layout(), qparams, y.layout(),
                                                  options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> fake_quant_tensor(const X& inp, const QParams& qparams,
                                    const Options& options = {}) {
  return detail::filled_like<detail::ElementOf<X>>(inp, [&](const detail::Layout& in, auto& y) {
    detail::megengine_fake_quant<detail::RealOf<X>>(in, qparams, detail::Layout(y), options);
  });
}

/// dx = dy where the rounded level is in range, else 0.
template <class X>
void fake_quant_tensor_backward(const AnyView& dy, const X& inp, const QParams& qparams,
                                const Gradient& dx, const Options& options = {}) {
  detail::megengine_fake_quant_backward<detail::RealOf<X>>(dy.layout(), AnyView(inp).layout(),
                                                           qparams, dx, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> fake_quant_tensor_backward(const AnyView& dy, const X& inp,
                                             const QParams& qparams, const Options& options = {}) {
  return detail::filled_like<detail::ElementOf<X>>(inp, [&](const detail::Layout& in, auto& dx) {
    detail::megengine_fake_quant_backward<detail::RealOf<X>>(dy.layout(), in, qparams, dx, options);
  });
}

/// qint32 at input scale times weight scale, if both are symmetric and stored as int8.
template <class X>
BiasResult<detail::Owning<X>> fake_quant_bias(const X& bias, const QParams& inp,
                                              const QParams& w_qat, const Options& options = {}) {
  using T = detail::RealOf<X>;
  std::optional<QParams> qparams = detail::megengine_bias_qparams(inp, w_qat);
  auto y =
      detail::filled_like<detail::ElementOf<X>>(bias, [&](const detail::Layout& in, auto& out) {
        if (!qparams) return detail::pass_op<T>("fake_quant_bias", in, nullptr, out, options);
        detail::megengine_fake_quant<T>(in, *qparams, detail::Layout(out), options);
      });
  return {std::move(y), std::move(qparams)};
}

}  // namespace FAKEQUANT_ABI
}  // namespace compat::megengine
}  // namespace fakequant
