// How a GPU thread reads and writes elements.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fakequant/core/element.hpp"
#include "fakequant/cuda/thread_map.hpp"
#include "fakequant/formulas/variant.hpp"
#include "fakequant/simd/float16.hpp"

namespace fakequant::detail::gpu {

inline constexpr int kPacketBytes = 16;

/// `along` and `across` move 16 bytes at a time, in a formula's `Common` variant. `single` takes
/// any tensor and any scheme.
enum class Access { along, across, single };

/// The element type and the kind of access that a kernel is compiled for.
template <class Element, Access Kind>
struct Path {
  using T = ComputeType<Element>;
  using Stored = std::conditional_t<sizeof(Element) == 2, std::uint16_t, Element>;

  static constexpr bool kCommon = Kind != Access::single;
  using Variant = std::conditional_t<kCommon, Common, General>;
  static constexpr int kWidth = kCommon ? kPacketBytes / sizeof(Element) : 1;
  static constexpr int kGroups = Kind == Access::across ? kWidth : 1;
  static constexpr int kBurst = kWidth == 8 ? 2 : 4;

  struct alignas(kWidth * sizeof(Stored)) Packet {
    Stored lanes[kWidth];

    FAKEQUANT_FORMULA T get(int lane) const {
      if constexpr (std::is_same_v<Element, Eigen::half>) {
        return from_half(lanes[lane]);
      } else if constexpr (std::is_same_v<Element, Eigen::bfloat16>) {
        return from_bfloat16(lanes[lane]);
      } else {
        return lanes[lane];
      }
    }

    FAKEQUANT_FORMULA void set(int lane, T value) {
      if constexpr (std::is_same_v<Element, Eigen::half>) {
        lanes[lane] = to_half(value);
      } else if constexpr (std::is_same_v<Element, Eigen::bfloat16>) {
        lanes[lane] = to_bfloat16(value);
      } else {
        lanes[lane] = value;
      }
    }
  };

  FAKEQUANT_FORMULA static Packet load(const void* tensor, const Spot& spot) {
    return *reinterpret_cast<const Packet*>(static_cast<const Stored*>(tensor) + spot.position);
  }

  FAKEQUANT_FORMULA static void store(void* tensor, const Spot& spot, const Packet& packet) {
    *reinterpret_cast<Packet*>(static_cast<Stored*>(tensor) + spot.position) = packet;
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
