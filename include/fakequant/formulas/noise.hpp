// The random numbers of stochastic rounding: a hash of the element's index, so that they depend on
// no order of evaluation.
#pragma once

#include <cstdint>

#include "fakequant/core/options.hpp"
#include "fakequant/core/strided.hpp"
#include "fakequant/simd/exact.hpp"

namespace fakequant::detail {

/// The finalizer of SplitMix64.
FAKEQUANT_FORMULA std::uint64_t mix64(std::uint64_t word) noexcept {
  word += 0x9E3779B97F4A7C15U;
  word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9U;
  word = (word ^ (word >> 27)) * 0x94D049BB133111EBU;
  return word ^ (word >> 31);
}

FAKEQUANT_FORMULA std::uint64_t noise_key(const Noise& noise) noexcept {
  return mix64(mix64(mix64(noise.seed) ^ noise.stream) ^ noise.step);
}

/// `more` may be null, or be added to the seed.
FAKEQUANT_FORMULA std::uint64_t noise_key(const Noise& noise, const std::uint64_t* more) noexcept {
  return noise_key({noise.seed + (more != nullptr ? *more : 0), noise.stream, noise.step});
}

/// The key of the 2^32 elements around this index.
FAKEQUANT_FORMULA std::uint64_t page_key(std::uint64_t key, std::int64_t index) noexcept {
  return mix64(key ^ (static_cast<std::uint64_t>(index) >> 32));
}

/// Turns the low 32 bits of an index into 24 random bits. `Words` is one word or a vector of them.
template <class Words>
FAKEQUANT_FORMULA void scramble(Words& word, std::uint64_t page) noexcept {
  word = (word ^ static_cast<std::uint32_t>(page)) * 0x9E3779B1U;
  word = ((word ^ (word >> 16)) + static_cast<std::uint32_t>(page >> 32)) * 0x21F0AAADU;
  word = ((word ^ (word >> 15)) * 0x735A2D97U) >> 8;
}

inline constexpr float kNoiseUnit = 0x1p-24F;

/// Uniform in [0, 1), for the element with this row-major index in the whole tensor.
FAKEQUANT_FORMULA float uniform_noise(std::uint64_t key, std::int64_t index) noexcept {
  auto word = static_cast<std::uint32_t>(index);
  scramble(word, page_key(key, index));
  return exact::multiply(static_cast<float>(word), kNoiseUnit);
}

namespace FAKEQUANT_ABI {

/// Gives each position of a traversal its row-major index in the whole tensor.
struct NoiseIndices {
  std::int64_t origin;
  Strided indices;
};

FAKEQUANT_NOINLINE inline NoiseIndices noise_indices(const Options& options, const Shape& shape,
                                                     const Shape& order) {
  const Shape strides = row_major_strides(options.shard ? options.shard->whole : shape);
  std::int64_t origin = 0;
  for (int axis = 0; options.shard && axis < shape.rank(); ++axis) {
    origin += options.shard->origin[axis] * strides[axis];
  }
  return {origin, Strided(shape, strides, order)};
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
