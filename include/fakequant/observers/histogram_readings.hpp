// The readings of a histogram: ways to choose a range from it, within its extremes. They compute in
// One<double>, and so choose the same range everywhere; and they are templates, so that only their
// users compile them.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "fakequant/core/arena.hpp"
#include "fakequant/core/environment.hpp"
#include "fakequant/formulas/level.hpp"
#include "fakequant/formulas/scale.hpp"
#include "fakequant/observers/histogram_bins.hpp"

namespace fakequant {
namespace detail {
namespace FAKEQUANT_ABI {

inline Interval inside_of(const Histogram& histogram, double lower, double upper) {
  using V = One<double>;
  return {clamp(V(lower), V(histogram.min), V(histogram.max)).value,
          clamp(V(upper), V(histogram.min), V(histogram.max)).value};
}

/// The magnitude above which `excess` values lie, given the count of each bin of magnitudes and the
/// largest of those. Values are taken to be even within a bin.
template <class V, class CountOf>
double tail_start(V excess, double bin_width, double reach, CountOf count_of) {
  const V width(bin_width);
  for (auto bin = static_cast<std::int64_t>(ceil(V(reach) / width).value); bin > 0; --bin) {
    const V count(static_cast<double>(count_of(bin)));
    if (excess.value < count.value) {
      const V outer = min(V(static_cast<double>(bin)) * width, V(reach));
      const V inner = V(static_cast<double>(bin - 1)) * width;
      return (outer - (outer - inner) * (excess / count)).value;
    }
    excess = excess - count;
  }
  return 0;
}

/// The levels that a scheme would have for a range, with rounding to the nearest.
template <class T>
class TrialLevels {
 public:
  using V = One<T>;

  struct Place {
    V number;
    V value;
    bool clipped;
  };

  explicit TrialLevels(const Scheme& scheme) : levels_(plain(scheme)), rule_(plain(scheme)) {}

  void fit(const Interval& range) {
    const auto fitted =
        rule_(One<float>(range_end(range.lower)), One<float>(range_end(range.upper)));
    group_ = {V(fitted.scale.value), V(fitted.zero_point.value)};
  }

  FAKEQUANT_NOINLINE Place place(V x) const {
    const auto at = level_of<General>(levels_, x, group_, GivenNoise<V>());
    return {at.number(), at.value(), !at.inside().set};
  }

 private:
  static Scheme plain(Scheme scheme) {
    scheme.rounding = Rounding::half_even;
    scheme.convention = Convention::onnx;
    // A tensor scale would need the ranges of all the other groups.
    if (!fits_tensor_scale(scheme)) return scheme;
    scheme.scale_rule = ScaleRule::fit;
    scheme.least_scale.reset();
    return scheme;
  }

  LevelMap<T> levels_;
  RangeToScale rule_;
  Group<V> group_{V(1), V(0)};
};

/// The summed squared error, integrated over values that are even within each bin.
template <class T>
class SquaredError {
 public:
  using V = One<T>;

  explicit SquaredError(const Histogram& histogram) : histogram_(histogram) {}

  T operator()(const TrialLevels<T>& levels) const {
    V sum(0);
    V start(histogram_.min);
    Place from = levels.place(start);
    for (std::int64_t bin = histogram_.first_bin; bin <= histogram_.last_bin(); ++bin) {
      if (histogram_.count(bin) == 0) continue;
      const Interval edges = histogram_.edges(bin);
      if (edges.lower != start.value) from = levels.place(V(edges.lower));
      const Place to = levels.place(V(edges.upper));
      sum = sum + V(static_cast<T>(histogram_.count(bin))) * mean_error(edges, from, to);
      start = V(edges.upper);
      from = to;
    }
    return sum.value;
  }

 private:
  using Place = typename TrialLevels<T>::Place;

  static V cube(V a) { return a * a * a; }

  /// Each whole gap g between two levels adds g^3 / 12 to the integral.
  V mean_error(const Interval& edges, const Place& from, const Place& to) const {
    const V first_error = V(edges.lower) - from.value;
    const V width = V(edges.upper) - V(edges.lower);
    if ((width <= V(histogram_.bin_width) * V(0x1p-20)).set) return first_error * first_error;
    const V gaps = max(to.number - from.number, V(1));
    const V between = cube(to.value - from.value) / (V(4) * gaps * gaps);
    return (cube(V(edges.upper) - to.value) - cube(first_error) + between) / (V(3) * width);
  }

  Histogram histogram_;
};

/// The count of values times KL(P || Q), over the bins that are not clipped. P is the histogram,
/// with what is clipped added to its end bins. Q shares out the unclipped count of each level
/// evenly among that level's occupied bins. Exact zeros lose nothing, and are left out.
template <class T>
class Divergence {
 public:
  using V = One<T>;

  explicit Divergence(const Histogram& histogram)
      : histogram_(histogram),
        size_(static_cast<std::int64_t>(histogram.counts.size())),
        numbers_(arena_.take<T>(size_)),
        information_(arena_.take<T>(size_)) {
    for (std::int64_t i = 0; i < size_; ++i)
      information_[i] = times_log(count(i), real(count(i))).value;
  }

  T operator()(const TrialLevels<T>& levels) const {
    const Kept kept = place_bins(levels);
    // With more levels than bins, the histogram cannot show what rounding loses.
    if (kept.first >= kept.last ||
        numbers_[kept.last] - numbers_[kept.first] > static_cast<T>(kept.last - kept.first)) {
      return DBL_MAX;
    }
    V sum(0);
    for (std::int64_t begin = kept.first, end = begin; begin <= kept.last; begin = end) {
      while (end <= kept.last && numbers_[end] == numbers_[begin]) ++end;
      sum = sum + of_level(kept, begin, end);
    }
    return sum.value;
  }

 private:
  /// The bins that are not clipped, and the counts on either side of them.
  struct Kept {
    std::int64_t first;
    std::int64_t last;
    std::int64_t below;
    std::int64_t above;
  };

  static V real(std::int64_t count) { return V(static_cast<T>(count)); }
  static V times_log(std::int64_t count, V a) {
    return count == 0 ? V(0) : real(count) * portable_log(a);
  }

  std::int64_t count(std::int64_t i) const {
    const std::int64_t bin = histogram_.first_bin + i;
    return bin == 0 ? 0 : histogram_.count(bin);
  }

  Kept place_bins(const TrialLevels<T>& levels) const {
    Kept kept{size_, -1, 0, 0};
    for (std::int64_t i = 0; i < size_; ++i) {
      const Interval edges = histogram_.edges(histogram_.first_bin + i);
      const auto place = levels.place((V(edges.lower) + V(edges.upper)) * V(0.5));
      numbers_[i] = place.number.value;
      if (place.clipped) {
        (kept.last < 0 ? kept.below : kept.above) += count(i);
      } else {
        kept.first = std::min(kept.first, i);
        kept.last = i;
      }
    }
    return kept;
  }

  V of_level(const Kept& kept, std::int64_t begin, std::int64_t end) const {
    V information(0);
    std::int64_t in_p = 0;
    std::int64_t in_q = 0;
    std::int64_t occupied = 0;
    for (std::int64_t i = begin; i < end; ++i) {
      const std::int64_t clipped =
          (i == kept.first ? kept.below : 0) + (i == kept.last ? kept.above : 0);
      const std::int64_t p = count(i) + clipped;
      information = information + (clipped == 0 ? V(information_[i]) : times_log(p, real(p)));
      in_p += p;
      in_q += count(i);
      occupied += p > 0 ? 1 : 0;
    }
    if (occupied == 0) return V(0);
    // A level that only clipped values reach is taken to hold one value of its own.
    return information - times_log(in_p, max(real(in_q), V(1)) / real(occupied));
  }

  Arena arena_;
  Histogram histogram_;
  std::int64_t size_;
  T* numbers_;
  T* information_;  // count * log(count)
};

/// Finds the range whose levels have the least `Cost`. Of equals, it keeps the widest.
template <class T, class Cost>
class RangeSearch {
 public:
  RangeSearch(const Histogram& histogram, const Scheme& scheme)
      : histogram_(histogram), symmetry_(scheme.symmetry), cost_(histogram), levels_(scheme) {}

  Interval run() {
    const double least = histogram_.min;
    const double most = histogram_.max;
    best_ = {least, most};
    attempt(best_);
    scan(std::max(-least, most), [&](T limit) { return inside_of(histogram_, -limit, limit); });
    if (symmetry_ == Symmetry::affine && least < 0 && most > 0) {
      const auto with_upper = [&](T limit) { return Interval{best_.lower, limit}; };
      scan(most, with_upper);
      scan(-least, [&](T limit) { return Interval{-limit, best_.upper}; });
      scan(most, with_upper);
    }
    return best_;
  }

 private:
  static constexpr int kSteps = 1024;
  static constexpr int kStride = 16;

  T attempt(const Interval& range) {
    levels_.fit(range);
    const T cost = cost_(levels_);
    if (cost < least_cost_) {
      least_cost_ = cost;
      best_ = range;
    }
    return cost;
  }

  /// Tries limits of so many steps up to `reach`: by strides, and then singly around the best.
  template <class RangeAt>
  void scan(T reach, RangeAt range_at) {
    const auto cost_at = [&](int steps) {
      return attempt(range_at((One<T>(reach) * One<T>(static_cast<T>(steps) / kSteps)).value));
    };
    int centre = kSteps;
    T least = DBL_MAX;
    for (int steps = kSteps; steps > 0; steps -= kStride) {
      const T cost = cost_at(steps);
      if (cost < least) centre = steps;
      least = std::min(least, cost);
    }
    for (int steps = std::min(centre + kStride - 1, kSteps); steps > centre - kStride; --steps) {
      if (steps != centre) cost_at(steps);
    }
  }

  StandardFloats floats_;
  Histogram histogram_;
  Symmetry symmetry_;
  Cost cost_;
  TrialLevels<T> levels_;
  Interval best_{};
  T least_cost_ = DBL_MAX;
};

}  // namespace FAKEQUANT_ABI

template <class T>
FAKEQUANT_BOUNDARY Interval percentile_range(const Histogram& histogram, Symmetry symmetry,
                                             T percent) {
  using V = One<T>;
  const StandardFloats floats;
  const V excess = V(static_cast<T>(histogram.total())) * (V(100) - V(percent)) / V(100);
  const auto above = [&](std::int64_t bin) { return histogram.count(bin); };
  const auto below = [&](std::int64_t bin) { return histogram.count(-bin); };
  const double width = histogram.bin_width;
  if (symmetry == Symmetry::affine) {
    return inside_of(histogram, -tail_start(excess / V(2), width, -histogram.min, below),
                     tail_start(excess / V(2), width, histogram.max, above));
  }
  const double limit = tail_start(excess, width, std::max(-histogram.min, histogram.max),
                                  [&](std::int64_t bin) { return above(bin) + below(bin); });
  return inside_of(histogram, -limit, limit);
}
FAKEQUANT_PREBUILT(percentile_range<double>);

template <class T, bool ByDivergence>
FAKEQUANT_BOUNDARY Interval search_range(const Histogram& histogram, const Scheme& scheme) {
  using Cost = std::conditional_t<ByDivergence, Divergence<T>, SquaredError<T>>;
  return RangeSearch<T, Cost>(histogram, scheme).run();
}
FAKEQUANT_PREBUILT(search_range<double, true>);
FAKEQUANT_PREBUILT(search_range<double, false>);

}  // namespace detail

/// Keeps `percent` of the values. A symmetric scheme clips the largest magnitudes; an affine one
/// clips half of the rest at each end.
class Percentile {
 public:
  FAKEQUANT_TAGGED Percentile() : Percentile(99.99) {}
  FAKEQUANT_TAGGED explicit Percentile(double percent) : percent_(percent) {
    if (!detail::is_finite(percent) || percent < 50 || percent > 100) {
      detail::fail("Percentile", {"needs a percentage from 50 to 100, got ", percent});
    }
  }

  double percent() const { return percent_; }

  template <class T = double>
  FAKEQUANT_TAGGED Interval operator()(const Histogram& histogram, const Scheme& scheme) const {
    return detail::percentile_range<T>(histogram, scheme.symmetry, percent_);
  }

 private:
  double percent_;
};

/// The least KL divergence between the clipped values and what the levels keep of them.
struct Entropy {
  template <class T = double>
  FAKEQUANT_TAGGED Interval operator()(const Histogram& histogram, const Scheme& scheme) const {
    return detail::search_range<T, true>(histogram, scheme);
  }
};

/// The least mean squared error, of rounding and clipping together.
struct Mse {
  template <class T = double>
  FAKEQUANT_TAGGED Interval operator()(const Histogram& histogram, const Scheme& scheme) const {
    return detail::search_range<T, false>(histogram, scheme);
  }
};

}  // namespace fakequant
