// Exponential moving averages of each step's extremes.
#pragma once

#include <cstddef>
#include <vector>

#include "fakequant/observers/range_observer.hpp"

namespace fakequant {
namespace detail {

template <class = void>
FAKEQUANT_BOUNDARY void average_ends(Bounds& range, const Bounds& step, double decay) {
  const StandardFloats floats;
  const Range<double*> held{range.least.data(), range.most.data()};
  const Range<const double*> seen{step.least.data(), step.most.data()};
  const auto average = [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
    using V = decltype(zeros);
    const Range<V> before{V::load(held.low + i), V::load(held.high + i)};
    const Range<V> now{V::load(seen.low + i), V::load(seen.high + i)};
    const Range<V> moved = average_range(before, now, V(decay));
    moved.low.store(held.low + i);
    moved.high.store(held.high + i);
  };
  for_lanes<double>(static_cast<std::int64_t>(step.size()), average);
}
FAKEQUANT_PREBUILT(average_ends<>);

}  // namespace detail

/// average = decay * average + (1 - decay) * extreme, seeded by a group's first finite values.
/// With a decay of 0 it follows the last step alone.
class MovingAverageObserver : public detail::RangeObserver<MovingAverageObserver> {
 public:
  FAKEQUANT_LAZY explicit MovingAverageObserver(const Scheme& scheme, double decay = 0.9)
      : RangeObserver(scheme), decay_(detail::check_decay(kName, decay)) {}

  double decay() const { return decay_; }

  /// Ends the step, and moves the averages once.
  FAKEQUANT_LAZY void commit() {
    detail::average_ends(range_, step_, decay_);
    range_.non_finite = detail::add_counts(range_.non_finite, step_.non_finite);
    step_.clear(step_.size());
  }

  /// Takes in the other's current step. Averages cannot be merged exactly, so the two must have
  /// committed the same, or one of them nothing: accumulate, merge, then commit.
  FAKEQUANT_LAZY void merge(const MovingAverageObserver& other) {
    check_same_decay(other.decay_);
    if (!check_merge(other)) return;
    if (ready() && other.ready() &&
        (range_.least != other.range_.least || range_.most != other.range_.most)) {
      detail::misuse(
          kName, {"cannot merge averages that differ; call accumulate(), merge(), then commit()"});
    }
    adopt(other.grid_);
    const std::int64_t non_finite = std::max(range_.non_finite, other.range_.non_finite);
    if (!ready()) range_ = other.range_;
    range_.non_finite = non_finite;
    step_.widen(other.step_);
  }

  FAKEQUANT_LAZY State state() const {
    State state = range_state();
    state["decay"] = std::vector<double>{decay_};
    return state;
  }

  FAKEQUANT_LAZY void load_state(const State& state) {
    detail::check_state_of(kName, state, kName, scheme_);
    check_same_decay(detail::state_array<double>(kName, state, "decay", 1)[0]);
    load_range_state(state);
  }

 private:
  friend RangeObserver;
  static constexpr const char* kName = "MovingAverageObserver";

  FAKEQUANT_LAZY void check_same_decay(double other) const {
    if (other != decay_)
      detail::fail(kName, {"its decay is ", decay_, ", but the other's is ", other});
  }

  double decay_;
};

}  // namespace fakequant
