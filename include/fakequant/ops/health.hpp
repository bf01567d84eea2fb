// How well a quantizer suits a tensor.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "fakequant/ops/op.hpp"

#if defined(FAKEQUANT_KERNELS)
#include "fakequant/kernels/level_set.hpp"
#endif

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
namespace FAKEQUANT_ABI {

template <class T>
class LevelSet;

}  // namespace FAKEQUANT_ABI

/// The unit is a power of two that keeps the squares in range. A value that is not finite gets NaN
/// as the number of its level.
template <class T>
struct HealthTerms : LevelFormula<T> {
  enum Param { kScale, kZeroPoint, kUnit, kParams };
  enum Output { kLevelNumber, kOutputs };
  enum Count { kClippedLow, kClippedHigh, kFlushed, kCounts };
  // The counts of the tensor come cheaply. Those of each group are further sums, if they are
  // wanted.
  enum Sum { kSignal, kNoise, kFinite, kFirstCount, kSums = kFirstCount + int{kCounts} };

  static constexpr int kStagedWidth = 16;
  using PlainVariants = AlignedFormats<>;

  bool all_finite;  // the plain variants need that

  explicit HealthTerms(const LevelMap<T>& map, bool is_finite = true)
      : LevelFormula<T>(map), all_finite(is_finite) {}

  int plain_variant() const noexcept { return all_finite ? this->levels.plain_variant() : -1; }

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const auto at = this->level(io);
    const auto finite = magnitude(at.x) < infinity<V>();
    const V y = at.value();
    const auto if_finite = [&](const auto& terms) FAKEQUANT_INLINE_LAMBDA {
      if constexpr (Io::Variant::kPlain) {
        return terms;
      } else if constexpr (std::is_same_v<decltype(terms), const V&>) {
        return keep(finite, terms);
      } else {
        return finite & terms;
      }
    };
    const typename V::Mask counted[] = {if_finite(at.clipped_low()), if_finite(at.clipped_high()),
                                        if_finite((magnitude(at.x) > V(0)) & (y == V(0)))};
    FAKEQUANT_UNROLLED
    for (int k = 0; k < kCounts; ++k) io.count(static_cast<Count>(k), counted[k]);
    if (rarely(io.wants(kFinite))) {
      io.add(kFinite, keep(finite, V(1)));
      FAKEQUANT_UNROLLED
      for (int k = 0; k < kCounts; ++k)
        io.add(static_cast<Sum>(kFirstCount + k), keep(counted[k], V(1)));
    }
    const V signal = at.x * io.param(kUnit);
    const V noise = y * io.param(kUnit) - signal;
    io.add(kSignal, if_finite(signal * signal));
    io.add(kNoise, if_finite(noise * noise));
    io.output(kLevelNumber,
              Io::Variant::kPlain ? at.number() : select(finite, at.number(), quiet_nan<V>()));
  }
};

/// A power of two that brings a group's values near 1. It is bounded, since a tiny value may be
/// rounded to a level that is not tiny.
template <class V, class T = typename V::Element>
FAKEQUANT_FORMULA V unit_for(const V& least, const V& most) noexcept {
  const V reach = max(V(0) - least, most);
  const V smallest(power_of_two<T>(sizeof(T) == sizeof(float) ? -75 : -480));
  return select(reach > V(0), two_over(power_below(max(reach, smallest))), V(1));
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
    const StandardFloats floats;
    using V = One<double>;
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

/// Returns the sums of the whole tensor, and gives those of each group if they are wanted.
template <class T>
FAKEQUANT_BOUNDARY HealthSums health_op(const char* op, const Layout& x, const AnyQParams& q,
                                        std::vector<HealthSums>* groups, const Options& options) {
  using Terms = HealthTerms<T>;
  Call<T> call(op, x, q.scheme().granularity, options);
  const auto group = call.params(q);
  call.use_rounding(q.scheme().rounding);

  const Ranges<T> ranges = call.ranges();
  Terms formula(group.levels, ranges.non_finite == 0);
  call.saturate(formula.levels, group, x.type);
  T* unit = call.room();
  for_lanes<T>(call.groups(), [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
    unit_for(zeros.load(ranges.least + i), zeros.load(ranges.most + i)).store(unit + i);
  });
  LevelSet<T> used(q.scheme().format, group.levels.convention.has_fractional_levels(), x.size());
  call.watch_output(used);
  Layout levels;
  OutputOperand levels_out{};
  if (groups != nullptr) {
    levels =
        Layout(View<T>(call.arena().template borrow<T>(x.size()), x.shape, dense_strides_like(x)));
    levels_out = call.output(levels, "the levels");
    groups->reserve(static_cast<std::size_t>(call.groups()));
  } else {
    call.want_sums(Terms::kFinite);
  }
  const Results results = call.run(formula, group, call.param(unit), levels_out);

  using Number = One<double>;
  HealthSums whole;
  if (call.groups() > 0) whole.unit = *std::min_element(unit, unit + call.groups());
  for (std::int64_t i = 0; i < call.groups(); ++i) {
    const Number ratio = Number(whole.unit) / Number(unit[i]);
    whole.signal =
        (Number(whole.signal) + Number(results.sums[Terms::kSignal][i]) * ratio * ratio).value;
    whole.noise =
        (Number(whole.noise) + Number(results.sums[Terms::kNoise][i]) * ratio * ratio).value;
    if (groups == nullptr) continue;
    const auto count = [&](int k) { return static_cast<std::int64_t>(results.sums[k][i]); };
    groups->push_back({unit[i], results.sums[Terms::kSignal][i], results.sums[Terms::kNoise][i],
                       count(Terms::kFinite), count(Terms::kFirstCount + int{Terms::kClippedLow}),
                       count(Terms::kFirstCount + int{Terms::kClippedHigh}),
                       count(Terms::kFirstCount + int{Terms::kFlushed})});
  }
  whole.finite = x.size() - ranges.non_finite;
  whole.clipped_low = results.counts.values[Terms::kClippedLow];
  whole.clipped_high = results.counts.values[Terms::kClippedHigh];
  whole.flushed = results.counts.values[Terms::kFlushed];
  whole.non_finite = ranges.non_finite;
  whole.levels_used = used.count();
  if (groups != nullptr && !call.empty()) {
    HealthSums* sums = groups->data();
    used.count_in_groups(levels, call.block(), [&](std::int64_t size, std::int64_t different) {
      sums->non_finite = size - sums->finite;
      sums++->levels_used = different;
    });
  }
  return whole;
}
FAKEQUANT_PREBUILT_OP(health_op);

}  // namespace detail

/// What `fake_quant(x, q)` would lose.
template <class X>
FAKEQUANT_TAGGED Health health(const X& x, const AnyQParams& q, const Options& options = {}) {
  return detail::health_op<detail::RealOf<X>>("health", AnyView(x), q, nullptr, options).health();
}

/// The same for each group alone, in the order of the scales. It needs a float or a double for each
/// element.
template <class X>
FAKEQUANT_TAGGED std::vector<Health> group_health(const X& x, const AnyQParams& q,
                                                  const Options& options = {}) {
  std::vector<detail::HealthSums> sums;
  detail::health_op<detail::RealOf<X>>("group_health", AnyView(x), q, &sums, options);
  std::vector<Health> groups;
  groups.reserve(sums.size());
  for (const detail::HealthSums& each : sums) groups.push_back(each.health());
  return groups;
}

}  // namespace fakequant
