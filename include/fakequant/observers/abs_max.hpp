// The largest magnitude of everything seen.
#pragma once

#include <cstddef>

#include "fakequant/observers/range_observer.hpp"

namespace fakequant {

/// Its range is [-m, m] for the largest magnitude m, whatever the scheme's symmetry.
class AbsMaxObserver : public detail::RangeObserver<AbsMaxObserver> {
 public:
  FAKEQUANT_MEMBER explicit AbsMaxObserver(const Scheme& scheme) : RangeObserver(scheme) {}

  /// Ends the step.
  FAKEQUANT_MEMBER void commit() {
    commit_extremes();
    mirror();
  }

  /// As if this observer had also seen the other's tensors.
  FAKEQUANT_MEMBER void merge(const AbsMaxObserver& other) { merge_extremes(other); }

  FAKEQUANT_MEMBER State state() const { return range_state(); }

  /// Changes nothing if it fails.
  FAKEQUANT_MEMBER void load_state(const State& state) {
    AbsMaxObserver loaded = *this;
    loaded.load_range_state(state);
    const detail::Bounds& range = loaded.range_;
    for (std::size_t i = 0; i < range.size(); ++i) {
      if (range.has(i) && range.least[i] != -range.most[i]) {
        detail::fail(kName, {"group ", i, " of the state has a range that is not symmetric"});
      }
    }
    *this = std::move(loaded);
  }

 private:
  friend RangeObserver;
  static constexpr const char* kName = "AbsMaxObserver";

  FAKEQUANT_MEMBER void mirror() {
    using V = detail::One<double>;
    const detail::StandardFloats floats;
    for (std::size_t i = 0; i < range_.size(); ++i) {
      const double depth = (V(0) - V(range_.least[i])).value;
      range_.most[i] = detail::Bounding<double>::combine(1, range_.most[i], depth);
      range_.least[i] = (V(0) - V(range_.most[i])).value;
    }
  }
};

}  // namespace fakequant
