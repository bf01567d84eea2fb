// What the released support files took from `detail`, on the public API alone.
#pragma once

#include <cstdint>
#include <fakequant/fakequant.hpp>
#include <fakequant/io/safetensors.hpp>
#include <initializer_list>
#include <sstream>
#include <string>
#include <type_traits>

namespace fakequant::shim {

inline std::uint64_t split_mix(std::uint64_t word) {
  word += 0x9E3779B97F4A7C15U;
  word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9U;
  word = (word ^ (word >> 27)) * 0x94D049BB133111EBU;
  return word ^ (word >> 31);
}

inline std::uint64_t noise_key(const Noise& noise) {
  return split_mix(split_mix(split_mix(noise.seed) ^ noise.stream) ^ noise.step);
}

/// The released number for the element with this index, which today's library has to keep.
inline float uniform_noise(std::uint64_t key, std::int64_t index) {
  const std::uint64_t page = split_mix(key ^ static_cast<std::uint64_t>(index >> 32));
  auto word = static_cast<std::uint32_t>(static_cast<std::uint64_t>(index) ^ page) * 0x9E3779B1U;
  word = ((word ^ (word >> 16)) + static_cast<std::uint32_t>(page >> 32)) * 0x21F0AAADU;
  return static_cast<float>(((word ^ (word >> 15)) * 0x735A2D97U) >> 8) * 0x1p-24F;
}

template <class T>
io::DType stored_dtype() {
  using io::DType;
  constexpr bool kSigned = std::is_signed_v<T>;
  if (std::is_same_v<T, Eigen::half>) return DType::float16;
  if (std::is_same_v<T, Eigen::bfloat16>) return DType::bfloat16;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::float32 : DType::float64;
  if (sizeof(T) == 1) return kSigned ? DType::int8 : DType::uint8;
  if (sizeof(T) == 2) return kSigned ? DType::int16 : DType::uint16;
  if (sizeof(T) == 4) return kSigned ? DType::int32 : DType::uint32;
  return kSigned ? DType::int64 : DType::uint64;
}

struct Piece {
  template <class Printable>
  Piece(const Printable& value) {
    text << value;
  }
  std::ostringstream text;
};

inline std::string join(std::initializer_list<Piece> pieces) {
  std::string joined;
  for (const Piece& piece : pieces) joined += piece.text.str();
  return joined;
}

}  // namespace fakequant::shim
