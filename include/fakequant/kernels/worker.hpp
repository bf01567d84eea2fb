// The main loop: one thread runs a kernel on tile after tile, and gathers what it adds up.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/kernels/totals.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T>
class Worker {
 public:
  Worker(const Plan& plan, const Job<T>& job, Arena& arena)
      : plan_(plan), job_(job), arena_(arena), tiles_(plan, job, arena) {}

  const Counts& counts() const { return tiles_.counts; }

  /// Adds to `totals`. The other arguments are those of `TileIterator::seek`.
  FAKEQUANT_NOINLINE void run(std::int64_t begin, std::int64_t end, const Totals& totals,
                              std::int64_t first_param = 0, std::int64_t stop = 0) {
    const std::int64_t ring_length = tiles_.ring() + kBatch;
    const bool has_ring = tiles_.ring() > 0 && totals.count > 0;
    if (has_ring) clear(ring_, totals, ring_length, ring_length);
    for (tiles_.seek(begin, end, first_param, stop); tiles_.next();) {
      const TileCells& source = tiles_.cells();
      const bool staged = source.kind == TileCells::staged && totals.count > 0;
      if (staged)
        clear(staged_, totals, tiles_.staged_capacity(),
              std::max<std::int64_t>(source.count, kBatch));
      for (int k = 0; k < totals.count; ++k) {
        tiles_.tile.totals[k] = source.kind == TileCells::direct
                                    ? totals.at(k, source.group)
                                    : (staged ? staged_ : ring_).arrays[k];
      }
      tiles_.tile.sums = totals.count;
      tiles_.kernel(job_.formula, &tiles_.tile);
      for (int k = 0; job_.add_terms != nullptr && k < totals.count; ++k)
        job_.add_terms(&tiles_.tile, k);
      if (job_.watch != nullptr) job_.watch(job_.watcher, tiles_.tile);
      if (staged) totals.collect(staged_, *source.map, source.first, source.count);
    }
    if (has_ring) {
      ring_.fold(ring_length, plan_.period);
      totals.collect(ring_, plan_.cells, 0, plan_.period);
    }
  }

 private:
  FAKEQUANT_NOINLINE void clear(Totals& cells, const Totals& like, std::int64_t capacity,
                                std::int64_t length) {
    if (cells.count == 0) cells = Totals(like.kind, like.count, capacity, arena_);
    cells.clear(length);
  }

  const Plan& plan_;
  const Job<T>& job_;
  Arena& arena_;
  TileIterator<T> tiles_;
  Totals ring_;
  Totals staged_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
