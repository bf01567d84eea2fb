// One parameter of a job, as an array with a value for each cell of a tile.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/kernels/spread.hpp"
#include "fakequant/kernels/tile_cutter.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T>
class TileParam {
 public:
  /// A value that all groups share, and a ring, are the same for every tile.
  void open(const ParamOperand<T>& source, const Plan& plan, std::int64_t ring, Arena& arena) {
    source_ = &source;
    staged_ = nullptr;
    if (source.shared) {
      const std::int64_t length = std::max(std::min(kTile, plan.size / plan.run), ring) + kBatch;
      fixed_ = arena.take<T>(length);
      fill(*source.values, length, fixed_);
    } else if (ring > 0) {
      fixed_ = arena.take<T>(ring + kBatch);
      spread(plan.cells, source.values, 0, 0, plan.period, fixed_);
      for (std::int64_t done = plan.period; done < ring + kBatch; done *= 2)
        std::copy_n(fixed_, std::min(done, ring + kBatch - done), fixed_ + done);
    }
  }

  /// The source starts at `first_group`. No staged tile has more cells than the `capacity`.
  const T* read(const TileCutter& cut, std::int64_t first_group, std::int64_t capacity,
                Arena& arena) {
    const TileCells& cells = cut.cells;
    if (source_->shared || cells.kind == TileCells::ring) return fixed_;
    if (cells.kind == TileCells::direct) return source_->values + (cells.group - first_group);
    if (staged_ == nullptr) staged_ = arena.take<T>(capacity);
    spread(*cells.map, source_->values, first_group, cells.first, cells.count, staged_);
    if (cut.count < kBatch) std::fill_n(staged_ + cut.count, kBatch, staged_[0]);
    return staged_;
  }

 private:
  const ParamOperand<T>* source_;  // a fused job moves its values from chunk to chunk
  T* fixed_;
  T* staged_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
