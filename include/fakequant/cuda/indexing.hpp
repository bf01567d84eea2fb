// From a position in a traversal to an offset in memory, with no division.
#pragma once

#include <cstdint>

#include "fakequant/core/bits.hpp"
#include "fakequant/core/strided.hpp"

namespace fakequant::detail::gpu {
namespace FAKEQUANT_ABI {}
using namespace FAKEQUANT_ABI;
}  // namespace fakequant::detail::gpu

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// Divides any number that is not negative by one of up to 2^56, as a product and a shift.
class Divider {
 public:
  Divider() = default;
  explicit Divider(std::int64_t divisor) {
    int shift = 0;
    while (std::int64_t{1} << shift < divisor) ++shift;
    packed_ = divisor << 6 | shift;
    const bool is_power = std::int64_t{1} << shift == divisor;
    magic_ = 1 + (is_power ? std::uint64_t{1} << 63
                           : static_cast<std::uint64_t>((Wide{1} << (63 + shift)) / Wide(divisor)));
  }

  FAKEQUANT_FORMULA std::int64_t divisor() const { return packed_ >> 6; }

  FAKEQUANT_FORMULA std::int64_t quotient(std::int64_t number) const {
    const std::uint64_t twice = static_cast<std::uint64_t>(number) * 2;
#if defined(__CUDA_ARCH__)
    const std::uint64_t high = __umul64hi(twice, magic_);
#else
    const auto high = static_cast<std::uint64_t>(Wide{twice} * magic_ >> 64);
#endif
    return static_cast<std::int64_t>(high >> (static_cast<int>(packed_) & 63));
  }

  /// Replaces the number with its quotient, and returns the remainder.
  FAKEQUANT_FORMULA std::int64_t split(std::int64_t& number) const {
    const std::int64_t whole = number;
    number = quotient(whole);
    return whole - number * divisor();
  }

 private:
  using Wide = __uint128_t;

  // A kernel's arguments are at most 4 KiB, and may hold a hundred of these.
  std::uint64_t magic_ = 0;
  std::int64_t packed_ = 0;  // the divisor, and then six bits of the shift
};

/// A Strided, for a thread that needs one position of it.
class Indexer {
 public:
  Indexer() = default;
  explicit Indexer(const Strided& walk)
      : inner_axes_(walk.rank() - 1), outer_stride_(walk.stride(0)) {
    for (int k = 0; k < inner_axes_; ++k) {
      extents_[k] = Divider(walk.extent(inner_axes_ - k));
      strides_[k] = walk.stride(inner_axes_ - k);
    }
  }

  bool is_dense() const { return inner_axes_ == 0 && outer_stride_ == 1; }

  FAKEQUANT_FORMULA std::int64_t operator()(std::int64_t position) const {
    std::int64_t offset = 0;
    FAKEQUANT_ROLLED
    for (int k = 0; k < inner_axes_; ++k) offset += extents_[k].split(position) * strides_[k];
    return offset + position * outer_stride_;
  }

 private:
  int inner_axes_ = 0;
  std::int64_t outer_stride_ = 1;
  Divider extents_[max_rank - 1];  // from the innermost axis on
  std::int64_t strides_[max_rank - 1] = {};
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
