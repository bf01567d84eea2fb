// Adding or multiplying two tensors in a runtime's integers.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "fakequant/integer/layer.hpp"

namespace fakequant {

class IntegerElementwise : public detail::IntegerLayer {
 public:
  /// `kind` is `add` or `multiply`.
  FAKEQUANT_LAZY IntegerElementwise(std::string name, const IntegerRuntime& runtime, LayerKind kind,
                                    FusedActivation activation = FusedActivation::none)
      : IntegerLayer(std::move(name), runtime, kind, {LayerKind::add, LayerKind::multiply},
                     activation) {}

  /// a and b are fake-quantized, have one shape, and come with the contexts that gave them.
  template <class Quantizer>
  FAKEQUANT_TAGGED void forward(Quantizer& quantizer, const AnyView& a, const Context& a_context,
                                const AnyView& b, const Context& b_context, const AnyOutput& y,
                                const Options& options = {}) {
    filled_ = false;
    detail::real_of_pair_op(op(), a, b, multiplies(), activation_, detail::Layout(real_.like(a)),
                            options);
    const bool integers = a_context.quantized() && b_context.quantized();
    detail::Layout codes[2];
    if (integers) {
      codes[0] = input_codes(a, inputs_[0] = a_context.qparams(), rooms_[0], options);
      codes[1] = input_codes(b, inputs_[1] = b_context.qparams(), rooms_[1], options);
    }
    finish(quantizer, integers, y, options, [&](const detail::Layout& result, const QParams& q) {
      const detail::Coded first{codes[0], inputs_[0]};
      const detail::Coded second{codes[1], inputs_[1]};
      if (multiplies()) {
        const Requantization rounding = runtime_.multiplication(name_, first.q, second.q, q);
        return detail::integer_multiply_op(op(), first, second, {result, q}, rounding, activation_,
                                           options);
      }
      const std::int64_t sample = result.size() / (result.shape.rank() > 1 ? result.shape[0] : 1);
      const Addition rounding = runtime_.addition(name_, first.q, second.q, q, sample);
      return detail::integer_add_op(op(), first, second, {result, q}, rounding, activation_,
                                    options);
    });
  }

  /// The gradients of a and b. The quantizer adds to its own.
  template <class Quantizer>
  FAKEQUANT_TAGGED void backward(Quantizer& quantizer, const AnyView& dy, const AnyView& a,
                                 const AnyView& b, const Gradient& da, const Gradient& db,
                                 const Options& options = {}) {
    check_backward(dy);
    const auto run = [&](const detail::Layout& gradient, bool only_checks) {
      detail::real_of_pair_backward_op(op(), gradient, detail::Layout(real_.view()), {a, b, da, db},
                                       multiplies(), activation_, only_checks, options);
    };
    run(detail::Layout(spare_.view()), true);
    run(real_gradient(quantizer, dy, options), false);
  }

 private:
  bool multiplies() const { return kind_ == LayerKind::multiply; }

  QParams inputs_[2];
  detail::Kept<std::int32_t> rooms_[2];
};

}  // namespace fakequant
