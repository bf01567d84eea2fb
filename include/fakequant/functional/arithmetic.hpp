// The arithmetic under FloatFunctional, and its gradients.
#pragma once

#include <cstddef>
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

inline namespace FAKEQUANT_ABI {

template <class V>
FAKEQUANT_FORMULA V operate(Operation operation, const V& a, const V& b) noexcept {
  if (operation == Operation::add) return a + b;
  if (operation == Operation::add_relu) return max(V(0), a + b);
  if (operation == Operation::mul) return a * b;
  return operation == Operation::gate ? keep(b > V(0), a) : a;
}

/// Writes the results of an operation; or, if `Sums`, adds them up as sum 0.
template <bool Sums>
struct Arithmetic : Formula {
  static constexpr int kInputs = 2;
  static constexpr int kSums = Sums ? 1 : 0;

  Operation operation;

  explicit Arithmetic(Operation chosen) : operation(chosen) {}

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto result = operate(operation, io.input(0), io.input(1));
    if constexpr (Sums) {
      io.term(0, result);
    } else {
      io.output(result);
    }
  }
};

/// Checks the shape and element type of a tensor in an op that computes in T.
template <class T>
void check_operand(const char* op, const Layout& tensor, const char* name, const Shape& shape) {
  check_shape_is(op, tensor, name, shape);
  const Options options;
  Call<T>(op, tensor, per_tensor(), options).input(tensor, name);
}

/// `y` is a Layout or a Gradient.
template <class T, class Output>
void arithmetic_op(const char* op, Operation operation, const Layout& a, const Layout& b,
                   const Output& y, const Options& options) {
  const Shape shape = broadcast_shape(op, a, b);
  const Layout first = stretched(a, shape);
  const Layout second = stretched(b, shape);
  const Shape order = memory_order(a.shape == shape ? first : second);
  Call<T> call(op, first, per_tensor(), options, "the operands", &order);
  call.input(second, "b");
  call.output(y, "the result");
  call.run(Arithmetic<false>(operation));
}

template <class T, class Output>
void scalar_op(const char* op, Operation operation, const Layout& a, double scalar, const Output& y,
               const Options& options) {
  const StandardFloats floats;
  const auto narrowed = exact::convert<T>(scalar);
  arithmetic_op<T>(op, operation, a, Layout(view(&narrowed, Shape())), y, options);
}

template <class T>
void copy_op(const char* op, const Layout& from, const Layout& to, const Options& options) {
  Call<T> call(op, from, per_tensor(), options);
  call.output(to, "y");
  call.run(Copy());
}

/// Checks where the gradient of an operand is to go, if it is wanted.
template <class T>
void check_gradient(const char* op, const Gradient& gradient, const Layout& operand) {
  const Layout& layout = gradient.layout();
  if (!layout.given) return;
  check_operand<T>(op, layout, "the gradient of an operand", operand.shape);
  Footprint().add(op, layout, "a gradient", Footprint::kWrite);
}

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

/// Gives an operand `operation(g, other)`, summed over the axes along which it was broadcast.
template <class T>
void operand_gradient(const char* op, Operation operation, const Layout& g, const Layout& other,
                      const Gradient& gradient, const Options& options) {
  const Layout& target = gradient.layout();
  if (target.size() == 0) return;
  if (target.shape == g.shape) return arithmetic_op<T>(op, operation, g, other, gradient, options);
  const Layout second = stretched(other, g.shape);
  Call<T> call(op, g, repeats_of(target.shape, g.shape), options, "dy");
  call.input(second, "the other operand");
  const double* sums = call.run(Arithmetic<true>(operation)).sums[0];
  const Layout narrowed(view(call.arena().template take<T>(target.size()), target.shape));
  write_values(sums, narrowed, call.arena());
  pass_op<T>(op, narrowed, nullptr, gradient, options);
}

inline Concatenation concatenation_of(const char* op, List<AnyView> parts, int axis) {
  return {op, parts, axis, [](const AnyView& part) { return part.shape(); }};
}

template <class T>
void cat_op(const char* op, List<AnyView> parts, const Concatenation& joined, const Layout& y,
            const Options& options) {
  check_operand<T>(op, y, "y", joined.shape());
  Footprint().add(op, y, "y", Footprint::kWrite);
  for (const AnyView& part : parts) {
    check_operand<T>(op, part.layout(), "each part", part.shape());
    if (may_overlap(part.layout(), y)) fail(op, {"y overlaps a part"});
  }
  std::int64_t offset = 0;
  for (const AnyView& part : parts) {
    copy_op<T>(op, part.layout(), joined.slice(y, offset, part.shape()), options);
    offset += part.shape()[joined.axis()];
  }
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
