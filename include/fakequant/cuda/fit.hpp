// From ranges to parameters: the work for each group, and the kernel that measures a group, fits it
// and maps it in one pass.
#pragma once

#include <cstdint>

#include "fakequant/cuda/ranges.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// Where a call writes what it has fitted. Either array may be left out.
struct FittedArrays {
  Array scale;
  Array zero_point;

  FAKEQUANT_FORMULA void write(std::int64_t number, const Group<One<float>>& group) const {
    if (scale.data != nullptr) scale.set(number, group.scale);
    if (zero_point.data != nullptr) zero_point.set_number(number, group.zero_point);
  }
};

/// A window's scales and zero points, in the workspace.
struct Staging {
  Window window;
  float* scale;
  float* zero_point;
};

struct Fitter {
  RangeToScale rule;
  const float* tensor_scale = nullptr;  // if it lies on the device

  FAKEQUANT_FORMULA Group<One<float>> operator()(const Range<One<float>>& range) const {
    RangeToScale own = rule;
    if (rarely(tensor_scale != nullptr)) own.store.use_tensor_scale(*tensor_scale);
    return own(range.low, range.high);
  }
};

/// For each nest, or each group if there are no nests: fits it, unless it has no `most` since a
/// search did that, and copies what is staged to the caller's arrays. With no `least`, a range is
/// mirrored.
struct FitWork {
  Staging staged;
  Array least;
  Array most;
  Fitter fitter;
  NestStore nest;
  bool is_nested;
  FittedArrays targets;

  FAKEQUANT_FORMULA void operator()(std::int64_t unit) const {
    using V = One<float>;
    const std::int64_t first = unit * nest.groups();
    const std::int64_t end = first + nest.groups();
    FAKEQUANT_ROLLED
    for (std::int64_t i = first; most.data != nullptr && i < end; ++i) {
      const V high(range_end(most.get<double>(staged.window.first + i).value));
      const V low = least.data != nullptr
                        ? V(range_end(least.get<double>(staged.window.first + i).value))
                        : high * V(-1);
      const Group<V> fitted = fitter({low, high});
      staged.scale[i] = nan_where(is_nan(low) | is_nan(high), fitted.scale).value;
      staged.zero_point[i] = fitted.zero_point.value;
    }
    if (most.data != nullptr && is_nested) {
      nest.store(staged.scale + first, nest.groups());
      if (fitter.rule.fit.fits_offset()) nest.store(staged.zero_point + first, nest.groups());
    }
    FAKEQUANT_ROLLED
    for (std::int64_t i = first; i < end; ++i)
      targets.write(staged.window.first + i, {V(staged.scale[i]), V(staged.zero_point[i])});
  }
};

/// Stages given scales, with NaN for those of a nest that no outer scale gives.
struct NestWork {
  Staging staged;
  Array scale;
  Array offset;  // may be left out
  NestStore nest;

  FAKEQUANT_FORMULA void operator()(std::int64_t unit) const {
    const int groups = nest.groups();
    const std::int64_t first = unit * groups;
    bool good = true;
    FAKEQUANT_ROLLED
    for (int i = 0; i < groups; ++i) {
      const std::int64_t number = staged.window.first + first + i;
      const One<double> s = scale.get<double>(number);
      const One<double> z = offset.data != nullptr ? offset.get<double>(number) : One<double>(0);
      good = good && ((round_to_float(s) == s) & (round_to_float(z) == z)).set;
      staged.scale[first + i] = One<float>(s.value).value;
      staged.zero_point[first + i] = One<float>(z.value).value;
    }
    const auto is_stored = [&](const float* values) {
      return !is_nan_value(nest.exact_outer([=](int i) { return values[i]; }));
    };
    if (good && is_stored(staged.scale + first) && is_stored(staged.zero_point + first)) return;
    FAKEQUANT_ROLLED
    for (int i = 0; i < groups; ++i) staged.scale[first + i] = quiet_nan<One<float>>().value;
  }
};

/// Fits the tensor scale to the one range of the whole tensor, unless it is `given`, and copies it.
struct TensorScaleWork {
  Array least;
  Array most;
  ScaleStore store;
  float highest_level;
  float given;
  float* fitted;
  Array target;

  FAKEQUANT_FORMULA void operator()(std::int64_t /*only*/) const {
    using D = One<double>;
    One<float> scale(given);
    if (fitted != nullptr) {
      const D reach = max(max(D(0) - least.get<double>(0), most.get<double>(0)), D(0));
      scale.value = *fitted =
          ScaleStore(store).fit_tensor_scale(range_end(reach.value), highest_level);
    }
    if (target.data != nullptr) target.set(0, scale);
  }
};

/// Moves each group's average of its largest magnitude. A bad one becomes NaN.
struct AbsMaxWork {
  std::int64_t first;
  Array least;
  Array most;
  Array averages;
  double decay;

  FAKEQUANT_FORMULA void operator()(std::int64_t i) const {
    using D = One<double>;
    const D before = averages.get<double>(first + i);
    const D moved = average_abs_max<D>(
        before, {least.get<double>(first + i), most.get<double>(first + i)}, D(decay));
    const D kept = averages.type == ElementType::float32 ? range_ends(moved) : moved;
    averages.set(first + i, nan_where(is_not_finite(before) | (before < D(0)), kept));
  }
};

/// A team measures a group, and maps it while it is at hand. With `Once`, each group is one run of
/// positions with a strip for each thread. Otherwise a thread reads its strips again, from the
/// cache.
template <class Lanes, class F, bool Once>
struct FusedKernel {
  using V = typename Lanes::V;

  int team_bits;
  std::int64_t groups;
  Geometry geometry;
  Fitter fitter;
  bool has_targets;
  FittedArrays targets;
  Pass<F> pass;

  template <class Thread>
  FAKEQUANT_FORMULA void operator()(Thread& thread) const {
    const int team = 1 << team_bits;
    const std::int64_t number = thread.number() >> team_bits;
    const int slice = static_cast<int>(thread.number()) & (team - 1);
    auto range = Extremes<float>::none();
    typename Pass<F>::template Inputs<V> inputs;
    Members members{};
    std::int64_t position = thread.number() * V::kWidth;
    int i = slice * V::kWidth;
    bool is_active = position < geometry.size();
    if constexpr (Once) {
      // A thread past the end reads the last strip, which is in its group if it has one.
      inputs =
          pass.unpack(pass.template load<V>(is_active ? position : geometry.size() - V::kWidth));
      range.add(inputs.values[0]);
    } else {
      if (number < groups) members = geometry.members(number);
      is_active = i < members.count;
      FAKEQUANT_ROLLED
      for (int at = i; at < members.count; at += team * V::kWidth)
        range.add(load_lanes<V>(pass.inputs[0], geometry.position(members, at)));
    }
    merge_team(thread, range, 1, team);
    if (!is_active) return;

    const Group<One<float>> group = fitter(range.range());
    if (rarely(has_targets)) {
      if (slice == 0) targets.write(number, group);
      if (pass.outputs[0].data == nullptr) return;
    }
    const F formula = with_tensor_scale(pass.formula, fitter.tensor_scale);
    auto none = Pass<F>::Totals::none();
    FAKEQUANT_ROLLED
    do {
      if constexpr (!Once) {
        position = geometry.position(members, i);
        inputs = pass.unpack(pass.template load<V>(position));
      }
      GroupValues<V, 2> values = in_lanes<V>(group);
      values.scale = V(1);  // what was fitted is good
      pass.template save<V>(position, pass.apply(formula, position, inputs, values, none));
    } while (!Once && (i += team * V::kWidth) < members.count);
  }
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
