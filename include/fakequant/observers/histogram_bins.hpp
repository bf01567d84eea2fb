// Histograms whose bins follow from their extremes alone, so that any two can be added exactly.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>

#include "fakequant/core/span.hpp"
#include "fakequant/formulas/histogram.hpp"

namespace fakequant {

/// The numbers from `lower` to `upper`.
struct Interval {
  double lower;
  double upper;
};

/// The finite values of one group. With w = `bin_width`, a power of two, bin k > 0 counts those in
/// ((k - 1) w, k w]; bin -k is its mirror image; and bin 0 counts exact zeros.
struct Histogram {
  double min;
  double max;
  double bin_width;
  std::int64_t first_bin;
  Span<const std::int64_t> counts;  ///< from the bin of `min` to that of `max`

  std::int64_t last_bin() const { return first_bin + static_cast<std::int64_t>(counts.size()) - 1; }

  /// The number of values in a bin; 0 for one outside `counts`.
  std::int64_t count(std::int64_t bin) const {
    const auto index = static_cast<std::size_t>(bin - first_bin);
    return index < counts.size() ? counts[index] : 0;
  }

  std::int64_t total() const {
    std::int64_t sum = 0;
    for (const std::int64_t each : counts) sum += each;
    return sum;
  }

  /// The part of a bin that lies between `min` and `max`.
  FAKEQUANT_TAGGED Interval edges(std::int64_t bin) const {
    using V = detail::One<double>;
    const auto edge = [this](std::int64_t widths) {
      return detail::clamp(V(widths) * V(bin_width), V(min), V(max)).value;
    };
    return {edge(bin > 0 ? bin - 1 : bin), edge(bin < 0 ? bin + 1 : bin)};
  }
};

namespace detail::FAKEQUANT_ABI {

inline Interval inside_of(const Histogram& histogram, double lower, double upper) {
  using V = One<double>;
  return {clamp(V(lower), V(histogram.min), V(histogram.max)).value,
          clamp(V(upper), V(histogram.min), V(histogram.max)).value};
}

/// The narrowest bins, `bins` of them and that of zero, that reach from zero to both extremes.
/// A wider range never has narrower bins, and each of its bins is a union of these.
class BinLayout {
 public:
  /// The extremes are +inf and -inf if there is no value.
  BinLayout(double least, double most, std::int64_t bins) {
    if (!is_finite(least)) return;
    least_ = std::clamp<double>(least, -FLT_MAX, FLT_MAX);
    most_ = std::clamp<double>(most, -FLT_MAX, FLT_MAX);
    const double reach = std::max(magnitude(V(least_)).value, magnitude(V(most_)).value);
    exponent_ =
        std::max(exponent_of(reach) - exponent_of(static_cast<double>(bins)) - 1, exponent_);
    for (;; ++exponent_) {
      first_ = bin_of(least_);
      last_ = bin_of(most_);
      if (std::max<std::int64_t>(last_, 0) + zero_index() <= bins) break;
    }
  }

  double inverse_width() const { return power_of_two<double>(-exponent_); }

  /// Where bin 0 is among the group's counts.
  std::int64_t zero_index() const { return std::max<std::int64_t>(-first_, 0); }

  bool has_same_bins(const BinLayout& other) const {
    return exponent_ == other.exponent_ && zero_index() == other.zero_index();
  }

  Histogram histogram(const std::int64_t* counts) const {
    return {least_,
            most_,
            power_of_two<double>(exponent_),
            first_,
            {counts + zero_index() + first_, static_cast<std::size_t>(last_ - first_ + 1)}};
  }

  /// Adds counts in this layout to counts in that of a range that holds this one.
  void add(const std::int64_t* counts, const BinLayout& wider, std::int64_t* totals) const {
    const int shift = std::min(wider.exponent_ - exponent_, 62);
    const std::int64_t* const from = counts + zero_index();
    std::int64_t* const to = totals + wider.zero_index();
    if (shift == 0) {
      std::transform(from + first_, from + last_ + 1, to + first_, to + first_, std::plus<>());
      return;
    }
    for (std::int64_t bin = first_; bin <= last_; ++bin) {
      const std::int64_t size = bin == 0 ? 0 : ((std::abs(bin) - 1) >> shift) + 1;
      to[bin < 0 ? -size : size] += from[bin];
    }
  }

 private:
  using V = One<double>;

  std::int64_t bin_of(double x) const {
    return static_cast<std::int64_t>(dyadic_bin(V(x), V(inverse_width())).value);
  }

  double least_ = 0;
  double most_ = 0;
  int exponent_ = -126;  // of the width
  std::int64_t first_ = 0;
  std::int64_t last_ = -1;
};

}  // namespace detail::FAKEQUANT_ABI
}  // namespace fakequant
