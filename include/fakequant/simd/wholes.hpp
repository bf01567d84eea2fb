// One register of 32-bit integers. No flag changes integer arithmetic, so the compiler's vector
// types do most of it, and only what they cannot say is written for each instruction set.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fakequant/simd/pack.hpp"

#if defined(FAKEQUANT_SIMD)

#define FAKEQUANT_REGISTER FAKEQUANT_SIMD __attribute__((always_inline)) static

namespace fakequant::detail::FAKEQUANT_ABI {

struct WholeRegister {
  template <class Element>
  struct Of {
    typedef Element Type __attribute__((vector_size(kRegisterBytes)));  // NOLINT(*-use-using)
  };
  using Type = std::int32_t __attribute__((vector_size(kRegisterBytes)));
  using Floats = Register<float>::Type;
  using Doubles = Register<double>::Type;
  static constexpr int kWidth = kRegisterBytes / 4;

  FAKEQUANT_REGISTER Type load(const void* from) noexcept {
    Type value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }
  FAKEQUANT_REGISTER Type wrapping_add(Type a, Type b) noexcept {
    using Bits = Register<float>::Bits;
    return reinterpret_cast<Type>(reinterpret_cast<Bits>(a) + reinterpret_cast<Bits>(b));
  }
  FAKEQUANT_REGISTER Type min(Type a, Type b) noexcept { return a < b ? a : b; }
  FAKEQUANT_REGISTER Type max(Type a, Type b) noexcept { return a > b ? a : b; }

  /// Stores four registers of levels as codes, which it clamps to a range that holds `zero_point`.
  template <class Code>
  FAKEQUANT_REGISTER void store(Code* to, const Type (&levels)[4], int zero_point, int lowest,
                                int highest) noexcept {
    if constexpr (sizeof(Code) == 1) {
      using Bytes = typename Of<Code>::Type;
      const Bytes low = Bytes{} + static_cast<Code>(lowest);
      const Bytes high = Bytes{} + static_cast<Code>(highest);
      auto codes = reinterpret_cast<Bytes>(
          to_bytes<std::is_signed_v<Code>>(levels, static_cast<std::int16_t>(zero_point)));
      codes = codes > low ? codes : low;
      codes = codes < high ? codes : high;
      std::memcpy(to, &codes, sizeof codes);
    } else {
      const Type low = Type{} + (lowest - zero_point);
      const Type high = Type{} + (highest - zero_point);
      FAKEQUANT_UNROLLED
      for (std::int64_t k = 0; k < 4; k += 2) {
        const Type codes = to_words(min(max(levels[k], low), high) + zero_point,
                                    min(max(levels[k + 1], low), high) + zero_point);
        std::memcpy(to + k * kWidth, &codes, sizeof codes);
      }
    }
  }

  /// Stores the low byte of each lane of four registers.
  FAKEQUANT_REGISTER void store_low_bytes(void* to, const Type (&a)[4]) noexcept {
    const Type low[] = {a[0] & 0xFF, a[1] & 0xFF, a[2] & 0xFF, a[3] & 0xFF};
    const Type bytes = to_bytes<false>(low, 0);
    std::memcpy(to, &bytes, sizeof bytes);
  }

  /// The low 32 bits of each. A bit is set in `lost` where they are not the whole number.
  FAKEQUANT_REGISTER Type load_narrowed(const std::int64_t* from, Type& lost) noexcept {
    const Type first = load(from);
    const Type second = load(from + kWidth / 2);
    const Type low = even_lanes(first, second);
    lost |= odd_lanes(first, second) ^ (low >> 31);
    return in_order(low);
  }

#if defined(FAKEQUANT_AVX2)

  // NOLINTBEGIN(bugprone-macro-parentheses)
#define FAKEQUANT_UNARY(Result, name, Source, instruction)           \
  FAKEQUANT_REGISTER Result name(Source a) noexcept {                \
    Result result;                                                   \
    __asm__(instruction " {%1, %0|%0, %1}" : "=x"(result) : "x"(a)); \
    return result;                                                   \
  }
#define FAKEQUANT_BINARY(Result, name, instruction, att, intel)    \
  FAKEQUANT_REGISTER Result name(Type a, Type b) noexcept {        \
    Result result;                                                 \
    __asm__(instruction " {" att "%2, %1, %0|%0, %1, %2" intel "}" \
            : "=x"(result)                                         \
            : "x"(a), "x"(b));                                     \
    return result;                                                 \
  }
  // NOLINTEND(bugprone-macro-parentheses)

  FAKEQUANT_UNARY(Floats, to_floats, Type, "vcvtdq2ps")
  FAKEQUANT_UNARY(Type, nearest, Floats, "vcvtps2dq")
  FAKEQUANT_UNARY(Type, magnitude, Type, "vpabsd")
  /// `a`, which must be 0 where `b` is, times the sign of `b`.
  FAKEQUANT_BINARY(Type, signed_like, "vpsignd", "", "")

  /// Each makes doubles of half of the lanes, from their low and high words. `even_lanes` of the
  /// two gives the low words again.
  FAKEQUANT_BINARY(Doubles, first_pairs, "vpunpckldq", "", "")
  FAKEQUANT_BINARY(Doubles, second_pairs, "vpunpckhdq", "", "")
  FAKEQUANT_BINARY(Type, even_lanes, "vshufps", "$0x88, ", ", 0x88")

  /// A register is made of parts of 16 bytes. This loads them from places `apart` bytes apart.
  FAKEQUANT_REGISTER Type load_parts(const char* from, std::int64_t apart) noexcept {
    return load_halves<Type>(from, from + apart);
  }

  /// In each part, the first or the last elements of `a` and `b` in turn.
  template <int Bytes, bool Last>
  FAKEQUANT_REGISTER Type interleave(Type a, Type b) noexcept {
    if constexpr (Bytes == 1) return Last ? last_bytes(a, b) : first_bytes(a, b);
    if constexpr (Bytes == 2) return Last ? last_words(a, b) : first_words(a, b);
    return reinterpret_cast<Type>(Last ? second_pairs(a, b) : first_pairs(a, b));
  }

  /// floor(a * b / 2^31), after adding a half if it `Rounds`. `b` is not negative.
  template <bool Rounds>
  FAKEQUANT_REGISTER Type high_product(Type a, Type b) noexcept {
    const Pairs half = Pairs{} + (Rounds ? 1U << 30 : 0U);
    const Pairs even = even_products(a, b) + half;
    Pairs odd = even_products(odd_twice(a), odd_twice(b)) + half;
    __asm__("vpaddq %0, %0, %0" : "+x"(odd));  // more units add than shift
    return alternate(reinterpret_cast<Type>(even >> 31), reinterpret_cast<Type>(odd));
  }

  /// Four registers, each plus `shift`, saturated to signed or unsigned bytes.
  template <bool Signed>
  FAKEQUANT_REGISTER Type to_bytes(const Type (&a)[4], std::int16_t shift) noexcept {
    const auto shifts = reinterpret_cast<Type>(Of<std::int16_t>::Type{} + shift);
    const Type low = add_words(pack(a[0], a[1]), shifts);
    const Type high = add_words(pack(a[2], a[3]), shifts);
    return permute(Type{0, 4, 1, 5, 2, 6, 3, 7},
                   Signed ? pack_words(low, high) : pack_unsigned_words(low, high));
  }

  /// Two registers of numbers that 16 bits hold.
  FAKEQUANT_REGISTER Type to_words(Type a, Type b) noexcept { return in_order(pack(a, b)); }

 private:
  using Pairs = Register<double>::Bits;

  FAKEQUANT_UNARY(Type, odd_twice, Type, "vmovshdup")
  FAKEQUANT_BINARY(Pairs, even_products, "vpmuldq", "", "")
  FAKEQUANT_BINARY(Type, alternate, "vpblendd", "$0xAA, ", ", 0xAA")
  FAKEQUANT_BINARY(Type, odd_lanes, "vshufps", "$0xDD, ", ", 0xDD")
  FAKEQUANT_BINARY(Type, first_bytes, "vpunpcklbw", "", "")
  FAKEQUANT_BINARY(Type, last_bytes, "vpunpckhbw", "", "")
  FAKEQUANT_BINARY(Type, first_words, "vpunpcklwd", "", "")
  FAKEQUANT_BINARY(Type, last_words, "vpunpckhwd", "", "")
  FAKEQUANT_BINARY(Type, pack, "vpackssdw", "", "")
  FAKEQUANT_BINARY(Type, add_words, "vpaddsw", "", "")
  FAKEQUANT_BINARY(Type, pack_words, "vpacksswb", "", "")
  FAKEQUANT_BINARY(Type, pack_unsigned_words, "vpackuswb", "", "")
  FAKEQUANT_BINARY(Type, permute, "vpermd", "", "")
#undef FAKEQUANT_BINARY
#undef FAKEQUANT_UNARY

  /// Instructions that join two registers do so in each half by itself.
  FAKEQUANT_REGISTER Type in_order(Type a) noexcept {
    __asm__("vpermq {$0xD8, %0, %0|%0, %0, 0xD8}" : "+x"(a));
    return a;
  }

#else

  FAKEQUANT_REGISTER Floats to_floats(Type a) noexcept { return vcvtq_f32_s32(a); }
  FAKEQUANT_REGISTER Type nearest(Floats a) noexcept { return vcvtnq_s32_f32(a); }
  FAKEQUANT_REGISTER Type magnitude(Type a) noexcept { return vabsq_s32(a); }
  FAKEQUANT_REGISTER Type signed_like(Type a, Type b) noexcept { return b < 0 ? -a : a; }

  FAKEQUANT_REGISTER Doubles first_pairs(Type low, Type high) noexcept {
    return vreinterpretq_f64_s32(vzip1q_s32(low, high));
  }
  FAKEQUANT_REGISTER Doubles second_pairs(Type low, Type high) noexcept {
    return vreinterpretq_f64_s32(vzip2q_s32(low, high));
  }
  FAKEQUANT_REGISTER Type even_lanes(Type a, Type b) noexcept { return vuzp1q_s32(a, b); }
  FAKEQUANT_REGISTER Type load_parts(const char* from, std::int64_t /*apart*/) noexcept {
    return load(from);
  }

  template <int Bytes, bool Last>
  FAKEQUANT_REGISTER Type interleave(Type a, Type b) noexcept {
    if constexpr (Bytes == 1)
      return vreinterpretq_s32_s8(
          vzipq_s8(vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b)).val[Last]);
    if constexpr (Bytes == 2) {
      return vreinterpretq_s32_s16(
          vzipq_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b)).val[Last]);
    }
    return vzipq_s32(a, b).val[Last];
  }

  template <bool Rounds>
  FAKEQUANT_REGISTER Type high_product(Type a, Type b) noexcept {
    return Rounds ? vqrdmulhq_s32(a, b) : vqdmulhq_s32(a, b);
  }

  template <bool Signed>
  FAKEQUANT_REGISTER Type to_bytes(const Type (&a)[4], std::int16_t shift) noexcept {
    const int16x8_t low = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(a[0]), a[1]), vdupq_n_s16(shift));
    const int16x8_t high = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(a[2]), a[3]), vdupq_n_s16(shift));
    return Signed ? vreinterpretq_s32_s8(vqmovn_high_s16(vqmovn_s16(low), high))
                  : vreinterpretq_s32_u8(vqmovun_high_s16(vqmovun_s16(low), high));
  }

  FAKEQUANT_REGISTER Type to_words(Type a, Type b) noexcept {
    return vreinterpretq_s32_s16(vmovn_high_s32(vmovn_s32(a), b));
  }

 private:
  FAKEQUANT_REGISTER Type odd_lanes(Type a, Type b) noexcept { return vuzp2q_s32(a, b); }
  FAKEQUANT_REGISTER Type in_order(Type a) noexcept { return a; }

#endif
};

}  // namespace fakequant::detail::FAKEQUANT_ABI

#undef FAKEQUANT_REGISTER

#endif
