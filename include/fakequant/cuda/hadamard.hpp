// The Hadamard transform on a GPU, in the order of kernels/hadamard.hpp. A thread holds 16 elements
// of a run, or all of a shorter one.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fakequant/cuda/kernels.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

template <class T>
struct HadamardKernel {
  using S = One<T>;
  static constexpr int kHeld = 16;

  int team_bits;
  int held;
  bool inverse;
  bool takes_packets;
  T factor;
  std::int64_t runs;
  Geometry geometry;
  Array x;
  Array y;
  Array signs;  // a bad one gives NaN

  template <class Thread>
  FAKEQUANT_FORMULA void operator()(Thread& thread) const {
    const std::int64_t number = thread.number() >> team_bits;
    const int slice = static_cast<int>(thread.number()) & ((1 << team_bits) - 1);
    const Members run = geometry.members(number < runs ? number : 0);
    const auto position = [&](int i) { return geometry.position(run, slice * kHeld + i); };
    S values[kHeld] = {};
    S factors[kHeld] = {};
    if (number < runs) read(values, position);
    FAKEQUANT_LANES
    for (S& each : factors) each = S(1);
    if (signs.data != nullptr) {
      gather(factors, [&](int i) {
        const S sign = signs.get<T>(slice * kHeld + i);
        return select(magnitude(sign) == S(1), sign, quiet_nan<S>());
      });
    }
    FAKEQUANT_LANES
    for (int i = 0; i < kHeld; ++i)
      values[i] = values[i] * (inverse ? S(factor) : S(factor) * factors[i]);

    mix<1>(values);
    FAKEQUANT_ROLLED
    for (int distance = 1; distance < 1 << team_bits; distance *= 2) {
      const S own((slice & distance) != 0 ? -1 : 1);
      FAKEQUANT_LANES
      for (S& value : values) value = fma(value, own, S(thread.exchange(value.value, distance)));
    }
    if (inverse && signs.data != nullptr) {
      FAKEQUANT_LANES
      for (int i = 0; i < kHeld; ++i) values[i] = values[i] * factors[i];
    }
    if (number < runs) write(values, position);
  }

 private:
  template <int Distance>
  FAKEQUANT_FORMULA void mix(S (&values)[kHeld]) const {
    FAKEQUANT_LANES
    for (int i = 0; i < kHeld; ++i) {
      if ((i & Distance) != 0) continue;
      const S other = values[i | Distance];
      values[i | Distance] = values[i] - other;
      values[i] = values[i] + other;
    }
    if constexpr (2 * Distance < kHeld) {
      if (2 * Distance < held) mix<2 * Distance>(values);
    }
  }

  // Registers have no addresses, so a loop that is not unrolled moves them past one end.

  template <class Read>
  FAKEQUANT_FORMULA void gather(S (&values)[kHeld], const Read& value) const {
    FAKEQUANT_ROLLED
    for (int i = held - 1; i >= 0; --i) {
      FAKEQUANT_LANES
      for (int k = kHeld - 1; k > 0; --k) values[k] = values[k - 1];
      values[0] = value(i);
    }
  }

  template <class Position>
  FAKEQUANT_FORMULA void read(S (&values)[kHeld], const Position& position) const {
    if constexpr (std::is_same_v<T, float>) {
      if (takes_packets) {
        const auto strip = load_lanes<Strip<kHeld>>(x, position(0));
        FAKEQUANT_LANES
        for (int i = 0; i < kHeld; ++i) values[i] = strip.at[i];
        return;
      }
    }
    gather(values, [&](int i) { return x.get<T>(position(i)); });
  }

  template <class Position>
  FAKEQUANT_FORMULA void write(S (&values)[kHeld], const Position& position) const {
    if constexpr (std::is_same_v<T, float>) {
      if (takes_packets) {
        Strip<kHeld> strip;
        FAKEQUANT_LANES
        for (int i = 0; i < kHeld; ++i) strip.at[i] = values[i];
        return Packet<Strip<kHeld>>::store(y, position(0), strip);
      }
    }
    FAKEQUANT_ROLLED
    for (int i = 0; i < held; ++i) {
      y.set(position(i), values[0]);
      FAKEQUANT_LANES
      for (int k = 1; k < kHeld; ++k) values[k - 1] = values[k];
    }
  }
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
