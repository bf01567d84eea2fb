// One AVX2 register of floats or doubles, whatever -march says.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "fakequant/core/config.hpp"
#include "fakequant/core/instruction_set.hpp"

#define FAKEQUANT_SIMD __attribute__((target("avx2,fma,f16c,popcnt")))
#define FAKEQUANT_REGISTER FAKEQUANT_SIMD __attribute__((always_inline)) static

// Float arithmetic is assembly: compilers fuse, reorder and approximate even the intrinsics.
// Given the choice of a memory operand, clang always takes it.
#if defined(__clang__)
#define FAKEQUANT_SOURCE "x"
#else
#define FAKEQUANT_SOURCE "xm"
#endif

#define FAKEQUANT_BINARY(name, instruction)                                                       \
  FAKEQUANT_REGISTER Type name(Type a, Type b) noexcept {                                         \
    Type result;                                                                                  \
    __asm__(instruction " {%2, %1, %0|%0, %1, %2}" : "=x"(result) : "x"(a), FAKEQUANT_SOURCE(b)); \
    return result;                                                                                \
  }

#define FAKEQUANT_ROUND(name, suffix, mode)                                                   \
  FAKEQUANT_REGISTER Type name(Type a) noexcept {                                             \
    Type result;                                                                              \
    __asm__("vround" suffix " {$" mode ", %1, %0|%0, %1, " mode "}" : "=x"(result) : "x"(a)); \
    return result;                                                                            \
  }

#define FAKEQUANT_ARITHMETIC(suffix)                                   \
  FAKEQUANT_BINARY(add, "vadd" suffix)                                 \
  FAKEQUANT_BINARY(subtract, "vsub" suffix)                            \
  FAKEQUANT_BINARY(multiply, "vmul" suffix)                            \
  FAKEQUANT_BINARY(divide, "vdiv" suffix)                              \
  FAKEQUANT_BINARY(min, "vmin" suffix)                                 \
  FAKEQUANT_BINARY(max, "vmax" suffix)                                 \
  FAKEQUANT_BINARY(less, "vcmplt_oq" suffix)                           \
  FAKEQUANT_BINARY(less_equal, "vcmple_oq" suffix)                     \
  FAKEQUANT_BINARY(equal, "vcmpeq" suffix)                             \
  FAKEQUANT_BINARY(unordered, "vcmpunord" suffix)                      \
  FAKEQUANT_BINARY(bit_and, "vand" suffix)                             \
  FAKEQUANT_BINARY(bit_or, "vor" suffix)                               \
  FAKEQUANT_ROUND(round_half_even, suffix, "8")                        \
  FAKEQUANT_ROUND(floor, suffix, "9")                                  \
  FAKEQUANT_ROUND(ceil, suffix, "10")                                  \
  FAKEQUANT_ROUND(trunc, suffix, "11")                                 \
  FAKEQUANT_REGISTER Type fma(Type a, Type b, Type c) noexcept {       \
    __asm__("vfmadd213" suffix " {%2, %1, %0|%0, %1, %2}"              \
            : "+x"(a)                                                  \
            : "x"(b), FAKEQUANT_SOURCE(c));                            \
    return a;                                                          \
  }                                                                    \
  FAKEQUANT_REGISTER Type select(Type mask, Type a, Type b) noexcept { \
    Type result;                                                       \
    __asm__("vblendv" suffix " {%3, %2, %1, %0|%0, %1, %2, %3}"        \
            : "=x"(result)                                             \
            : "x"(b), FAKEQUANT_SOURCE(a), "x"(mask));                 \
    return result;                                                     \
  }                                                                    \
  /* Keeps a constant such as -0 or NaN from being simplified. */      \
  FAKEQUANT_REGISTER Type opaque(Type a) noexcept {                    \
    if (FAKEQUANT_FAST_MATH) __asm__("" : "+x"(a));                    \
    return a;                                                          \
  }

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

inline constexpr int kRegisterBytes = 32;
inline constexpr InstructionSet kSimdSet = InstructionSet::avx2;

inline bool cpu_has_simd() {
  __builtin_cpu_init();
  // Every CPU with these two has F16C, which older compilers cannot ask about.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

template <class T>
struct Register;

template <>
struct Register<float> {
  using Type = __m256;
  FAKEQUANT_ARITHMETIC("ps")

  FAKEQUANT_REGISTER __m256i bits(Type a) noexcept { return _mm256_castps_si256(a); }
  FAKEQUANT_REGISTER Type real(__m256i a) noexcept { return _mm256_castsi256_ps(a); }

  FAKEQUANT_REGISTER Type broadcast(float value) noexcept { return _mm256_set1_ps(value); }
  FAKEQUANT_REGISTER Type from_bits(std::uint32_t pattern) noexcept {
    return opaque(real(_mm256_set1_epi32(static_cast<int>(pattern))));
  }
  FAKEQUANT_REGISTER Type load(const float* from) noexcept { return _mm256_loadu_ps(from); }
  FAKEQUANT_REGISTER void store(float* to, Type a) noexcept { _mm256_storeu_ps(to, a); }

  FAKEQUANT_REGISTER Type bit_subtract(Type a, Type b) noexcept {
    return real(_mm256_sub_epi32(bits(a), bits(b)));
  }
  FAKEQUANT_REGISTER Type shift_to_exponent(Type a) noexcept {
    return real(_mm256_slli_epi32(bits(a), 23));
  }
  FAKEQUANT_REGISTER Type shift_from_exponent(Type a) noexcept {
    return real(_mm256_srli_epi32(bits(a), 23));
  }
  FAKEQUANT_REGISTER Type round_to_float(Type a) noexcept { return a; }

  FAKEQUANT_REGISTER std::uint32_t bitset(Type mask) noexcept {
    return static_cast<std::uint32_t>(_mm256_movemask_ps(mask));
  }
  FAKEQUANT_REGISTER Type from_bitset(std::uint32_t set, int first) noexcept {
    const __m256i lane = _mm256_slli_epi32(_mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128), first);
    const __m256i all = _mm256_set1_epi32(static_cast<int>(set));
    return real(_mm256_cmpeq_epi32(_mm256_and_si256(all, lane), lane));
  }

  FAKEQUANT_REGISTER Type lookup(const float* table, int size, Type index) noexcept {
    const __m256i at = _mm256_cvttps_epi32(index);
    if (size > 16) return _mm256_i32gather_ps(table, at, 4);
    return select(real(_mm256_slli_epi32(at, 28)), _mm256_permutevar8x32_ps(load(table + 8), at),
                  _mm256_permutevar8x32_ps(load(table), at));
  }

  FAKEQUANT_REGISTER Type swap_halves(Type a) noexcept { return _mm256_permute2f128_ps(a, a, 1); }
  FAKEQUANT_REGISTER float lowest_lane(Type a) noexcept {
    a = min(a, swap_halves(a));
    a = min(a, _mm256_shuffle_ps(a, a, 0x4E));
    return _mm256_cvtss_f32(min(a, _mm256_shuffle_ps(a, a, 0xB1)));
  }
  FAKEQUANT_REGISTER float highest_lane(Type a) noexcept {
    a = max(a, swap_halves(a));
    a = max(a, _mm256_shuffle_ps(a, a, 0x4E));
    return _mm256_cvtss_f32(max(a, _mm256_shuffle_ps(a, a, 0xB1)));
  }

  FAKEQUANT_REGISTER __m128i load16(const void* from) noexcept {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  FAKEQUANT_REGISTER __m128i low_halves(__m256i a) noexcept {
    return _mm_packus_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
  }
  FAKEQUANT_REGISTER Type load_half(const void* from) noexcept {
    return _mm256_cvtph_ps(load16(from));
  }
  FAKEQUANT_REGISTER void store_half(void* to, Type a) noexcept {
    _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
  }
  FAKEQUANT_REGISTER Type load_bfloat16(const void* from) noexcept {
    return real(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load16(from)), 16));
  }
  FAKEQUANT_REGISTER void store_bfloat16(void* to, Type a) noexcept {
    const __m256i safe = bits(select(unordered(a, a), from_bits(0x7FC00000U), a));
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(safe, 16), _mm256_set1_epi32(1));
    const __m256i nudged = _mm256_add_epi32(_mm256_add_epi32(safe, _mm256_set1_epi32(0x7FFF)), odd);
    _mm_storeu_si128(static_cast<__m128i*>(to), low_halves(_mm256_srli_epi32(nudged, 16)));
  }
  FAKEQUANT_REGISTER Type load_bytes(const void* from, bool is_signed) noexcept {
    const __m128i bytes = _mm_loadl_epi64(static_cast<const __m128i*>(from));
    return _mm256_cvtepi32_ps(is_signed ? _mm256_cvtepi8_epi32(bytes)
                                        : _mm256_cvtepu8_epi32(bytes));
  }
  /// Stores the low byte of each whole number.
  FAKEQUANT_REGISTER void store_bytes(void* to, Type a) noexcept {
    const __m128i words =
        low_halves(_mm256_and_si256(_mm256_cvttps_epi32(a), _mm256_set1_epi32(255)));
    _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packus_epi16(words, words));
  }
};

template <>
struct Register<double> {
  using Type = __m256d;
  FAKEQUANT_ARITHMETIC("pd")

  FAKEQUANT_REGISTER __m256i bits(Type a) noexcept { return _mm256_castpd_si256(a); }
  FAKEQUANT_REGISTER Type real(__m256i a) noexcept { return _mm256_castsi256_pd(a); }

  FAKEQUANT_REGISTER Type broadcast(double value) noexcept { return _mm256_set1_pd(value); }
  FAKEQUANT_REGISTER Type from_bits(std::uint64_t pattern) noexcept {
    return opaque(real(_mm256_set1_epi64x(static_cast<std::int64_t>(pattern))));
  }
  FAKEQUANT_REGISTER Type load(const double* from) noexcept { return _mm256_loadu_pd(from); }
  FAKEQUANT_REGISTER Type load(const float* from) noexcept {
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
  }
  FAKEQUANT_REGISTER void store(double* to, Type a) noexcept { _mm256_storeu_pd(to, a); }

  FAKEQUANT_REGISTER Type bit_subtract(Type a, Type b) noexcept {
    return real(_mm256_sub_epi64(bits(a), bits(b)));
  }
  FAKEQUANT_REGISTER Type shift_to_exponent(Type a) noexcept {
    return real(_mm256_slli_epi64(bits(a), 52));
  }
  FAKEQUANT_REGISTER Type shift_from_exponent(Type a) noexcept {
    return real(_mm256_srli_epi64(bits(a), 52));
  }
  FAKEQUANT_REGISTER Type round_to_float(Type a) noexcept {
    __m128 narrow = _mm256_cvtpd_ps(a);
    __asm__("" : "+x"(narrow));
    return _mm256_cvtps_pd(narrow);
  }

  FAKEQUANT_REGISTER std::uint32_t bitset(Type mask) noexcept {
    return static_cast<std::uint32_t>(_mm256_movemask_pd(mask));
  }
  FAKEQUANT_REGISTER Type from_bitset(std::uint32_t set, int first) noexcept {
    const __m256i lane = _mm256_slli_epi64(_mm256_setr_epi64x(1, 2, 4, 8), first);
    return real(_mm256_cmpeq_epi64(_mm256_and_si256(_mm256_set1_epi64x(set), lane), lane));
  }

  FAKEQUANT_REGISTER Type lookup(const float* table, int /*size*/, Type index) noexcept {
    return _mm256_cvtps_pd(_mm_i32gather_ps(table, _mm256_cvttpd_epi32(index), 4));
  }

  FAKEQUANT_REGISTER Type swap_halves(Type a) noexcept { return _mm256_permute2f128_pd(a, a, 1); }
  FAKEQUANT_REGISTER double lowest_lane(Type a) noexcept {
    a = min(a, swap_halves(a));
    return _mm256_cvtsd_f64(min(a, _mm256_shuffle_pd(a, a, 1)));
  }
  FAKEQUANT_REGISTER double highest_lane(Type a) noexcept {
    a = max(a, swap_halves(a));
    return _mm256_cvtsd_f64(max(a, _mm256_shuffle_pd(a, a, 1)));
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail

#undef FAKEQUANT_ARITHMETIC
#undef FAKEQUANT_ROUND
#undef FAKEQUANT_BINARY
#undef FAKEQUANT_SOURCE
#undef FAKEQUANT_REGISTER
