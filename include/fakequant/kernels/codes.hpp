// Loops over integer codes: checking them, taking their low bytes, and packing those.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fakequant/formulas/fields.hpp"
#include "fakequant/kernels/operand.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

#if defined(FAKEQUANT_SIMD)

/// Each takes as many of `count` codes as it can in registers, and returns how many that is.
struct CodeLoops {
  using R = WholeRegister;
  using Words = R::Of<std::uint64_t>::Type;
  static constexpr int kWords = kRegisterBytes / 8;

  /// It takes none unless they all lie from `lowest` to `highest`, which their type holds.
  template <class Unsigned>
  FAKEQUANT_SIMD static std::int64_t skip_within(const void* codes, std::int64_t count,
                                                 std::int64_t lowest,
                                                 std::int64_t highest) noexcept {
    using V = typename R::Of<Unsigned>::Type;
    constexpr int kWidth = kRegisterBytes / sizeof(Unsigned);
    V most = {};
    std::int64_t i = 0;
    for (; i + 4 * kWidth <= count; i += 4 * kWidth) {
      FAKEQUANT_UNROLLED
      for (int k = 0; k < 4; ++k) {
        const V above = V(R::load(static_cast<const Unsigned*>(codes) + i + k * kWidth)) -
                        static_cast<Unsigned>(lowest);
        most = most > above ? most : above;
      }
    }
    const auto beyond = Words(most > static_cast<Unsigned>(highest - lowest));
    for (int k = 0; k < kWords; ++k) i = beyond[k] != 0 ? 0 : i;
    return i;
  }

  FAKEQUANT_SIMD static std::int64_t low_bytes(const std::int32_t* codes, std::int64_t count,
                                               std::uint8_t* to) noexcept {
    std::int64_t i = 0;
    for (; i + kRegisterBytes <= count; i += kRegisterBytes) {
      const R::Type four[] = {R::load(codes + i), R::load(codes + i + R::kWidth),
                              R::load(codes + i + 2 * R::kWidth),
                              R::load(codes + i + 3 * R::kWidth)};
      R::store_low_bytes(to + i, four);
    }
    return i;
  }

  FAKEQUANT_SIMD static std::int64_t low_bytes(const std::int16_t* codes, std::int64_t count,
                                               std::uint8_t* to) noexcept {
    typedef std::uint8_t Bytes __attribute__((vector_size(kRegisterBytes / 2)));  // NOLINT
    std::int64_t i = 0;
    for (; i + kRegisterBytes / 2 <= count; i += kRegisterBytes / 2) {
      const auto words = reinterpret_cast<R::Of<std::uint16_t>::Type>(R::load(codes + i));
      const Bytes bytes = __builtin_convertvector(words, Bytes);
      std::memcpy(to + i, &bytes, sizeof bytes);
    }
    return i;
  }

  /// Each eight fields are stored as a whole word, whose zeros must not pass `end`.
  FAKEQUANT_SIMD static std::int64_t pack(const std::uint8_t* codes, std::int64_t count,
                                          Fields fields, std::uint8_t* to,
                                          const std::uint8_t* end) noexcept {
    std::int64_t i = 0;
    for (; i + kRegisterBytes <= count && end - to >= kRegisterBytes; i += kRegisterBytes) {
      auto words = reinterpret_cast<Words>(R::load(codes + i));
      to_fields(words, fields);
      FAKEQUANT_UNROLLED
      for (int k = 0; k < kWords; ++k, to += fields.bits) write_as<std::uint64_t>(to, 0, words[k]);
    }
    return i;
  }

  FAKEQUANT_SIMD static std::int64_t unpack(const std::uint8_t* from, const std::uint8_t* end,
                                            Fields fields, std::int64_t count,
                                            std::uint8_t* codes) noexcept {
    std::int64_t i = 0;
    for (; i + kRegisterBytes <= count && end - from >= kRegisterBytes; i += kRegisterBytes) {
      Words words = {};
      FAKEQUANT_UNROLLED
      for (int k = 0; k < kWords; ++k, from += fields.bits)
        words[k] = read_as<std::uint64_t>(from, 0);
      from_fields(words, fields);
      std::memcpy(codes + i, &words, sizeof words);
    }
    return i;
  }
};

#endif

/// Refuses the first of `count` dense codes that the format does not have.
template <class = void>
void check_dense_codes(const char* op, ElementType type, const void* codes, std::int64_t count,
                       const Format& format) {
  const auto [qmin, qmax] = format.codes();
  const ElementInfo& held = info(type);
  if (held.lowest >= qmin && held.highest <= qmax) return;
  std::int64_t first = 0;
#if defined(FAKEQUANT_SIMD)
  if (use_simd() && held.lowest <= qmax && held.highest >= qmin) {
    const auto skip = held.bytes == 1   ? &CodeLoops::skip_within<std::uint8_t>
                      : held.bytes == 2 ? &CodeLoops::skip_within<std::uint16_t>
                      : held.bytes == 4 ? &CodeLoops::skip_within<std::uint32_t>
                                        : &CodeLoops::skip_within<std::uint64_t>;
    first = skip(codes, count, std::max(qmin, held.lowest), std::min(qmax, held.highest));
  }
#endif
  for (std::int64_t i = first; i < count; ++i) {
    const std::int64_t code = with_integer_type(
        type, [=](auto zero) -> std::int64_t { return read_as<decltype(zero)>(codes, i); });
    if (code < qmin || code > qmax)
      fail(op, {"the codes of ", format, " lie in [", qmin, ",", qmax, "], got ", code});
  }
}

/// Writes the fields of `count` codes, given their low bytes. It may write zeros up to `end`.
template <class = void>
void pack_fields(const std::uint8_t* codes, std::int64_t count, const Fields& fields,
                 std::uint8_t* to, [[maybe_unused]] const std::uint8_t* end) {
  std::int64_t i = 0;
#if defined(FAKEQUANT_SIMD)
  if (use_simd()) i = CodeLoops::pack(codes, count, fields, to, end);
#endif
  for (; i < count; i += 8) {
    const int taken = static_cast<int>(std::min<std::int64_t>(8, count - i));
    std::uint64_t word = read_word(codes + i, taken);
    to_fields(word, fields);
    if (taken < 8) word &= low_bits_of_each(8, taken * fields.bits);
    write_word(word, to + i / 8 * fields.bits, (taken * fields.bits + 7) / 8);
  }
}

/// The reverse of `pack_fields`. It may read up to `end`.
template <class = void>
void unpack_fields(const std::uint8_t* from, [[maybe_unused]] const std::uint8_t* end,
                   const Fields& fields, std::int64_t count, std::uint8_t* codes) {
  std::int64_t i = 0;
#if defined(FAKEQUANT_SIMD)
  if (use_simd()) i = CodeLoops::unpack(from, end, fields, count, codes);
#endif
  for (; i < count; i += 8) {
    const int taken = static_cast<int>(std::min<std::int64_t>(8, count - i));
    std::uint64_t word = read_word(from + i / 8 * fields.bits, (taken * fields.bits + 7) / 8);
    from_fields(word, fields);
    write_word(word, codes + i, taken);
  }
}

/// A tensor of codes, a tile at a time and in rising order.
template <class>
class CodeTiles {
 public:
  static constexpr std::int64_t kSize = 2 * kTile;

  CodeTiles(const Layout& codes, const Shape& order) : size_(codes.size()) {
    elements_.open(codes, order);
    elements_.continue_to(size_);
  }

  /// Calls `visit(first, count, row, column)` for each tile, where rows have this length.
  template <class Visit>
  void for_each(std::int64_t length, Visit visit) const {
    for (std::int64_t row = 0; row * length < size_; ++row) {
      for (std::int64_t column = 0; column < length; column += kSize)
        visit(row * length + column, std::min(kSize, length - column), row, column);
    }
  }

  /// Positions [first, first + count) in their own type, once they have been checked.
  const void* read(const char* op, const Format& format, std::int64_t first, std::int64_t count) {
    void* const in_place = elements_.address(first, count);
    void* const dense = in_place != nullptr ? in_place : own_;
    if (in_place == nullptr) elements_.copy(Way::gather, first, count, dense, arena_);
    check_dense_codes(op, elements_.type(), dense, count, format);
    return dense;
  }

  /// Reads those, and writes their fields. It may write zeros up to `end`.
  void pack(const char* op, const Format& format, std::int64_t first, std::int64_t count,
            const Fields& fields, std::uint8_t* to, const std::uint8_t* end) {
    pack_fields(low_bytes(read(op, format, first, count), count), count, fields, to, end);
  }

  /// Reads fields, and holds their codes for the next two. It may read up to `end`.
  void unpack(const std::uint8_t* from, const std::uint8_t* end, const Fields& fields,
              std::int64_t count) {
    unpack_fields(from, end, fields, count, bytes_);
    unpacked_type_ = fields.shift != 0 ? ElementType::int8 : ElementType::uint8;
  }

  void check_unpacked(const char* op, const Format& format, std::int64_t count) const {
    check_dense_codes(op, unpacked_type_, bytes_, count, format);
  }

  void write_unpacked(std::int64_t first, std::int64_t count) {
    void* const in_place = elements_.address(first, count);
    void* const dense = in_place != nullptr ? in_place : own_;
    const std::int64_t done =
        convert_in_registers(unpacked_type_, bytes_, count, elements_.type(), dense);
    const int sign = unpacked_type_ == ElementType::int8 ? 0x80 : 0;
    with_integer_type(elements_.type(), [&](auto zero) {
      for (std::int64_t i = done; i < count; ++i)
        write_as<decltype(zero)>(dense, i, (bytes_[i] ^ sign) - sign);
    });
    if (in_place == nullptr) elements_.copy(Way::scatter, first, count, dense, arena_);
  }

 private:
  const std::uint8_t* low_bytes(const void* dense, std::int64_t count) {
    if (elements_.bytes() == 1) return static_cast<const std::uint8_t*>(dense);
    std::int64_t done = 0;
#if defined(FAKEQUANT_SIMD)
    if (elements_.bytes() == 4 && use_simd())
      done = CodeLoops::low_bytes(static_cast<const std::int32_t*>(dense), count, bytes_);
    if (elements_.bytes() == 2 && use_simd())
      done = CodeLoops::low_bytes(static_cast<const std::int16_t*>(dense), count, bytes_);
#endif
    with_integer_type(elements_.type(), [&](auto zero) {
      for (std::int64_t i = done; i < count; ++i)
        bytes_[i] = static_cast<std::uint8_t>(read_as<decltype(zero)>(dense, i));
    });
    return bytes_;
  }

  Arena arena_;
  Elements elements_;
  std::int64_t size_;
  std::int64_t* own_ = arena_.take<std::int64_t>(kSize);
  std::uint8_t* bytes_ = arena_.take<std::uint8_t>(kSize);
  ElementType unpacked_type_ = ElementType::uint8;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
