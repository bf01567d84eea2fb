// One AVX2 register of floats or doubles, whatever -march says.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fakequant/simd/float16.hpp"
#include "fakequant/simd/x86.hpp"

#define FAKEQUANT_SIMD __attribute__((target("avx2,fma,f16c,popcnt")))
#define FAKEQUANT_STREAMS
#define FAKEQUANT_REGISTER FAKEQUANT_SIMD __attribute__((always_inline)) static
#define FAKEQUANT_VECTOR "x"

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FAKEQUANT_ARITHMETIC(Element, suffix, mantissa_bits)              \
  using Mask = Type;                                                      \
  FAKEQUANT_X86_ARITHMETIC(Element, "vround", suffix, mantissa_bits)      \
  FAKEQUANT_X86_BINARY(less, "vcmplt_oq" suffix)                          \
  FAKEQUANT_X86_BINARY(less_equal, "vcmple_oq" suffix)                    \
  FAKEQUANT_X86_BINARY(equal, "vcmpeq" suffix)                            \
  FAKEQUANT_X86_BINARY(unordered, "vcmpunord" suffix)                     \
  FAKEQUANT_REGISTER Type swap_halves(Type a) noexcept {                  \
    __asm__("vperm2f128 {$1, %0, %0, %0|%0, %0, %0, 1}" : "+x"(a));       \
    return a;                                                             \
  }                                                                       \
  FAKEQUANT_REGISTER Type select(Mask mask, Type a, Type b) noexcept {    \
    Type result;                                                          \
    __asm__("vblendv" suffix " {%3, %2, %1, %0|%0, %1, %2, %3}"           \
            : "=x"(result)                                                \
            : "x"(b), FAKEQUANT_SOURCE(a), "x"(mask));                    \
    return result;                                                        \
  }                                                                       \
  /* `select` reads the sign bit alone. */                                \
  FAKEQUANT_REGISTER Mask sign_mask(Type a) noexcept { return a; }        \
  FAKEQUANT_REGISTER std::uint32_t bitset(Mask mask) noexcept {           \
    std::uint32_t set;                                                    \
    __asm__("vmovmsk" suffix " {%1, %0|%0, %1}" : "=r"(set) : "x"(mask)); \
    return set;                                                           \
  }
// NOLINTEND(bugprone-macro-parentheses)

namespace fakequant::detail::FAKEQUANT_ABI {

inline constexpr int kRegisterBytes = 32;
/// The low half of a register, whatever it holds.
using HalfRegister = std::uint64_t __attribute__((vector_size(16)));

FAKEQUANT_SIMD FAKEQUANT_INLINE HalfRegister load_half_register(const void* from) noexcept {
  HalfRegister half;
  std::memcpy(&half, from, sizeof half);
  return half;
}

template <class Type>
FAKEQUANT_SIMD FAKEQUANT_INLINE Type load_halves(const void* low, const void* high) noexcept {
  typedef std::uint64_t Unaligned
      __attribute__((vector_size(16), aligned(1), may_alias));  // NOLINT
  Type both;
  __asm__("vinsertf128 {$1, %2, %t1, %0|%0, %t1, %2, 1}"
          : "=x"(both)
          : "x"(load_half_register(low)), "m"(*static_cast<const Unaligned*>(high)));
  return both;
}

using FourFloats = float __attribute__((vector_size(16)));

/// Assembly that writes memory would make the compiler reload a loop's constants after it.
FAKEQUANT_SIMD FAKEQUANT_INLINE void stream_four(float* to, FourFloats four) noexcept {
#if defined(__clang__)
  __builtin_nontemporal_store(four, reinterpret_cast<FourFloats*>(to));
#else
  __builtin_ia32_movntps(to, four);
#endif
}

/// Until this, another thread may see later stores before those of `stream`.
FAKEQUANT_INLINE void finish_streaming() noexcept { __asm__ volatile("sfence" ::: "memory"); }

template <class T>
struct Register;

template <>
struct Register<float> {
  using Type = float __attribute__((vector_size(32)));
  using Bits = std::uint32_t __attribute__((vector_size(32)));
  typedef float Unaligned __attribute__((vector_size(32), aligned(1), may_alias));  // NOLINT
  FAKEQUANT_ARITHMETIC(float, "ps", 23)

  FAKEQUANT_REGISTER Type broadcast(float a) noexcept { return Type{a, a, a, a, a, a, a, a}; }
  FAKEQUANT_REGISTER Type round_to_float(Type a) noexcept { return a; }

  /// Writes to memory without reading it or keeping it cached. It goes in halves, so that the 16
  /// bytes to which `malloc` aligns are enough.
  FAKEQUANT_REGISTER void stream(float* to, Type a) noexcept {
    stream_four(to, FourFloats{a[0], a[1], a[2], a[3]});
    stream_four(to + 4, FourFloats{a[4], a[5], a[6], a[7]});
  }

  FAKEQUANT_REGISTER Type from_bitset(std::uint32_t set, int first) noexcept {
    const Bits lane = Bits{1, 2, 4, 8, 16, 32, 64, 128} << first;
    return reinterpret_cast<Type>((lane & set) == lane);
  }

  FAKEQUANT_REGISTER Type lookup(const float* table, int size, Type index) noexcept {
    const Type at = to_integers(index);
    if (size <= 16)
      return select(real(bits(at) << 28), permute(at, load(table + 8)), permute(at, load(table)));
    const Bits i = bits(at);
    return Type{table[i[0]], table[i[1]], table[i[2]], table[i[3]],
                table[i[4]], table[i[5]], table[i[6]], table[i[7]]};
  }

  template <bool Highest>
  FAKEQUANT_REGISTER float extreme_lane(Type a) noexcept {
    a = extreme<Highest>(a, swap_halves(a));
    a = extreme<Highest>(a, swap_quarters(a));
    return extreme<Highest>(a, swap_neighbours(a))[0];
  }

  /// Lane i is lane i ^ Distance.
  template <int Distance>
  FAKEQUANT_REGISTER Type partner(Type a) noexcept {
    return Distance == 1 ? swap_neighbours(a) : Distance == 2 ? swap_quarters(a) : swap_halves(a);
  }

  FAKEQUANT_REGISTER Type pick_of_eight(const float* eight, Type index) noexcept {
    return permute(index, load(eight));
  }

  FAKEQUANT_REGISTER Type pick_of_four(const float* four, const std::int32_t* indices) noexcept {
    typedef float Four __attribute__((vector_size(16), aligned(1), may_alias));  // NOLINT
    Type twice;
    __asm__("vbroadcastf128 {%1, %0|%0, %1}"
            : "=x"(twice)
            : "m"(*reinterpret_cast<const Four*>(four)));
    return permute_halves(twice, *reinterpret_cast<const Unaligned*>(indices));
  }

  /// Lane i is the lowest, or the highest, lane of the i-th register in `from`.
  template <bool Highest>
  FAKEQUANT_REGISTER Type extreme_of_each(const float* from) noexcept {
    const Type a = pair_up<Highest>(pair_up<Highest>(load(from), load(from + 8)),
                                    pair_up<Highest>(load(from + 16), load(from + 24)));
    const Type b = pair_up<Highest>(pair_up<Highest>(load(from + 32), load(from + 40)),
                                    pair_up<Highest>(load(from + 48), load(from + 56)));
    return extreme<Highest>(low_halves(a, b), high_halves(a, b));
  }

  FAKEQUANT_REGISTER Type load(const Half* from) noexcept {
    return from_halves(load_half_register(from));
  }
  FAKEQUANT_REGISTER void store(Half* to, Type a) noexcept {
    const HalfRegister halves = to_halves(a);
    std::memcpy(to, &halves, sizeof halves);
  }
  FAKEQUANT_REGISTER Type load(const BFloat16* from) noexcept {
    return real(widen_words(load_half_register(from)) << 16);
  }
  /// The first or the second of the two registers that 16 values fill.
  FAKEQUANT_REGISTER Type load_of_two(const MixedBFloat16* from, bool second) noexcept {
    const Type words = *reinterpret_cast<const Unaligned*>(from);
    return second ? last_words(Type{}, words) : first_words(Type{}, words);
  }
  /// Rounding works on words, and so on two registers at once. A NaN becomes 0x7FC0.
  template <class Target>
  FAKEQUANT_REGISTER void store_two(Target* to, Type a, Type b) noexcept {
    using Words = std::int16_t __attribute__((vector_size(32)));
    if (rarely(bitset(unordered(a, b)) != 0)) {
      a = select(unordered(a, a), from_bits(0x7FC00000U), a);
      b = select(unordered(b, b), from_bits(0x7FC00000U), b);
    }
    const Type lows_first = real(Bits{0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A, 0x05040100,
                                      0x0D0C0908, 0x07060302, 0x0F0E0B0A});
    a = permute_bytes(a, lows_first);
    b = permute_bytes(b, lows_first);
    const auto low = reinterpret_cast<Words>(first_pairs(a, b));
    const auto high = reinterpret_cast<Words>(second_pairs(a, b));
    const Words goes_up = ((low | (high & 1)) ^ std::int16_t{INT16_MIN}) > 0;
    Type words = subtract_words(reinterpret_cast<Type>(high), reinterpret_cast<Type>(goes_up));
    if constexpr (std::is_same_v<Target, BFloat16>) words = in_order(words);
    std::memcpy(to, &words, sizeof words);
  }
  template <class Byte, std::enable_if_t<sizeof(Byte) == 1, int> = 0>
  FAKEQUANT_REGISTER Type load(const Byte* from) noexcept {
    std::uint64_t eight = 0;
    std::memcpy(&eight, from, sizeof eight);
    const HalfRegister bytes{eight, 0};
    return from_integers(std::is_signed_v<Byte> ? widen_signed_bytes(bytes) : widen_bytes(bytes));
  }
  FAKEQUANT_REGISTER Type load(const double* from) noexcept {
    const auto* doubles = reinterpret_cast<const Unaligned*>(from);
    Type both;
    __asm__("vinsertf128 {$1, %2, %t1, %0|%0, %t1, %2, 1}"
            : "=x"(both)
            : "x"(from_doubles(doubles[0])), "x"(from_doubles(doubles[1])));
    return both;
  }
  FAKEQUANT_REGISTER Type load(const std::int16_t* from) noexcept {
    return from_integers(widen_signed_words(load_half_register(from)));
  }
  FAKEQUANT_REGISTER Type load(const std::uint16_t* from) noexcept {
    return from_integers(widen_words(load_half_register(from)));
  }
  FAKEQUANT_REGISTER Type load(const std::int32_t* from) noexcept {
    return from_integers(bits(*reinterpret_cast<const Unaligned*>(from)));
  }
  /// Stores the low 16 bits of each whole number.
  FAKEQUANT_REGISTER void store(std::uint16_t* to, Type a) noexcept {
    const Type low = real(bits(to_integers(a)) & 0xFFFFU);
    const Type words = in_order(pack_integers(low, low));
    std::memcpy(to, &words, 16);
  }
  /// Stores whole numbers, which saturate.
  FAKEQUANT_REGISTER void store(std::int32_t* to, Type a) noexcept {
    const Bits wholes = bits(to_integers(a)) ^ bits(less_equal(broadcast(0x1p31F), a));
    std::memcpy(to, &wholes, sizeof wholes);
  }

 private:
  FAKEQUANT_X86_UNARY(Type, to_integers, Type, "vcvttps2dq")
  FAKEQUANT_X86_UNARY(Type, from_integers, Bits, "vcvtdq2ps")
  FAKEQUANT_X86_UNARY(Type, from_halves, HalfRegister, "vcvtph2ps")
  FAKEQUANT_X86_UNARY(HalfRegister, from_doubles, Type, "vcvtpd2ps")
  FAKEQUANT_X86_UNARY(Bits, widen_words, HalfRegister, "vpmovzxwd")
  FAKEQUANT_X86_UNARY(Bits, widen_signed_words, HalfRegister, "vpmovsxwd")
  FAKEQUANT_X86_UNARY(Bits, widen_bytes, HalfRegister, "vpmovzxbd")
  FAKEQUANT_X86_UNARY(Bits, widen_signed_bytes, HalfRegister, "vpmovsxbd")
  FAKEQUANT_X86_UNARY_WITH(HalfRegister, to_halves, "vcvtps2ph", "0")
  FAKEQUANT_X86_UNARY_WITH(Type, swap_neighbours, "vpermilps", "0xB1")
  FAKEQUANT_X86_UNARY_WITH(Type, in_order, "vpermq", "0xD8")
  FAKEQUANT_X86_BINARY_WITH(even_lanes, "vshufps", "0x88")
  FAKEQUANT_X86_BINARY_WITH(odd_lanes, "vshufps", "0xDD")
  FAKEQUANT_X86_BINARY_WITH(low_halves, "vperm2f128", "0x20")
  FAKEQUANT_X86_BINARY_WITH(high_halves, "vperm2f128", "0x31")
  FAKEQUANT_X86_BINARY(permute, "vpermps")
  FAKEQUANT_X86_BINARY(permute_halves, "vpermilps")
  FAKEQUANT_X86_BINARY(permute_bytes, "vpshufb")
  FAKEQUANT_X86_BINARY(first_words, "vpunpcklwd")
  FAKEQUANT_X86_BINARY(last_words, "vpunpckhwd")
  FAKEQUANT_X86_BINARY(first_pairs, "vunpcklpd")
  FAKEQUANT_X86_BINARY(second_pairs, "vunpckhpd")
  FAKEQUANT_X86_BINARY(subtract_words, "vpsubw")
  FAKEQUANT_X86_BINARY(pack_integers, "vpackusdw")

  template <bool Highest>
  FAKEQUANT_REGISTER Type pair_up(Type a, Type b) noexcept {
    return extreme<Highest>(even_lanes(a, b), odd_lanes(a, b));
  }
};

template <>
struct Register<double> {
  using Type = double __attribute__((vector_size(32)));
  using Bits = std::uint64_t __attribute__((vector_size(32)));
  typedef double Unaligned __attribute__((vector_size(32), aligned(1), may_alias));  // NOLINT
  FAKEQUANT_ARITHMETIC(double, "pd", 52)

  FAKEQUANT_REGISTER Type broadcast(double a) noexcept { return Type{a, a, a, a}; }
  FAKEQUANT_REGISTER Type load(const float* from) noexcept {
    return from_floats(load_half_register(from));
  }
  FAKEQUANT_REGISTER Type load(const std::int32_t* from) noexcept {
    return from_integers(load_half_register(from));
  }
  FAKEQUANT_REGISTER void store(float* to, Type a) noexcept {
    const HalfRegister floats = to_floats(a);
    std::memcpy(to, &floats, sizeof floats);
  }
  FAKEQUANT_REGISTER Type round_to_float(Type a) noexcept { return from_floats(to_floats(a)); }

  FAKEQUANT_REGISTER Type sum_of_fours(const double* from) noexcept {
    const Type even =
        add(load_halves<Type>(from, from + 8), load_halves<Type>(from + 2, from + 10));
    const Type odd =
        add(load_halves<Type>(from + 4, from + 12), load_halves<Type>(from + 6, from + 14));
    return add(firsts(even, odd), seconds(even, odd));
  }

  FAKEQUANT_REGISTER Type from_bitset(std::uint32_t set, int first) noexcept {
    const Bits lane = Bits{1, 2, 4, 8} << first;
    return reinterpret_cast<Type>((lane & std::uint64_t{set}) == lane);
  }

  FAKEQUANT_REGISTER Type lookup(const float* table, int /*size*/, Type index) noexcept {
    return Type{table[static_cast<int>(index[0])], table[static_cast<int>(index[1])],
                table[static_cast<int>(index[2])], table[static_cast<int>(index[3])]};
  }

  template <bool Highest>
  FAKEQUANT_REGISTER double extreme_lane(Type a) noexcept {
    a = extreme<Highest>(a, swap_halves(a));
    return extreme<Highest>(a, swap_quarters(a))[0];
  }

 private:
  FAKEQUANT_X86_UNARY(Type, from_floats, HalfRegister, "vcvtps2pd")
  FAKEQUANT_X86_UNARY(Type, from_integers, HalfRegister, "vcvtdq2pd")
  FAKEQUANT_X86_BINARY(firsts, "vunpcklpd")
  FAKEQUANT_X86_BINARY(seconds, "vunpckhpd")
  FAKEQUANT_X86_UNARY(HalfRegister, to_floats, Type, "vcvtpd2ps")
};

}  // namespace fakequant::detail::FAKEQUANT_ABI

#undef FAKEQUANT_ARITHMETIC
#undef FAKEQUANT_VECTOR
#undef FAKEQUANT_REGISTER
