// An observer and `fake_quant`, as a layer.
#pragma once

#include <cstddef>
#include <utility>

#include "fakequant/observers/moving_average.hpp"
#include "fakequant/quantizers/quantizer_base.hpp"

namespace fakequant {

/// In training, a forward observes x and then quantizes it.
///
/// An observer of your own needs `scheme()`, `observe(View<const T>, const Options&)`, `ready()`
/// and `qparams()`; and `state()` and `load_state()`, if the quantizer is to be saved.
template <class Observer = MovingAverageObserver>
class FakeQuantize : public detail::QuantizerBase<FakeQuantize<Observer>> {
 public:
  explicit FakeQuantize(Observer observer) : observer_(std::move(observer)) {
    using detail::has_given_range;
    if (has_given_range(&observer_)) this->clip_infinities();
  }
  FAKEQUANT_TAGGED explicit FakeQuantize(const Scheme& scheme) : observer_(scheme) {}

  decltype(auto) scheme() const { return observer_.scheme(); }
  Observer& observer() { return observer_; }
  const Observer& observer() const { return observer_; }

  /// When off, the parameters stay as they are.
  void set_observing(bool on) { observing_ = on; }
  bool is_observing() const { return observing_; }

  bool ready() const { return observer_.ready(); }
  FAKEQUANT_TAGGED QParams qparams() const { return observer_.qparams(); }

  /// The straight-through gradient of the context's forward.
  template <class X>
  FAKEQUANT_TAGGED void backward(const AnyView& dy, const X& x, const Context& context,
                                 const Gradient& dx, const Options& options = {}) const {
    Base::template straight_through<detail::RealOf<X>>(dy, AnyView(x), context, dx, options);
  }

  /// The same, into a new tensor like x.
  template <class X>
  FAKEQUANT_TAGGED detail::Owning<X> backward(const AnyView& dy, const X& x,
                                              const Context& context) const {
    return backward(dy, x, context, Options());
  }

  /// The same, with options.
  template <class X, class Given, detail::IfOptions<Given> = 0>
  FAKEQUANT_TAGGED detail::Owning<X> backward(const AnyView& dy, const X& x, const Context& context,
                                              const Given& options) const {
    return detail::filled_like(
        x, [&](const auto& in, auto& dx) { backward(dy, in, context, dx, options); });
  }

  FAKEQUANT_TAGGED State state() const {
    State state = detail::state_of(kName, scheme());
    this->save_switches(state);
    state["observing"] = std::vector<std::int64_t>{observing_ ? 1 : 0};
    insert_state(state, "observer", observer_.state());
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_TAGGED void load_state(const State& state) {
    detail::check_state_of(kName, state, kName, scheme());
    const auto switches = Base::load_switches(state);
    const bool observing = Base::load_switch(state, "observing");
    Observer loaded = observer_;
    loaded.load_state(extract_state(state, "observer"));
    observer_ = std::move(loaded);
    observing_ = observing;
    this->set_switches(switches);
  }

 private:
  using Base = detail::QuantizerBase<FakeQuantize>;
  friend Base;
  static constexpr const char* kName = "FakeQuantize";

  static std::size_t count() { return 0; }

  FAKEQUANT_TAGGED void remember(detail::Undo& undo, std::size_t groups) {
    if (observing_ && groups > 0) undo.save_observer(observer_, groups);
  }

  template <class T>
  FAKEQUANT_TAGGED bool prepare(const View<const T>& x, detail::ForwardRecord& record,
                                const Options& options) {
    const bool observes = observing_ && this->is_training();
    if (observes) observer_.observe(x, options);
    // A first batch with no finite value gives no range, and passes through.
    if (!this->is_quantizing() || (observes && !ready())) return false;
    if (!ready()) {
      detail::misuse(kName, {"it cannot quantize before it has observed a finite value, and ",
                             observing_ ? "it is in evaluation" : "observing is off"});
    }
    detail::write_qparams(observer_, record.qparams);
    return true;
  }

  Observer observer_;
  bool observing_ = true;
};

FakeQuantize(const Scheme&)->FakeQuantize<>;

/// For weights: symmetric, with a scale for each channel that follows the present weights.
FAKEQUANT_LAZY FakeQuantize<> weight_fake_quantize(const Format& format = qint8,
                                                   int channel_axis = 0) {
  return FakeQuantize<>(MovingAverageObserver(symmetric(format, per_channel(channel_axis)), 0));
}

/// For activations: affine, with one scale from a moving average.
FAKEQUANT_LAZY FakeQuantize<> activation_fake_quantize(const Format& format = quint8) {
  return FakeQuantize<>(format.kind() == FormatKind::integer ? affine(format) : symmetric(format));
}

}  // namespace fakequant
