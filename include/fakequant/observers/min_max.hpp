// The extremes of everything seen.
#pragma once

#include "fakequant/observers/range_observer.hpp"

namespace fakequant {

class MinMaxObserver : public detail::RangeObserver<MinMaxObserver> {
 public:
  FAKEQUANT_LAZY explicit MinMaxObserver(const Scheme& scheme) : RangeObserver(scheme) {}

  /// Ends the step.
  FAKEQUANT_LAZY void commit() { commit_extremes(); }

  /// As if this observer had also seen the other's tensors.
  FAKEQUANT_LAZY void merge(const MinMaxObserver& other) { merge_extremes(other); }

  FAKEQUANT_LAZY State state() const { return range_state(); }
  FAKEQUANT_LAZY void load_state(const State& state) { load_range_state(state); }

 private:
  friend RangeObserver;
  static constexpr const char* kName = "MinMaxObserver";
};

}  // namespace fakequant
