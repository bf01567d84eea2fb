// The extremes of everything seen.
#pragma once

#include "fakequant/observers/range_observer.hpp"

namespace fakequant {

class MinMaxObserver : public detail::RangeObserver<MinMaxObserver> {
 public:
  FAKEQUANT_MEMBER explicit MinMaxObserver(const Scheme& scheme) : RangeObserver(scheme) {}

  /// Ends the step.
  FAKEQUANT_MEMBER void commit() {
    range_.widen(step_);
    step_.clear(step_.size());
  }

  /// As if this observer had also seen the other's tensors.
  FAKEQUANT_MEMBER void merge(const MinMaxObserver& other) {
    if (!check_merge(other)) return;
    adopt(other.grid_);
    range_.widen(other.range_);
    step_.widen(other.step_);
  }

  FAKEQUANT_MEMBER State state() const { return range_state(); }
  FAKEQUANT_MEMBER void load_state(const State& state) { load_range_state(state); }

 private:
  friend RangeObserver;
  static constexpr const char* kName = "MinMaxObserver";
};

}  // namespace fakequant
