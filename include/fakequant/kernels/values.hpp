// Loops over plain arrays, mostly the ranges and parameters of many small groups.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "fakequant/core/arena.hpp"
#include "fakequant/formulas/scale.hpp"
#include "fakequant/kernels/dispatch.hpp"
#include "fakequant/kernels/tile.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Raises `largest` to the largest magnitude of the values, which are whole batches unless the
/// lanes are scalar.
struct LargestLoop {
  template <class Isa, class T>
  FAKEQUANT_FORMULA static void run(const T* values, std::int64_t count, T* largest) noexcept {
    using V = typename Isa::template Lanes<T, kBatch>;
    V most(*largest);
    for (std::int64_t i = 0; i < count; i += V::kWidth)
      most = max(most, magnitude(V::load(values + i)));
    *largest = most.template extreme_lane<true>();
  }
};

/// The largest magnitude of some finite values, or 0 if there are none.
template <class T>
T largest_of(const T* values, std::int64_t count) {
  const std::int64_t whole = count - count % kBatch;
  T largest = 0;
  if (whole > 0) wide_entry<T, LargestLoop, const T*, std::int64_t, T*>()(values, whole, &largest);
  ScalarIsa::enter<LargestLoop>(values + whole, count - whole, &largest);
  return largest;
}

/// Turns ranges into parameters. It works on whole registers, so all four arrays need room for 32
/// more. It can work in place.
struct FitScales {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const RangeToScale* shared, const float* least,
                                    const float* most, std::int64_t count, float* scale,
                                    float* zero_point) noexcept {
    using V = typename Isa::template Lanes<float, 16>;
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
    wide_entry<T, FitScales, const RangeToScale*, const float*, const float*, std::int64_t, float*,
               float*>()(&rule, least, most, count, scale, zero_point);
  } else {
    for_lanes<T>(count, [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
      range_ends(zeros.load(least + i)).store(scale + i);
      range_ends(zeros.load(most + i)).store(zero_point + i);
    });
    fit_scales<float>(rule, scale, zero_point, count, scale, zero_point);
  }
}

/// From the ranges of all the groups of a tensor, into the arena.
template <class T>
Fitted fit_scheme(const Scheme& scheme, const T* least, const T* most, std::int64_t groups,
                  Arena& arena) {
  RangeToScale rule(scheme);
  Fitted fitted{arena.take<float>(groups), arena.take<float>(groups),
                scheme.tensor_scale.value_or(1)};
  if (fits_tensor_scale(scheme)) {
    T* const reach = arena.take<T>(groups);
    for_lanes<T>(groups, [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
      max(max(zeros - zeros.load(least + i), zeros.load(most + i)), zeros).store(reach + i);
    });
    fitted.tensor_scale = rule.store.fit_tensor_scale(range_end(largest_of(reach, groups)),
                                                      static_cast<float>(scheme.format.highest()));
  }
  fit_scales(rule, least, most, groups, fitted.scale, fitted.zero_point);
  return fitted;
}

/// Stores the scales and offsets of a nested scheme, which are floats until then.
FAKEQUANT_LAZY void store_nested(const Scheme& scheme, const Group<float*>& groups,
                                 std::int64_t count, bool are_learned = false) {
  if (!scheme.nested) return;
  const NestStore nest(scheme);
  nest.store(groups.scale, count, are_learned);
  if (has_offset(scheme)) nest.store(groups.zero_point, count, are_learned);
}

/// Rounds scales, and offsets unless they are null. The arrays need an arena's spare room.
struct StoreLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const ScaleStore* shared, Group<float*> groups,
                                    std::int64_t count) noexcept {
    using V = typename Isa::template Lanes<float, 8>;
    const ScaleStore store = *shared;
    for (std::int64_t i = 0; i < count; i += V::kWidth) {
      store.learned(V::load(groups.scale + i)).store(groups.scale + i);
      if (groups.zero_point != nullptr)
        store.nearest(V::load(groups.zero_point + i)).store(groups.zero_point + i);
    }
  }
};

/// Replaces finite learned scales and offsets with those that the scheme stores.
template <class T>
void store_learned(const Scheme& scheme, const Group<T*>& groups, std::int64_t count,
                   Arena& arena) {
  if constexpr (std::is_same_v<T, float>) {
    if (scheme.nested) return store_nested(scheme, groups, count, true);
    const ScaleStore store(scheme, storage_of(scheme));
    const Group<float*> stored{groups.scale, has_offset(scheme) ? groups.zero_point : nullptr};
    wide_entry<T, StoreLoop, const ScaleStore*, Group<float*>, std::int64_t>()(&store, stored,
                                                                               count);
  } else {
    const Group<float*> narrow{arena.take<float>(count), arena.take<float>(count)};
    std::transform(groups.scale, groups.scale + count, narrow.scale, range_end<T>);
    std::transform(groups.zero_point, groups.zero_point + count, narrow.zero_point, range_end<T>);
    store_learned(scheme, narrow, count, arena);
    std::copy_n(narrow.scale, count, groups.scale);
    std::copy_n(narrow.zero_point, count, groups.zero_point);
  }
}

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
  wide_entry<T, RawToGroupLoop, const E*, const ParamOperand<T>*, std::int64_t, std::int64_t,
             Group<T*>, bool*>()(&estimator, raw, 0, whole, to, &odd);
  ScalarIsa::enter<RawToGroupLoop>(&estimator, raw, whole, count, to, &odd);
  return !odd;
}

/// The largest magnitude of the scales, and of the offsets if these levels have any.
template <class T, class Stored>
Stored largest_parameter(const LevelMap<T>& levels, const Group<const Stored*>& groups,
                         std::int64_t count) {
  const Stored scale = count == 1 ? std::abs(*groups.scale) : largest_of(groups.scale, count);
  return levels.has_offset ? std::max(scale, largest_of(groups.zero_point, count)) : scale;
}

/// Adds to `found` the number of NaNs and infinities among whole batches of values.
struct NonFiniteLoop {
  template <class Isa, class T>
  FAKEQUANT_FORMULA static void run(const T* values, std::int64_t count,
                                    std::int64_t* found) noexcept {
    using V = typename Isa::template Lanes<T, kBatch>;
    V zeros[2] = {V(0), V(0)};  // 0 times such a value is NaN
    for (std::int64_t i = 0; i < count; i += 2 * V::kWidth) {
      zeros[0] = fma(V::load(values + i), V(0), zeros[0]);
      if (i + V::kWidth < count) zeros[1] = fma(V::load(values + i + V::kWidth), V(0), zeros[1]);
    }
    if (!any_lane(is_not_finite(zeros[0] + zeros[1]))) return;
    for (std::int64_t i = 0; i < count; i += V::kWidth)
      *found += count_bits(bitset(is_not_finite(V::load(values + i))));
  }
};

template <class T>
std::int64_t count_non_finite(const T* batches, std::int64_t count) {
  std::int64_t found = 0;
  wide_entry<T, NonFiniteLoop, const T*, std::int64_t, std::int64_t*>()(batches, count, &found);
  return found;
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
