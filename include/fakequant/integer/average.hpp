// An average pooling or a mean in a runtime's integers.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

#include "fakequant/integer/layer.hpp"

namespace fakequant {

class IntegerAverage : public detail::IntegerLayer {
 public:
  /// `kind` is `average_pool` or `mean`.
  FAKEQUANT_LAZY IntegerAverage(std::string name, const IntegerRuntime& runtime, LayerKind kind,
                                const PoolWindows& windows)
      : IntegerLayer(std::move(name), runtime, kind, {LayerKind::average_pool, LayerKind::mean},
                     FusedActivation::none),
        windows_(windows) {}

  /// x is fake-quantized, and `input` is the context that gave it. y may leave out axes of
  /// extent 1.
  template <class Quantizer>
  FAKEQUANT_TAGGED void forward(Quantizer& quantizer, const AnyView& x, const Context& input,
                                const AnyOutput& y, const Options& options = {}) {
    detail::check_pooled(op(), detail::WindowWalk<>(op(), x.shape(), windows_).pooled(), y, "y");
    filled_ = false;
    shape_ = x.shape();
    has_quantizer_ = !std::is_same_v<Quantizer, Unchanged>;
    detail::real_average_op(op(), x, windows_, real_.row_major(y.layout().shape).data());
    detail::Layout codes;
    if (input.quantized()) codes = input_codes(x, input_ = input.qparams(), room_, options);
    finish(quantizer, input.quantized(), y, options,
           [&](const detail::Layout& result, const QParams& q) {
             const Averaging rounding =
                 runtime_.averaging(name_, kind_, input_, q, shape_, windows_);
             detail::integer_average_op(op(), {codes, input_}, windows_, {result, q}, rounding);
             return q.scheme().format.codes();
           });
  }

  /// The same with no quantizer: the output keeps the input's parameters.
  FAKEQUANT_LAZY void forward(const AnyView& x, const Context& input, const AnyOutput& y,
                              const Options& options = {}) {
    Unchanged same{&input};
    forward(same, x, input, y, options);
  }

  /// The gradient of x. The quantizer adds to its own.
  template <class Quantizer>
  FAKEQUANT_TAGGED auto backward(Quantizer& quantizer, const AnyView& dy, const Gradient& dx,
                                 const Options& options = {})
      -> decltype(void(quantizer.scheme())) {
    backward_through(quantizer, dy, dx, options);
  }

  /// The same, after a forward with no quantizer.
  FAKEQUANT_LAZY void backward(const AnyView& dy, const Gradient& dx, const Options& options = {}) {
    if (has_quantizer_) detail::misuse(op(), {"its backward needs the quantizer of its forward"});
    Unchanged same{nullptr};
    backward_through(same, dy, dx, options);
  }

 private:
  /// In place of a quantizer. An average cannot leave its input's range, so nothing is clipped.
  struct Unchanged {
    const Context* input;

    FAKEQUANT_LAZY void forward(const AnyView& x, const AnyOutput& y, Context& context,
                                const Options& options) const {
      context = *input;
      detail::copy_op<float>("IntegerAverage", x, y, false, options);
    }
    FAKEQUANT_LAZY static void backward(const AnyView& dy, const AnyView& /*x*/,
                                        const Context& /*context*/, const Gradient& dx,
                                        const Options& options) {
      detail::pass_op<float>("IntegerAverage", dy, nullptr, dx, options);
    }
  };

  template <class Quantizer>
  FAKEQUANT_TAGGED void backward_through(Quantizer& quantizer, const AnyView& dy,
                                         const Gradient& dx, const Options& options) {
    check_backward(dy);
    const View<float> spread = spread_.row_major(shape_);
    const auto to_x = [&](bool only_checks) {
      detail::unscale_op(op(), detail::Layout(spread), "x", nullptr, detail::target_of(dx), "dx",
                         only_checks, options);
    };
    to_x(true);
    real_gradient(quantizer, dy, options);
    detail::real_average_backward_op(op(), spare_.view().data(), shape_, windows_, spread.data());
    to_x(false);
  }

  PoolWindows windows_;
  Shape shape_;
  bool has_quantizer_ = false;
  QParams input_;
  detail::Kept<std::int32_t> room_;
  detail::Kept<float> spread_;
};

}  // namespace fakequant
