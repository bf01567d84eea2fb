// What observers of extremes share. `accumulate` gathers a step's extremes, and `commit` turns them
// into the range that `qparams` uses.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "fakequant/core/scheme_state.hpp"
#include "fakequant/core/undo.hpp"
#include "fakequant/ops/call.hpp"

namespace fakequant::detail {

/// No count is larger, so that two can always be added.
inline constexpr std::int64_t kMostCount = INT64_MAX / 4;

inline std::int64_t add_counts(std::int64_t a, std::int64_t b) {
  return std::min(a + b, kMostCount);
}

inline namespace FAKEQUANT_ABI {

inline std::int64_t load_count(const char* op, const State& state, const std::string& name) {
  const std::int64_t count = state_array<std::int64_t>(op, state, name.c_str(), 1)[0];
  if (count < 0 || count > kMostCount) fail(op, {"the state has a count of ", count});
  return count;
}

inline void check_same_scheme(const char* op, const Scheme& own, const Scheme& other) {
  if (other == own) return;
  fail(op, {"cannot merge '", other, "' into '", own, "': ", scheme_difference(own, other)});
}

}  // namespace FAKEQUANT_ABI

/// The ends of each group; +inf and -inf for a group that has none yet.
struct Bounds {
  std::vector<double> least;
  std::vector<double> most;
  std::int64_t non_finite = 0;

  std::size_t size() const { return least.size(); }
  bool has(std::size_t group) const { return is_finite(least[group]); }

  FAKEQUANT_NOINLINE bool has_any() const {
    for (std::size_t i = 0; i < size(); ++i) {
      if (has(i)) return true;
    }
    return false;
  }

  /// After this, growing to so many groups cannot fail.
  void reserve(std::size_t groups) {
    least.reserve(groups);
    most.reserve(groups);
  }

  FAKEQUANT_MEMBER void remember(Undo& undo, std::size_t groups) {
    undo.save_vector(least, groups);
    undo.save_vector(most, groups);
    undo.save(non_finite);
  }

  FAKEQUANT_NOINLINE void clear(std::size_t groups) {
    reserve(groups);
    least.assign(groups, bit_cast<double>(FloatLayout<double>::kInfinity));
    most.assign(groups,
                bit_cast<double>(FloatLayout<double>::kInfinity | FloatLayout<double>::kSign));
    non_finite = 0;
  }

  FAKEQUANT_MEMBER void widen_group(std::size_t group, double other_least, double other_most) {
    least[group] = Bounding<double>::combine(0, least[group], other_least);
    most[group] = Bounding<double>::combine(1, most[group], other_most);
  }

  template <class T>
  FAKEQUANT_MEMBER void widen(const T* other_least, const T* other_most,
                              std::int64_t other_non_finite) {
    for (std::size_t i = 0; i < size(); ++i) widen_group(i, other_least[i], other_most[i]);
    non_finite = add_counts(non_finite, other_non_finite);
  }

  FAKEQUANT_MEMBER void widen(const Bounds& other) {
    const StandardFloats floats;
    widen(other.least.data(), other.most.data(), other.non_finite);
  }

  void save_ends(State& state, const std::string& prefix) const {
    state[prefix + "min"] = least;
    state[prefix + "max"] = most;
  }

  void save(State& state, const std::string& prefix) const {
    save_ends(state, prefix);
    state[prefix + "non_finite"] = std::vector<std::int64_t>{non_finite};
  }

  FAKEQUANT_MEMBER void load_ends(const char* op, const State& state, const std::string& prefix,
                                  std::size_t groups) {
    const auto& saved_least = state_array<double>(op, state, (prefix + "min").c_str(), groups);
    const auto& saved_most = state_array<double>(op, state, (prefix + "max").c_str(), groups);
    clear(groups);
    for (std::size_t i = 0; i < groups; ++i) {
      const bool none = bits_of(saved_least[i]) == bits_of(least[i]) &&
                        bits_of(saved_most[i]) == bits_of(most[i]);
      if (!none && !(is_finite(saved_least[i]) && is_finite(saved_most[i]) &&
                     saved_least[i] <= saved_most[i])) {
        fail(op, {"group ", i, " of the state has the range [", saved_least[i], ", ", saved_most[i],
                  "]"});
      }
    }
    least = saved_least;
    most = saved_most;
  }

  FAKEQUANT_MEMBER void load(const char* op, const State& state, const std::string& prefix,
                             std::size_t groups) {
    load_ends(op, state, prefix, groups);
    non_finite = load_count(op, state, prefix + "non_finite");
  }
};

/// `Derived` has `kName` and `commit()`. It may hide `accumulate`, `chosen`, `remember`, and
/// `make_room`, which allocates what `commit` will need, so that `observe` cannot fail halfway.
template <class Derived>
class RangeObserver {
 public:
  const Scheme& scheme() const { return scheme_; }

  /// Adds a tensor to the current step. NaNs and infinities are skipped and counted.
  template <class X>
  FAKEQUANT_MEMBER void accumulate(const X& x, const Options& options = {}) {
    const AnyView input(x);
    Call<RealOf<X>> call(Derived::kName, input.layout(), scheme_.granularity, options);
    if (call.empty()) return;
    check_same_grid(Derived::kName, grid_, call.grid());
    const auto ranges = call.ranges();
    static_cast<Derived*>(this)->make_room(static_cast<std::size_t>(call.groups()));
    adopt(call.grid());
    step_.widen(ranges.least, ranges.most, ranges.non_finite);
  }

  /// `accumulate`, then `commit`.
  template <class X>
  FAKEQUANT_MEMBER void observe(const X& x, const Options& options = {}) {
    static_cast<Derived*>(this)->accumulate(x, options);
    static_cast<Derived*>(this)->commit();
  }

  /// Whether a finite value has been committed, so that `qparams` can be called.
  bool ready() const { return range_.has_any(); }

  FAKEQUANT_MEMBER QParams qparams() const {
    QParams q;
    qparams(q);
    return q;
  }

  /// The same, reusing the memory of `target`.
  FAKEQUANT_MEMBER void qparams(QParams& target) const {
    if (!ready())
      misuse(Derived::kName,
             {"no finite value has been observed and committed yet; ask ready() first"});
    const StandardFloats floats;
    const Bounds& range = derived().chosen();
    Arena arena;
    const Fitted fitted =
        fit_scheme(scheme_, range.least.data(), range.most.data(), grid_.elements(), arena);
    QParamsWriter::assign(target, scheme_, grid_, fitted.scale, fitted.zero_point,
                          fitted.tensor_scale);
  }

  /// The range that `qparams` fits for each group, before it is widened to hold 0.
  FAKEQUANT_MEMBER Span<const double> lower() const { return derived().chosen().least; }
  FAKEQUANT_MEMBER Span<const double> upper() const { return derived().chosen().most; }

  std::int64_t non_finite_count() const { return range_.non_finite + step_.non_finite; }

  /// Forgets all that was seen, and the grid.
  FAKEQUANT_MEMBER void reset() {
    grid_ = no_grid();
    range_.clear(0);
    step_.clear(0);
  }

 protected:
  friend Undo;

  FAKEQUANT_MEMBER explicit RangeObserver(const Scheme& scheme)
      : scheme_(check_scheme(Derived::kName, scheme)) {}

  const Derived& derived() const { return static_cast<const Derived&>(*this); }
  const Bounds& chosen() const { return range_; }

  static void make_room(std::size_t /*groups*/) {}

  /// Saves what `observe` changes.
  FAKEQUANT_MEMBER void remember(Undo& undo, std::size_t groups) {
    undo.save(grid_);
    range_.remember(undo, groups);
    step_.remember(undo, groups);
  }

  bool has_grid() const { return grid_.elements() != 0; }

  void adopt(const Shape& grid) {
    if (has_grid()) return;
    const auto groups = static_cast<std::size_t>(grid.elements());
    step_.reserve(groups);
    range_.clear(groups);
    step_.clear(groups);
    grid_ = grid;
  }

  /// False if the other has nothing to give.
  FAKEQUANT_MEMBER bool check_merge(const RangeObserver& other) const {
    check_same_scheme(Derived::kName, scheme_, other.scheme_);
    if (other.has_grid()) check_same_grid(Derived::kName, grid_, other.grid_);
    return other.has_grid();
  }

  FAKEQUANT_MEMBER void commit_extremes() {
    range_.widen(step_);
    step_.clear(step_.size());
  }

  FAKEQUANT_MEMBER void merge_extremes(const RangeObserver& other) {
    if (!check_merge(other)) return;
    adopt(other.grid_);
    range_.widen(other.range_);
    step_.widen(other.step_);
  }

  FAKEQUANT_MEMBER State range_state() const {
    State state = state_of(Derived::kName, scheme_);
    save_grid(state, grid_);
    range_.save(state, "");
    step_.save(state, "step_");
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_MEMBER void load_range_state(const State& state) {
    check_state_of(Derived::kName, state, Derived::kName, scheme_);
    const Shape grid = load_grid(Derived::kName, state, scheme_, grid_);
    Bounds range;
    Bounds step;
    range.load(Derived::kName, state, "", static_cast<std::size_t>(grid.elements()));
    step.load(Derived::kName, state, "step_", range.size());
    grid_ = grid;
    range_ = std::move(range);
    step_ = std::move(step);
  }

  Scheme scheme_;
  Shape grid_ = no_grid();
  Bounds range_;
  Bounds step_;
};

}  // namespace fakequant::detail
