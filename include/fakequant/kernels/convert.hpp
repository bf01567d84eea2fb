// Dense elements of any type to and from the type that kernels compute in.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "fakequant/core/element.hpp"
#include "fakequant/kernels/dispatch.hpp"
#include "fakequant/scheme/scheme.hpp"
#include "fakequant/simd/float16.hpp"
#include "fakequant/simd/wholes.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

#if defined(FAKEQUANT_SIMD)

/// Converts whole batches between floats or doubles and a type that registers load and store.
template <class From, class To>
struct ConvertLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const void* source, std::int64_t count, void* target) noexcept {
    constexpr bool kDoubles = std::is_same_v<From, double> || std::is_same_v<To, double>;
    using V = typename Isa::template Lanes<std::conditional_t<kDoubles, double, float>,
                                           std::is_same_v<To, BFloat16> ? 16 : 1>;
    const auto* from = static_cast<const From*>(source);
    auto* to = static_cast<To*>(target);
    for (std::int64_t start = 0; start < count; start += 32) {
      FAKEQUANT_UNROLLED
      for (int i = 0; i < 32; i += V::kWidth) V::load(from + start + i).store(to + start + i);
    }
  }
};

/// The same from whole floats to their low bytes.
FAKEQUANT_SIMD inline void to_low_bytes(const void* source, std::int64_t count,
                                        void* target) noexcept {
  using R = WholeRegister;
  const auto* from = static_cast<const float*>(source);
  for (std::int64_t i = 0; i < count; i += 4 * R::kWidth) {
    R::Type wholes[4];
    FAKEQUANT_UNROLLED
    for (int k = 0; k < 4; ++k)
      wholes[k] = R::nearest(Register<float>::load(from + i + k * R::kWidth));
    R::store_low_bytes(static_cast<char*>(target) + i, wholes);
  }
}

using Conversion = Entry<const void*, std::int64_t, void*>;

template <class From, class To, class Isa = SimdIsa>
inline constexpr Conversion kConvert =
    &Isa::template enter<ConvertLoop<From, To>, const void*, std::int64_t, void*>;

/// These are indexed by ElementType, and are null where there is no such loop.
template <class Widest>
inline constexpr Conversion kToFloats[11] = {kConvert<Half, float, Widest>,
                                             kConvert<BFloat16, float, Widest>,
                                             nullptr,
                                             kConvert<double, float>,
                                             kConvert<std::int8_t, float, Widest>,
                                             kConvert<std::uint8_t, float, Widest>,
                                             kConvert<std::int16_t, float, Widest>,
                                             kConvert<std::uint16_t, float, Widest>,
                                             kConvert<std::int32_t, float, Widest>};
template <class Widest>
inline constexpr Conversion kFromFloats[11] = {kConvert<float, Half, Widest>,
                                               kConvert<float, BFloat16, Widest>,
                                               nullptr,
                                               kConvert<float, double>,
                                               &to_low_bytes,
                                               &to_low_bytes,
                                               kConvert<float, std::uint16_t, Widest>,
                                               kConvert<float, std::uint16_t, Widest>,
                                               kConvert<float, std::int32_t, Widest>,
                                               kConvert<float, std::int32_t, Widest>};

/// Converts as many of the elements as registers can, and returns how many that is. Floats lie
/// between any other two types, and must hold the values unless they are one of the two.
FAKEQUANT_NOINLINE inline std::int64_t convert_in_registers(ElementType from_type, const void* from,
                                                            std::int64_t count, ElementType to_type,
                                                            void* to) {
  constexpr std::int64_t kStaged = 512;
  const std::int64_t whole = count - count % 32;
  if (whole == 0 || !use_simd()) return 0;
  const auto [first, second] = with_widest([=](auto isa) {
    return std::pair(kToFloats<decltype(isa)>[static_cast<int>(from_type)],
                     kFromFloats<decltype(isa)>[static_cast<int>(to_type)]);
  });
  if (from_type == ElementType::float32 || to_type == ElementType::float32) {
    const Conversion only = to_type == ElementType::float32 ? first : second;
    if (only != nullptr) only(from, whole, to);
    return only != nullptr ? whole : 0;
  }
  if (first == nullptr || second == nullptr) return 0;
  for (std::int64_t done = 0; done < whole; done += kStaged) {
    float floats[kStaged];
    const std::int64_t length = std::min(kStaged, whole - done);
    first(static_cast<const char*>(from) + done * info(from_type).bytes, length, floats);
    second(floats, length, static_cast<char*>(to) + done * info(to_type).bytes);
  }
  return whole;
}

#else

template <class... Arguments>
std::int64_t convert_in_registers(const Arguments&... /*arguments*/) {
  return 0;
}

#endif

template <class Stored, class Value>
FAKEQUANT_INLINE void write_as(void* array, std::int64_t i, Value value) {
  const auto stored = static_cast<Stored>(value);
  std::memcpy(static_cast<char*>(array) + i * std::int64_t{sizeof stored}, &stored, sizeof stored);
}

/// The type is not T.
template <class T>
FAKEQUANT_NOINLINE void widen(ElementType type, const void* from, std::int64_t count, T* to) {
  std::int64_t i = 0;
  if (std::is_same_v<T, float> || info(type).bytes < 4 || type == ElementType::float32) {
    i = convert_in_registers(type, from, count, element_type<T>(), to);
#if defined(FAKEQUANT_SIMD)
  } else if (type == ElementType::int32 && use_simd()) {
    kConvert<std::int32_t, T>(from, i = count - count % 32, to);
#endif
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

/// The type is not T. To an integer type, the values are whole, and lie within `codes`; or, where
/// floats cannot hold its ends, at most one float outside.
template <class T>
FAKEQUANT_NOINLINE void narrow(ElementType type, const T* from, std::int64_t count, void* to,
                               const IntFormat& codes) {
  const bool saturates =
      std::is_same_v<T, float> && codes.qmin == INT32_MIN && codes.qmax == INT32_MAX;
  std::int64_t i = 0;
  if (is_real(type) || !is_wide(codes) || saturates)
    i = convert_in_registers(element_type<T>(), from, count, type, to);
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
