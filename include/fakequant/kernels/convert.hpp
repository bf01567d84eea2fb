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

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

constexpr bool converts_in_registers(ElementType type) {
  return info(type).bytes == (is_real(type) ? 2 : 1);
}

/// For a multiple of 32 elements.
struct WidenBatches {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(ElementType type, const void* from, std::int64_t count,
                                    float* to) {
    using V = typename Isa::template Lanes<float, 16>;
    const auto* words = static_cast<const std::uint16_t*>(from);
    const auto* bytes = static_cast<const std::uint8_t*>(from);
    if constexpr (V::kWidth > 1) {
      if (type == ElementType::float16) {
        for (std::int64_t i = 0; i < count; i += V::kWidth) V::load_half(words + i).store(to + i);
      } else if (type == ElementType::bfloat16) {
        for (std::int64_t i = 0; i < count; i += V::kWidth)
          V::load_bfloat16(words + i).store(to + i);
      } else {
        for (std::int64_t i = 0; i < count; i += V::kWidth) {
          V::load_bytes(bytes + i, type == ElementType::int8).store(to + i);
        }
      }
    }
  }
};

struct NarrowBatches {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(ElementType type, const float* from, std::int64_t count,
                                    void* to) {
    using V = typename Isa::template Lanes<float, 16>;
    auto* words = static_cast<std::uint16_t*>(to);
    auto* bytes = static_cast<std::uint8_t*>(to);
    if constexpr (V::kWidth > 1) {
      if (type == ElementType::float16) {
        for (std::int64_t i = 0; i < count; i += V::kWidth) V::load(from + i).store_half(words + i);
      } else if (type == ElementType::bfloat16) {
        for (std::int64_t i = 0; i < count; i += V::kWidth)
          V::load(from + i).store_bfloat16(words + i);
      } else {
        for (std::int64_t i = 0; i < count; i += V::kWidth)
          V::load(from + i).store_bytes(bytes + i);
      }
    }
  }
};

template <class Stored, class Value>
FAKEQUANT_INLINE void write_as(void* array, std::int64_t i, Value value) {
  const auto stored = static_cast<Stored>(value);
  std::memcpy(static_cast<char*>(array) + i * std::int64_t{sizeof stored}, &stored, sizeof stored);
}

FAKEQUANT_INLINE void write_integer(int bytes, void* array, std::int64_t i, std::int64_t value) {
  if (bytes == 4) return write_as<std::uint32_t>(array, i, value);
  if (bytes == 1) return write_as<std::uint8_t>(array, i, value);
  if (bytes == 2) return write_as<std::uint16_t>(array, i, value);
  write_as<std::int64_t>(array, i, value);
}

template <class T>
FAKEQUANT_NOINLINE void widen(ElementType type, const void* from, std::int64_t count, T* to) {
  std::int64_t i = 0;
  if constexpr (std::is_same_v<T, float>) {
    if (converts_in_registers(type) && use_simd()) {
      i = count - count % 32;
      SimdIsa::enter<WidenBatches>(type, from, i, to);
    }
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
  if constexpr (std::is_same_v<T, float>) {
    if (converts_in_registers(type) && use_simd()) {
      i = count - count % 32;
      SimdIsa::enter<NarrowBatches>(type, from, i, to);
    }
  }
  const int bytes = info(type).bytes;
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
      write_integer(bytes, to, i,
                    std::clamp(static_cast<std::int64_t>(from[i]), codes.qmin, codes.qmax));
    }
  }
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
