// The real values that an integer layer stands for, which its quantizer sees and its gradients
// follow.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "fakequant/integer/ops.hpp"
#include "fakequant/ops/channel_call.hpp"

namespace fakequant::detail {
namespace FAKEQUANT_ABI {

struct Activated : Formula {
  float low;
  float high;

  explicit Activated(FusedActivation activation)
      : low(activation == FusedActivation::none ? -FLT_MAX : 0),
        high(activation == FusedActivation::relu6 ? 6 : FLT_MAX) {}

  template <class V>
  FAKEQUANT_FORMULA V activated(const V& x) const noexcept {
    return clamp(x, V(low), V(high));
  }

  /// Where the activation left a value as it was.
  template <class V>
  FAKEQUANT_FORMULA typename V::Mask passed(const V& real) const noexcept {
    return (real > V(low)) & (real < V(high));
  }
};

/// It counts the sums that a product of levels could have given.
struct RealOfSums : Activated {
  using Activated::Activated;
  enum Param { kBias, kStep, kLargest, kParams };
  enum Count { kPossible, kCounts };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto sum = io.input(kX);
    io.count(kPossible, (round_half_even(sum) == sum) & (magnitude(sum) <= io.param(kLargest)));
    io.output(kY, activated((sum + io.param(kBias)) * io.param(kStep)));
  }
};

struct RealOfSumsBackward : Activated {
  using Activated::Activated;
  enum Input { kGradient, kReal, kInputs };
  enum Param { kStep, kParams };
  enum Sum { kBiasGradient, kSums };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto gradient = keep(passed(io.input(kReal)), io.input(kGradient));
    io.add(kBiasGradient, gradient);
    io.output(kY, gradient * io.param(kStep));
  }
};

struct LevelsBackward : Formula {
  enum Param { kScale, kParams };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(kY, io.input(kX) / io.param(kScale));
  }
};

struct RealOfPair : Activated {
  enum Input { kA, kB, kInputs };

  bool multiplies;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(kY,
              activated(multiplies ? io.input(kA) * io.input(kB) : io.input(kA) + io.input(kB)));
  }
};

struct RealOfPairBackward : Activated {
  enum Input { kGradient, kReal, kA, kB, kInputs };
  enum Output { kDa, kDb, kOutputs };

  bool multiplies;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto gradient = keep(passed(io.input(kReal)), io.input(kGradient));
    const auto da = multiplies ? gradient * io.input(kB) : gradient;
    const auto db = multiplies ? gradient * io.input(kA) : gradient;
    io.output(kDa, da);
    io.output(kDb, db);
  }
};

/// Writes the value of the runtime's code. Where the real value would round to another code, it is
/// moved just far enough to round to this one, so that a learned step's gradient is this code's.
struct Settle : Activated {
  enum Input { kCode, kReal, kInputs };
  enum Output { kValue, kSettled, kOutputs };

  float scale;
  float zero_point;
  float reach;

  Settle(FusedActivation activation, const Coding& output)
      : Activated(activation), scale(output.scale), zero_point(output.zero_point) {
    using F = One<float>;
    const F lowest(output.lowest_level());
    const F highest(output.highest_level());
    reach = ((F(0.5) - (highest - lowest) * F(0x1p-21F)) * F(scale)).value;
    low = max(F(low), (lowest - F(0.5)) * F(scale)).value;
    high = min(F(high), (highest + F(0.5)) * F(scale)).value;
  }

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V y = clamp((io.input(kCode) - V(zero_point)) * V(scale), V(-FLT_MAX), V(FLT_MAX));
    const V real = io.input(kReal);
    io.output(kValue, y);
    io.output(kSettled, select(passed(real), clamp(real, y - V(reach), y + V(reach)), real));
  }
};

}  // namespace FAKEQUANT_ABI

FAKEQUANT_INLINE OutputOperand target_of(const Layout& tensor) { return {&tensor, false, {}}; }
FAKEQUANT_INLINE OutputOperand target_of(const Gradient& gradient) {
  return {&gradient.layout(), gradient.accumulates(), {}};
}

/// Floats or doubles, as the caller's product takes.
template <class T>
FAKEQUANT_TAGGED void check_real_target(Call<T>& call, const OutputOperand& target,
                                        const char* name) {
  check_float_or_double(call.op(), *target.tensor, name);
  call.output_numbers(*target.tensor, name, {});
}

/// One value for each channel; `largest` may be null.
struct SumScales {
  Span<const float> bias;
  const float* step;
  const float* largest;
};

/// Returns how many of the sums are not whole, or larger than their channel's largest.
template <class T = float>
FAKEQUANT_BOUNDARY std::int64_t real_of_sums_op(const char* op, const Layout& sums, int axis,
                                                const SumScales& scales, FusedActivation activation,
                                                const Layout& real, const Options& options) {
  Call<T> call(op, sums, per_channel(axis), options, "the sums");
  call.check_fits({scales.bias.size()}, "output channels in the weight");
  const Results results =
      call.run(RealOfSums(activation), call.param(scales.bias.data()), call.param(scales.step),
               call.param(scales.largest != nullptr ? scales.largest : scales.step),
               call.output(real, "the values"));
  return scales.largest != nullptr ? sums.size() - results.counts.values[0] : 0;
}
FAKEQUANT_PREBUILT(real_of_sums_op<>);

/// With `only_checks`, nothing is written.
template <class T = float>
FAKEQUANT_BOUNDARY void real_of_sums_backward_op(const char* op, const Layout& gradient,
                                                 const Layout& real, int axis, const float* step,
                                                 FusedActivation activation, const Gradient& d_sums,
                                                 const Gradient& d_bias, bool only_checks,
                                                 const Options& options) {
  ChannelCall<T> call(op, gradient, per_channel(axis), options, "dy");
  const auto real_in = call.input(real, "the values");
  const OutputOperand out = d_sums.layout().given ? target_of(d_sums) : OutputOperand{};
  if (out.tensor != nullptr) check_real_target(call, out, "the sums' gradient");
  call.expect(d_bias.layout(), "bias gradients");
  if (only_checks) return;
  const double* sums =
      call.run(RealOfSumsBackward(activation), real_in, call.param(step), out).sums[0];
  call.write(d_bias, [&](std::int64_t i) { return One<double>(sums[i]); });
}
FAKEQUANT_PREBUILT(real_of_sums_backward_op<>);

/// Divides by the scales, or only copies if there are none. The result is floats or doubles.
template <class T = float>
FAKEQUANT_BOUNDARY void unscale_op(const char* op, const Layout& x, const char* x_name,
                                   const QParams* q, OutputOperand target, const char* name,
                                   bool only_checks, const Options& options) {
  if (!target.tensor->given) return;
  const T one = 1;
  Call<T> call(op, x, q != nullptr ? q->scheme().granularity : per_tensor(), options, x_name);
  check_real_target(call, target, name);
  if (only_checks) return;
  call.run(LevelsBackward(), call.param(q != nullptr ? q->scale().data() : &one), target);
}
FAKEQUANT_PREBUILT(unscale_op<>);

template <class T = float>
FAKEQUANT_BOUNDARY void real_of_pair_op(const char* op, const Layout& a, const Layout& b,
                                        bool multiplies, FusedActivation activation,
                                        const Layout& real, const Options& options) {
  Call<T> call(op, a, per_tensor(), options, "a");
  call.input(a, "a");
  const auto second = call.input(b, "b");
  call.run(RealOfPair{Activated(activation), multiplies}, second, call.output(real, "the values"));
}
FAKEQUANT_PREBUILT(real_of_pair_op<>);

struct PairGradients {
  const Layout& a;
  const Layout& b;
  const Gradient& da;
  const Gradient& db;
};

template <class T = float>
FAKEQUANT_BOUNDARY void real_of_pair_backward_op(const char* op, const Layout& gradient,
                                                 const Layout& real, const PairGradients& pair,
                                                 bool multiplies, FusedActivation activation,
                                                 bool only_checks, const Options& options) {
  Call<T> call(op, gradient, per_tensor(), options, "dy");
  const std::array inputs{call.input(real, "the values"), call.input(pair.a, "a"),
                          call.input(pair.b, "b")};
  const std::array outputs{call.gradient(pair.da, "da"), call.gradient(pair.db, "db")};
  if (!only_checks)
    call.run(RealOfPairBackward{Activated(activation), multiplies}, inputs, outputs);
}
FAKEQUANT_PREBUILT(real_of_pair_backward_op<>);

/// The averages are row-major.
template <class T = float>
FAKEQUANT_BOUNDARY void real_average_op(const char* op, const Layout& x, const PoolWindows& windows,
                                        T* averages) {
  using V = One<T>;
  const StandardFloats floats;
  const WindowWalk<> walk(op, x.shape, windows);
  Arena arena;
  const T* values = read_values<T>(x, arena);
  auto* totals = arena.borrow<double>(walk.longest_line());
  walk.for_each(arena, [&](const WindowWalk<>::Line& line) {
    add_windows(values, line, walk.row(), totals,
                [](const auto& a, const auto& b) FAKEQUANT_INLINE_LAMBDA { return a + b; });
    T* const out = averages + line.output;
    const T count = V(line.count).value;
    for_lanes<double>(
        line.windows * walk.row(), [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
          (round_to_float(zeros.load(totals + i)) / decltype(zeros)(count)).store(out + i);
        });
  });
}
FAKEQUANT_PREBUILT(real_average_op<>);

/// Both are row-major. It overwrites the gradient of the averages.
template <class T = float>
FAKEQUANT_BOUNDARY void real_average_backward_op(const char* op, T* gradient, const Shape& shape,
                                                 const PoolWindows& windows, T* dx) {
  using V = One<T>;
  const StandardFloats floats;
  const WindowWalk<> walk(op, shape, windows);
  Arena arena;
  std::fill_n(dx, shape.elements(), T(0));
  const std::int64_t row = walk.row();
  walk.for_each(arena, [&](const WindowWalk<>::Line& line) {
    T* const shares = gradient + line.output;
    const T count = V(line.count).value;
    for_lanes<T>(line.windows * row, [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
      (zeros.load(shares + i) / decltype(zeros)(count)).store(shares + i);
    });
    // From the last place in a window on, so that each input gets its shares in the windows' order.
    for (std::int64_t k = line.count - 1; k >= 0; --k) {
      T* to = dx + line.inputs[k];
      for (const T* from = shares; from < shares + line.windows * row;
           from += row, to += line.step) {
        const auto add_row = [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
          (zeros.load(to + i) + zeros.load(from + i)).store(to + i);
        };
        row == 1 ? add_row(V(0), 0) : for_lanes<T>(row, add_row);
      }
    }
  });
}
FAKEQUANT_PREBUILT(real_average_backward_op<>);

template <class T = float>
FAKEQUANT_BOUNDARY void settle_op(const char* op, const Coded& output, const Layout& real,
                                  FusedActivation activation, const Layout& y,
                                  const Options& options) {
  Call<T> call(op, output.codes, per_tensor(), options, "the codes");
  const auto real_in = call.input(real, "the values");
  const std::array outputs{call.output(y, "y"), call.output(real, "the values")};
  call.run(Settle(activation, coding_of(op, "the output", output.q)), real_in, outputs);
}
FAKEQUANT_PREBUILT(settle_op<>);

}  // namespace fakequant::detail
