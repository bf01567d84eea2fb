// Measuring groups and mapping them while they are still in the cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <type_traits>

#include "fakequant/kernels/extremes.hpp"
#include "fakequant/kernels/fit.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// How many elements to take at a time: whole slabs and whole batches. 0 if no such piece is small.
inline std::int64_t fused_piece(const Plan& plan) {
  if (plan.size == 0 || plan.elements.outer().groups == 1) return 0;
  const std::int64_t unit = std::lcm(plan.slab_size(), std::int64_t{kBatch});
  return unit > 256 * kTile ? 0 : unit * divide_up(kCachedPiece, unit);
}

/// The values as T, in `room` if they have to be converted.
template <class T>
const T* as_compute_type(const float* values, std::int64_t count, T* room) {
  if constexpr (std::is_same_v<T, float>) return values;
  std::copy_n(values, count, room);
  return room;
}

/// The job whose formula and kernels take over for a piece in which a level may come near
/// `largest`.
template <class T>
struct Saturating {
  const Job<T>* job = nullptr;
  const LevelMap<T>* levels = nullptr;
  double largest = 0;

  const Job<T>& choose(const Job<T>& usual, const float* scales, std::int64_t count) const {
    return job != nullptr && levels->may_overflow(largest_of(scales, count), largest) ? *job
                                                                                      : usual;
  }
};

/// Runs `job` with the scales and zero points of its input 0 as parameters 0 and 1.
/// If `kept` has arrays, they receive those parameters, in the order of traversal.
template <class T>
void run_fused(const Plan& plan, const Job<T>& job, const Saturating<T>& saturating,
               const RangeToScale& rule, const Fitted& kept) {
  const std::int64_t size = fused_piece(plan);
  const std::int64_t capacity = GroupRange(plan, 0, size).count;
  const std::int64_t pieces_in_chunk = divide_up(chunk_size(plan, false), size);
  const Plan measuring_plan = plan.with_short_runs();
  Job<T> measuring = extremes_job<T>(*job.inputs[0], *job.executor);
  measuring.later_output = job.output;

  const auto run_chunks = [&](std::int64_t first, std::int64_t last) {
    Arena arena;
    Totals<Bounding<T>> ranges(2, capacity, arena);
    auto* scale = arena.take<float>(capacity);
    auto* zero_point = arena.take<float>(capacity);
    Job<T> mapping = job;
    mapping.param_count = 2;
    mapping.params[0] = mapping.params[1] = {nullptr, false};
    Worker<T, Bounding<T>> measurer(measuring_plan, measuring, arena);
    Worker<T, Summing> mapper(plan, mapping, arena);

    const std::int64_t stop = std::min(plan.size, last * pieces_in_chunk * size);
    for (std::int64_t piece = first * pieces_in_chunk; piece * size < stop; ++piece) {
      const std::int64_t begin = piece * size;
      const std::int64_t end = std::min(stop, begin + size);
      ranges.first_group = piece * capacity;
      const std::int64_t groups = std::min(capacity, plan.groups - ranges.first_group);
      ranges.clear(groups);
      measurer.run(begin, end, ranges);
      fit_scales(rule, ranges.arrays[0], ranges.arrays[1], groups, scale, zero_point);
      mapping.params[0].values = as_compute_type(scale, groups, ranges.arrays[0]);
      mapping.params[1].values = as_compute_type(zero_point, groups, ranges.arrays[1]);
      const Job<T>& chosen = saturating.choose(job, scale, groups);
      mapping.formula = chosen.formula;
      mapping.kernel = chosen.kernel;
      mapping.short_run_kernel = chosen.short_run_kernel;
      mapper.run(begin, end, {}, ranges.first_group);
      if (kept.scale == nullptr) continue;
      std::copy_n(scale, groups, kept.scale + ranges.first_group);
      std::copy_n(zero_point, groups, kept.zero_point + ranges.first_group);
    }
  };
  run_tasks(*job.executor, divide_up(plan.size, pieces_in_chunk * size), Task(run_chunks));
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
