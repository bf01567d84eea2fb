// Any observer as one type, whose steps can span several tensors.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "fakequant/core/erasure.hpp"
#include "fakequant/core/options.hpp"
#include "fakequant/core/state.hpp"
#include "fakequant/core/undo.hpp"
#include "fakequant/observers/traits.hpp"
#include "fakequant/scheme/qparams.hpp"

namespace fakequant::detail {

/// What `observe` does about steps. By default each tensor is one.
struct StepPlan {
  bool ends_previous = false;
  bool stays_open = false;
  bool ends_if_unready = false;  // an open step ends after all, if there is no range without it

  bool is_usual() const { return !ends_previous && !stays_open; }
};

class HeldObserver {
 public:
  virtual ~HeldObserver() = default;
  virtual std::unique_ptr<HeldObserver> copy() const = 0;
  virtual void observe(const Layout& x, StepPlan plan, const Options& options) = 0;
  virtual void commit() = 0;
  virtual bool ready() const = 0;
  virtual void qparams(QParams& target) const = 0;
  virtual void remember(Undo& undo, std::size_t groups) = 0;
  virtual State state() const = 0;
  virtual void load_state(const State& state) = 0;
  virtual void reset() = 0;
  /// The other holds the same type.
  virtual void merge(const HeldObserver& other) = 0;
};

template <class Observer, class X>
using Observing = decltype(std::declval<Observer&>().observe(std::declval<X>(), Options()));
template <class Observer>
using Committing = decltype(std::declval<Observer&>().commit());
template <class Observer>
using Merging = decltype(std::declval<Observer&>().merge(std::declval<const Observer&>()));
template <class Object>
using Saving = decltype(std::declval<const Object&>().state());

namespace FAKEQUANT_ABI {

/// A user's observer may lack members, and then fails only when one is needed.
template <class Observer>
class ObserverHolder final : public HeldObserver {
 public:
  explicit ObserverHolder(Observer observer) : observer_(std::move(observer)) {}

  std::unique_ptr<HeldObserver> copy() const override {
    return std::make_unique<ObserverHolder>(*this);
  }

  void observe(const Layout& x, StepPlan plan, const Options& options) override {
    with_real_view(x, [&](const auto& typed) {
      if constexpr (kCompiles<Observing, Observer, decltype(typed)>) {
        if (plan.is_usual()) return observer_.observe(typed, options);
        accumulate(typed, plan, options);
      } else {
        lacks(join({"observe() for ", info(x.type).name}));
      }
    });
  }

  void commit() override {
    if constexpr (kCompiles<Committing, Observer>) observer_.commit();
  }

  bool ready() const override { return observer_.ready(); }
  void qparams(QParams& target) const override { write_qparams(observer_, target); }
  void remember(Undo& undo, std::size_t groups) override { undo.save_observer(observer_, groups); }

  State state() const override {
    if constexpr (kCompiles<Saving, Observer>) return observer_.state();
    lacks("state()");
  }

  void load_state([[maybe_unused]] const State& state) override {
    if constexpr (kCompiles<Saving, Observer>) return observer_.load_state(state);
    lacks("load_state()");
  }

  void reset() override {
    if constexpr (kCompiles<Merging, Observer>) observer_.reset();
  }

  void merge([[maybe_unused]] const HeldObserver& other) override {
    if constexpr (kCompiles<Merging, Observer>)
      return observer_.merge(static_cast<const ObserverHolder&>(other).observer_);
    lacks("merge()");
  }

 private:
  [[noreturn]] static void lacks(const std::string& member) {
    misuse("AnyQuantizer", {"its observer has no ", member});
  }

  template <class X>
  void accumulate([[maybe_unused]] const X& x, [[maybe_unused]] StepPlan plan,
                  [[maybe_unused]] const Options& options) {
    if constexpr (kCompiles<Committing, Observer>) {
      if (plan.ends_previous) commit();
      observer_.accumulate(x, options);
      if (!plan.stays_open || (plan.ends_if_unready && !ready())) commit();
    } else {
      lacks("accumulate() and commit(), which a step of several forwards needs");
    }
  }

  Observer observer_;
};

}  // namespace FAKEQUANT_ABI

/// It has the members that FakeQuantize and the buffers ask of an observer.
class AnyObserver {
 public:
  template <class Observer, class = decltype(std::declval<const Observer&>().ready())>
  FAKEQUANT_TAGGED explicit AnyObserver(Observer observer)
      : scheme_(observer.scheme()),
        merged_(merge_mark(&observer)),
        is_given_(has_given_range(&observer)),
        held_(std::make_unique<ObserverHolder<Observer>>(std::move(observer))) {}

  AnyObserver(const AnyObserver& other)
      : scheme_(other.scheme_),
        merged_(other.merged_),
        is_given_(other.is_given_),
        held_(other.held_->copy()) {}
  AnyObserver(AnyObserver&&) = default;
  AnyObserver& operator=(const AnyObserver& other) { return *this = AnyObserver(other); }
  AnyObserver& operator=(AnyObserver&&) = default;

  const Scheme& scheme() const { return scheme_; }

  /// For the calls of `observe` from now on.
  void set_plan(StepPlan plan) { plan_ = plan; }

  template <class X>
  FAKEQUANT_TAGGED void observe(const X& x, const Options& options) {
    held_->observe(Layout(x), plan_, options);
  }

  void commit() { held_->commit(); }
  bool ready() const { return held_->ready(); }
  FAKEQUANT_LAZY QParams qparams() const { return new_qparams(*this); }
  void qparams(QParams& target) const { held_->qparams(target); }
  void remember(Undo& undo, std::size_t groups) { held_->remember(undo, groups); }
  State state() const { return held_->state(); }
  void load_state(const State& state) {
    held_->load_state(state);
    merged_ = {};
  }
  void reset() {
    held_->reset();
    merged_ = {};
  }
  void merge(const AnyObserver& other) { held_->merge(*other.held_); }

 private:
  friend bool has_given_range(const AnyObserver* self) { return self->is_given_; }
  friend MergeMark merge_mark(const AnyObserver* self) { return self->merged_; }
  friend void set_merge_mark(AnyObserver* self, const MergeMark& mark) { self->merged_ = mark; }

  Scheme scheme_;
  MergeMark merged_;
  bool is_given_;
  std::unique_ptr<HeldObserver> held_;
  StepPlan plan_;
};

}  // namespace fakequant::detail
