// From the codes of one or two tensors to the codes of a result, in one pass.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "fakequant/functional/arithmetic.hpp"
#include "fakequant/ops/quantize.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// The value of a code, in a tensor with one scale.
struct CodeReader {
  LevelMap<float> levels;
  float scale;
  float zero_point;
  bool fused = false;  // fma(s, q, -z * s), as in PyTorch's sums

  explicit CodeReader(const QParams& q)
      : levels(LevelMap<float>(q.scheme(), q.tensor_scale()).saturate_at(FLT_MAX)),
        scale(q.scale()[0]),
        zero_point(q.zero_point()[0]) {}

  template <class V>
  FAKEQUANT_FORMULA V operator()(const V& code) const noexcept {
    if (fused) return fma(V(scale), code, V(-zero_point) * V(scale));
    const V level = levels.kind == FormatKind::floating ? levels.small_float.decode(code) : code;
    return levels.value<General>(level, V(scale), V(zero_point));
  }
};

/// The codes of operation(a, b) * multiplier.
struct Recipe {
  Operation operation;
  CodeReader a;
  CodeReader b;
  float multiplier = 1;
};

/// A formula's lanes, with another value as its input.
template <class Io>
struct WithInput : Io {
  typename Io::V value;

  FAKEQUANT_FORMULA WithInput(const Io& io, const typename Io::V& input) noexcept
      : Io(io), value(input) {}
  FAKEQUANT_FORMULA typename Io::V input(int /*k*/) const noexcept { return value; }
};

struct Requantize : Encode<float> {
  static constexpr int kInputs = 2;
  static constexpr int kCommonWidth = 0;

  Recipe recipe;

  Requantize(const Encode<float>& encode, const Recipe& chosen) : Encode(encode), recipe(chosen) {}

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V result = operate(recipe.operation, recipe.a(io.input(0)), recipe.b(io.input(1)));
    WithInput<Io> computed(io, result * V(recipe.multiplier));
    Encode::apply<Variant>(computed);
  }
};

inline const QParams& check_one_scale(const char* op, const QParams& q) {
  if (q.scheme().granularity != per_tensor() || q.scale().size() != 1) {
    fail(op, {"needs QParams with one scale, per_tensor(), got ", q.scale().size(), ", ",
              to_string(q.scheme().granularity)});
  }
  return q;
}

/// The codes of an operand, checked.
template <class Codes>
Layout codes_of(const char* op, const QuantizedTensor<Codes>& tensor) {
  const Layout codes(tensor.codes);
  check_codes<ElementOf<Codes>>(op, codes, check_one_scale(op, tensor.qparams).scheme().format);
  return codes;
}

/// This and its callers are templates so that only a program that uses them builds the kernel.
template <class = void>
QuantizeCounts requantize_op(const char* op, const Recipe& recipe, const Layout& a, const Layout& b,
                             const QParams& q, const Layout& codes, const Options& options) {
  const Shape shape = broadcast_shape(op, a, b);
  const Layout first = stretched(a, shape);
  const Layout second = stretched(b, shape);
  const IntFormat range = q.scheme().format.codes();
  Call<float> call(op, first, per_tensor(), options, "the operands");
  const Requantize formula(Encode<float>(call.use_params_for_codes(q), range), recipe);
  call.use_rounding(q.scheme().rounding);
  call.input(second, "b", true);
  call.output_codes(codes, "the codes", range);
  const Counts counts = call.run(formula).counts;
  return {counts.values[0], counts.values[1]};
}

/// The same scheme and zero point, with a step of 1.
inline QParams in_steps(const QParams& q) { return {q.scheme(), {1}, {q.zero_point()[0]}}; }

/// Turns a product of two steps into steps of `scale`, as PyTorch does.
inline float step_ratio(float first, float second, float scale) {
  using V = One<float>;
  return (V(first) * V(second) * (V(1) / V(scale))).value;
}

template <class = void>
QuantizeCounts quantized_binary_op(const char* op, Operation operation, const Layout& a,
                                   const QParams& a_params, const Layout& b,
                                   const QParams& b_params, const QParams& q, const Layout& codes,
                                   const Options& options) {
  const StandardFloats floats;
  Recipe recipe{operation, CodeReader(a_params), CodeReader(b_params)};
  const auto is_integer = [](const QParams& p) {
    return p.scheme().format.kind() == FormatKind::integer;
  };
  if (q.scheme().convention == Convention::pytorch && is_integer(a_params) &&
      is_integer(b_params) && is_integer(q)) {
    if (operation == Operation::mul) {
      recipe.multiplier = step_ratio(recipe.a.scale, recipe.b.scale, q.scale()[0]);
      recipe.a.scale = recipe.b.scale = 1;
      return requantize_op(op, recipe, a, b, in_steps(q), codes, options);
    }
    recipe.a.fused = recipe.b.fused = true;
  }
  return requantize_op(op, recipe, a, b, q, codes, options);
}

/// What a scalar op does to a tensor: code' = round((code - origin) * multiplier) + shift.
struct Recoding {
  QParams qparams;
  float origin;
  float multiplier;
  float shift;
};

inline IntFormat check_scalar_operands(const char* op, const QParams& q, double scalar) {
  const Format& format = q.scheme().format;
  if (format.kind() != FormatKind::integer || is_wide(format.codes())) {
    fail(op, {"needs an integer format within 2^24, got ", to_string(format)});
  }
  if (!is_finite(scalar)) fail(op, {"the scalar must be finite, got ", scalar});
  return format.codes();
}

/// The scheme of `q`, made general enough to hold this scale and zero point.
inline QParams moved_to(const char* op, const QParams& q, double scale, double zero_point) {
  if (!(scale >= FLT_MIN && scale <= FLT_MAX))
    fail(op, {"the scalar gives a scale of ", scale, ", beyond the normal floats"});
  Scheme scheme = q.scheme();
  if (zero_point != q.zero_point()[0]) scheme.symmetry = Symmetry::affine;
  if (scheme.symmetry == Symmetry::affine || !has_free_scale(scheme.scale_rule))
    scheme.scale_rule = ScaleRule::fit;
  return {scheme, {static_cast<float>(scale)}, {static_cast<float>(zero_point)}};
}

/// The zero point moves; if it would leave the range, it stops there and the step grows.
inline Recoding recoding_for_sum(const char* op, const QParams& q, double scalar) {
  const StandardFloats floats;
  const IntFormat range = check_scalar_operands(op, q, scalar);
  const auto lowest = static_cast<double>(range.qmin);
  const auto highest = static_cast<double>(range.qmax);
  using V = One<double>;
  const float scale = q.scale()[0];
  const double origin = q.zero_point()[0] - round_half_even(V(scalar) / V(scale)).value;
  if (std::abs(origin) > FLT_MAX)
    fail(op, {"the scalar ", scalar, " is too many steps of ", scale});
  if (origin >= lowest && origin <= highest) return {moved_to(op, q, scale, origin), 0, 1, 0};
  const V growth = V(std::max(highest, origin) - std::min(lowest, origin)) / V(highest - lowest);
  const QParams moved =
      moved_to(op, q, (growth * V(scale)).value, std::clamp(origin, lowest, highest));
  return {moved, static_cast<float>(origin), step_ratio(scale, 1, moved.scale()[0]),
          moved.zero_point()[0]};
}

/// The step is multiplied; a negative scalar also mirrors the codes.
inline Recoding recoding_for_product(const char* op, const QParams& q, double scalar) {
  const StandardFloats floats;
  const auto [qmin, qmax] = check_scalar_operands(op, q, scalar);
  const double scale = std::abs(scalar) * q.scale()[0];
  const double zero_point = q.zero_point()[0];
  if (scalar > 0) return {moved_to(op, q, scale, zero_point), 0, 1, 0};
  if (scalar < 0) {
    const auto lowest = static_cast<float>(qmin);
    const auto highest = static_cast<float>(qmax);
    return {moved_to(op, q, scale, static_cast<double>(qmin + qmax) - zero_point), lowest, -1,
            highest};
  }
  const auto zero = static_cast<float>(std::clamp<std::int64_t>(0, qmin, qmax));
  return {moved_to(op, q, 1, zero), 0, 0, zero};
}

template <class Codes>
QuantizedTensor<Owning<Codes>> recoded(const char* op, const Layout& a, const Recoding& recoding,
                                       const Options& options) {
  const IntFormat range = recoding.qparams.scheme().format.codes();
  Scheme plain = affine(range);
  plain.convention = Convention::megengine;  // takes any zero point
  const CodeReader reader(QParams(plain, {1}, {recoding.origin}));
  QuantizedTensor<Owning<Codes>> result{make_like<Codes>(a.shape), recoding.qparams};
  result.counts =
      requantize_op(op, {Operation::first, reader, reader, recoding.multiplier}, a, a,
                    QParams(plain, {1}, {recoding.shift}), Layout(result.codes), options);
  return result;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
