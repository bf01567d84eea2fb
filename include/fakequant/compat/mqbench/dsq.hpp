// MQBench's DSQ: alpha is a constant, and only x gets a gradient.
#pragma once

#include <cstdint>
#include <utility>

#include "fakequant/compat/mqbench/observers.hpp"
#include "fakequant/ops/dsq.hpp"
#include "fakequant/quantizers/fake_quantize.hpp"

namespace fakequant::detail {

FAKEQUANT_TAGGED inline double check_mqbench_alpha(const char* op, double alpha) {
  if (!is_finite(alpha) || alpha < 0x1p-10 || alpha > 1 - 0x1p-10) {
    fail(op, {"alpha must be in [2^-10, 1 - 2^-10], got ", alpha});
  }
  return alpha;
}

FAKEQUANT_TAGGED inline Scheme mqbench_dsq_scheme(const char* op, const IntFormat& range,
                                                  const Granularity& granularity, double alpha) {
  check_mqbench_alpha(op, alpha);
  Scheme scheme = affine(range, granularity);
  scheme.convention = Convention::mqbench_dsq;
  return scheme;
}

template <class T>
FAKEQUANT_BOUNDARY void mqbench_dsq_backward(const char* op, const Layout& dy, const Layout& x,
                                             const AnyQParams& q, double alpha, const Gradient& dx,
                                             const Options& options) {
  Call<T> call(op, x, q.scheme().granularity, options);
  const auto group = call.params(q);
  const auto narrowed = static_cast<T>(alpha);
  const ParamOperand<T> shared{&narrowed, true};
  const auto curve = Estimator<DsqParams>::more_params<3>(call, &shared);
  const auto dy_in = call.input(dy, "dy");
  call.run(DsqBackward<T>(group.levels), group, curve, dy_in, call.gradient(dx, "dx"));
}
FAKEQUANT_PREBUILT_OP(mqbench_dsq_backward);

}  // namespace fakequant::detail

namespace fakequant::compat::mqbench {
inline namespace FAKEQUANT_ABI {

/// (round(clamp(x / scale + zero_point, quant_min, quant_max)) - zero_point) * scale.
template <class X>
detail::Owning<X> dsq_function_per_tensor(const X& x, float scale, std::int64_t zero_point,
                                          std::int64_t quant_min, std::int64_t quant_max,
                                          double alpha, const Options& options = {}) {
  const Scheme scheme = detail::mqbench_dsq_scheme("dsq_function_per_tensor",
                                                   {quant_min, quant_max}, per_tensor(), alpha);
  return detail::fake_quant_like(x, QParams(scheme, scale, zero_point), options,
                                 detail::Overflow::infinite);
}

/// dy times the slope of the tanh between x's two levels; 0 strictly outside the range.
template <class X>
detail::Owning<X> dsq_function_per_tensor_backward(const AnyView& dy, const X& x, float scale,
                                                   std::int64_t zero_point, std::int64_t quant_min,
                                                   std::int64_t quant_max, double alpha,
                                                   const Options& options = {}) {
  constexpr const char* kOp = "dsq_function_per_tensor_backward";
  const QParams q(detail::mqbench_dsq_scheme(kOp, {quant_min, quant_max}, per_tensor(), alpha),
                  scale, zero_point);
  return detail::filled_like(x, [&](const auto& in, auto& dx) {
    detail::mqbench_dsq_backward<detail::RealOf<X>>(kOp, dy, AnyView(in), q, alpha, dx, options);
  });
}

/// The same two, with a scale and a zero point for each index along `ch_axis`.
template <class X>
detail::Owning<X> dsq_function_per_channel(const X& x, const AnyView& scale,
                                           const AnyView& zero_point, std::int64_t quant_min,
                                           std::int64_t quant_max, int ch_axis, double alpha,
                                           const Options& options = {}) {
  const Scheme scheme = detail::mqbench_dsq_scheme(
      "dsq_function_per_channel", {quant_min, quant_max}, per_channel(ch_axis), alpha);
  return detail::fake_quant_like(x, QParamsView{scheme, scale, zero_point}, options,
                                 detail::Overflow::infinite);
}

template <class X>
detail::Owning<X> dsq_function_per_channel_backward(const AnyView& dy, const X& x,
                                                    const AnyView& scale, const AnyView& zero_point,
                                                    std::int64_t quant_min, std::int64_t quant_max,
                                                    int ch_axis, double alpha,
                                                    const Options& options = {}) {
  constexpr const char* kOp = "dsq_function_per_channel_backward";
  const QParamsView q{
      detail::mqbench_dsq_scheme(kOp, {quant_min, quant_max}, per_channel(ch_axis), alpha), scale,
      zero_point};
  return detail::filled_like(x, [&](const auto& in, auto& dx) {
    detail::mqbench_dsq_backward<detail::RealOf<X>>(kOp, dy, AnyView(in), q, alpha, dx, options);
  });
}

}  // namespace FAKEQUANT_ABI

/// Observes in training, and only then: it has no switch for its observer.
template <class Observer>
class DSQFakeQuantize : protected fakequant::FakeQuantize<Observer> {
  using Main = fakequant::FakeQuantize<Observer>;

 public:
  FAKEQUANT_TAGGED explicit DSQFakeQuantize(Observer observer, double alpha = 0.4)
      : Main(std::move(observer)), alpha_(detail::check_mqbench_alpha(kName, alpha)) {
    this->observer().use_convention(Convention::mqbench_dsq);
    this->overflow_to_infinity();
  }

  using Main::eval, Main::is_training, Main::train;
  using Main::forward, Main::load_state, Main::qparams, Main::replay, Main::state;

  double alpha() const { return alpha_; }
  FAKEQUANT_TAGGED QParams calculate_qparams() const { return qparams(); }
  const Observer& activation_post_process() const { return this->observer(); }

  void enable_fake_quant(bool enabled = true) { this->set_quantizing(enabled); }
  void disable_fake_quant() { enable_fake_quant(false); }
  bool fake_quant_enabled() const { return this->is_quantizing(); }

  /// The gradient of the context's forward.
  template <class X>
  FAKEQUANT_TAGGED void backward(const AnyView& dy, const X& x, const Context& context,
                                 const Gradient& dx, const Options& options = {}) const {
    if (!context.quantized()) return Main::backward(dy, x, context, dx, options);
    const AnyView input(x);
    Main::recorded(context, input.shape());
    detail::mqbench_dsq_backward<detail::RealOf<X>>(kName, dy, input, context.qparams(), alpha_, dx,
                                                    options);
  }

  /// The same, into a new tensor like x.
  template <class X>
  FAKEQUANT_TAGGED detail::Owning<X> backward(const AnyView& dy, const X& x, const Context& context,
                                              const Options& options = {}) const {
    return detail::filled_like(
        x, [&](const auto& in, auto& dx) { backward(dy, in, context, dx, options); });
  }

 private:
  static constexpr const char* kName = "DSQFakeQuantize";

  double alpha_;
};

}  // namespace fakequant::compat::mqbench
