// Cutting part of a traversal into tiles, and bringing each tile's operands into dense arrays.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "fakequant/kernels/operand.hpp"
#include "fakequant/kernels/tile.hpp"
#include "fakequant/kernels/values.hpp"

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

/// Writes each value `times` times until `count` are written, and maybe up to 32 more. The first
/// value is written only `times - phase` times.
struct Repeat {
  template <class Isa, class T>
  FAKEQUANT_FORMULA static void run(const T* values, std::int64_t times, std::int64_t phase,
                                    std::int64_t count, T* to) {
    using V = typename Isa::template Lanes<T, 16>;
    if (times <= V::kWidth) {
      V(*values).store(to);
      for (std::int64_t at = times - phase; at < count; at += times) V(*++values).store(to + at);
      return;
    }
    for (std::int64_t at = 0, end = times - phase; at < count; at = end, end += times) {
      const V value(*values++);
      const std::int64_t stop = std::min(end, count);
      do {
        value.store(to + at);
      } while ((at += V::kWidth) < stop);
    }
  }
};

/// Writes one value `count` times, and maybe up to 32 more.
template <class T>
FAKEQUANT_NOINLINE void fill(T value, std::int64_t count, T* to) {
  wide_entry<T, Repeat, const T*, std::int64_t, std::int64_t, std::int64_t, T*>()(&value, count, 0,
                                                                                  count, to);
}

/// The value of the group of each of the positions [first, first + count).
template <class T>
FAKEQUANT_NOINLINE void spread(const GroupMap& map, const T* values, std::int64_t first_group,
                               std::int64_t first, std::int64_t count, T* to) {
  const std::int64_t block = map.inner().block;
  const auto repeat =
      wide_entry<T, Repeat, const T*, std::int64_t, std::int64_t, std::int64_t, T*>();
  map.for_each_segment(first, count, [&](const GroupMap::Segment& segment) {
    const T* from = values + (segment.group - first_group);
    if (block == 1) {
      std::memcpy(to + segment.done, from, static_cast<std::size_t>(segment.length) * sizeof(T));
    } else {
      repeat(from, block, segment.phase, segment.length, to + segment.done);
    }
  });
}

template <class T>
class TileIterator {
 public:
  Tile<T> tile;
  TileCells cells;
  Kernel<T> kernel;  // the job's one for this tile
  Counts counts;

  FAKEQUANT_NOINLINE TileIterator(const Plan& plan, const Job<T>& job, Arena& arena)
      : plan_(plan), job_(job), arena_(arena), ring_(plan.period > 0 ? plan.ring() : 0) {
    const std::int64_t capacity = std::min(kTile, plan.size);
    bool direct = job.noise == nullptr && job.term_count == 0 && job.non_finite == nullptr;
    for (int k = 0; k < job.term_count; ++k) tile.terms[k] = arena.take<T>(capacity);
    for (int k = 0; k < job.input_count; ++k) {
      inputs_[k].open(*job.inputs[k], plan.order, capacity);
      tile.prefetch[k] = {};
      direct = direct && inputs_[k].is_direct();
    }
    for (int k = 0; k < job.output_count; ++k) {
      if (is_kept(k)) {
        outputs_[k].open(*job.outputs[k].tensor, plan.order, capacity);
      } else {
        tile.outputs[k] = arena.take<T>(capacity);
      }
      tile.stores[k] = is_kept(k) && job.outputs[k].accumulates ? Store::accumulated : Store::plain;
      direct = direct && is_kept(k) && outputs_[k].is_direct();
    }
    if (job.later_output != nullptr) outputs_[0].open(*job.later_output, plan.order, capacity);
    tile.other_prefetch = {};
    tile.is_uncached = plan.size >= kLeastUncached;
    if (tile.is_uncached) choose_streaming();
    all_direct_ = direct;
    // Where tiles end is part of the order of a sum.
    if (!direct && job.term_count == 0 && job.input_count > 0) row_ = inputs_[0].dense_length();
    if (row_ % kBatch != 0 || row_ < kTile / 4 || row_ == plan.size) row_ = 0;
    longest_ = kTile;
    if (direct && plan.run > 1) longest_ = std::min<std::int64_t>(plan.run, kBatch) * (kTile - 1);
    if (direct && ring_ > 0) longest_ = std::int64_t{1} << 30;  // a tile counts in 32 bits
    tile.noise = noise_ = job.noise != nullptr ? arena.take<T>(capacity) : nullptr;
    tile.counts = counts.values;
    for (int k = 0; k < job.param_count; ++k) prepare_param(k);
  }

  ~TileIterator() {
    if (streams_) finish_streaming();
  }

  /// Walks positions [begin, end) next. The job's parameters start at `first_group`. If `stop` is
  /// beyond the end, the walks that follow must go on to there.
  void seek(std::int64_t begin, std::int64_t end, std::int64_t first_group = 0,
            std::int64_t stop = 0) {
    for (int k = 0; k < job_.input_count; ++k) inputs_[k].continue_to(std::max(end, stop));
    for (int k = 0; k < job_.output_count; ++k) outputs_[k].continue_to(std::max(end, stop));
    first_ = begin;
    end_ = end;
    count_ = 0;
    first_group_ = first_group;
    is_measured_ = stop > 0 || job_.non_finite != nullptr;
  }

  /// Stores the last tile's outputs and readies the next tile, if there is one.
  FAKEQUANT_NOINLINE bool next() {
    if (rarely(has_odd_values_)) restore_odd_values();
    for (int k = 0; count_ > 0 && k < job_.output_count; ++k) {
      if (is_kept(k)) outputs_[k].write(first_, count_, job_.outputs[k].codes, arena_);
    }
    first_ += count_;
    if (first_ >= end_) return false;
    kernel = job_.kernel;
    if (end_ - first_ < kBatch) {
      cut_short_batch();
    } else if (job_.short_run_kernel == nullptr || !cut_short_runs()) {
      cut_whole_batches();
    }
    for (int k = 0; k < job_.param_count; ++k) tile.params[k] = param(k);
    for (int k = 0; k < job_.input_count; ++k)
      tile.inputs[k] = inputs_[k].read(first_, count_, arena_);
    if (job_.non_finite != nullptr) look_for_non_finite();
    for (int k = 0; k < job_.output_count; ++k) {
      if (!is_kept(k)) continue;
      tile.outputs[k] = tile.stores[k] == Store::accumulated
                            ? outputs_[k].read(first_, count_, arena_)
                            : outputs_[k].room(first_, count_, arena_);
    }
    if (tile.is_uncached) look_ahead();
    if (noise_ != nullptr) fill_noise(*job_.noise, first_, count_, noise_, tile.other_prefetch);
    tile.mask = job_.mask != nullptr ? job_.mask + first_ / 8 : nullptr;
    return true;
  }

  /// The most cells that a staged tile has.
  std::int64_t staged_capacity() const { return std::min(kTile, plan_.size); }
  std::int64_t ring() const { return ring_; }

 private:
  bool is_kept(int output) const { return job_.outputs[output].tensor != nullptr; }

  /// A tile whose infinities are to be kept is copied, since the output may be the input.
  void look_for_non_finite() {
    std::int64_t found = 0;
    wide_entry<T, NonFiniteLoop, const T*, std::int64_t, std::int64_t*>()(tile.inputs[0], tile.size,
                                                                          &found);
    if (found == 0) return;
    *job_.non_finite += found;
    has_odd_values_ = job_.keeps_infinities;
    if (!has_odd_values_) return;
    if (odd_values_ == nullptr) odd_values_ = arena_.take<T>(std::min(kTile, plan_.size));
    std::memcpy(odd_values_, tile.inputs[0], static_cast<std::size_t>(count_) * sizeof(T));
  }

  FAKEQUANT_COLD void restore_odd_values() {
    for (std::int64_t i = 0; i < count_; ++i) {
      if (!is_finite(odd_values_[i])) std::memcpy(tile.outputs[0] + i, odd_values_ + i, sizeof(T));
    }
    has_odd_values_ = false;
  }

  /// An output that is also read is in the cache already, and gains nothing.
  FAKEQUANT_COLD void choose_streaming() {
    const bool writes = job_.output_count > 0;
    const Layout* output = writes ? job_.outputs[0].tensor : job_.later_output;
    if (output == nullptr || (writes && job_.outputs[0].accumulates) || job_.watch != nullptr)
      return;
    streams_ = outputs_[0].is_direct() && is_worth_streaming<T>(output->data, plan_.size);
    for (int k = 0; k < job_.input_count; ++k)
      streams_ = streams_ && job_.inputs[k]->data != output->data;
    if (streams_) tile.stores[0] = Store::streamed;
  }

  void look_ahead() {
    const std::int64_t ahead = first_ + kMostCached;
    for (int k = 0; k < job_.input_count; ++k) {
      tile.prefetch[k] = inputs_[k].prefetch(ahead);
      if (!streams_ || !inputs_[k].is_direct()) continue;
      // Beside streaming stores a short lead is fastest. If another loop reads the input first, the
      // lead must be a whole tile, and then two streams are faster than one.
      if (!is_measured_) {
        tile.prefetch[k] = inputs_[k].prefetch(first_ + kTile / 2);
      } else if (count_ == kMostCached) {
        tile.prefetch[k] = tile.prefetch[k].in_halves(count_);
      }
    }
    if (streams_) return;
    if (job_.later_output != nullptr) tile.other_prefetch = outputs_[0].prefetch(first_);
    if (job_.output_count == 0 || !is_kept(0)) return;
    tile.other_prefetch = outputs_[0].prefetch(ahead);
    // A batch of 16-bit inputs fills only one cache line, so the second request is for the output.
    if (inputs_[0].bytes() < 4) tile.prefetch[0].lines[1] = tile.other_prefetch.lines[0];
  }

  void prepare_param(int k) {
    const ParamOperand<T>& source = job_.params[k];
    staged_[k] = nullptr;
    if (source.shared) {
      const std::int64_t most = std::min(kTile, plan_.size / plan_.run);
      const std::int64_t length = std::max(most, ring_) + kBatch;
      fixed_[k] = arena_.take<T>(length);
      fill(*source.values, length, fixed_[k]);
    } else if (ring_ > 0) {
      fixed_[k] = arena_.take<T>(ring_ + kBatch);
      spread(plan_.cells, source.values, 0, 0, plan_.period, fixed_[k]);
      for (std::int64_t done = plan_.period; done < ring_ + kBatch; done *= 2) {
        std::copy_n(fixed_[k], std::min(done, ring_ + kBatch - done), fixed_[k] + done);
      }
    }
  }

  void cut_short_batch() {
    count_ = end_ - first_;
    tile.size = kBatch;
    tile.valid = (std::uint32_t{1} << count_) - 1;
    tile.cursor = {1, 0, 0, INT64_MAX};
    cells = {TileCells::staged, 0, &plan_.elements, first_, count_};
  }

  /// Takes part of one row of short runs. It stops three cells before the row's end, because the
  /// kernel reads four parameters at a time.
  bool cut_short_runs() {
    const std::int64_t run = plan_.cells.inner().block;
    if (run < kLeastShortRun || run >= kBatch || ring_ > 0) return false;
    const GroupMap::Segment row = plan_.cells.segment_at(first_);
    const std::int64_t longest = all_direct_ ? run * (kTile - 1) : kTile;
    count_ = std::min({row.length - 3 * run, end_ - first_, longest}) / kBatch * kBatch;
    if (count_ < kTile / 4) return false;
    kernel = job_.short_run_kernel;
    tile.size = count_;
    tile.valid = ~std::uint32_t{0};
    tile.cursor = {run, 0, run - row.phase, INT64_MAX};
    cells = {TileCells::direct, row.group, nullptr, 0, 0};
    return true;
  }

  void cut_whole_batches() {
    const std::int64_t run = plan_.run;
    const std::int64_t cell = first_ < run ? 0 : first_ / run;
    count_ = std::min(longest_, end_ - first_) / kBatch * kBatch;
    if (row_ > 0) count_ = std::min(count_, row_ - first_ % row_);
    tile.valid = ~std::uint32_t{0};
    tile.cursor = {run, 0, run == 1 ? 0 : (cell + 1) * run - first_, INT64_MAX};
    if (ring_ > 0) {
      tile.cursor.cell = cell % ring_;
      tile.cursor.ring = ring_;
      cells.kind = TileCells::ring;
    } else {
      const GroupMap::Axis& inner = plan_.cells.inner();
      const GroupMap::Segment row = plan_.cells.segment_at(cell);
      if (run == 1 && inner.block == 1 && inner.extent >= 8 * kBatch) {
        // Only the batch in which a long row ends needs its parameters staged.
        count_ = std::clamp<std::int64_t>(row.length / kBatch * kBatch, kBatch, count_);
      }
      const bool in_row = inner.block == 1 && (cell + row.length) * run >= first_ + count_;
      cells = {in_row ? TileCells::direct : TileCells::staged, row.group, &plan_.cells, cell,
               in_row ? 0 : (first_ + count_ - 1) / run - cell + 1};
    }
    tile.size = count_;
  }

  const T* param(int k) {
    const ParamOperand<T>& source = job_.params[k];
    if (source.shared || cells.kind == TileCells::ring) return fixed_[k];
    if (cells.kind == TileCells::direct) return source.values + (cells.group - first_group_);
    if (staged_[k] == nullptr) staged_[k] = arena_.take<T>(staged_capacity());
    spread(*cells.map, source.values, first_group_, cells.first, cells.count, staged_[k]);
    if (count_ < kBatch) std::fill_n(staged_[k] + count_, kBatch, staged_[k][0]);
    return staged_[k];
  }

  const Plan& plan_;
  const Job<T>& job_;
  Arena& arena_;
  std::int64_t ring_;
  std::int64_t longest_;
  bool all_direct_;
  bool streams_ = false;      // the first output, or the later one
  bool is_measured_ = false;  // whether the kernel is not the first to read its input
  std::int64_t row_ = 0;  // if it is not 0, tiles end with x's rows, and so can be used in place
  std::int64_t first_ = 0;
  std::int64_t count_ = 0;
  std::int64_t end_ = 0;
  std::int64_t first_group_ = 0;
  Operand<T> inputs_[kMaxOperands];
  Operand<T> outputs_[kMaxOperands];
  T* odd_values_ = nullptr;
  bool has_odd_values_ = false;
  T* noise_;
  T* fixed_[kMaxOperands];
  T* staged_[kMaxOperands];
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
