// The GPU's back end: it queues the kernels of a call that ops/call_checks.hpp has checked. It
// never reads or writes an element itself.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "fakequant/cuda/launcher.hpp"
#include "fakequant/cuda/search.hpp"
#include "fakequant/ops/call_checks.hpp"
#include "fakequant/ops/op.hpp"

namespace fakequant::detail::gpu {

/// The options of an op that runs on this queue.
template <class Queue>
struct On : Options {
  const Queue& queue;
  const Layout* result;  // gets what the CPU's op would return: its counts, or its one sum

  On(const Queue& chosen, const Options& options, const Layout* returned = nullptr)
      : Options(options), queue(chosen), result(returned) {}
};

namespace FAKEQUANT_ABI {

template <class T>
LevelMap<T> levels_for(const Scheme& scheme, float tensor_scale = 1) {
  LevelMap<T> levels(scheme, tensor_scale);
  levels.has_exact_inverses =
      has_power_of_two_scales(scheme) && !storage_of(scheme).has_tensor_scale && !scheme.nested;
  return levels;
}

/// What GroupOperands is to the CPU.
template <class T, class Source>
struct Groups {
  LevelMap<T> levels;
  Source source;
  std::optional<NestCheck> nests = {};  // of given parameters
};

template <class T, class Queue>
class Call : public CallChecks {
 public:
  using Given = Groups<T, GivenParams<T>>;

  Call(const char* op, const Layout& x, const Granularity& granularity, const On<Queue>& options,
       const char* x_name = "x", const Shape* order = nullptr)
      : CallChecks(op, x, granularity, options, x_name, std::is_same_v<T, double>),
        on_(options),
        order_(order != nullptr ? *order : memory_order(x)) {
    if (options.result != nullptr) other_output(*options.result, "the result");
  }

  Launcher<T, Queue> launcher() const {
    return {on_.queue, Geometry(shape(), block_, grid_, order_)};
  }

  /// Call this before any array is named. Nests and searches go through a tensor row by row.
  void use_scheme(const Scheme& scheme) {
    check_rows(scheme);
    if (scheme.nested || is_searched(scheme)) {
      order_ = Shape();
      for (int axis = 0; axis < shape().rank(); ++axis) {
        if (shape()[axis] != 1) order_.push_back(axis);
      }
    }
    together_ = scheme.nested ? scheme.nested->groups : 1;
  }

  /// A tensor of x's shape.
  Array elements(const Layout& tensor) const {
    return {tensor, Strided(tensor.shape, tensor.strides, order_)};
  }

  /// An array that fits the grid, or that was left out.
  Array group_array(const Layout& array) const {
    if (array.size() == 0) return {};
    if (array.size() != groups()) return flat(array);
    Shape strides = row_major_strides(grid_);
    for (int axis = 0, own = 0; axis < grid_.rank(); ++axis) {
      if (grid_[axis] == 1) continue;
      if (array.shape.rank() == 1) {
        strides[axis] *= array.strides[0];
        continue;
      }
      while (array.shape[own] == 1) ++own;
      strides[axis] = array.strides[own++];
    }
    return {array, Strided(grid_, strides, order_)};
  }

  /// Any array, in row-major order.
  static Array flat(const Layout& array) {
    if (array.size() == 0) return {};
    return {array, Strided(array.shape, array.strides, index_order(array.shape.rank()))};
  }

  Given params(const AnyQParams& any, bool for_codes = false) {
    const QParamsView& q = *QParamsAccess::viewed(any);
    const float tensor_scale = check_view(q);
    use_scheme(q.scheme);
    Given given{levels_for<T>(q.scheme, tensor_scale),
                source_for(q.scheme, tensor_scale, for_codes)};
    given.source.scale = group_array(q.scale);
    given.source.zero_point = group_array(q.zero_point);
    if (q.scheme.nested) given.nests.emplace(q.scheme, *q.scheme.nested);
    codes_ = q.scheme.format.codes();
    return given;
  }

  Given params_for_codes(const AnyQParams& q) { return params(q, true); }

  /// The scales are on the device, so the host cannot rule out an overflow.
  template <class Source>
  static void saturate(LevelMap<T>& levels, const Groups<T, Source>& /*group*/, ElementType type) {
    levels.saturate_at(info(type).largest_finite);
  }

  /// Any totals go to the result of the options.
  template <class F, class Source, class... Operands>
  Results run(const F& formula, const Groups<T, Source>& group, const Operands&... operands) {
    check_operands<T, F, GroupOperands<T>, Operands...>();
    run_on(bind(formula, operands...), group.source, group.nests, 1);
    return {};
  }

  template <class F, class... Operands>
  double run_for_total(const F& formula, double factor, const Operands&... operands) {
    check_operands<T, F, Operands...>();
    run_on(bind(formula, operands...), NoParams<T>(), {}, factor);
    return 0;
  }

  template <class F, class... Operands>
  void run(const F& formula, const Operands&... operands) {
    run_for_total(formula, 1, operands...);
  }

  template <class F, class Source>
  void run_decoding(const Groups<T, Source>& group, const OutputOperand& y, Overflow overflow) {
    F formula(group.levels);
    if (overflow == Overflow::saturate) saturate(formula.levels, group, y.tensor->type);
    run(formula, group, y);
  }

  template <class Source>
  void run_forward(const Groups<T, Source>& group, const OutputOperand& y,
                   Overflow overflow = Overflow::saturate) {
    act_as_forward();
    run_decoding<FakeQuantForward<T>>(group, y, overflow);
  }

  template <class F, class... Operands>
  void run_dynamic(const Scheme& scheme, const FitTargets& to, const Operands&... operands) {
    use_scheme(scheme);
    fit_and_run(scheme, to, bind_fitted<F>(scheme, operands...));
  }

  void fit_into(const Scheme& scheme, const FitTargets& to) {
    use_scheme(scheme);
    fit_and_run(scheme, to, bind(FakeQuantForward<T>(levels_for<T>(scheme)), OutputOperand{}));
  }

  /// Betters what `fit_into` has written for a row-major matrix, whose groups are too short to
  /// fold.
  void improve(Scheme scheme, const float* importance, const Staging& fitted) const {
    scheme = centred_for_search(scheme, true);
    const auto on = launcher();
    auto kernel = search_kernel<true>(
        on, scheme, fitted, SearchCandidates::thorough(scheme, on.geometry().group_size()));
    kernel.rules.improves = true;
    kernel.importance = importance;
    kernel.groups_in_row = grid_[1];
    launch_search(on, kernel);
  }

  void fit_ranges(const Scheme& scheme, const Layout& most, const FitTargets& to) {
    const auto on = launcher();
    const Fitter fitter = fitter_for(scheme, x_, to);
    on.for_windows(true, 1, [&](const Window& window) {
      fit_window(on, scheme, window, elements(x_), elements(most), fitter, to);
    });
  }

  void ranges_into(const Layout& least, const Layout& most) {
    const auto on = launcher();
    on.for_windows(false, 1, [&](const Window& all) {
      on.ranges(elements(x_), group_array(least), group_array(most), all);
    });
  }

  /// Moves the averages, and runs the forward with the parameters that they give.
  void follow_abs_max(const Scheme& scheme, const Layout& held, double decay, const FitTargets& to,
                      const OutputOperand& y) {
    use_scheme(scheme);
    const auto pass = bind_fitted<FakeQuantForward<T>>(scheme, y);
    const auto on = launcher();
    const Array averages = group_array(held);
    on.for_windows(true, 1, [&](const Window& window) {
      const auto [least, most] = staged_ranges(on, window);
      on.ranges(pass.inputs[0], least, most, window);
      on.each(window.count, AbsMaxWork{window.first, least, most, averages, decay});
    });
    const Fitter fitter = fitter_for(scheme, held, to);
    on.for_windows(true, together_, [&](const Window& window) {
      on.map(pass, fit_window(on, scheme, window, {}, averages, fitter, to), window);
    });
  }

  /// The first launches happen here, so every check must have passed.
  template <class F, class... Operands>
  Pass<F> bind(const F& formula, const Operands&... operands) {
    if (mask_ && reinterpret_cast<std::uintptr_t>(mask_->data) % alignof(MaskHeader) != 0)
      fail(op_, {"on a GPU, the mask must be aligned to ", alignof(MaskHeader), " bytes"});
    Pass<F> pass{formula};
    Binder<F> binder{*this, pass};
    binder(InputOperand{&x_});
    (binder(operands), ...);
    pass.inputs[0].codes = codes_;
    pass.wanted = std::min(pass.wanted, most_sums_);
    if (needs_noise_ && !empty()) pass.noise = DeviceNoise(options_, shape(), order_);
    if (mask_) pass.mask = {mask_->data, shape(), order_};
    pass.all_pass = all_pass_;
    pass.keeps_infinities = keeps_infinities_;
    if constexpr (kQuantizes<F>) {
      if (const CodebookArrays* codebook = formula.levels.codebook.table)
        pass.formula.use_copy(launcher().copy_of(*codebook));
      if (counts_non_finite_ && !empty()) add_non_finite();
    }
    return pass;
  }

  /// Calls `use(source, window)` for all the groups. Nested scales are first checked and staged.
  template <class Source, class Use>
  void for_windows(const Launcher<T, Queue>& on, const Source& source,
                   const std::optional<NestCheck>& nests, bool stages, const Use& use) const {
    on.for_windows(stages || nests.has_value(), together_, [&](const Window& window) {
      if constexpr (std::is_same_v<Source, GivenParams<T>>) {
        if (nests && !empty()) {
          Source checked = source;
          checked.scale = {on.workspace().scale, window.first};
          const Array offsets = source.check.has_offset() ? source.zero_point : Array();
          if (offsets.data != nullptr)
            checked.zero_point = {on.workspace().zero_point, window.first};
          on.each(window.count / together_,
                  NestWork{staging(on, window), source.scale, offsets, *nests, together_});
          return use(checked, window);
        }
      }
      use(source, window);
    });
  }

 private:
  template <class F>
  struct Binder {
    const Call& call;
    Pass<F>& pass;
    int inputs = 0;
    int outputs = 0;

    void operator()(const InputOperand& input) {
      pass.inputs[inputs++] = call.elements(*input.tensor);
    }
    void operator()(const OutputOperand& output) {
      Array& array = pass.outputs[outputs++];
      if (output.tensor == nullptr) return;
      array = call.elements(*output.tensor);
      array.accumulates = output.accumulates;
      array.codes = output.codes;
    }
    template <class Operand, std::size_t Count>
    void operator()(const std::array<Operand, Count>& operands) {
      for (const Operand& operand : operands) (*this)(operand);
    }
  };

  static GivenParams<T> source_for(const Scheme& scheme, float tensor_scale,
                                   bool for_codes = false) {
    return {ParamCheck<T>(scheme, tensor_scale, for_codes),
            static_cast<T>(default_zero_point(scheme)),
            {},
            {}};
  }

  template <class F, class Source>
  void run_on(const Pass<F>& pass, const Source& source, const std::optional<NestCheck>& nests,
              double factor) {
    const auto on = launcher();
    if constexpr (Pass<F>::kTotals == 0) {
      if (empty()) return;
      for_windows(on, source, nests, false,
                  [&](const Source& own, const Window& window) { on.map(pass, own, window); });
    } else {
      AddTotals last{nullptr, false, Pass<F>::kTotals, factor, flat(*on_.result)};
      last.target.codes = {0, std::int64_t{1} << 51};
      last.target.accumulates = std::is_same_v<F, NonFinite>;
      if (empty()) return on.add_up({0, 0}, last, true);
      for_windows(on, source, nests, true, [&](const Source& own, const Window& window) {
        on.map_and_sum(pass, own, StageTotals{on.staged_totals(), window.first}, window);
        on.add_up(window, last, window.first + window.count == groups());
      });
    }
  }

  /// It takes a pass of its own, which comes first since y may be x.
  void add_non_finite() const {
    const Layout count(View<std::int64_t>(options_.non_finite, Shape(), Shape()));
    const On<Queue> options(on_.queue, Options(), &count);
    Call(op_, x_, per_tensor(), options, x_name_).run(NonFinite());
  }

  template <class F, class... Operands>
  Pass<F> bind_fitted(const Scheme& scheme, const Operands&... operands) {
    check_operands<T, F, GroupOperands<T>, Operands...>();
    F formula{levels_for<T>(scheme)};
    if constexpr (kSavesMask<F>) {
      act_as_forward();
      formula.levels.saturate_at(info(operands.tensor->type...).largest_finite);
    }
    return bind(formula, operands...);
  }

  static Staging staging(const Launcher<T, Queue>& on, const Window& window) {
    return {window, on.workspace().scale, on.workspace().zero_point};
  }

  static Range<Array> staged_ranges(const Launcher<T, Queue>& on, const Window& window) {
    T* const least = reinterpret_cast<T*>(on.workspace().for_groups);
    return {{least, window.first}, {least + Tuning::kWindowGroups, window.first}};
  }

  FittedArrays arrays_of(const FitTargets& to) const {
    return {is_given(to.scale) ? group_array(*to.scale) : Array(),
            is_given(to.zero_point) ? group_array(*to.zero_point) : Array()};
  }

  /// If the scheme has no tensor scale and needs one, it queues the fit of that to the values of a
  /// tensor.
  Fitter fitter_for(const Scheme& scheme, const Layout& values, const FitTargets& to) const {
    Fitter fitter{RangeToScale(scheme)};
    if (!fits_tensor_scale(scheme) && !is_given(to.tensor_scale)) return fitter;
    const auto on = launcher();
    TensorScaleWork work{{},
                         {},
                         fitter.rule.store,
                         static_cast<float>(scheme.format.highest()),
                         scheme.tensor_scale.value_or(1),
                         nullptr,
                         {}};
    if (is_given(to.tensor_scale)) work.target = flat(*to.tensor_scale);
    if (fits_tensor_scale(scheme)) {
      double* const range = on.workspace().whole_range;
      const Layout least(View<double>(range, Shape(), Shape()));
      const Layout most(View<double>(range + 1, Shape(), Shape()));
      const On<Queue> options(on_.queue, Options());
      if (values.type == ElementType::float64) {
        Call<double, Queue>(op_, values, per_tensor(), options).ranges_into(least, most);
      } else {
        Call<float, Queue>(op_, values, per_tensor(), options).ranges_into(least, most);
      }
      work.least = flat(least);
      work.most = flat(most);
      fitter.tensor_scale = work.fitted = &on.workspace().tensor_scale;
    }
    on.each(1, work);
    return fitter;
  }

  /// Stages the parameters of these ranges, or of none after a search, and returns them as a
  /// source.
  GivenParams<T> fit_window(const Launcher<T, Queue>& on, const Scheme& scheme,
                            const Window& window, const Array& least, const Array& most,
                            const Fitter& fitter, const FitTargets& to) const {
    const FitWork work{staging(on, window),       least,        most, fitter, NestStore(scheme),
                       scheme.nested.has_value(), arrays_of(to)};
    if (most.data != nullptr || is_given(to.scale) || is_given(to.zero_point))
      on.each(window.count / together_, work);
    GivenParams<T> source = source_for(scheme, scheme.tensor_scale.value_or(1));
    source.scale = {on.workspace().scale, window.first};
    if (has_shift(scheme)) source.zero_point = {on.workspace().zero_point, window.first};
    source.tensor_scale = fitter.tensor_scale;
    return source;
  }

  void search(const Launcher<T, Queue>& on, const Scheme& scheme, const Window& window) const {
    launch_search(
        on, search_kernel<false>(on, scheme, staging(on, window), SearchCandidates::quick(scheme)));
  }

  template <bool Improves>
  SearchKernel<T, Improves> search_kernel(const Launcher<T, Queue>& on, const Scheme& scheme,
                                          const Staging& staged,
                                          const SearchCandidates& candidates) const {
    const float tensor_scale = scheme.tensor_scale.value_or(1);
    GroupErrors errors(scheme, tensor_scale);
    if (scheme.format.kind() == FormatKind::codebook) errors.use_copy(&on.workspace().codebook);
    const std::int64_t size = on.geometry().group_size();
    const bool folds = size > kLongestUnfolded && !scheme.nested;
    const int in_warp = folds ? 1 : kWarpThreads - kWarpThreads % together_;
    return {staged,
            in_warp,
            folds,
            errors.has_stages(),
            folds ? divide_up(size, kWarpThreads) : size,
            on.geometry(),
            elements(x_),
            SearchRules(scheme, tensor_scale),
            errors,
            candidates};
  }

  template <class Kernel>
  static void launch_search(const Launcher<T, Queue>& on, const Kernel& kernel) {
    on.launch(divide_up(kernel.staged.window.count, kernel.in_warp) * kWarpThreads, kWarpThreads,
              kernel);
  }

  /// Small groups take one kernel. The parameters of any others go through the workspace.
  template <class F>
  void fit_and_run(const Scheme& scheme, const FitTargets& to, const Pass<F>& pass) {
    const auto on = launcher();
    const bool maps = pass.outputs[0].data != nullptr;
    if (!maps && !is_given(to.scale) && !is_given(to.zero_point) && !is_given(to.tensor_scale))
      return;
    const Fitter fitter = fitter_for(scheme, x_, to);
    if (!fits_values(scheme) && !scheme.nested && on.fuses(pass))
      return on.fit_and_map(pass, fitter, arrays_of(to));
    on.for_windows(true, together_, [&](const Window& window) {
      Range<Array> ranges;
      if (is_searched(scheme)) {
        search(on, scheme, window);
      } else {
        ranges = staged_ranges(on, window);
        fits_values(scheme) ? on.means(pass.inputs[0], ranges.low, ranges.high, window)
                            : on.ranges(pass.inputs[0], ranges.low, ranges.high, window);
      }
      const GivenParams<T> source =
          fit_window(on, scheme, window, ranges.low, ranges.high, fitter, to);
      if (maps) on.map(pass, source, window);
    });
  }

  const On<Queue>& on_;
  Shape order_;
  int together_ = 1;  // how many groups are in a nest
  IntFormat codes_ = qint32;
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail::gpu

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T, class Queue>
struct BackEnd<T, gpu::On<Queue>> {
  using Type = gpu::Call<T, Queue>;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
