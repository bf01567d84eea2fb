// The arithmetic under FloatFunctional, and its gradients.
#pragma once

#include <cstdint>

#include "fakequant/functional/shapes.hpp"
#include "fakequant/ops/fake_quant.hpp"

namespace fakequant::detail {

enum class Operation {
  first,  // a
  add,
  add_relu,
  mul,
  gate,  // a where b > 0, else 0
};

namespace FAKEQUANT_ABI {

template <class V>
FAKEQUANT_FORMULA V operate(Operation operation, const V& a, const V& b) noexcept {
  if (operation == Operation::add) return a + b;
  if (operation == Operation::add_relu) return max(V(0), a + b);
  if (operation == Operation::mul) return a * b;
  return operation == Operation::gate ? keep(b > V(0), a) : a;
}

/// Writes the results of an operation.
struct Arithmetic : Formula {
  enum Input { kA, kB, kInputs };
  Operation operation;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(kY, operate(operation, io.input(kA), io.input(kB)));
  }
};

/// Adds them up instead.
struct SummedArithmetic : Arithmetic {
  enum Output { kOutputs };
  enum Sum { kTotal, kSums };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.add(kTotal, operate(operation, io.input(kA), io.input(kB)));
  }
};

/// Gradients are written one after another, so a later one may only be added to an earlier one.
inline void check_apart(const char* op, const Gradient& earlier, const Gradient& later) {
  if (may_overlap(earlier.layout(), later.layout()) && !later.accumulates()) {
    fail(op, {"two gradients overlap; pass the later one as add_to(tensor)"});
  }
}

inline void check_factors_survive(const char* op, const Layout& a, const Layout& b,
                                  const Gradient& da, const Gradient& db) {
  for (const Gradient* gradient : {&da, &db}) {
    if (may_overlap(gradient->layout(), a) || may_overlap(gradient->layout(), b)) {
      fail(op, {"a gradient overlaps an operand"});
    }
  }
}

inline Concatenation concatenation_of(const char* op, List<AnyView> parts, int axis) {
  return {op, parts, axis, [](const AnyView& part) { return part.shape(); }};
}

}  // namespace FAKEQUANT_ABI

/// Checks the shape and element type of a tensor in an op that computes in T.
template <class T>
FAKEQUANT_BOUNDARY void check_operand(const char* op, const Layout& tensor, const char* name,
                                      const Shape& shape) {
  check_shape_is(op, tensor, name, shape);
  const Options options;
  Call<T>(op, tensor, per_tensor(), options).input(tensor, name);
}
FAKEQUANT_PREBUILT_OP(check_operand);

/// Writes `operation(a, b)` to y, or adds it.
template <class T>
FAKEQUANT_BOUNDARY void arithmetic_op(const char* op, Operation operation, const Layout& a,
                                      const Layout& b, const Layout& y, const Options& options,
                                      bool accumulates = false) {
  const Shape shape = broadcast_shape(op, a, b);
  const Layout first = stretched(a, shape);
  const Layout second = stretched(b, shape);
  const Shape order = memory_order(a.shape == shape ? first : second);
  Call<T> call(op, first, per_tensor(), options, "the operands", &order);
  const auto b_in = call.input(second, "b");
  auto result = call.output(y, "the result");
  result.accumulates = accumulates;
  call.run(Arithmetic{{}, operation}, b_in, result);
}
FAKEQUANT_PREBUILT_OP(arithmetic_op);

/// Gives an operand `operation(g, other)`, summed over the axes along which it was broadcast.
template <class T>
FAKEQUANT_BOUNDARY void operand_gradient(const char* op, Operation operation, const Layout& g,
                                         const Layout& other, const Gradient& gradient,
                                         const Options& options) {
  const Layout& target = gradient.layout();
  if (target.size() == 0) return;
  if (target.shape == g.shape)
    return arithmetic_op<T>(op, operation, g, other, target, options, gradient.accumulates());
  const Layout second = stretched(other, g.shape);
  Call<T> call(op, g, repeats_of(target.shape, g.shape), options, "dy");
  const Results results =
      call.run(SummedArithmetic{{{}, operation}}, call.input(second, "the other operand"));
  const Layout narrowed(view(call.arena().template take<T>(target.size()), target.shape));
  write_values(results.sums[SummedArithmetic::kTotal], narrowed, call.arena());
  pass_op<T>(op, narrowed, nullptr, gradient, options);
}
FAKEQUANT_PREBUILT_OP(operand_gradient);

template <class T>
FAKEQUANT_TAGGED void scalar_op(const char* op, Operation operation, const Layout& a, double scalar,
                                const Layout& y, const Options& options, bool accumulates = false) {
  const StandardFloats floats;
  const auto narrowed = exact::convert<T>(scalar);
  arithmetic_op<T>(op, operation, a, Layout(view(&narrowed, Shape())), y, options, accumulates);
}

/// Checks where the gradient of an operand is to go, if it is wanted.
template <class T>
FAKEQUANT_TAGGED void check_gradient(const char* op, const Gradient& gradient,
                                     const Layout& operand) {
  const Layout& layout = gradient.layout();
  if (!layout.given) return;
  check_operand<T>(op, layout, "the gradient of an operand", operand.shape);
  Footprint().add(op, layout, "a gradient", Footprint::kWrite);
}

template <class T>
FAKEQUANT_TAGGED void cat_op(const char* op, List<AnyView> parts, const Concatenation& joined,
                             const Layout& y, const Options& options) {
  check_operand<T>(op, y, "y", joined.shape());
  Footprint().add(op, y, "y", Footprint::kWrite);
  for (const AnyView& part : parts) {
    check_operand<T>(op, part, "each part", part.shape());
    if (may_overlap(part, y)) fail(op, {"y overlaps a part"});
  }
  std::int64_t offset = 0;
  for (const AnyView& part : parts) {
    copy_op<T>(op, part, joined.slice(y, offset, part.shape()), /*is_forward=*/false, options);
    offset += part.shape()[joined.axis()];
  }
}

}  // namespace fakequant::detail
