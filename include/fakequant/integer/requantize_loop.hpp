// Requantizing in 32-bit lanes: the fast variant of `RequantizeSums`, for dense tensors whose sums
// fit int32. It gives the same codes.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "fakequant/core/overlap.hpp"
#include "fakequant/integer/multiplier.hpp"
#include "fakequant/kernels/run.hpp"
#include "fakequant/simd/wholes.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

#if defined(FAKEQUANT_SIMD)

/// One call's operands. The parameters repeat every `cells` cells, each of `run` elements. Where
/// `run` is 1 they go on for one more batch, repeat after whole registers, and have their doubles
/// paired already.
struct WholeJob {
  const Layout* sums;
  const Layout* codes;
  RequantizeSums formula;
  std::int64_t run;
  std::int64_t cells;
  std::int32_t* bias;
  std::int32_t* multiplier;  // a mantissa, the bits of a float, or the high word of a double
  std::int32_t* low_word;    // of that double
  std::int32_t* shift;       // -1 - exponent
  bool lifts;                // whether any multiplier is a half or more
};

/// Turns each register of low words, and each of high words, into doubles in the order of the
/// sums'.
FAKEQUANT_SIMD inline void pair_words(std::int32_t* low, std::int32_t* high,
                                      std::int64_t count) noexcept {
  using R = WholeRegister;
  for (std::int64_t i = 0; i < count; i += R::kWidth) {
    const R::Doubles first = R::first_pairs(R::load(low + i), R::load(high + i));
    const R::Doubles second = R::second_pairs(R::load(low + i), R::load(high + i));
    std::memcpy(low + i, &first, sizeof first);
    std::memcpy(high + i, &second, sizeof second);
  }
}

/// `NegativeSlack` is that of a RequantizationRow.
template <RequantizationRow::Product Product, int NegativeSlack = 0>
struct WholeLoop {
  using R = WholeRegister;
  using I = R::Type;
  static constexpr int kStep = 4 * R::kWidth;

  /// Positions [first, end). It returns false if a sum did not fit int32.
  FAKEQUANT_SIMD static bool run(const WholeJob& shared, std::int64_t first,
                                 std::int64_t end) noexcept {
    const WholeJob job = shared;
    const std::int64_t sum_bytes = info(job.sums->type).bytes;
    const std::int64_t code_bytes = info(job.codes->type).bytes;
    I lost{};
    for (std::int64_t at = first, cell = first / job.run % job.cells; at < end;) {
      const std::int64_t reach = job.run == 1 ? job.cells - cell : job.run - at % job.run;
      // Steps may run into the next cell, whose own turn mends that, but not past the end.
      const std::int64_t steps = std::min(divide_up(reach, kStep), (end - at) / kStep);
      const std::int64_t count = std::min(reach, steps > 0 ? steps * kStep : end - at);
      const char* from = static_cast<const char*>(job.sums->data) + at * sum_bytes;
      char* to = static_cast<char*>(job.codes->data) + at * code_bytes;
      const auto loop = job.run == 1 ? stretch<true> : stretch<false>;
      if (steps > 0) {
        lost |= loop(job, cell, from, steps, to);
      } else {
        std::int64_t last_sums[kStep] = {};
        std::int16_t last_codes[kStep];
        std::memcpy(last_sums, from, static_cast<std::size_t>(count * sum_bytes));
        lost |= loop(job, cell, last_sums, 1, last_codes);
        std::memcpy(to, last_codes, static_cast<std::size_t>(count * code_bytes));
      }
      at += count;
      cell += job.run == 1 ? count : static_cast<std::int64_t>(count == reach);
      if (cell == job.cells) cell = 0;
    }
    for (int lane = 1; lane < R::kWidth; ++lane) lost[0] |= lost[lane];
    return lost[0] == 0;
  }

 private:
  struct Lanes {
    I multiplier;
    I shift;
    R::Doubles factors[2];
  };

  template <bool PerLane>
  FAKEQUANT_SIMD FAKEQUANT_INLINE static Lanes lanes_at(const WholeJob& job, std::int64_t first,
                                                        std::int64_t k,
                                                        const Lanes& uniform) noexcept {
    if (!PerLane) return uniform;
    const std::int64_t cell = first + k * R::kWidth;
    const I multiplier = R::load(job.multiplier + cell);
    return {multiplier,
            R::load(job.shift + cell),
            {reinterpret_cast<R::Doubles>(R::load(job.low_word + cell)),
             reinterpret_cast<R::Doubles>(multiplier)}};
  }

  template <bool PerLane>
  FAKEQUANT_SIMD __attribute__((noinline)) static I stretch(const WholeJob& shared,
                                                            std::int64_t cell, const void* from,
                                                            std::int64_t steps, void* to) noexcept {
    const WholeJob job = shared;
    const ElementType sum_type = job.sums->type;
    const ElementType code_type = job.codes->type;
    const auto zero = static_cast<int>(job.formula.zero_point);
    const auto lowest = static_cast<int>(job.formula.codes.qmin);
    const auto highest = static_cast<int>(job.formula.codes.qmax);
    const I zero_point = I{} + zero;
    const I bias = I{} + (job.bias != nullptr ? job.bias[cell] : 0);
    const I multiplier = I{} + job.multiplier[cell];
    const R::Doubles factor = R::first_pairs(I{} + job.low_word[cell], multiplier);
    const Lanes uniform{multiplier, I{} + job.shift[cell], {factor, factor}};
    I lost{};
    for (std::int64_t at = 0; at < steps * kStep; at += kStep) {
      I v[4];
      FAKEQUANT_UNROLLED
      for (int k = 0; k < 4; ++k) {
        const std::int64_t i = at + std::int64_t{k} * R::kWidth;
        v[k] = sum_type == ElementType::int64
                   ? R::load_narrowed(static_cast<const std::int64_t*>(from) + i, lost)
                   : R::load(static_cast<const std::int32_t*>(from) + i);
      }
      if (rarely(job.bias != nullptr)) {
        FAKEQUANT_UNROLLED
        for (int k = 0; k < 4; ++k) {
          if (sum_type == ElementType::float32)
            v[k] = R::nearest(reinterpret_cast<R::Floats>(v[k]));
          const std::int64_t i = at + std::int64_t{k} * R::kWidth;
          v[k] = R::wrapping_add(v[k], PerLane ? R::load(job.bias + cell + i) : bias);
        }
      }
      if (rarely(job.lifts)) {
        // Without the fence, both branches would load all their parameters first, and spill them.
        const std::int64_t first = fenced(cell + at);
        FAKEQUANT_UNROLLED
        for (int k = 0; k < 4; ++k)
          v[k] = lifted_level(v[k], lanes_at<PerLane>(job, first, k, uniform), zero_point);
      } else {
        FAKEQUANT_UNROLLED
        for (int k = 0; k < 4; ++k)
          v[k] = level(v[k], lanes_at<PerLane>(job, cell + at, k, uniform), zero_point);
      }
      if (code_type == ElementType::int8) {
        R::store(static_cast<std::int8_t*>(to) + at, v, zero, lowest, highest);
      } else if (code_type == ElementType::uint8) {
        R::store(static_cast<std::uint8_t*>(to) + at, v, zero, lowest, highest);
      } else {
        R::store(static_cast<std::int16_t*>(to) + at, v, zero, lowest, highest);
      }
    }
    return lost;
  }

  /// The sum and the result each ride in the low word of 2^52. The rounding is `nearest_away`.
  FAKEQUANT_SIMD FAKEQUANT_INLINE static I nearest_product(R::Doubles sum,
                                                           R::Doubles factor) noexcept {
    using D = Register<double>;
    const R::Doubles carrier = D::broadcast(0x1p52);
    const R::Doubles product = D::multiply(D::subtract(sum, carrier), factor);
    return reinterpret_cast<I>(D::add(D::bit_or(product, D::from_bits(1)), carrier));
  }

  /// For a multiplier below a half.
  FAKEQUANT_SIMD FAKEQUANT_INLINE static I level(I sum, const Lanes& by,
                                                 [[maybe_unused]] I zero_point) noexcept {
    using F = Register<float>;
    if constexpr (Product == RequantizationRow::kFixedPoint) {
      I high = R::high_product<NegativeSlack != 0>(sum, by.multiplier);
      if (NegativeSlack < 0) high += high >> 31;
      const I twice = high >> by.shift;
      return twice - (twice >> 1);
    } else if constexpr (Product == RequantizationRow::kDouble) {
      const I size = R::magnitude(sum);
      const I carrier = I{} + 0x43300000;  // the high word of 2^52
      return R::signed_like(
          R::even_lanes(nearest_product(R::first_pairs(size, carrier), by.factors[0]),
                        nearest_product(R::second_pairs(size, carrier), by.factors[1])),
          sum);
    } else {
      const R::Floats product = F::multiply(R::to_floats(sum), R::Floats(by.multiplier));
      if (Product == RequantizationRow::kFloat) return R::nearest(product);
      return R::nearest(F::add(product, R::to_floats(zero_point))) - zero_point;
    }
  }

  /// For any multiplier. A sum that would overflow is cut to one that still saturates the codes.
  FAKEQUANT_SIMD FAKEQUANT_INLINE static I lifted_level(I sum, Lanes by, I zero_point) noexcept {
    const I is_large = by.shift < 0;
    const I lift = R::max(-by.shift, I{});
    const I most = (I{} + (1 << 30)) >> lift;
    sum = is_large ? R::min(R::max(sum, -most), most) : sum;
    if constexpr (Product != RequantizationRow::kFixedPoint) {
      return level(sum, by, zero_point);
    } else {
      const I whole =
          R::high_product<true>(sum * ((I{} + 1) << R::max(lift - 1, I{})), by.multiplier);
      by.shift = R::max(by.shift, I{});
      return is_large ? whole : level(sum, by, zero_point);
    }
  }
};

/// Returns false if the general formula has to run instead, over whatever this wrote. Float sums
/// need a bias, and with a bias each total must be known to fit int32.
template <class = void>
bool requantize_wholes(const Layout& sums, const Shape& block, Span<const Multiplier> channels,
                       const std::int64_t* bias, const RequantizeSums& formula, const Layout& codes,
                       const Executor& executor, Arena& arena) {
  using Row = RequantizationRow;
  const Shape order = memory_order(sums);
  if (!use_simd() || sums.type == ElementType::float64 || codes.type > ElementType::int16 ||
      !Strided(sums.shape, sums.strides, order).is_dense() ||
      !Strided(codes.shape, codes.strides, order).is_dense()) {
    return false;
  }
  const std::int64_t size = sums.size();
  std::int64_t run = size;
  std::int64_t groups = 1;
  for (const std::int64_t entry : order) {
    const int axis = static_cast<int>(entry);
    if (block[axis] != 1) continue;
    run = sums.strides[axis];
    groups = sums.shape[axis];
  }

  WholeJob job{&sums, &codes, formula, run, groups, nullptr, nullptr, nullptr, nullptr, false};
  const std::int64_t each = run < 4 * kBatch ? run : 1;  // cells for each group
  if (run < 4 * kBatch) {
    job.run = 1;
    const std::int64_t unit = std::lcm(groups * run, std::int64_t{WholeRegister::kWidth});
    job.cells = std::min(size, unit * divide_up(kTile, unit));
  }
  const std::int64_t length = job.cells + kBatch;
  const auto table = [&](auto value_of) {
    auto* values = arena.borrow<std::int32_t>(length);
    for (std::int64_t i = 0; i < groups; ++i) std::fill_n(values + i * each, each, value_of(i));
    for (std::int64_t done = groups * each; done < length; done *= 2)
      std::copy_n(values, std::min(done, length - done), values + done);
    return values;
  };
  const auto channel = [&](std::int64_t i) -> const Multiplier& {
    return channels[channels.size() == 1 ? 0 : static_cast<std::size_t>(i)];
  };
  for (const Multiplier& by : channels) {
    if (by.exponent > 20) return false;
    job.lifts = job.lifts || by.exponent >= 0;
  }
  const Row& mode = formula.mode;
  const auto word = [&](std::int64_t i, int shift) {
    return static_cast<std::int32_t>(bits_of(channel(i).factor) >> shift);
  };
  job.multiplier = table([&](std::int64_t i) {
    if (mode.is_float()) return bit_cast<std::int32_t>(exact::convert<float>(channel(i).factor));
    return mode.product == Row::kDouble ? word(i, 32) : channel(i).mantissa;
  });
  job.low_word = job.shift = job.multiplier;  // where a loop does not use them
  if (mode.product == Row::kDouble) {
    job.low_word = table([&](std::int64_t i) { return word(i, 0); });
    if (job.run == 1) pair_words(job.low_word, job.multiplier, length);
  }
  if (mode.product == Row::kFixedPoint || job.lifts)
    job.shift = table([&](std::int64_t i) { return std::int32_t{-1 - channel(i).exponent}; });
  if (bias != nullptr)
    job.bias = table([&](std::int64_t i) { return static_cast<std::int32_t>(bias[i]); });

  constexpr decltype(&WholeLoop<Row::kFloat>::run) kLoops[] = {
      &WholeLoop<Row::kFixedPoint, -1>::run, &WholeLoop<Row::kFixedPoint>::run,
      &WholeLoop<Row::kFixedPoint, 1>::run,  &WholeLoop<Row::kDouble>::run,
      &WholeLoop<Row::kFloat>::run,          &WholeLoop<Row::kFloatWithZeroPoint>::run};
  const auto loop =
      kLoops[mode.product == Row::kFixedPoint ? 1 + mode.negative_slack : 2 + mode.product];
  if (executor.is_serial() || size <= kLeastChunk) return loop(job, 0, size);
  std::atomic<bool> fits{true};
  const auto run_chunks = [&](std::int64_t first, std::int64_t last) {
    if (!loop(job, first * kLeastChunk, std::min(size, last * kLeastChunk))) fits = false;
  };
  run_tasks(executor, divide_up(size, kLeastChunk), Task(run_chunks));
  return fits;
}

#else

template <class... Arguments>
bool requantize_wholes(const Arguments&... /*arguments*/) {
  return false;
}

#endif

}  // namespace fakequant::detail::FAKEQUANT_ABI
