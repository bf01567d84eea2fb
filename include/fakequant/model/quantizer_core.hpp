// What the names of one quantizer share: the quantizer, its calibration, and its steps.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "fakequant/model/methods.hpp"

namespace fakequant::detail {

/// What a quantizer was made from, which a rule may change a part of.
struct QuantizerRecipe {
  std::optional<Scheme> scheme;
  std::string method;  // empty if it was given as an object
  std::string start;
};

/// A step is one forward. With several names, it lasts until one of them runs again, so that all
/// quantize with the same parameters and the observer sees the range of them all. While
/// `committing` is off, only `commit` ends it.
struct QuantizerCore : MadeQuantizer {
  static constexpr const char* kName = "AnyQuantizer";

  QuantizerRecipe recipe;
  bool frozen = false;
  bool committing = true;
  std::vector<std::int64_t> has_run = {0};  // in this step, for each name

  FAKEQUANT_LAZY QuantizerCore copy(bool stands_in) const {
    return {{held->copy(stands_in), calibrator ? calibrator->copy(false) : nullptr},
            recipe,
            frozen,
            committing,
            has_run};
  }

  /// Becomes a copy that stands in. It cannot fail, and the spans of its parameters stay good.
  FAKEQUANT_LAZY void take(QuantizerCore&& changed) {
    if (held->learns() && held->ready() && changed.held->ready()) {
      held->assign(*changed.held);
      changed.held = std::move(held);
    }
    *this = std::move(changed);
  }

  /// Becomes another quantizer, under the same names and with the same noise.
  FAKEQUANT_LAZY void replace(QuantizerCore&& other) {
    if (const auto& noise = held->noise()) other.held->set_noise(*noise);
    other.committing = committing;
    other.has_run = std::move(has_run);
    *this = std::move(other);
    forget_runs();
  }

  bool is_calibrating() const { return calibrator && !held->ready(); }

  /// The FakeQuantize whose observer the forwards feed, or null.
  ObservingQuantizer* observing() const {
    return (is_calibrating() ? calibrator : held)->as_observing();
  }

  FAKEQUANT_LAZY void forward(std::size_t name, const Layout& x, const AnyOutput& y,
                              Context* context, const Options& options) {
    ObservingQuantizer* const watcher = observing();
    if (frozen && held->is_training()) held->settle();
    if (watcher == nullptr || !held->is_training() || x.size() == 0)
      return held->forward(x, y, context, options);
    const bool shared = committing && has_run.size() > 1 && watcher->is_observing();
    const bool repeats = shared && has_run[name] != 0;
    watcher->observer().set_plan({repeats, shared || !committing, shared && held->is_quantizing()});
    if (is_calibrating()) {
      calibrate(*watcher, x, y, context, options);
    } else {
      held->forward(x, y, context, options);
    }
    if (repeats) forget_runs();
    if (shared) has_run[name] = 1;
  }

  FAKEQUANT_LAZY void backward(const AnyView& dy, const Layout& x, const Context& context,
                               const Gradient& dx, const Options& options) {
    held->backward(dy, x, context, dx, options);
    if (frozen) held->zero_gradients();
  }

  /// Ends the step, and starts a learned quantizer that was waiting for it.
  FAKEQUANT_LAZY void commit() {
    ObservingQuantizer* const watcher = observing();
    if (watcher != nullptr) watcher->observer().commit();
    forget_runs();
    if (held->is_quantizing()) start_if_calibrated();
  }

  /// Before a switch changes: what was seen until now must count.
  FAKEQUANT_LAZY void end_shared_step() {
    if (committing && has_run.size() > 1) commit();
  }

  FAKEQUANT_LAZY void start_if_calibrated() {
    if (is_calibrating() && calibrator->ready()) held->initialize(calibrator->qparams());
  }

  /// That of the quantizer, with more arrays only where there is more to say.
  FAKEQUANT_LAZY State state() const {
    State state = held->state();
    if (is_calibrating()) insert_state(state, "start_observer", calibrator->state());
    if (frozen) state["frozen"] = std::vector<std::int64_t>{1};
    if (has_run.size() > 1) state["has_run"] = has_run;
    return state;
  }

  /// A copy for `take`, with that state.
  FAKEQUANT_LAZY QuantizerCore loaded(const State& state) const {
    QuantizerCore core = copy(true);
    core.held->load_state(state);
    if (state.count("start_observer.kind") != 0) {
      if (!calibrator) fail(kName, {"the state is calibrating a start, which this one lacks"});
      core.calibrator->load_state(extract_state(state, "start_observer"));
    } else if (calibrator) {
      core.calibrator->as_observing()->observer().reset();
    }
    core.frozen = state.count("frozen") != 0 && flags(state, "frozen", 1)[0] != 0;
    core.forget_runs();
    if (has_run.size() > 1 && state.count("has_run") != 0)
      core.has_run = flags(state, "has_run", has_run.size());
    return core;
  }

  void forget_runs() { std::fill(has_run.begin(), has_run.end(), 0); }

 private:
  FAKEQUANT_LAZY static const std::vector<std::int64_t>& flags(const State& state, const char* name,
                                                               std::size_t count) {
    const auto& values = state_array<std::int64_t>(kName, state, name, count);
    for (const std::int64_t value : values) {
      if (value != 0 && value != 1)
        fail(kName, {"the state's '", name, "' must be 0 or 1, got ", value});
    }
    return values;
  }

  /// A forward in training, before the start. Until the observer has a range, x passes through.
  FAKEQUANT_LAZY void calibrate(ObservingQuantizer& watcher, const Layout& x, const AnyOutput& y,
                                Context* context, const Options& options) {
    AnyObserver& observer = watcher.observer();
    if (held->is_quantizing() && !watcher.is_observing() && !observer.ready())
      misuse(kName,
             {"it cannot start before it has observed a finite value, and observing is off"});
    const Shape grid = checked_grid(kName, x, observer.scheme().granularity, options);
    Undo undo;
    undo.save_observer(observer, static_cast<std::size_t>(grid.elements()));
    if (watcher.is_observing())
      with_real_view(x, [&](const auto& typed) { observer.observe(typed, options); });
    if (held->is_quantizing()) {
      std::unique_ptr<HeldQuantizer> started = held->copy(true);
      if (observer.ready()) started->initialize(observer.qparams());
      started->set_quantizing(observer.ready());
      started->forward(x, y, context, options);
      if (observer.ready()) held = std::move(started);
    } else {
      held->forward(x, y, context, options);
    }
    undo.keep();
  }
};

}  // namespace fakequant::detail
