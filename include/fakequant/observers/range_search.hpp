// Finding the range of a histogram whose levels lose the least.
#pragma once

#include <algorithm>
#include <cfloat>
#include <type_traits>

#include "fakequant/core/environment.hpp"
#include "fakequant/formulas/scale.hpp"
#include "fakequant/observers/range_costs.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Of ranges with equal costs, it keeps the widest.
template <class T, bool ByDivergence>
class RangeSearch {
 public:
  RangeSearch(const Histogram& histogram, const Scheme& scheme)
      : histogram_(histogram),
        symmetry_(scheme.symmetry),
        cost_(histogram),
        levels_(plain(scheme)),
        rule_(plain(scheme)) {}

  Interval run() {
    const double least = histogram_.min;
    const double most = histogram_.max;
    best_ = {least, most};
    const double reach = std::max(-least, most);
    scan(reach, [&](T limit) {
      return limit < reach ? inside_of(histogram_, -limit, limit) : Interval{least, most};
    });
    if (symmetry_ == Symmetry::affine && least < 0 && most > 0) {
      const auto with_upper = [&](T limit) { return Interval{best_.lower, limit}; };
      scan(most, with_upper);
      const double lower = best_.lower;
      scan(-least, [&](T limit) { return Interval{-limit, best_.upper}; });
      if (best_.lower != lower) scan(most, with_upper);
    }
    return best_;
  }

 private:
  static constexpr int kSteps = 1024;
  static constexpr int kStride = 16;

  /// The trials round to the nearest level.
  static Scheme plain(Scheme scheme) {
    scheme.rounding = Rounding::half_even;
    scheme.convention = Convention::onnx;
    // A tensor scale would need the ranges of all the other groups.
    if (!fits_tensor_scale(scheme)) return scheme;
    scheme.scale_rule = ScaleRule::fit;
    scheme.least_scale.reset();
    return scheme;
  }

  /// Tries limits of so many steps up to `reach`: by strides, and then singly around the best.
  template <class RangeAt>
  void scan(T reach, RangeAt range_at) {
    Interval ranges[kSteps / kStride];
    const auto fill = [&](int most, int stride, int count) {
      for (int i = 0; i < count; ++i) {
        const One<T> share(static_cast<T>(most - i * stride) / kSteps);
        ranges[i] = range_at((One<T>(reach) * share).value);
      }
      return count;
    };
    const int centre =
        kSteps - kStride * attempt(ranges, fill(kSteps, kStride, kSteps / kStride), DBL_MAX);
    const int most = std::min(centre + kStride - 1, kSteps);
    attempt(ranges, fill(most, 1, most - (centre - kStride)), least_cost_);
  }

  /// Returns the first of the ranges that costs the least, or 0 if none costs less than `bound`.
  int attempt(const Interval* ranges, int count, T bound) {
    int best = 0;
    for (int first = 0; first < count; first += kTrials) {
      Trials<T> trials{std::min(kTrials, count - first), {}, {}, bound, {}};
      for (int k = 0; k < kTrials; ++k) {
        const Interval& range = ranges[std::min(first + k, count - 1)];
        const auto fitted =
            rule_(One<float>(range_end(range.lower)), One<float>(range_end(range.upper)));
        trials.scale[k] = One<T>(fitted.scale.value).value;
        trials.zero_point[k] = One<T>(fitted.zero_point.value).value;
      }
      cost_(levels_, trials);
      for (int k = 0; k < trials.count; ++k) {
        if (!(One<T>(trials.costs[k]) < One<T>(bound)).set) continue;
        bound = trials.costs[k];
        best = first + k;
      }
    }
    if (bound < least_cost_) {
      least_cost_ = bound;
      best_ = ranges[best];
    }
    return best;
  }

  StandardFloats floats_;
  Histogram histogram_;
  Symmetry symmetry_;
  std::conditional_t<ByDivergence, Divergence<T>, SquaredError<T>> cost_;
  LevelMap<T> levels_;
  RangeToScale rule_;
  Interval best_{};
  T least_cost_ = DBL_MAX;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
