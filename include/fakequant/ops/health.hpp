// How well a quantizer suits a tensor.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "fakequant/ops/op.hpp"

namespace fakequant {

/// All but `non_finite` are of the finite values, and the shares are from 0 to 1.
struct Health {
  double sqnr_db = 0;             ///< 10 log10(sum x^2 / sum (y - x)^2); +inf if nothing is lost
  double clipped_low_share = 0;   ///< the share below the range, where the clipped gradient is 0
  double clipped_high_share = 0;  ///< the share above it
  double flushed_share = 0;       ///< the share that was not zero and became zero
  std::int64_t levels_used = 0;   ///< different levels, in all groups together
  std::int64_t non_finite = 0;    ///< NaNs and infinities
};

namespace detail {

/// The unit is a power of two that keeps the squares in range. A value that is not finite gets NaN
/// as the number of its level.
template <class T>
struct HealthTerms : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  enum Param { kScale, kZeroPoint, kUnit, kParams };
  enum Output { kLevelNumber, kOutputs };
  enum Sum { kSignal, kNoise, kSums };
  enum Count { kClippedLow, kClippedHigh, kFlushed, kCounts };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const auto at = this->level(io);
    const auto finite = magnitude(at.x) < infinity<V>();
    const V y = at.value();
    const V clipped = select(at.inside(), quiet_nan<V>(), at.q);
    io.count(kClippedLow, finite & (clipped <= V(this->levels.lowest)));
    io.count(kClippedHigh, finite & (clipped >= V(this->levels.highest)));
    io.count(kFlushed, finite & (magnitude(at.x) > V(0)) & (y == V(0)));
    const V signal = at.x * io.param(kUnit);
    const V noise = y * io.param(kUnit) - signal;
    io.add(kSignal, keep(finite, signal * signal));
    io.add(kNoise, keep(finite, noise * noise));
    io.output(kLevelNumber, select(finite, at.number(), quiet_nan<V>()));
  }
};

/// How many different level numbers there are, NaNs aside. It may reorder them.
template <class T>
FAKEQUANT_TAGGED std::int64_t count_levels(std::vector<T>& numbers, const Scheme& scheme) {
  const Format& format = scheme.format;
  const auto end =
      std::remove_if(numbers.begin(), numbers.end(), [](T each) { return is_nan_value(each); });
  if (format.bits() > 16 || info(scheme.convention).has_fractional_levels()) {
    std::sort(numbers.begin(), end);
    return std::unique(numbers.begin(), end) - numbers.begin();
  }
  // Level numbers are consecutive, so that their low bits tell them apart.
  std::vector<unsigned char> used(std::size_t{1} << format.bits());
  const std::size_t low_bits = used.size() - 1;
  unsigned char* const flags = used.data();
  std::for_each(numbers.begin(), end, [=](T each) {
    flags[static_cast<std::size_t>(static_cast<std::int64_t>(each)) & low_bits] = 1;
  });
  return std::count(used.begin(), used.end(), 1);
}

/// A power of two that brings a group's values near 1. It is bounded, since a tiny value may be
/// rounded to a level that is not tiny.
template <class T>
FAKEQUANT_TAGGED T unit_for(T least, T most) {
  using V = One<T>;
  const V reach = max(V(0) - V(least), V(most));
  const V smallest(power_of_two<T>(sizeof(T) == sizeof(float) ? -75 : -480));
  return select(reach > V(0), two_over(power_below(max(reach, smallest))), V(1)).value;
}

/// Each group's sums are in units of the square of `1 / unit[group]`.
template <class T>
FAKEQUANT_TAGGED double sqnr_db(const double* signals, const double* noises, const T* unit,
                                std::int64_t groups) {
  using V = One<double>;
  const V least_unit(groups > 0 ? *std::min_element(unit, unit + groups) : 1);
  V signal(0);
  V noise(0);
  for (std::int64_t i = 0; i < groups; ++i) {
    const V weight = least_unit / V(unit[i]);
    signal = signal + V(signals[i]) * weight * weight;
    noise = noise + V(noises[i]) * weight * weight;
  }
  return noise.value == 0 ? infinity<V>().value : 10 * std::log10((signal / noise).value);
}

template <class T>
FAKEQUANT_BOUNDARY Health health_op(const Layout& x, const AnyQParams& q, const Options& options) {
  using Terms = HealthTerms<T>;
  Call<T> call("health", x, q.scheme().granularity, options);
  auto group = call.params(q);
  const Terms formula(group.levels.saturate_at(info(x.type).largest_finite));
  call.use_rounding(q.scheme().rounding);
  const Ranges<T> ranges = call.ranges();
  T* unit = call.room();
  for (std::int64_t i = 0; i < call.groups(); ++i)
    unit[i] = unit_for(ranges.least[i], ranges.most[i]);
  std::vector<T> numbers(static_cast<std::size_t>(x.size()));
  const Layout levels(View<T>(numbers.data(), x.shape, dense_strides_like(x)));
  const Results results =
      call.run(formula, group, call.param(unit), call.output(levels, "the levels"));

  const auto real = [](std::int64_t count) { return One<double>(static_cast<double>(count)); };
  const auto finite = real(std::max<std::int64_t>(x.size() - ranges.non_finite, 1));
  const auto share = [&](int k) { return (real(results.counts.values[k]) / finite).value; };
  return {sqnr_db(results.sums[Terms::kSignal], results.sums[Terms::kNoise], unit, call.groups()),
          share(Terms::kClippedLow),
          share(Terms::kClippedHigh),
          share(Terms::kFlushed),
          count_levels(numbers, q.scheme()),
          ranges.non_finite};
}
FAKEQUANT_PREBUILT_OP(health_op);

}  // namespace detail

/// What `fake_quant(x, q)` would lose. It allocates a float or a double for each element.
template <class X>
FAKEQUANT_TAGGED Health health(const X& x, const AnyQParams& q, const Options& options = {}) {
  return detail::health_op<detail::RealOf<X>>(AnyView(x), q, options);
}

}  // namespace fakequant
