// How well a quantizer suits a tensor.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "fakequant/core/strided.hpp"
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
  enum Count { kFinite, kClippedLow, kClippedHigh, kFlushed, kCounts };
  // The counts of the tensor come cheaply. Those of each group are further sums, if they are
  // wanted.
  enum Sum { kSignal, kNoise, kFirstCount, kSums = kFirstCount + int{kCounts} };

  template <class Io, class Mask>
  FAKEQUANT_FORMULA static void count(Io& io, Count k, const Mask& where) noexcept {
    const auto sum = static_cast<Sum>(kFirstCount + int{k});
    io.count(k, where);
    if (io.wants(sum)) io.add(sum, keep(where, typename Io::V(1)));
  }

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const auto at = this->level(io);
    const auto finite = magnitude(at.x) < infinity<V>();
    const V y = at.value();
    const V clipped = select(at.inside(), quiet_nan<V>(), at.q);
    count(io, kFinite, finite);
    count(io, kClippedLow, finite & (clipped <= V(this->levels.lowest)));
    count(io, kClippedHigh, finite & (clipped >= V(this->levels.highest)));
    count(io, kFlushed, finite & (magnitude(at.x) > V(0)) & (y == V(0)));
    const V signal = at.x * io.param(kUnit);
    const V noise = y * io.param(kUnit) - signal;
    io.add(kSignal, keep(finite, signal * signal));
    io.add(kNoise, keep(finite, noise * noise));
    io.output(kLevelNumber, select(finite, at.number(), quiet_nan<V>()));
  }
};

/// How many different level numbers there are, NaNs aside. It may reorder them.
template <class T>
FAKEQUANT_TAGGED std::int64_t count_levels(Span<T> numbers, const Scheme& scheme) {
  const Format& format = scheme.format;
  const auto end =
      std::remove_if(numbers.begin(), numbers.end(), [](T each) { return is_nan_value(each); });
  if (format.bits() > 16 || info(scheme.convention).has_fractional_levels() ||
      numbers.size() < (std::size_t{1} << format.bits()) / 64) {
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

/// What a Health is made of, in a form that can be added up.
struct HealthSums {
  double unit = 0x1p1023;  // the next two are sums of the squares of values times this
  double signal = 0;
  double noise = 0;
  std::int64_t finite = 0;
  std::int64_t clipped_low = 0;
  std::int64_t clipped_high = 0;
  std::int64_t flushed = 0;
  std::int64_t non_finite = 0;
  std::int64_t levels_used = 0;  // the most of any part that was added

  FAKEQUANT_LAZY void add(const HealthSums& other) {
    using V = One<double>;
    const StandardFloats floats;
    const V least = min(V(unit), V(other.unit));
    const V own = least / V(unit);
    const V theirs = least / V(other.unit);
    unit = least.value;
    signal = (V(signal) * own * own + V(other.signal) * theirs * theirs).value;
    noise = (V(noise) * own * own + V(other.noise) * theirs * theirs).value;
    finite += other.finite;
    clipped_low += other.clipped_low;
    clipped_high += other.clipped_high;
    flushed += other.flushed;
    non_finite += other.non_finite;
    levels_used = std::max(levels_used, other.levels_used);
  }

  FAKEQUANT_LAZY Health health() const {
    using V = One<double>;
    const StandardFloats floats;
    const V count(static_cast<double>(std::max<std::int64_t>(finite, 1)));
    const auto share = [&](std::int64_t part) {
      return (V(static_cast<double>(part)) / count).value;
    };
    const double sqnr_db =
        noise == 0 ? infinity<V>().value : 10 * std::log10((V(signal) / V(noise)).value);
    return {sqnr_db,        share(clipped_low), share(clipped_high),
            share(flushed), levels_used,        non_finite};
  }
};

/// Counts the levels of each group, and its values that are not finite.
template <class T>
FAKEQUANT_TAGGED void count_in_groups(const Layout& numbers, const Call<T>& call,
                                      const Scheme& scheme, std::vector<HealthSums>& groups) {
  const Shape order = memory_order(numbers);
  std::vector<T> gathered;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    Shape shape = numbers.shape;
    T* first = static_cast<T*>(numbers.data);
    auto rest = static_cast<std::int64_t>(i);
    for (int axis = shape.rank() - 1; axis >= 0; rest /= call.grid()[axis--]) {
      const std::int64_t start = rest % call.grid()[axis] * call.block()[axis];
      shape[axis] = std::min(call.block()[axis], shape[axis] - start);
      first += start * numbers.strides[axis];
    }
    gathered.resize(static_cast<std::size_t>(shape.elements()));
    Strided(shape, numbers.strides, order)
        .copy(Strided::Way::gather, first, sizeof(T), 0, shape.elements(), gathered.data());
    groups[i].levels_used = count_levels<T>(gathered, scheme);
    groups[i].non_finite = shape.elements() - groups[i].finite;
  }
}

/// Returns the sums of the whole tensor, and gives those of each group if they are wanted.
template <class T>
FAKEQUANT_BOUNDARY HealthSums health_op(const char* op, const Layout& x, const AnyQParams& q,
                                        std::vector<HealthSums>* groups, const Options& options) {
  using Terms = HealthTerms<T>;
  Call<T> call(op, x, q.scheme().granularity, options);
  auto group = call.params(q);
  const Terms formula(group.levels.saturate_at(info(x.type).largest_finite));
  call.use_rounding(q.scheme().rounding);
  const Ranges<T> ranges = call.ranges();
  T* unit = call.room();
  for (std::int64_t i = 0; i < call.groups(); ++i)
    unit[i] = unit_for(ranges.least[i], ranges.most[i]);
  std::vector<T> numbers(static_cast<std::size_t>(x.size()));
  const Layout levels(View<T>(numbers.data(), x.shape, dense_strides_like(x)));
  if (groups == nullptr) call.want_sums(Terms::kFirstCount);
  const Results results =
      call.run(formula, group, call.param(unit), call.output(levels, "the levels"));

  HealthSums whole;
  if (call.groups() > 0) whole.unit = *std::min_element(unit, unit + call.groups());
  for (std::int64_t i = 0; i < call.groups(); ++i) {
    const auto count = [&](int k) {
      if (groups == nullptr) return i == 0 ? results.counts.values[k] : 0;
      return static_cast<std::int64_t>(results.sums[Terms::kFirstCount + k][i]);
    };
    const HealthSums sums{unit[i],
                          results.sums[Terms::kSignal][i],
                          results.sums[Terms::kNoise][i],
                          count(Terms::kFinite),
                          count(Terms::kClippedLow),
                          count(Terms::kClippedHigh),
                          count(Terms::kFlushed)};
    whole.add(sums);
    if (groups != nullptr) groups->push_back(sums);
  }
  if (groups != nullptr && !call.empty()) count_in_groups(levels, call, q.scheme(), *groups);
  whole.non_finite = ranges.non_finite;
  whole.levels_used = count_levels<T>(numbers, q.scheme());
  return whole;
}
FAKEQUANT_PREBUILT_OP(health_op);

}  // namespace detail

/// What `fake_quant(x, q)` would lose. It allocates a float or a double for each element.
template <class X>
FAKEQUANT_TAGGED Health health(const X& x, const AnyQParams& q, const Options& options = {}) {
  return detail::health_op<detail::RealOf<X>>("health", AnyView(x), q, nullptr, options).health();
}

/// The same for each group alone, in the order of the scales.
template <class X>
FAKEQUANT_TAGGED std::vector<Health> group_health(const X& x, const AnyQParams& q,
                                                  const Options& options = {}) {
  std::vector<detail::HealthSums> sums;
  detail::health_op<detail::RealOf<X>>("group_health", AnyView(x), q, &sums, options);
  std::vector<Health> groups;
  for (const detail::HealthSums& each : sums) groups.push_back(each.health());
  return groups;
}

}  // namespace fakequant
