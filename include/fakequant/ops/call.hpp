// One call of an op: its arguments are checked as they are named, and then a kernel runs once.
//
//     Call<float> call("my_op", x, granularity, options);
//     call.input(dy, "dy");
//     call.output(dx, "dx");
//     call.param(call.group_values(scale, "scales"));
//     const Results results = call.run(MyFormula{});
//
// The Options and every Layout given to it must outlive it.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <optional>
#include <type_traits>

#include "fakequant/core/qparams.hpp"
#include "fakequant/kernels/fused.hpp"
#include "fakequant/kernels/map.hpp"
#include "fakequant/kernels/sum.hpp"
#include "fakequant/ops/arguments.hpp"

namespace fakequant::detail {

/// The type in which an op on the tensor X computes.
template <class X>
struct RealTensor {
  static_assert(is_real(element_type<ElementOf<X>>()),
                "fakequant: this op takes Eigen::half, Eigen::bfloat16, float or double elements");
  using Compute = ComputeOf<X>;
};

template <class X>
using RealOf = typename RealTensor<X>::Compute;

/// What becomes of a level whose value is too large for the output's type. Only `compat/` asks for
/// the infinity, where the framework gives one.
enum class Overflow { saturate, infinite };

inline namespace FAKEQUANT_ABI {

/// Arrays here and in Ranges are row-major over the grid, and live as long as the call.
struct Results {
  double* sums[kMaxSums];
  Counts counts;
};

/// A group with no finite value has +inf and -inf.
template <class T>
struct Ranges {
  T* least;
  T* most;
  std::int64_t non_finite;
};

template <class T>
class Call {
 public:
  /// `x` is input 0, and may hold codes. The traversal follows its memory unless given an `order`.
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
    job_.inputs[job_.input_count++] = &x;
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

  /// Input 1. With `holds_codes`, it may have any element type.
  void input(const Layout& tensor, const char* name, bool holds_codes = false) {
    check_like_x(tensor, name, holds_codes);
    footprint_.add(op_, tensor, name, Footprint::kReadInStep);
    job_.inputs[job_.input_count++] = &tensor;
  }

  void output(const Layout& tensor, const char* name) {
    check_like_x(tensor, name, false);
    footprint_.add(op_, tensor, name, Footprint::kWriteInStep);
    job_.output = &tensor;
  }

  /// The gradient of x, which need not be wanted.
  void output(const Gradient& gradient, const char* name) {
    if (gradient.layout().given) output(gradient.layout(), name);
    job_.output = &gradient.layout();
    job_.accumulates = gradient.accumulates();
  }

  /// An output of whole numbers in `codes`, in an integer type that holds them.
  void output_codes(const Layout& tensor, const char* name, const IntFormat& codes) {
    check_like_x(tensor, name, true);
    check_holds(op_, tensor, name, codes);
    footprint_.add(op_, tensor, name, Footprint::kWriteInStep);
    job_.output = &tensor;
    job_.codes = codes;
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

  /// The next parameter: a value for each group, in row-major order.
  void param(const T* values) {
    if (plan_.permuted) values = in_traversal_order(plan_, values, arena_);
    job_.params[job_.param_count++] = {values, false};
  }

  /// The next parameter, the same for all groups.
  void shared_param(T value) {
    shared_[job_.param_count] = value;
    job_.params[job_.param_count] = {&shared_[job_.param_count], groups() > 1};
    ++job_.param_count;
  }

  /// Readies the noise, if this rounding needs it.
  void use_rounding(Rounding rounding) {
    if (rounding != Rounding::stochastic) return;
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

  /// Makes this a forward: its run adds x's NaNs and infinities to `Options::non_finite`.
  void count_non_finite() {
    if (options_.non_finite != nullptr) job_.non_finite = &non_finite_;
  }

  /// Makes the levels saturate if a value could overflow. It comes after `use_params` and `output`.
  void bound(LevelMap<T>& levels, Overflow overflow = Overflow::saturate) const {
    if (overflow == Overflow::infinite || empty()) return;
    const double largest = info(job_.output->type).largest_finite;
    const T* const scales = job_.params[0].values;
    const T scale = groups() == 1 ? *scales : largest_of(scales, groups());
    if (levels.may_overflow(scale, largest)) levels.saturate_at(largest);
  }

  /// Only the formula's first `sums` sums are added up.
  template <class F>
  Results run(const F& formula, int sums = F::kSums) {
    job_.term_count = F::kSums;
    if constexpr (F::kSums > 0) job_.add_terms = sum_kernel<T>();
    set_formula(job_, formula);
    return run_kernel(sums);
  }

  /// Runs the formula with parameters 0 and 1 fitted to x itself; and, if `keep`, returns those.
  /// It takes the formula's type, since a tensor scale is known only after the fit.
  template <class F>
  Fitted run_dynamic(const Scheme& scheme, bool keep, Overflow overflow) {
    if (scheme.scale_rule == ScaleRule::nvfp4 || fused_piece(plan_) == 0) {
      const Ranges<T> ranges = this->ranges();
      const Fitted fitted = fit_scheme(scheme, ranges.least, ranges.most, groups(), arena_);
      F formula(use_params(scheme, fitted.scale, fitted.zero_point, fitted.tensor_scale));
      bound(formula.levels, overflow);
      run(formula);
      return fitted;
    }
    const F formula{LevelMap<T>(scheme)};
    set_formula(job_, formula);
    if (overflow == Overflow::infinite) return run_fused_kernel(scheme, {}, keep);
    const double largest = info(job_.output->type).largest_finite;
    F saturating = formula;
    saturating.levels.saturate_at(largest);
    Job<T> careful = job_;
    set_formula(careful, saturating);
    return run_fused_kernel(scheme, {&careful, &formula.levels, largest}, keep);
  }

  /// Makes these scales and zero points parameters 0 and 1. The zero points may be null.
  template <class Stored>
  LevelMap<T> use_params(const Scheme& scheme, const Stored* scale, const Stored* zero_point,
                         float tensor_scale = 1) {
    param(converted(scale));
    if (zero_point == nullptr || scheme.symmetry == Symmetry::symmetric) {
      shared_param(static_cast<T>(default_zero_point(scheme)));
    } else {
      param(converted(zero_point));
    }
    return LevelMap<T>(scheme, tensor_scale);
  }

  /// Checks the QParams against x, and then does the same.
  FAKEQUANT_NOINLINE LevelMap<T> use_params(const AnyQParams& q) {
    if (const QParams* owned = QParamsReader::owned(q)) {
      check_fits(owned->grid(), "scales");
      return use_params(q.scheme(), owned->scale().data(), owned->zero_point().data(),
                        owned->tensor_scale());
    }
    const QParamsView& viewed = *QParamsReader::viewed(q);
    const Layout& scales = viewed.scale.layout();
    const Layout& zero_points = viewed.zero_point.layout();
    check_scale_type(op_, check_scheme(op_, viewed.scheme), scales.type);
    const T* scale = group_values(scales, "scales");
    check_scales(op_, viewed.scheme, scale, scales.size(), viewed.tensor_scale);
    const auto usual = static_cast<T>(default_zero_point(viewed.scheme));
    const T* zero_point =
        zero_points.size() > 0 ? group_values(zero_points, "zero points") : nullptr;
    check_zero_points(op_, viewed.scheme, zero_point != nullptr ? zero_point : &usual,
                      zero_point != nullptr ? zero_points.size() : 1);
    return use_params(viewed.scheme, scale, zero_point, viewed.tensor_scale);
  }

  /// The same for an op that writes codes, which are whole numbers.
  FAKEQUANT_NOINLINE LevelMap<T> use_params_for_codes(const AnyQParams& q) {
    const LevelMap<T> levels = use_params(q);
    if (levels.convention != Convention::megengine || empty()) return levels;
    const Param<T>& zero_points = job_.params[1];
    for (std::int64_t i = 0; i < (zero_points.shared ? 1 : groups()); ++i) {
      const One<T> z(zero_points.values[i]);
      if ((floor(z) == z).set) continue;
      fail(op_, {"under the megengine convention the zero point ", z.value,
                 " gives levels that are not whole numbers, which codes cannot hold; round it"});
    }
    return levels;
  }

  /// The extremes of each group of x. It can be called before `run`.
  FAKEQUANT_NOINLINE Ranges<T> ranges() {
    const Totals<Bounding<T>> totals(2, groups(), arena_);
    const Counts counts =
        run_job(plan_.with_short_runs(), extremes_job<T>(*job_.inputs[0], options_.executor),
                totals, arena_);
    return {in_row_major_order(plan_, totals.arrays[0], arena_),
            in_row_major_order(plan_, totals.arrays[1], arena_), counts.values[0]};
  }

 private:
  FAKEQUANT_NOINLINE Results run_kernel(int sums) {
    start();
    const Totals<Summing> totals(sums, groups(), arena_);
    Results results{{}, run_job(plan_, job_, totals, arena_)};
    for (int k = 0; k < sums; ++k)
      results.sums[k] = in_row_major_order(plan_, totals.arrays[k], arena_);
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

  template <class Stored>
  const T* converted(const Stored* values) {
    if constexpr (std::is_same_v<Stored, T>) {
      return values;
    } else {
      return empty() ? nullptr : as_compute_type(values, groups(), arena_.take<T>(groups()));
    }
  }

  /// Every check is behind us: writing may begin.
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
    Fitted kept{nullptr, nullptr, 1};
    if (keep) kept = {arena_.take<float>(groups()), arena_.take<float>(groups()), 1};
    run_fused(plan_, job_, saturating, RangeToScale(scheme), kept);
    finish();
    if (!keep) return kept;
    return {in_row_major_order(plan_, kept.scale, arena_),
            in_row_major_order(plan_, kept.zero_point, arena_), 1};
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
  T shared_[kMaxParams];
  NoiseSource noise_;
  std::optional<Layout> mask_;
  bool saves_mask_ = false;
  std::atomic<std::int64_t> non_finite_{0};
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
