// Measuring groups and mapping them while they are still in the cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <type_traits>

#include "fakequant/kernels/extremes.hpp"
#include "fakequant/kernels/values.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// How many elements to measure and then map at a time. They must be whole groups and whole
/// batches; if that many would not stay in the cache, this is 0.
inline std::int64_t fused_chunk_size(const Plan& plan) {
  if (plan.size == 0 || plan.elements.outer().groups == 1) return 0;
  const std::int64_t unit = std::lcm(plan.outer_block_size(), std::int64_t{kBatch});
  return unit > 256 * kTile ? 0 : unit * divide_up(kMostCached, unit);
}

/// The values as T, in `room` if they have to be converted.
template <class T>
const T* as_compute_type(const float* values, std::int64_t count, T* room) {
  if constexpr (std::is_same_v<T, float>) return values;
  std::copy_n(values, count, room);
  return room;
}

/// The job that takes over wherever a level may come near `largest`.
template <class T>
struct Saturating {
  const Job<T>* job = nullptr;
  const LevelMap<T>* levels = nullptr;
  double largest = 0;

  const Job<T>& choose(const Job<T>& usual, const Group<const float*>& groups,
                       std::int64_t count) const {
    if (job == nullptr) return usual;
    return levels->may_overflow(largest_parameter(*levels, groups, count), largest) ? *job : usual;
  }
};

/// Runs a job whose two parameters become the scales and zero points that fit its first input.
/// If `kept` has arrays, they receive those, in the order of traversal.
template <class T>
void run_fused(const Plan& plan, const Job<T>& job, const Saturating<T>& saturating,
               const RangeToScale& rule, const Fitted& kept) {
  const std::int64_t size = fused_chunk_size(plan);
  const std::int64_t capacity = GroupRange(plan, 0, size).count;
  const std::int64_t chunks_in_task = divide_up(chunk_size(plan, false), size);
  const Plan measuring_plan = plan.with_short_runs();
  Job<T> measuring = extremes_job<T>(*job.inputs[0], *job.executor);
  measuring.later_output = job.outputs[0].tensor;

  const auto run_task = [&](std::int64_t first, std::int64_t last) {
    Arena arena;
    Totals ranges(&TotalsOf<T, false>::kKind, 2, capacity, arena);
    T* const least = static_cast<T*>(ranges.arrays[0]);
    T* const most = static_cast<T*>(ranges.arrays[1]);
    auto* scale = arena.take<float>(capacity);
    auto* zero_point = arena.take<float>(capacity);
    Job<T> mapping = job;
    Worker<T> measurer(measuring_plan, measuring, arena);
    Worker<T> mapper(plan, mapping, arena);

    const std::int64_t stop = std::min(plan.size, last * chunks_in_task * size);
    for (std::int64_t chunk = first * chunks_in_task; chunk * size < stop; ++chunk) {
      const std::int64_t begin = chunk * size;
      const std::int64_t end = std::min(stop, begin + size);
      ranges.first_group = chunk * capacity;
      const std::int64_t groups = std::min(capacity, plan.groups - ranges.first_group);
      ranges.clear(groups);
      measurer.run(begin, end, ranges);
      fit_scales(rule, least, most, groups, scale, zero_point);
      mapping.params[0].values = as_compute_type(scale, groups, least);
      mapping.params[1].values = as_compute_type(zero_point, groups, most);
      const Job<T>& chosen = saturating.choose(job, {scale, zero_point}, groups);
      mapping.formula = chosen.formula;
      mapping.kernel = chosen.kernel;
      mapping.short_run_kernel = chosen.short_run_kernel;
      mapping.converting_kernel = chosen.converting_kernel;
      mapper.run(begin, end, Totals(), ranges.first_group, stop);
      if (kept.scale == nullptr) continue;
      std::copy_n(scale, groups, kept.scale + ranges.first_group);
      std::copy_n(zero_point, groups, kept.zero_point + ranges.first_group);
    }
  };
  run_tasks(*job.executor, divide_up(plan.size, chunks_in_task * size), Task(run_task));
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
