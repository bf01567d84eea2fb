// Paddle's attributes and arithmetic, and one call of any of its ops.
#pragma once

#include <cstdint>

#include "fakequant/ops/fake_quant.hpp"

namespace fakequant {
namespace compat::paddle {

/// With B = 2^(bit_length - 1) - 1 and threshold S. The values are those of Paddle's attribute.
enum class RoundType {
  ties_to_even = 0,    ///< clamp(round(B / S * x), -B - 1, B)
  ties_from_zero = 1,  ///< round(B / S * clamp(x, -S, S))
};

/// Each op reads the attributes that it has in Paddle.
struct Attributes {
  int bit_length = 8;  ///< from 2 to 16
  RoundType round_type = RoundType::ties_from_zero;
  int quant_axis = 0;
  bool is_test = false;  ///< uses the scale that is held, and changes no state
  float moving_rate = 0.9F;
  std::int64_t window_size = 10000;
};

/// The state of a moving average, as Paddle's fake-quant layer starts it. Its scale-only layer
/// starts from {0, 0, 0}.
struct MovingAverage {
  float scale = 0.001F;
  float accum = 1;
  float state = 1;
};

}  // namespace compat::paddle

namespace detail {

enum class PaddleOutput { levels, values, copy };

struct PaddleLevels {
  std::int64_t bound;
  compat::paddle::RoundType round_type;
};

namespace FAKEQUANT_ABI {

inline PaddleLevels paddle_levels(const char* op, std::int64_t bound,
                                  compat::paddle::RoundType type) {
  if (bound < 1 || bound >= 1 << 24) fail(op, {"qmax must be from 1 to 2^24 - 1, got ", bound});
  const int number = static_cast<int>(type);
  if (number != 0 && number != 1) fail(op, {"round_type must be 0 or 1, got ", number});
  return {bound, type};
}

inline PaddleLevels paddle_levels(const char* op, const compat::paddle::Attributes& attributes) {
  const int bits = attributes.bit_length;
  if (bits < 2 || bits > 16) fail(op, {"bit_length must be from 2 to 16, got ", bits});
  return paddle_levels(op, qint(bits).qmax, attributes.round_type);
}

/// The average after one more batch.
inline compat::paddle::MovingAverage paddle_average(const char* op,
                                                    const compat::paddle::MovingAverage& before,
                                                    float abs_max, float rate) {
  using V = One<float>;
  check_decay(op, rate);
  check_not_negative(op, "accum", before.accum);
  check_not_negative(op, "state", before.state);
  const V state = V(rate) * V(before.state) + V(1);
  const V accum = V(rate) * V(before.accum) + V(abs_max);
  return {(accum / state).value, accum.value, state.value};
}

template <class T>
struct PaddleDequantize : Formula {
  enum Param { kThreshold, kParams };
  T bound;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(kY, paddle_value(io.input(kX), io.param(kThreshold), typename Io::V(bound)));
  }
};

template <class T>
struct PaddleQuantize : Formula {
  enum Param { kThreshold, kMultiplier, kParams };
  T bound;
  bool clips_first;
  bool dequantizes;
  bool is_float8;  // Paddle takes the largest value of E4M3 or E5M2 to mean that format
  SmallFloat<T> float8;

  PaddleQuantize(const PaddleLevels& levels, PaddleOutput output)
      : bound(static_cast<T>(levels.bound)),
        clips_first(levels.round_type == compat::paddle::RoundType::ties_from_zero),
        dequantizes(output == PaddleOutput::values),
        is_float8(levels.bound == 448 || levels.bound == 57344),
        float8(levels.bound == 448 ? float8_e4m3fn : float8_e5m2) {}

  template <class V>
  FAKEQUANT_FORMULA V level(const V& x, const V& threshold, const V& multiplier) const noexcept {
    const V top(bound);
    if (clips_first) {
      return round_half_away(multiplier * clamp(x, with_sign_of(threshold, V(-1)), threshold));
    }
    if (is_float8) {
      return clamp(float8.round(multiplier * x), V(0) - top, top);
    }
    return clamp(round_half_even(multiplier * x), V(-1) - top, top);
  }

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto q = level(io.input(kX), io.param(kThreshold), io.param(kMultiplier));
    io.output(kY, dequantizes ? paddle_value(q, io.param(kThreshold), typename Io::V(bound)) : q);
  }
};

template <class T>
class PaddleCall : public Call<T> {
 public:
  PaddleCall(const char* op, const Layout& x, const Granularity& granularity, const Layout& out,
             const Options& options)
      : Call<T>(op, x, granularity, options), out_(this->output(out, "out")) {}

  /// The largest finite magnitude of each group of x, or 0.
  const T* abs_max() {
    using V = One<T>;
    const Ranges<T> ranges = this->ranges();
    for (std::int64_t i = 0; i < this->groups(); ++i) {
      ranges.most[i] = max(max(V(0) - V(ranges.least[i]), V(ranges.most[i])), V(0)).value;
    }
    return ranges.most;
  }

  /// Writes `out`, given a threshold for each group.
  void quantize(const T* thresholds, const PaddleLevels& levels, PaddleOutput output) {
    if (this->empty()) return;
    const ParamOperand<T> threshold = checked(thresholds);
    this->count_non_finite();
    if (output == PaddleOutput::copy) {
      this->run(Copy(), out_);
      return;
    }
    const PaddleQuantize<T> formula(levels, output);
    T* multipliers = this->room();
    for (std::int64_t i = 0; i < this->groups(); ++i)
      multipliers[i] = paddle_multiplier(One<T>(thresholds[i]), One<T>(formula.bound)).value;
    this->run(formula, threshold, this->param(multipliers), out_);
  }

  void quantize(float threshold, const PaddleLevels& levels, PaddleOutput output) {
    const T widened = threshold;
    quantize(&widened, levels, output);
  }

  /// Moves the average toward x's largest magnitude, unless x is empty or the call is refused.
  void quantize_with_average(compat::paddle::MovingAverage& average, float rate,
                             const PaddleLevels& levels, PaddleOutput output) {
    if (this->empty()) return;
    const auto moved = paddle_average(this->op(), average, range_end(*abs_max()), rate);
    quantize(moved.scale, levels, output);
    average = moved;
  }

  void dequantize(const T* thresholds, T bound) {
    if (!this->empty()) this->run(PaddleDequantize<T>{{}, bound}, checked(thresholds), out_);
  }

 private:
  ParamOperand<T> checked(const T* thresholds) {
    for (std::int64_t i = 0; i < this->groups(); ++i)
      check_not_negative(this->op(), "a scale", thresholds[i]);
    return this->param(thresholds);
  }

  OutputOperand out_;
};

}  // namespace FAKEQUANT_ABI
}  // namespace detail

namespace compat::paddle {

/// Paddle's levels and arithmetic for the main API, where the scale is the step: threshold / B.
FAKEQUANT_TAGGED inline Scheme scheme(const Attributes& attributes = {},
                                      const Granularity& granularity = per_tensor()) {
  const std::int64_t bound = detail::paddle_levels("paddle::scheme", attributes).bound;
  const bool to_even = attributes.round_type == RoundType::ties_to_even;
  Scheme result = symmetric(IntFormat{to_even ? -bound - 1 : -bound, bound}, granularity);
  result.rounding = to_even ? Rounding::half_even : Rounding::half_away;
  result.convention = Convention::paddle;
  return result;
}

/// The gradient of the three quantize-dequantize ops: dx = dout, for clipped elements too.
template <class Dy>
FAKEQUANT_TAGGED void fake_quantize_dequantize_grad(const Dy& dout, const Gradient& dx,
                                                    const Options& options = {}) {
  detail::pass_op<detail::RealOf<Dy>>("fake_quantize_dequantize_grad", AnyView(dout), nullptr, dx,
                                      options);
}

}  // namespace compat::paddle
}  // namespace fakequant
