// The extremes of the last few steps, in constant time for each step on average.
//
// The steps are kept in a circular buffer. Each time it wraps around, one backward pass stores for
// each slot the extremes from that slot to the end. The range of the window is then the one stored
// for its oldest step, widened by the steps that have come since the buffer wrapped.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "fakequant/observers/range_observer.hpp"

namespace fakequant {

/// An outlier is forgotten after `window` more steps. A step with no finite value is not counted.
class SlidingWindowObserver : public detail::RangeObserver<SlidingWindowObserver> {
 public:
  static constexpr std::int64_t max_window = std::int64_t{1} << 20;

  FAKEQUANT_LAZY explicit SlidingWindowObserver(const Scheme& scheme, std::int64_t window = 100)
      : RangeObserver(scheme), window_(window) {
    if (window < 1 || window > max_window) {
      detail::fail(kName, {"the window must be from 1 to ", max_window, " steps, got ", window});
    }
  }

  std::int64_t window() const { return window_; }

  /// Ends the step, which takes the place of the oldest in a full window.
  FAKEQUANT_LAZY void commit() {
    make_room(step_.size());
    if (step_.has_any()) record_step();
    commit_extremes();
  }

  /// As if the two had taken their last steps together: newest with newest, and so on back.
  FAKEQUANT_LAZY void merge(const SlidingWindowObserver& other) {
    check_same_window(other.window_);
    if (!check_merge(other)) return;
    detail::Bounds history;
    history.clear(std::max(history_.size(), other.history_.size()));
    add_history_to(history);
    other.add_history_to(history);
    merge_extremes(other);
    history_ = std::move(history);
    oldest_ = 0;
  }

  FAKEQUANT_LAZY void reset() {
    RangeObserver::reset();
    history_.clear(0);
    onward_.clear(0);
    oldest_ = 0;
  }

  FAKEQUANT_LAZY State state() const {
    State state = range_state();
    state["window"] = std::vector<std::int64_t>{window_};
    detail::Bounds history;
    history.clear(history_.size());
    add_history_to(history);
    history.save_ends(state, "history_");
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_LAZY void load_state(const State& state) {
    SlidingWindowObserver loaded = *this;
    loaded.load_range_state(state);
    check_same_window(detail::state_array<std::int64_t>(kName, state, "window", 1)[0]);
    loaded.load_history(state);
    *this = std::move(loaded);
  }

 private:
  friend RangeObserver;
  friend detail::Undo;
  static constexpr const char* kName = "SlidingWindowObserver";

  FAKEQUANT_LAZY void check_same_window(std::int64_t other) const {
    if (other != window_) {
      detail::fail(kName, {"its window is ", window_, ", but the other's is ", other});
    }
  }

  std::size_t full_size(std::size_t groups) const {
    return groups * static_cast<std::size_t>(window_);
  }

  FAKEQUANT_LAZY void make_room(std::size_t groups) {
    const std::size_t full = full_size(groups);
    const std::size_t needed = std::min(history_.size() + groups, full);
    if (needed > std::min(history_.least.capacity(), history_.most.capacity())) {
      history_.reserve(std::min(2 * needed, full));
    }
    if (needed < full || (onward_.size() == full && newer_.size() == groups)) return;
    onward_.clear(full);
    newer_.clear(groups);
  }

  /// `onward_` is not saved. A step overwrites it only when the buffer wraps around, and by then
  /// its old values are no longer needed.
  FAKEQUANT_LAZY void remember(detail::Undo& undo, std::size_t groups) {
    RangeObserver::remember(undo, groups);
    newer_.remember(undo, groups);
    const std::size_t replaced = std::min(range_.size(), history_.size());
    for (std::vector<double>* ends : {&history_.least, &history_.most}) {
      undo.save_part(*ends, oldest_, replaced, groups);
    }
    undo.save(oldest_);
  }

  FAKEQUANT_LAZY void record_step() {
    const std::size_t groups = step_.size();
    if (history_.size() < full_size(groups)) {
      history_.least.insert(history_.least.end(), step_.least.begin(), step_.least.end());
      history_.most.insert(history_.most.end(), step_.most.begin(), step_.most.end());
      return;
    }
    if (oldest_ == 0) start_over();
    const std::size_t next = (oldest_ + groups) % history_.size();
    std::copy_n(step_.least.data(), groups, &history_.least[oldest_]);
    std::copy_n(step_.most.data(), groups, &history_.most[oldest_]);
    newer_.widen_part(0, step_, 0, groups);
    range_.least = newer_.least;
    range_.most = newer_.most;
    if (next != 0) range_.widen_part(0, onward_, next, groups);
    oldest_ = next;
  }

  FAKEQUANT_LAZY void start_over() {
    const std::size_t groups = step_.size();
    onward_ = history_;
    for (std::size_t at = onward_.size() - groups; at > 0; at -= groups)
      onward_.widen_part(at - groups, onward_, at, groups);
    newer_.clear(groups);
  }

  /// Widens the last steps of `target` by this history. `target` has its oldest step first.
  FAKEQUANT_LAZY void add_history_to(detail::Bounds& target) const {
    target.widen_part(target.size() - history_.size(), history_, oldest_,
                      history_.size() - oldest_);
    target.widen_part(target.size() - oldest_, history_, 0, oldest_);
  }

  FAKEQUANT_LAZY void load_history(const State& state) {
    const detail::StandardFloats floats;
    const std::size_t size = detail::state_array<double>(kName, state, "history_min").size();
    const std::size_t groups = range_.size();
    if (size > full_size(groups) || (size > 0 && size % groups != 0)) {
      detail::fail(kName, {"the state's history of ", size, " values is not that of up to ",
                           window_, " steps of ", groups, " groups"});
    }
    history_.load_ends(kName, state, "history_", size);
    oldest_ = 0;
    detail::Bounds whole;
    whole.clear(groups);
    for (std::size_t at = 0; at < size; at += groups) whole.widen_part(0, history_, at, groups);
    if (whole.least != range_.least || whole.most != range_.most) {
      detail::fail(kName, {"the state's range is not that of its history"});
    }
  }

  std::int64_t window_;
  detail::Bounds history_;  // a ring of steps, each with the ends of every group
  std::size_t oldest_ = 0;
  detail::Bounds onward_;  // for each place from `oldest_` on, the extremes from there on
  detail::Bounds newer_;   // the extremes of the places before `oldest_`
};

}  // namespace fakequant
