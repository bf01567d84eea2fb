// Codes as fields of a few bits each, the first in the low bits of the first byte.
#pragma once

#include <cstdint>
#include <cstring>

#include "fakequant/core/bits.hpp"

namespace fakequant::detail {

/// A code's field is the low `bits` of `(code + shift) ^ flip`.
struct Fields {
  int bits;
  int shift = 0;
  int flip = 0;  // the same as `shift` for two's complement, and otherwise 0
};

namespace FAKEQUANT_ABI {

// A word holds eight codes or fields, the first in its low bits. `Words` is one std::uint64_t, or a
// vector of them.

inline constexpr std::uint64_t kEachByte = 0x0101010101010101U;

/// The low `bits` of each part of a word that is cut into parts of `bytes` bytes.
constexpr std::uint64_t low_bits_of_each(int bytes, int bits) {
  const std::uint64_t ones = bytes == 2   ? 0x0001000100010001U
                             : bytes == 4 ? 0x0000000100000001U
                                          : 1;
  return (bytes == 1 ? kEachByte : ones) * ((std::uint64_t{1} << bits) - 1);
}

/// Closes the gaps between fields that lie one in each byte, in three steps.
template <class Words>
FAKEQUANT_INLINE void close_up(Words& words, int bits) {
  words &= low_bits_of_each(1, bits);
  FAKEQUANT_UNROLLED
  for (int each = 1; each < 8; each *= 2) {
    const std::uint64_t first = low_bits_of_each(2 * each, each * bits);
    words = (words & first) | (words & ~first) >> each * (8 - bits);
  }
}

/// The reverse of `close_up`. It ignores the bits above the eight fields.
template <class Words>
FAKEQUANT_INLINE void open_up(Words& words, int bits) {
  FAKEQUANT_UNROLLED
  for (int each = 4; each > 0; each /= 2) {
    const std::uint64_t first = low_bits_of_each(2 * each, each * bits);
    words = (words & first) | (words >> each * bits & first) << 8 * each;
  }
}

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
inline constexpr bool kIsLittleEndian = true;
#else
inline constexpr bool kIsLittleEndian = false;  // or not known to be
#endif

/// A word from so many bytes, on a machine of either byte order.
FAKEQUANT_INLINE std::uint64_t read_word(const std::uint8_t* from, int bytes = 8) {
  if (kIsLittleEndian && bytes == 8) return read_as<std::uint64_t>(from, 0);
  std::uint64_t word = 0;
  FAKEQUANT_UNROLLED
  for (int i = 0; i < bytes; ++i) word |= std::uint64_t{from[i]} << 8 * i;
  return word;
}

FAKEQUANT_INLINE void write_word(std::uint64_t word, std::uint8_t* to, int bytes = 8) {
  if (kIsLittleEndian && bytes == 8) return void(std::memcpy(to, &word, sizeof word));
  FAKEQUANT_UNROLLED
  for (int i = 0; i < bytes; ++i) to[i] = static_cast<std::uint8_t>(word >> 8 * i);
}

/// Adds a number to each byte, with no carry between them.
template <class Words>
FAKEQUANT_INLINE void add_to_bytes(Words& words, int number) {
  constexpr std::uint64_t kTops = 0x80 * kEachByte;
  const std::uint64_t each = static_cast<std::uint8_t>(number) * kEachByte;
  words = ((words & ~kTops) + (each & ~kTops)) ^ (words & kTops) ^ (each & kTops);
}

/// From the low bytes of eight codes to their fields.
template <class Words>
FAKEQUANT_INLINE void to_fields(Words& words, const Fields& fields) {
  if (fields.shift != fields.flip) add_to_bytes(words, fields.shift);
  if (fields.bits < 8) close_up(words, fields.bits);
}

template <class Words>
FAKEQUANT_INLINE void from_fields(Words& words, const Fields& fields) {
  if (fields.bits < 8) open_up(words, fields.bits);
  words ^= static_cast<std::uint8_t>(fields.flip) * kEachByte;
  add_to_bytes(words, -fields.shift);
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
