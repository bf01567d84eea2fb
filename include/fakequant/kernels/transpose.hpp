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

#if defined(FAKEQUANT_SIMD)

/// Transposes a square whose rows are cache lines, or a part of one. Rows that lie a power of two
/// apart compete for one set of the cache, so each line is used whole and at once, on both sides.
template <int Bytes>
FAKEQUANT_SIMD FAKEQUANT_NOINLINE void transpose_square(Spaced from, Spaced to, int rows,
                                                        int columns) noexcept {
  using R = WholeRegister;
  constexpr int kPart = 16 / Bytes;
  R::Type square[kLineBytes / Bytes][kLineBytes / kRegisterBytes];
  const int registers = rows * Bytes / kRegisterBytes;
  for (int k = 0; k < registers; ++k, from = from.from(kRegisterBytes / Bytes)) {
    for (int column = 0; column < columns; column += kPart) {
      R::Type turns[2][kPart];
      FAKEQUANT_UNROLLED
      for (int i = 0; i < kPart; ++i)
        turns[0][i] = R::load_parts(from.from(i, column * Bytes).start, kPart * from.step);
      int now = 0;
      FAKEQUANT_UNROLLED
      for (int mixed = 1; mixed < kPart; mixed *= 2, now = 1 - now) {
        FAKEQUANT_UNROLLED
        for (int i = 0; i < kPart / 2; ++i) {
          turns[1 - now][2 * i] =
              R::interleave<Bytes, false>(turns[now][i], turns[now][i + kPart / 2]);
          turns[1 - now][2 * i + 1] =
              R::interleave<Bytes, true>(turns[now][i], turns[now][i + kPart / 2]);
        }
      }
      FAKEQUANT_UNROLLED
      for (int i = 0; i < kPart; ++i) square[column + i][k] = turns[now][i];
    }
  }
  for (int column = 0; column < columns; ++column, to = to.from(1)) {
    FAKEQUANT_UNROLLED
    for (int k = 0; k < kLineBytes / kRegisterBytes; ++k) {
      const R::Type values = square[column][k < registers ? k : 0];
      if (k < registers) std::memcpy(to.start + k * kRegisterBytes, &values, sizeof values);
    }
  }
}

#endif

/// Transposes at most a square of cache lines.
inline void transpose_block(Spaced from, Spaced to, int bytes, int rows, int columns,
                            [[maybe_unused]] bool in_registers) {
  int rows_done = 0;
  int columns_done = 0;
#if defined(FAKEQUANT_SIMD)
  if (in_registers) {
    const int shift = bytes / 2;
    rows_done = rows & -(kRegisterBytes >> shift);
    columns_done = columns & -(16 >> shift);
    const auto square = bytes == 4   ? &transpose_square<4>
                        : bytes == 2 ? &transpose_square<2>
                                     : &transpose_square<1>;
    if (rows_done > 0) square(from, to, rows_done, columns_done);
  }
#endif
  for (int row = rows_done; row < rows; ++row)
    copy_spaced({from.from(row).start, bytes}, to.from(0, row * bytes), bytes, columns);
  for (int column = columns_done; rows_done > 0 && column < columns; ++column)
    copy_spaced(from.from(0, column * bytes), {to.from(column).start, bytes}, bytes, rows_done);
}

/// `from` has so many rows and columns, of elements of so many bytes.
FAKEQUANT_NOINLINE inline void transpose(Spaced from, Spaced to, int bytes, std::int64_t rows,
                                         std::int64_t columns) {
  const bool tall = rows > columns;
  const std::int64_t length = tall ? rows : columns;
  const std::int64_t width = tall ? columns : rows;
  const Spaced& lines = tall ? from : to;  // the side with many short rows
  if (width * bytes < 16) {
    const Spaced& other = tall ? to : from;
    for (std::int64_t i = 0; i < width; ++i) {
      const Spaced across = lines.from(0, i * bytes);
      const Spaced along{other.from(i).start, bytes};
      copy_spaced(tall ? across : along, tall ? along : across, bytes, length);
    }
    return;
  }
  const std::int64_t side = kLineBytes / bytes;
  const bool in_registers = bytes <= 4 && use_simd();
  for (std::int64_t along = 0; along < length; along += side) {
    for (std::int64_t across = 0; across < width; across += side) {
#if defined(__GNUC__)
      for (std::int64_t i = along + side; i < std::min(length, along + 2 * side); ++i)
        __builtin_prefetch(lines.from(i, across * bytes).start, 0, 2);
#endif
      const std::int64_t row = tall ? along : across;
      const std::int64_t column = tall ? across : along;
      transpose_block(from.from(row, column * bytes), to.from(column, row * bytes), bytes,
                      static_cast<int>(std::min(side, rows - row)),
                      static_cast<int>(std::min(side, columns - column)), in_registers);
    }
  }
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
