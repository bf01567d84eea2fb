// Loops over a plain array, such as the parameters of many small groups.
#pragma once

#include <cstdint>

#include "fakequant/formulas/lane_math.hpp"
#include "fakequant/kernels/dispatch.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

struct TransformLoop {
  template <class Isa, class T, class Function>
  FAKEQUANT_FORMULA static void run(Function function, const T* from, std::int64_t count, T* to,
                                    bool* all_finite) noexcept {
    using V = typename Isa::template Lanes<T, 16>;
    std::uint32_t odd = 0;
    std::int64_t i = 0;
    for (; i + V::kWidth <= count; i += V::kWidth) odd |= step<V>(function, from + i, to + i);
    for (; i < count; ++i) odd |= step<One<T>>(function, from + i, to + i);
    *all_finite = odd == 0;
  }

  template <class V, class T, class Function>
  FAKEQUANT_FORMULA static std::uint32_t step(const Function& function, const T* from,
                                              T* to) noexcept {
    const V value = V::load(from);
    function(value).store(to);
    return bitset(is_nan(value - value));  // NOLINT(misc-redundant-expression)
  }
};

/// to[i] = function(from[i]), for a function of any lane type. Returns whether all of `from` is
/// finite.
template <class T, class Function>
bool transform(const Function& function, const T* from, std::int64_t count, T* to) {
  bool all_finite = false;
  entry<TransformLoop, Function, const T*, std::int64_t, T*, bool*>()(function, from, count, to,
                                                                      &all_finite);
  return all_finite;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
