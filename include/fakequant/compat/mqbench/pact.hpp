// MQBench's PACT: a learned clip, followed by PyTorch's fake quantization of the clipped range.
#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "fakequant/compat/mqbench/observers.hpp"
#include "fakequant/ops/fake_quant.hpp"

namespace fakequant::detail {

/// What one forward does. An end that does not clip is infinite.
struct MqbenchClip {
  float lower = 0;
  float upper = 0;
  bool quantizes = false;
};

template <class T>
struct MqbenchPact : LevelFormula<T> {
  MqbenchClip clip;

  template <class Io, class V = typename Io::V>
  FAKEQUANT_FORMULA Level<General, V> clipped_level(const V& x, const Io& io) const noexcept {
    return level_of<General>(this->levels, clamp(x, V(clip.lower), V(clip.upper)), this->group(io),
                             io.noise_source());
  }

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto at = clipped_level(io.input(Formula::kX), io);
    io.output(Formula::kY, clip.quantizes ? at.value() : at.x);
  }
};

template <class T>
struct MqbenchPactBackward : MqbenchPact<T> {
  enum Input { kX, kDy, kInputs };
  enum Output { kDx, kOutputs };
  enum Sum { kBelow, kAbove, kSums };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V x = io.input(kX);
    const auto below = x < V(this->clip.lower);
    const auto above = x > V(this->clip.upper);
    const V dy = this->clip.quantizes ? keep(this->clipped_level(x, io).inside(), io.input(kDy))
                                      : io.input(kDy);
    io.output(kDx, select(below | above, V(0), dy));
    io.add(kBelow, keep(below, dy));
    io.add(kAbove, keep(above, dy));
  }
};

template <class T>
FAKEQUANT_BOUNDARY void mqbench_pact_op(const char* op, const Layout& x, const QParams& q,
                                        const MqbenchClip& clip, const Layout& y,
                                        const Options& options) {
  Call<T> call(op, x, per_tensor(), options);
  const auto group = call.params(q);
  call.count_non_finite();
  call.run(MqbenchPact<T>{LevelFormula<T>(group.levels), clip}, group, call.output(y, "y"));
}
FAKEQUANT_PREBUILT_OP(mqbench_pact_op);

/// Returns the gradients of the lower and the upper end.
template <class T>
FAKEQUANT_BOUNDARY std::array<double, 2> mqbench_pact_backward_op(const char* op, const Layout& dy,
                                                                  const Layout& x, const QParams& q,
                                                                  const MqbenchClip& clip,
                                                                  const Gradient& dx,
                                                                  const Options& options) {
  using F = MqbenchPactBackward<T>;
  Call<T> call(op, x, per_tensor(), options);
  const auto group = call.params(q);
  const auto dy_in = call.input(dy, "dy");
  const Results results =
      call.run(F{{LevelFormula<T>(group.levels), clip}}, group, dy_in, call.gradient(dx, "dx"));
  return {results.sums[F::kBelow][0], results.sums[F::kAbove][0]};
}
FAKEQUANT_PREBUILT_OP(mqbench_pact_backward_op);

}  // namespace fakequant::detail

namespace fakequant::compat::mqbench {

/// What one forward of a PACTFakeQuantize did, for its backward.
class PactContext {
  friend class PACTFakeQuantize;

  bool filled_ = false;
  Shape shape_;
  QParams qparams_;
  detail::MqbenchClip clip_;
};

/// The gradients of the two parameters. That of `n_alpha` is 0 under a symmetric qscheme.
struct AlphaGradients {
  float alpha;
  float n_alpha;
};

/// Per tensor. It clips, and so learns, only while its observer is enabled. The lower end is 0 for
/// a batch with no negative value; otherwise `n_alpha`, or `-alpha` under a symmetric qscheme.
class PACTFakeQuantize {
 public:
  /// The learned ends, for the optimizer to update.
  float alpha;
  float n_alpha;

  FAKEQUANT_TAGGED explicit PACTFakeQuantize(const ObserverArgs& args = {}, float initial_alpha = 6)
      : alpha(initial_alpha),
        n_alpha(-initial_alpha),
        range_(kName, with_no_memory(args), detail::TorchUpdate::blend) {
    if (range_.scheme().granularity != per_tensor())
      detail::fail(kName, {"needs a per-tensor qscheme"});
    check_ends(n_alpha, alpha);
  }

  void enable_observer(bool enabled = true) { observing_ = enabled; }
  void disable_observer() { enable_observer(false); }
  bool observer_enabled() const { return observing_; }

  void enable_fake_quant(bool enabled = true) { quantizing_ = enabled; }
  void disable_fake_quant() { enable_fake_quant(false); }
  bool fake_quant_enabled() const { return quantizing_; }

  /// From the ends of the last forward that clipped.
  FAKEQUANT_TAGGED QParams calculate_qparams() const { return range_.qparams(); }

  /// Clips and fake-quantizes x into y, which may be x, and fills the context.
  template <class X>
  FAKEQUANT_TAGGED void forward(const X& x, const AnyOutput& y, PactContext& context,
                                const Options& options = {}) {
    using T = detail::RealOf<X>;
    const AnyView input(x);
    detail::Undo undo;
    undo.save_observer(range_, 1);
    detail::QParamsAccess::remember(context.qparams_, undo, 1);
    const detail::StandardFloats floats;
    const float far = detail::infinity<detail::One<float>>().value;
    detail::MqbenchClip clip{-far, far, quantizing_};
    if (observing_ && input.layout().size() > 0) {
      detail::Arena arena;
      const bool negative =
          *detail::ranges_op<T>(kName, input, per_tensor(), options, arena).least < 0;
      const float lower = range_.is_symmetric() ? -alpha : n_alpha;
      check_ends(lower, alpha);
      range_.observe(std::array<float, 2>{negative ? lower : 0, alpha});
      clip = {negative ? lower : -far, alpha, quantizing_};
    }
    range_.qparams(context.qparams_);
    detail::mqbench_pact_op<T>(kName, input, context.qparams_, clip, y, options);
    context.clip_ = clip;
    context.shape_ = input.shape();
    context.filled_ = true;
    undo.keep();
  }

  /// The same, into a new tensor.
  template <class X>
  FAKEQUANT_TAGGED detail::Owning<X> forward(const X& x, PactContext& context,
                                             const Options& options = {}) {
    return detail::filled_like(x,
                               [&](const auto& in, auto& y) { forward(in, y, context, options); });
  }

  /// Writes dx. Each end gets the gradient of the values that it replaced.
  template <class X>
  FAKEQUANT_TAGGED AlphaGradients backward(const AnyView& dy, const X& x,
                                           const PactContext& context, const Gradient& dx,
                                           const Options& options = {}) const {
    using T = detail::RealOf<X>;
    const AnyView input(x);
    if (!context.filled_) detail::misuse(kName, {"no forward has filled this context"});
    if (context.shape_ != input.shape()) {
      detail::fail(kName,
                   {"the context is that of a ", context.shape_, " tensor, got ", input.shape()});
    }
    const detail::StandardFloats floats;
    const auto [below, above] = detail::mqbench_pact_backward_op<T>(
        kName, dy, input, context.qparams_, context.clip_, dx, options);
    if (range_.is_symmetric()) return {static_cast<float>(above - below), 0};
    return {static_cast<float>(above), static_cast<float>(below)};
  }

  FAKEQUANT_TAGGED State state() const {
    State state = range_.state();
    state["alpha"] = std::vector<float>{alpha};
    state["n_alpha"] = std::vector<float>{n_alpha};
    state["observer_enabled"] = std::vector<std::int64_t>{observing_ ? 1 : 0};
    state["fake_quant_enabled"] = std::vector<std::int64_t>{quantizing_ ? 1 : 0};
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_TAGGED void load_state(const State& state) {
    PACTFakeQuantize loaded = *this;
    loaded.range_.load_state(state);
    loaded.alpha = detail::state_array<float>(kName, state, "alpha", 1)[0];
    loaded.n_alpha = detail::state_array<float>(kName, state, "n_alpha", 1)[0];
    check_ends(range_.is_symmetric() ? -loaded.alpha : loaded.n_alpha, loaded.alpha);
    loaded.observing_ =
        detail::state_array<std::int64_t>(kName, state, "observer_enabled", 1)[0] != 0;
    loaded.quantizing_ =
        detail::state_array<std::int64_t>(kName, state, "fake_quant_enabled", 1)[0] != 0;
    *this = std::move(loaded);
  }

 private:
  static constexpr const char* kName = "mqbench::PACTFakeQuantize";

  static ObserverArgs with_no_memory(ObserverArgs args) {
    args.ema_ratio = 0;
    return args;
  }

  FAKEQUANT_TAGGED static void check_ends(float lower, float upper) {
    if (!detail::is_finite(lower) || !detail::is_finite(upper) || upper < 0 || lower > upper) {
      detail::fail(kName, {"its ends must be finite and in order, with alpha >= 0, got [", lower,
                           ", ", upper, "]"});
    }
  }

  detail::MqbenchObserver range_;
  bool observing_ = true;
  bool quantizing_ = true;
};

}  // namespace fakequant::compat::mqbench
