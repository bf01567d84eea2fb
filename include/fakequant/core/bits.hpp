// Floats as bit patterns. Tests written this way survive -ffast-math and flush-to-zero.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "fakequant/core/config.hpp"

namespace fakequant::detail {

template <class T>
struct FloatLayout {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, double>);
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  static constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr Bits kSign = Bits{1} << (8 * sizeof(T) - 1);
  static constexpr Bits kInfinity = Bits{2 * kBias + 1} << kMantissaBits;
};

template <class T>
using BitsOf = typename FloatLayout<T>::Bits;

template <class To, class From>
FAKEQUANT_FORMULA To bit_cast(const From& from) noexcept {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

/// Element i of an array that may have been written as another type of that size.
template <class Stored>
FAKEQUANT_INLINE Stored read_as(const void* array, std::int64_t i) {
  Stored value;
  std::memcpy(&value, static_cast<const char*>(array) + i * std::int64_t{sizeof value},
              sizeof value);
  return value;
}

/// Returns its argument, but hides from the optimizer what that is. CUDA's compiler needs no fence.
template <class T>
FAKEQUANT_FORMULA T fenced(T value) noexcept {
#if defined(FAKEQUANT_FLOAT_REGISTER)
  if constexpr (std::is_integral_v<T>) {
    __asm__("" : "+r"(value));
  } else {
    __asm__("" : FAKEQUANT_FLOAT_REGISTER(value));
  }
#elif !defined(__CUDA_ARCH__)
  const volatile T in_memory = value;
  value = in_memory;
#endif
  return value;
}

template <class T>
FAKEQUANT_FORMULA BitsOf<T> bits_of(const T& value) noexcept {
  return fenced(bit_cast<BitsOf<T>>(value));
}

template <class T>
FAKEQUANT_FORMULA bool is_finite(const T& value) noexcept {
  return (bits_of(value) & ~FloatLayout<T>::kSign) < FloatLayout<T>::kInfinity;
}

template <class T>
FAKEQUANT_FORMULA bool is_nan_value(const T& value) noexcept {
  return (bits_of(value) & ~FloatLayout<T>::kSign) > FloatLayout<T>::kInfinity;
}

template <class T>
FAKEQUANT_FORMULA bool is_positive_finite(const T& value) noexcept {
  return bits_of(value) - 1 < FloatLayout<T>::kInfinity - 1;
}

/// 2^exponent, for an exponent in the normal range of T.
template <class T>
FAKEQUANT_FORMULA T power_of_two(int exponent) noexcept {
  using Layout = FloatLayout<T>;
  return bit_cast<T>(static_cast<BitsOf<T>>(exponent + Layout::kBias) << Layout::kMantissaBits);
}

/// floor(log2(value)), for a positive normal value.
FAKEQUANT_FORMULA int exponent_of(double value) noexcept {
  using Layout = FloatLayout<double>;
  return static_cast<int>(bits_of(value) >> Layout::kMantissaBits) - Layout::kBias;
}

/// Lays the code out for a condition that is seldom true.
FAKEQUANT_FORMULA bool rarely(bool condition) noexcept {
#if defined(__GNUC__)
  return __builtin_expect(static_cast<long>(condition), 0) != 0;
#else
  return condition;
#endif
}

FAKEQUANT_FORMULA std::int64_t divide_up(std::int64_t count, std::int64_t unit) noexcept {
  return count <= 0 ? 0 : (count - 1) / unit + 1;
}

/// For a number within the range of int64.
FAKEQUANT_INLINE bool is_whole(double value) noexcept {
  return static_cast<double>(static_cast<std::int64_t>(value)) == value;
}

}  // namespace fakequant::detail
