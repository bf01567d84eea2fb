// Cutting a stretch of a traversal into tiles.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "fakequant/kernels/operand.hpp"
#include "fakequant/kernels/tile.hpp"
#include "fakequant/kernels/values.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// How the cells of one tile relate to the groups.
struct Window {
  enum Kind {
    direct,  // they are the groups from `group` on
    ring,    // they are the plan's ring
    staged,  // they are positions [first, first + count) of `map`
  };
  Kind kind;
  std::int64_t group;
  const GroupMap* map;
  std::int64_t first;
  std::int64_t count;
};

/// Writes each value `times` times, the first `phase` times fewer, to make `count` in all.
/// It may write up to 32 more.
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

/// It may write up to 32 more.
template <class T>
FAKEQUANT_NOINLINE void fill(T value, std::int64_t count, T* to) {
  entry<Repeat, const T*, std::int64_t, std::int64_t, std::int64_t, T*>()(&value, count, 0, count,
                                                                          to);
}

/// The value of the group of each of the positions [first, first + count).
template <class T>
FAKEQUANT_NOINLINE void spread(const GroupMap& map, const T* values, std::int64_t first_group,
                               std::int64_t first, std::int64_t count, T* to) {
  const std::int64_t block = map.inner().block;
  const auto repeat = entry<Repeat, const T*, std::int64_t, std::int64_t, std::int64_t, T*>();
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
  Window window;
  Kernel<T> kernel;  // the job's one for this tile
  Counts counts;

  FAKEQUANT_NOINLINE TileIterator(const Plan& plan, const Job<T>& job, Arena& arena)
      : plan_(plan), job_(job), arena_(arena), ring_(plan.period > 0 ? plan.ring() : 0) {
    const std::int64_t capacity = std::min(kTile, plan.size);
    bool direct = job.noise == nullptr && job.term_count == 0 && job.non_finite == nullptr;
    for (int k = 0; k < job.term_count; ++k) tile.terms[k] = arena.take<T>(capacity);
    for (int k = 0; k < job.input_count; ++k) {
      inputs_[k].open(*job.inputs[k], plan.order, capacity);
      direct = direct && inputs_[k].is_direct();
    }
    tile.output = nullptr;
    if (keeps_output()) {
      output_.open(*job.output, plan.order, capacity);
      direct = direct && output_.is_direct();
    } else if (job.output != nullptr) {
      tile.output = arena.take<T>(capacity);
      direct = false;
    }
    if (job.later_output != nullptr) output_.open(*job.later_output, plan.order, capacity);
    tile.prefetch[0] = tile.prefetch[1] = tile.prefetch_output = {};
    all_direct_ = direct;
    longest_ = kTile;
    if (direct && plan.run > 1) longest_ = std::min<std::int64_t>(plan.run, kBatch) * (kTile - 1);
    if (direct && ring_ > 0) longest_ = plan.size;
    tile.noise = noise_ = job.noise != nullptr ? arena.take<T>(capacity) : nullptr;
    tile.accumulates = job.accumulates && keeps_output();
    tile.counts = counts.values;
    for (int k = 0; k < job.param_count; ++k) prepare_param(k);
  }

  /// Walks positions [begin, end) next. The job's parameters start at `first_group`.
  void seek(std::int64_t begin, std::int64_t end, std::int64_t first_group = 0) {
    first_ = begin;
    end_ = end;
    count_ = 0;
    first_group_ = first_group;
  }

  /// Stores the last tile's output and readies the next tile, if there is one.
  FAKEQUANT_NOINLINE bool next() {
    if (count_ > 0 && keeps_output()) output_.write(first_, count_, job_.codes, arena_);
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
    if (job_.non_finite != nullptr) {
      entry<NonFiniteLoop, const T*, std::int64_t, std::atomic<std::int64_t>*>()(
          tile.inputs[0], tile.size, job_.non_finite);
    }
    if (keeps_output()) {
      tile.output = job_.accumulates ? output_.read(first_, count_, arena_)
                                     : output_.room(first_, count_, arena_);
    }
    if (plan_.size >= kLeastUncached) look_ahead();
    if (noise_ != nullptr) fill_noise(*job_.noise, first_, count_, noise_, tile.prefetch_output);
    tile.mask = job_.mask != nullptr ? job_.mask + first_ / 8 : nullptr;
    return true;
  }

  /// The most cells that a staged window has.
  std::int64_t staged_capacity() const { return std::min(kTile, plan_.size); }
  std::int64_t ring() const { return ring_; }

 private:
  bool keeps_output() const { return job_.output != nullptr && job_.output->given; }

  void look_ahead() {
    const std::int64_t ahead = first_ + kCachedPiece;
    for (int k = 0; k < job_.input_count; ++k) tile.prefetch[k] = inputs_[k].prefetch(ahead);
    if (job_.later_output != nullptr) tile.prefetch_output = output_.prefetch(first_);
    if (!keeps_output()) return;
    tile.prefetch_output = output_.prefetch(ahead);
    // A batch of 16-bit values is one line, which leaves the other for the output.
    if (inputs_[0].bytes() < 4) tile.prefetch[0].lines[1] = tile.prefetch_output.lines[0];
  }

  void prepare_param(int k) {
    const Param<T>& source = job_.params[k];
    staged_[k] = nullptr;
    if (source.shared) {
      const std::int64_t cells =
          plan_.run > 1 ? std::min(kTile, plan_.size / plan_.run) : staged_capacity();
      const std::int64_t length = std::max(cells, ring_) + kBatch;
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
    window = {Window::staged, 0, &plan_.elements, first_, count_};
  }

  /// A stretch of one row, which stops three cells early for the kernel's wide reads.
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
    window = {Window::direct, row.group, nullptr, 0, 0};
    return true;
  }

  void cut_whole_batches() {
    const std::int64_t run = plan_.run;
    const std::int64_t cell = first_ < run ? 0 : first_ / run;
    count_ = std::min(longest_, end_ - first_) / kBatch * kBatch;
    tile.valid = ~std::uint32_t{0};
    tile.cursor = {run, 0, run == 1 ? 0 : (cell + 1) * run - first_, INT64_MAX};
    if (ring_ > 0) {
      tile.cursor.cell = cell % ring_;
      tile.cursor.ring = ring_;
      window.kind = Window::ring;
    } else {
      const GroupMap::Axis& inner = plan_.cells.inner();
      const GroupMap::Segment row = plan_.cells.segment_at(cell);
      if (run == 1 && inner.block == 1 && inner.extent >= 8 * kBatch) {
        // Only the batch in which a long row ends needs its parameters staged.
        count_ = std::clamp<std::int64_t>(row.length / kBatch * kBatch, kBatch, count_);
      }
      const bool in_row = inner.block == 1 && (cell + row.length) * run >= first_ + count_;
      window = {in_row ? Window::direct : Window::staged, row.group, &plan_.cells, cell,
                in_row ? 0 : (first_ + count_ - 1) / run - cell + 1};
    }
    tile.size = count_;
  }

  const T* param(int k) {
    const Param<T>& source = job_.params[k];
    if (source.shared || window.kind == Window::ring) return fixed_[k];
    if (window.kind == Window::direct) return source.values + (window.group - first_group_);
    if (staged_[k] == nullptr) staged_[k] = arena_.take<T>(staged_capacity());
    spread(*window.map, source.values, first_group_, window.first, window.count, staged_[k]);
    if (count_ < kBatch) std::fill_n(staged_[k] + count_, kBatch, staged_[k][0]);
    return staged_[k];
  }

  const Plan& plan_;
  const Job<T>& job_;
  Arena& arena_;
  std::int64_t ring_;
  std::int64_t longest_;
  bool all_direct_;
  std::int64_t first_ = 0;
  std::int64_t count_ = 0;
  std::int64_t end_ = 0;
  std::int64_t first_group_ = 0;
  Operand<T> inputs_[kMaxInputs];
  Operand<T> output_;
  T* noise_;
  T* fixed_[kMaxParams];
  T* staged_[kMaxParams];
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
