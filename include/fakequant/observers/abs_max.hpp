// The largest magnitude of everything seen.
#pragma once

#include <cstddef>

#include "fakequant/observers/range_observer.hpp"

namespace fakequant {
namespace detail {

template <class = void>
FAKEQUANT_BOUNDARY void mirror_ends(Bounds& range) {
  const StandardFloats floats;
  double* const least = range.least.data();
  double* const most = range.most.data();
  const auto mirror = [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
    const auto reach = max(zeros.load(most + i), zeros - zeros.load(least + i));
    reach.store(most + i);
    (zeros - reach).store(least + i);
  };
  for_lanes<double>(static_cast<std::int64_t>(range.size()), mirror);
}
FAKEQUANT_PREBUILT(mirror_ends<>);

}  // namespace detail

/// Its range is [-m, m] for the largest magnitude m, whatever the scheme's symmetry.
class AbsMaxObserver : public detail::RangeObserver<AbsMaxObserver> {
 public:
  FAKEQUANT_LAZY explicit AbsMaxObserver(const Scheme& scheme) : RangeObserver(scheme) {}

  /// Ends the step.
  FAKEQUANT_LAZY void commit() {
    commit_extremes();
    detail::mirror_ends(range_);
  }

  /// As if this observer had also seen the other's tensors.
  FAKEQUANT_LAZY void merge(const AbsMaxObserver& other) { merge_extremes(other); }

  FAKEQUANT_LAZY State state() const { return range_state(); }

  /// Changes nothing if it fails.
  FAKEQUANT_LAZY void load_state(const State& state) {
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
};

}  // namespace fakequant
