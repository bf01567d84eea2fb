// Adding, multiplying and averaging codes as an integer runtime does, and the levels of a tensor.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/integer/formulas.hpp"
#include "fakequant/integer/requantizer.hpp"
#include "fakequant/integer/windows.hpp"
#include "fakequant/ops/quantize.hpp"

namespace fakequant {
namespace detail {

/// A tensor of codes, with its parameters.
struct Coded {
  const Layout& codes;
  const QParams& q;
};

FAKEQUANT_LAZY Coding checked_codes(const char* op, const char* name, const Coded& tensor) {
  const Coding coding = coding_of(op, name, tensor.q);
  if (is_real(tensor.codes.type))
    fail(op, {name, " must be integer codes, got ", info(tensor.codes.type).name});
  check_codes(op, tensor.codes, coding.codes);
  return coding;
}

/// Returns the codes that the formula can give.
template <class T, class F>
FAKEQUANT_TAGGED IntFormat run_on_codes(const char* op, const F& formula, const Coded& a,
                                        const Coded& b, const Coded& result,
                                        const Options& options) {
  Call<T> call(op, a.codes, per_tensor(), options, "a");
  const auto second = call.input(b.codes, "b", true);
  call.run(formula, second,
           call.output_codes(result.codes, "the result", result.q.scheme().format.codes()));
  return formula.codes;
}

template <class T = double>
FAKEQUANT_BOUNDARY IntFormat integer_add_op(const char* op, const Coded& a, const Coded& b,
                                            const Coded& result, Addition mode,
                                            FusedActivation activation, const Options& options) {
  const StandardFloats floats;
  check_known(op, "addition", mode, kAdditions);
  const Coding first = checked_codes(op, "a", a);
  const Coding second = checked_codes(op, "b", b);
  const Coding to = coding_of(op, "the result", result.q);
  if (std::max(a.q.scheme().format.bits(), b.q.scheme().format.bits()) > 8)
    fail(op, {"it adds codes of up to 8 bits, got ", a.q.scheme().format, " and ",
              b.q.scheme().format});
  const CodeFormula clamp =
      code_formula(op, to, activation, mode == Addition::shared_shift || mode == Addition::float32);
  if (mode == Addition::float32)
    return run_on_codes<float>(op, AddCodesInFloats(clamp, first, second, to.scale), a, b, result,
                               options);
  return run_on_codes<T>(op, AddCodes(clamp, mode, first, second, to.scale), a, b, result, options);
}
FAKEQUANT_PREBUILT(integer_add_op<>);

template <class T = double>
FAKEQUANT_BOUNDARY IntFormat integer_multiply_op(const char* op, const Coded& a, const Coded& b,
                                                 const Coded& result, Requantization mode,
                                                 FusedActivation activation,
                                                 const Options& options) {
  const StandardFloats floats;
  check_known(op, "requantization", mode, kRequantizations);
  const Coding first = checked_codes(op, "a", a);
  const Coding second = checked_codes(op, "b", b);
  const Coding to = coding_of(op, "the result", result.q);
  const MultiplyCodes formula{code_formula(op, to, activation, info(mode).is_float()),
                              info(mode),
                              {first.zero_point, second.zero_point},
                              multiplier_of(first.scale, second.scale, to.scale, mode)};
  return run_on_codes<T>(op, formula, a, b, result, options);
}
FAKEQUANT_PREBUILT(integer_multiply_op<>);

/// Axes of extent 1 may be left out of the result, as a mean's often are.
FAKEQUANT_LAZY void check_pooled(const char* op, const Shape& pooled, const Layout& tensor,
                                 const char* name) {
  if (!tensor.given || !same_grid(pooled, tensor.shape))
    fail(op, {name, " must have the shape ", pooled, ", got ", tensor.shape});
}

FAKEQUANT_LAZY bool same_coding(const QParams& a, const QParams& b) {
  return a.scheme().format == b.scheme().format &&
         std::equal(a.scale().begin(), a.scale().end(), b.scale().begin(), b.scale().end()) &&
         std::equal(a.zero_point().begin(), a.zero_point().end(), b.zero_point().begin());
}

/// Finds a total for each output of a line. `add(totals, values)` works on lanes of doubles.
template <class T, class Add>
FAKEQUANT_TAGGED void add_windows(const T* values, const WindowWalk<>::Line& line, std::int64_t row,
                                  double* totals, const Add add) {
  std::fill_n(totals, line.windows * row, 0.0);
  for (std::int64_t k = 0; k < line.count; ++k) {
    const T* from = values + line.inputs[k];
    for (double* to = totals; to < totals + line.windows * row; to += row, from += line.step) {
      const auto add_row = [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
        add(zeros.load(to + i), zeros.load(from + i)).store(to + i);
      };
      row == 1 ? add_row(One<double>(0), 0) : for_lanes<double>(row, add_row);
    }
  }
}

template <class T = float>
FAKEQUANT_BOUNDARY void integer_average_op(const char* op, const Coded& x,
                                           const PoolWindows& windows, const Coded& result,
                                           Averaging mode) {
  const StandardFloats floats;
  check_known(op, "averaging", mode, kAveragings);
  const Coding from = checked_codes(op, "x", x);
  const Coding to = coding_of(op, "the result", result.q);
  if (mode == Averaging::raw_codes && !same_coding(x.q, result.q))
    fail(op, {"Averaging::raw_codes needs the same format, scale and zero point on both sides"});
  const WindowWalk<> walk(op, x.codes.shape, windows);
  check_pooled(op, walk.pooled(), result.codes, "the result");
  check_holds(op, result.codes, "the result", to.codes);
  Footprint().add(op, result.codes, "the result", Footprint::kWrite);

  Arena arena;
  const T* codes = read_values<T>(x.codes, arena);
  T* averages = arena.borrow<T>(result.codes.size());
  auto* totals = arena.borrow<double>(walk.longest_line());
  AverageCodes<> average(mode, from, to, 1);
  walk.for_each(arena, [&](const WindowWalk<>::Line& line) {
    if (line.count != average.count()) average = AverageCodes<>(mode, from, to, line.count);
    add_windows(codes, line, walk.row(), totals,
                [&](const auto& total, const auto& code)
                    FAKEQUANT_INLINE_LAMBDA { return average.add(total, code); });
    T* const out = averages + line.output;
    for_lanes<double>(line.windows * walk.row(),
                      [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
                        average.code(zeros.load(totals + i)).store(out + i);
                      });
  });
  write_values(averages, result.codes, arena);
}
FAKEQUANT_PREBUILT(integer_average_op<>);

/// For values that lie on their levels already, whatever rounding put them there.
struct LevelsFormula : CodeFormula {
  enum Param { kScale, kZeroPoint, kParams };

  /// A NaN gets the code of zero.
  template <class Io>
  FAKEQUANT_FORMULA typename Io::V nearest_code(const Io& io) const noexcept {
    const auto steps = round_half_even(io.input(kX) / io.param(kScale));
    return clamped(keep(steps == steps, steps) + io.param(kZeroPoint));  // NOLINT(*-redundant-*)
  }
};

struct NearestLevel : LevelsFormula {
  enum Count { kNans, kCounts };
  static constexpr int kStagedWidth = 16;

  bool as_code;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.count(kNans, is_nan(io.input(kX)));
    io.output(kY, as_code ? nearest_code(io) : nearest_code(io) - io.param(kZeroPoint));
  }
};

template <class T>
FAKEQUANT_BOUNDARY std::int64_t levels_op(const char* op, const Layout& y, const QParams& q,
                                          const Layout& levels, bool as_codes,
                                          const Options& options) {
  const IntFormat codes = check_integer(op, "the tensor", q).scheme().format.codes();
  Call<T> call(op, y, q.scheme().granularity, options, "the tensor");
  const auto group = call.params(q);
  const auto [least, most] = std::minmax_element(q.zero_point().begin(), q.zero_point().end());
  const IntFormat range{codes.qmin - static_cast<std::int64_t>(*most),
                        codes.qmax - static_cast<std::int64_t>(*least)};
  const auto out =
      call.output_numbers(levels, as_codes ? "the codes" : "the levels", as_codes ? codes : range);
  return call.run(NearestLevel{{{{}, 0, codes}}, as_codes}, group, out).counts.values[0];
}
FAKEQUANT_PREBUILT_OP(levels_op);

}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// Writes `code - zero point` of each element of a fake-quantized tensor, as floats, doubles or
/// integers that hold them. It returns how many were NaN, and got 0.
template <class Y>
std::int64_t levels_of(const Y& y, const QParams& q, const AnyOutput& levels,
                       const Options& options = {}) {
  return detail::levels_op<detail::RealOf<Y>>("levels_of", AnyView(y), q, levels, false, options);
}

/// The sum of two tensors of codes of one shape, each with one scale. `result` may be either.
template <class = void>
void integer_add(const AnyView& a, const QParams& a_q, const AnyView& b, const QParams& b_q,
                 const QParams& result_q, Addition addition, FusedActivation activation,
                 const AnyOutput& result, const Options& options = {}) {
  detail::integer_add_op("integer_add", {a, a_q}, {b, b_q}, {result, result_q}, addition,
                         activation, options);
}

/// Their product, likewise.
template <class = void>
void integer_multiply(const AnyView& a, const QParams& a_q, const AnyView& b, const QParams& b_q,
                      const QParams& result_q, Requantization requantization,
                      FusedActivation activation, const AnyOutput& result,
                      const Options& options = {}) {
  detail::integer_multiply_op("integer_multiply", {a, a_q}, {b, b_q}, {result, result_q},
                              requantization, activation, options);
}

/// The average of each window of a tensor of codes: an average pooling, or a mean. It runs on the
/// calling thread, whatever the executor.
template <class = void>
void integer_average(const AnyView& x, const QParams& x_q, const PoolWindows& windows,
                     const QParams& result_q, Averaging averaging, const AnyOutput& result,
                     const Options& /*options*/ = {}) {
  detail::integer_average_op("integer_average", {x, x_q}, windows, {result, result_q}, averaging);
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
