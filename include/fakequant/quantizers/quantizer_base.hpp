// What the stateful quantizers share: switches, noise, and the forward that fills a context.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "fakequant/ops/fake_quant.hpp"
#include "fakequant/quantizers/context.hpp"
#include "fakequant/scheme/state.hpp"

namespace fakequant::detail {

/// Checks the tensors of a forward before it changes any state, and counts the groups.
template <class T>
FAKEQUANT_BOUNDARY std::size_t check_forward_op(const char* op, const Layout& x,
                                                const Granularity& granularity, const Layout& y,
                                                const Options& options) {
  Call<T> call(op, x, granularity, options);
  call.output(y, "y");
  return call.empty() ? 0 : static_cast<std::size_t>(call.groups());
}
FAKEQUANT_PREBUILT_OP(check_forward_op);

/// `Derived` has `kName`; `scheme()`; `count()`, how many raw parameters each group has;
/// `prepare(x, record, options)`, which updates its state and, if it returns true, has put the
/// parameters to quantize with in the record; and `remember(undo, groups)`, which saves what
/// `prepare` may change.
template <class Derived>
class QuantizerBase {
 public:
  /// In evaluation a forward changes nothing, and several threads may run one at once.
  void train() { training_ = true; }
  void eval() { training_ = false; }
  bool is_training() const { return training_; }

  /// When off, x and dy pass through unchanged.
  void set_quantizing(bool on) { quantizing_ = on; }
  bool is_quantizing() const { return quantizing_; }

  /// Stochastic rounding needs this, with a stream that no other quantizer has; a copy keeps its
  /// source's. Each forward in training adds one to the step.
  void set_noise(const Noise& noise) { noise_ = noise; }
  const std::optional<Noise>& noise() const { return noise_; }

  /// Fake-quantizes x into y, and fills the context. `y` may be x if no backward will need x.
  template <class X>
  FAKEQUANT_TAGGED void forward(const X& x, const AnyOutput& y, Context& context,
                                const Options& options = {}) {
    forward_into<ElementOf<X>>(AnyView(x), y, context.record_, true, options);
  }

  /// The same, into a new tensor.
  template <class X>
  FAKEQUANT_TAGGED Owning<X> forward(const X& x, Context& context, const Options& options = {}) {
    return filled_like(x, [&](const auto& in, auto& y) { forward(in, y, context, options); });
  }

  /// The same two, where no backward will follow.
  template <class X>
  FAKEQUANT_TAGGED void forward(const X& x, const AnyOutput& y, const Options& options = {}) {
    spares_.lend([&](ForwardRecord& record) {
      forward_into<ElementOf<X>>(AnyView(x), y, record, false, options);
    });
  }
  template <class X>
  FAKEQUANT_TAGGED Owning<X> forward(const X& x, const Options& options = {}) {
    return filled_like(x, [&](const auto& in, auto& y) { forward(in, y, options); });
  }

  /// Gives the y of the context's forward again, and observes nothing.
  template <class X>
  FAKEQUANT_TAGGED void replay(const X& x, const Context& context, const AnyOutput& y,
                               const Options& options = {}) const {
    const AnyView input(x);
    apply<RealOf<X>>(input, recorded(context, input.shape()), y, options);
  }

 protected:
  struct Switches {
    bool training;
    bool quantizing;
    std::optional<Noise> noise;
  };

  QuantizerBase() = default;

  /// For a framework whose quantizers clip infinities, and let large levels overflow.
  void overflow_to_infinity() {
    overflow_ = Overflow::infinite;
    clip_infinities();
  }

  void clip_infinities() { keeps_infinities_ = false; }

  FAKEQUANT_TAGGED const ForwardRecord& recorded(const Context& context, const Shape& shape) const {
    const ForwardRecord& record = context.record_;
    if (!record.author) misuse(Derived::kName, {"no forward has filled this context"});
    if (record.author != identity_.number()) {
      misuse(Derived::kName, {"another quantizer filled this context; keep one for each forward"});
    }
    if (record.shape != shape) {
      fail(Derived::kName, {"the context is that of a ", record.shape, " tensor, got ", shape});
    }
    return record;
  }

  /// The options of a quantizer's op, with the noise of the record's forward.
  FAKEQUANT_TAGGED Options options_for(const ForwardRecord& record, const Options& options) const {
    Options own;
    // By reference: a copy of the executor might allocate.
    if (!options.executor.is_serial()) {
      own.executor = [&options](std::int64_t count, Task task) {
        options.executor.run(count, task);
      };
    }
    own.noise = record.noise;
    own.shard = record.shard;
    own.ste = options.ste;
    own.non_finite = options.non_finite;
    own.keeps_infinities = keeps_infinities_ || options.keeps_infinities;
    return own;
  }

  /// The backward of a forward that passed x through.
  template <class T>
  FAKEQUANT_TAGGED void pass_back(const Layout& dy, const Context& context, const Gradient& dx,
                                  const Options& options) const {
    recorded(context, dy.shape);
    pass_op<T>(Derived::kName, dy, nullptr, dx, options);
  }

  /// The backward of a quantizer that learns nothing.
  template <class T>
  FAKEQUANT_TAGGED void straight_through(const Layout& dy, const Layout& x, const Context& context,
                                         const Gradient& dx, const Options& options,
                                         Ste by_default = Ste::clipped) const {
    const ForwardRecord& record = recorded(context, x.shape);
    if (!record.quantized) return pass_back<T>(dy, context, dx, options);
    Options own = options_for(record, options);
    own.ste = options.ste.value_or(by_default);
    fake_quant_backward_op<T>(dy, x, record.qparams, dx, own, Derived::kName);
  }

  void save_switches(State& state) const {
    state["training"] = std::vector<std::int64_t>{training_ ? 1 : 0};
    state["quantizing"] = std::vector<std::int64_t>{quantizing_ ? 1 : 0};
    std::vector<std::int64_t> noise;
    if (noise_) {
      for (const std::uint64_t word : {noise_->seed, noise_->stream, noise_->step}) {
        noise.push_back(static_cast<std::int64_t>(word));
      }
    }
    state["noise"] = noise;
  }

  FAKEQUANT_TAGGED static bool load_switch(const State& state, const char* name) {
    const std::int64_t value = state_array<std::int64_t>(Derived::kName, state, name, 1)[0];
    if (value != 0 && value != 1)
      fail(Derived::kName, {"the state's '", name, "' must be 0 or 1, got ", value});
    return value == 1;
  }

  FAKEQUANT_TAGGED static Switches load_switches(const State& state) {
    Switches switches{load_switch(state, "training"), load_switch(state, "quantizing"), {}};
    if (state_array<std::int64_t>(Derived::kName, state, "noise").empty()) return switches;
    const auto& words = state_array<std::int64_t>(Derived::kName, state, "noise", 3);
    switches.noise =
        Noise{static_cast<std::uint64_t>(words[0]), static_cast<std::uint64_t>(words[1]),
              static_cast<std::uint64_t>(words[2])};
    return switches;
  }

  void set_switches(const Switches& switches) {
    training_ = switches.training;
    quantizing_ = switches.quantizing;
    noise_ = switches.noise;
  }

 private:
  /// Makes a copy take the contexts of its source.
  friend void adopt_identity(QuantizerBase* copy, const QuantizerBase* source) {
    copy->identity_.adopt(source->identity_);
  }

  /// If it fails, the quantizer is as it was, and so is a record that `is_callers`.
  template <class Element>
  FAKEQUANT_TAGGED void forward_into(const Layout& x, const Layout& y, ForwardRecord& record,
                                     bool is_callers, const Options& options) {
    using T = RealOf<View<Element>>;
    auto& self = static_cast<Derived&>(*this);
    const std::size_t groups =
        check_forward_op<T>(Derived::kName, x, self.scheme().granularity, y, options);
    const bool stochastic = quantizing_ && self.scheme().rounding == Rounding::stochastic;
    if (stochastic && !noise_) {
      misuse(Derived::kName,
             {"stochastic rounding needs set_noise({seed, stream}), with a stream of its own"});
    }
    Undo undo;
    if (is_callers) record.remember(undo, groups, groups * self.count());
    if (training_) self.remember(undo, groups);
    record.quantized = x.size() > 0 && self.prepare(typed_view<Element>(x), record, options);
    record.author = identity_.number();
    record.shape = x.shape;
    record.noise = stochastic ? noise_ : std::nullopt;
    record.shard = options.shard;
    apply<T>(x, record, y, options);
    if (stochastic && training_ && record.quantized) ++noise_->step;
    undo.keep();
  }

  template <class T>
  FAKEQUANT_TAGGED void apply(const Layout& x, const ForwardRecord& record, const Layout& y,
                              const Options& options) const {
    if (!record.quantized) return copy_op<T>(Derived::kName, x, y, /*is_forward=*/true, options);
    fake_quant_op<T>(x, record.qparams, y, nullptr, options_for(record, options), Derived::kName,
                     overflow_);
  }

  Identity identity_;
  bool training_ = true;
  bool quantizing_ = true;
  bool keeps_infinities_ = true;
  std::optional<Noise> noise_;
  Overflow overflow_ = Overflow::saturate;
  SpareRecords spares_;
};

}  // namespace fakequant::detail
