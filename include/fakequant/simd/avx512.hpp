// One AVX-512 register of floats, whatever -march says. Its doubles serve only those floats.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fakequant/simd/avx2.hpp"

#define FAKEQUANT_WIDE \
  __attribute__((target("avx2,fma,f16c,popcnt,avx512f,avx512dq,avx512bw,avx512vl")))
#define FAKEQUANT_REGISTER FAKEQUANT_WIDE __attribute__((always_inline)) static
#define FAKEQUANT_VECTOR "v"

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FAKEQUANT_TO_MASK(name, Source, instruction, constraint)                                   \
  FAKEQUANT_REGISTER Mask name(Source a, Source b) noexcept {                                      \
    Mask result;                                                                                   \
    __asm__(instruction " {%2, %1, %0|%0, %1, %2}" : "=k"(result) : constraint(a), constraint(b)); \
    return result;                                                                                 \
  }
// NOLINTEND(bugprone-macro-parentheses)

namespace fakequant::detail::FAKEQUANT_ABI::avx512 {

inline constexpr int kRegisterBytes = 64;

template <class T>
struct Register;

template <>
struct Register<float> {
  using Type = float __attribute__((vector_size(64)));
  using Bits = std::uint32_t __attribute__((vector_size(64)));
  typedef float Unaligned __attribute__((vector_size(64), aligned(1), may_alias));  // NOLINT
  /// A bit for each lane. In the bitwise functions it stands for lanes of all ones or all zeros,
  /// which is what a mask is in the other instruction sets.
  using Mask = std::uint16_t;

  FAKEQUANT_X86_ARITHMETIC(float, "vrndscale", "ps", 23)
  FAKEQUANT_TO_MASK(less, Type, "vcmplt_oqps", "v")
  FAKEQUANT_TO_MASK(less_equal, Type, "vcmple_oqps", "v")
  FAKEQUANT_TO_MASK(equal, Type, "vcmpeqps", "v")
  FAKEQUANT_TO_MASK(unordered, Type, "vcmpunordps", "v")
  FAKEQUANT_TO_MASK(bit_and, Mask, "kandw", "k")
  FAKEQUANT_TO_MASK(bit_or, Mask, "korw", "k")
  FAKEQUANT_REGISTER Type select(Mask mask, Type a, Type b) noexcept {
    Type result;
    __asm__("vblendmps {%2, %1, %0%{%3%}|%0%{%3%}, %1, %2}"
            : "=v"(result)
            : "v"(b), FAKEQUANT_SOURCE(a), "Yk"(mask));
    return result;
  }
  FAKEQUANT_REGISTER Type bit_and(Mask mask, Type a) noexcept {
    Type result;
    __asm__("vmovups {%1, %0%{%2%}%{z%}|%0%{%2%}%{z%}, %1}"
            : "=v"(result)
            : FAKEQUANT_SOURCE(a), "Yk"(mask));
    return result;
  }
  FAKEQUANT_REGISTER Type bit_or(Mask mask, Type a) noexcept {
    return select(mask, real(~Bits{}), a);
  }
  FAKEQUANT_REGISTER Type bit_subtract(Type a, Mask mask) noexcept {
    __asm__("vpsubd {%1, %0, %0%{%2%}|%0%{%2%}, %0, %1}" : "+v"(a) : "v"(~Bits{}), "Yk"(mask));
    return a;
  }
  FAKEQUANT_REGISTER Mask sign_mask(Type a) noexcept {
    Mask result;
    __asm__("vpmovd2m {%1, %0|%0, %1}" : "=k"(result) : "v"(a));
    return result;
  }
  FAKEQUANT_REGISTER std::uint32_t bitset(Mask mask) noexcept { return mask; }

  FAKEQUANT_REGISTER Type broadcast(float a) noexcept {
    return Type{a, a, a, a, a, a, a, a, a, a, a, a, a, a, a, a};
  }
  FAKEQUANT_REGISTER Type round_to_float(Type a) noexcept { return a; }

  /// It goes in quarters, so that the 16 bytes to which `malloc` aligns are enough.
  FAKEQUANT_REGISTER void stream(float* to, Type a) noexcept {
    stream_four(to, FourFloats{a[0], a[1], a[2], a[3]});
    stream_four(to + 4, second_four(a));
    stream_four(to + 8, third_four(a));
    stream_four(to + 12, last_four(a));
  }

  FAKEQUANT_REGISTER Mask from_bitset(std::uint32_t set, int first) noexcept {
    return static_cast<Mask>(set >> first);
  }

  FAKEQUANT_REGISTER Type lookup(const float* table, int size, Type index) noexcept {
    const Bits i = bits(to_integers(index));
    if (size <= 16) return permute(real(i), load(table));
    return Type{table[i[0]],  table[i[1]],  table[i[2]],  table[i[3]], table[i[4]],  table[i[5]],
                table[i[6]],  table[i[7]],  table[i[8]],  table[i[9]], table[i[10]], table[i[11]],
                table[i[12]], table[i[13]], table[i[14]], table[i[15]]};
  }

  template <bool Highest>
  FAKEQUANT_REGISTER float extreme_lane(Type a) noexcept {
    a = extreme<Highest>(a, partner<8>(a));
    a = extreme<Highest>(a, partner<4>(a));
    a = extreme<Highest>(a, partner<2>(a));
    return extreme<Highest>(a, partner<1>(a))[0];
  }

  /// Lane i is lane i ^ Distance.
  template <int Distance>
  FAKEQUANT_REGISTER Type partner(Type a) noexcept {
    if constexpr (Distance < 4) return Distance == 1 ? swap_neighbours(a) : swap_quarters(a);
    return Distance == 4 ? swap_fours(a, a) : swap_eights(a, a);
  }

  FAKEQUANT_REGISTER Type pick_of_eight(const float* eight, Type index) noexcept {
    Type twice;
    __asm__("vbroadcastf32x8 {%1, %0|%0, %1}"
            : "=v"(twice)
            : "m"(*reinterpret_cast<const Eight*>(eight)));
    return permute(index, twice);
  }

  FAKEQUANT_REGISTER Type pick_of_four(const float* four, const std::int32_t* indices) noexcept {
    Type repeated;
    __asm__("vbroadcastf32x4 {%1, %0|%0, %1}"
            : "=v"(repeated)
            : "m"(*reinterpret_cast<const Four*>(four)));
    return permute_fours(repeated, *reinterpret_cast<const Unaligned*>(indices));
  }

  /// Lane i is the lowest, or the highest, lane of the i-th register in `from`.
  template <bool Highest>
  FAKEQUANT_REGISTER Type extreme_of_each(const float* from) noexcept {
    return pair_up_fours<Highest>(
        pair_up_fours<Highest>(of_four<Highest>(from), of_four<Highest>(from + 64)),
        pair_up_fours<Highest>(of_four<Highest>(from + 128), of_four<Highest>(from + 192)));
  }

  FAKEQUANT_REGISTER Type load(const Half* from) noexcept { return from_halves(load_words(from)); }
  FAKEQUANT_REGISTER void store(Half* to, Type a) noexcept {
    const Words halves = to_halves(a);
    std::memcpy(to, &halves, sizeof halves);
  }
  FAKEQUANT_REGISTER Type load(const BFloat16* from) noexcept {
    const Bits to_high_words = Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    Type result;
    __asm__("vpermw {%g2, %1, %0%{%3%}%{z%}|%0%{%3%}%{z%}, %1, %g2}"
            : "=v"(result)
            : "v"(to_high_words), "v"(load_words(from)), "Yk"(0xAAAAAAAAU));
    return result;
  }
  /// The processor's own conversion would flush subnormals.
  FAKEQUANT_REGISTER void store(BFloat16* to, Type a) noexcept {
    const Mask is_odd = share_bits(a, real(Bits{} + 0x10000U));
    const Type half = select(is_odd, real(Bits{} + 0x8000U), real(Bits{} + 0x7FFFU));
    const Type rounded =
        select(unordered(a, a), from_bits(0x7FC00000U), real(bits(a) + bits(half)));
    const Bits high_words = Bits{0, 1, 2, 3, 4, 5, 6, 7} * 0x40004U + 0x30001U;
    Words words;
    __asm__("vpermw {%2, %1, %g0|%g0, %1, %2}" : "=v"(words) : "v"(high_words), "v"(rounded));
    std::memcpy(to, &words, sizeof words);
  }
  template <class Byte, std::enable_if_t<sizeof(Byte) == 1, int> = 0>
  FAKEQUANT_REGISTER Type load(const Byte* from) noexcept {
    const HalfRegister bytes = load_half_register(from);
    return from_integers(std::is_signed_v<Byte> ? widen_signed_bytes(bytes) : widen_bytes(bytes));
  }
  FAKEQUANT_REGISTER Type load(const double* from) noexcept {
    const auto* doubles = reinterpret_cast<const Unaligned*>(from);
    Type both;
    __asm__("vinsertf32x8 {$1, %2, %g1, %0|%0, %g1, %2, 1}"
            : "=v"(both)
            : "v"(from_doubles(doubles[0])), "v"(from_doubles(doubles[1])));
    return both;
  }
  FAKEQUANT_REGISTER Type load(const std::int16_t* from) noexcept {
    return from_integers(widen_signed_words(load_words(from)));
  }
  FAKEQUANT_REGISTER Type load(const std::uint16_t* from) noexcept {
    return from_integers(widen_words(load_words(from)));
  }
  FAKEQUANT_REGISTER Type load(const std::int32_t* from) noexcept {
    return from_integers(bits(*reinterpret_cast<const Unaligned*>(from)));
  }
  /// These two store the low bits of each whole number.
  FAKEQUANT_REGISTER void store(std::uint8_t* to, Type a) noexcept {
    const HalfRegister bytes = narrow_to_bytes(to_integers(a));
    std::memcpy(to, &bytes, sizeof bytes);
  }
  FAKEQUANT_REGISTER void store(std::uint16_t* to, Type a) noexcept {
    const Words words = narrow_to_words(to_integers(a));
    std::memcpy(to, &words, sizeof words);
  }
  /// Stores whole numbers, which saturate.
  FAKEQUANT_REGISTER void store(std::int32_t* to, Type a) noexcept {
    const Type wholes =
        select(less_equal(broadcast(0x1p31F), a), from_bits(INT32_MAX), to_integers(a));
    std::memcpy(to, &wholes, sizeof wholes);
  }

 private:
  using Words = std::uint16_t __attribute__((vector_size(32)));

  typedef float Four __attribute__((vector_size(16), aligned(1), may_alias));   // NOLINT
  typedef float Eight __attribute__((vector_size(32), aligned(1), may_alias));  // NOLINT

  FAKEQUANT_REGISTER Words load_words(const void* from) noexcept {
    Words words;
    std::memcpy(&words, from, sizeof words);
    return words;
  }

  FAKEQUANT_X86_UNARY(Type, to_integers, Type, "vcvttps2dq")
  FAKEQUANT_X86_UNARY(Type, from_integers, Bits, "vcvtdq2ps")
  FAKEQUANT_X86_UNARY(Type, from_halves, Words, "vcvtph2ps")
  FAKEQUANT_X86_UNARY(Words, from_doubles, Type, "vcvtpd2ps")
  FAKEQUANT_X86_UNARY(Bits, widen_words, Words, "vpmovzxwd")
  FAKEQUANT_X86_UNARY(Bits, widen_signed_words, Words, "vpmovsxwd")
  FAKEQUANT_X86_UNARY(Bits, widen_bytes, HalfRegister, "vpmovzxbd")
  FAKEQUANT_X86_UNARY(Bits, widen_signed_bytes, HalfRegister, "vpmovsxbd")
  FAKEQUANT_X86_UNARY(Words, narrow_to_words, Type, "vpmovdw")
  FAKEQUANT_X86_UNARY(HalfRegister, narrow_to_bytes, Type, "vpmovdb")
  FAKEQUANT_TO_MASK(share_bits, Type, "vptestmd", "v")
  FAKEQUANT_X86_UNARY_WITH(Words, to_halves, "vcvtps2ph", "0")
  FAKEQUANT_X86_UNARY_WITH(Type, swap_neighbours, "vpermilps", "0xB1")
  FAKEQUANT_X86_UNARY_WITH(FourFloats, second_four, "vextractf32x4", "1")
  FAKEQUANT_X86_UNARY_WITH(FourFloats, third_four, "vextractf32x4", "2")
  FAKEQUANT_X86_UNARY_WITH(FourFloats, last_four, "vextractf32x4", "3")
  FAKEQUANT_X86_BINARY_WITH(swap_fours, "vshuff32x4", "0xB1")
  FAKEQUANT_X86_BINARY_WITH(swap_eights, "vshuff32x4", "0x4E")
  FAKEQUANT_X86_BINARY_WITH(even_lanes, "vshufps", "0x88")
  FAKEQUANT_X86_BINARY_WITH(odd_lanes, "vshufps", "0xDD")
  FAKEQUANT_X86_BINARY_WITH(even_fours, "vshuff32x4", "0x88")
  FAKEQUANT_X86_BINARY_WITH(odd_fours, "vshuff32x4", "0xDD")
  FAKEQUANT_X86_BINARY(permute, "vpermps")
  FAKEQUANT_X86_BINARY(permute_fours, "vpermilps")

  template <bool Highest>
  FAKEQUANT_REGISTER Type pair_up(Type a, Type b) noexcept {
    return extreme<Highest>(even_lanes(a, b), odd_lanes(a, b));
  }
  template <bool Highest>
  FAKEQUANT_REGISTER Type pair_up_fours(Type a, Type b) noexcept {
    return extreme<Highest>(even_fours(a, b), odd_fours(a, b));
  }
  /// Each four lanes get the extremes of the same four lanes of each of four registers.
  template <bool Highest>
  FAKEQUANT_REGISTER Type of_four(const float* from) noexcept {
    return pair_up<Highest>(pair_up<Highest>(load(from), load(from + 16)),
                            pair_up<Highest>(load(from + 32), load(from + 48)));
  }
};

template <>
struct Register<double> {
  using Type = double __attribute__((vector_size(64)));
  typedef double Unaligned __attribute__((vector_size(64), aligned(1), may_alias));  // NOLINT
  using Mask = std::uint8_t;

  FAKEQUANT_X86_BINARY(subtract, "vsubpd")
  FAKEQUANT_X86_BINARY(multiply, "vmulpd")
  FAKEQUANT_REGISTER Type load(const float* from) noexcept {
    Eight floats;
    std::memcpy(&floats, from, sizeof floats);
    return from_floats(floats);
  }
  FAKEQUANT_REGISTER void store(double* to, Type a) noexcept {
    *reinterpret_cast<Unaligned*>(to) = a;
  }

 private:
  using Eight = float __attribute__((vector_size(32)));
  FAKEQUANT_X86_UNARY(Type, from_floats, Eight, "vcvtps2pd")
};

}  // namespace fakequant::detail::FAKEQUANT_ABI::avx512

#undef FAKEQUANT_TO_MASK
#undef FAKEQUANT_VECTOR
#undef FAKEQUANT_REGISTER
