// PyTorch's FloatFunctional, FXFloatFunctional and QFunctional.
#pragma once

#include <cstdint>
#include <vector>

#include "fakequant/compat/pytorch/fake_quantize.hpp"
#include "fakequant/compat/pytorch/ops.hpp"
#include "fakequant/functional/qfunctional.hpp"

namespace fakequant::compat::pytorch {

/// Its quantizer is PyTorch's `activation_post_process`: `FloatFunctional f(default_fake_quant())`.
using fakequant::FloatFunctional;

using FXFloatFunctional = PlainFunctional;

/// The main API's QFunctional, but a result has the format of the first operand.
class QFunctional {
 public:
  double scale = 1;
  std::int64_t zero_point = 0;

  template <class Quantizer>
  FAKEQUANT_TAGGED static QFunctional from_float(const FloatFunctional<Quantizer>& trained) {
    const QParams q = detail::check_one_scale(kName, trained.quantizer().calculate_qparams());
    return {q.scale()[0], static_cast<std::int64_t>(q.zero_point()[0])};
  }

#define FAKEQUANT_BINARY_OP(name)                                                            \
  template <class A, class B>                                                                \
  FAKEQUANT_TAGGED QuantizedTensor<detail::Owning<A>> name(                                  \
      const QuantizedTensor<A>& x, const QuantizedTensor<B>& y, const Options& options = {}) \
      const {                                                                                \
    return writing_like(x.qparams).name(x, y, options);                                      \
  }
  FAKEQUANT_BINARY_OP(add)
  FAKEQUANT_BINARY_OP(add_relu)
  FAKEQUANT_BINARY_OP(mul)
#undef FAKEQUANT_BINARY_OP

  template <class Codes>
  FAKEQUANT_TAGGED QuantizedTensor<detail::Owning<Codes>> cat(
      const std::vector<QuantizedTensor<Codes>>& x, int dim = 0,
      const Options& options = {}) const {
    if (x.empty()) detail::fail("cat", {"needs at least one tensor"});
    return writing_like(x[0].qparams).cat(x, dim, options);
  }

  template <class Codes>
  FAKEQUANT_TAGGED static QuantizedTensor<detail::Owning<Codes>> add_scalar(
      const QuantizedTensor<Codes>& x, double y, const Options& options = {}) {
    return fakequant::QFunctional::add_scalar(x, y, options);
  }

  template <class Codes>
  FAKEQUANT_TAGGED static QuantizedTensor<detail::Owning<Codes>> mul_scalar(
      const QuantizedTensor<Codes>& x, double y, const Options& options = {}) {
    return fakequant::QFunctional::mul_scalar(x, y, options);
  }

  /// The two arrays of PyTorch's state dict.
  FAKEQUANT_TAGGED State state() const {
    return {{"scale", std::vector<float>{detail::nearest_float(scale)}},
            {"zero_point", std::vector<std::int64_t>{zero_point}}};
  }

  /// Changes nothing if it fails.
  FAKEQUANT_TAGGED void load_state(const State& state) {
    const detail::StandardFloats floats;
    const float saved = detail::state_array<float>(kName, state, "scale", 1)[0];
    if (!detail::is_positive_finite(saved))
      detail::fail(kName, {"the scale must be positive and finite, got ", saved});
    zero_point = detail::state_array<std::int64_t>(kName, state, "zero_point", 1)[0];
    scale = saved;
  }

 private:
  static constexpr const char* kName = "pytorch::QFunctional";

  FAKEQUANT_TAGGED fakequant::QFunctional writing_like(const QParams& operand) const {
    const Format& format = operand.scheme().format;
    if (format.kind() != FormatKind::integer)
      detail::fail(kName, {"needs an integer format, got ", format});
    return fakequant::QFunctional(detail::torch_tensor_params(format.codes(), scale, zero_point));
  }
};

}  // namespace fakequant::compat::pytorch
