// Measuring groups: their extremes, and their mean magnitudes.
#pragma once

#include <cstdint>

#include "fakequant/cuda/kernels.hpp"
#include "fakequant/formulas/mean_magnitude.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// Of the finite values; +inf and -inf if there are none.
template <class T>
struct Extremes {
  T least;
  T most;

  FAKEQUANT_FORMULA static Extremes none() {
    return {infinity<One<T>>().value, negative_infinity<One<T>>().value};
  }

  /// NaNs in `other` are dropped.
  FAKEQUANT_FORMULA void merge(const Extremes& other) {
    least = exact::lesser(other.least, least);
    most = exact::greater(other.most, most);
  }

  template <class Thread>
  FAKEQUANT_FORMULA Extremes exchanged(Thread& thread, int distance) const {
    return {thread.exchange(least, distance), thread.exchange(most, distance)};
  }

  /// It assumes that there is no infinity, and then checks.
  template <class V>
  FAKEQUANT_STRIP void add(const V& lanes) {
    Extremes all = *this;
    FAKEQUANT_LANES
    for (int i = 0; i < V::kWidth; ++i)
      all.merge({lane_of(lanes, i).value, lane_of(lanes, i).value});
    if (!rarely(is_not_finite(One<T>(all.most) - One<T>(all.least)).set)) return void(*this = all);
    const V finite = nan_unless_finite(lanes);
    FAKEQUANT_LANES
    for (int i = 0; i < V::kWidth; ++i) merge({lane_of(finite, i).value, lane_of(finite, i).value});
  }

  /// Which zero was kept depends on the order, so both become +0.
  FAKEQUANT_FORMULA Range<One<T>> range() const {
    return {One<T>(least) + One<T>(0), One<T>(most) + One<T>(0)};
  }
};

template <class T>
struct RangeWork {
  using Total = Extremes<T>;

  Array x;
  Array least;
  Array most;

  FAKEQUANT_FORMULA static int know(std::int64_t /*number*/) { return 0; }

  template <class Lanes, class V = typename Lanes::V>
  FAKEQUANT_FORMULA void add(int /*known*/, std::int64_t position, Total* ranges) const {
    const V values = load_lanes<V>(x, position);
    if constexpr (Lanes::kGroups == 1) {
      ranges->add(values);
    } else {
      const V finite = nan_unless_finite(values);
      FAKEQUANT_LANES
      for (int g = 0; g < Lanes::kGroups; ++g)
        ranges[g].merge({finite.at[g].value, finite.at[g].value});
    }
  }

  FAKEQUANT_FORMULA void finish(std::int64_t number, int /*known*/, const Total& total) const {
    least.set(number, total.range().low);
    most.set(number, total.range().high);
  }
};

/// Each group's mean magnitude, as the ends of a range. A scale's last bit depends on which terms
/// are added as floats, so this adds those that kernels/sum.hpp does: in each batch of 32
/// positions, the four that are 8 apart, as far as they lie in one of the CPU's runs.
template <class T>
struct MeanWork {
  using Total = Sums<2>;

  Array x;
  Array least;
  Array most;
  Divider run;
  std::int64_t size;

  FAKEQUANT_FORMULA static int know(std::int64_t /*number*/) { return 0; }

  template <class Lanes, class V = typename Lanes::V>
  FAKEQUANT_FORMULA void add(int /*known*/, std::int64_t position, Total* total) const {
    const std::int64_t start = run.quotient(position) * run.divisor();
    const Window own{start, size - start < run.divisor() ? size - start : run.divisor()};
    if ((position & 24) != 0 && own.has(position - 8)) return;  // the first of the four adds them
    V sizes[4];
    V count(0);
    FAKEQUANT_UNROLLED
    for (int k = 0; k < 4; ++k) {
      const std::int64_t at = (position & ~std::int64_t{24}) + 8 * k;
      sizes[k] = V(0);
      if (!own.has(at)) continue;
      const auto terms = MeanMagnitude::terms(load_lanes<V>(x, at));
      sizes[k] = terms.size;
      count = count + terms.count;
    }
    const V folded = (sizes[0] + sizes[1]) + (sizes[2] + sizes[3]);
    FAKEQUANT_LANES
    for (int i = 0; i < V::kWidth; ++i)
      total->each[0] = total->each[0] + One<double>(lane_of(folded, i).value);
    total->each[1] = total->each[1] + One<double>(lane_sum(count).value);
  }

  FAKEQUANT_FORMULA void finish(std::int64_t number, int /*known*/, const Total& total) const {
    const One<float> end(MeanMagnitude::end_of(MeanMagnitude::of(total.each[0], total.each[1])));
    least.set(number, end * One<float>(-1));
    most.set(number, end);
  }
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
