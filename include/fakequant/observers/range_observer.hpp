// What observers of extremes share. `accumulate` gathers a step's extremes, and `commit` turns them
// into the range that `qparams` uses.
#pragma once

#include <cstddef>
#include <utility>

#include "fakequant/observers/bounds.hpp"
#include "fakequant/observers/traits.hpp"

namespace fakequant::detail {

/// The state of an observer of extremes.
struct ObservedRanges {
  Scheme scheme_;
  Shape grid_ = no_grid();
  Bounds range_ = {};
  Bounds step_ = {};
  MergeMark merged_ = {};

  bool has_grid() const { return grid_.elements() != 0; }

  FAKEQUANT_LAZY void adopt(const Shape& grid) {
    if (has_grid()) return;
    const auto groups = static_cast<std::size_t>(grid.elements());
    step_.reserve(groups);
    range_.clear(groups);
    step_.clear(groups);
    grid_ = grid;
  }
};

template <class T>
FAKEQUANT_BOUNDARY void accumulate_op(const char* op, const Layout& x, ObservedRanges& seen,
                                      void (*make_room)(ObservedRanges&, std::size_t),
                                      const Options& options) {
  Call<T> call(op, x, seen.scheme_.granularity, options);
  if (call.empty()) return;
  check_same_grid(op, seen.grid_, call.grid());
  const Ranges<T> ranges = call.ranges();
  make_room(seen, static_cast<std::size_t>(call.groups()));
  seen.adopt(call.grid());
  seen.step_.widen(ranges);
}
FAKEQUANT_PREBUILT_OP(accumulate_op);

/// `Derived` has `kName` and `commit()`. It may hide `accumulate`, `chosen`, `remember`, and
/// `make_room`, which allocates what `commit` will need, so that `observe` cannot fail halfway.
template <class Derived>
class RangeObserver : protected ObservedRanges {
 public:
  const Scheme& scheme() const { return scheme_; }

  /// Adds a tensor to the current step. NaNs and infinities are skipped and counted.
  template <class X>
  FAKEQUANT_TAGGED void accumulate(const X& x, const Options& options = {}) {
    const auto room = [](ObservedRanges& self, std::size_t groups) {
      static_cast<Derived&>(self).make_room(groups);
    };
    accumulate_op<RealOf<X>>(Derived::kName, AnyView(x), *this, room, options);
  }

  /// `accumulate`, then `commit`.
  template <class X>
  FAKEQUANT_TAGGED void observe(const X& x, const Options& options = {}) {
    static_cast<Derived*>(this)->accumulate(x, options);
    static_cast<Derived*>(this)->commit();
  }

  /// Whether a finite value has been committed, so that `qparams` can be called.
  bool ready() const { return range_.has_any(); }

  FAKEQUANT_TAGGED QParams qparams() const { return new_qparams(*this); }

  /// The same, reusing the memory of `target`.
  FAKEQUANT_TAGGED void qparams(QParams& target) const {
    if (!ready())
      misuse(Derived::kName,
             {"no finite value has been observed and committed yet; ask ready() first"});
    const Bounds& range = derived().chosen();
    fit_op(scheme_, grid_, range.least.data(), range.most.data(), target);
  }

  /// The range that `qparams` fits for each group, before it is widened to hold 0.
  FAKEQUANT_TAGGED Span<const double> lower() const { return derived().chosen().least; }
  FAKEQUANT_TAGGED Span<const double> upper() const { return derived().chosen().most; }

  std::int64_t non_finite_count() const { return range_.non_finite + step_.non_finite; }

  /// Forgets all that was seen, and the grid.
  FAKEQUANT_TAGGED void reset() {
    grid_ = no_grid();
    range_.clear(0);
    step_.clear(0);
    merged_ = {};
  }

 protected:
  friend Undo;
  friend MergeMark merge_mark(const RangeObserver* self) { return self->merged_; }
  friend void set_merge_mark(RangeObserver* self, const MergeMark& mark) { self->merged_ = mark; }

  FAKEQUANT_TAGGED explicit RangeObserver(const Scheme& scheme)
      : ObservedRanges{check_positive_scheme(Derived::kName, scheme)} {}

  const Derived& derived() const { return static_cast<const Derived&>(*this); }
  const Bounds& chosen() const { return range_; }

  static void make_room(std::size_t /*groups*/) {}

  /// Saves what `observe` changes.
  FAKEQUANT_TAGGED void remember(Undo& undo, std::size_t groups) {
    undo.save(grid_);
    range_.remember(undo, groups);
    step_.remember(undo, groups);
  }

  /// Checks that the two can merge, and returns whether the other has seen a tensor.
  FAKEQUANT_TAGGED bool check_merge(const RangeObserver& other) const {
    check_same_scheme(Derived::kName, scheme_, other.scheme_);
    if (other.has_grid()) check_same_grid(Derived::kName, grid_, other.grid_);
    return other.has_grid();
  }

  FAKEQUANT_TAGGED void commit_extremes() {
    range_.widen(step_);
    step_.clear(step_.size());
  }

  FAKEQUANT_TAGGED void merge_extremes(const RangeObserver& other) {
    if (!check_merge(other)) return;
    adopt(other.grid_);
    range_.widen(other.range_);
    step_.widen(other.step_);
  }

  FAKEQUANT_TAGGED State range_state() const {
    State state = state_of(Derived::kName, scheme_);
    save_grid(state, grid_);
    range_.save(state, "");
    step_.save(state, "step_");
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_TAGGED void load_range_state(const State& state) {
    check_state_of(Derived::kName, state, Derived::kName, scheme_);
    const Shape grid = load_grid(Derived::kName, state, scheme_, grid_);
    Bounds range;
    Bounds step;
    range.load(Derived::kName, state, "", static_cast<std::size_t>(grid.elements()));
    step.load(Derived::kName, state, "step_", range.size());
    grid_ = grid;
    range_ = std::move(range);
    step_ = std::move(step);
    merged_ = {};
  }
};

}  // namespace fakequant::detail
