// How TensorFlow moves a range so that zero is a level.
#pragma once

#include <cstdint>

#include "fakequant/ops/learned_call.hpp"

namespace fakequant {
namespace compat::tensorflow {

struct Attributes {
  int num_bits = 8;           ///< from 2 to 16
  bool narrow_range = false;  ///< leaves out level 0
};

}  // namespace compat::tensorflow

namespace detail {

enum class TensorFlowOp { args, vars, per_channel };

struct TensorFlowRange {
  TensorFlowOp op;
  AnyView min;
  AnyView max;
  compat::tensorflow::Attributes attributes;

  const char* name(bool gradient) const {
    constexpr const char* kNames[][2] = {
        {"fake_quant_with_min_max_args", "fake_quant_with_min_max_args_gradient"},
        {"fake_quant_with_min_max_vars", "fake_quant_with_min_max_vars_gradient"},
        {"fake_quant_with_min_max_vars_per_channel",
         "fake_quant_with_min_max_vars_per_channel_gradient"}};
    return kNames[static_cast<int>(op)][gradient ? 1 : 0];
  }
};

namespace FAKEQUANT_ABI {

inline Scheme tensorflow_scheme(const char* op, const TensorFlowRange& range) {
  const int bits = range.attributes.num_bits;
  if (bits < 2 || bits > 16) fail(op, {"num_bits must be from 2 to 16, got ", bits});
  return {IntFormat{range.attributes.narrow_range ? 1 : 0, quint(bits).qmax},
          range.op == TensorFlowOp::per_channel ? per_channel(-1) : per_tensor(),
          Symmetry::affine,
          ScaleRule::fit,
          Rounding::half_up,
          Convention::tensorflow};
}

/// The nudged range of each group.
template <class T>
struct NudgedRanges {
  using V = One<T>;

  T* scale;
  T* zero_point;
  T* inverse;  // levels / width, which is not always the float nearest 1 / scale
  T* low;
  T* high;
  T* steps_to_zero;
  T* passes_from;  // the inputs that get a gradient
  T* passes_to;

  NudgedRanges(const RawReader<T>& reader, const Scheme& scheme, const TensorFlowRange& range) {
    const T* least = reader.read_finite(range.min, "minima");
    const T* most = reader.read_finite(range.max, "maxima");
    for (T** array :
         {&scale, &zero_point, &inverse, &low, &high, &steps_to_zero, &passes_from, &passes_to})
      *array = reader.room();
    const V qmin(scheme.format.lowest());
    for (std::int64_t i = 0; i < reader.groups(); ++i) {
      if (least[i] == 0 && most[i] == 0 && range.op != TensorFlowOp::args) {
        set_untrained(i, qmin.value);
        continue;
      }
      set(i, V(least[i]), V(most[i]), qmin, V(scheme.format.highest()));
      if (!is_positive_finite(scale[i]) || !is_positive_finite(inverse[i])) {
        fail(reader.op(), {"a range needs min < max, and a step that has a reciprocal, got [",
                           least[i], ",", most[i], "]"});
      }
    }
  }

 private:
  void set_untrained(std::int64_t i, T qmin) const {
    scale[i] = kUsualLeastScale;
    zero_point[i] = qmin;
    inverse[i] = low[i] = high[i] = steps_to_zero[i] = 0;
    passes_from[i] = negative_infinity<V>().value;
    passes_to[i] = infinity<V>().value;
  }

  void set(std::int64_t i, V least, V most, V qmin, V qmax) const {
    const V step = (most - least) / (qmax - qmin);
    const V zero = round_half_away(clamp(qmin - least / step, qmin, qmax)) + V(0);
    const auto nudged = NudgedRange<V>::of(step, zero, qmin, qmax);
    scale[i] = step.value;
    zero_point[i] = zero.value;
    inverse[i] = ((qmax - qmin) / (most - least)).value;
    low[i] = nudged.low.value;
    high[i] = nudged.high.value;
    steps_to_zero[i] = nudged.steps_to_zero.value;
    // TensorFlow's threads read subnormals as zero, so those lie within a range that ends there.
    const V subnormal = V::from_bits((BitsOf<T>{1} << FloatLayout<T>::kMantissaBits) - 1);
    passes_from[i] = min(nudged.low, V(0) - subnormal).value;
    passes_to[i] = max(nudged.high, subnormal).value;
  }
};

/// The factor is the scale if it `divides`, and else the inverse.
struct TensorFlowForward : Formula {
  enum Param { kLow, kHigh, kStepsToZero, kFactor, kScale, kParams };
  bool divides;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const NudgedRange<typename Io::V> range{io.param(kLow), io.param(kHigh),
                                            io.param(kStepsToZero)};
    io.output(
        kY, range.round(range.scaled(io.input(kX), io.param(kFactor), divides)) * io.param(kScale));
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace detail
}  // namespace fakequant
