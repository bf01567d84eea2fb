// Bringing the operands of each tile into dense arrays, and its outputs back.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "fakequant/kernels/operand.hpp"
#include "fakequant/kernels/tile_params.hpp"
#include "fakequant/kernels/values.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T>
class TileIterator {
 public:
  Tile<T> tile;
  Kernel<T> kernel;  // the job's one for this tile
  Counts counts;

  FAKEQUANT_NOINLINE TileIterator(const Plan& plan, const Job<T>& job, Arena& arena)
      : plan_(plan), job_(job), arena_(arena), cut_(plan) {
    const std::int64_t capacity = staged_capacity();
    bool in_place = false;
    for (int k = 0; k < job.term_count; ++k) tile.terms[k] = arena.take<T>(capacity);
    for (int k = 0; k < job.input_count; ++k) {
      inputs_[k].open(*job.inputs[k], plan.order, capacity);
      tile.prefetch[k] = {};
      take_note_of(inputs_[k]);
    }
    for (int k = 0; k < job.output_count; ++k) {
      if (is_kept(k)) {
        outputs_[k].open(*job.outputs[k].tensor, plan.order, capacity);
        take_note_of(outputs_[k]);
        in_place = in_place || job.outputs[k].tensor->data == job.inputs[0]->data;
      } else {
        tile.outputs[k] = arena.take<T>(capacity);
        are_dense_ = are_direct_ = false;
      }
      tile.stores[k] = is_kept(k) && job.outputs[k].accumulates ? Store::accumulated : Store::plain;
    }
    const bool screens = job.non_finite != nullptr && job.screens && !in_place;
    tile.screen = screens ? arena.take<T>(2 * kBatch) : nullptr;
    if (screens) std::fill_n(tile.screen, 2 * kBatch, T(0));
    if (job.later_output != nullptr) outputs_[0].open(*job.later_output, plan.order, capacity);
    tile.other_prefetch = {};
    const bool is_busy = job.input_count + job.output_count > 2 || job.later_output != nullptr;
    tile.is_uncached = plan.size >= (is_busy ? kLeastUncached / 2 : kLeastUncached);
    tile.has_extras = tile.is_uncached || screens;
    if (tile.is_uncached) choose_streaming();
    // Where tiles end is part of the order of a sum.
    if (!are_dense_ && job.term_count == 0) {
      for (int k = 0; k < job.output_count; ++k) {
        if (is_kept(k)) cut_.end_with_rows(outputs_[k].dense_length());
      }
      for (int k = 0; k < job.input_count; ++k) cut_.end_with_rows(inputs_[k].dense_length());
    }
    tile.noise = noise_ = job.noise != nullptr ? arena.take<T>(capacity) : nullptr;
    tile.counts = counts.values;
    for (int k = 0; k < job.param_count; ++k) params_[k].open(job.params[k], plan, ring(), arena);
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
    cut_.seek(begin, end);
    first_group_ = first_group;
    is_fused_ = stop > 0;
    choose_tiles();  // a fused job changes its kernels between walks
  }

  /// Stores the last tile's outputs and readies the next tile, if there is one.
  FAKEQUANT_NOINLINE bool next() {
    if (tile.screen != nullptr && count_non_finite(tile.screen, 2 * kBatch) > 0) stop_screening();
    if (rarely(has_odd_values_)) restore_odd_values();
    for (int k = 0; cut_.count > 0 && !is_unconverted() && k < job_.output_count; ++k) {
      if (is_kept(k)) outputs_[k].write(cut_.first, cut_.count, job_.outputs[k].codes, arena_);
    }
    if (!cut_.advance()) return false;
    kernel = cut_.cut(job_.short_run_kernel != nullptr) ? job_.short_run_kernel : job_.kernel;
    tile.size = std::max<std::int64_t>(cut_.count, kBatch);
    tile.valid = cut_.count < kBatch ? (std::uint32_t{1} << cut_.count) - 1 : ~std::uint32_t{0};
    tile.cursor = cut_.cursor;
    for (int k = 0; k < job_.param_count; ++k)
      tile.params[k] = params_[k].read(cut_, first_group_, staged_capacity(), arena_);
    if (is_unconverted()) {
      kernel = job_.converting_kernel;
      for (int k = 0; k < job_.input_count; ++k)
        tile.inputs[k] = inputs_[k].unconverted(cut_.first);
      tile.outputs[0] = outputs_[0].unconverted(cut_.first);
    } else {
      stage();
    }
    if (tile.is_uncached) look_ahead();
    if (noise_ != nullptr)
      fill_noise(*job_.noise, cut_.first, cut_.count, noise_, tile.other_prefetch);
    tile.mask = job_.mask != nullptr ? job_.mask + cut_.first / 8 : nullptr;
    return true;
  }

  /// The most cells that a staged tile has.
  std::int64_t staged_capacity() const { return std::min(kTile, plan_.size); }
  std::int64_t ring() const { return cut_.ring; }
  const TileCells& cells() const { return cut_.cells; }

 private:
  bool is_kept(int output) const { return job_.outputs[output].tensor != nullptr; }

  void take_note_of(const Operand<T>& operand) {
    are_dense_ = are_dense_ && operand.is_dense();
    are_direct_ = are_direct_ && operand.is_direct();
  }

  /// Whether each tile is searched for values that are not finite, before the kernel runs.
  bool looks_first() const { return job_.non_finite != nullptr && tile.screen == nullptr; }

  void choose_tiles() {
    converts_ = are_dense_ && job_.converting_kernel != nullptr && !looks_first();
    cut_.allow_long_tiles((are_direct_ || converts_) && job_.noise == nullptr &&
                          job_.term_count == 0 && !looks_first());
  }

  /// Runs the last tile again, and all that follow, in the slower way.
  FAKEQUANT_COLD void stop_screening() {
    tile.screen = nullptr;
    cut_.rewind();
    choose_tiles();
  }

  /// Whether the tile is for the kernel that converts. A short batch needs padding.
  bool is_unconverted() const { return converts_ && cut_.count >= kBatch; }

  FAKEQUANT_INLINE void stage() {
    for (int k = 0; k < job_.input_count; ++k)
      tile.inputs[k] = inputs_[k].read(cut_.first, cut_.count, arena_);
    if (looks_first()) look_for_non_finite();
    for (int k = 0; k < job_.output_count; ++k) {
      if (!is_kept(k)) continue;
      tile.outputs[k] = tile.stores[k] == Store::accumulated
                            ? outputs_[k].read(cut_.first, cut_.count, arena_)
                            : outputs_[k].room(cut_.first, cut_.count, arena_);
    }
  }

  /// A tile whose infinities are to be kept is copied, since the output may be the input.
  void look_for_non_finite() {
    const std::int64_t found = count_non_finite(tile.inputs[0], tile.size);
    if (found == 0) return;
    *job_.non_finite += found;
    has_odd_values_ = job_.keeps_infinities;
    if (!has_odd_values_) return;
    if (odd_values_ == nullptr) odd_values_ = arena_.take<T>(staged_capacity());
    std::memcpy(odd_values_, tile.inputs[0], static_cast<std::size_t>(cut_.count) * sizeof(T));
  }

  FAKEQUANT_COLD void restore_odd_values() {
    for (std::int64_t i = 0; i < cut_.count; ++i) {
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
    const std::int64_t ahead = cut_.first + kMostCached;
    for (int k = 0; k < job_.input_count; ++k) {
      tile.prefetch[k] = inputs_[k].prefetch(ahead);
      if (!streams_ || !inputs_[k].is_direct()) continue;
      // Beside streaming stores a short lead is fastest. If another loop reads the input first, the
      // lead must be a whole tile, and then two streams are faster than one.
      if (!is_fused_ && !looks_first()) {
        tile.prefetch[k] = inputs_[k].prefetch(cut_.first + kTile / 2);
      } else if (cut_.count == kMostCached) {
        tile.prefetch[k] = tile.prefetch[k].in_halves(cut_.count);
      }
    }
    if (streams_) return;
    if (job_.later_output != nullptr) tile.other_prefetch = outputs_[0].prefetch(cut_.first);
    if (job_.output_count == 0 || !is_kept(0)) return;
    tile.other_prefetch = outputs_[0].prefetch(ahead);
    // A batch of 16-bit inputs fills only one cache line, so the second request is for the output.
    if (inputs_[0].bytes() < 4) tile.prefetch[0].lines[1] = tile.other_prefetch.lines[0];
  }

  const Plan& plan_;
  const Job<T>& job_;
  Arena& arena_;
  TileCutter cut_;
  bool are_dense_ = true;   // all the operands
  bool are_direct_ = true;  // and of type T
  bool converts_ = false;
  bool streams_ = false;   // the first output, or the later one
  bool is_fused_ = false;  // whether another loop has just measured the input
  std::int64_t first_group_ = 0;
  Operand<T> inputs_[kMaxOperands];
  TileParam<T> params_[kMaxOperands];
  Operand<T> outputs_[kMaxOperands];
  T* odd_values_ = nullptr;
  bool has_odd_values_ = false;
  T* noise_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
