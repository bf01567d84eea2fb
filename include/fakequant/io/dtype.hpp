// The element types that a safetensors file can hold.
#pragma once

#include <array>
#include <cstddef>
#include <type_traits>

namespace Eigen {
struct half;
struct bfloat16;
}  // namespace Eigen

namespace fakequant::io {

/// The element type of a stored tensor.
enum class DType {
  boolean,
  uint8,
  int8,
  uint16,
  int16,
  uint32,
  int32,
  uint64,
  int64,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float8_e8m0,
  float6_e2m3fn,
  float6_e3m2fn,
  float4_e2m1fn,
};

}  // namespace fakequant::io

namespace fakequant::detail {

struct StoredType {
  const char* name;
  int bits;
};

/// In the order of `io::DType`.
inline constexpr std::array<StoredType, 22> kStoredTypes{{
    {"BOOL", 8},        {"U8", 8},      {"I8", 8},          {"U16", 16},    {"I16", 16},
    {"U32", 32},        {"I32", 32},    {"U64", 64},        {"I64", 64},    {"F16", 16},
    {"BF16", 16},       {"F32", 32},    {"F64", 64},        {"C64", 64},    {"F8_E4M3", 8},
    {"F8_E4M3FNUZ", 8}, {"F8_E5M2", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8}, {"F6_E2M3", 6},
    {"F6_E3M2", 6},     {"F4", 4},
}};

constexpr StoredType stored_type(io::DType dtype) {
  return kStoredTypes[static_cast<std::size_t>(dtype)];
}

template <class T>
constexpr io::DType stored_dtype() {
  using io::DType;
  if constexpr (std::is_same_v<T, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<T, Eigen::half>) {
    return DType::float16;
  } else if constexpr (std::is_same_v<T, Eigen::bfloat16>) {
    return DType::bfloat16;
  } else {
    static_assert(std::is_integral_v<T> && !std::is_same_v<T, bool> && sizeof(T) <= 8,
                  "use read_bytes or add_bytes for this element type");
    constexpr bool kSigned = std::is_signed_v<T>;
    if (sizeof(T) == 1) return kSigned ? DType::int8 : DType::uint8;
    if (sizeof(T) == 2) return kSigned ? DType::int16 : DType::uint16;
    if (sizeof(T) == 4) return kSigned ? DType::int32 : DType::uint32;
    return kSigned ? DType::int64 : DType::uint64;
  }
}

}  // namespace fakequant::detail
