// The least and the greatest finite value of each group, and the scales that follow from them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fakequant/formulas/scale.hpp"
#include "fakequant/kernels/run.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// Totals are of type T, as Bounding has them. Count 0 is of the values that are not finite.
template <class T>
struct ExtremesLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const void* /*formula*/, const Tile<T>* tile) noexcept {
    using V = typename Isa::template Lanes<T, 128 / sizeof(T)>;
    const T* x = tile->inputs[0];
    const T* const end = x + tile->size;
    T* const least = static_cast<T*>(tile->totals[0]);
    T* const most = static_cast<T*>(tile->totals[1]);
    CellCursor cursor = tile->cursor;
    std::int64_t skipped = 0;

    for (; cursor.is_per_lane() && x < end; x += kBatch, cursor.advance(kBatch)) {
      for (int lane = 0; lane < kBatch; lane += V::kWidth) {
        const V value = finite_or_nan<V>(x + lane, skipped);
        min(value, V::load(least + cursor.cell + lane)).store(least + cursor.cell + lane);
        max(value, V::load(most + cursor.cell + lane)).store(most + cursor.cell + lane);
      }
    }
    while (x < end) {
      const T* const stop = end - x < cursor.left ? end : x + cursor.left;
      V low(least[cursor.cell]);
      V high(most[cursor.cell]);
      for (; stop - x >= V::kWidth; x += V::kWidth) {
        const V value = finite_or_nan<V>(x, skipped);
        low = min(value, low);
        high = max(value, high);
      }
      if constexpr (V::kWidth > 1) {
        if (x < stop) add_rest(tile->inputs[0], end, x, stop, low, high, skipped);
      }
      least[cursor.cell] = lowest_lane(low);
      most[cursor.cell] = highest_lane(high);
      x = stop;
      cursor.left = cursor.run;
      cursor.advance(1);
    }
    tile->counts[0] += skipped;
  }

  template <class V>
  FAKEQUANT_FORMULA static V finite_or_nan(const T* from, std::int64_t& skipped,
                                           std::uint32_t lanes = ~std::uint32_t{0}) noexcept {
    const V value = nan_unless_finite(V::load(from));
    skipped += count_bits(bitset(is_nan(value)) & lanes);
    return value;
  }

  /// Fewer values than lanes, from a load that stays within the tile.
  template <class V>
  FAKEQUANT_FORMULA static void add_rest(const T* begin, const T* end, const T* x, const T* stop,
                                         V& low, V& high, std::int64_t& skipped) noexcept {
    const T* const from = end - x >= V::kWidth ? x : std::max(begin, end - V::kWidth);
    const std::uint32_t lanes = ((std::uint32_t{1} << (stop - x)) - 1) << (x - from);
    const V value =
        select(V::Mask::from_bitset(lanes), finite_or_nan<V>(from, skipped, lanes), quiet_nan<V>());
    low = min(value, low);
    high = max(value, high);
  }
};

template <class T>
Job<T> extremes_job(const Layout& x, const Executor& executor) {
  Job<T> job;
  job.kernel = entry<ExtremesLoop<T>, const void*, const Tile<T>*>();
  job.executor = &executor;
  job.inputs[job.input_count++] = &x;
  return job;
}

/// Works on whole registers, so all four arrays need room for 32 more. It can work in place.
struct FitScales {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const RangeToScale* shared, const float* least,
                                    const float* most, std::int64_t count, float* scale,
                                    float* zero_point) noexcept {
    using V = typename Isa::template Lanes<float, 8>;
    const RangeToScale rule = *shared;
    for (std::int64_t i = 0; i < count; i += V::kWidth) {
      const ScaleAndZero<V> fitted = rule(V::load(least + i), V::load(most + i));
      fitted.scale.store(scale + i);
      fitted.zero_point.store(zero_point + i);
    }
  }
};

/// The outputs come from an arena, and so do inputs that are floats.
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

/// Scales and zero points in an arena.
struct Fitted {
  float* scale;
  float* zero_point;
  float tensor_scale;
};

/// From the ranges of all the groups of a tensor.
template <class T>
Fitted fit_scheme(const Scheme& scheme, const T* least, const T* most, std::int64_t groups,
                  Arena& arena) {
  RangeToScale rule(scheme);
  Fitted fitted{arena.take<float>(groups), arena.take<float>(groups), 1};
  if (scheme.scale_rule == ScaleRule::nvfp4) {
    using V = One<T>;
    V abs_max(0);
    for (std::int64_t i = 0; i < groups; ++i)
      abs_max = max(max(V(0) - V(least[i]), V(most[i])), abs_max);
    fitted.tensor_scale = rule.fit_tensor_scale(range_end(abs_max.value));
  }
  fit_scales(rule, least, most, groups, fitted.scale, fitted.zero_point);
  return fitted;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
