// Moving numbers, scales and offsets to and from their places in GGUF blocks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "fakequant/deploy/gguf_blocks.hpp"
#include "fakequant/formulas/fields.hpp"
#include "fakequant/formulas/scale_store.hpp"
#include "fakequant/simd/float16.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// So many blocks, one after another.
template <class Byte>
struct Blocks {
  Byte* first;
  std::int64_t count;
  std::int64_t bytes;  // of each
};

/// Moves `count` numbers of a range to and from the planes of each block. A number is a byte.
class PlaneMap {
 public:
  PlaneMap(const BitPlanes& planes, int count, const IntFormat& range) : count_(count) {
    const int shift = static_cast<int>(-range.qmin);
    as_bytes_ = {8, shift, planes.planes[0].bits == 8 ? shift : 0};
    for (const BitPlane& plane : planes.planes) {
      const int length = std::min(plane.end, count) - plane.begin;
      const bool has_words = length % 8 == 0 && (plane.width % 8 == 0 || plane.bits == 8);
      const bool is_stream = length % 8 == 0 && plane.width == 1 && plane.bits == 1;
      const Kind kind = has_words ? kWord : is_stream ? kStream : kSingle;
      for (int i = 0; plane.bits > 0 && i < length; i += kind == kSingle ? 1 : 8) {
        const int in_byte = 8 / plane.bits;
        const int turn = i / plane.width;
        pieces_.push_back({kind, plane.begin + i,
                           plane.byte + turn / in_byte * plane.width + i % plane.width,
                           plane.low_bit + turn % in_byte * plane.bits, plane.place,
                           low_bits_of_each(1, plane.bits)});
      }
    }
  }

  /// How a value of the range becomes its number.
  const Fields& as_bytes() const { return as_bytes_; }

  /// The planes' bits must be zero before.
  void write(const std::uint8_t* numbers, const Blocks<std::uint8_t>& blocks) const {
    for_each_piece(numbers, blocks, [](auto kind, const Piece& p, auto* number, auto* byte) {
      std::uint64_t word = read_word(number, kind == kSingle ? 1 : 8) >> p.place & p.mask;
      if (kind == kStream) close_up(word, 1);
      constexpr int kBytes = decltype(kind)::value == kWord ? 8 : 1;
      write_word(read_word(byte, kBytes) | word << p.bit, byte, kBytes);
    });
  }

  std::vector<std::uint8_t> read(const Blocks<const std::uint8_t>& blocks) const {
    std::vector<std::uint8_t> numbers(static_cast<std::size_t>(blocks.count * count_));
    for_each_piece(numbers.data(), blocks, [](auto kind, const Piece& p, auto* number, auto* byte) {
      std::uint64_t word = read_word(byte, kind == kWord ? 8 : 1) >> p.bit;
      if (kind == kStream) open_up(word, 1);
      constexpr int kNumbers = decltype(kind)::value == kSingle ? 1 : 8;
      write_word(read_word(number, kNumbers) | (word & p.mask) << p.place, number, kNumbers);
    });
    return numbers;
  }

 private:
  /// One number; eight that lie in eight neighbouring bytes; or one bit of eight, in one byte.
  enum Kind { kSingle, kWord, kStream };

  struct Piece {
    Kind kind;
    int number;
    int byte;
    int bit;
    int place;
    std::uint64_t mask;
  };

  /// Calls `move(kind, piece, its numbers, its bytes)`, on as many blocks as stay in the cache.
  template <class Number, class Byte, class Move>
  void for_each_piece(Number* numbers, const Blocks<Byte> blocks, Move move) const {
    constexpr std::int64_t kAtOnce = 64;
    const std::int64_t count = count_;
    for (std::int64_t first = 0; first < blocks.count; first += kAtOnce) {
      const std::int64_t end = std::min(blocks.count, first + kAtOnce);
      for (const Piece p : pieces_) {
        const auto run = [&](auto kind) {
          for (std::int64_t i = first; i < end; ++i)
            move(kind, p, numbers + i * count + p.number, blocks.first + i * blocks.bytes + p.byte);
        };
        if (p.kind == kSingle) run(std::integral_constant<Kind, kSingle>());
        if (p.kind == kWord) run(std::integral_constant<Kind, kWord>());
        if (p.kind == kStream) run(std::integral_constant<Kind, kStream>());
      }
    }
  }

  int count_;
  Fields as_bytes_;
  std::vector<Piece> pieces_;
};

/// Moves the scales, or the offsets, of each block to and from its bytes. They are stored as halves
/// or as E8M0, with any nested codes beside them.
class ParameterMap {
 public:
  ParameterMap(const Scheme& scheme, int byte, const BitPlanes& planes, bool is_offset)
      : storage_(storage_of(scheme)),
        store_(scheme, storage_),
        nested_(scheme.nested.value_or(NestedScales{1, {}})),
        codes_(planes, nested_.groups, nested_.codes),
        byte_(byte),
        negates_(is_offset && nested_.groups > 1) {}

  int groups() const { return nested_.groups; }

  /// So many neighbouring blocks share their values.
  void write(const char* op, const float* values, std::int64_t repeats,
             const Blocks<std::uint8_t>& blocks) const {
    using V = One<float>;
    const int size = groups();
    std::vector<std::uint8_t> numbers(static_cast<std::size_t>(size > 1 ? blocks.count * size : 0));
    const int shift = codes_.as_bytes().shift - codes_.as_bytes().flip;
    for (std::int64_t i = 0; i < blocks.count; values += size) {
      float outer = *values;
      if (size > 1) {
        outer = outer_scale(nested_, storage_, values).value_or(0);  // QParams has checked it
        std::uint8_t* const own = numbers.data() + i * size;
        for (int k = 0; k < size; ++k) {
          const int code = outer != 0 ? static_cast<int>((V(values[k]) / V(outer)).value) : 0;
          own[k] = static_cast<std::uint8_t>(code + shift);
        }
      }
      if (negates_) outer = (V(0) - V(outer)).value;
      const int code = is_half() ? to_half(outer) : store_.code(outer);
      if (!is_half() && (code < 0 || code > 254)) fail(op, {"E8M0 cannot hold the scale ", outer});
      for (const std::int64_t end = i + repeats; i < end; ++i) {
        std::uint8_t* const to = blocks.first + i * blocks.bytes + byte_;
        to[0] = static_cast<std::uint8_t>(code);
        if (is_half()) to[1] = static_cast<std::uint8_t>(code >> 8);
      }
    }
    if (size > 1) codes_.write(numbers.data(), blocks);
  }

  std::vector<float> read(const Blocks<const std::uint8_t>& blocks) const {
    using V = One<float>;
    const int size = groups();
    const Fields fields = codes_.as_bytes();
    const auto numbers = size > 1 ? codes_.read(blocks) : std::vector<std::uint8_t>();
    std::vector<float> values(static_cast<std::size_t>(blocks.count * size));
    for (std::int64_t i = 0; i < blocks.count; ++i) {
      const std::uint8_t* const from = blocks.first + i * blocks.bytes + byte_;
      const V outer(is_half() ? from_half(static_cast<std::uint16_t>(read_word(from, 2)))
                              : store_.value(*from));
      for (std::int64_t k = i * size; k < (i + 1) * size; ++k) {
        const int code = size > 1 ? (numbers.data()[k] ^ fields.flip) - fields.shift : 1;
        values.data()[k] = (outer * V(negates_ ? -code : code)).value;
      }
    }
    return values;
  }

 private:
  bool is_half() const { return storage_.bits == 16; }

  const ScaleStorage& storage_;
  ScaleStore store_;
  NestedScales nested_;
  PlaneMap codes_;
  int byte_;
  bool negates_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
