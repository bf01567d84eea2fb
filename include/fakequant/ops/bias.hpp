// The bias of a layer as an integer accumulator holds it: int32, at input scale times weight scale.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "fakequant/ops/fake_quant.hpp"

namespace fakequant {

struct BiasCounts {
  std::int64_t clipped = 0;  ///< how many values lay outside int32, and were saturated
};

/// Give `qparams` to `fake_quant_backward` for the gradient, and to `quantize` for the codes.
template <class Tensor>
struct BiasResult {
  Tensor y;
  QParams qparams;
  std::int64_t clipped;  ///< as in BiasCounts
};

namespace detail {

template <class T>
struct CountingForward : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  enum Count { kClipped, kCounts };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto at = this->level(io);
    io.count(kClipped, at.clipped());
    io.output(Formula::kY, at.value());
  }
};

FAKEQUANT_TAGGED inline Scheme bias_scheme(const char* op, const Shape& bias, const QParams& input,
                                           const QParams& weight) {
  const Scheme& like = check_positive_scheme(op, weight.scheme());
  for (const Format* format : {&check_positive_scheme(op, input.scheme()).format, &like.format}) {
    if (format->kind() == FormatKind::integer) continue;
    fail(op, {"an int32 bias goes with integer formats, got ", *format});
  }
  if (input.scale().size() != 1) fail(op, {"the input needs 1 scale, got ", input.scale().size()});
  check_output_channels(op, weight);
  Scheme scheme{qint32, per_tensor()};
  if (like.granularity.kind != GranularityKind::tensor) {
    const auto longest = std::max_element(bias.begin(), bias.end());
    scheme.granularity = per_channel(static_cast<int>(longest - bias.begin()));
  }
  if (like.rounding != Rounding::stochastic) scheme.rounding = like.rounding;
  if (info(like.convention).inverts_scale()) scheme.convention = Convention::pytorch;
  return scheme;
}

template <class T>
FAKEQUANT_BOUNDARY std::int64_t bias_op(const Layout& bias, const QParams& input,
                                        const QParams& weight, const Layout& y, QParams* qparams,
                                        const Options& options) {
  constexpr const char* kOp = "fake_quant_bias";
  const Scheme scheme = bias_scheme(kOp, bias.shape, input, weight);
  Call<T> call(kOp, bias, scheme.granularity, options, "the bias");
  const auto count = static_cast<std::int64_t>(weight.scale().size());
  call.check_fits({count}, "weight scales");
  const auto y_out = call.output(y, "y");
  auto* scale = call.arena().template take<float>(count);
  for (std::int64_t i = 0; i < count; ++i) {
    const float factor = weight.scale()[static_cast<std::size_t>(i)];
    scale[i] = (One<float>(input.scale()[0]) * One<float>(factor)).value;
    if (!is_positive_finite(scale[i]) || scale[i] < 0x1p-126F) {
      fail(kOp, {"the product of the scales ", input.scale()[0], " and ", factor,
                 " is outside the range of float"});
    }
  }
  if (qparams != nullptr) *qparams = QParams(scheme, std::vector<float>(scale, scale + count));
  const auto group = call.params(scheme, Fitted{scale, nullptr, 1});
  return call.template run_forward<CountingForward<T>>(group, y_out).counts.values[0];
}
FAKEQUANT_PREBUILT_OP(bias_op);

}  // namespace detail

/// Rounds a bias as its layer's weight is rounded (stochastic becomes half_even), and counts
/// the values that overflowed. A weight's channels go along the longest axis of the bias.
template <class X>
FAKEQUANT_TAGGED BiasCounts fake_quant_bias(const X& bias, const QParams& input,
                                            const QParams& weight, const AnyOutput& y,
                                            const Options& options = {}) {
  return {detail::bias_op<detail::RealOf<X>>(AnyView(bias), input, weight, y, nullptr, options)};
}

/// The same, into a new tensor.
template <class X>
FAKEQUANT_TAGGED BiasResult<detail::Owning<X>> fake_quant_bias(const X& bias, const QParams& input,
                                                               const QParams& weight,
                                                               const Options& options = {}) {
  QParams q;
  std::int64_t clipped = 0;
  auto y = detail::filled_like(bias, [&](const auto& in, auto& out) {
    clipped =
        detail::bias_op<detail::RealOf<X>>(AnyView(in), input, weight, AnyOutput(out), &q, options);
  });
  return {std::move(y), std::move(q), clipped};
}

}  // namespace fakequant
