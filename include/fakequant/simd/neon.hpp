// One NEON register of floats or doubles. Every 64-bit Arm CPU has them.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

#include "fakequant/simd/float16.hpp"

#define FAKEQUANT_SIMD
#define FAKEQUANT_REGISTER __attribute__((always_inline)) static

// Float arithmetic is assembly: compilers fuse, reorder and approximate even the intrinsics.
#define FAKEQUANT_BINARY(name, instruction, lanes)                                              \
  FAKEQUANT_REGISTER Type name(Type a, Type b) noexcept {                                       \
    Type result;                                                                                \
    __asm__(instruction " %0" lanes ", %1" lanes ", %2" lanes : "=w"(result) : "w"(a), "w"(b)); \
    return result;                                                                              \
  }

#define FAKEQUANT_ROUND(name, instruction, lanes)                          \
  FAKEQUANT_REGISTER Type name(Type a) noexcept {                          \
    Type result;                                                           \
    __asm__(instruction " %0" lanes ", %1" lanes : "=w"(result) : "w"(a)); \
    return result;                                                         \
  }

// What floats and doubles share; `shift` is the mantissa's width. NOLINTBEGIN(*-macro-parentheses)
#define FAKEQUANT_ARITHMETIC(Element, lanes, f, u, shift)                                         \
  using Mask = Type;                                                                              \
  FAKEQUANT_BINARY(add, "fadd", lanes)                                                            \
  FAKEQUANT_BINARY(subtract, "fsub", lanes)                                                       \
  FAKEQUANT_BINARY(multiply, "fmul", lanes)                                                       \
  FAKEQUANT_BINARY(divide, "fdiv", lanes)                                                         \
  FAKEQUANT_BINARY(greater, "fcmgt", lanes)                                                       \
  FAKEQUANT_BINARY(greater_equal, "fcmge", lanes)                                                 \
  FAKEQUANT_BINARY(equal, "fcmeq", lanes)                                                         \
  FAKEQUANT_ROUND(round_half_even, "frintn", lanes)                                               \
  FAKEQUANT_ROUND(floor, "frintm", lanes)                                                         \
  FAKEQUANT_ROUND(ceil, "frintp", lanes)                                                          \
  FAKEQUANT_ROUND(trunc, "frintz", lanes)                                                         \
  FAKEQUANT_REGISTER Type fma(Type a, Type b, Type c) noexcept {                                  \
    __asm__("fmla %0" lanes ", %1" lanes ", %2" lanes : "+w"(c) : "w"(a), "w"(b));                \
    return c;                                                                                     \
  }                                                                                               \
  FAKEQUANT_REGISTER Type add_product(Type sum, Type a, Type b) noexcept {                        \
    return fma(a, b, sum);                                                                        \
  }                                                                                               \
  /* Keeps a constant such as -0 or NaN from being simplified. */                                 \
  FAKEQUANT_REGISTER Type opaque(Type a) noexcept {                                               \
    __asm__("" : "+w"(a));                                                                        \
    return a;                                                                                     \
  }                                                                                               \
  template <bool Highest>                                                                         \
  FAKEQUANT_REGISTER Type extreme(Type a, Type b) noexcept {                                      \
    return Highest ? max(a, b) : min(a, b);                                                       \
  }                                                                                               \
  FAKEQUANT_REGISTER Bits bits(Type a) noexcept { return vreinterpretq_##u##_##f(opaque(a)); }    \
  FAKEQUANT_REGISTER Type real(Bits a) noexcept { return opaque(vreinterpretq_##f##_##u(a)); }    \
  FAKEQUANT_REGISTER Type broadcast(Element value) noexcept { return vdupq_n_##f(value); }        \
  FAKEQUANT_REGISTER Type from_bits(BitsOf<Element> a) noexcept { return real(vdupq_n_##u(a)); }  \
  FAKEQUANT_REGISTER Type load(const Element* from) noexcept { return vld1q_##f(from); }          \
  FAKEQUANT_REGISTER void store(Element* to, Type a) noexcept { vst1q_##f(to, a); }               \
  FAKEQUANT_REGISTER Type shift_to_exponent(Type a) noexcept { return real(bits(a) << shift); }   \
  FAKEQUANT_REGISTER Type shift_from_exponent(Type a) noexcept { return real(bits(a) >> shift); } \
  FAKEQUANT_REGISTER Type bit_and(Type a, Type b) noexcept { return real(bits(a) & bits(b)); }    \
  FAKEQUANT_REGISTER Type bit_or(Type a, Type b) noexcept { return real(bits(a) | bits(b)); }     \
  FAKEQUANT_REGISTER Type bit_subtract(Type a, Type b) noexcept {                                 \
    return real(bits(a) - bits(b));                                                               \
  }                                                                                               \
  FAKEQUANT_REGISTER Type less(Type a, Type b) noexcept { return greater(b, a); }                 \
  FAKEQUANT_REGISTER Type less_equal(Type a, Type b) noexcept { return greater_equal(b, a); }     \
  FAKEQUANT_REGISTER Type unordered(Type a, Type b) noexcept {                                    \
    return real(~(bits(equal(a, a)) & bits(equal(b, b))));                                        \
  }                                                                                               \
  FAKEQUANT_REGISTER Type select(Type mask, Type a, Type b) noexcept {                            \
    return real(vbslq_##u(bits(mask), bits(a), bits(b)));                                         \
  }                                                                                               \
  FAKEQUANT_REGISTER Type sign_mask(Type a) noexcept {                                            \
    return real(Bits{} - (bits(a) >> (8 * sizeof a[0] - 1)));                                     \
  }                                                                                               \
  /* Not fmin and fmax, which treat NaN and zeros in their own way. */                            \
  FAKEQUANT_REGISTER Type min(Type a, Type b) noexcept { return select(less(a, b), a, b); }       \
  FAKEQUANT_REGISTER Type max(Type a, Type b) noexcept { return select(greater(a, b), a, b); }

namespace fakequant::detail::FAKEQUANT_ABI {

inline constexpr int kRegisterBytes = 16;
template <class T>
struct Register;

template <>
struct Register<float> {
  using Type = float32x4_t;
  using Bits = uint32x4_t;
  FAKEQUANT_ARITHMETIC(float, ".4s", f32, u32, 23)

  FAKEQUANT_REGISTER Type round_to_float(Type a) noexcept { return a; }

  FAKEQUANT_REGISTER std::uint32_t bitset(Type mask) noexcept {
    return vaddvq_u32(bits(mask) & Bits{1, 2, 4, 8});
  }
  FAKEQUANT_REGISTER Type from_bitset(std::uint32_t set, int first) noexcept {
    return real(vtstq_u32(vdupq_n_u32(set), Bits{1, 2, 4, 8} << first));
  }

  /// Lane i is lane i ^ Distance.
  template <int Distance>
  FAKEQUANT_REGISTER Type partner(Type a) noexcept {
    return Distance == 1 ? vrev64q_f32(a) : vextq_f32(a, a, 2);
  }

  FAKEQUANT_REGISTER Type pick_of_eight(const float* eight, Type index) noexcept {
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(eight);
    const uint8x16x2_t entries{{vld1q_u8(bytes), vld1q_u8(bytes + 16)}};
    return vreinterpretq_f32_u8(vqtbl2q_u8(entries, byte_numbers(vreinterpretq_u32_f32(index))));
  }

  FAKEQUANT_REGISTER Type lookup(const float* table, int size, Type index) noexcept {
    const Bits at = vcvtq_u32_f32(index);
    if (size > 16) return Type{table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(table);
    const uint8x16x4_t entries{
        {vld1q_u8(bytes), vld1q_u8(bytes + 16), vld1q_u8(bytes + 32), vld1q_u8(bytes + 48)}};
    return vreinterpretq_f32_u8(vqtbl4q_u8(entries, byte_numbers(at)));
  }

  template <bool Highest>
  FAKEQUANT_REGISTER float extreme_lane(Type a) noexcept {
    a = extreme<Highest>(a, vextq_f32(a, a, 2));
    return vgetq_lane_f32(extreme<Highest>(a, vrev64q_f32(a)), 0);
  }

  FAKEQUANT_REGISTER Type pick_of_four(const float* four, const std::int32_t* indices) noexcept {
    const uint8x16_t bytes = byte_numbers(vreinterpretq_u32_s32(vld1q_s32(indices)));
    return vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(load(four)), bytes));
  }

  /// Lane i is the lowest, or the highest, lane of the i-th register in `from`.
  template <bool Highest>
  FAKEQUANT_REGISTER Type extreme_of_each(const float* from) noexcept {
    return Highest ? vpmaxq_f32(vpmaxq_f32(load(from), load(from + 4)),
                                vpmaxq_f32(load(from + 8), load(from + 12)))
                   : vpminq_f32(vpminq_f32(load(from), load(from + 4)),
                                vpminq_f32(load(from + 8), load(from + 12)));
  }

  FAKEQUANT_REGISTER Type load(const Half* from) noexcept {
    return vcvt_f32_f16(
        vreinterpret_f16_u16(vld1_u16(reinterpret_cast<const std::uint16_t*>(from))));
  }
  FAKEQUANT_REGISTER void store(Half* to, Type a) noexcept {
    vst1_u16(reinterpret_cast<std::uint16_t*>(to), vreinterpret_u16_f16(vcvt_f16_f32(a)));
  }
  FAKEQUANT_REGISTER Type load(const BFloat16* from) noexcept {
    return real(vshll_n_u16(vld1_u16(reinterpret_cast<const std::uint16_t*>(from)), 16));
  }
  FAKEQUANT_REGISTER void store(BFloat16* to, Type a) noexcept {
    const Bits safe = bits(select(equal(a, a), a, from_bits(0x7FC00000U)));
    vst1_u16(reinterpret_cast<std::uint16_t*>(to), vaddhn_u32(safe, ((safe >> 16) & 1U) + 0x7FFFU));
  }
  template <class Byte, std::enable_if_t<sizeof(Byte) == 1, int> = 0>
  FAKEQUANT_REGISTER Type load(const Byte* from) noexcept {
    std::uint32_t four;
    std::memcpy(&four, from, sizeof four);
    const int16x8_t words = std::is_signed_v<Byte>
                                ? vmovl_s8(vcreate_s8(four))
                                : vreinterpretq_s16_u16(vmovl_u8(vcreate_u8(four)));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(words)));
  }
  FAKEQUANT_REGISTER Type load(const double* from) noexcept {
    Type narrow = vcvt_high_f32_f64(vcvt_f32_f64(vld1q_f64(from)), vld1q_f64(from + 2));
    __asm__("" : "+w"(narrow));
    return narrow;
  }
  FAKEQUANT_REGISTER Type load(const std::int16_t* from) noexcept {
    return vcvtq_f32_s32(vmovl_s16(vld1_s16(from)));
  }
  FAKEQUANT_REGISTER Type load(const std::uint16_t* from) noexcept {
    return vcvtq_f32_u32(vmovl_u16(vld1_u16(from)));
  }
  FAKEQUANT_REGISTER Type load(const std::int32_t* from) noexcept {
    return vcvtq_f32_s32(vld1q_s32(from));
  }
  /// Stores the low 16 bits of each whole number.
  FAKEQUANT_REGISTER void store(std::uint16_t* to, Type a) noexcept {
    vst1_u16(to, vreinterpret_u16_s16(vmovn_s32(vcvtq_s32_f32(a))));
  }
  /// Stores whole numbers, which saturate.
  FAKEQUANT_REGISTER void store(std::int32_t* to, Type a) noexcept {
    vst1q_s32(to, vcvtq_s32_f32(a));
  }

 private:
  /// The positions of the bytes of the floats that have these indices.
  FAKEQUANT_REGISTER uint8x16_t byte_numbers(Bits indices) noexcept {
    return vreinterpretq_u8_u32(indices * 0x04040404U + 0x03020100U);
  }
};

template <>
struct Register<double> {
  using Type = float64x2_t;
  using Bits = uint64x2_t;
  FAKEQUANT_ARITHMETIC(double, ".2d", f64, u64, 52)

  FAKEQUANT_REGISTER Type load(const float* from) noexcept { return vcvt_f64_f32(vld1_f32(from)); }
  FAKEQUANT_REGISTER Type load(const std::int32_t* from) noexcept {
    return vcvtq_f64_s64(vmovl_s32(vld1_s32(from)));
  }
  FAKEQUANT_REGISTER void store(float* to, Type a) noexcept {
    float32x2_t narrow = vcvt_f32_f64(a);
    __asm__("" : "+w"(narrow));
    vst1_f32(to, narrow);
  }
  FAKEQUANT_REGISTER Type sum_of_fours(const double* from) noexcept {
    const Type first = add(load(from), load(from + 2));
    const Type second = add(load(from + 4), load(from + 6));
    return add(vzip1q_f64(first, second), vzip2q_f64(first, second));
  }
  FAKEQUANT_REGISTER Type round_to_float(Type a) noexcept {
    float32x2_t narrow = vcvt_f32_f64(a);
    __asm__("" : "+w"(narrow));
    return vcvt_f64_f32(narrow);
  }

  FAKEQUANT_REGISTER std::uint32_t bitset(Type mask) noexcept {
    return static_cast<std::uint32_t>(vaddvq_u64(bits(mask) & Bits{1, 2}));
  }
  FAKEQUANT_REGISTER Type from_bitset(std::uint32_t set, int first) noexcept {
    return real(vtstq_u64(vdupq_n_u64(set), Bits{1, 2} << first));
  }

  FAKEQUANT_REGISTER Type lookup(const float* table, int /*size*/, Type index) noexcept {
    const Bits at = vcvtq_u64_f64(index);
    return vcvt_f64_f32(float32x2_t{table[at[0]], table[at[1]]});
  }

  template <bool Highest>
  FAKEQUANT_REGISTER double extreme_lane(Type a) noexcept {
    return vgetq_lane_f64(extreme<Highest>(a, vextq_f64(a, a, 1)), 0);
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI

#undef FAKEQUANT_ARITHMETIC  // NOLINTEND(*-macro-parentheses)
#undef FAKEQUANT_ROUND
#undef FAKEQUANT_BINARY
#undef FAKEQUANT_REGISTER
