// Copying a matrix into one whose rows are its columns.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "fakequant/kernels/dispatch.hpp"
#include "fakequant/simd/wholes.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Elements, or the rows of a matrix, that lie `step` bytes apart.
struct Spaced {
  char* start;
  std::int64_t step;

  /// From number `index` on, and so many bytes further.
  FAKEQUANT_INLINE Spaced from(std::int64_t index, std::int64_t bytes = 0) const noexcept {
    return {start + index * step + bytes, step};
  }
};

template <std::size_t Bytes>
FAKEQUANT_INLINE void copy_each(Spaced from, Spaced to, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) std::memcpy(to.from(i).start, from.from(i).start, Bytes);
}

/// Copies `count` elements of so many bytes.
FAKEQUANT_NOINLINE inline void copy_spaced(Spaced from, Spaced to, int bytes, std::int64_t count) {
  if (to.step == bytes && (from.step == bytes || from.step == 0)) {
    // An element that is repeated is copied from what has been written so far.
    std::int64_t done = from.step == 0 ? 1 : count;
    std::memcpy(to.start, from.start, static_cast<std::size_t>(done * bytes));
    for (; done < count; done *= 2) {
      std::memcpy(to.from(done).start, to.start,
                  static_cast<std::size_t>(std::min(done, count - done) * bytes));
    }
  } else if (bytes == 4) {
    copy_each<4>(from, to, count);
  } else if (bytes == 2) {
    copy_each<2>(from, to, count);
  } else if (bytes == 8) {
    copy_each<8>(from, to, count);
  } else {
    copy_each<1>(from, to, count);
  }
}

inline constexpr int kLineBytes = 64;

/// Rows that lie a multiple of this apart compete for a few sets of the cache.
inline constexpr int kCrowdedBytes = 512;

/// One element at a time, along the longer side.
FAKEQUANT_NOINLINE inline void transpose_elements(Spaced from, Spaced to, int bytes,
                                                  std::int64_t rows, std::int64_t columns) {
  const bool tall = rows > columns;
  const std::int64_t length = tall ? rows : columns;
  const std::int64_t width = tall ? columns : rows;
  const std::int64_t piece = width * bytes < kLineBytes ? 256 : kLineBytes / bytes;
  for (std::int64_t start = 0; start < length; start += piece) {
    for (std::int64_t i = 0; i < width; ++i) {
      const Spaced across = (tall ? from : to).from(start, i * bytes);
      const Spaced along{(tall ? to : from).from(i, start * bytes).start, bytes};
      copy_spaced(tall ? across : along, tall ? along : across, bytes,
                  std::min(piece, length - start));
    }
  }
}

#if defined(FAKEQUANT_SIMD)

/// Transposes as many rows as a register has elements, by 16 bytes of columns.
template <int Bytes>
FAKEQUANT_SIMD FAKEQUANT_INLINE void transpose_patch(Spaced from, Spaced to) noexcept {
  using R = WholeRegister;
  constexpr int kPart = 16 / Bytes;
  R::Type turns[2][kPart];
  FAKEQUANT_UNROLLED
  for (int i = 0; i < kPart; ++i)
    turns[0][i] = R::load_parts(from.from(i).start, kPart * from.step);
  int now = 0;
  FAKEQUANT_UNROLLED
  for (int mixed = 1; mixed < kPart; mixed *= 2, now = 1 - now) {
    FAKEQUANT_UNROLLED
    for (int i = 0; i < kPart / 2; ++i) {
      turns[1 - now][2 * i] = R::interleave<Bytes, false>(turns[now][i], turns[now][i + kPart / 2]);
      turns[1 - now][2 * i + 1] =
          R::interleave<Bytes, true>(turns[now][i], turns[now][i + kPart / 2]);
    }
  }
  FAKEQUANT_UNROLLED
  for (int i = 0; i < kPart; ++i) {
    const R::Type column = turns[now][i];
    std::memcpy(to.from(i).start, &column, sizeof column);
  }
}

/// Whole patches. It goes along a few rows of one side at a time, while a piece of the other side
/// stays in L1.
template <int Bytes>
FAKEQUANT_SIMD FAKEQUANT_NOINLINE void transpose_patches(Spaced from, Spaced to, std::int64_t rows,
                                                         std::int64_t columns,
                                                         bool along_source) noexcept {
  constexpr std::int64_t kPiece = 256;
  constexpr int kRows = kRegisterBytes / Bytes;
  constexpr int kColumns = 16 / Bytes;
  const std::int64_t length = along_source ? columns : rows;
  const std::int64_t width = along_source ? rows : columns;
  for (std::int64_t start = 0; start < length; start += kPiece) {
    const std::int64_t patches =
        std::min(kPiece, length - start) / (along_source ? kColumns : kRows);
    for (std::int64_t across = 0; across < width; across += along_source ? kRows : kColumns) {
      const std::int64_t row = along_source ? across : start;
      const std::int64_t column = along_source ? start : across;
      Spaced source = from.from(row, column * Bytes);
      Spaced target = to.from(column, row * Bytes);
      for (std::int64_t i = 0; i < patches; ++i) {
        transpose_patch<Bytes>(source, target);
        source.start += along_source ? 16 : kRows * from.step;
        target.start += along_source ? kColumns * to.step : kRegisterBytes;
      }
    }
  }
}

#endif

/// `from` has so many rows and columns, of elements of so many bytes. The side that is less likely
/// to be in the cache is best gone along, unless only the other one's rows are crowded.
FAKEQUANT_NOINLINE inline void transpose(Spaced from, Spaced to, int bytes, std::int64_t rows,
                                         std::int64_t columns, [[maybe_unused]] bool along_source) {
#if defined(FAKEQUANT_SIMD)
  const std::int64_t whole_rows = rows & -(kRegisterBytes / bytes);
  const std::int64_t whole_columns = columns & -(16 / bytes);
  if (bytes <= 4 && whole_rows > 0 && whole_columns > 0 && use_simd()) {
    const bool crowded = from.step % kCrowdedBytes == 0;
    if (crowded != (to.step % kCrowdedBytes == 0)) along_source = crowded;
    const auto patches = bytes == 4   ? &transpose_patches<4>
                         : bytes == 2 ? &transpose_patches<2>
                                      : &transpose_patches<1>;
    patches(from, to, whole_rows, whole_columns, along_source);
    transpose_elements(from.from(0, whole_columns * bytes), to.from(whole_columns), bytes,
                       whole_rows, columns - whole_columns);
    from = from.from(whole_rows);
    to = to.from(0, whole_rows * bytes);
    rows -= whole_rows;
  }
#endif
  transpose_elements(from, to, bytes, rows, columns);
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
