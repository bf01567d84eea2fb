// Sums, products and concatenations whose results are fake-quantized, as in a residual connection.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "fakequant/functional/arithmetic.hpp"
#include "fakequant/quantizers/fake_quantize.hpp"

namespace fakequant {

/// In place of a quantizer: results are neither observed nor quantized.
struct NoQuantizer {};

struct OperandGradientBuffers {
  Gradient a = {}, b = {};
};

/// `add`, `add_relu`, `mul` and `cat` pass their result through the quantizer; the scalar ops do
/// not. Operands broadcast as in NumPy. Each backward takes the operands and the context of its
/// forward.
template <class Quantizer = FakeQuantize<>>
class FloatFunctional {
 public:
  FloatFunctional() = default;
  explicit FloatFunctional(Quantizer quantizer) : quantizer_(std::move(quantizer)) {}

  Quantizer& quantizer() { return quantizer_; }
  const Quantizer& quantizer() const { return quantizer_; }

  /// Each op has a form that fills y, which may be an operand if no backward follows; one that
  /// returns a new tensor of the first operand's kind; and a backward, which sums the gradient of a
  /// broadcast operand to its shape. No backward here is const, since a learned quantizer adds to
  /// its own gradients.
#define FAKEQUANT_BINARY_OP(name)                                                                \
  template <class A>                                                                             \
  FAKEQUANT_TAGGED void name(const A& a, const AnyView& b, const AnyOutput& y, Context& context, \
                             const Options& options = {}) {                                      \
    binary<detail::ElementOf<A>>(#name, Operation::name, a, b, y, context, options);             \
  }                                                                                              \
  template <class A>                                                                             \
  FAKEQUANT_TAGGED detail::Owning<A> name(const A& a, const AnyView& b, Context& context,        \
                                          const Options& options = {}) {                         \
    return new_binary<A>(#name, Operation::name, a, b, context, options);                        \
  }                                                                                              \
  template <class A>                                                                             \
  FAKEQUANT_TAGGED void name##_backward(                                                         \
      const AnyView& dy, const A& a, const AnyView& b, const Context& context,                   \
      const OperandGradientBuffers& gradients, const Options& options = {}) {                    \
    binary_backward<detail::ElementOf<A>>(#name "_backward", Operation::name, dy, a, b, context, \
                                          gradients, options);                                   \
  }
  FAKEQUANT_BINARY_OP(add)       // y = a + b
  FAKEQUANT_BINARY_OP(add_relu)  // y = max(a + b, 0); the gradient is 0 where a + b <= 0
  FAKEQUANT_BINARY_OP(mul)       // y = a * b; the gradients may not overlap the operands
#undef FAKEQUANT_BINARY_OP

  /// Joins a braced list or a container of AnyView along `axis`.
  template <class Y, class = detail::Writable<Y>>
  FAKEQUANT_TAGGED void cat(detail::List<AnyView> parts, int axis, Y&& y, Context& context,
                            const Options& options = {}) {
    using T = detail::RealOf<Y>;
    const detail::Concatenation joined = detail::concatenation_of("cat", parts, axis);
    finish<T>("cat", joined.shape(), y, context, options, [&](const Layout& result) {
      detail::cat_op<T>("cat", parts, joined, result, options);
    });
  }

  /// y = a + scalar.
  template <class A>
  FAKEQUANT_TAGGED static void add_scalar(const A& a, double scalar, const AnyOutput& y,
                                          const Options& options = {}) {
    detail::scalar_op<detail::RealOf<A>>("add_scalar", Operation::add, AnyView(a), scalar, y,
                                         options);
  }

  /// y = a * scalar.
  template <class A>
  FAKEQUANT_TAGGED static void mul_scalar(const A& a, double scalar, const AnyOutput& y,
                                          const Options& options = {}) {
    detail::scalar_op<detail::RealOf<A>>("mul_scalar", Operation::mul, AnyView(a), scalar, y,
                                         options);
  }

  /// The same three, into a new tensor of the first operand's kind.
  template <class X>
  FAKEQUANT_TAGGED detail::Owning<X> cat(const std::vector<X>& parts, int axis, Context& context,
                                         const Options& options = {}) {
    const std::vector<AnyView> views(parts.begin(), parts.end());
    auto y = detail::make_like<X>(detail::concatenation_of("cat", views, axis).shape());
    cat(views, axis, y, context, options);
    return y;
  }
  template <class A>
  FAKEQUANT_TAGGED static detail::Owning<A> add_scalar(const A& a, double scalar,
                                                       const Options& options = {}) {
    return detail::filled_like(
        a, [&](const auto& in, auto& y) { add_scalar(in, scalar, y, options); });
  }
  template <class A>
  FAKEQUANT_TAGGED static detail::Owning<A> mul_scalar(const A& a, double scalar,
                                                       const Options& options = {}) {
    return detail::filled_like(
        a, [&](const auto& in, auto& y) { mul_scalar(in, scalar, y, options); });
  }

  /// Takes one Gradient for each part.
  template <class Dy>
  FAKEQUANT_TAGGED void cat_backward(const Dy& dy, detail::List<AnyView> parts, int axis,
                                     const Context& context, detail::List<Gradient> gradients,
                                     const Options& options = {}) {
    using T = detail::RealOf<Dy>;
    constexpr const char* kOp = "cat_backward";
    const detail::Concatenation joined = detail::concatenation_of(kOp, parts, axis);
    if (gradients.size() != parts.size()) {
      detail::fail(kOp, {parts.size(), " parts need as many gradients, got ", gradients.size()});
    }
    for (std::size_t i = 0; i < parts.size(); ++i) {
      detail::check_gradient<T>(kOp, gradients[i], parts[i].layout());
      for (std::size_t j = 0; j < i; ++j) detail::check_apart(kOp, gradients[j], gradients[i]);
    }
    const AnyView upstream(dy);
    detail::check_shape_is(kOp, upstream, "dy", joined.shape());
    detail::Undo undo;
    undo.save_gradients(quantizer_);
    detail::Arena arena;
    const View<T> result = detail::scratch_like<T>(upstream, arena);
    if constexpr (kQuantizes) detail::cat_op<T>(kOp, parts, joined, Layout(result), options);
    through_quantizer(kOp, upstream, result, context, result, options);
    std::int64_t offset = 0;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      detail::pass_op<T>(kOp, joined.slice(Layout(result), offset, parts[i].shape()), nullptr,
                         gradients[i], options);
      offset += parts[i].shape()[joined.axis()];
    }
    undo.keep();
  }

  /// da = dy.
  template <class Dy>
  FAKEQUANT_TAGGED static void add_scalar_backward(const Dy& dy, const Gradient& da,
                                                   const Options& options = {}) {
    detail::pass_op<detail::RealOf<Dy>>("add_scalar_backward", AnyView(dy), nullptr, da, options);
  }

  /// da = dy * scalar.
  template <class Dy>
  FAKEQUANT_TAGGED static void mul_scalar_backward(const Dy& dy, double scalar, const Gradient& da,
                                                   const Options& options = {}) {
    if (!da.layout().given) return;
    detail::scalar_op<detail::RealOf<Dy>>("mul_scalar_backward", Operation::mul, AnyView(dy),
                                          scalar, da.layout(), options, da.accumulates());
  }

  /// Its state is that of its quantizer.
  FAKEQUANT_TAGGED State state() const { return quantizer_.state(); }
  FAKEQUANT_TAGGED void load_state(const State& state) { quantizer_.load_state(state); }

 private:
  using Layout = detail::Layout;
  using Operation = detail::Operation;
  static constexpr bool kQuantizes = !std::is_same_v<Quantizer, NoQuantizer>;

  /// `compute(result)` fills scratch memory, so that y is untouched if the quantizer refuses.
  template <class Element, class Compute>
  FAKEQUANT_TAGGED void finish(const char* op, const Shape& shape, const AnyOutput& y,
                               Context& context, const Options& options, Compute compute) {
    detail::check_shape_is(op, y, "y", shape);
    if constexpr (kQuantizes) {
      detail::Arena arena;
      const View<Element> result = detail::scratch_like<Element>(y, arena);
      compute(Layout(result));
      quantizer_.forward(result, y, context, options);
    } else {
      compute(y);
    }
  }

  template <class Element>
  FAKEQUANT_TAGGED void binary(const char* op, Operation operation, const AnyView& a,
                               const AnyView& b, const AnyOutput& y, Context& context,
                               const Options& options) {
    const Shape shape = detail::broadcast_shape(op, a, b);
    finish<Element>(op, shape, y, context, options, [&](const Layout& result) {
      detail::arithmetic_op<detail::RealOf<View<Element>>>(op, operation, a, b, result, options);
    });
  }

  template <class A>
  FAKEQUANT_TAGGED detail::Owning<A> new_binary(const char* op, Operation operation,
                                                const AnyView& a, const AnyView& b,
                                                Context& context, const Options& options) {
    auto y = detail::make_like<A>(detail::broadcast_shape(op, a, b));
    binary<detail::ElementOf<A>>(op, operation, a, b, y, context, options);
    return y;
  }

  /// From the gradient of y to g, that of the result before it was quantized.
  template <class Element, class T>
  FAKEQUANT_TAGGED void through_quantizer(const char* op, const AnyView& dy,
                                          const View<Element>& result, const Context& context,
                                          const View<T>& g, const Options& options) {
    if constexpr (kQuantizes) {
      quantizer_.backward(dy, result, context, g, options);
    } else {
      detail::copy_op<T>(op, dy, Layout(g), /*is_forward=*/false, options);
    }
  }

  template <class Element>
  FAKEQUANT_TAGGED void binary_backward(const char* op, Operation operation, const AnyView& dy,
                                        const AnyView& a, const AnyView& b, const Context& context,
                                        const OperandGradientBuffers& gradients,
                                        const Options& options) {
    using T = detail::RealOf<View<Element>>;
    detail::check_operand<T>(op, dy, "dy", detail::broadcast_shape(op, a, b));
    detail::check_operand<T>(op, b, "b", b.shape());
    detail::check_gradient<T>(op, gradients.a, a);
    detail::check_gradient<T>(op, gradients.b, b);
    detail::check_apart(op, gradients.a, gradients.b);
    if (operation == Operation::mul)
      detail::check_factors_survive(op, a, b, gradients.a, gradients.b);

    detail::Undo undo;
    undo.save_gradients(quantizer_);
    detail::Arena arena;
    const View<Element> result = detail::scratch_like<Element>(dy, arena);
    const View<T> gradient = detail::scratch_like<T>(dy, arena);
    const Layout g(gradient);
    if (kQuantizes || operation == Operation::add_relu) {
      detail::arithmetic_op<T>(op, operation, a, b, Layout(result), options);
    }
    through_quantizer(op, dy, result, context, gradient, options);
    if (operation == Operation::add_relu)
      detail::arithmetic_op<T>(op, Operation::gate, g, Layout(result), g, options);
    const bool product = operation == Operation::mul;
    const Operation slope = product ? Operation::mul : Operation::first;
    detail::operand_gradient<T>(op, slope, g, product ? b.layout() : g, gradients.a, options);
    detail::operand_gradient<T>(op, slope, g, product ? a.layout() : g, gradients.b, options);
    undo.keep();
  }

  Quantizer quantizer_;
};

/// The same ops, with nothing observed or quantized. It ignores the contexts.
using PlainFunctional = FloatFunctional<NoQuantizer>;

}  // namespace fakequant
