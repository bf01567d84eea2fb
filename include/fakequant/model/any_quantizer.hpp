// One value type for every quantizer, so that a setting at run time can choose the method.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "fakequant/core/error_subject.hpp"
#include "fakequant/model/health_meter.hpp"
#include "fakequant/model/quantizer_core.hpp"

namespace fakequant {

class QuantizerSet;

namespace detail {

/// What belongs to one name in a set.
struct PlaceInSet {
  std::string name;
  std::string subject;    // starts its errors
  std::size_t index = 0;  // among the names that share its quantizer
  HealthMeter meter;
  std::set<std::string> parameter_names;
};

struct SetExchange;

}  // namespace detail

/// A copy is a quantizer of its own. Assigning to one in a QuantizerSet replaces the quantizer of
/// each name that shares it, and keeps the noise that the set gave it.
class AnyQuantizer {
 public:
  /// It leaves tensors in float.
  FAKEQUANT_LAZY AnyQuantizer()
      : AnyQuantizer(Core{{detail::hold(detail::FloatLayer()), nullptr}, {{}, "float", {}}}) {}

  /// Any of the library's quantizers, or a class of your own with their members.
  template <class Quantizer, class = decltype(std::declval<const Quantizer&>().is_quantizing()),
            std::enable_if_t<!std::is_base_of_v<AnyQuantizer, Quantizer>, int> = 0>
  FAKEQUANT_TAGGED AnyQuantizer(Quantizer quantizer)
      : AnyQuantizer(Core{{nullptr, nullptr}, {quantizer.scheme(), {}, {}}}) {
    core_->held = detail::hold(std::move(quantizer));
  }

  /// By a name such as "min_max", "percentile(99.9)" or "lsq". A method that learns may `start`
  /// from one that observes, which sees the forwards in training until there is one to quantize.
  FAKEQUANT_LAZY AnyQuantizer(const Scheme& scheme, const std::string& method,
                              const std::string& start = {})
      : AnyQuantizer(Core{detail::make_quantizer(scheme, method, start), {scheme, method, start}}) {
  }

  FAKEQUANT_TAGGED AnyQuantizer(const AnyQuantizer& other)
      : AnyQuantizer(other.core().copy(false)) {
    core_->committing = true;
    core_->has_run.assign(1, 0);
  }

  /// One in a set stays there, and is copied.
  FAKEQUANT_TAGGED AnyQuantizer(AnyQuantizer&& other) noexcept
      : core_(other.place_ ? AnyQuantizer(other).core_ : std::move(other.core_)) {}

  FAKEQUANT_TAGGED AnyQuantizer& operator=(AnyQuantizer other) {
    if (place_) {
      core_->replace(std::move(other.core()));
    } else {
      core_ = std::move(other.core_);
    }
    return *this;
  }

  /// Fake-quantizes x into y, and fills the context. `y` may be x if no backward will need x.
  template <class X>
  FAKEQUANT_TAGGED void forward(const X& x, const AnyOutput& y, Context& context,
                                const Options& options = {}) {
    forward_into<detail::RealOf<X>>(AnyView(x), y, &context, options);
  }

  /// The same, into a new tensor.
  template <class X>
  FAKEQUANT_TAGGED detail::Owning<X> forward(const X& x, Context& context,
                                             const Options& options = {}) {
    return detail::filled_like(x,
                               [&](const auto& in, auto& y) { forward(in, y, context, options); });
  }

  /// The same two, where no backward will follow.
  template <class X>
  FAKEQUANT_TAGGED void forward(const X& x, const AnyOutput& y, const Options& options = {}) {
    forward_into<detail::RealOf<X>>(AnyView(x), y, nullptr, options);
  }
  template <class X>
  FAKEQUANT_TAGGED detail::Owning<X> forward(const X& x, const Options& options = {}) {
    return detail::filled_like(x, [&](const auto& in, auto& y) { forward(in, y, options); });
  }

  /// Writes dx, and adds to the gradients of any parameters.
  template <class X, class = detail::RealOf<X>>
  FAKEQUANT_TAGGED void backward(const AnyView& dy, const X& x, const Context& context,
                                 const Gradient& dx, const Options& options = {}) {
    const detail::ErrorSubject about(subject());
    core().backward(dy, AnyView(x), context, dx, options);
  }

  /// The same, into a new tensor like x.
  template <class X, class Given, detail::IfOptions<Given> = 0>
  FAKEQUANT_TAGGED detail::Owning<X> backward(const AnyView& dy, const X& x, const Context& context,
                                              const Given& options) {
    return detail::filled_like(
        x, [&](const auto& in, auto& dx) { backward(dy, in, context, dx, options); });
  }
  template <class X>
  FAKEQUANT_TAGGED detail::Owning<X> backward(const AnyView& dy, const X& x,
                                              const Context& context) {
    return backward(dy, x, context, Options());
  }

  /// Gives the y of the context's forward again, and neither observes nor measures.
  template <class X, class = detail::RealOf<X>>
  FAKEQUANT_TAGGED void replay(const X& x, const Context& context, const AnyOutput& y,
                               const Options& options = {}) const {
    const detail::ErrorSubject about(subject());
    held().replay(AnyView(x), context, y, options);
  }

  /// Whether it leaves tensors in float. It then has no scheme.
  FAKEQUANT_LAZY bool is_float() const { return held().is_float(); }

  FAKEQUANT_LAZY const Scheme& scheme() const {
    const detail::ErrorSubject about(subject());
    if (is_float()) detail::misuse(Core::kName, {"a float layer has no scheme; ask is_float()"});
    return held().scheme();
  }

  /// Whether `qparams` can be called, which it never can under "float" and "dynamic".
  FAKEQUANT_LAZY bool ready() const { return held().ready(); }

  FAKEQUANT_LAZY QParams qparams() const {
    const detail::ErrorSubject about(subject());
    return held().qparams();
  }

  /// Starts a quantizer that learns from these parameters.
  FAKEQUANT_LAZY void initialize(const QParams& q) {
    const detail::ErrorSubject about(subject());
    held().initialize(q);
  }

  /// Empty if it learns none, is not ready, or is frozen.
  FAKEQUANT_LAZY std::vector<Parameter> parameters() {
    return ready() && !is_frozen() ? held().parameters() : std::vector<Parameter>();
  }
  FAKEQUANT_LAZY void zero_gradients() { held().zero_gradients(); }

  FAKEQUANT_LAZY void train() { held().set_training(true); }
  FAKEQUANT_LAZY void eval() {
    end_shared_step();
    held().set_training(false);
  }
  FAKEQUANT_LAZY bool is_training() const { return held().is_training(); }

  /// Switching it on starts a quantizer that learns from what it has calibrated.
  FAKEQUANT_LAZY void set_quantizing(bool on) {
    if (on == is_quantizing()) return;
    const detail::ErrorSubject about(subject());
    end_shared_step();
    if (on) core().start_if_calibrated();
    held().set_quantizing(on);
  }
  FAKEQUANT_LAZY bool is_quantizing() const { return held().is_quantizing(); }

  /// These two concern only a quantizer that has an observer.
  FAKEQUANT_LAZY void set_observing(bool on) {
    if (!on) end_shared_step();
    if (auto* observing = core().observing()) observing->set_observing(on);
  }
  FAKEQUANT_LAZY bool is_observing() const {
    return core().observing() != nullptr && core().observing()->is_observing();
  }

  /// A frozen quantizer observes nothing, lists no parameters, and keeps their gradients at zero.
  FAKEQUANT_LAZY void freeze() {
    set_observing(false);
    zero_gradients();
    core().frozen = true;
  }
  FAKEQUANT_LAZY void unfreeze() {
    set_observing(true);
    core().frozen = false;
  }
  FAKEQUANT_LAZY bool is_frozen() const { return core().frozen; }

  FAKEQUANT_LAZY void set_noise(const Noise& noise) { held().set_noise(noise); }
  FAKEQUANT_LAZY const std::optional<Noise>& noise() const { return held().noise(); }

  /// That of the quantizer that it holds, which can load it too.
  FAKEQUANT_LAZY State state() const {
    const detail::ErrorSubject about(subject());
    return core().state();
  }

  /// Changes nothing if it fails. If the quantizer was ready, its parameters' spans stay good.
  FAKEQUANT_LAZY void load_state(const State& state) {
    const detail::ErrorSubject about(subject());
    core().take(core().loaded(state));
  }

 private:
  friend QuantizerSet;
  friend detail::SetExchange;
  using Core = detail::QuantizerCore;

  explicit AnyQuantizer(Core core) : core_(std::make_shared<Core>(std::move(core))) {}
  AnyQuantizer(std::shared_ptr<Core> core, std::unique_ptr<detail::PlaceInSet> place)
      : core_(std::move(core)), place_(std::move(place)) {}

  FAKEQUANT_LAZY Core& core() const {
    if (!core_) detail::misuse(Core::kName, {"it has been moved from"});
    return *core_;
  }
  FAKEQUANT_LAZY detail::HeldQuantizer& held() const { return *core().held; }

  const char* subject() const { return place_ ? place_->subject.c_str() : nullptr; }

  FAKEQUANT_LAZY void end_shared_step() {
    const detail::ErrorSubject about(subject());
    core().end_shared_step();
  }

  template <class T>
  FAKEQUANT_TAGGED void forward_into(const detail::Layout& x, const AnyOutput& y, Context* context,
                                     const Options& options) {
    const detail::ErrorSubject about(subject());
    if (!place_) return core().forward(0, x, y, context, options);
    if (!place_->meter.record.measuring || is_float())
      return core().forward(place_->index, x, y, context, options);
    measured_forward<T>(x, y, context, options);
  }

  template <class T>
  FAKEQUANT_TAGGED void measured_forward(const detail::Layout& x, const AnyOutput& y,
                                         Context* callers, const Options& options) {
    place_->meter.check(x, scheme());
    detail::Arena arena;
    detail::Layout input = x;
    if (x.size() > 0 && y.layout().size() > 0 && detail::may_overlap(x, y)) {
      input.data = arena.borrow<T>(x.size());
      input.strides = detail::dense_strides_like(x);
      detail::copy_op<T>(Core::kName, x, input, /*is_forward=*/false, options);
    }
    Options as_forward = options;
    as_forward.noise = noise();
    Context own;
    Context& context = callers != nullptr ? *callers : own;
    core().forward(place_->index, x, y, &context, options);
    if (context.quantized()) place_->meter.add<T>(input, context.qparams(), as_forward);
  }

  std::shared_ptr<Core> core_;
  std::unique_ptr<detail::PlaceInSet> place_;  // null outside a set
};

}  // namespace fakequant
