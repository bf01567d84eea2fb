// A histogram of everything seen, from which a reading chooses where to clip.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "fakequant/observers/histogram_readings.hpp"
#include "fakequant/observers/range_observer.hpp"

namespace fakequant {
namespace detail {

/// A value that is computed when it is first asked for, by any thread. A copy starts out stale.
template <class T>
class Cached {
 public:
  Cached() = default;
  Cached(const Cached& /*other*/) noexcept {}
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment)
  Cached& operator=(const Cached& /*other*/) noexcept {
    expire();
    return *this;
  }

  void expire() { fresh_ = false; }

  /// Calls `update(value)` first, if the value is stale.
  template <class Update>
  const T& get(Update update) const {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!fresh_) update(value_);
    fresh_ = true;
    return value_;
  }

 private:
  mutable std::mutex mutex_;
  mutable bool fresh_ = false;
  mutable T value_;
};

template <class T>
FAKEQUANT_BOUNDARY void histogram_op(const Layout& x, const Shape& block, const T* inverse_width,
                                     const T* origin, Span<std::int64_t> counts,
                                     const Executor& executor) {
  count_bins(DyadicBins(), x, block, std::array{inverse_width, origin}, counts, executor);
}
FAKEQUANT_PREBUILT_OP(histogram_op);

}  // namespace detail

/// `Reading` is Percentile, Entropy, Mse, or a type of your own with
/// `Interval operator()(const Histogram&, const Scheme&) const`. It runs when parameters are asked
/// for, if anything was committed since. It is no part of the state, which any reading can load.
template <class Reading = Mse>
class HistogramObserver : public detail::RangeObserver<HistogramObserver<Reading>> {
  using Base = detail::RangeObserver<HistogramObserver>;

 public:
  static constexpr std::int64_t min_bins = 16;
  static constexpr std::int64_t max_bins = 1 << 16;

  /// The most bins that all groups together may have.
  static constexpr std::int64_t max_total_bins = 1 << 26;

  /// Each group has `bins` bins. The range from zero to its extremes covers more than half of them.
  FAKEQUANT_TAGGED explicit HistogramObserver(const Scheme& scheme, Reading reading = {},
                                              std::int64_t bins = 2048)
      : Base(scheme), reading_(std::move(reading)), bins_(bins) {
    if (bins < min_bins || bins > max_bins) {
      detail::fail(kName, {"needs from ", min_bins, " to ", max_bins, " bins, got ", bins});
    }
  }

  std::int64_t bins() const { return bins_; }

  /// Adds a tensor to the current step. NaNs and infinities are skipped and counted.
  template <class X>
  FAKEQUANT_TAGGED void accumulate(const X& x, const Options& options = {}) {
    count<detail::RealOf<X>>(AnyView(x), options);
  }

  /// Ends the step.
  FAKEQUANT_TAGGED void commit() {
    if (step_.has_any()) chosen_.expire();
    add(step_, step_counts_, range_, counts_);
    step_.clear(step_.size());
    std::fill(step_counts_.begin(), step_counts_.end(), 0);
  }

  /// As if this observer had also seen the other's tensors.
  FAKEQUANT_TAGGED void merge(const HistogramObserver& other) {
    check_same_bins(other.bins_);
    if (!this->check_merge(other)) return;
    if (values() + other.values() > detail::kMostCount) {
      detail::fail(kName, {"cannot count more than ", detail::kMostCount, " values"});
    }
    adopt(other.grid_);
    chosen_.expire();
    add(other.range_, other.counts_, range_, counts_);
    add(other.step_, other.step_counts_, step_, step_counts_);
  }

  /// What a group has committed, with no counts if that is nothing. It points into the observer.
  FAKEQUANT_TAGGED Histogram histogram(std::int64_t group = 0) const {
    const auto index = static_cast<std::size_t>(group);
    if (index >= range_.size()) {
      detail::fail(kName, {"it has ", range_.size(), " groups, and so no group ", group});
    }
    const detail::StandardFloats floats;
    return layout(range_, index).histogram(&counts_[index * stride()]);
  }

  FAKEQUANT_TAGGED void reset() {
    Base::reset();
    chosen_.expire();
    counts_.clear();
    step_counts_.clear();
  }

  FAKEQUANT_TAGGED State state() const {
    State state = this->range_state();
    state["bins"] = Counts{bins_};
    state["counts"] = counts_;
    state["step_counts"] = step_counts_;
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_TAGGED void load_state(const State& state) {
    HistogramObserver loaded(this->scheme_, reading_, bins_);
    loaded.grid_ = this->grid_;
    loaded.load_range_state(state);
    check_same_bins(detail::state_array<std::int64_t>(kName, state, "bins", 1)[0]);
    check_room(loaded.grid_.elements());
    std::int64_t room = detail::kMostCount;
    rebinned_.resize(stride());
    Counts counts = load_counts(state, "counts", loaded.range_, room);
    step_counts_ = load_counts(state, "step_counts", loaded.step_, room);
    counts_ = std::move(counts);
    Base::operator=(std::move(loaded));
    chosen_.expire();
  }

 private:
  friend Base;
  friend detail::Undo;
  using Base::range_;
  using Base::step_;
  using Counts = std::vector<std::int64_t>;
  static constexpr const char* kName = "HistogramObserver";

  std::size_t stride() const { return static_cast<std::size_t>(bins_) + 1; }

  FAKEQUANT_TAGGED detail::BinLayout layout(const detail::Bounds& ends, std::size_t group) const {
    return {ends.least[group], ends.most[group], bins_};
  }

  std::int64_t values() const {
    std::int64_t sum = 0;
    for (std::size_t i = 0; i < counts_.size(); ++i) sum += counts_[i] + step_counts_[i];
    return sum;
  }

  FAKEQUANT_TAGGED void check_same_bins(std::int64_t other) const {
    if (other != bins_) detail::fail(kName, {"it has ", bins_, " bins, but the other has ", other});
  }

  FAKEQUANT_TAGGED void check_room(std::int64_t groups) const {
    if (groups > max_total_bins / bins_) {
      detail::fail(kName, {groups, " groups of ", bins_, " bins are more than ", max_total_bins,
                           " in all; use fewer bins"});
    }
  }

  /// It allocates all that `commit` and `merge` need, and changes nothing if it fails.
  FAKEQUANT_TAGGED void adopt(const Shape& grid) {
    const std::size_t size = static_cast<std::size_t>(grid.elements()) * stride();
    rebinned_.resize(stride());
    counts_.reserve(size);
    step_counts_.reserve(size);
    Base::adopt(grid);
    counts_.resize(size);
    step_counts_.resize(size);
  }

  /// Saves what `accumulate` changes.
  FAKEQUANT_TAGGED void remember_step(detail::Undo& undo, std::size_t groups) {
    Base::remember(undo, groups);
    undo.save_size(counts_);
    if (step_.has_any()) {
      undo.save_bins(step_counts_, 0);
    } else {
      undo.save_zeros(step_counts_);
    }
  }

  FAKEQUANT_TAGGED void remember(detail::Undo& undo, std::size_t groups) {
    check_room(static_cast<std::int64_t>(groups));
    remember_step(undo, groups);
    undo.save_bins(counts_, groups * stride());
    undo.on_failure([this] { chosen_.expire(); });
  }

  /// Widens a group's range, and moves its counts to the bins of the new one.
  FAKEQUANT_TAGGED detail::BinLayout widen(detail::Bounds& ends, Counts& counts, std::size_t group,
                                           double least, double most) {
    const detail::BinLayout before = layout(ends, group);
    const bool counted = ends.has(group);
    ends.widen_group(group, least, most);
    const detail::BinLayout after = layout(ends, group);
    if (counted && !before.has_same_bins(after)) {
      std::int64_t* const own = &counts[group * stride()];
      std::fill(rebinned_.begin(), rebinned_.end(), 0);
      before.add(own, after, rebinned_.data());
      std::copy(rebinned_.begin(), rebinned_.end(), own);
    }
    return after;
  }

  FAKEQUANT_TAGGED void add(const detail::Bounds& ends, const Counts& counts,
                            detail::Bounds& total_ends, Counts& totals) {
    const detail::StandardFloats floats;
    for (std::size_t i = 0; i < ends.size(); ++i) {
      const detail::BinLayout wider = widen(total_ends, totals, i, ends.least[i], ends.most[i]);
      layout(ends, i).add(&counts[i * stride()], wider, &totals[i * stride()]);
    }
    total_ends.non_finite = detail::add_counts(total_ends.non_finite, ends.non_finite);
  }

  template <class T>
  FAKEQUANT_TAGGED void count(const detail::Layout& x, const Options& options) {
    const Granularity& granularity = this->scheme_.granularity;
    const Shape grid = detail::checked_grid(kName, x, granularity, options);
    if (x.size() == 0) return;
    detail::check_same_grid(kName, this->grid_, grid);
    check_room(grid.elements());
    detail::Undo undo;
    remember_step(undo, static_cast<std::size_t>(grid.elements()));
    const detail::StandardFloats floats;
    detail::Arena arena;
    const auto ranges = detail::ranges_op<T>(kName, x, granularity, options, arena);
    adopt(grid);
    T* const inverse_width = arena.take<T>(grid.elements());
    T* const origin = arena.take<T>(grid.elements());
    for (std::size_t i = 0; i < step_.size(); ++i) {
      const detail::BinLayout bins = widen(step_, step_counts_, i, ranges.least[i], ranges.most[i]);
      inverse_width[i] = static_cast<T>(bins.inverse_width());
      origin[i] =
          detail::bin_origin<T>(static_cast<std::int64_t>(i * stride()) + bins.zero_index());
    }
    step_.non_finite = detail::add_counts(step_.non_finite, ranges.non_finite);
    detail::histogram_op<T>(x, detail::block_shape(kName, granularity, x.shape), inverse_width,
                            origin, step_counts_, options.executor);
    undo.keep();
  }

  /// `room` is how many more values may be counted. It goes down by the number loaded.
  FAKEQUANT_TAGGED Counts load_counts(const State& state, const char* name,
                                      const detail::Bounds& ends, std::int64_t& room) const {
    const detail::StandardFloats floats;
    const Counts& counts =
        detail::state_array<std::int64_t>(kName, state, name, ends.size() * stride());
    for (std::size_t i = 0; i < ends.size(); ++i) {
      const std::int64_t before = room;
      for (const std::int64_t each : Span<const std::int64_t>(&counts[i * stride()], stride())) {
        if (each < 0 || each > room) detail::fail(kName, {"the state has a count of ", each});
        room -= each;
      }
      const Histogram held = layout(ends, i).histogram(&counts[i * stride()]);
      if (held.total() != before - room ||
          (ends.has(i) && (held.count(held.first_bin) == 0 || held.count(held.last_bin()) == 0))) {
        detail::fail(kName, {"the state's '", name, "' do not fit the range of group ", i});
      }
    }
    return counts;
  }

  FAKEQUANT_TAGGED const detail::Bounds& chosen() const {
    if (!this->ready()) return range_;
    return chosen_.get([this](detail::Bounds& chosen) {
      const detail::StandardFloats floats;
      chosen.clear(range_.size());
      for (std::size_t i = 0; i < range_.size(); ++i) {
        if (!range_.has(i)) continue;
        const Histogram counted = histogram(static_cast<std::int64_t>(i));
        const auto [lower, upper] = reading_(counted, this->scheme_);
        if (!detail::is_finite(lower) || !detail::is_finite(upper) || lower > upper) {
          detail::fail(kName,
                       {"the reading gave group ", i, " the range [", lower, ", ", upper, "]"});
        }
        chosen.widen_group(i, lower, upper);
      }
    });
  }

  Reading reading_;
  std::int64_t bins_;
  Counts counts_;  // `stride()` for each group, in the layout of its range
  Counts step_counts_;
  Counts rebinned_;  // room for one group while its counts move
  detail::Cached<detail::Bounds> chosen_;
};

}  // namespace fakequant
