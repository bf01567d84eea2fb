// The GPU's back end: it adds the ranges and the parameters of x itself to map_call.hpp.
#pragma once

#include <cstdint>

#include "fakequant/cuda/map_call.hpp"
#include "fakequant/cuda/search.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

template <class T, class Queue>
class Call : public MapCall<T, Queue> {
  using Base = MapCall<T, Queue>;
  using Base::source_for, Base::staging, Base::together_, Base::x_;

 public:
  using Base::Base, Base::bind, Base::elements, Base::flat, Base::group_array, Base::launcher,
      Base::use_scheme;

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
    kernel.groups_in_row = this->grid_[1];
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

 private:
  template <class F, class... Operands>
  Pass<F> bind_fitted(const Scheme& scheme, const Operands&... operands) {
    check_operands<T, F, GroupOperands<T>, Operands...>();
    F formula{levels_for<T>(scheme)};
    if constexpr (kSavesMask<F>) {
      this->act_as_forward();
      formula.levels.saturate_at(info(operands.tensor->type...).largest_finite);
    }
    return bind(formula, operands...);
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
      const On<Queue> options(this->on_.queue, Options());
      if (values.type == ElementType::float64) {
        Call<double, Queue>(this->op_, values, per_tensor(), options).ranges_into(least, most);
      } else {
        Call<float, Queue>(this->op_, values, per_tensor(), options).ranges_into(least, most);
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
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T, class Queue>
struct BackEnd<T, gpu::On<Queue>> {
  using Type = gpu::Call<T, Queue>;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
