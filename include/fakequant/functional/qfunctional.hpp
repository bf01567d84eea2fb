// The ops of FloatFunctional on real quantized tensors.
#pragma once

#include <cstdint>
#include <vector>

#include "fakequant/functional/float_functional.hpp"
#include "fakequant/functional/recode.hpp"

namespace fakequant {

/// `add`, `add_relu`, `mul` and `cat` give the codes that `quantize` gives for the float result.
/// Under the pytorch convention, sums and products of integers follow PyTorch's kernels instead,
/// which can differ by one code next to a tie. Every tensor has one scale; operands broadcast.
class QFunctional {
 public:
  /// `output` is the format, scale and zero point of the results.
  FAKEQUANT_LAZY explicit QFunctional(const QParams& output)
      : output_(detail::check_one_scale(kName, output)) {}

  /// With the parameters that training left in the quantizer.
  template <class Quantizer>
  FAKEQUANT_TAGGED static QFunctional from_float(const FloatFunctional<Quantizer>& trained) {
    return QFunctional(trained.quantizer().qparams());
  }

  const QParams& qparams() const { return output_; }

  /// Each op has a form that fills `codes`, which may be those of an operand, and one that returns
  /// a new tensor with codes of the first operand's type.
#define FAKEQUANT_BINARY_OP(name)                                                                \
  template <class A, class B>                                                                    \
  FAKEQUANT_TAGGED QuantizeCounts name(const QuantizedTensor<A>& a, const QuantizedTensor<B>& b, \
                                       const AnyOutput& codes, const Options& options = {})      \
      const {                                                                                    \
    return binary(#name, Operation::name, a, b, codes, options);                                 \
  }                                                                                              \
  template <class A, class B>                                                                    \
  FAKEQUANT_TAGGED QuantizedTensor<detail::Owning<A>> name(                                      \
      const QuantizedTensor<A>& a, const QuantizedTensor<B>& b, const Options& options = {})     \
      const {                                                                                    \
    return new_binary(#name, Operation::name, a, b, options);                                    \
  }
  FAKEQUANT_BINARY_OP(add)       // the codes of a + b
  FAKEQUANT_BINARY_OP(add_relu)  // the codes of max(a + b, 0)
  FAKEQUANT_BINARY_OP(mul)       // the codes of a * b
#undef FAKEQUANT_BINARY_OP

  /// The codes of the parts, joined along `axis`.
  template <class Codes>
  FAKEQUANT_TAGGED QuantizeCounts cat(const std::vector<QuantizedTensor<Codes>>& parts, int axis,
                                      const AnyOutput& codes, const Options& options = {}) const {
    const detail::Concatenation joined = concatenation_of(parts, axis);
    const detail::Layout& whole = codes.layout();
    detail::check_shape_is("cat", whole, "the codes", joined.shape());
    detail::Footprint().add("cat", whole, "the codes", detail::Footprint::kWrite);
    for (const auto& part : parts) {
      if (detail::may_overlap(detail::codes_of("cat", part), whole))
        detail::fail("cat", {"the codes overlap a part"});
    }
    Options placed = as_shard(options, joined.shape());
    QuantizeCounts total;
    std::int64_t offset = 0;
    for (const auto& part : parts) {
      const detail::Layout source(part.codes);
      const QuantizeCounts counts =
          detail::recode_op("cat", {Operation::first, part.qparams, part.qparams}, source, source,
                            output_, joined.slice(whole, offset, source.shape), placed);
      total = {total.nan + counts.nan, total.clipped + counts.clipped};
      offset += source.shape[joined.axis()];
      placed.shard->origin[joined.axis()] += source.shape[joined.axis()];
    }
    return total;
  }

  /// The same, into a new tensor.
  template <class Codes>
  FAKEQUANT_TAGGED QuantizedTensor<detail::Owning<Codes>> cat(
      const std::vector<QuantizedTensor<Codes>>& parts, int axis,
      const Options& options = {}) const {
    QuantizedTensor<detail::Owning<Codes>> y{
        detail::make_like<Codes>(concatenation_of(parts, axis).shape()), output_};
    y.counts = cat(parts, axis, y.codes, options);
    return y;
  }

  /// Adds the scalar, rounded to whole steps of `a`, by moving the zero point. If that would leave
  /// the range, the step grows and the codes are rounded again. For integer formats.
  template <class Codes>
  FAKEQUANT_TAGGED static QuantizedTensor<detail::Owning<Codes>> add_scalar(
      const QuantizedTensor<Codes>& a, double scalar, const Options& options = {}) {
    return detail::recoded("add_scalar", a, detail::recoding_for_sum<>, scalar, options);
  }

  /// Multiplies the step, and mirrors the codes if the scalar is negative. For integer formats.
  template <class Codes>
  FAKEQUANT_TAGGED static QuantizedTensor<detail::Owning<Codes>> mul_scalar(
      const QuantizedTensor<Codes>& a, double scalar, const Options& options = {}) {
    return detail::recoded("mul_scalar", a, detail::recoding_for_product<>, scalar, options);
  }

  FAKEQUANT_LAZY State state() const {
    State state = detail::state_of(kName, output_.scheme());
    state["scale"] = std::vector<float>{output_.scale()[0]};
    state["zero_point"] = std::vector<float>{output_.zero_point()[0]};
    state["tensor_scale"] = std::vector<float>{output_.tensor_scale()};
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_LAZY void load_state(const State& state) {
    detail::check_state_of(kName, state, kName, output_.scheme());
    const auto saved = [&](const char* name) {
      return detail::state_array<float>(kName, state, name, 1);
    };
    output_ =
        QParams(output_.scheme(), saved("scale"), saved("zero_point"), saved("tensor_scale")[0]);
  }

 private:
  using Operation = detail::Operation;
  static constexpr const char* kName = "QFunctional";

  template <class Codes>
  FAKEQUANT_TAGGED static detail::Concatenation concatenation_of(
      const std::vector<QuantizedTensor<Codes>>& parts, int axis) {
    return {"cat", parts, axis, [](const auto& part) { return detail::Layout(part.codes).shape; }};
  }

  /// Options that place a tensor in the whole, so that its parts get the noise of their places.
  FAKEQUANT_LAZY static Options as_shard(Options options, const Shape& shape) {
    if (!options.shard) {
      options.shard = Shard{{}, shape};
      for (int axis = 0; axis < shape.rank(); ++axis) options.shard->origin.push_back(0);
    }
    detail::check_shard("cat", *options.shard, shape,
                        detail::block_shape("cat", per_tensor(), shape));
    return options;
  }

  template <class A, class B>
  FAKEQUANT_TAGGED QuantizeCounts binary(const char* op, Operation operation,
                                         const QuantizedTensor<A>& a, const QuantizedTensor<B>& b,
                                         const AnyOutput& codes, const Options& options) const {
    return detail::quantized_binary_op(op, operation, detail::codes_of(op, a), a.qparams,
                                       detail::codes_of(op, b), b.qparams, output_, codes, options);
  }

  template <class A, class B>
  FAKEQUANT_TAGGED QuantizedTensor<detail::Owning<A>> new_binary(const char* op,
                                                                 Operation operation,
                                                                 const QuantizedTensor<A>& a,
                                                                 const QuantizedTensor<B>& b,
                                                                 const Options& options) const {
    const Shape shape =
        detail::broadcast_shape(op, detail::Layout(a.codes), detail::Layout(b.codes));
    QuantizedTensor<detail::Owning<A>> y{detail::make_like<A>(shape), output_};
    y.counts = binary(op, operation, a, b, y.codes, options);
    return y;
  }

  QParams output_;
};

}  // namespace fakequant
