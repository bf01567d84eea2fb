// Any quantizer behind one interface.
#pragma once

#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "fakequant/observers/any_observer.hpp"
#include "fakequant/quantizers/fake_quantize.hpp"
#include "fakequant/quantizers/learned_quantizer.hpp"
#include "fakequant/quantizers/stateless.hpp"

namespace fakequant::detail {

using ObservingQuantizer = FakeQuantize<AnyObserver>;

class HeldQuantizer {
 public:
  virtual ~HeldQuantizer() = default;

  /// A copy that `stands_in` takes this one's contexts, and so can take its place.
  virtual std::unique_ptr<HeldQuantizer> copy(bool stands_in) const = 0;
  /// The other holds the same type.
  virtual void assign(const HeldQuantizer& other) = 0;

  /// The context may be null.
  virtual void forward(const Layout& x, const AnyOutput& y, Context* context,
                       const Options& options) = 0;
  virtual void backward(const AnyView& dy, const Layout& x, const Context& context,
                        const Gradient& dx, const Options& options) = 0;
  virtual void replay(const Layout& x, const Context& context, const AnyOutput& y,
                      const Options& options) const = 0;

  virtual const Scheme& scheme() const = 0;
  virtual bool ready() const = 0;
  virtual QParams qparams() const = 0;
  virtual State state() const = 0;
  virtual void load_state(const State& state) = 0;

  virtual void set_training(bool on) = 0;
  virtual bool is_training() const = 0;
  virtual void set_quantizing(bool on) = 0;
  virtual bool is_quantizing() const = 0;
  virtual void set_noise(const Noise& noise) = 0;
  virtual const std::optional<Noise>& noise() const = 0;

  /// Null, unless it is a FakeQuantize.
  virtual ObservingQuantizer* as_observing() = 0;

  virtual bool is_float() const = 0;
  virtual bool learns() const = 0;
  virtual void initialize(const QParams& q) = 0;
  virtual void use_papers_start() = 0;
  /// From now on, no forward changes a learned parameter.
  virtual void settle() = 0;
  virtual std::vector<Parameter> parameters() = 0;
  virtual void zero_gradients() = 0;
};

template <class Quantizer>
using Learning = decltype(std::declval<Quantizer&>().parameters());
template <class Quantizer>
using Starting = decltype(std::declval<Quantizer&>().initialize(QParams()));

namespace FAKEQUANT_ABI {

/// For a quantizer that is not built on QuantizerBase.
inline void adopt_identity(void* /*copy*/, const void* /*source*/) {}

/// For one that is no LearnedQuantizer.
inline void start_as_paper(void* /*quantizer*/) {}
inline void stop_following(void* /*quantizer*/) {}

template <class Quantizer>
class QuantizerHolder final : public HeldQuantizer {
 public:
  explicit QuantizerHolder(Quantizer quantizer)
      : quantizer_(std::move(quantizer)), scheme_(quantizer_.scheme()) {}

  std::unique_ptr<HeldQuantizer> copy(bool stands_in) const override {
    auto other = std::make_unique<QuantizerHolder>(*this);
    if (stands_in) adopt_identity(&other->quantizer_, &quantizer_);
    return other;
  }
  void assign(const HeldQuantizer& other) override {
    quantizer_ = static_cast<const QuantizerHolder&>(other).quantizer_;
  }

  void forward(const Layout& x, const AnyOutput& y, Context* context,
               const Options& options) override {
    with_real_view(x, [&](const auto& typed) {
      if (context != nullptr) return quantizer_.forward(typed, y, *context, options);
      quantizer_.forward(typed, y, options);
    });
  }
  void backward(const AnyView& dy, const Layout& x, const Context& context, const Gradient& dx,
                const Options& options) override {
    with_real_view(
        x, [&](const auto& typed) { quantizer_.backward(dy, typed, context, dx, options); });
  }
  void replay(const Layout& x, const Context& context, const AnyOutput& y,
              const Options& options) const override {
    with_real_view(x, [&](const auto& typed) { quantizer_.replay(typed, context, y, options); });
  }

  const Scheme& scheme() const override { return scheme_; }
  bool ready() const override { return quantizer_.ready(); }
  QParams qparams() const override { return quantizer_.qparams(); }
  State state() const override { return quantizer_.state(); }
  void load_state(const State& state) override { quantizer_.load_state(state); }

  void set_training(bool on) override { on ? quantizer_.train() : quantizer_.eval(); }
  bool is_training() const override { return quantizer_.is_training(); }
  void set_quantizing(bool on) override { quantizer_.set_quantizing(on); }
  bool is_quantizing() const override { return quantizer_.is_quantizing(); }
  void set_noise(const Noise& noise) override { quantizer_.set_noise(noise); }
  const std::optional<Noise>& noise() const override { return quantizer_.noise(); }

  ObservingQuantizer* as_observing() override {
    if constexpr (std::is_same_v<Quantizer, ObservingQuantizer>) return &quantizer_;
    return nullptr;
  }

  bool is_float() const override { return std::is_same_v<Quantizer, FloatLayer>; }
  bool learns() const override { return kLearns; }
  void initialize([[maybe_unused]] const QParams& q) override {
    if constexpr (kCompiles<Starting, Quantizer>) return quantizer_.initialize(q);
    misuse("AnyQuantizer", {"only a quantizer that learns can start from QParams"});
  }
  void use_papers_start() override { start_as_paper(&quantizer_); }
  void settle() override { stop_following(&quantizer_); }
  std::vector<Parameter> parameters() override {
    if constexpr (kLearns) return quantizer_.parameters();
    return {};
  }
  void zero_gradients() override {
    if constexpr (kLearns) quantizer_.zero_gradients();
  }

 private:
  static constexpr bool kLearns = kCompiles<Learning, Quantizer>;

  Quantizer quantizer_;
  Scheme scheme_;
};

template <class Quantizer>
FAKEQUANT_NOINLINE std::unique_ptr<HeldQuantizer> hold(Quantizer quantizer) {
  return std::make_unique<QuantizerHolder<Quantizer>>(std::move(quantizer));
}

template <class = void>
FAKEQUANT_NOINLINE std::unique_ptr<HeldQuantizer> hold_observer(AnyObserver observer) {
  return std::make_unique<QuantizerHolder<ObservingQuantizer>>(
      ObservingQuantizer(std::move(observer)));
}

/// Each FakeQuantize becomes one of AnyObserver, which has the same state.
template <class Observer>
std::unique_ptr<HeldQuantizer> hold(FakeQuantize<Observer> given) {
  std::unique_ptr<HeldQuantizer> held = hold_observer(AnyObserver(std::move(given.observer())));
  held->set_training(given.is_training());
  held->set_quantizing(given.is_quantizing());
  held->as_observing()->set_observing(given.is_observing());
  if (const auto& noise = given.noise()) held->set_noise(*noise);
  return held;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
