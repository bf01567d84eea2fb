// Where each tile of a traversal ends, and which groups it has.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/kernels/tile.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Which groups the cells of one tile belong to.
struct TileCells {
  enum Kind {
    direct,  // each is a group, counting from `group`
    ring,    // they repeat with the plan's period
    staged,  // they are positions [first, first + count) of `map`, and must be looked up
  };
  Kind kind;
  std::int64_t group;
  const GroupMap* map;
  std::int64_t first;
  std::int64_t count;
};

class TileCutter {
 public:
  const std::int64_t ring;  // how many cells wrap around, or 0
  // The present tile, as positions of the traversal.
  std::int64_t first = 0;
  std::int64_t count = 0;
  CellCursor cursor;
  TileCells cells;

  explicit TileCutter(const Plan& plan) : ring(plan.period > 0 ? plan.ring() : 0), plan_(plan) {}

  /// If no operand goes through a buffer, only the number of its cells limits a tile.
  void allow_long_tiles(bool is_in_place) {
    is_in_place_ = is_in_place;
    longest_ = kTile;
    if (!is_in_place) return;
    if (plan_.run > 1) longest_ = std::min<std::int64_t>(plan_.run, kBatch) * (kTile - 1);
    if (ring > 0) longest_ = std::int64_t{1} << 30;  // a tile counts in 32 bits
  }

  /// Tiles that end with an operand's dense rows can use those where they lie.
  void end_with_rows(std::int64_t length) {
    if (length % kBatch == 0 && length >= kTile / 4 && length != plan_.size) row_ = length;
  }

  void seek(std::int64_t begin, std::int64_t end) {
    first = begin;
    count = 0;
    end_ = end;
  }

  /// Makes the next tile start where the present one does.
  void rewind() { count = 0; }

  /// Moves past the present tile, and tells whether there is more to cut.
  bool advance() { return (first += count) < end_; }

  /// Returns whether the tile is for a kernel of short runs, if it `may_be`.
  bool cut(bool may_be) {
    if (end_ - first < kBatch) {
      cut_short_batch();
      return false;
    }
    if (may_be && cut_short_runs()) return true;
    cut_whole_batches();
    return false;
  }

 private:
  void cut_short_batch() {
    count = end_ - first;
    cursor = {1, 0, 0, INT64_MAX};
    cells = {TileCells::staged, 0, &plan_.elements, first, count};
  }

  /// Takes part of one row of short runs. It stops three cells before the row's end, because the
  /// kernel reads four parameters at a time.
  bool cut_short_runs() {
    const std::int64_t run = plan_.cells.inner().block;
    if (run < kLeastShortRun || run >= kBatch || ring > 0) return false;
    const GroupMap::Segment row = plan_.cells.segment_at(first);
    const std::int64_t longest = is_in_place_ ? run * (kTile - 1) : kTile;
    count = std::min({row.length - 3 * run, end_ - first, longest}) / kBatch * kBatch;
    if (count < kTile / 4) return false;
    cursor = {run, 0, run - row.phase, INT64_MAX};
    cells = {TileCells::direct, row.group, nullptr, 0, 0};
    return true;
  }

  void cut_whole_batches() {
    const std::int64_t run = plan_.run;
    const std::int64_t cell = first < run ? 0 : first / run;
    count = std::min(longest_, end_ - first) / kBatch * kBatch;
    if (row_ > 0) count = std::min(count, row_ - first % row_);
    cursor = {run, 0, run == 1 ? 0 : (cell + 1) * run - first, INT64_MAX};
    if (ring > 0) {
      cursor.cell = cell % ring;
      cursor.ring = ring;
      cells.kind = TileCells::ring;
    } else {
      const GroupMap::Axis& inner = plan_.cells.inner();
      const GroupMap::Segment row = plan_.cells.segment_at(cell);
      if (run == 1 && inner.block == 1 && inner.extent >= 8 * kBatch) {
        // Only the batch in which a long row ends needs its parameters staged.
        count = std::clamp<std::int64_t>(row.length / kBatch * kBatch, kBatch, count);
      }
      const bool in_row = inner.block == 1 && (cell + row.length) * run >= first + count;
      cells = {in_row ? TileCells::direct : TileCells::staged, row.group, &plan_.cells, cell,
               in_row ? 0 : (first + count - 1) / run - cell + 1};
    }
  }

  const Plan& plan_;
  std::int64_t end_ = 0;
  std::int64_t longest_ = kTile;
  std::int64_t row_ = 0;
  bool is_in_place_ = false;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
