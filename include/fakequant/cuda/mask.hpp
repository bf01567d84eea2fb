// An SteMask in device memory. It has the CPU's layout, but only a kernel can read its header.
#pragma once

#include <cstdint>

#include "fakequant/cuda/indexing.hpp"
#include "fakequant/ops/arguments.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// `header` is the one that a forward with this traversal writes.
struct MaskWriter {
  unsigned char* data = nullptr;
  MaskHeader header;

  MaskWriter() = default;
  MaskWriter(void* mask, const Shape& shape, const Shape& order)
      : data(static_cast<unsigned char*>(mask)), header(shape, order) {}

  /// The bits of a strip, or of some of the eight elements that share a byte.
  template <int Width>
  FAKEQUANT_FORMULA void write(std::int64_t position, std::uint32_t bits,
                               std::uint32_t valid = 0xFF) const {
    if (position == 0) *reinterpret_cast<MaskHeader*>(data) = header;
    unsigned char* const at = data + sizeof(MaskHeader) + (position >> 3);
    if constexpr (Width == 16) {
      *reinterpret_cast<std::uint16_t*>(at) = static_cast<std::uint16_t>(bits);
    } else {
      *at = static_cast<unsigned char>(valid == 0xFF ? bits : (*at & ~valid) | bits);
    }
  }
};

class MaskReader : public MaskWriter {
 public:
  MaskReader() = default;
  MaskReader(void* mask, const Shape& shape, const Shape& order)
      : MaskWriter(mask, shape, order), rank_(shape.rank()), ordered_(order.rank()) {
    for (int axis = 0; axis < rank_; ++axis) extents_[axis] = Divider(shape[axis]);
  }

  /// It returns false if no forward of this shape saved the mask.
  template <int Width>
  FAKEQUANT_FORMULA bool read(std::int64_t position, std::uint32_t& bits) const {
    const MaskHeader saved = *reinterpret_cast<const MaskHeader*>(data);
    const unsigned char* const all = data + sizeof(MaskHeader);
    bits = Width == 16 ? *reinterpret_cast<const std::uint16_t*>(all + (position >> 3))
                       : std::uint32_t{all[position >> 3]} >> (position & 7);
    if (!rarely(saved.seal != header.seal || saved.axes != header.axes)) return true;

    // The forward went through the axes in another order.
    if (saved.seal != saved.seal_for(rank_, [&](int axis) { return extents_[axis].divisor(); }))
      return false;
    bits = 0;
    FAKEQUANT_ROLLED
    for (int lane = 0; lane < Width; ++lane) {
      const std::int64_t at = saved_position(position + lane, saved.axes);
      bits |= (all[at >> 3] >> (at & 7) & 1U) << lane;
    }
    return true;
  }

 private:
  FAKEQUANT_FORMULA std::int64_t saved_position(std::int64_t position,
                                                std::uint64_t saved_axes) const {
    std::int64_t saved = 0;
    FAKEQUANT_ROLLED
    for (int k = ordered_ - 1; k >= 0; --k) {
      const std::uint64_t own = header.axes >> 8 * k & 0xFFU;
      std::int64_t offset = extents_[own - 1].split(position);
      bool is_within = false;
      FAKEQUANT_ROLLED
      for (std::uint64_t rest = saved_axes; rest != 0; rest >>= 8) {
        if (is_within) offset *= extents_[(rest & 0xFFU) - 1].divisor();
        is_within = is_within || (rest & 0xFFU) == own;
      }
      saved += offset;
    }
    return saved;
  }

  int rank_ = 0;
  int ordered_ = 0;
  Divider extents_[max_rank];
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
