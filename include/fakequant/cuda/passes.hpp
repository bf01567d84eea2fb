// The two passes of a GPU thread over its elements: mapping them and measuring them.
#pragma once

#include <cstdint>

#include "fakequant/cuda/groups.hpp"
#include "fakequant/cuda/packet.hpp"
#include "fakequant/formulas/fake_quant.hpp"
#include "fakequant/formulas/noise.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// The tensors of a call, which share one dense layout.
struct Operands {
  const void* inputs[2] = {};
  void* output = nullptr;
  bool accumulates = false;
  std::uint64_t noise_key = 0;

  bool are_aligned() const {
    const auto address = [](const void* data) { return reinterpret_cast<std::uintptr_t>(data); };
    return (address(inputs[0]) | address(inputs[1]) | address(output)) % kPacketBytes == 0;
  }
};

/// What a formula sees of one element; see formulas/formula.hpp.
template <class T, class F, class Chosen>
struct ElementIo {
  using V = One<T>;
  using Declared = F;
  using Variant = Chosen;

  V inputs[2];
  V params[2];
  V uniform;
  V result;
  V terms[2];

  FAKEQUANT_FORMULA V input(typename F::Input k) const { return inputs[k]; }
  FAKEQUANT_FORMULA V param(typename F::Param k) const { return params[k]; }
  FAKEQUANT_FORMULA GivenNoise<V> noise_source() const { return {uniform}; }
  FAKEQUANT_FORMULA void output(typename F::Output /*k*/, V value) { result = value; }
  FAKEQUANT_FORMULA void add(typename F::Sum k, V term) { terms[k] = term; }
  FAKEQUANT_FORMULA static bool wants(typename F::Sum /*k*/) { return true; }
  FAKEQUANT_FORMULA static bool has_mask() { return false; }
  FAKEQUANT_FORMULA static void save(OneMask /*inside*/) {}
};

/// Both straight-through estimators in one kernel.
template <class T>
struct SteBackward : ClippedBackward<T> {
  bool clips;

  SteBackward(const LevelMap<T>& map, Ste ste)
      : ClippedBackward<T>(map), clips(ste == Ste::clipped) {}

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(this->kDx, io.input(this->kDy));
    if (clips) ClippedBackward<T>::apply(io);
  }
};

template <class P, class F>
struct MapPass {
  using T = typename P::T;
  using V = One<T>;
  using Packet = typename P::Packet;
  static_assert(
      kDeclaresOperands<F> && F::kInputs <= 2 && F::kOutputs == 1 && F::kParams == 2 &&
          F::kSums <= 2 && F::kCounts == 0,
      "fakequant: the CUDA kernels take a LevelFormula with at most two inputs and two sums");

  F formula;
  Operands operands;

  /// It adds up the terms of each burst of loads as T, and then those sums as double.
  FAKEQUANT_FORMULA void run(const ThreadMap& map, const Place& place, const Group* groups,
                             Sums* sums) const {
    V terms[P::kGroups][2] = {};
    const bool saturates = kPlainForward && may_overflow(groups);
    const auto visit = [&](const Spot& spot, const Packet* inputs) {
      map_packet(map, spot, inputs, groups, saturates, terms);
    };
    const auto pause = [&] {
      if (F::kSums > 0) move_terms(terms, sums);
    };
    P::template walk<F::kInputs>(map, place, operands.inputs, visit, pause);
  }

 private:
  /// It does not saturate by itself, and the NaN of a bad scale goes right through it.
  static constexpr bool kPlainForward = P::Variant::kPlain && F::kInputs == 1;

  FAKEQUANT_FORMULA bool may_overflow(const Group* groups) const {
    const LevelMap<T>& map = formula.levels;
    const V reach = magnitude(V(map.lowest)) + magnitude(V(map.highest));
    bool may = false;
    FAKEQUANT_UNROLLED
    for (int g = 0; g < P::kGroups; ++g) {
      const V most =
          reach * magnitude(V(groups[g].scale.value)) + magnitude(V(groups[g].zero_point.value));
      may = may || (most + most >= V(map.largest_value)).set;
    }
    return may;
  }

  FAKEQUANT_FORMULA static void move_terms(V (*terms)[2], Sums* sums) {
    FAKEQUANT_UNROLLED
    for (int g = 0; g < P::kGroups; ++g) {
      const Sums burst{exact::convert<double>(terms[g][0].value),
                       exact::convert<double>(terms[g][1].value)};
      sums[g].merge(burst);
      terms[g][0] = terms[g][1] = V(0);
    }
  }

  FAKEQUANT_FORMULA void map_packet(const ThreadMap& map, const Spot& spot, const Packet* inputs,
                                    const Group* groups, bool saturates, V (*terms)[2]) const {
    float noise[P::kWidth] = {};
    if (!P::Variant::kPlain && formula.levels.rounding == Rounding::stochastic) {
      FAKEQUANT_UNROLLED
      for (int lane = 0; lane < P::kWidth; ++lane) {
        noise[lane] = uniform_noise(operands.noise_key, map.index_of(spot, lane));
      }
    }
    V results[P::kWidth];
    FAKEQUANT_UNROLLED
    for (int lane = 0; lane < P::kWidth; ++lane) {
      const int g = lane % P::kGroups;
      const V scale(groups[g].scale.value);
      ElementIo<T, F, typename P::Variant> io{
          {V(inputs[0].get(lane)), V(inputs[F::kInputs - 1].get(lane))},
          {scale, V(groups[g].zero_point.value)},
          V(noise[lane]),
          V(0),
          {V(0), V(0)}};
      formula.apply(io);
      results[lane] = kPlainForward ? io.result : select(is_nan(scale), scale, io.result);
      FAKEQUANT_UNROLLED
      for (int k = 0; k < 2; ++k) terms[g][k] = terms[g][k] + io.terms[k];
    }
    if (rarely(saturates)) {
      const V largest(formula.levels.largest_value);
      FAKEQUANT_UNROLLED
      for (V& result : results) result = clamp(result, V(0) - largest, largest);
    }
    if (F::kInputs == 1 || operands.output != nullptr) write(spot, results);
  }

  FAKEQUANT_FORMULA void write(const Spot& spot, V* results) const {
    if (F::kInputs > 1 && operands.accumulates) {
      const Packet before = P::load(operands.output, spot);
      FAKEQUANT_UNROLLED
      for (int lane = 0; lane < P::kWidth; ++lane)
        results[lane] = V(before.get(lane)) + results[lane];
    }
    Packet packet;
    FAKEQUANT_UNROLLED
    for (int lane = 0; lane < P::kWidth; ++lane) packet.set(lane, results[lane].value);
    P::store(operands.output, spot, packet);
  }
};

// A source adds a thread's elements to one total for each of its groups.

template <class P>
struct MeasureSource {
  using Total = Extremes<typename P::T>;

  const void* x;

  FAKEQUANT_FORMULA void operator()(const ThreadMap& map, const Place& place, Total* ranges) const {
    const auto visit = [&](const Spot& /*spot*/, const typename P::Packet* inputs) {
      FAKEQUANT_UNROLLED
      for (int lane = 0; lane < P::kWidth; ++lane) {
        const auto value = nan_unless_finite(One<typename P::T>(inputs[0].get(lane))).value;
        ranges[lane % P::kGroups].merge({value, value});
      }
    };
    P::template walk<1>(map, place, &x, visit, [] {});
  }
};

template <class P, class F, class Params>
struct MapSource {
  using Total = Sums;

  MapPass<P, F> pass;
  Params params;

  FAKEQUANT_FORMULA void operator()(const ThreadMap& map, const Place& place, Total* sums) const {
    Group groups[P::kGroups];
    FAKEQUANT_UNROLLED
    for (int g = 0; g < P::kGroups; ++g) groups[g] = params(map.group_of(place, g));
    pass.run(map, place, groups, sums);
  }
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
