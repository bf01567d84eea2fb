// The types that a tensor's elements may have.
#pragma once

#include <Eigen/Core>
#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "fakequant/core/config.hpp"

#if !EIGEN_VERSION_AT_LEAST(3, 4, 0)
#error "fakequant needs Eigen 3.4 or later"
#endif

namespace fakequant::detail {

enum class ElementType : std::uint8_t {
  float16,
  bfloat16,
  float32,
  float64,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
};

struct ElementInfo {
  const char* name;
  int bytes;
  std::int64_t lowest;  // of an integer type
  std::int64_t highest;
  double largest_finite = 0;  // of a real type
};

inline constexpr ElementInfo kElementInfo[] = {
    {"half", 2, 0, 0, 65504},           {"bfloat16", 2, 0, 0, 0x1.FEp127},
    {"float", 4, 0, 0, FLT_MAX},        {"double", 8, 0, 0, DBL_MAX},
    {"int8", 1, INT8_MIN, INT8_MAX},    {"uint8", 1, 0, UINT8_MAX},
    {"int16", 2, INT16_MIN, INT16_MAX}, {"uint16", 2, 0, UINT16_MAX},
    {"int32", 4, INT32_MIN, INT32_MAX}, {"uint32", 4, 0, UINT32_MAX},
    {"int64", 8, INT64_MIN, INT64_MAX},
};

constexpr const ElementInfo& info(ElementType type) { return kElementInfo[static_cast<int>(type)]; }
constexpr bool is_real(ElementType type) { return info(type).largest_finite != 0; }

template <class T>
constexpr ElementType element_type() {
  if constexpr (std::is_same_v<T, Eigen::half>) {
    return ElementType::float16;
  } else if constexpr (std::is_same_v<T, Eigen::bfloat16>) {
    return ElementType::bfloat16;
  } else if constexpr (std::is_same_v<T, float>) {
    return ElementType::float32;
  } else if constexpr (std::is_same_v<T, double>) {
    return ElementType::float64;
  } else {
    static_assert(std::is_integral_v<T> && !std::is_same_v<T, bool> &&
                      (sizeof(T) <= 4 || (sizeof(T) == 8 && std::is_signed_v<T>)),
                  "fakequant: elements are Eigen::half, Eigen::bfloat16, float, double, "
                  "integers of up to 32 bits, or std::int64_t");
    constexpr int kWider = sizeof(T) == 8 ? 3 : static_cast<int>(sizeof(T) / 2);
    return static_cast<ElementType>(static_cast<int>(ElementType::int8) + 2 * kWider +
                                    (std::is_signed_v<T> ? 0 : 1));
  }
}

/// Returns `use(Integer())`, for the C++ type of an integer ElementType.
template <class Use>
FAKEQUANT_INLINE auto with_integer_type(ElementType type, Use use) {
  if (type == ElementType::int8) return use(std::int8_t());
  if (type == ElementType::uint8) return use(std::uint8_t());
  if (type == ElementType::int32) return use(std::int32_t());
  if (type == ElementType::uint32) return use(std::uint32_t());
  if (type == ElementType::int16) return use(std::int16_t());
  return type == ElementType::uint16 ? use(std::uint16_t()) : use(std::int64_t());
}

/// The type in which arithmetic on elements of type T is done.
template <class T>
using ComputeType = std::conditional_t<std::is_same_v<T, double>, double, float>;

}  // namespace fakequant::detail
