// What a histogram's values would lose under trial scales and zero points.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "fakequant/core/arena.hpp"
#include "fakequant/formulas/level.hpp"
#include "fakequant/kernels/dispatch.hpp"
#include "fakequant/observers/histogram_bins.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Trials are costed so many at a time.
inline constexpr int kTrials = 8;

template <class T>
struct Trials {
  int count;
  T scale[kTrials];  // these two are filled to their ends
  T zero_point[kTrials];
  T bound;  // a cost that is surely above this may be given as DBL_MAX
  T costs[kTrials];
};

/// The summed squared error, integrated over values that are even within each bin. Each trial has a
/// lane, so that its sum runs over the bins in order.
template <class T>
class SquaredError {
 public:
  explicit SquaredError(const Histogram& histogram)
      : least_width_((One<T>(histogram.bin_width) * One<T>(0x1p-20)).value) {
    const auto most = static_cast<std::int64_t>(histogram.counts.size());
    edges_ = arena_.take<T>(2 * most);
    bins_ = arena_.take<Bin>(most);
    terms_ = arena_.take<T>(most * kTrials);
    std::int64_t edges = 0;
    for (std::int64_t bin = histogram.first_bin; bin <= histogram.last_bin(); ++bin) {
      if (histogram.count(bin) == 0) continue;
      const auto [lower, upper] = histogram.edges(bin);
      edges -= edges > 0 && edges_[edges - 1] == lower ? 1 : 0;
      bins_[size_++] = {edges, static_cast<T>(histogram.count(bin)),
                        (One<T>(upper) - One<T>(lower)).value};
      edges_[edges++] = lower;
      edges_[edges++] = upper;
    }
  }

  void operator()(const LevelMap<T>& levels, Trials<T>& trials) const {
    entry<SquaredError, const SquaredError*, const LevelMap<T>*, Trials<T>*>()(this, &levels,
                                                                               &trials);
  }

  template <class Isa>
  FAKEQUANT_FORMULA static void run(const SquaredError* self, const LevelMap<T>* shared,
                                    Trials<T>* trials) noexcept {
    using V = typename Isa::template Lanes<T, kTrials>;
    const LevelMap<T> levels = *shared;
    for (int k = 0; k < trials->count; k += V::kWidth) {
      const Group<V> group{V::load(trials->scale + k), V::load(trials->zero_point + k)};
      self->cost(levels, group, V(trials->bound)).store(trials->costs + k);
    }
  }

 private:
  static constexpr std::int64_t kBlock = 16;

  /// One that is not empty.
  struct Bin {
    std::int64_t edge;  // where its lower edge is in `edges_`, before its upper one
    T count;
    T width;
  };

  template <class V>
  struct Place {
    V number;
    V value;
    V error;
    V cube;  // of the error
  };

  template <class V>
  FAKEQUANT_FORMULA static V cube(const V& a) noexcept {
    return a * a * a;
  }

  /// It takes the bins from the outside in, where a narrow range soon shows that it loses too much.
  template <class V>
  FAKEQUANT_FORMULA V cost(const LevelMap<T>& levels, const Group<V>& group,
                           const V& bound) const noexcept {
    V so_far(0);
    bool from_below = true;
    for (std::int64_t low = 0, high = size_; low < high; from_below = !from_below) {
      const std::int64_t count = std::min(kBlock, high - low);
      const std::int64_t first = from_below ? (low += count) - count : high -= count;
      so_far = so_far + write_terms(levels, group, first, first + count);
      // No term is negative by more than its rounding error, which the margin covers many times.
      if (bitset(so_far * V(0.99) <= bound) == 0) return V(DBL_MAX);
    }
    V sum(0);
    for (std::int64_t i = 0; i < size_; ++i) sum = sum + V::load(terms_ + i * V::kWidth);
    return sum;
  }

  /// Returns their sum.
  template <class V>
  FAKEQUANT_FORMULA V write_terms(const LevelMap<T>& levels, const Group<V>& group,
                                  std::int64_t begin, std::int64_t end) const noexcept {
    Place<V> places[2 * kBlock];
    const std::int64_t first = bins_[begin].edge;
    for (std::int64_t i = 0; i < bins_[end - 1].edge + 2 - first; ++i) {
      const auto at = level_of<General>(levels, V(edges_[first + i]), group, GivenNoise<V>());
      const V value = at.value();
      places[i] = {at.number(), value, at.x - value, cube(at.x - value)};
    }
    V sum(0);
    for (std::int64_t i = begin; i < end; ++i) {
      const Place<V>* const lower = places + (bins_[i].edge - first);
      const V term = V(bins_[i].count) * mean_error(bins_[i].width, lower[0], lower[1]);
      term.store(terms_ + i * V::kWidth);
      sum = sum + term;
    }
    return sum;
  }

  /// Each whole gap g between two levels adds g^3 / 12 to the integral.
  template <class V>
  FAKEQUANT_FORMULA V mean_error(T width, const Place<V>& from, const Place<V>& to) const noexcept {
    if (rarely(bits_of(width) <= bits_of(least_width_))) return from.error * from.error;
    const V gaps = max(to.number - from.number, V(1));
    const V span = cube(to.value - from.value);
    const V between = bitset(gaps > V(1)) == 0 ? span * V(0.25) : span / (V(4) * gaps * gaps);
    return (to.cube - from.cube + between) / (V(3) * V(width));
  }

  Arena arena_;
  T least_width_;  // a bin that is no wider counts as one point
  T* edges_;
  Bin* bins_;
  T* terms_;
  std::int64_t size_ = 0;
};

/// The count of values times KL(P || Q), over the bins that are not clipped. P is the histogram,
/// with what is clipped added to its end bins. Q shares out the unclipped count of each level
/// evenly among that level's occupied bins. Exact zeros lose nothing, and are left out.
template <class T>
class Divergence {
 public:
  explicit Divergence(const Histogram& histogram)
      : size_(static_cast<std::int64_t>(histogram.counts.size())) {
    for (T** array : {&middles_, &information_, &numbers_, &of_p_, &in_p_, &share_})
      *array = arena_.take<T>(size_);
    before_ = arena_.take<Before>(size_ + 1);
    starts_ = arena_.take<std::int64_t>(size_ + 1);
    before_[0] = {0, 0};
    for (std::int64_t i = 0; i < size_; ++i) {
      const std::int64_t bin = histogram.first_bin + i;
      const std::int64_t count = bin == 0 ? 0 : histogram.count(bin);
      const Interval edges = histogram.edges(bin);
      middles_[i] = ((S(edges.lower) + S(edges.upper)) * S(0.5)).value;
      information_[i] = count > 1 ? times_log(S(count), S(count)).value : 0;
      before_[i + 1] = {before_[i].values + count, before_[i].occupied + (count > 0 ? 1 : 0)};
    }
  }

  void operator()(const LevelMap<T>& levels, Trials<T>& trials) const {
    for (int k = 0; k < trials.count; ++k)
      trials.costs[k] = cost(levels, {trials.scale[k], trials.zero_point[k]});
  }

 private:
  using S = One<T>;

  /// Of the bins before one.
  struct Before {
    std::int64_t values;
    std::int64_t occupied;
  };

  template <class V>
  FAKEQUANT_FORMULA static V times_log(const V& count, const V& a) noexcept {
    return keep(count > V(0), count * portable_log(a));
  }

  T cost(const LevelMap<T>& levels, const Group<T>& given) const {
    const T* const middles = middles_;
    T* const numbers = numbers_;  // NaN for a bin that is clipped
    for_lanes<T>(size_, [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
      using V = decltype(zeros);
      const Group<V> group{V(given.scale), V(given.zero_point)};
      const auto at = level_of<General>(levels, V::load(middles + i), group, GivenNoise<V>());
      select(at.inside(), at.number() + zeros, quiet_nan<V>()).store(numbers + i);
    });
    std::int64_t first = 0;
    std::int64_t end = size_;
    while (first < end && is_nan_value(numbers[first])) ++first;
    while (first < end && is_nan_value(numbers[end - 1])) --end;
    // With more levels than bins, the histogram cannot show what rounding loses.
    if (end - first < 2 || numbers[end - 1] - numbers[first] > static_cast<T>(end - 1 - first))
      return DBL_MAX;

    std::int64_t count = 1;
    starts_[0] = first;
    for (std::int64_t i = first + 1; i < end; ++i) {
      starts_[count] = i;
      count += bits_of(numbers[i]) != bits_of(numbers[i - 1]) ? 1 : 0;
    }
    starts_[count] = end;
    for (std::int64_t level = 0; level < count; ++level) describe(level, first, end);
    for_lanes<T>(count, [of_p = of_p_, in_p = in_p_, share = share_](
                            auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
      (zeros.load(of_p + i) - times_log(zeros.load(in_p + i), zeros.load(share + i)))
          .store(of_p + i);
    });
    S sum(0);
    for (std::int64_t level = 0; level < count; ++level) sum = sum + S(of_p_[level]);
    return sum.value;
  }

  /// Finds a level's terms, where the bins from `first` up to `last` are not clipped.
  void describe(std::int64_t level, std::int64_t first, std::int64_t last) const {
    const std::int64_t begin = starts_[level];
    const std::int64_t end = starts_[level + 1];
    const std::int64_t in_q = before_[end].values - before_[begin].values;
    std::int64_t in_p = in_q;
    std::int64_t occupied = before_[end].occupied - before_[begin].occupied;
    const auto with_clipped = [&](std::int64_t i, std::int64_t clipped) {
      if (clipped == 0) return S(information_[i]);
      const std::int64_t own = before_[i + 1].values - before_[i].values;
      in_p += clipped;
      occupied += own == 0 ? 1 : 0;
      return times_log(S(own + clipped), S(own + clipped));
    };
    S information = begin == first ? with_clipped(first, before_[first].values) : S(0);
    for (std::int64_t i = std::max(begin, first + 1); i < std::min(end, last - 1); ++i)
      information = information + S(information_[i]);
    if (end == last)
      information =
          information + with_clipped(last - 1, before_[size_].values - before_[last].values);
    of_p_[level] = information.value;
    in_p_[level] = static_cast<T>(in_p);
    // A level that only clipped values reach is taken to hold one value of its own.
    share_[level] = (max(S(in_q), S(1)) / max(S(occupied), S(1))).value;
  }

  Arena arena_;
  std::int64_t size_;
  // These have a value for each bin.
  T* middles_;
  T* information_;  // count * log(count)
  T* numbers_;
  Before* before_;
  // These have one for each level.
  std::int64_t* starts_;
  T* of_p_;
  T* in_p_;
  T* share_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
