// The two 16-bit floats, one value at a time. Integer arithmetic: no compiler flag can change it.
#pragma once

#include <cstdint>

#include "fakequant/core/bits.hpp"

namespace fakequant::detail {

/// Their bits, as types that choose a register's `load` and `store`.
enum class Half : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};
/// The same, where lanes may hold each 16 in any order that `load` and `store` agree on.
enum class MixedBFloat16 : std::uint16_t {};

FAKEQUANT_FORMULA std::uint32_t shift_right_to_even(std::uint32_t value, int places) noexcept {
  return (value + (1U << (places - 1)) - 1 + ((value >> places) & 1U)) >> places;
}

FAKEQUANT_FORMULA float from_bfloat16(std::uint16_t bits) noexcept {
  return bit_cast<float>(std::uint32_t{bits} << 16);
}

FAKEQUANT_FORMULA std::uint16_t to_bfloat16(float value) noexcept {
  const std::uint32_t bits = bits_of(value);
  return static_cast<std::uint16_t>(is_nan_value(value) ? 0x7FC0 : shift_right_to_even(bits, 16));
}

/// What to add to a half's exponent field, in place, to get a float's.
inline constexpr std::uint32_t kHalfRebias = (127U - 15U) << 23;

FAKEQUANT_FORMULA float from_half(std::uint16_t bits) noexcept {
#if defined(__CUDA_ARCH__)
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const std::uint32_t magnitude = bits & 0x7FFFU;
  std::uint32_t wide = (magnitude << 13) + (magnitude >= 0x7C00 ? 2 * kHalfRebias : kHalfRebias);
  if (magnitude < 0x400) wide = bits_of(static_cast<float>(magnitude) * 0x1p-24F);
  return bit_cast<float>(wide | (bits & 0x8000U) << 16);
#endif
}

FAKEQUANT_FORMULA std::uint16_t to_half(float value) noexcept {
#if defined(__CUDA_ARCH__)
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const std::uint32_t bits = bits_of(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  const int exponent = static_cast<int>(magnitude >> 23) - 127;
  std::uint32_t narrow = 0;
  if (exponent > 15) {
    narrow = is_nan_value(value) ? 0x7E00 : 0x7C00;
  } else if (exponent >= -14) {
    narrow = shift_right_to_even(magnitude - kHalfRebias, 13);
  } else if (exponent >= -25) {
    narrow = shift_right_to_even((magnitude & 0x7FFFFFU) | 0x800000U, -1 - exponent);
  }
  return static_cast<std::uint16_t>(narrow | ((bits >> 16) & 0x8000U));
#endif
}

}  // namespace fakequant::detail
