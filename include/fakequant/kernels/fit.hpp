// The scales and zero points of many groups, from their ranges.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fakequant/core/arena.hpp"
#include "fakequant/formulas/operands.hpp"
#include "fakequant/formulas/scale.hpp"
#include "fakequant/kernels/dispatch.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// Works on whole registers, so all four arrays need room for 32 more. It can work in place.
struct FitScales {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const RangeToScale* shared, const float* least,
                                    const float* most, std::int64_t count, float* scale,
                                    float* zero_point) noexcept {
    using V = typename Isa::template Lanes<float, 8>;
    const RangeToScale rule = *shared;
    for (std::int64_t i = 0; i < count; i += V::kWidth) {
      const Group<V> fitted = rule(V::load(least + i), V::load(most + i));
      fitted.scale.store(scale + i);
      fitted.zero_point.store(zero_point + i);
    }
  }
};

/// The outputs must have an arena's spare room at their ends, and so must inputs that are floats.
template <class T>
void fit_scales(const RangeToScale& rule, const T* least, const T* most, std::int64_t count,
                float* scale, float* zero_point) {
  if constexpr (std::is_same_v<T, float>) {
    entry<FitScales, const RangeToScale*, const float*, const float*, std::int64_t, float*,
          float*>()(&rule, least, most, count, scale, zero_point);
  } else {
    for (std::int64_t i = 0; i < count; ++i) {
      scale[i] = range_end(least[i]);
      zero_point[i] = range_end(most[i]);
    }
    fit_scales<float>(rule, scale, zero_point, count, scale, zero_point);
  }
}

/// From the ranges of all the groups of a tensor, into the arena.
template <class T>
Fitted fit_scheme(const Scheme& scheme, const T* least, const T* most, std::int64_t groups,
                  Arena& arena) {
  RangeToScale rule(scheme);
  Fitted fitted{arena.take<float>(groups), arena.take<float>(groups), 1};
  if (storage_of(scheme).has_tensor_scale) {
    using V = One<T>;
    V abs_max(0);
    for (std::int64_t i = 0; i < groups; ++i)
      abs_max = max(max(V(0) - V(least[i]), V(most[i])), abs_max);
    fitted.tensor_scale = rule.store.fit_tensor_scale(range_end(abs_max.value),
                                                      static_cast<float>(scheme.format.highest()));
  }
  fit_scales(rule, least, most, groups, fitted.scale, fitted.zero_point);
  return fitted;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
