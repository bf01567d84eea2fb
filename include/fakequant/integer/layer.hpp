// What the integer layers share: a quantizer sees their real values and chooses the output's
// parameters, and then the runtime's own arithmetic gives the output.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "fakequant/integer/real_layers.hpp"
#include "fakequant/integer/runtime.hpp"
#include "fakequant/quantizers/quantizer_base.hpp"

namespace fakequant::detail {

/// A dense tensor that keeps its memory from step to step.
template <class T>
class Kept {
 public:
  FAKEQUANT_LAZY View<T> like(const Layout& model) {
    return reshape(model.shape, dense_strides_like(model));
  }

  FAKEQUANT_LAZY View<T> row_major(const Shape& shape) {
    return reshape(shape, row_major_strides(shape));
  }

  /// In the narrowest type that holds these codes.
  FAKEQUANT_LAZY Layout codes_like(const Layout& model, const QParams& q) {
    Layout layout(like(model));
    const auto [qmin, qmax] = q.scheme().format.codes();
    for (const ElementType type : {ElementType::int32, ElementType::uint16, ElementType::int16,
                                   ElementType::uint8, ElementType::int8}) {
      if (info(type).lowest <= qmin && info(type).highest >= qmax) layout.type = type;
    }
    return layout;
  }

  FAKEQUANT_LAZY View<T> view() { return {values_.data(), shape_, strides_}; }
  FAKEQUANT_LAZY View<const T> view() const { return {values_.data(), shape_, strides_}; }
  const Shape& shape() const { return shape_; }

 private:
  FAKEQUANT_LAZY View<T> reshape(const Shape& shape, const Shape& strides) {
    values_.resize(static_cast<std::size_t>(shape.elements()));
    shape_ = shape;
    strides_ = strides;
    return view();
  }

  std::vector<T> values_;
  Shape shape_{0};
  Shape strides_{1};
};

class IntegerLayer {
 public:
  const std::string& name() const { return name_; }
  LayerKind kind() const { return kind_; }
  FusedActivation activation() const { return activation_; }

  /// What the output's quantizer did in the last forward. The next layer takes it with y.
  const Context& context() const { return context_; }

  /// The output's codes that the activation leaves, after a forward in integers.
  FAKEQUANT_LAZY IntFormat codes() const {
    if (!filled_ || !exact_) misuse(op(), {"its last forward was not in integers"});
    return clipped_;
  }

 protected:
  FAKEQUANT_LAZY IntegerLayer(std::string name, const IntegerRuntime& runtime, LayerKind kind,
                              std::pair<LayerKind, LayerKind> kinds, FusedActivation activation)
      : name_(std::move(name)), runtime_(rules_of(runtime)), kind_(kind), activation_(activation) {
    check_known(op(), "activation", activation, kActivations);
    if (kind < kinds.first || kind > kinds.second)
      fail(op(),
           {"this class takes the kinds from ", kinds.first, " to ", kinds.second, ", got ", kind});
  }

  const char* op() const { return name_.c_str(); }

  /// Has the quantizer see `real_`. If the inputs and the output are all quantized,
  /// `write_codes(codes, q)` then gives the output, and returns the codes that it can have.
  template <class Quantizer, class WriteCodes>
  FAKEQUANT_TAGGED void finish(Quantizer& quantizer, bool has_integer_inputs, const Layout& y,
                               const Options& options, WriteCodes write_codes) {
    const Layout real(real_.view());
    check_forward_op<float>(op(), real, per_tensor(), y, options);
    if (has_integer_inputs && y.type != ElementType::float32)
      fail(op(), {"y must be float, to keep its codes apart, got ", info(y.type).name});
    quantizer.forward(std::as_const(real_).view(), spare_.like(real), context_, options);
    exact_ = has_integer_inputs && context_.quantized();
    if (exact_) {
      const QParams& q = context_.qparams();
      const Rounding rounding = check_integer(op(), "the output", q).scheme().rounding;
      if (rounding > Rounding::half_up)
        fail(op(),
             {"the runtime rounds to nearest, so its output cannot have the rounding ", rounding});
      const Layout codes = codes_.codes_like(real, q);
      clipped_ = write_codes(codes, q);
      settle_op(op(), {codes, q}, real, activation_, y, options);
    } else {
      copy_op<float>(op(), Layout(spare_.view()), y, false, options);
    }
    filled_ = true;
  }

  /// The codes of a fake-quantized input.
  FAKEQUANT_LAZY Layout input_codes(const Layout& x, const QParams& q, Kept<std::int32_t>& room,
                                    const Options& options) const {
    const Layout codes = room.codes_like(x, check_integer(op(), "an input", q));
    check_no_nan(levels_op<float>(op(), x, q, codes, true, options));
    return codes;
  }

  FAKEQUANT_LAZY void check_no_nan(std::int64_t count) const {
    if (count > 0) fail(op(), {"an input holds ", count, " NaNs, which integers cannot"});
  }

  FAKEQUANT_LAZY void check_backward(const Layout& dy) const {
    if (!filled_) misuse(op(), {"a backward needs a forward that ran to its end"});
    if (dy.shape != real_.shape())
      fail(op(), {"dy must have the shape of y, ", real_.shape(), ", got ", dy.shape});
  }

  /// The gradient of the real values, in `spare_`.
  template <class Quantizer>
  FAKEQUANT_TAGGED Layout real_gradient(Quantizer& quantizer, const AnyView& dy,
                                        const Options& options) {
    quantizer.backward(dy, std::as_const(real_).view(), context_, spare_.view(), options);
    return Layout(spare_.view());
  }

  std::string name_;
  RuntimeRules runtime_;
  LayerKind kind_;
  FusedActivation activation_;
  Context context_;
  Kept<float> real_;
  Kept<float> spare_;
  bool filled_ = false;

 private:
  Kept<std::int32_t> codes_;
  IntFormat clipped_ = qint8;
  bool exact_ = false;
};

}  // namespace fakequant::detail
