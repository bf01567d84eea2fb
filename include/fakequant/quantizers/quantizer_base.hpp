// What the stateful quantizers share: switches, noise, and the forward that fills a context.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "fakequant/core/scheme_state.hpp"
#include "fakequant/ops/fake_quant.hpp"

namespace fakequant {
namespace detail {

/// Tells quantizers apart. It follows a move; a copy gets its own, and assignment keeps the
/// target's.
class Identity {
 public:
  Identity() = default;
  Identity(const Identity& /*other*/) {}
  Identity(Identity&&) = default;
  Identity& operator=(const Identity& /*other*/) {
    return *this;
  }  // NOLINT(bugprone-unhandled-self-assignment)
  Identity& operator=(Identity&&) = default;

  std::uint64_t number() const { return number_; }

 private:
  // Each shared library may count on its own, so each starts from its own address.
  static inline std::atomic<std::uint64_t> made{0};
  std::uint64_t number_ = mix64(reinterpret_cast<std::uintptr_t>(&made)) + made++;
};

struct ForwardRecord {
  std::optional<std::uint64_t> author;
  bool quantized = false;
  Shape shape;
  QParams qparams;
  std::optional<Noise> noise;
  std::optional<Shard> shard;
  std::vector<float> learned;  // the raw parameters, for a quantizer that has some
};

template <class Derived>
class QuantizerBase;

}  // namespace detail

/// What one forward did, for its backward and its replay. Reusing one allocates nothing.
class Context {
 public:
  /// False if the forward passed x through.
  bool quantized() const { return record_.quantized; }

  /// The parameters that the forward used, if it quantized.
  const QParams& qparams() const { return record_.qparams; }

 private:
  template <class Derived>
  friend class detail::QuantizerBase;

  detail::ForwardRecord record_;
};

namespace detail {

/// `Derived` has `kName`, `scheme()`, and `prepare(x, record, options)`, which updates its state
/// and, if it returns true, has put the parameters to quantize with in the record.
template <class Derived>
class QuantizerBase {
 public:
  /// In evaluation, a forward changes nothing.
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
  FAKEQUANT_MEMBER void forward(const X& x, const AnyOutput& y, Context& context,
                                const Options& options = {}) {
    forward_into<ElementOf<X>>(AnyView(x).layout(), y.layout(), context.record_, options);
  }

  /// The same, into a new tensor.
  template <class X>
  FAKEQUANT_MEMBER Owning<X> forward(const X& x, Context& context, const Options& options = {}) {
    return filled_like<ElementOf<X>>(x, [&](const Layout& in, auto& y) {
      forward_into<ElementOf<X>>(in, Layout(y), context.record_, options);
    });
  }

  /// The same two, where no backward will follow.
  template <class X>
  FAKEQUANT_MEMBER void forward(const X& x, const AnyOutput& y, const Options& options = {}) {
    forward(x, y, spare_, options);
  }
  template <class X>
  FAKEQUANT_MEMBER Owning<X> forward(const X& x, const Options& options = {}) {
    return forward(x, spare_, options);
  }

  /// Gives the y of the context's forward again, and observes nothing.
  template <class X>
  FAKEQUANT_MEMBER void replay(const X& x, const Context& context, const AnyOutput& y,
                               const Options& options = {}) const {
    const AnyView input(x);
    apply<RealOf<X>>(input.layout(), recorded(context, input.shape()), y.layout(), options);
  }

 protected:
  QuantizerBase() = default;

  FAKEQUANT_MEMBER const ForwardRecord& recorded(const Context& context, const Shape& shape) const {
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

  /// Calls `run` with the options, given the noise of the record's forward.
  template <class Run>
  FAKEQUANT_INLINE static void with_noise(const ForwardRecord& record, const Options& options,
                                          Run run) {
    if (!record.noise && !record.shard) return run(options);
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
    run(own);
  }

  /// The backward of a forward that passed x through.
  template <class T>
  FAKEQUANT_MEMBER void pass_back(const Layout& dy, const Context& context, const Gradient& dx,
                                  const Options& options) const {
    recorded(context, dy.shape);
    pass_op<T>(Derived::kName, dy, nullptr, dx, options);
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

  FAKEQUANT_MEMBER static bool load_switch(const State& state, const char* name) {
    const std::int64_t value = state_array<std::int64_t>(Derived::kName, state, name, 1)[0];
    if (value != 0 && value != 1)
      fail(Derived::kName, {"the state's '", name, "' must be 0 or 1, got ", value});
    return value == 1;
  }

  /// Call it on a copy: it may fail halfway.
  FAKEQUANT_MEMBER void load_switches(const State& state) {
    training_ = load_switch(state, "training");
    quantizing_ = load_switch(state, "quantizing");
    noise_.reset();
    if (state_array<std::int64_t>(Derived::kName, state, "noise").empty()) return;
    const auto& words = state_array<std::int64_t>(Derived::kName, state, "noise", 3);
    noise_ = Noise{static_cast<std::uint64_t>(words[0]), static_cast<std::uint64_t>(words[1]),
                   static_cast<std::uint64_t>(words[2])};
  }

 private:
  template <class Element>
  FAKEQUANT_MEMBER void forward_into(const Layout& x, const Layout& y, ForwardRecord& record,
                                     const Options& options) {
    using T = RealOf<View<Element>>;
    auto& self = static_cast<Derived&>(*this);
    Call<T>(Derived::kName, x, self.scheme().granularity, options).output(y, "y");
    const bool stochastic = quantizing_ && self.scheme().rounding == Rounding::stochastic;
    if (stochastic && !noise_) {
      misuse(Derived::kName,
             {"stochastic rounding needs set_noise({seed, stream}), with a stream of its own"});
    }
    const View<const Element> input(static_cast<const Element*>(x.data), x.shape, x.strides);
    record.quantized = x.size() > 0 && self.prepare(input, record, options);
    record.author = identity_.number();
    record.shape = x.shape;
    record.noise = stochastic ? noise_ : std::nullopt;
    record.shard = options.shard;
    apply<T>(x, record, y, options);
    if (stochastic && training_ && record.quantized) ++noise_->step;
  }

  template <class T>
  FAKEQUANT_MEMBER static void apply(const Layout& x, const ForwardRecord& record, const Layout& y,
                                     const Options& options) {
    if (record.quantized) {
      return with_noise(record, options, [&](const Options& own) {
        fake_quant_op<T>(x, record.qparams, y, nullptr, own, Derived::kName);
      });
    }
    Call<T> call(Derived::kName, x, per_tensor(), options);
    call.output(y, "y");
    call.run(MaskedBackward());
  }

  Identity identity_;
  bool training_ = true;
  bool quantizing_ = true;
  std::optional<Noise> noise_;
  Context spare_;
};

}  // namespace detail
}  // namespace fakequant
