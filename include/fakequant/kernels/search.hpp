// Running the scale search over a tensor whose groups lie along its rows.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "fakequant/formulas/search.hpp"
#include "fakequant/kernels/run.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

struct SearchRules {
  RangeToScale plain;
  ScaleSearch search;
  std::optional<NestStore> nest;

  explicit SearchRules(const Scheme& scheme) : plain(scheme), search(scheme) {
    if (scheme.nested) nest.emplace(scheme, *scheme.nested);
  }
};

/// Up to 32 groups, which are whole nests. Their values come in as columns, with NaN for what is
/// missing, and their parameters go out.
struct SearchBatch {
  static constexpr int kGroups = GroupColumns::kStride;

  float* values;
  float* weights;
  int size;  // of a group
  int groups;
  float scale[kGroups];
  float zero_point[kGroups];
};

template <class Variant>
struct SearchLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const SearchRules* shared, SearchBatch* batch) noexcept {
    using V = typename Isa::template Lanes<float, 16>;
    const SearchRules rules = *shared;
    Arrays plain;
    Arrays wanted;
    Arrays outer = {};
    float units[SearchBatch::kGroups];
    const auto& [fit, store] = rules.plain;
    for (int g = 0; g < batch->groups; g += V::kWidth) {
      const Range<V> ends = weigh<V>(*batch, g);
      Group<V> start = rules.plain(ends.low, ends.high);
      plain.set(g, start);
      const auto [low, high] = fit.range(ends.low, ends.high);
      const V limit = fit.limit(fit.fits_offset() ? V(0) : start.zero_point);
      const V scale = fit.scale(low, high);
      start.scale = with_sign_of(clamp(magnitude(scale), V(4 * FLT_MIN), limit), scale);
      if (fit.fits_offset()) start.zero_point = fit.offset(low, start.scale);
      start.scale.store(units + g);
      const Group<V> best = rules.search.template refine<Variant>(columns(*batch, g), start);
      const V offset = store.nearest(best.zero_point);
      wanted.set(g, Group<V>{store.limited(store(keep(low < high, best.scale), low == high), limit),
                             !fit.fits_offset() ? start.zero_point
                             : fit.holds_zero() ? min(offset, V(0))
                                                : offset});
    }
    if (rules.nest) find_outer(*rules.nest, wanted, batch->groups, outer);

    // The last choice is among parameters as they are stored: the plain ones, and the best with,
    // if they are nested, the codes next to theirs.
    const int neighbours = !rules.nest ? 1 : fit.fits_offset() ? 9 : 3;
    for (int g = 0; g < batch->groups; g += V::kWidth) {
      Group<V> best{V(0), V(0)};
      V least = infinity<V>();
      for (int k = -1; k < neighbours; ++k) {
        Group<V> group = (k < 0 ? plain : wanted).template at<V>(g);
        if (rules.nest) {
          constexpr float kFurther[] = {0, -1, 1};
          const Group<V> above = outer.template at<V>(g);
          const int own = std::max(k, 0);
          group.scale = (*rules.nest)(group.scale, above.scale, kFurther[own % 3]);
          if (fit.fits_offset())
            group.zero_point = (*rules.nest)(group.zero_point, above.zero_point, kFurther[own / 3]);
        }
        const V error =
            rules.search.template error<Variant>(columns(*batch, g), group, V::load(units + g));
        if (k < 0) best = group;
        const auto better = error < least;
        least = select(better, error, least);
        best = {select(better, group.scale, best.scale),
                select(better, group.zero_point, best.zero_point)};
      }
      best.scale.store(batch->scale + g);
      best.zero_point.store(batch->zero_point + g);
    }
  }

 private:
  struct Arrays {
    float scale[SearchBatch::kGroups];
    float zero_point[SearchBatch::kGroups];

    template <class V>
    FAKEQUANT_FORMULA Group<V> at(int g) const noexcept {
      return {V::load(scale + g), V::load(zero_point + g)};
    }
    template <class V>
    FAKEQUANT_FORMULA void set(int g, const Group<V>& group) noexcept {
      group.scale.store(scale + g);
      group.zero_point.store(zero_point + g);
    }
  };

  FAKEQUANT_FORMULA static GroupColumns columns(const SearchBatch& batch, int g) noexcept {
    return {batch.values + g, batch.weights + g, batch.size};
  }

  /// Gives each finite value the weight 1 and clears the others. It returns their extremes.
  template <class V>
  FAKEQUANT_FORMULA static Range<V> weigh(const SearchBatch& batch, int g) noexcept {
    Range<V> ends{infinity<V>(), negative_infinity<V>()};
    for (int at = g; at < batch.size * SearchBatch::kGroups; at += SearchBatch::kGroups) {
      const V value = nan_unless_finite(V::load(batch.values + at));
      const auto finite = value <= infinity<V>();
      ends = {min(value, ends.low), max(value, ends.high)};
      keep(finite, value).store(batch.values + at);
      keep(finite, V(1)).store(batch.weights + at);
    }
    return ends;
  }

  FAKEQUANT_FORMULA static void find_outer(const NestStore& nest, const Arrays& wanted, int groups,
                                           Arrays& outer) noexcept {
    for (int g = 0; g < groups; g += nest.groups()) {
      std::fill_n(outer.scale + g, nest.groups(), nest.outer(wanted.scale + g));
      std::fill_n(outer.zero_point + g, nest.groups(), nest.outer(wanted.zero_point + g));
    }
  }
};

/// It is a template so that only the files that may search compile the kernels.
template <class Isa = SimdIsa>
Entry<const SearchRules*, SearchBatch*> search_kernel(int plain_variant) {
  if constexpr (!std::is_same_v<Isa, ScalarIsa>) {
    if (use_simd() && plain_variant == PlainInteger<>::kKey)
      return &Isa::template enter<SearchLoop<PlainInteger<>>>;
    if (use_simd() && plain_variant == PlainOffset::kKey)
      return &Isa::template enter<SearchLoop<PlainOffset>>;
    if (use_simd() && plain_variant == PlainCodebook::kKey)
      return &Isa::template enter<SearchLoop<PlainCodebook>>;
  }
  return entry<SearchLoop<General>, const SearchRules*, SearchBatch*>();
}

/// Searches each of the groups of x, and writes their parameters in row-major order.
template <class T>
void search_scales(const Scheme& scheme, const Layout& x, const Executor& executor,
                   const Fitted& fitted) {
  if (x.size() == 0) return;
  constexpr int kStride = SearchBatch::kGroups;
  const SearchRules rules(scheme);
  const auto kernel = search_kernel(rules.search.plain_variant());
  const std::int64_t length = x.shape[x.shape.rank() - 1];
  const std::int64_t size = scheme.granularity.block[0];
  const std::int64_t in_row = divide_up(length, size);
  const std::int64_t groups = x.size() / length * in_row;
  const int in_batch = rules.nest ? kStride - kStride % rules.nest->groups() : kStride;
  const auto start_of = [&](std::int64_t g) { return g / in_row * length + g % in_row * size; };

  // A task is so many batches that handing it to a thread costs little.
  const std::int64_t in_task = in_batch * divide_up(16 * kTile, in_batch * size);
  const auto run_task = [&](std::int64_t first, std::int64_t last) {
    Arena arena;
    Operand<T> input;
    input.open(x, index_order(x.shape.rank()), kStride * size);
    SearchBatch batch{arena.take<float>(kStride * size),
                      arena.take<float>(kStride * size),
                      static_cast<int>(size),
                      0,
                      {},
                      {}};
    const std::int64_t stop = std::min(groups, last * in_task);
    for (std::int64_t g = first * in_task; g < stop; g += in_batch) {
      batch.groups = static_cast<int>(std::min<std::int64_t>(in_batch, stop - g));
      const T* from = input.read(start_of(g), start_of(g + batch.groups) - start_of(g), arena);
      if (batch.groups < kStride || length % size != 0)
        std::fill_n(batch.values, kStride * size, quiet_nan<One<float>>().value);
      for (std::int64_t k = 0, column = g % in_row * size; k < batch.groups; ++k) {
        const std::int64_t count = std::min(size, length - column);
        for (std::int64_t i = 0; i < count; ++i) batch.values[i * kStride + k] = range_end(*from++);
        column = column + count == length ? 0 : column + count;
      }
      kernel(&rules, &batch);
      std::copy_n(batch.scale, batch.groups, fitted.scale + g);
      std::copy_n(batch.zero_point, batch.groups, fitted.zero_point + g);
    }
  };
  run_tasks(executor, divide_up(groups, in_task), Task(run_task));
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
