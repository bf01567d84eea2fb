// Running a job over a whole tensor, on the caller's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

#include "fakequant/kernels/worker.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Runs work items 0 to count - 1, each in the standard floating-point mode. If one runs out of
/// memory, the exception is thrown from here, since a pool's thread would end the program for it.
FAKEQUANT_NOINLINE inline void run_tasks(const Executor& executor, std::int64_t count, Task work) {
  std::exception_ptr error;
  [[maybe_unused]] std::atomic<bool> failed{false};
  const auto guarded = [&](std::int64_t first, std::int64_t last) {
    const StandardFloats floats;
#if FAKEQUANT_HAS_EXCEPTIONS
    try {
      work(first, last);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
#else
    work(first, last);
#endif
  };
  executor.run(count, Task(guarded));
  if (error) std::rethrow_exception(error);
}

inline constexpr std::int64_t kLeastChunk = 64 * kTile;
inline constexpr std::int64_t kMostChunks = 256;

/// The size of a chunk, the unit of work and of summation. It depends on the plan alone.
inline std::int64_t chunk_size(const Plan& plan, bool has_totals) {
  std::int64_t size = std::max(kLeastChunk, plan.size / kMostChunks + 1);
  // A chunk has its own totals for each group that it may meet: keep that a small part of its work.
  if (has_totals) size = std::max({size, 64 * plan.outer_block_groups(), 256 * plan.period});
  return divide_up(size, kTile) * kTile;
}

/// The groups that positions [begin, end) may belong to.
struct GroupRange {
  std::int64_t first;
  std::int64_t count;

  GroupRange(const Plan& plan, std::int64_t begin, std::int64_t end)
      : first(begin / plan.outer_block_size() * plan.outer_block_groups()),
        count(divide_up(end, plan.outer_block_size()) * plan.outer_block_groups() - first) {}
};

template <class T>
Counts run_in_chunks(const Plan& plan, const Job<T>& job, const Totals& totals, std::int64_t size,
                     Arena& arena) {
  const std::int64_t chunks = divide_up(plan.size, size);
  const auto end_of = [&](std::int64_t chunk) { return std::min(plan.size, (chunk + 1) * size); };
  const auto groups_of = [&](std::int64_t chunk) {
    return GroupRange(plan, chunk * size, end_of(chunk));
  };

  // Chunks that share no group need no totals of their own.
  const int shared = size % plan.outer_block_size() == 0 ? 0 : totals.count;
  // Clearing a chunk's totals may run a batch over their end.
  std::int64_t offsets[kMostChunks + 1] = {};
  for (std::int64_t chunk = 0; shared > 0 && chunk < chunks; ++chunk) {
    offsets[chunk + 1] = offsets[chunk] + groups_of(chunk).count + kBatch;
  }
  const Totals partial(totals.kind, shared, offsets[chunks], arena);

  std::atomic<std::int64_t> counts[kMaxOperands] = {};
  const auto run_chunks = [&](std::int64_t first, std::int64_t last) {
    Arena own_arena;
    Worker<T> worker(plan, job, own_arena);
    for (std::int64_t chunk = first; chunk < last; ++chunk) {
      const GroupRange groups = groups_of(chunk);
      Totals own = partial;
      own.first_group = groups.first;
      for (int k = 0; k < own.count; ++k) own.arrays[k] = partial.at(k, offsets[chunk]);
      own.clear(groups.count);
      worker.run(chunk * size, end_of(chunk), shared > 0 ? own : totals);
    }
    for (int k = 0; k < kMaxOperands; ++k) counts[k] += worker.counts().values[k];
  };
  run_tasks(*job.executor, chunks, Task(run_chunks));

  for (int k = 0; k < shared; ++k) {
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
      const GroupRange groups = groups_of(chunk);
      totals.kind->combine(k, totals.at(k, groups.first), partial.at(k, offsets[chunk]),
                           groups.count, 1, 0);
    }
  }
  Counts result;
  for (int k = 0; k < kMaxOperands; ++k) result.values[k] = counts[k];
  return result;
}

/// Fills `totals`, in the order of traversal.
template <class T>
FAKEQUANT_NOINLINE Counts run_job(const Plan& plan, const Job<T>& job, const Totals& totals,
                                  Arena& arena) {
  if (totals.count > 0) totals.clear(plan.groups);
  if (plan.size == 0) return {};
  if (plan.size > kLeastChunk &&
      (!job.executor->is_serial() || (totals.count > 0 && totals.kind->order_matters))) {
    const std::int64_t size = chunk_size(plan, totals.count > 0);
    if (size < plan.size) return run_in_chunks(plan, job, totals, size, arena);
  }
  Arena own_arena;
  Worker<T> worker(plan, job, own_arena);
  worker.run(0, plan.size, totals);
  return worker.counts();
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
