// Loops over a plain array, such as the parameters of many small groups.
#pragma once

#include <atomic>
#include <cstdint>

#include "fakequant/formulas/lane_math.hpp"
#include "fakequant/kernels/dispatch.hpp"
#include "fakequant/kernels/tile.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// Runs an estimator's `group` on groups [begin, end), which are whole batches unless the lanes are
/// scalar. It sets `odd` if a raw value is not finite.
struct RawToGroupLoop {
  template <class Isa, class E, class T>
  FAKEQUANT_FORMULA static void run(const E* shared, const ParamOperand<T>* arrays,
                                    std::int64_t begin, std::int64_t end, Group<T*> to,
                                    bool* odd) noexcept {
    using V =
        std::conditional_t<std::is_same_v<T, float>, typename Isa::template Lanes<T, 16>, One<T>>;
    const E estimator = *shared;
    std::uint32_t lanes = 0;
    for (std::int64_t i = begin; i < end; i += V::kWidth) {
      V raw[E::kRaws];
      FAKEQUANT_UNROLLED
      for (int k = 0; k < E::kRaws; ++k) {
        raw[k] = arrays[k].shared ? V(*arrays[k].values) : V::load(arrays[k].values + i);
        if (!arrays[k].shared) lanes |= bitset(is_not_finite(raw[k]));
      }
      const Group<V> group = estimator.group(raw);
      group.scale.store(to.scale + i);
      group.zero_point.store(to.zero_point + i);
    }
    *odd = *odd || lanes != 0;
  }
};

/// Returns whether all the raw values that are not shared are finite.
template <class E, class T>
bool raw_to_groups(const E& estimator, const ParamOperand<T>* raw, std::int64_t count,
                   Group<T*> to) {
  const std::int64_t whole = count - count % kBatch;
  bool odd = false;
  entry<RawToGroupLoop, const E*, const ParamOperand<T>*, std::int64_t, std::int64_t, Group<T*>,
        bool*>()(&estimator, raw, 0, whole, to, &odd);
  ScalarIsa::enter<RawToGroupLoop>(&estimator, raw, whole, count, to, &odd);
  return !odd;
}

/// Raises `largest` to the largest of the values, which are whole batches unless the lanes are
/// scalar.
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

/// Adds to `found` the number of NaNs and infinities among whole batches of values.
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
