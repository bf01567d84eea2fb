// Half of the GPU's back end: it queues a formula for a call that ops/call_checks.hpp has checked.
// It never reads or writes an element itself.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "fakequant/cuda/launcher.hpp"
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
  std::optional<NestStore> nests = {};  // of given parameters
};

template <class T, class Queue>
class MapCall : public CallChecks {
 public:
  using Given = Groups<T, GivenParams<T>>;

  MapCall(const char* op, const Layout& x, const Granularity& granularity, const On<Queue>& options,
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
                   const std::optional<NestStore>& nests, bool stages, const Use& use) const {
    on.for_windows(stages || nests.has_value(), together_, [&](const Window& window) {
      if constexpr (std::is_same_v<Source, GivenParams<T>>) {
        if (nests && !empty()) {
          Source checked = source;
          checked.scale = {on.workspace().scale, window.first};
          const Array offsets = source.check.has_offset() ? source.zero_point : Array();
          if (offsets.data != nullptr)
            checked.zero_point = {on.workspace().zero_point, window.first};
          on.each(window.count / together_,
                  NestWork{staging(on, window), source.scale, offsets, *nests});
          return use(checked, window);
        }
      }
      use(source, window);
    });
  }

 protected:
  template <class F>
  struct Binder {
    const MapCall& call;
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
  void run_on(const Pass<F>& pass, const Source& source, const std::optional<NestStore>& nests,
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
    MapCall(op_, x_, per_tensor(), options, x_name_).run(NonFinite());
  }

  static Staging staging(const Launcher<T, Queue>& on, const Window& window) {
    return {window, on.workspace().scale, on.workspace().zero_point};
  }

  const On<Queue>& on_;
  Shape order_;
  int together_ = 1;  // how many groups are in a nest
  IntFormat codes_ = qint32;
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail::gpu
