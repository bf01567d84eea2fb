// The ways to choose a range from a histogram. Each stays within the histogram's extremes.
#pragma once

#include "fakequant/observers/histogram_search.hpp"

namespace fakequant {

/// Keeps `percent` of the values. A symmetric scheme clips the largest magnitudes; an affine one
/// clips half of the rest at each end.
class Percentile {
 public:
  FAKEQUANT_MEMBER Percentile() : Percentile(99.99) {}
  FAKEQUANT_MEMBER explicit Percentile(double percent) : percent_(percent) {
    if (!detail::is_finite(percent) || percent < 50 || percent > 100) {
      detail::fail("Percentile", {"needs a percentage from 50 to 100, got ", percent});
    }
  }

  double percent() const { return percent_; }

  template <class T = double>
  FAKEQUANT_MEMBER Interval operator()(const Histogram& histogram, const Scheme& scheme) const {
    return detail::percentile_range<T>(histogram, scheme.symmetry, percent_);
  }

 private:
  double percent_;
};

/// The least KL divergence between the clipped values and what the levels keep of them.
struct Entropy {
  template <class T = double>
  FAKEQUANT_MEMBER Interval operator()(const Histogram& histogram, const Scheme& scheme) const {
    return detail::search_range<T, true>(histogram, scheme);
  }
};

/// The least mean squared error, of rounding and clipping together.
struct Mse {
  template <class T = double>
  FAKEQUANT_MEMBER Interval operator()(const Histogram& histogram, const Scheme& scheme) const {
    return detail::search_range<T, false>(histogram, scheme);
  }
};

}  // namespace fakequant
