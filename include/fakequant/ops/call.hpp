// One call of an op. Its arguments are checked as they are named, and each check returns an
// operand. Then `run` binds the operands to a formula, in the order in which that declares them:
//
//     Call<float> call("my_op", x, granularity, options);  // x is the first input
//     const auto dy_in = call.input(dy, "dy");
//     const auto dx_out = call.output(dx, "dx");
//     const auto limit = call.param(call.group_values(limits, "limits"));
//     const Results results = call.run(MyFormula(), dy_in, limit, dx_out);
//
// Nothing is written before `run`. The Options and every Layout given to a call must outlive it.
#pragma once

#include <atomic>
#include <cfloat>
#include <cstdint>
#include <cstring>
#include <optional>
#include <type_traits>

#include "fakequant/formulas/mean_magnitude.hpp"
#include "fakequant/kernels/fused.hpp"
#include "fakequant/kernels/histogram.hpp"
#include "fakequant/kernels/map.hpp"
#include "fakequant/kernels/search.hpp"
#include "fakequant/kernels/sum.hpp"
#include "fakequant/ops/op.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T>
class Call {
 public:
  /// `x` may hold codes. The traversal follows its memory unless it is given an `order`.
  FAKEQUANT_NOINLINE Call(const char* op, const Layout& x, const Granularity& granularity,
                          const Options& options, const char* x_name = "x",
                          const Shape* order = nullptr)
      : op_(op),
        x_name_(x_name),
        granularity_(granularity),
        options_(options),
        block_(block_shape(op, granularity, x.shape)),
        plan_(x.shape, block_, order != nullptr ? *order : memory_order(x)) {
    if (options.shard) check_shard(op, *options.shard, x.shape, block_);
    job_.executor = &options.executor;
    job_.bind(InputOperand{&x});
    footprint_.add(op, x, x_name, Footprint::kReadInStep);
  }

  const char* op() const { return op_; }
  const Options& options() const { return options_; }
  const Shape& shape() const { return job_.inputs[0]->shape; }
  const Shape& block() const { return block_; }
  const Shape& grid() const { return plan_.grid; }
  std::int64_t groups() const { return plan_.groups; }
  bool empty() const { return plan_.size == 0; }
  Arena& arena() { return arena_; }

  /// Scratch memory for one value of each group.
  template <class Value = T>
  Value* room() {
    return arena_.take<Value>(groups());
  }

  /// With `holds_codes`, the input may have any element type.
  InputOperand input(const Layout& tensor, const char* name, bool holds_codes = false) {
    check_like_x(tensor, name, holds_codes);
    footprint_.add(op_, tensor, name, Footprint::kReadInStep);
    return {&tensor};
  }

  OutputOperand output(const Layout& tensor, const char* name) {
    check_like_x(tensor, name, false);
    footprint_.add(op_, tensor, name, Footprint::kWriteInStep);
    return {&tensor, false, {}};
  }

  /// A gradient of x's shape, which need not be wanted.
  OutputOperand gradient(const Gradient& target, const char* name) {
    if (!target.layout().given) return {};
    return {output(target.layout(), name).tensor, target.accumulates(), {}};
  }

  /// An output of whole numbers in `codes`, in an integer type that holds them.
  OutputOperand output_codes(const Layout& tensor, const char* name, const IntFormat& codes) {
    check_like_x(tensor, name, true);
    check_holds(op_, tensor, name, codes);
    footprint_.add(op_, tensor, name, Footprint::kWriteInStep);
    return {&tensor, false, codes};
  }

  /// The same, or in floats or doubles whatever x has.
  OutputOperand output_numbers(const Layout& tensor, const char* name, const IntFormat& range) {
    if (!is_real(tensor.type)) return output_codes(tensor, name, range);
    check_like_x(tensor, name, true);
    check_float_or_double(op_, tensor, name);
    footprint_.add(op_, tensor, name, Footprint::kWriteInStep);
    return {&tensor, false, {}};
  }

  void check_fits(const Shape& parameters, const char* name) const {
    if (empty() || (parameters.rank() == 1 && parameters[0] == groups())) return;
    check_fits_grid(op_, name, parameters, granularity_, shape(), grid());
  }

  /// The caller's array of one value for each group.
  const T* group_values(const Layout& array, const char* name) {
    check_fits(array.given ? array.shape : Shape{0}, name);
    return values(array, name);
  }

  /// The caller's array of any size.
  FAKEQUANT_NOINLINE const T* values(const Layout& array, const char* name) {
    footprint_.add(op_, array, name, Footprint::kRead);
    return read_values<T>(array, arena_);
  }

  /// Checks an array that will get one value for each group, if it is given.
  void group_output(const Layout& array, const char* name) {
    if (array.given) check_fits_grid(op_, name, array.shape, granularity_, shape(), grid());
    other_output(array, name);
  }

  void other_output(const Layout& array, const char* name) {
    footprint_.add(op_, array, name, Footprint::kWrite);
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
    const Layout& scales = viewed.scale.layout();
    const Layout& zero_points = viewed.zero_point.layout();
    check_scale_type(op_, check_scheme(op_, viewed.scheme), scales.type);
    const T* scale = group_values(scales, "scales");
    const float tensor_scale = tensor_scale_of(op_, viewed.scheme, viewed.tensor_scale);
    check_scales(op_, viewed.scheme, scale, scales.size(), tensor_scale);
    if (has_offset(viewed.scheme))
      check_fits(zero_points.given ? zero_points.shape : Shape{0}, "offsets");
    const auto usual = static_cast<T>(default_zero_point(viewed.scheme));
    const T* zero_point =
        zero_points.size() > 0 ? group_values(zero_points, "zero points") : nullptr;
    check_zero_points(op_, viewed.scheme, zero_point != nullptr ? zero_point : &usual,
                      zero_point != nullptr || has_offset(viewed.scheme) ? zero_points.size() : 1);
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

  /// Readies the noise, if this rounding needs it.
  void use_rounding(Rounding rounding) {
    if (!rarely(rounding == Rounding::stochastic)) return;
    noise_ = locate_noise(op_, options_, shape(), plan_.order);
    job_.noise = &noise_;
  }

  FAKEQUANT_NOINLINE void use_mask(const SteMask& mask, Footprint::Use use) {
    if (empty()) return;
    mask_ = mask_layout(op_, mask, shape());
    footprint_.add(op_, *mask_, "the mask", use);
    job_.mask = static_cast<unsigned char*>(mask.data()) + sizeof(MaskHeader);
    saves_mask_ = use == Footprint::kWrite;
  }

  /// Makes the run add x's NaNs and infinities to `Options::non_finite`, as every forward does.
  void count_non_finite() {
    if (options_.non_finite != nullptr) job_.non_finite = &non_finite_;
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

  /// Makes the run add up only the formula's first `count` sums.
  void want_sums(int count) { most_sums_ = count; }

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
    count_non_finite();
    return run_decoding<F>(group, y, overflow);
  }

  /// Runs a LevelFormula with the parameters that fit x itself; and, if `keep`, returns those.
  /// It takes the formula's type, since a tensor scale is known only after the fit.
  template <class F, class... Operands>
  Fitted run_dynamic(const Scheme& scheme, bool keep, const Operands&... operands) {
    constexpr bool kForward = std::is_same_v<F, FakeQuantForward<T>>;
    if (fits_tensor_scale(scheme) || fits_values(scheme) || scheme.nested ||
        fused_chunk_size(plan_) == 0) {
      const Fitted fitted = fit(scheme);
      const GroupOperands<T> group = params(scheme, fitted);
      if constexpr (kForward) {
        run_forward(group, operands...);
      } else {
        run(F(group.levels), group, operands...);
      }
      return fitted;
    }
    if (kForward) count_non_finite();
    const F formula{LevelMap<T>(scheme)};
    bind<F>(std::array<ParamOperand<T>, 2>{}, operands...);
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

  /// The extremes of each group of x. It can be called before `run`.
  Ranges<T> ranges() { return ranges(arena_); }

  /// The same, into an older arena, for a call that has taken no memory of its own.
  FAKEQUANT_NOINLINE Ranges<T> ranges(Arena& arena) {
    const Totals totals(&TotalsOf<T, false>::kKind, 2, groups(), arena);
    const Counts counts =
        run_job(plan_.with_short_runs(), extremes_job<T>(*job_.inputs[0], options_.executor),
                totals, arena);
    return {grid(), plan_.reorder<T>(kToRowMajor, totals.arrays[0], arena),
            plan_.reorder<T>(kToRowMajor, totals.arrays[1], arena), counts.values[0]};
  }

  /// For a scheme that is neither searched nor nested.
  Fitted fit(const Scheme& scheme, const Ranges<T>& ranges) {
    return fit_scheme(scheme, ranges.least, ranges.most, groups(), arena_);
  }

  /// The parameters that fit x, under any scheme.
  FAKEQUANT_NOINLINE Fitted fit(const Scheme& scheme) {
    check_rows(scheme);
    if (!is_searched(scheme)) {
      const Fitted fitted = fit(scheme, fits_values(scheme) ? mean_ranges() : ranges());
      store_nested(scheme, {fitted.scale, fitted.zero_point}, groups());
      return fitted;
    }
    const Fitted fitted{room<float>(), room<float>(), 1};
    const SearchCandidates candidates = SearchCandidates::quick(scheme);
    search_scales<T>(scheme, *job_.inputs[0], block_, {&candidates}, options_.executor, fitted);
    return fitted;
  }

  /// Replaces the parameters that a search can better. With no `ratios` it chooses its own.
  void improve(Scheme scheme, Span<const float> ratios, bool refits, Span<const float> importance,
               const Fitted& fitted) {
    // Candidates lie around the scale of a range, which for signed scales is best the peak's.
    if ((ratios.empty() && scheme.signed_scales) || fits_values(scheme))
      scheme.scale_rule = ScaleRule::search;
    const std::int64_t size = whole_group(shape(), block_).elements();
    const SearchCandidates candidates =
        ratios.empty() ? SearchCandidates::thorough(scheme, size) : SearchCandidates(ratios);
    search_scales<T>(scheme, *job_.inputs[0], block_, {&candidates, refits, importance, true},
                     options_.executor, fitted);
  }

 private:
  static constexpr auto kToRowMajor = Way::scatter;

  template <class F, class... Operands>
  void bind(const Operands&... operands) {
    static_assert(
        (1 + ... + kOperandsIn<InputOperand, Operands>) == F::kInputs &&
            (0 + ... + kOperandsIn<ParamOperand<T>, Operands>) == F::kParams &&
            (0 + ... + kOperandsIn<OutputOperand, Operands>) == F::kOutputs,
        "fakequant: a run needs each input, parameter and output that its formula declares");
    (job_.bind(operands), ...);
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

  FAKEQUANT_NOINLINE void check_like_x(const Layout& tensor, const char* name,
                                       bool holds_codes) const {
    if (!tensor.given) fail(op_, {name, " is missing"});
    if (tensor.shape != shape()) {
      fail(op_, {name, " must have the shape of ", x_name_, ", ", shape(), ", got ", tensor.shape});
    }
    constexpr bool kDouble = std::is_same_v<T, double>;
    if (!holds_codes &&
        (!is_real(tensor.type) || (tensor.type == ElementType::float64) != kDouble)) {
      fail(op_, {name, " must be ", kDouble ? "double" : "float, half or bfloat16", ", got ",
                 info(tensor.type).name});
    }
  }

  /// Each group's mean magnitude, as the ends of a range.
  Ranges<T> mean_ranges() {
    const Ranges<T> means{grid(), room(), room(), 0};
    Call own(op_, *job_.inputs[0], granularity_, options_, x_name_);
    const Results results = own.run(MeanMagnitude());
    for (std::int64_t i = 0; i < groups(); ++i) {
      means.most[i] = range_end(min(MeanMagnitude::of(results, i), One<double>(FLT_MAX)).value);
      means.least[i] = -means.most[i];
    }
    return means;
  }

  void check_rows(const Scheme& scheme) const {
    if (scheme.nested) check_nested_rows(op_, scheme, *scheme.nested, shape());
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
  }

  void finish() {
    if (job_.non_finite != nullptr) *options_.non_finite += non_finite_;
  }

  FAKEQUANT_NOINLINE Fitted run_fused_kernel(const Scheme& scheme, const Saturating<T>& saturating,
                                             bool keep) {
    start();
    Fitted kept{nullptr, nullptr, scheme.tensor_scale.value_or(1)};
    if (keep) kept = {room<float>(), room<float>(), kept.tensor_scale};
    run_fused(plan_, job_, saturating, RangeToScale(scheme), kept);
    finish();
    if (!keep) return kept;
    return {plan_.reorder<float>(kToRowMajor, kept.scale, arena_),
            plan_.reorder<float>(kToRowMajor, kept.zero_point, arena_), kept.tensor_scale};
  }

  StandardFloats floats_;
  Arena arena_;
  const char* op_;
  const char* x_name_;
  Granularity granularity_;
  const Options& options_;
  Shape block_;
  Plan plan_;
  Footprint footprint_;
  Job<T> job_;
  T usual_zero_point_;
  int most_sums_ = kMaxOperands;
  NoiseSource noise_;
  std::optional<Layout> mask_;
  bool saves_mask_ = false;
  std::atomic<std::int64_t> non_finite_{0};
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
