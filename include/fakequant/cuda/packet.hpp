// How a GPU thread reads and writes elements.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "fakequant/core/element.hpp"
#include "fakequant/cuda/thread_map.hpp"
#include "fakequant/formulas/variant.hpp"
#include "fakequant/simd/float16.hpp"

namespace fakequant::detail::gpu {

inline constexpr int kPacketBytes = 16;

/// `along` and `across` move 16 bytes at a time, in a formula's `Common` variant or a plain one.
/// `single` takes any tensor and any scheme.
enum class Access { along, across, single };

/// The element type, the kind of access and the variant that a kernel is compiled for.
template <class Element, Access Kind,
          class Chosen = std::conditional_t<Kind == Access::single, General, Common>>
struct Path {
  using T = ComputeType<Element>;
  using Stored = std::conditional_t<sizeof(Element) == 2, std::uint16_t, Element>;

  using Variant = Chosen;
  static constexpr int kWidth = Kind == Access::single ? 1 : kPacketBytes / sizeof(Element);
  static constexpr int kGroups = Kind == Access::across ? kWidth : 1;
  static constexpr int kBurst = kWidth == 8 ? 2 : 4;

  /// Neighbouring 16-bit elements lie in pairs, as they do in the device's registers.
  struct alignas(kWidth * sizeof(Stored)) Packet {
    static constexpr int kInWord = sizeof(Stored) == 2 && kWidth > 1 ? 2 : 1;

    std::conditional_t<kInWord == 2, std::uint32_t, Stored> words[kWidth / kInWord];

    FAKEQUANT_FORMULA T get(int lane) const {
      if constexpr (sizeof(Stored) == 2) {
        const auto bits = static_cast<std::uint16_t>(words[lane / kInWord] >> lane % kInWord * 16);
        return std::is_same_v<Element, Eigen::half> ? from_half(bits) : from_bfloat16(bits);
      } else {
        return words[lane];
      }
    }

    /// The lanes must be set in order.
    FAKEQUANT_FORMULA void set(int lane, T value) {
      if constexpr (sizeof(Stored) == 2) {
        const std::uint16_t bits =
            std::is_same_v<Element, Eigen::half> ? to_half(value) : to_bfloat16(value);
        auto& word = words[lane / kInWord];
        if (lane % kInWord == 0) word = bits;
        if constexpr (kInWord == 2) word |= lane % 2 == 1 ? std::uint32_t{bits} << 16 : 0;
      } else {
        words[lane] = value;
      }
    }
  };

  FAKEQUANT_FORMULA static Packet load(const void* tensor, const Spot& spot) {
    const Stored* from = static_cast<const Stored*>(tensor) + spot.position;
#if defined(__CUDA_ARCH__)
    return *reinterpret_cast<const Packet*>(from);
#else
    return read_as<Packet>(from, 0);
#endif
  }

  FAKEQUANT_FORMULA static void store(void* tensor, const Spot& spot, const Packet& packet) {
    Stored* to = static_cast<Stored*>(tensor) + spot.position;
#if defined(__CUDA_ARCH__)
    *reinterpret_cast<Packet*>(to) = packet;
#else
    std::memcpy(to, &packet, sizeof packet);
#endif
  }

  /// Calls `visit(spot, packets)` for each member of a thread's slice. It loads `kBurst` members
  /// at once, so that their loads overlap, and calls `pause()` after each such burst.
  template <int Inputs, class Visit, class Pause>
  FAKEQUANT_FORMULA static void walk(const ThreadMap& map, const Place& place,
                                     const void* const* inputs, Visit visit, Pause pause) {
    const int slices = map.slices();
    FAKEQUANT_ROLLED
    for (std::int64_t first = place.slice; first < map.members(); first += kBurst * slices) {
      Spot spots[kBurst];
      bool found[kBurst];
      Packet packets[kBurst][Inputs] = {};
      FAKEQUANT_UNROLLED
      for (int i = 0; i < kBurst; ++i) {
        found[i] = map.find(place, first + i * slices, spots[i]);
        FAKEQUANT_UNROLLED
        for (int k = 0; k < Inputs; ++k) {
          if (found[i]) packets[i][k] = load(inputs[k], spots[i]);
        }
      }
      FAKEQUANT_UNROLLED
      for (int i = 0; i < kBurst; ++i) {
        if (found[i]) visit(spots[i], packets[i]);
      }
      pause();
    }
  }
};

}  // namespace fakequant::detail::gpu
