// Dense elements of any type to and from the type that kernels compute in.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fakequant/core/element.hpp"
#include "fakequant/core/format.hpp"
#include "fakequant/kernels/dispatch.hpp"
#include "fakequant/simd/float16.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Converts whole batches between float and a narrower type.
struct ConvertBatches {
  template <class Isa, class From, class To>
  FAKEQUANT_FORMULA static void run(const From* from, std::int64_t count, To* to) {
    using V = typename Isa::template Lanes<float, 16>;
    if constexpr (V::kWidth > 1) {
      for (std::int64_t i = 0; i < count; i += V::kWidth) V::load(from + i).store(to + i);
    }
  }
};

/// Converts as many of the elements as registers can, and returns how many that is.
template <class From, class To>
std::int64_t convert_batches(const void* from, std::int64_t count, void* to) {
  const std::int64_t whole = count - count % 32;
  SimdIsa::enter<ConvertBatches>(static_cast<const From*>(from), whole, static_cast<To*>(to));
  return whole;
}

template <class Stored, class Value>
FAKEQUANT_INLINE void write_as(void* array, std::int64_t i, Value value) {
  const auto stored = static_cast<Stored>(value);
  std::memcpy(static_cast<char*>(array) + i * std::int64_t{sizeof stored}, &stored, sizeof stored);
}

template <class T>
FAKEQUANT_NOINLINE void widen(ElementType type, const void* from, std::int64_t count, T* to) {
  std::int64_t i = 0;
  if (std::is_same_v<T, float> && use_simd()) {
    if (type == ElementType::float16) i = convert_batches<Half, float>(from, count, to);
    if (type == ElementType::bfloat16) i = convert_batches<BFloat16, float>(from, count, to);
    if (type == ElementType::int8) i = convert_batches<std::int8_t, float>(from, count, to);
    if (type == ElementType::uint8) i = convert_batches<std::uint8_t, float>(from, count, to);
  }
  for (; i < count; ++i) {
    if (type == ElementType::float32) {
      to[i] = read_as<float>(from, i);
    } else if (type == ElementType::float64) {
      to[i] = static_cast<T>(read_as<double>(from, i));
    } else if (is_real(type)) {
      const auto bits = read_as<std::uint16_t>(from, i);
      to[i] = type == ElementType::float16 ? from_half(bits) : from_bfloat16(bits);
    } else {
      to[i] = static_cast<T>(with_integer_type(
          type, [=](auto zero) -> std::int64_t { return read_as<decltype(zero)>(from, i); }));
    }
  }
}

/// To an integer type, the values are whole, and at most one float outside `codes`.
template <class T>
FAKEQUANT_NOINLINE void narrow(ElementType type, const T* from, std::int64_t count, void* to,
                               const IntFormat& codes) {
  std::int64_t i = 0;
  if (std::is_same_v<T, float> && use_simd()) {
    if (type == ElementType::float16) i = convert_batches<float, Half>(from, count, to);
    if (type == ElementType::bfloat16) i = convert_batches<float, BFloat16>(from, count, to);
    if (info(type).bytes == 1) i = convert_batches<float, std::uint8_t>(from, count, to);
  }
  for (; i < count; ++i) {
    if (type == ElementType::float32) {
      write_as<float>(to, i, from[i]);
    } else if (type == ElementType::float64) {
      write_as<double>(to, i, from[i]);
    } else if (is_real(type)) {
      const auto value = static_cast<float>(from[i]);
      write_as<std::uint16_t>(to, i,
                              type == ElementType::float16 ? to_half(value) : to_bfloat16(value));
    } else {
      const auto code = std::clamp(static_cast<std::int64_t>(from[i]), codes.qmin, codes.qmax);
      with_integer_type(type, [=](auto zero) { write_as<decltype(zero)>(to, i, code); });
    }
  }
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
