// From the codes of one or two tensors to the codes of a result, in one pass.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "fakequant/functional/arithmetic.hpp"
#include "fakequant/ops/quantize.hpp"

namespace fakequant::detail {
namespace FAKEQUANT_ABI {

/// The value of a code, in a tensor with one scale.
struct CodeReader {
  LevelMap<float> levels;
  float scale;
  float zero_point;
  // Where it `is_linear`, the value is fma(s, q - before, after).
  bool is_linear;
  float before;
  float after;

  /// If it is `fused`, that is fma(s, q, -z * s), as in PyTorch's sums.
  CodeReader(const QParams& q, bool fused)
      : levels(q.scheme(), q.tensor_scale()),
        scale(q.scale()[0]),
        zero_point(q.zero_point()[0]),
        is_linear(fused || (levels.kind == FormatKind::integer && levels.has_stages() &&
                            levels.tensor_scale == 1 && !levels.may_overflow(scale, FLT_MAX))),
        before(fused ? 0 : zero_point),
        after(fused ? (One<float>(-zero_point) * One<float>(scale)).value : 0) {
    levels.saturate_at(FLT_MAX);
  }

  template <class Variant, class V>
  FAKEQUANT_FORMULA V value(const V& code) const noexcept {
    if constexpr (!Variant::kStaged) {
      if (!is_linear)
        return value_of_code<General>(levels, code, Group<V>{V(scale), V(zero_point)});
    }
    return fma(V(scale), code - V(before), V(after));
  }
};

/// The codes of operation(a, b) * multiplier.
struct Recode : Encode<float> {
  enum Input { kA, kB, kInputs };
  using PlainVariants = VariantList<Aligned<PlainInteger<>>, Aligned<ReciprocalInteger>>;
  static constexpr bool kHasConventionLoops = false;
  using ShortRunVariants = VariantList<>;
  using ConvertedTypes = VariantList<Types<std::int8_t, std::uint8_t>, Types<std::uint8_t>>;

  Operation operation;
  CodeReader a;
  CodeReader b;
  float multiplier;

  bool has_stages() const noexcept { return a.is_linear && b.is_linear && levels.has_stages(); }

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    using Variant = typename Io::Variant;
    const V result =
        operate(operation, a.value<Variant>(io.input(kA)), b.value<Variant>(io.input(kB)));
    write_code(level_of<Variant>(levels, result * V(multiplier), group(io), io.noise_source()), io);
  }
};

FAKEQUANT_LAZY const QParams& check_one_scale(const char* op, const QParams& q) {
  if (check_positive_scheme(op, q.scheme()).granularity != per_tensor() || q.scale().size() != 1) {
    fail(op, {"needs QParams with one scale, per_tensor(), got ", q.scale().size(), ", ",
              q.scheme().granularity});
  }
  return q;
}

/// The codes of an operand, checked.
template <class Codes>
Layout codes_of(const char* op, const QuantizedTensor<Codes>& tensor) {
  static_assert(std::is_integral_v<ElementOf<Codes>>, "fakequant: codes are integers");
  const Layout codes(tensor.codes);
  check_codes(op, codes, check_one_scale(op, tensor.qparams).scheme().format);
  return codes;
}

/// The same scheme and zero point, with a step of 1.
FAKEQUANT_LAZY QParams in_steps(const QParams& q) { return {q.scheme(), {1}, {q.zero_point()[0]}}; }

/// Turns a product of two steps into steps of `scale`, as PyTorch does.
FAKEQUANT_LAZY float step_ratio(float first, float second, float scale) {
  using V = One<float>;
  return (V(first) * V(second) * (V(1) / V(scale))).value;
}

/// What a scalar op does to a tensor: code' = round((code - origin) * multiplier) + shift.
struct Recoding {
  QParams qparams;
  float origin;
  float multiplier;
  float shift;
};

FAKEQUANT_LAZY IntFormat check_scalar_operands(const char* op, const QParams& q, double scalar) {
  const Format& format = q.scheme().format;
  if (format.kind() != FormatKind::integer || is_wide(format.codes())) {
    fail(op, {"needs an integer format within 2^24, got ", format});
  }
  if (!is_finite(scalar)) fail(op, {"the scalar must be finite, got ", scalar});
  return format.codes();
}

/// The scheme of `q`, made general enough to hold this scale and zero point.
FAKEQUANT_LAZY QParams moved_to(const char* op, const QParams& q, double scale, double zero_point) {
  if (!(scale >= FLT_MIN && scale <= FLT_MAX))
    fail(op, {"the scalar gives a scale of ", scale, ", beyond the normal floats"});
  Scheme scheme = q.scheme();
  scheme.scale_type.reset();
  if (zero_point != q.zero_point()[0]) scheme.symmetry = Symmetry::affine;
  if (scheme.symmetry == Symmetry::affine || storage_of(scheme).kind != ScaleStorage::kFloat)
    scheme.scale_rule = ScaleRule::fit;
  return {scheme, {static_cast<float>(scale)}, {static_cast<float>(zero_point)}};
}

/// The zero point moves; if it would leave the range, it stops there and the step grows.
FAKEQUANT_LAZY Recoding recoding_for_sum(const char* op, const QParams& q, double scalar) {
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
FAKEQUANT_LAZY Recoding recoding_for_product(const char* op, const QParams& q, double scalar) {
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

}  // namespace FAKEQUANT_ABI

/// How `recode_op` combines the values of its two operands.
struct Recipe {
  Operation operation;
  const QParams& a;
  const QParams& b;
  float multiplier = 1;
  bool fused = false;  // as in CodeReader
};

template <class T = float>
FAKEQUANT_BOUNDARY QuantizeCounts recode_op(const char* op, const Recipe& recipe, const Layout& a,
                                            const Layout& b, const QParams& q, const Layout& codes,
                                            const Options& options) {
  const Shape shape = broadcast_shape(op, a, b);
  const Layout first = stretched(a, shape);
  const Layout second = stretched(b, shape);
  const IntFormat range = q.scheme().format.codes();
  Call<T> call(op, first, per_tensor(), options, "the operands");
  const auto group = call.params_for_codes(q);
  const Recode formula{{group.levels, range},
                       recipe.operation,
                       {recipe.a, recipe.fused},
                       {recipe.b, recipe.fused},
                       recipe.multiplier};
  call.use_rounding(q.scheme().rounding);
  const auto b_in = call.input(second, "b", true);
  return counts_of(call.run(formula, group, b_in, call.output_codes(codes, "the codes", range)));
}
FAKEQUANT_PREBUILT(recode_op<>);

/// It is a template so that only a program that uses it builds the kernel.
template <class T = float>
FAKEQUANT_TAGGED QuantizeCounts quantized_binary_op(const char* op, Operation operation,
                                                    const Layout& a, const QParams& a_params,
                                                    const Layout& b, const QParams& b_params,
                                                    const QParams& q, const Layout& codes,
                                                    const Options& options) {
  const StandardFloats floats;
  const auto is_integer = [](const QParams& p) {
    return p.scheme().format.kind() == FormatKind::integer;
  };
  const bool as_pytorch = q.scheme().convention == Convention::pytorch && is_integer(a_params) &&
                          is_integer(b_params) && is_integer(q);
  if (as_pytorch && operation == Operation::mul) {
    const float multiplier = step_ratio(a_params.scale()[0], b_params.scale()[0], q.scale()[0]);
    return recode_op<T>(op, {operation, in_steps(a_params), in_steps(b_params), multiplier}, a, b,
                        in_steps(q), codes, options);
  }
  return recode_op<T>(op, {operation, a_params, b_params, 1, as_pytorch}, a, b, q, codes, options);
}

template <class Codes, class Rule>
FAKEQUANT_TAGGED QuantizedTensor<Owning<Codes>> recoded(const char* op,
                                                        const QuantizedTensor<Codes>& tensor,
                                                        Rule recoding_for, double scalar,
                                                        const Options& options) {
  const Layout a = codes_of(op, tensor);
  const Recoding recoding = recoding_for(op, tensor.qparams, scalar);
  Scheme plain = affine(recoding.qparams.scheme().format.codes());
  plain.convention = Convention::megengine;  // takes any zero point
  const QParams source(plain, {1}, {recoding.origin});
  QuantizedTensor<Owning<Codes>> result{make_like<Codes>(a.shape), recoding.qparams};
  result.counts = recode_op(op, {Operation::first, source, source, recoding.multiplier}, a, a,
                            QParams(plain, {1}, {recoding.shift}), Layout(result.codes), options);
  return result;
}

}  // namespace fakequant::detail
