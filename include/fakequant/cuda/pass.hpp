// Running a formula on the elements that one thread holds.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fakequant/cuda/mask.hpp"
#include "fakequant/cuda/noise.hpp"
#include "fakequant/cuda/packet.hpp"
#include "fakequant/formulas/estimator.hpp"
#include "fakequant/formulas/fake_quant.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// What a thread holds: a strip within one group, a strip across as many groups, or one element.
/// Strips take dense tensors and the schemes that have stages. One element takes anything.
template <int Width>
struct Along {
  using V = Strip<Width>;
  static constexpr int kGroups = 1;
};
struct Across {
  using V = Strip<8, false>;
  static constexpr int kGroups = 8;
};
template <class T>
struct Single {
  using V = One<T>;
  static constexpr int kGroups = 1;
};

/// What a group gives a formula. The scale is NaN if any of its parameters is bad.
template <class V, int Count>
struct GroupValues {
  V scale;
  V params[Count + 1];
};

/// So many sums, or counts.
template <int Count>
struct Sums {
  One<double> each[Count > 0 ? Count : 1];

  FAKEQUANT_FORMULA static Sums none() { return {}; }

  FAKEQUANT_FORMULA void merge(const Sums& other) {
    FAKEQUANT_UNROLLED
    for (int k = 0; k != Count; ++k) each[k] = each[k] + other.each[k];
  }

  /// Those of the thread whose number differs in this bit.
  template <class Thread>
  FAKEQUANT_FORMULA Sums exchanged(Thread& thread, int distance) const {
    Sums other{};
    FAKEQUANT_UNROLLED
    for (int k = 0; k != Count; ++k) other.each[k].value = thread.exchange(each[k].value, distance);
    return other;
  }
};

template <class F>
inline constexpr bool kReadsCodes = kIsOneOf<F, Decode<float>, Decode<double>>;
template <class F>
inline constexpr bool kWritesCodes = kIsOneOf<F, Encode<float>, Encode<double>>;
template <class F>
inline constexpr bool kSavesMask = kIsOneOf<F, FakeQuantForward<float>, FakeQuantForward<double>>;

/// A formula with its tensors.
template <class F>
struct Pass {
  static_assert(kDeclaresOperands<F> && (F::kSums == 0 || F::kCounts == 0),
                "fakequant: on a GPU, a formula has sums or counts, but not both");
  static constexpr int kTotals = int{F::kSums} + int{F::kCounts};
  static constexpr bool kReadsMask = std::is_same_v<F, Copy>;
  using Totals = Sums<kTotals>;

  F formula;
  Array inputs[F::kInputs] = {};
  Array outputs[F::kOutputs > 0 ? F::kOutputs : 1] = {};
  DeviceNoise noise = {};
  std::conditional_t<kReadsMask, MaskReader, MaskWriter> mask = {};
  int wanted = kTotals;
  bool all_pass = false;  // in the mask that it saves
  bool keeps_infinities = false;

  bool takes_strips(int width) const {
    bool takes = noise.takes_strips(width);
    for (const Array& input : inputs) takes = takes && takes_packets(input, kReadsCodes<F>);
    for (const Array& output : outputs) takes = takes && takes_packets(output, kWritesCodes<F>);
    if constexpr (kQuantizes<F>) takes = takes && formula.levels.has_stages();
    return takes;
  }

  bool has_floats() const {
    return inputs[0].is_plain || (outputs[0].data != nullptr && outputs[0].is_plain);
  }

  template <class V>
  struct Loaded {
    Packet<V, kReadsCodes<F>> packets[F::kInputs];
  };

  template <class V>
  struct Inputs {
    V values[F::kInputs];
  };

  template <class V>
  FAKEQUANT_FORMULA Loaded<V> load(std::int64_t position) const {
    Loaded<V> loaded;
    FAKEQUANT_UNROLLED
    for (int k = 0; k < F::kInputs; ++k) loaded.packets[k].load(inputs[k], position);
    return loaded;
  }

  template <class V>
  FAKEQUANT_FORMULA Inputs<V> unpack(const Loaded<V>& loaded) const {
    Inputs<V> all;
    FAKEQUANT_UNROLLED
    for (int k = 0; k < F::kInputs; ++k) all.values[k] = loaded.packets[k].unpack(inputs[k]);
    return all;
  }

  /// Runs `own`, which is the formula or a copy of it, and returns the bits that it saves. Real
  /// outputs are NaN where a parameter, a code or the mask is bad.
  template <class V>
  FAKEQUANT_FORMULA std::uint32_t apply(const F& own, std::int64_t position, const Inputs<V>& given,
                                        const GroupValues<V, F::kParams>& group,
                                        Totals& totals) const {
    Io<V> io{*this, position, given, group, totals, {}, 0};
    auto bad = is_nan(V(of_group(group.scale)));
    if constexpr (kReadsMask) {
      if (io.has_mask() && !mask.template read<V::kWidth>(position, io.bits))
        bad = V::Mask::from_bitset(~0U);
    }
    if constexpr (kReadsCodes<F>) {
      const V code = given.values[0];
      const V lowest(inputs[0].codes.qmin);
      bad = bad | (code < lowest) | (code > V(inputs[0].codes.qmax));
      io.inputs.values[0] = select(bad, lowest, code);
    }
    own.apply(io);
    FAKEQUANT_UNROLLED
    for (int k = 0; k != F::kOutputs; ++k) {
      if (outputs[k].data == nullptr) continue;
      V& value = io.outputs[k];
      if constexpr (kSavesMask<F>) {
        const V& x = given.values[0];
        if (keeps_infinities && rarely(may_be_not_finite(x)))
          value = select(is_not_finite(x), x, value);
      }
      if (!kWritesCodes<F> && rarely(any_lane(bad))) value = nan_where(bad, value);
      if (!kSavesMask<F> && rarely(outputs[k].accumulates))
        value = load_lanes<V>(outputs[k], position) + value;
      Packet<V, kWritesCodes<F>>::store(outputs[k], position, value);
    }
    return io.bits;
  }

  /// Writes those bits, if the call saves a mask.
  template <class V>
  FAKEQUANT_FORMULA void save(std::int64_t position, std::uint32_t bits,
                              std::uint32_t valid = 0xFF) const {
    if (kSavesMask<F> && mask.data != nullptr)
      mask.template write<V::kWidth>(position, all_pass ? 0xFF00 | valid : bits, valid);
  }

 private:
  /// A formula's view of them: see formulas/formula.hpp.
  template <class Lanes>
  struct Io {
    using V = Lanes;
    using Declared = F;
    using Variant = std::conditional_t<V::kWidth == 1, General,
                                       Staged<F::kOnlyRounds && !std::is_same_v<V, Across::V>>>;
    using Mask = typename V::Mask;

    const Pass& pass;
    std::int64_t position;
    Inputs<V> inputs;
    const GroupValues<V, F::kParams>& group;
    Totals& totals;
    V outputs[F::kOutputs + 1];
    std::uint32_t bits;

    FAKEQUANT_FORMULA V input(typename F::Input k) const { return inputs.values[k]; }
    FAKEQUANT_FORMULA V param(typename F::Param k) const { return group.params[k]; }
    FAKEQUANT_FORMULA const Io& noise_source() const { return *this; }
    FAKEQUANT_FORMULA V noise() const { return pass.noise.template at<V>(position); }
    FAKEQUANT_FORMULA void output(typename F::Output k, const V& value) { outputs[k] = value; }
    FAKEQUANT_FORMULA bool wants(typename F::Sum k) const { return k < pass.wanted; }
    FAKEQUANT_FORMULA void add(typename F::Sum k, const V& term) const { add_to(k, term); }
    FAKEQUANT_FORMULA void count(typename F::Count k, const Mask& mask) const {
      add_to(k, keep(mask, V(1)));
    }
    FAKEQUANT_FORMULA bool has_mask() const { return pass.mask.data != nullptr; }
    FAKEQUANT_FORMULA void save(const Mask& mask) { bits = bitset(mask); }
    FAKEQUANT_FORMULA Mask saved() const { return Mask::from_bitset(bits); }

    FAKEQUANT_FORMULA void add_to(int k, const V& terms) const {
      totals.each[k] = totals.each[k] + One<double>(lane_sum(terms).value);
    }
  };
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
