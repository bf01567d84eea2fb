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

struct RoundHalfAway : Formula {
  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(kY, round_half_away(io.input(kX)));
  }
};

FAKEQUANT_TAGGED inline BroadcastParams megengine_params(const char* op,
                                                         const compat::megengine::QParams& q) {
  const bool shifts = q.mode == compat::megengine::QuantMode::asymmetric;
  if (!q.dtype_meta || q.scale.empty() || (shifts && q.zero_point.empty())) {
    fail(op, {"needs a dtype, a scale and, if asymmetric, a zero point, got ", to_string(q)});
  }
  return {Convention::megengine,
          {q.dtype_meta->qmin, q.dtype_meta->qmax},
          q.scale.view(),
          shifts ? AnyView(q.zero_point.view()) : AnyView()};
}

FAKEQUANT_TAGGED inline std::optional<compat::megengine::QParams> megengine_bias_qparams(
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

template <class T>
FAKEQUANT_BOUNDARY void megengine_round(const Layout& x, const Layout& y, const Options& options) {
  Call<T> call("round", x, per_tensor(), options);
  call.run(RoundHalfAway(), call.output(y, "y"));
}
FAKEQUANT_PREBUILT_OP(megengine_round);

template <class T>
FAKEQUANT_BOUNDARY void megengine_fake_quant_backward(const Layout& dy, const Layout& x,
                                                      const compat::megengine::QParams& q,
                                                      const Gradient& dx, const Options& options) {
  constexpr const char* kOp = "fake_quant_tensor_backward";
  const BroadcastParams params = megengine_params(kOp, q);
  MegEngineCall<T> call(kOp, x, params, options);
  const auto dy_in = call.input(dy, "dy");
  const auto dx_out = call.gradient(dx, "dx");
  if (options.ste == Ste::identity) return pass_op<T>(kOp, dy, nullptr, dx, options);
  call.run(ClippedBackward<T>(call.group.levels), call.group, dy_in, dx_out);
}
FAKEQUANT_PREBUILT_OP(megengine_fake_quant_backward);

}  // namespace detail

namespace compat::megengine {
inline namespace FAKEQUANT_ABI {

/// To the nearest whole number, ties away from zero.
template <class X>
void round(const X& x, const AnyOutput& y, const Options& options = {}) {
  detail::megengine_round<detail::RealOf<X>>(AnyView(x), y, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> round(const X& x, const Options& options = {}) {
  return detail::filled_like(x, [&](const auto& in, auto& y) { round(in, y, options); });
}

/// Straight through: dx = dy.
template <class Dy>
void round_backward(const Dy& dy, const Gradient& dx, const Options& options = {}) {
  detail::pass_op<detail::RealOf<Dy>>("round_backward", AnyView(dy), nullptr, dx, options);
}

/// y = (clamp(round(inp / s) + z, qmin, qmax) - z) * s. z is any float if asymmetric, else 0.
template <class X>
void fake_quant_tensor(const X& inp, const QParams& qparams, const AnyOutput& y,
                       const Options& options = {}) {
  constexpr const char* kOp = "fake_quant_tensor";
  detail::megengine_forward<detail::RealOf<X>>(kOp, AnyView(inp),
                                               detail::megengine_params(kOp, qparams), y, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> fake_quant_tensor(const X& inp, const QParams& qparams,
                                    const Options& options = {}) {
  return detail::filled_like(
      inp, [&](const auto& in, auto& y) { fake_quant_tensor(in, qparams, y, options); });
}

/// dx = dy where the rounded level is in range, else 0.
template <class X>
void fake_quant_tensor_backward(const AnyView& dy, const X& inp, const QParams& qparams,
                                const Gradient& dx, const Options& options = {}) {
  detail::megengine_fake_quant_backward<detail::RealOf<X>>(dy, AnyView(inp), qparams, dx, options);
}

/// The same, into a new tensor.
template <class X>
detail::Owning<X> fake_quant_tensor_backward(const AnyView& dy, const X& inp,
                                             const QParams& qparams, const Options& options = {}) {
  return detail::filled_like(inp, [&](const auto& in, auto& dx) {
    fake_quant_tensor_backward(dy, in, qparams, dx, options);
  });
}

/// qint32 at input scale times weight scale, if both are symmetric and stored as int8.
template <class X>
BiasResult<detail::Owning<X>> fake_quant_bias(const X& bias, const QParams& inp,
                                              const QParams& w_qat, const Options& options = {}) {
  std::optional<QParams> qparams = detail::megengine_bias_qparams(inp, w_qat);
  auto y = detail::filled_like(bias, [&](const auto& in, auto& out) {
    if (qparams) return fake_quant_tensor(in, *qparams, out, options);
    detail::pass_op<detail::RealOf<X>>("fake_quant_bias", AnyView(in), nullptr, out, options);
  });
  return {std::move(y), std::move(qparams)};
}

}  // namespace FAKEQUANT_ABI
}  // namespace compat::megengine
}  // namespace fakequant
