// Where an estimator's training starts, from a first tensor or from fitted parameters.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "fakequant/formulas/estimator.hpp"
#include "fakequant/formulas/mean_magnitude.hpp"
#include "fakequant/ops/op.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T>
bool is_blank(const Ranges<T>& ranges, std::int64_t i) {
  return ((Number(ranges.least[i]) >= Number(0)) & (Number(ranges.most[i]) <= Number(0))).set;
}

/// The papers' Start of each group. With `shifts`, the zero point divides the levels as zero
/// divides the range of x. A group of zeros has no size to go by, and most parameters would never
/// recover from the least step, so its levels span [-1, 1].
template <class T>
const Start* starting_points(Call<T>& call, const Ranges<T>& ranges, const Scheme& scheme,
                             bool shifts) {
  using V = Number;
  auto* starts = call.template room<Start>();
  bool* blank = call.template room<bool>();
  for (std::int64_t i = 0; i < call.groups(); ++i) {
    blank[i] = is_blank(ranges, i);
    if (!blank[i]) continue;
    ranges.least[i] = -1;
    ranges.most[i] = 1;
  }
  const Fitted fitted = call.fit(scheme, ranges);
  const Results results = call.run(MeanMagnitude());
  for (std::int64_t i = 0; i < call.groups(); ++i) {
    const V zero_point(shifts ? fitted.zero_point[i] : fixed_zero_point(scheme));
    const V up = V(scheme.format.highest()) - zero_point;
    const V down = zero_point - V(scheme.format.lowest());
    const V steps = shifts || up.value <= 0 ? max(up, down) : up;
    const V mean = MeanMagnitude::of(results, i);
    const V wanted = blank[i] ? V(1) / steps : V(2) * mean / V(exact::square_root(steps.value));
    const V scale = clamp(wanted, V(least_scale(scheme)), V(FLT_MAX));
    const V least = min(V(range_end(ranges.least[i])), V(0));
    const V most = max(V(range_end(ranges.most[i])), V(0));
    const V abs_max = max(most, V(0) - least);
    const bool symmetric = scheme.symmetry == Symmetry::symmetric;
    starts[i] = {scale.value,
                 zero_point.value,
                 max(V(0) - down * scale, least).value,
                 min(up * scale, symmetric ? abs_max : most).value,
                 abs_max.value,
                 min(mean, abs_max).value};
  }
  return starts;
}

/// The Start of each group, from parameters that have been fitted. A scale of zero would get no
/// gradient, so it becomes the least of its nest, or else one that spans [-1, 1].
template <class = void>
const Start* fitted_starts(const Scheme& scheme, const float* scales, const float* zero_points,
                           std::int64_t groups, Arena& arena) {
  using V = Number;
  auto* starts = arena.take<Start>(groups);
  const int in_nest = scheme.nested ? scheme.nested->groups : 1;
  const V lowest(scheme.format.lowest());
  const V highest(scheme.format.highest());
  const V of_unit_range = magnitude(RangeFit(scheme).scale(V(-1), V(1)));
  const auto as_float = [](V end) { return clamp(end, V(-FLT_MAX), V(FLT_MAX)).value; };
  for (std::int64_t first = 0; first < groups; first += in_nest) {
    double least = 0;
    for (std::int64_t i = first; i < first + in_nest; ++i) {
      const double scale = scales[i];
      if (scale != 0 && (least == 0 || std::abs(scale) < std::abs(least))) least = scale;
    }
    if (least == 0) least = as_float(V(1) / max(V(0) - lowest, highest));
    for (std::int64_t i = first; i < first + in_nest; ++i) {
      const V scale(scales[i] != 0 ? scales[i] : least);
      const V zero_point(zero_points[i]);
      const bool symmetric = scheme.symmetry == Symmetry::symmetric;
      const V upper = symmetric ? scale / of_unit_range : (highest - zero_point) * scale;
      starts[i] = {scale.value, zero_point.value, as_float((lowest - zero_point) * scale),
                   as_float(upper)};
    }
  }
  return starts;
}

/// How far the levels of a quantizer's group of zeros reach at first. Its scales are still halves.
inline constexpr float kLeastReach = 0x1p-14F;

/// The Start whose levels span [-reach, reach].
inline Start start_reaching(const Scheme& scheme, bool shifts, double reach) {
  using V = Number;
  const V lowest(scheme.format.lowest());
  const V highest(scheme.format.highest());
  const V zero_point = shifts ? ceil((lowest + highest) * V(0.5)) : V(fixed_zero_point(scheme));
  const V steps = max(highest - zero_point, zero_point - lowest);
  return {(V(reach) / steps).value, zero_point.value, -reach, reach};
}

/// A group of zeros has no size to go by, so it starts at `kLeastReach`, which `reach` notes for
/// it. In a nest, it goes by any other group that has one.
template <class T>
const Start* with_blank_groups(Call<T>& call, const Ranges<T>& ranges, const Scheme& scheme,
                               bool shifts, const Start* given, float* reach) {
  auto* starts = call.template room<Start>();
  const int in_nest = scheme.nested ? scheme.nested->groups : 1;
  for (std::int64_t first = 0; first < call.groups(); first += in_nest) {
    bool blank = true;
    for (std::int64_t i = first; i < first + in_nest; ++i) blank = blank && is_blank(ranges, i);
    for (std::int64_t i = first; i < first + in_nest; ++i) {
      reach[i] = blank ? kLeastReach : 0;
      starts[i] = blank ? start_reaching(scheme, shifts, kLeastReach) : given[i];
    }
  }
  return starts;
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
