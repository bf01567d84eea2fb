// The lane type of a GPU thread: a strip of neighbouring values, so that one branch serves them
// all. simd/scalar.hpp says what each function means.
#pragma once

#include <cstdint>

#include "fakequant/cuda/indexing.hpp"
#include "fakequant/formulas/lane_math.hpp"

// The host runs these only in tests, which inlining would make slow to compile.
#if defined(__CUDA_ARCH__)
#define FAKEQUANT_STRIP FAKEQUANT_FORMULA
#else
#define FAKEQUANT_STRIP FAKEQUANT_HOST_DEVICE inline
#endif

// Before a loop over the lanes of a strip.
#if defined(__CUDA_ARCH__)
#define FAKEQUANT_LANES FAKEQUANT_UNROLLED
#else
#define FAKEQUANT_LANES
#endif

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FAKEQUANT_EACH(Result, value)                 \
  {                                                   \
    Result result;                                    \
    FAKEQUANT_LANES                                   \
    for (int i = 0; i < N; ++i) result.at[i] = value; \
    return result;                                    \
  }
#define FAKEQUANT_UNARY(Result, name) \
  FAKEQUANT_STRIP friend Result name(const Strip& a) noexcept FAKEQUANT_EACH(Result, name(a.at[i]))
#define FAKEQUANT_BINARY(name)                                                               \
  FAKEQUANT_STRIP friend Strip name(const Strip& a, const Strip& b) noexcept FAKEQUANT_EACH( \
      Strip, name(a.at[i], b.at[i]))
#define FAKEQUANT_OPERATOR(Result, Operand, sign) \
  FAKEQUANT_STRIP friend Result operator sign(    \
      const Operand& a, const Operand& b) noexcept FAKEQUANT_EACH(Result, a.at[i] sign b.at[i])
#define FAKEQUANT_TERNARY(name, First) \
  FAKEQUANT_STRIP friend Strip name(   \
      const First& a, const Strip& b,  \
      const Strip& c) noexcept FAKEQUANT_EACH(Strip, name(a.at[i], b.at[i], c.at[i]))
#define FAKEQUANT_MASKED(name)                                                              \
  FAKEQUANT_STRIP friend Strip name(const Mask& a, const Strip& b) noexcept FAKEQUANT_EACH( \
      Strip, name(a.at[i], b.at[i]))
#if defined(__CUDA_ARCH__)
#define FAKEQUANT_BITWISE(name, op, sign)                                                        \
  FAKEQUANT_STRIP friend Strip name(Strip a, const Strip& b) noexcept {                          \
    FAKEQUANT_LANES                                                                              \
    for (int i = 0; i < N; ++i)                                                                  \
      asm(op ".b32 %0, %1, %2;" : "=f"(a.at[i].value) : "f"(a.at[i].value), "f"(b.at[i].value)); \
    return a;                                                                                    \
  }
#else
#define FAKEQUANT_BITWISE(name, op, sign)                                                    \
  FAKEQUANT_STRIP friend Strip name(const Strip& a, const Strip& b) noexcept FAKEQUANT_EACH( \
      Strip, S::from_bits(bits_of(a.at[i].value) sign bits_of(b.at[i].value)))
#endif
// NOLINTEND(bugprone-macro-parentheses)

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

// clang-format off
template <int N>
struct StripMask {
  OneMask at[N];

  FAKEQUANT_STRIP static StripMask from_bitset(std::uint32_t bits) noexcept
      FAKEQUANT_EACH(StripMask, OneMask{(bits & 1U << i) != 0})
  FAKEQUANT_OPERATOR(StripMask, StripMask, &)
  FAKEQUANT_OPERATOR(StripMask, StripMask, |)

  FAKEQUANT_STRIP friend std::uint32_t bitset(const StripMask& a) noexcept {
    std::uint32_t bits = 0;
    FAKEQUANT_LANES
    for (int i = 0; i < N; ++i) bits |= a.at[i].set ? 1U << i : 0;
    return bits;
  }
  FAKEQUANT_STRIP friend bool any_lane(const StripMask& a) noexcept {
    OneMask any = a.at[0];
    FAKEQUANT_LANES
    for (int i = 1; i < N; ++i) any = any | a.at[i];
    return any.set;
  }
};

/// `S` is an argument so that calls on a strip find the functions of its namespace.
template <int N, bool InOneGroup = true, class S = One<float>>
struct Strip {
  using Element = float;
  using Mask = StripMask<N>;
  static constexpr int kWidth = N;

  S at[N];

  Strip() = default;
  template <class Number>
  FAKEQUANT_STRIP explicit Strip(Number element) noexcept {
    FAKEQUANT_LANES
    for (S& lane : at) lane = S(element);
  }
  FAKEQUANT_STRIP static Strip from_bits(std::uint32_t bits) noexcept {
    return Strip(S::from_bits(bits).value);
  }

  FAKEQUANT_STRIP friend auto of_group(const Strip& a) noexcept {
    if constexpr (InOneGroup) return a.at[0];
    else return a;
  }

  FAKEQUANT_OPERATOR(Strip, Strip, +)
  FAKEQUANT_OPERATOR(Strip, Strip, -)
  FAKEQUANT_OPERATOR(Strip, Strip, *)
  FAKEQUANT_OPERATOR(Strip, Strip, /)
  FAKEQUANT_OPERATOR(Mask, Strip, <)
  FAKEQUANT_OPERATOR(Mask, Strip, <=)
  FAKEQUANT_OPERATOR(Mask, Strip, >)
  FAKEQUANT_OPERATOR(Mask, Strip, >=)
  FAKEQUANT_OPERATOR(Mask, Strip, ==)
  FAKEQUANT_BINARY(min)
  FAKEQUANT_BINARY(max)
  FAKEQUANT_BINARY(at_least)
  FAKEQUANT_BINARY(at_most)
  FAKEQUANT_BINARY(copy_sign)
  FAKEQUANT_BITWISE(bit_and, "and", &)
  FAKEQUANT_BITWISE(bit_or, "or", |)
  FAKEQUANT_BITWISE(bit_xor, "xor", ^)
  FAKEQUANT_BINARY(bit_subtract)
  FAKEQUANT_TERNARY(fma, Strip)
  FAKEQUANT_TERNARY(add_product, Strip)
  FAKEQUANT_TERNARY(select_by_sign, Strip)
  FAKEQUANT_TERNARY(select, Mask)
  FAKEQUANT_MASKED(keep)
  FAKEQUANT_MASKED(nan_where)
  FAKEQUANT_MASKED(count_up)
  FAKEQUANT_UNARY(Mask, is_nan)
  FAKEQUANT_UNARY(Strip, magnitude)
  FAKEQUANT_UNARY(Strip, shift_to_exponent)
  FAKEQUANT_UNARY(Strip, shift_from_exponent)
  FAKEQUANT_UNARY(Strip, round_half_even)
  FAKEQUANT_UNARY(Strip, floor)
  FAKEQUANT_UNARY(Strip, ceil)
  FAKEQUANT_UNARY(Strip, trunc)
  FAKEQUANT_UNARY(Strip, round_to_float)

  FAKEQUANT_STRIP friend Strip lookup(const float* table, int size, const Strip& index) noexcept
      FAKEQUANT_EACH(Strip, lookup(table, size, index.at[i]))
  FAKEQUANT_STRIP friend Strip pick_of_eight(const float* eight, const Strip& index) noexcept
      FAKEQUANT_EACH(Strip, pick_of_eight(eight, index.at[i]))

  FAKEQUANT_STRIP friend S lane_sum(Strip a) noexcept {
    FAKEQUANT_LANES
    for (int i = N - 1; i > 0; --i) a.at[i & (i - 1)] = a.at[i & (i - 1)] + a.at[i];  // as a tree
    return a.at[0];
  }
  FAKEQUANT_STRIP friend bool may_be_not_finite(const Strip& a) noexcept {
    S all = a.at[0] * a.at[1];
    FAKEQUANT_LANES
    for (int i = 2; i < N; i += 2) all = fma(a.at[i], a.at[i + 1], all);
    return is_not_finite(all).set;
  }
  FAKEQUANT_STRIP friend Strip two_over(const Strip& power) noexcept {
    return bit_xor(infinity<Strip>(), power);
  }
};
// clang-format on

template <class T>
FAKEQUANT_FORMULA One<T> lane_sum(const One<T>& a) noexcept {
  return a;
}

/// Lane i of either lane type.
template <class V>
FAKEQUANT_FORMULA auto& lane_of(V& lanes, [[maybe_unused]] int i) noexcept {
  if constexpr (V::kWidth == 1) {
    return lanes;
  } else {
    return lanes.at[i];
  }
}

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI

#undef FAKEQUANT_BITWISE
#undef FAKEQUANT_MASKED
#undef FAKEQUANT_TERNARY
#undef FAKEQUANT_OPERATOR
#undef FAKEQUANT_BINARY
#undef FAKEQUANT_UNARY
#undef FAKEQUANT_EACH
