// What a layer's accumulator has to hold: its bias, and the largest sum that its weights allow.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "fakequant/integer/ops.hpp"

namespace fakequant::detail {

/// Each array has a value for each output channel.
struct Accumulator {
  QParams weight;  // widened where it had to be
  std::vector<std::int64_t> bias;
  std::vector<float> step;         // the input's scale times the weight's
  std::vector<float> bias_levels;  // the bias, in floats
  std::vector<float> largest_sum;  // in magnitude, of any of a channel's terms in any order
  std::vector<double> largest_total;
  double largest = 0;         // of all the sums
  std::int64_t above_64 = 0;  // how many of the weight's levels are, in magnitude
};

struct AccumulatorLimits {
  int bits;
  bool widen_scales;
};

struct WeightTotals : LevelsFormula {
  enum Output { kOutputs };
  enum Sum { kPositive, kNegative, kSums };
  enum Count { kNans, kAbove64, kCounts };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V level = nearest_code(io) - io.param(kZeroPoint);
    io.count(kNans, is_nan(io.input(kX)));
    io.count(kAbove64, magnitude(level) > V(64));
    io.add(kPositive, max(level, V(0)));
    io.add(kNegative, max(V(0) - level, V(0)));
  }
};

/// The bias of each of so many channels; zeros if it is left out.
template <class T>
FAKEQUANT_TAGGED const T* read_bias(const char* op, const Layout& bias, const Granularity& channels,
                                    const Shape& weight, Arena& arena) {
  const Shape grid = count_blocks(weight, block_shape(op, channels, weight));
  if (bias.size() == 0) {
    T* zeros = arena.take<T>(grid.elements());
    std::fill_n(zeros, grid.elements(), T(0));
    return zeros;
  }
  check_fits_grid(op, "biases", {bias.size()}, channels, weight, grid);
  return check_finite(op, read_values<T>(bias, arena), bias.size(), "biases");
}

/// For a layer that is not all integers, whose sums are real values already.
template <class T = float>
FAKEQUANT_BOUNDARY void plain_accumulator_op(const char* op, const Shape& weight,
                                             const Granularity& channels, const Layout& bias,
                                             Accumulator& target) {
  Arena arena;
  const T* values = read_bias<T>(op, bias, channels, weight, arena);
  target.bias_levels.assign(values, values + grid_shape(channels, weight).elements());
  target.step.assign(target.bias_levels.size(), 1);
}
FAKEQUANT_PREBUILT(plain_accumulator_op<>);

/// `weight` is fake-quantized with `q`. A scale is widened by doubling it, which every way of
/// storing scales can hold.
template <class T = float>
FAKEQUANT_BOUNDARY void accumulator_op(const char* op, const Layout& weight, const QParams& q,
                                       const Granularity& channels, const Layout& bias,
                                       const QParams& input, AccumulatorLimits limits,
                                       Accumulator& target, const Options& options) {
  using V = One<double>;
  using F = One<float>;
  const StandardFloats floats;
  const Coding from = coding_of(op, "the input", input);
  check_output_channels(op, check_integer(op, "the weight", q));
  Arena arena;
  const T* biases = read_bias<T>(op, bias, channels, weight.shape, arena);
  const auto count = static_cast<std::size_t>(grid_shape(channels, weight.shape).elements());
  const bool shared = q.scale().size() == 1;
  T* scale = arena.take<T>(static_cast<std::int64_t>(q.scale().size()));
  std::copy(q.scale().begin(), q.scale().end(), scale);
  target.bias.resize(count);
  target.largest_total.resize(count);
  for (std::vector<float>* each : {&target.step, &target.bias_levels, &target.largest_sum})
    each->resize(count);

  // The 16-bit multiplier needs room in 64 bits. A bias past 32 bits could need a multiplier so
  // small that runtimes make it zero, so widening does not stop before that.
  const V limit(limits.bits == 32 ? INT32_MAX : 0x1p47 - 1);
  const V bias_limit = limits.widen_scales ? V(INT32_MAX) : limit;
  const V down(-from.lowest_level());
  const V up(from.highest_level());
  for (bool widened = true; widened;) {
    Call<T> call(op, weight, channels, options, "the weight");
    const Results totals =
        call.run(WeightTotals{{{{}, 0, q.scheme().format.codes()}}}, call.param(scale, shared),
                 call.param(q.zero_point().data(), shared));
    if (totals.counts.values[WeightTotals::kNans] > 0)
      fail(op, {"the weight holds NaN, which integers cannot"});
    target.above_64 = totals.counts.values[WeightTotals::kAbove64];
    target.largest = 0;
    widened = false;
    for (std::size_t i = 0; i < count; ++i) {
      T& own = scale[shared ? 0 : i];
      const V positive(totals.sums[WeightTotals::kPositive][i]);
      const V negative(totals.sums[WeightTotals::kNegative][i]);
      const V sum = max(up * positive + down * negative, down * positive + up * negative);
      const F step = F(from.scale) * F(own);
      if (!is_finite(step.value))
        fail(op, {"the product of the scales ", from.scale, " and ", own,
                  " is outside the range of float"});
      const V code(round_half_even(F(biases[i]) / max(step, F(FLT_MIN))).value);
      const V total = sum + magnitude(code);
      if (step.value >= FLT_MIN && (total <= limit).set && (magnitude(code) <= bias_limit).set) {
        target.bias[i] = static_cast<std::int64_t>(code.value);
        target.bias_levels[i] = F(code.value).value;
        target.step[i] = step.value;
        target.largest_sum[i] = F(sum.value).value;
        target.largest_total[i] = total.value;
        target.largest = std::max(target.largest, sum.value);
        continue;
      }
      if (!limits.widen_scales) {
        fail(op, {"in channel ", i, ", a bias of ", code.value, " steps of ", step.value,
                  " and sums of up to ", sum.value, " overflow the ", limits.bits,
                  "-bit accumulator; let the layer widen the weight's scale"});
      }
      do {
        own = (F(own) * F(2)).value;
      } while (is_finite(own) &&
               (magnitude(V(biases[i])) > V(from.scale) * V(own) * bias_limit).set);
      widened = true;
      if (shared) break;
    }
  }
  const auto scales = static_cast<std::int64_t>(q.scale().size());
  if (!std::equal(scale, scale + scales, q.scale().begin()))
    check_scales(op, q.scheme(), scale, scales, 1);
  QParamsAccess::assign<float>(target.weight, q.scheme(), q.grid(), scale, q.zero_point().data());
}
FAKEQUANT_PREBUILT(accumulator_op<>);

}  // namespace fakequant::detail
