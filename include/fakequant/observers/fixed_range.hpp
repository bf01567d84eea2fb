// A range that is known beforehand, such as that of a sigmoid or a ReLU6.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "fakequant/observers/range_observer.hpp"
#include "fakequant/observers/traits.hpp"

namespace fakequant {

/// Always ready. Observing moves nothing: it only counts the values that are not finite.
class FixedRangeObserver {
 public:
  /// For a scheme with one group.
  FAKEQUANT_LAZY FixedRangeObserver(const Scheme& scheme, double lower, double upper)
      : FixedRangeObserver(scheme, std::vector<double>{lower}, std::vector<double>{upper}) {}

  /// One range for each group, in row-major order.
  FAKEQUANT_LAZY FixedRangeObserver(const Scheme& scheme, std::vector<double> lower,
                                    std::vector<double> upper)
      : range_{std::move(lower), std::move(upper)} {
    const detail::StandardFloats floats;
    check_ranges(detail::check_positive_scheme(kName, scheme));
    detail::fit_op(scheme, {range_.size()}, range_.least.data(), range_.most.data(), qparams_);
  }

  const Scheme& scheme() const { return qparams_.scheme(); }

  template <class X>
  FAKEQUANT_TAGGED void accumulate(const X& x, const Options& options = {}) {
    const AnyView input(x);
    const Granularity& granularity = scheme().granularity;
    detail::Arena arena;
    const auto ranges =
        detail::ranges_op<detail::RealOf<X>>(kName, input, granularity, options, arena);
    if (input.layout().size() == 0) return;
    detail::check_fits_grid(kName, "ranges", qparams_.grid(), granularity, input.shape(),
                            ranges.grid);
    step_non_finite_ = detail::add_counts(step_non_finite_, ranges.non_finite);
  }

  void commit() {
    range_.non_finite = detail::add_counts(range_.non_finite, std::exchange(step_non_finite_, 0));
  }

  template <class X>
  FAKEQUANT_TAGGED void observe(const X& x, const Options& options = {}) {
    accumulate(x, options);
    commit();
  }

  static bool ready() { return true; }
  FAKEQUANT_LAZY QParams qparams() const { return qparams_; }
  FAKEQUANT_LAZY void qparams(QParams& target) const {
    detail::QParamsAccess::assign(target, scheme(), qparams_.grid(), qparams_.scale().data(),
                                  qparams_.zero_point().data(), qparams_.tensor_scale());
  }

  Span<const double> lower() const { return range_.least; }
  Span<const double> upper() const { return range_.most; }
  std::int64_t non_finite_count() const { return range_.non_finite + step_non_finite_; }

  /// Adds the counts of an observer of the same range.
  FAKEQUANT_LAZY void merge(const FixedRangeObserver& other) {
    detail::check_same_scheme(kName, scheme(), other.scheme());
    check_same_range(other.range_);
    range_.non_finite = detail::add_counts(range_.non_finite, other.range_.non_finite);
    step_non_finite_ = detail::add_counts(step_non_finite_, other.step_non_finite_);
  }

  /// Keeps the range.
  void reset() {
    range_.non_finite = step_non_finite_ = 0;
    merged_ = {};
  }

  FAKEQUANT_LAZY State state() const {
    State state = detail::state_of(kName, scheme());
    range_.save(state, "");
    state["step_non_finite"] = std::vector<std::int64_t>{step_non_finite_};
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_LAZY void load_state(const State& state) {
    detail::check_state_of(kName, state, kName, scheme());
    detail::Bounds range;
    range.load(kName, state, "", range_.size());
    check_same_range(range);
    step_non_finite_ = detail::load_count(kName, state, "step_non_finite");
    range_.non_finite = range.non_finite;
    merged_ = {};
  }

 private:
  friend bool has_given_range(const FixedRangeObserver* /*self*/) { return true; }
  friend detail::MergeMark merge_mark(const FixedRangeObserver* self) { return self->merged_; }
  friend void set_merge_mark(FixedRangeObserver* self, const detail::MergeMark& mark) {
    self->merged_ = mark;
  }

  friend detail::Undo;
  static constexpr const char* kName = "FixedRangeObserver";

  FAKEQUANT_LAZY void remember(detail::Undo& undo, std::size_t /*groups*/) {
    undo.save(range_.non_finite, step_non_finite_);
  }

  FAKEQUANT_LAZY void check_ranges(const Scheme& scheme) const {
    const auto& [lower, upper, non_finite] = range_;
    if (lower.empty() || lower.size() != upper.size()) {
      detail::fail(kName, {"needs a lower and an upper end for each group, got ", lower.size(),
                           " and ", upper.size()});
    }
    if (scheme.granularity.kind == GranularityKind::tensor && lower.size() != 1) {
      detail::fail(kName, {"per_tensor() needs 1 range, got ", lower.size()});
    }
    for (std::size_t i = 0; i < lower.size(); ++i) {
      if (!detail::is_finite(lower[i]) || !detail::is_finite(upper[i]) || lower[i] > upper[i]) {
        detail::fail(kName, {"range ", i, " must be finite, with lower <= upper, got [", lower[i],
                             ", ", upper[i], "]"});
      }
    }
  }

  FAKEQUANT_LAZY void check_same_range(const detail::Bounds& other) const {
    constexpr const char* kDiffers = "the other's fixed range differs from its own: ";
    if (other.size() != range_.size()) {
      detail::fail(kName, {kDiffers, "it has ", other.size(), " groups, not ", range_.size()});
    }
    for (std::size_t i = 0; i < range_.size(); ++i) {
      if (other.least[i] == range_.least[i] && other.most[i] == range_.most[i]) continue;
      detail::fail(kName, {kDiffers, "group ", i, " has [", other.least[i], ", ", other.most[i],
                           "], not [", range_.least[i], ", ", range_.most[i], "]"});
    }
  }

  detail::Bounds range_;
  std::int64_t step_non_finite_ = 0;
  detail::MergeMark merged_;
  QParams qparams_;
};

}  // namespace fakequant
