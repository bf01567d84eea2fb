// The extremes of the last few steps.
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

  FAKEQUANT_MEMBER explicit SlidingWindowObserver(const Scheme& scheme, std::int64_t window = 100)
      : RangeObserver(scheme), window_(window) {
    if (window < 1 || window > max_window) {
      detail::fail(kName, {"the window must be from 1 to ", max_window, " steps, got ", window});
    }
  }

  std::int64_t window() const { return window_; }

  /// Ends the step, which takes the place of the oldest in a full window.
  FAKEQUANT_MEMBER void commit() {
    const detail::StandardFloats floats;
    if (step_.has_any()) record_step();
    commit_extremes();
  }

  /// As if the two had taken their last steps together: newest with newest, and so on back.
  FAKEQUANT_MEMBER void merge(const SlidingWindowObserver& other) {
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

  FAKEQUANT_MEMBER void reset() {
    RangeObserver::reset();
    history_.clear(0);
    oldest_ = 0;
  }

  FAKEQUANT_MEMBER State state() const {
    State state = range_state();
    state["window"] = std::vector<std::int64_t>{window_};
    detail::Bounds history;
    history.clear(history_.size());
    add_history_to(history);
    history.save_ends(state, "history_");
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_MEMBER void load_state(const State& state) {
    SlidingWindowObserver loaded = *this;
    loaded.load_range_state(state);
    check_same_window(detail::state_array<std::int64_t>(kName, state, "window", 1)[0]);
    loaded.load_history(state);
    *this = std::move(loaded);
  }

 private:
  friend RangeObserver;
  static constexpr const char* kName = "SlidingWindowObserver";

  FAKEQUANT_MEMBER void check_same_window(std::int64_t other) const {
    if (other != window_) {
      detail::fail(kName, {"its window is ", window_, ", but the other's is ", other});
    }
  }

  FAKEQUANT_MEMBER void record_step() {
    const std::size_t groups = step_.size();
    if (history_.size() / groups < static_cast<std::size_t>(window_)) {
      history_.least.insert(history_.least.end(), step_.least.begin(), step_.least.end());
      history_.most.insert(history_.most.end(), step_.most.begin(), step_.most.end());
      return;
    }
    for (std::size_t i = 0; i < groups; ++i) {
      const double least = std::exchange(history_.least[oldest_ + i], step_.least[i]);
      const double most = std::exchange(history_.most[oldest_ + i], step_.most[i]);
      if ((least == range_.least[i] && step_.least[i] > least) ||
          (most == range_.most[i] && step_.most[i] < most)) {
        rescan(i);
      }
    }
    oldest_ = (oldest_ + groups) % history_.size();
  }

  FAKEQUANT_MEMBER void rescan(std::size_t group) {
    range_.least[group] = history_.least[group];
    range_.most[group] = history_.most[group];
    for (std::size_t at = group; at < history_.size(); at += range_.size()) {
      range_.widen_group(group, history_.least[at], history_.most[at]);
    }
  }

  /// Widens the end of `target`, which has its oldest step first.
  FAKEQUANT_MEMBER void add_history_to(detail::Bounds& target) const {
    const detail::StandardFloats floats;
    const std::size_t size = history_.size();
    for (std::size_t i = 0; i < size; ++i) {
      const std::size_t at = (oldest_ + i) % size;
      target.widen_group(target.size() - size + i, history_.least[at], history_.most[at]);
    }
  }

  FAKEQUANT_MEMBER void load_history(const State& state) {
    const detail::StandardFloats floats;
    const std::size_t size = detail::state_array<double>(kName, state, "history_min").size();
    const std::size_t groups = range_.size();
    if (size > groups * static_cast<std::size_t>(window_) || (size > 0 && size % groups != 0)) {
      detail::fail(kName, {"the state's history of ", size, " values is not that of up to ",
                           window_, " steps of ", groups, " groups"});
    }
    history_.load_ends(kName, state, "history_", size);
    oldest_ = 0;
    detail::Bounds whole;
    whole.clear(groups);
    for (std::size_t at = 0; at < size; ++at) {
      whole.widen_group(at % groups, history_.least[at], history_.most[at]);
    }
    if (whole.least != range_.least || whole.most != range_.most) {
      detail::fail(kName, {"the state's range is not that of its history"});
    }
  }

  std::int64_t window_;
  detail::Bounds history_;  // a ring of steps, each with the ends of every group
  std::size_t oldest_ = 0;
};

}  // namespace fakequant
