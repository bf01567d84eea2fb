// One register of 32-bit integers. No flag changes integer arithmetic, so the compiler's vector
// types do most of it, and only what they cannot say is written for each instruction set.
#pragma once

#include <cstdint>
#include <cstring>

#include "fakequant/simd/pack.hpp"

#if defined(FAKEQUANT_SIMD)

#define FAKEQUANT_REGISTER FAKEQUANT_SIMD __attribute__((always_inline)) static

namespace fakequant::detail::FAKEQUANT_ABI {

struct WholeRegister {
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

  /// Half of the lanes, and the way back from two halves, with ties to even.
  template <int Half>
  FAKEQUANT_REGISTER Doubles to_doubles(Type a) noexcept {
    return widen(Four{a[4 * Half], a[4 * Half + 1], a[4 * Half + 2], a[4 * Half + 3]});
  }
  FAKEQUANT_REGISTER Type nearest(Doubles low, Doubles high) noexcept {
    // Each sum has its whole number in its low bits.
    const Doubles carrier = Register<double>::broadcast(0x1.8p52);
    return in_order(even_lanes(reinterpret_cast<Type>(Register<double>::add(low, carrier)),
                               reinterpret_cast<Type>(Register<double>::add(high, carrier))));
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

  /// These store four registers of numbers that their type holds.
  FAKEQUANT_REGISTER void store(std::int8_t* to, const Type (&a)[4]) noexcept {
    const Type bytes = pack_words(pack(a[0], a[1]), pack(a[2], a[3]));
    put(to, permute(Type{0, 4, 1, 5, 2, 6, 3, 7}, bytes));
  }
  FAKEQUANT_REGISTER void store(std::uint8_t* to, const Type (&a)[4]) noexcept {
    const Type bytes = pack_unsigned_words(pack(a[0], a[1]), pack(a[2], a[3]));
    put(to, permute(Type{0, 4, 1, 5, 2, 6, 3, 7}, bytes));
  }
  FAKEQUANT_REGISTER void store(std::int16_t* to, const Type (&a)[4]) noexcept {
    put(to, in_order(pack(a[0], a[1])));
    put(to + 16, in_order(pack(a[2], a[3])));
  }

 private:
  using Four = std::int32_t __attribute__((vector_size(16)));
  using Pairs = Register<double>::Bits;

  FAKEQUANT_UNARY(Doubles, widen, Four, "vcvtdq2pd")
  FAKEQUANT_UNARY(Type, odd_twice, Type, "vmovshdup")
  FAKEQUANT_BINARY(Pairs, even_products, "vpmuldq", "", "")
  FAKEQUANT_BINARY(Type, alternate, "vpblendd", "$0xAA, ", ", 0xAA")
  FAKEQUANT_BINARY(Type, even_lanes, "vshufps", "$0x88, ", ", 0x88")
  FAKEQUANT_BINARY(Type, odd_lanes, "vshufps", "$0xDD, ", ", 0xDD")
  FAKEQUANT_BINARY(Type, pack, "vpackssdw", "", "")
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
  FAKEQUANT_REGISTER void put(void* to, Type a) noexcept { std::memcpy(to, &a, sizeof a); }

#else

  FAKEQUANT_REGISTER Floats to_floats(Type a) noexcept { return vcvtq_f32_s32(a); }
  FAKEQUANT_REGISTER Type nearest(Floats a) noexcept { return vcvtnq_s32_f32(a); }

  template <int Half>
  FAKEQUANT_REGISTER Doubles to_doubles(Type a) noexcept {
    return vcvtq_f64_s64(vmovl_s32(Half == 0 ? vget_low_s32(a) : vget_high_s32(a)));
  }
  FAKEQUANT_REGISTER Type nearest(Doubles low, Doubles high) noexcept {
    return vcombine_s32(vmovn_s64(vcvtnq_s64_f64(low)), vmovn_s64(vcvtnq_s64_f64(high)));
  }

  template <bool Rounds>
  FAKEQUANT_REGISTER Type high_product(Type a, Type b) noexcept {
    return Rounds ? vqrdmulhq_s32(a, b) : vqdmulhq_s32(a, b);
  }

  template <class Code>
  FAKEQUANT_REGISTER void store(Code* to, const Type (&a)[4]) noexcept {
    const int16x8_t words[] = {vcombine_s16(vmovn_s32(a[0]), vmovn_s32(a[1])),
                               vcombine_s16(vmovn_s32(a[2]), vmovn_s32(a[3]))};
    if constexpr (sizeof(Code) == 2) {
      std::memcpy(to, words, sizeof words);
    } else {
      const int8x16_t bytes = vcombine_s8(vmovn_s16(words[0]), vmovn_s16(words[1]));
      std::memcpy(to, &bytes, sizeof bytes);
    }
  }

 private:
  FAKEQUANT_REGISTER Type even_lanes(Type a, Type b) noexcept { return vuzp1q_s32(a, b); }
  FAKEQUANT_REGISTER Type odd_lanes(Type a, Type b) noexcept { return vuzp2q_s32(a, b); }
  FAKEQUANT_REGISTER Type in_order(Type a) noexcept { return a; }

#endif
};

}  // namespace fakequant::detail::FAKEQUANT_ABI

#undef FAKEQUANT_REGISTER

#endif
