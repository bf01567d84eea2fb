// Loops over a plain array, such as the parameters of many small groups.
#pragma once

#include <atomic>
#include <cstdint>

#include "fakequant/formulas/lane_math.hpp"
#include "fakequant/kernels/dispatch.hpp"
#include "fakequant/kernels/tile.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// For a whole number of batches, unless the lanes are scalar. It sets `odd` if a value is not
/// finite.
struct TransformLoop {
  template <class Isa, class T, class Function>
  FAKEQUANT_FORMULA static void run(Function function, const T* from, std::int64_t count, T* to,
                                    bool* odd) noexcept {
    using V = typename Isa::template Lanes<T, 16>;
    std::uint32_t lanes = 0;
    for (std::int64_t i = 0; i < count; i += V::kWidth) {
      const V value = V::load(from + i);
      function(value).store(to + i);
      lanes |= bitset(is_not_finite(value));
    }
    *odd = *odd || lanes != 0;
  }
};

/// to[i] = function(from[i]), for a function of any lane type. Returns whether all of `from` is
/// finite.
template <class T, class Function>
bool transform(const Function& function, const T* from, std::int64_t count, T* to) {
  const std::int64_t whole = count - count % kBatch;
  bool odd = false;
  entry<TransformLoop, Function, const T*, std::int64_t, T*, bool*>()(function, from, whole, to,
                                                                      &odd);
  ScalarIsa::enter<TransformLoop>(function, from + whole, count - whole, to + whole, &odd);
  return !odd;
}

/// For a whole number of batches, unless the lanes are scalar. It raises `largest`.
struct LargestLoop {
  template <class Isa, class T>
  FAKEQUANT_FORMULA static void run(const T* values, std::int64_t count, T* largest) noexcept {
    using V = typename Isa::template Lanes<T, kBatch>;
    V most(*largest);
    for (std::int64_t i = 0; i < count; i += V::kWidth) most = max(most, V::load(values + i));
    *largest = highest_lane(most);
  }
};

/// The largest of some positive values, or 0 if there are none.
template <class T>
T largest_of(const T* values, std::int64_t count) {
  const std::int64_t whole = count - count % kBatch;
  T largest = 0;
  if (whole > 0) entry<LargestLoop, const T*, std::int64_t, T*>()(values, whole, &largest);
  ScalarIsa::enter<LargestLoop>(values + whole, count - whole, &largest);
  return largest;
}

/// For a whole number of batches. It adds the number of NaNs and infinities to `found`.
struct NonFiniteLoop {
  template <class Isa, class T>
  FAKEQUANT_FORMULA static void run(const T* values, std::int64_t count,
                                    std::atomic<std::int64_t>* found) noexcept {
    using V = typename Isa::template Lanes<T, kBatch>;
    std::int64_t sum = 0;
    for (std::int64_t i = 0; i < count; i += V::kWidth) {
      sum += count_bits(bitset(is_not_finite(V::load(values + i))));
    }
    if (sum != 0) *found += sum;
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
