// Half of the CPU's back end: it runs a formula for a call that call_checks.hpp has checked.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fakequant/formulas/fake_quant.hpp"
#include "fakequant/kernels/choose.hpp"
#include "fakequant/kernels/run.hpp"
#include "fakequant/kernels/sum.hpp"
#include "fakequant/kernels/values.hpp"
#include "fakequant/ops/call_checks.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T>
class MapCall : public CallChecks {
 public:
  /// `x` may hold codes. The traversal follows its memory unless it is given an `order`.
  FAKEQUANT_NOINLINE MapCall(const char* op, const Layout& x, const Granularity& granularity,
                             const Options& options, const char* x_name = "x",
                             const Shape* order = nullptr)
      : CallChecks(op, x, granularity, options, x_name, std::is_same_v<T, double>),
        plan_(x.shape, block_, grid_, order != nullptr ? *order : memory_order(x)) {
    job_.executor = &options.executor;
    job_.is_aligned = plan_.run % kBatch == 0 || plan_.groups == 1;
    job_.bind(InputOperand{&x});
  }

  Arena& arena() { return arena_; }

  /// Scratch memory for one value of each group.
  template <class Value = T>
  Value* room() {
    return arena_.take<Value>(groups());
  }

  /// The caller's array of one value for each group.
  const T* group_values(const Layout& array, const char* name) {
    group_input(array, name);
    return read_values<T>(array, arena_);
  }

  /// The caller's array of any size.
  FAKEQUANT_NOINLINE const T* values(const Layout& array, const char* name) {
    other_input(array, name);
    return read_values<T>(array, arena_);
  }

  /// A value for each group, in row-major order; or one for all, which must outlive the call.
  ParamOperand<T> param(const T* values, bool shared = false) {
    if (shared) return {values, groups() > 1};
    return {plan_.permuted ? plan_.reorder<T>(Way::gather, values, arena_) : values, false};
  }

  /// The reverse of `param`, for one that is not shared.
  const T* in_row_major(const ParamOperand<T>& param) {
    return plan_.reorder<T>(kToRowMajor, const_cast<T*>(param.values), arena_);
  }

  /// Scales and zero points that are known to be good. The zero points may be null.
  template <class Stored>
  GroupOperands<T> params(const Scheme& scheme, const Stored* scale, const Stored* zero_point,
                          float tensor_scale = 1) {
    check_rows(scheme);
    const bool usual = zero_point == nullptr || scheme.symmetry == Symmetry::symmetric;
    usual_zero_point_ = static_cast<T>(default_zero_point(scheme));
    GroupOperands<T> group{LevelMap<T>(scheme, tensor_scale), param(converted(scale)),
                           param(usual ? &usual_zero_point_ : converted(zero_point), usual)};
    if (rarely(group.levels.convention.has_fractional_levels()) && !empty() &&
        are_codes(group.zero_point.values, usual ? 1 : groups(), scheme.format.codes())) {
      group.levels.use_whole_zero_points();
    }
    return group;
  }

  GroupOperands<T> params(const Scheme& scheme, const Fitted& fitted) {
    return params(scheme, fitted.scale, fitted.zero_point, fitted.tensor_scale);
  }

  /// Checks the QParams against x, and then does the same.
  FAKEQUANT_NOINLINE GroupOperands<T> params(const AnyQParams& q) {
    if (const QParams* owned = QParamsAccess::owned(q)) {
      check_fits(owned->grid(), "scales");
      return params(q.scheme(), owned->scale().data(), owned->zero_point().data(),
                    owned->tensor_scale());
    }
    const QParamsView& viewed = *QParamsAccess::viewed(q);
    const float tensor_scale = check_view(viewed);
    const T* scale = read_values<T>(viewed.scale, arena_);
    check_scales(op_, viewed.scheme, scale, viewed.scale.layout().size(), tensor_scale);
    const std::int64_t zero_points = viewed.zero_point.layout().size();
    const T* zero_point = zero_points > 0 ? read_values<T>(viewed.zero_point, arena_) : nullptr;
    check_zero_points(op_, viewed.scheme, zero_point, zero_points);
    return params(viewed.scheme, scale, zero_point, tensor_scale);
  }

  /// The same for an op that writes codes, which are whole numbers.
  GroupOperands<T> params_for_codes(const AnyQParams& q) {
    const GroupOperands<T> group = params(q);
    if (!group.levels.convention.has_fractional_levels() || empty()) return group;
    for (std::int64_t i = 0; i < (group.zero_point.shared ? 1 : groups()); ++i) {
      const One<T> z(group.zero_point.values[i]);
      if ((floor(z) == z).set) continue;
      fail(op_, {"under the ", q.scheme().convention, " convention the zero point ", z.value,
                 " gives levels that are not whole numbers, which codes cannot hold; round it"});
    }
    return group;
  }

  /// Makes the run call `watcher.see(values, count)` with each part of its first output, from any
  /// of its threads.
  template <class Watcher>
  void watch_output(Watcher& watcher) {
    job_.watcher = &watcher;
    job_.watch = [](void* erased, const Tile<T>& tile) {
      static_cast<Watcher*>(erased)->see(tile.outputs[0], tile.size - count_bits(~tile.valid));
    };
  }

  template <class F, class... Operands>
  Results run(const F& formula, const Operands&... operands) {
    bind<F>(operands...);
    set_formula(job_, formula);
    if constexpr (F::kSums > 0) {
      job_.term_count = F::kSums;
      job_.add_terms = entry<SumLoop, const Tile<T>*, int>();
      return run_kernel(&TotalsOf<double, true>::kKind, std::min<int>(F::kSums, most_sums_));
    }
    return run_kernel(nullptr, 0);
  }

  /// Runs a formula over one group, and returns its first sum times a factor.
  template <class F, class... Operands>
  double run_for_total(const F& formula, double factor, const Operands&... operands) {
    const Results results = run(formula, operands...);
    return empty() ? 0 : exact::multiply(factor, *results.sums[0]);
  }

  /// Runs a LevelFormula that writes values, which saturate if one of them could overflow y.
  template <class F>
  Results run_decoding(const GroupOperands<T>& group, const OutputOperand& y, Overflow overflow) {
    F formula(group.levels);
    if (overflow == Overflow::saturate) saturate(formula.levels, group, y.tensor->type);
    return run(formula, group, y);
  }

  /// Makes the values of these levels saturate, if one of them could overflow the type.
  void saturate(LevelMap<T>& levels, const GroupOperands<T>& group, ElementType type) const {
    if (empty()) return;
    const double largest = info(type).largest_finite;
    const T scale =
        largest_parameter<T, T>(levels, {group.scale.values, group.zero_point.values}, groups());
    if (levels.may_overflow(scale, largest)) levels.saturate_at(largest);
  }

  template <class F = FakeQuantForward<T>>
  Results run_forward(const GroupOperands<T>& group, const OutputOperand& y,
                      Overflow overflow = Overflow::saturate) {
    act_as_forward();
    job_.may_invert =
        plan_.run >= kLeastInvertedRun && group.levels.can_invert(group.scale.values, groups());
    return run_decoding<F>(group, y, overflow);
  }

 protected:
  static constexpr auto kToRowMajor = Way::scatter;

  template <class F, class... Operands>
  void bind(const Operands&... operands) {
    check_operands<T, F, Operands...>();
    (job_.bind(operands), ...);
    bind_the_rest();
  }

  unsigned char* mask_bits() const {
    return static_cast<unsigned char*>(mask_->data) + sizeof(MaskHeader);
  }

  FAKEQUANT_NOINLINE void bind_the_rest() {
    if (mask_ && !all_pass_) job_.mask = mask_bits();
    if (counts_non_finite_ || keeps_infinities_) job_.non_finite = &non_finite_;
    job_.keeps_infinities = keeps_infinities_;
    if (!needs_noise_) return;
    noise_ = {noise_key(*options_.noise, options_.seed_offset),
              noise_indices(options_, shape(), plan_.order)};
    job_.noise = &noise_;
  }

  FAKEQUANT_NOINLINE Results run_kernel(const TotalsKind* kind, int sums) {
    start();
    const Totals totals(kind, sums, groups(), arena_);
    Results results{{}, run_job(plan_, job_, totals, arena_)};
    for (int k = 0; k < sums; ++k)
      results.sums[k] = plan_.reorder<double>(kToRowMajor, totals.arrays[k], arena_);
    finish();
    return results;
  }

  template <class Stored>
  const T* converted(const Stored* values) {
    if constexpr (std::is_same_v<Stored, T>) {
      return values;
    } else {
      return empty() ? nullptr : as_compute_type(values, groups(), room());
    }
  }

  /// Every check has passed by now, so writing may begin.
  void start() {
    if (!saves_mask_) return;
    const MaskHeader header(shape(), plan_.order);
    std::memcpy(mask_->data, &header, sizeof header);
    if (all_pass_) std::memset(mask_bits(), 0xFF, SteMask::bytes_for(plan_.size) - sizeof header);
  }

  void finish() {
    if (counts_non_finite_) *options_.non_finite += non_finite_;
  }

  Arena arena_;
  Plan plan_;
  Job<T> job_;
  T usual_zero_point_;
  NoiseSource noise_;
  std::atomic<std::int64_t> non_finite_{0};
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
