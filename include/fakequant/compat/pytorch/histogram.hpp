// PyTorch's HistogramObserver. Its greedy search depends on its own bins and on float arithmetic,
// so both are kept. Unlike the main API's, this histogram cannot be merged exactly.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "fakequant/compat/pytorch/observers.hpp"
#include "fakequant/observers/histogram.hpp"

namespace fakequant::detail {
namespace FAKEQUANT_ABI {

/// torch.histc.
struct EvenBins : Formula {
  enum Param { kLower, kWidth, kBins, kOrigin, kParams };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V x = io.input(kX);
    const V bin = floor((x - io.param(kLower)) * io.param(kBins) / io.param(kWidth));
    io.output(kY, bin_output(x, min(max(bin, V(0)), io.param(kBins) - V(1)), io.param(kOrigin)));
  }
};

/// Cuts each bin over `from` into 16 parts, and gives each to the bin over `to` of its midpoint.
template <class T>
std::vector<T> torch_rebin(const std::vector<T>& histogram, Interval from, Interval to) {
  using V = One<T>;
  constexpr std::size_t kParts = 16;
  const V bins(static_cast<T>(histogram.size()));
  const V part = (V(from.upper) - V(from.lower)) / (bins * V(kParts));
  const V width = (V(to.upper) - V(to.lower)) / bins;
  std::vector<T> moved(histogram.size());
  for (std::size_t i = 0; i < histogram.size() * kParts; ++i) {
    const V midpoint = V(from.lower) + (V(static_cast<T>(i)) + V(0.5)) * part;
    const V bin = clamp((midpoint - V(to.lower)) / width, V(0), bins - V(1));
    T& total = moved[static_cast<std::size_t>(bin.value)];
    total = (V(total) + V(histogram[i / kParts]) / V(kParts)).value;
  }
  return moved;
}

/// Trims quantiles from the ends for as long as the estimated squared error does not rise.
template <class T>
class TorchHistogramSearch {
 public:
  TorchHistogramSearch(Span<const double> histogram, T least, T most, double cells)
      : histogram_(histogram), least_(least), most_(most), cells_(cells) {}

  Interval run() const {
    const BinSpan span = search();
    const V width = (most_ - least_) / V(size());
    return {(least_ + width * V(span.first)).value, (least_ + width * V(span.last + 1)).value};
  }

 private:
  using V = One<T>;
  using D = One<double>;

  struct BinSpan {
    std::int64_t first;
    std::int64_t last;
  };

  std::int64_t size() const { return static_cast<std::int64_t>(histogram_.size()); }

  BinSpan search() const {
    constexpr double kQuantileStep = 1e-5;
    Arena arena;
    T* const running = arena.take<T>(size());
    D sum(0);
    for (std::int64_t i = 0; i < size(); ++i) {
      sum = sum + D(histogram_.data()[i]);
      running[i] = V(sum.value).value;
    }
    const auto count_at = [&](D quantile) {
      return V((quantile * D(running[size() - 1])).value).value;
    };

    BinSpan span{0, size() - 1};
    D least_error = infinity<D>();
    for (D lower(0), upper(1); (lower < upper).set;) {
      const D raised = lower + D(kQuantileStep);
      const D lowered = upper - D(kQuantileStep);
      BinSpan next = span;
      while (next.first < span.last && running[next.first] < count_at(raised)) ++next.first;
      while (next.last > span.first && running[next.last] > count_at(lowered)) --next.last;
      if (next.first - span.first > span.last - next.last) {
        lower = raised;
        next.last = span.last;
      } else {
        upper = lowered;
        next.first = span.first;
      }
      if (next.first == span.first && next.last == span.last) continue;
      const D next_error = error(next);
      if ((next_error > least_error).set) break;
      least_error = next_error;
      span = next;
    }
    return span;
  }

  /// Of quantizing to the centres of equal cells over the span.
  D error(const BinSpan& span) const {
    const D bin_width = (D(most_.value) - D(least_.value)) / D(static_cast<double>(size()));
    const D cell_width = bin_width * D(static_cast<double>(span.last - span.first + 1)) / D(cells_);
    const V bin = V(bin_width.value);
    const V cell = V(cell_width.value);
    const V half = cell / V(2);
    if (cell.value == 0) return D(0);
    const auto cell_of = [&](V x) {
      return V(clamp(floor(D(x.value) / D(cell.value)), D(0), D(cells_ - 1)).value);
    };
    D sum(0);
    for (std::int64_t i = 0; i < size(); ++i) {
      if (histogram_.data()[i] == 0) continue;
      const V density = V(histogram_.data()[i]) / bin;
      const auto integral = [&](V a, V b) { return density * ((b * b * b - a * a * a) / V(3)); };
      const V begin = V(i - span.first) * bin;
      const V first = cell_of(begin);
      const V last = cell_of(begin + bin);
      const V error = integral(begin - (first + V(0.5)) * cell, half) +
                      (last - first - V(1)) * integral(V(0) - half, half) +
                      integral(V(0) - half, begin + bin - (last * cell + half));
      sum = sum + D(error.value);
    }
    return D(V(sum.value).value);
  }

  Span<const double> histogram_;
  V least_;
  V most_;
  double cells_;
};

}  // namespace FAKEQUANT_ABI

/// Adds x to equal bins over [least, most]. A range of one point is widened by 1 on each side.
template <class T>
FAKEQUANT_BOUNDARY void torch_histc(const Layout& x, T least, T most, Span<double> histogram,
                                    const Executor& executor) {
  using V = One<T>;
  const V margin(least == most ? 1 : 0);
  const V lower = V(least) - margin;
  const auto size = static_cast<std::int64_t>(histogram.size());
  const T params[] = {lower.value, (V(most) + margin - lower).value, static_cast<T>(size),
                      bin_origin<T>(0)};
  Arena arena;
  const Span<std::int64_t> counts(arena.take<std::int64_t>(size), histogram.size());
  std::fill(counts.begin(), counts.end(), 0);
  count_bins(EvenBins(), x, x.shape, std::array{params + 0, params + 1, params + 2, params + 3},
             counts, executor);
  for (std::size_t i = 0; i < histogram.size(); ++i) histogram[i] += static_cast<double>(counts[i]);
}
FAKEQUANT_PREBUILT_OP(torch_histc);

}  // namespace fakequant::detail

namespace fakequant::compat::pytorch {

/// Per tensor. Counts are doubles, and so go on past 2^24, where PyTorch's stop.
class HistogramObserver {
 public:
  FAKEQUANT_TAGGED explicit HistogramObserver(const ObserverArgs& args = {},
                                              std::int64_t bins = 2048)
      : args_(detail::torch_args(kName, args, QScheme::per_tensor_affine)), extremes_(args_) {
    if (bins < 1 || bins > kMostBins) {
      detail::fail(kName, {"needs from 1 to ", kMostBins, " bins, got ", bins});
    }
    histogram_.resize(static_cast<std::size_t>(bins));
  }

  const Scheme& scheme() const { return extremes_.scheme(); }
  Span<const float> min_val() const { return extremes_.min_val(); }
  Span<const float> max_val() const { return extremes_.max_val(); }

  /// Equal bins from `min_val` to `max_val`.
  Span<const double> histogram() const { return histogram_; }

  /// NaNs and infinities are skipped, and so is an empty tensor.
  template <class X>
  FAKEQUANT_TAGGED void observe(const X& x, const Options& options = {}) {
    using T = detail::RealOf<X>;
    const detail::StandardFloats floats;
    const AnyView input(x);
    detail::Undo undo;
    remember(undo, 1);
    const bool had_range = has_range();
    const Interval before = had_range ? range() : Interval{};
    extremes_.observe(detail::typed_view<detail::ElementOf<X>>(input), options);
    if (has_range()) {
      if (had_range) move_bins(before);
      detail::torch_histc<T>(input, min_val()[0], max_val()[0], histogram_, options.executor);
      chosen_.expire();
    }
    undo.keep();
  }

  /// The range that the search chooses. Something finite must have been observed.
  FAKEQUANT_TAGGED Interval searched_range() const {
    if (!has_range()) detail::misuse(kName, {"no finite value has been observed yet"});
    return chosen_.get([this](Interval& chosen) {
      const detail::StandardFloats floats;
      const IntFormat held = iinfo(args_.dtype);
      const auto cells = static_cast<double>(held.qmax - held.qmin + 1);
      chosen =
          detail::TorchHistogramSearch<float>(histogram_, min_val()[0], max_val()[0], cells).run();
      if (!detail::is_finite(chosen.lower) || !detail::is_finite(chosen.upper)) chosen = range();
    });
  }

  /// A scale of 1 and a zero point of 0, until something has been observed.
  FAKEQUANT_TAGGED QParams calculate_qparams() const {
    MinMaxObserver fitted(args_);
    if (has_range()) {
      const Interval chosen = searched_range();
      fitted.observe(std::array<double, 2>{chosen.lower, chosen.upper});
    }
    return fitted.calculate_qparams();
  }

  // As the main API's FakeQuantize asks for them.
  static bool ready() { return true; }
  FAKEQUANT_TAGGED QParams qparams() const { return calculate_qparams(); }

  FAKEQUANT_TAGGED State state() const {
    State state = detail::state_of(kName, scheme());
    insert_state(state, "extremes", extremes_.state());
    state["histogram"] = histogram_;
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_TAGGED void load_state(const State& state) {
    detail::check_state_of(kName, state, kName, scheme());
    HistogramObserver loaded = *this;
    loaded.extremes_.load_state(extract_state(state, "extremes"));
    loaded.histogram_ = detail::state_array<double>(kName, state, "histogram", histogram_.size());
    bool counted = false;
    for (const double count : loaded.histogram_) {
      if (!detail::is_finite(count) || count < 0 || count > 0x1p63) {
        detail::fail(kName, {"the state has a count of ", count});
      }
      counted = counted || count > 0;
    }
    if (counted != loaded.has_range())
      detail::fail(kName, {"the state's counts do not fit its range"});
    *this = std::move(loaded);
  }

 private:
  friend detail::Undo;
  static constexpr const char* kName = "pytorch::HistogramObserver";
  static constexpr std::int64_t kMostBins = 1 << 16;

  FAKEQUANT_TAGGED void remember(detail::Undo& undo, std::size_t groups) {
    undo.save_observer(extremes_, groups);
    undo.save_bins(histogram_, 0);
    undo.on_failure([this] { chosen_.expire(); });
  }

  bool has_range() const { return !min_val().empty() && detail::is_finite(min_val()[0]); }
  Interval range() const { return {min_val()[0], max_val()[0]}; }

  FAKEQUANT_TAGGED void move_bins(const Interval& before) {
    const Interval now = range();
    if (before.lower == now.lower && before.upper == now.upper) return;
    histogram_ = detail::torch_rebin(histogram_, before, now);
  }

  ObserverArgs args_;
  MinMaxObserver extremes_;
  std::vector<double> histogram_;
  detail::Cached<Interval> chosen_;
};

}  // namespace fakequant::compat::pytorch
