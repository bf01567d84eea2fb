// The groups that a search works on at one time, and the loop that scores parameters on them.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "fakequant/formulas/search_pass.hpp"
#include "fakequant/kernels/dispatch.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

inline constexpr int kSearchLanes = GroupColumns::kStride;

using BatchLanes = LaneValues<kSearchLanes>;
using BatchParams = LaneGroups<kSearchLanes>;
using BatchSums = LaneSums<kSearchLanes>;

template <class Variant>
struct ErrorLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const GroupErrors* shared, GroupColumns columns, int lanes,
                                    const BatchParams* params, BatchSums* sums) noexcept {
    using V = typename Isa::template Lanes<float, Variant::kPlain ? 16 : 8>;
    for (int g = 0; g < lanes; g += V::kWidth) {
      const GroupColumns own{columns.values + g, columns.weights + g, columns.size};
      sums->set(g, shared->sums<Variant>(own, params->at<V>(g)));
    }
  }
};

using ErrorKernel = Entry<const GroupErrors*, GroupColumns, int, const BatchParams*, BatchSums*>;

template <class Isa, class... Variants>
ErrorKernel error_kernel_among(int key, VariantList<Variants...> /*variants*/) {
  ErrorKernel kernel = &Isa::template enter<ErrorLoop<General>>;
  ((key == Variants::kKey ? void(kernel = &Isa::template enter<ErrorLoop<Variants>>) : void()),
   ...);
  return kernel;
}

/// It is a template so that only the files that may search compile the kernels.
template <class Vector = SimdIsa>
ErrorKernel error_kernel(int key) {
  if constexpr (!std::is_same_v<Vector, ScalarIsa>) {
    const auto choose = [=](auto isa) {
      return error_kernel_among<decltype(isa)>(key, HotSchemes<AnyTile>());
    };
    if (use_simd()) return with_widest(choose);
  }
  return &ScalarIsa::enter<ErrorLoop<General>>;
}

/// Up to 32 groups side by side, which are whole nests; or one long group that is folded, so that
/// its elements fill the lanes in turn and each lane has its parameters.
struct SearchBatch {
  static constexpr int kLanes = kSearchLanes;

  const GroupErrors* errors;
  ErrorKernel kernel;
  float* values;   // NaN for what is missing
  float* weights;  // the importances, if it has any
  std::int64_t rows;
  int lanes;
  bool is_folded;
  bool has_importance;

  /// Clears each value that is not finite, and its weight. It scales each group's weights to at
  /// most 1, or makes them all 1 if none is positive. It finds what they were divided by, and the
  /// extremes of the values.
  template <class V>
  FAKEQUANT_FORMULA void weigh(Range<BatchLanes>& ends, BatchLanes& heaviest) const noexcept {
    const std::int64_t end = rows * kSearchLanes;
    for (int g = 0; g < lanes; g += V::kWidth) {
      Range<V> own{infinity<V>(), negative_infinity<V>()};
      V most(has_importance ? 0 : 1);
      for (std::int64_t at = g; at < end; at += kSearchLanes) {
        const V value = nan_unless_finite(V::load(values + at));
        own = {min(value, own.low), max(value, own.high)};
        if (has_importance) most = max(most, keep(value <= infinity<V>(), V::load(weights + at)));
      }
      ends.low.set(g, own.low);
      ends.high.set(g, own.high);
      heaviest.set(g, most);
    }
    if (is_folded) {
      share_extreme<false>(ends.low);
      share_extreme<true>(ends.high);
      share_extreme<true>(heaviest);
    }
    for (int g = 0; g < lanes; g += V::kWidth) {
      const V most = heaviest.at<V>(g);
      const V inverse = V(1) / most;
      for (std::int64_t at = g; at < end; at += kSearchLanes) {
        const V value = nan_unless_finite(V::load(values + at));
        const auto finite = value <= infinity<V>();
        V weight(1);
        if (has_importance)
          weight = select(most >= V(FLT_MIN), V::load(weights + at) * inverse, weight);
        keep(finite, value).store(values + at);
        keep(finite, weight).store(weights + at);
      }
    }
  }

  FAKEQUANT_INLINE void score(const BatchParams& params, BatchSums& sums) const noexcept {
    if (is_folded) return score_folded(params, sums);
    kernel(errors, {values, weights, static_cast<int>(rows)}, lanes, &params, &sums);
  }

  template <class Use>
  FAKEQUANT_INLINE void for_each_nest(int together, const Use& use) const noexcept {
    for (int first = 0; first < lanes; first += together) use(first);
  }
  template <class Use>
  FAKEQUANT_INLINE static void for_each_held(int first, int count, const Use& use) noexcept {
    for (int lane = first; lane < first + count; ++lane) use(lane);
  }
  FAKEQUANT_INLINE static float read(const BatchLanes& each, int lane) noexcept {
    return each.values[lane];
  }

 private:
  template <bool Highest>
  FAKEQUANT_NOINLINE static void share_extreme(BatchLanes& all) noexcept {
    using V = One<float>;
    V extreme(all.values[0]);
    for (const float own : all.values)
      extreme = Highest ? max(extreme, V(own)) : min(extreme, V(own));
    std::fill_n(all.values, kSearchLanes, extreme.value);
  }

  /// Floats add up only a few rows at a time, and doubles the rest.
  FAKEQUANT_LAZY FAKEQUANT_NOINLINE void score_folded(const BatchParams& params,
                                                      BatchSums& sums) const noexcept {
    using D = One<double>;
    D totals[BatchSums::kCount] = {};
    for (std::int64_t row = 0; row < rows; row += kFoldedRows) {
      const std::int64_t at = row * kSearchLanes;
      const auto size = static_cast<int>(std::min(kFoldedRows, rows - row));
      kernel(errors, {values + at, weights + at, size}, lanes, &params, &sums);
      for (int g = 0; g < kSearchLanes; ++g) {
        for (int k = 0; k < BatchSums::kCount; ++k)
          totals[k] = totals[k] + D(sums.each[k].values[g]);
      }
    }
    for (int k = 0; k < BatchSums::kCount; ++k)
      std::fill_n(sums.each[k].values, kSearchLanes, One<float>(totals[k].value).value);
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
