// The CPU's back end: it adds the ranges and the parameters of x itself to map_call.hpp.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "fakequant/formulas/mean_magnitude.hpp"
#include "fakequant/kernels/fused.hpp"
#include "fakequant/kernels/histogram.hpp"
#include "fakequant/kernels/search.hpp"
#include "fakequant/ops/map_call.hpp"
#include "fakequant/ops/op.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T>
class Call : public MapCall<T> {
  using Base = MapCall<T>;
  using Base::arena_, Base::block_, Base::job_, Base::options_, Base::plan_, Base::x_;
  using Base::kToRowMajor;

 public:
  using Base::Base, Base::grid, Base::groups;

  /// Runs a LevelFormula with the parameters that fit x itself. It takes the formula's type, since
  /// a tensor scale is known only after the fit.
  template <class F, class... Operands>
  void run_dynamic(const Scheme& scheme, const FitTargets& to, const Operands&... operands) {
    const bool keep = to.qparams != nullptr || is_given(to.scale) || is_given(to.zero_point);
    deliver(scheme, fit_and_run<F>(scheme, keep, operands...), to);
  }

  void fit_into(const Scheme& scheme, const FitTargets& to) { deliver(scheme, fit(scheme), to); }

  /// The same, where x is the least value of each group.
  void fit_ranges(const Scheme& scheme, const Layout& most, const FitTargets& to) {
    const T* lower = read_values<T>(x_, arena_);
    const T* upper = read_values<T>(most, arena_);
    deliver(scheme, fit_scheme(scheme, lower, upper, groups(), arena_), to);
  }

  FAKEQUANT_NOINLINE void deliver(const Scheme& scheme, const Fitted& fitted,
                                  const FitTargets& to) {
    if (is_given(to.scale)) write_values(fitted.scale, *to.scale, arena_);
    if (is_given(to.zero_point)) write_values(fitted.zero_point, *to.zero_point, arena_);
    if (is_given(to.tensor_scale)) write_values(&fitted.tensor_scale, *to.tensor_scale, arena_);
    if (to.qparams == nullptr) return;
    QParamsAccess::assign(*to.qparams, scheme, grid(), fitted.scale, fitted.zero_point,
                          fitted.tensor_scale);
  }

  void ranges_into(const Layout& least, const Layout& most) {
    const Ranges<T> found = ranges();
    write_values(found.least, least, arena_);
    write_values(found.most, most, arena_);
  }

  /// The extremes of each group of x. It can be called before `run`.
  Ranges<T> ranges() { return ranges(arena_); }

  /// The same, into an older arena, for a call that has taken no memory of its own.
  FAKEQUANT_NOINLINE Ranges<T> ranges(Arena& arena) {
    const Totals totals(&TotalsOf<T, false>::kKind, 2, groups(), arena);
    const Counts counts =
        run_job(plan_.with_short_runs(), extremes_job<T>(x_, options_.executor), totals, arena);
    return {grid(), plan_.template reorder<T>(kToRowMajor, totals.arrays[0], arena),
            plan_.template reorder<T>(kToRowMajor, totals.arrays[1], arena), counts.values[0]};
  }

  /// For a scheme that is neither searched nor nested.
  Fitted fit(const Scheme& scheme, const Ranges<T>& ranges) {
    return fit_scheme(scheme, ranges.least, ranges.most, groups(), arena_);
  }

  /// The parameters that fit x, under any scheme.
  FAKEQUANT_NOINLINE Fitted fit(const Scheme& scheme) {
    this->check_rows(scheme);
    if (!is_searched(scheme)) {
      const Fitted fitted = fit(scheme, fits_values(scheme) ? mean_ranges() : ranges());
      store_nested(scheme, {fitted.scale, fitted.zero_point}, groups());
      return fitted;
    }
    const Fitted fitted{floats(), floats(), 1};
    const SearchCandidates candidates = SearchCandidates::quick(scheme);
    search_scales<T>(scheme, x_, block_, {&candidates}, options_.executor, fitted);
    return fitted;
  }

  /// Replaces the parameters that a search can better. With no `ratios` it chooses its own.
  void improve(Scheme scheme, Span<const float> ratios, bool refits, Span<const float> importance,
               const Fitted& fitted) {
    scheme = centred_for_search(scheme, ratios.empty());
    const std::int64_t size = whole_group(this->shape(), block_).elements();
    const SearchCandidates candidates =
        ratios.empty() ? SearchCandidates::thorough(scheme, size) : SearchCandidates(ratios);
    search_scales<T>(scheme, x_, block_, {&candidates, refits, importance, true}, options_.executor,
                     fitted);
  }

 private:
  float* floats() { return this->template room<float>(); }

  /// It returns the parameters only if it is to `keep` them.
  template <class F, class... Operands>
  Fitted fit_and_run(const Scheme& scheme, bool keep, const Operands&... operands) {
    constexpr bool kForward = std::is_same_v<F, FakeQuantForward<T>>;
    if (fits_tensor_scale(scheme) || fits_values(scheme) || scheme.nested ||
        fused_chunk_size(plan_) == 0) {
      const Fitted fitted = fit(scheme);
      const GroupOperands<T> group = this->params(scheme, fitted);
      if constexpr (kForward) {
        this->run_forward(group, operands...);
      } else {
        this->run(F(group.levels), group, operands...);
      }
      return fitted;
    }
    if (kForward) this->act_as_forward();
    const F formula{LevelMap<T>(scheme)};
    this->template bind<F>(std::array<ParamOperand<T>, 2>{}, operands...);
    set_formula(job_, formula);
    if (!kForward) return run_fused_kernel(scheme, {}, keep);
    const double largest = info(job_.outputs[0].tensor->type).largest_finite;
    const ScaleStorage& storage = storage_of(scheme);
    if (storage.kind == ScaleStorage::kSmallFloat &&
        !formula.levels.may_overflow(static_cast<T>(largest_value(storage.format)), largest)) {
      return run_fused_kernel(scheme, {}, keep);
    }
    F saturating = formula;
    saturating.levels.saturate_at(largest);
    Job<T> careful = job_;
    set_formula(careful, saturating);
    return run_fused_kernel(scheme, {&careful, &formula.levels, largest}, keep);
  }

  /// Each group's mean magnitude, as the ends of a range.
  Ranges<T> mean_ranges() {
    const Ranges<T> means{grid(), this->room(), this->room(), 0};
    MapCall<T> own(this->op_, x_, this->granularity_, options_, this->x_name_);
    const Results results = own.run(MeanMagnitude());
    for (std::int64_t i = 0; i < groups(); ++i) {
      means.most[i] = MeanMagnitude::end_of(MeanMagnitude::of(results, i));
      means.least[i] = -means.most[i];
    }
    return means;
  }

  FAKEQUANT_NOINLINE Fitted run_fused_kernel(const Scheme& scheme, const Saturating<T>& saturating,
                                             bool keep) {
    this->start();
    Fitted kept{nullptr, nullptr, scheme.tensor_scale.value_or(1)};
    if (keep) kept = {floats(), floats(), kept.tensor_scale};
    run_fused(plan_, job_, saturating, RangeToScale(scheme), kept);
    this->finish();
    if (!keep) return kept;
    return {plan_.template reorder<float>(kToRowMajor, kept.scale, arena_),
            plan_.template reorder<float>(kToRowMajor, kept.zero_point, arena_), kept.tensor_scale};
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
