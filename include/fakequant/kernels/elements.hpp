// Moving the elements of a tensor in any layout to and from dense arrays.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>

#include "fakequant/core/any_view.hpp"
#include "fakequant/core/arena.hpp"
#include "fakequant/core/strided.hpp"
#include "fakequant/kernels/transpose.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

enum class Way { gather, scatter };

/// Copies positions [first, first + count) between a tensor and a dense buffer. Whole rows of a
/// crossing are transposed together. The buffer has a `gap` of so many bytes after each.
FAKEQUANT_NOINLINE inline void copy_positions(const Strided& walk, Way way, void* tensor, int bytes,
                                              std::int64_t first, std::int64_t count, void* buffer,
                                              int gap = 0) {
  const Strided::Crossing crossing = walk.crossing();
  const std::int64_t row = crossing.row;
  for (std::int64_t at = first, end = first + count; at < end;) {
    std::int64_t length = end - at;
    std::int64_t rows = 1;
    if (row * crossing.rows >= kLineBytes) {
      length = std::min(length, row - at % row);
      if (length == row)
        rows = std::min((end - at) / row, crossing.rows - at / row % crossing.rows);
    }
    char* const start = static_cast<char*>(buffer) + (at - first) * bytes +
                        (gap > 0 ? (at / row - first / row) * gap : 0);
    walk.for_each_run(at, length, [&](std::int64_t done, std::int64_t offset, std::int64_t run) {
      Spaced from{static_cast<char*>(tensor) + offset * bytes, walk.inner_stride() * bytes};
      Spaced to{start + done * bytes, rows == 1 ? bytes : row * bytes + gap};
      const bool gathers = way == Way::gather;
      if (!gathers) std::swap(from, to);
      if (rows == 1) return copy_spaced(from, to, bytes, run);
      transpose(from, to, bytes, gathers ? run : rows, gathers ? rows : run, gathers);
    });
    at += rows * length;
  }
}

/// A tensor's elements in the order of a traversal, in their own type. Where the traversal crosses
/// the tensor's memory, they pass through a band: enough of its rows to use whole cache lines.
class Elements {
 public:
  FAKEQUANT_NOINLINE void open(const Layout& tensor, const Shape& order) {
    tensor_ = &tensor;
    new (&walk_) Strided(tensor.shape, tensor.strides, order);  // in place, as assigning is slower
    stop_ = 0;
    // Rows that are too short to be tiles must be side by side.
    const std::int64_t row = walk_.crossing().row;
    parted_row_ = row >= 256 && row * bytes() % kCrowdedBytes == 0 ? row : 0;
    read_ = written_ = Band{nullptr, 0, 0};
  }

  /// Says that positions will come in order until `stop`. What is written on the way may reach the
  /// tensor only then.
  void continue_to(std::int64_t stop) { stop_ = stop; }

  ElementType type() const { return tensor_->type; }
  int bytes() const { return info(type()).bytes; }
  bool is_dense() const { return walk_.is_dense(); }

  /// How many neighbouring positions lie side by side: in a band that has gaps, or in the tensor.
  std::int64_t dense_length() const { return parted_row_ > 0 ? parted_row_ : walk_.dense_length(); }

  /// Where positions [first, first + count) lie side by side, or else null.
  FAKEQUANT_INLINE void* address(std::int64_t first, std::int64_t count) const {
    return is_dense() ? static_cast<char*>(tensor_->data) + first * bytes()
                      : in_one_row(first, count);
  }

  /// Where positions [first, first + count) lie side by side in a band, or else null. Values that
  /// are written there must still be given to `copy`.
  FAKEQUANT_NOINLINE void* in_band(Way way, std::int64_t first, std::int64_t count, Arena& arena) {
    const Band* band = band_at(way, first, arena);
    return band != nullptr && first + count <= dense_end(*band, first) ? place(*band, first)
                                                                       : nullptr;
  }

  /// Copies positions [first, first + count) to or from `dense`.
  FAKEQUANT_NOINLINE void copy(Way way, std::int64_t first, std::int64_t count, void* dense,
                               Arena& arena) {
    const bool gathers = way == Way::gather;
    auto* own = static_cast<char*>(dense);
    for (const std::int64_t end = first + count; first < end;) {
      const Band* band = band_at(way, first, arena);
      if (band == nullptr)
        return copy_positions(walk_, way, tensor_->data, bytes(), first, end - first, own);
      char* const held = place(*band, first);
      const std::int64_t length = std::min(end, dense_end(*band, first)) - first;
      const auto size = static_cast<std::size_t>(length * bytes());
      if (held != own) std::memcpy(gathers ? own : held, gathers ? held : own, size);
      own += size;
      first += length;
      if (!gathers && first == band->end) exchange(way, *band);
    }
  }

 private:
  struct Band {
    char* elements;
    std::int64_t begin;
    std::int64_t end;
  };

  char* place(const Band& band, std::int64_t position) const {
    const std::int64_t gaps = gap() > 0 ? position / parted_row_ - band.begin / parted_row_ : 0;
    return band.elements + (position - band.begin) * bytes() + gaps * gap();
  }

  /// A cache line between a band's rows halves the cost of transposing those that are crowded.
  int gap() const { return parted_row_ > 0 ? kLineBytes : 0; }

  std::int64_t dense_end(const Band& band, std::int64_t position) const {
    return gap() > 0 ? std::min(band.end, (position / parted_row_ + 1) * parted_row_) : band.end;
  }

  void exchange(Way way, const Band& band) const {
    copy_positions(walk_, way, tensor_->data, bytes(), band.begin, band.end - band.begin,
                   band.elements, gap());
  }

  /// The band that has this position, or null if the tensor takes none.
  FAKEQUANT_NOINLINE const Band* band_at(Way way, std::int64_t position, Arena& arena) {
    Band& band = way == Way::gather ? read_ : written_;
    if (position >= band.begin && position < band.end) return &band;
    const std::int64_t capacity = position < stop_ ? band_size() : 0;
    if (capacity == 0) return nullptr;
    if (band.elements == nullptr)
      band.elements =
          arena.take<char>(capacity * bytes() + (gap() > 0 ? capacity / parted_row_ * gap() : 0));
    band.begin = position;
    band.end = std::min(stop_, (position / capacity + 1) * capacity);
    if (way == Way::gather) exchange(way, band);
    return &band;
  }

  FAKEQUANT_NOINLINE void* in_one_row(std::int64_t first, std::int64_t count) const {
    const std::int64_t length = walk_.dense_length();
    if (walk_.inner_stride() != 1 || first % length + count > length) return nullptr;
    std::int64_t at = 0;
    walk_.for_each_run(first, 1,
                       [&](auto /*done*/, std::int64_t offset, auto /*length*/) { at = offset; });
    return static_cast<char*>(tensor_->data) + at * bytes();
  }

  /// In positions; 0 if a band would not help.
  std::int64_t band_size() const {
    constexpr std::int64_t kLeastBytes = 32 << 10;
    constexpr std::int64_t kMostBytes = 2 << 20;
    const std::int64_t row = walk_.crossing().row;
    if (row == 0 || 4 * row * bytes() > kMostBytes) return 0;
    // A band meets every page of its tensor. If those are too many for the CPU to keep their
    // addresses, it pays to take more from each, although the band then leaves the L2 cache.
    const int lines = tensor_->size() * bytes() > kMostBytes ? 8 : 4;
    std::int64_t rows = lines * kLineBytes / bytes();
    while (rows * row * bytes() < kLeastBytes) rows *= 2;
    while (rows * row * bytes() > kMostBytes) rows /= 2;
    return std::min(rows * row, tensor_->size());
  }

  const Layout* tensor_;
  Strided walk_;
  std::int64_t stop_;
  std::int64_t parted_row_;  // the length of a band's rows if they have gaps, or else 0
  Band read_;
  Band written_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
