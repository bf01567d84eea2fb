// TensorFlow's arithmetic: how it moves a range so that zero is a level, and rounds within it.
#pragma once

#include <cstdint>

#include "fakequant/ops/learned.hpp"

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

inline namespace FAKEQUANT_ABI {

template <class T>
struct NudgedRange {
  T* scale;
  T* zero_point;
  T* inverse;  // levels / width, which is not always the float nearest 1 / scale
  T* low;
  T* high;
  T* steps_to_zero;
  T* passes_from;  // the inputs that get a gradient
  T* passes_to;

  operator Mapped<T>() const { return {scale, zero_point}; }

  /// Of a range that has not been trained yet.
  void set_empty(std::int64_t i, T qmin) const {
    scale[i] = kUsualLeastScale;
    zero_point[i] = qmin;
    inverse[i] = low[i] = high[i] = steps_to_zero[i] = 0;
    passes_from[i] = negative_infinity<One<T>>().value;
    passes_to[i] = infinity<One<T>>().value;
  }

  void set(std::int64_t i, One<T> least, One<T> most, One<T> qmin, One<T> qmax) const {
    using V = One<T>;
    const V step = (most - least) / (qmax - qmin);
    const V zero = round_half_away(clamp(qmin - least / step, qmin, qmax)) + V(0);
    scale[i] = step.value;
    zero_point[i] = zero.value;
    inverse[i] = ((qmax - qmin) / (most - least)).value;
    low[i] = ((qmin - zero) * step).value;
    high[i] = ((qmax - zero) * step).value;
    steps_to_zero[i] = (zero - qmin).value;
    // TensorFlow's threads read subnormals as zero, so those lie within a range that ends there.
    const V subnormal = V::from_bits((BitsOf<T>{1} << FloatLayout<T>::kMantissaBits) - 1);
    passes_from[i] = min(V(low[i]), V(0) - subnormal).value;
    passes_to[i] = max(V(high[i]), subnormal).value;
  }
};

/// The parameters are the low, high, scale, inverse and steps_to_zero of a NudgedRange.
struct TensorFlowForward : Formula {
  static constexpr int kParams = 5;
  bool divides;

  explicit TensorFlowForward(bool by_division) : divides(by_division) {}

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V shifted = clamp(io.input(0), io.param(0), io.param(1)) - io.param(0);
    const V steps = divides ? shifted / io.param(2) : shifted * io.param(3);
    io.output(floor(steps - io.param(4) + V(0.5)) * io.param(2));
  }
};

}  // namespace FAKEQUANT_ABI

template <>
struct Learned<TensorFlowRange> {
  FAKEQUANT_INLINE static Scheme scheme(const char* op, const TensorFlowRange& range) {
    const int bits = range.attributes.num_bits;
    if (bits < 2 || bits > 16) fail(op, {"num_bits must be from 2 to 16, got ", bits});
    return {IntFormat{range.attributes.narrow_range ? 1 : 0, quint(bits).qmax},
            range.op == TensorFlowOp::per_channel ? per_channel(-1) : per_tensor(),
            Symmetry::affine,
            ScaleRule::fit,
            Rounding::half_up,
            Convention::tensorflow};
  }

  static const AnyView& lead(const TensorFlowRange& range) { return range.min; }

  template <class T>
  static NudgedRange<T> map(const RawReader<T>& reader, const Scheme& scheme,
                            const TensorFlowRange& range) {
    using V = One<T>;
    const T* least = reader.read(range.min, "minima");
    const T* most = reader.read(range.max, "maxima");
    const V qmin(static_cast<T>(scheme.format.lowest()));
    const V qmax(static_cast<T>(scheme.format.highest()));
    const NudgedRange<T> nudged{reader.room(), reader.room(), reader.room(), reader.room(),
                                reader.room(), reader.room(), reader.room(), reader.room()};
    for (std::int64_t i = 0; i < reader.groups(); ++i) {
      if (least[i] == 0 && most[i] == 0 && range.op != TensorFlowOp::args) {
        nudged.set_empty(i, qmin.value);
        continue;
      }
      nudged.set(i, V(least[i]), V(most[i]), qmin, qmax);
      if (!is_positive_finite(nudged.scale[i]) || !is_positive_finite(nudged.inverse[i])) {
        fail(reader.op(), {"a range needs min < max, and a step that has a reciprocal, got [",
                           least[i], ",", most[i], "]"});
      }
    }
    return nudged;
  }
};

}  // namespace detail
}  // namespace fakequant
