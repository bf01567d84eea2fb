// The readings of a histogram: ways to choose a range from it, within its extremes. They compute in
// lanes of doubles, and so choose the same range everywhere; and they are templates, so that only
// their users compile them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/core/environment.hpp"
#include "fakequant/observers/histogram_bins.hpp"
#include "fakequant/scheme/scheme.hpp"

#if defined(FAKEQUANT_KERNELS)
#include "fakequant/observers/range_search.hpp"
#endif

namespace fakequant {
namespace detail {
namespace FAKEQUANT_ABI {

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

template <class T, bool ByDivergence>
class RangeSearch;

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
  return RangeSearch<T, ByDivergence>(histogram, scheme).run();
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
