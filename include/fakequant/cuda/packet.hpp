// How a thread reads and writes a strip of a dense array, 16 bytes at a time.
#pragma once

#include <cstdint>
#include <cstring>

#include "fakequant/cuda/array.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

inline constexpr int kPacketAlignment = 16;

/// Whether packets can move this array's elements, which are reals or else bytes.
inline bool takes_packets(const Array& array, bool holds_codes) {
  const bool known = holds_codes ? info(array.type).bytes == 1 : array.type <= ElementType::float32;
  return array.data == nullptr ||
         (known && array.place.is_dense() && array.first == 0 &&
          reinterpret_cast<std::uintptr_t>(array.data) % kPacketAlignment == 0);
}

/// The elements of one strip, as they lie in memory. Loading is apart from `unpack`, so that a
/// thread starts all of its loads before it waits for any.
template <class V, bool Codes = false>
class Packet {
 public:
  FAKEQUANT_FORMULA void load(const Array& array, std::int64_t position) {
    if constexpr (Codes) {
      move<kWidth / 4, false>(array.as<std::uint8_t>() + position);
    } else if (array.is_plain) {
      move<kWidth, false>(array.as<float>() + position);
    } else {
      move<kWidth / 2, false>(array.as<std::uint16_t>() + position);
    }
  }

  FAKEQUANT_STRIP V unpack(const Array& array) const {
    V lanes;
    if constexpr (Codes) {
      const std::uint32_t flip = array.type == ElementType::int8 ? 0x80 : 0;
      FAKEQUANT_LANES
      for (int i = 0; i < kWidth; ++i)
        lanes.at[i] = S(static_cast<int>(((words_[i / 4] >> i % 4 * 8 & 0xFFU) ^ flip) - flip));
    } else if (array.type == ElementType::bfloat16) {
      FAKEQUANT_LANES
      for (int i = 0; i < kWidth; i += 2)
        split_bfloat16(words_[i / 2], lanes.at[i].value, lanes.at[i + 1].value);
    } else if (array.is_plain) {
      FAKEQUANT_LANES
      for (int i = 0; i < kWidth; ++i) lanes.at[i] = S(bit_cast<float>(words_[i]));
    } else {
      FAKEQUANT_LANES
      for (int i = 0; i < kWidth; ++i)
        lanes.at[i] = S(from_half(static_cast<std::uint16_t>(words_[i / 2] >> i % 2 * 16)));
    }
    return lanes;
  }

  FAKEQUANT_STRIP static void store(const Array& array, std::int64_t position, const V& lanes) {
    Packet packet;
    if constexpr (Codes) {
      FAKEQUANT_LANES
      for (int i = 0; i < kWidth; ++i) {
        const std::uint32_t byte = bits_of((lanes.at[i] + S(0x1.8p23F)).value) & 0xFFU;
        packet.words_[i / 4] = i % 4 == 0 ? byte : packet.words_[i / 4] + (byte << i % 4 * 8);
      }
      packet.template move<kWidth / 4, true>(array.as<std::uint8_t>() + position);
    } else if (array.is_plain) {
      FAKEQUANT_LANES
      for (int i = 0; i < kWidth; ++i) packet.words_[i] = bits_of(lanes.at[i].value);
      packet.template move<kWidth, true>(array.as<float>() + position);
    } else {
      array.type == ElementType::bfloat16 ? packet.template join<true>(lanes)
                                          : packet.template join<false>(lanes);
      packet.template move<kWidth / 2, true>(array.as<std::uint16_t>() + position);
    }
  }

 private:
  using S = One<float>;
  static constexpr int kWidth = V::kWidth;

  template <int Words, bool Stores>
  FAKEQUANT_STRIP void move(void* memory) {
#if defined(__CUDA_ARCH__)
    constexpr int kTogether = Words < 4 ? Words : 4;
    struct alignas(4 * kTogether) Part {
      std::uint32_t words[kTogether];
    };
    FAKEQUANT_LANES
    for (int first = 0; first < Words; first += kTogether) {
      Part part;
      if (!Stores) part = static_cast<const Part*>(memory)[first / kTogether];
      FAKEQUANT_LANES
      for (int i = 0; i < kTogether; ++i) {
        if (Stores) part.words[i] = words_[first + i];
        if (!Stores) words_[first + i] = part.words[i];
      }
      if constexpr (Stores && kTogether == 4) {
        // Left to itself, nvcc splits some of these.
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(
                         __cvta_generic_to_global(static_cast<Part*>(memory) + first / 4)),
                     "r"(part.words[0]), "r"(part.words[1]), "r"(part.words[2]), "r"(part.words[3])
                     : "memory");
      } else if (Stores) {
        static_cast<Part*>(memory)[first / kTogether] = part;
      }
    }
#else
    std::memcpy(Stores ? memory : words_, Stores ? words_ : memory, sizeof(float) * Words);
#endif
  }

  FAKEQUANT_FORMULA static void split_bfloat16(std::uint32_t pair, float& low, float& high) {
#if defined(__CUDA_ARCH__)
    asm("shl.b32 %0, %1, 16;" : "=f"(low) : "r"(pair));
    asm("and.b32 %0, %1, 0xFFFF0000;" : "=f"(high) : "r"(pair));
#else
    low = bit_cast<float>(pair << 16);
    high = bit_cast<float>(pair & 0xFFFF0000U);
#endif
  }

  template <bool Brain>
  FAKEQUANT_STRIP void join(const V& lanes) {
    FAKEQUANT_LANES
    for (int i = 0; i < kWidth / 2; ++i) {
      const float low = lanes.at[2 * i].value;
      const float high = lanes.at[2 * i + 1].value;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
      if (Brain) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words_[i]) : "f"(high), "f"(low));
      if (!Brain) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(words_[i]) : "f"(high), "f"(low));
#else
      words_[i] = Brain ? to_bfloat16(low) + (std::uint32_t{to_bfloat16(high)} << 16)
                        : to_half(low) + (std::uint32_t{to_half(high)} << 16);
#endif
    }
  }

#if defined(__CUDA_ARCH__)
  std::uint32_t words_[kWidth];
#else
  std::uint32_t words_[kWidth] = {};
#endif
};

/// A single element has any type and place.
template <class T, bool Codes>
class Packet<One<T>, Codes> {
 public:
  FAKEQUANT_FORMULA void load(const Array& array, std::int64_t position) {
    value_ = array.get<T>(position);
  }
  FAKEQUANT_FORMULA One<T> unpack(const Array& /*array*/) const { return value_; }
  FAKEQUANT_FORMULA static void store(const Array& array, std::int64_t position, One<T> value) {
    if constexpr (Codes) return array.set_number(position, value);
    array.set(position, value);
  }

 private:
  One<T> value_{0};
};

template <class V>
FAKEQUANT_FORMULA V load_lanes(const Array& array, std::int64_t position) {
  Packet<V> packet;
  packet.load(array, position);
  return packet.unpack(array);
}

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
