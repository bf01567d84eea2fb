// PyTorch's fused moving-average op. Its scales are FBGEMM's, not those of the observers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "fakequant/compat/pytorch/fake_quantize.hpp"
#include "fakequant/compat/pytorch/ops.hpp"

namespace fakequant::detail {

/// The zero point as seen from whichever end of the range gives the smaller rounding error.
FAKEQUANT_TAGGED inline One<double> torch_fused_zero_point(One<float> low, One<float> high,
                                                           One<float> scale,
                                                           const IntFormat& range) {
  using D = One<double>;
  const D lowest(static_cast<double>(range.qmin));
  const D highest(static_cast<double>(range.qmax));
  const D below = D(low.value) / D(scale.value);
  const D above = D(high.value) / D(scale.value);
  const auto from_below =
      magnitude(lowest) + magnitude(below) < magnitude(highest) + magnitude(above);
  return clamp(select(from_below, lowest - below, highest - above), lowest, highest);
}

/// A symmetric grid is kept only for a range that holds both signs.
FAKEQUANT_TAGGED inline Group<One<float>> torch_fused_fit(float least, float most,
                                                          const IntFormat& range, bool symmetric) {
  using V = One<float>;
  using D = One<double>;
  const std::int64_t steps = range.qmax - range.qmin;
  V low = min(V(least), V(0));
  V high = max(V(most), V(0));
  const bool centred = symmetric && low.value < 0 && high.value > 0;
  if (centred && steps > 1) {
    const std::int64_t half = steps / 2;
    const V up(static_cast<float>(half));
    const V down(static_cast<float>(-half - 1));
    const V step = max(low / down, high / up);
    low = max(step * down, V(-FLT_MAX));
    high = min(step * up, V(FLT_MAX));
  }
  V scale(range_end(((D(high.value) - D(low.value)) / D(static_cast<double>(steps))).value));
  if (!is_finite((V(1) / scale).value)) scale = V(0.1F);

  const V smallest(6.1e-5F);
  if (scale.value < smallest.value) {
    const V width = smallest * V(static_cast<float>(steps));
    const V stretch = smallest / scale;
    const bool one_sided = low.value == 0 || high.value == 0;
    low = one_sided ? keep(low < V(0), V(0) - width) : low * stretch;
    high = one_sided ? keep(high > V(0), width) : high * stretch;
    scale = smallest;
  }
  const D zero_point = centred ? D(static_cast<double>(range.qmin + range.qmax) / 2)
                               : torch_fused_zero_point(low, high, scale, range);
  return {scale, V(static_cast<float>((round_half_even(zero_point) + D(0)).value))};
}

FAKEQUANT_TAGGED inline const IntFormat& check_torch_fused_range(const char* op,
                                                                 const IntFormat& range) {
  if (is_wide(range))
    fail(op, {"the range must lie within 2^24, got [", range.qmin, ",", range.qmax, "]"});
  return range;
}

struct TorchFusedFit {
  bool symmetric;

  FAKEQUANT_TAGGED auto operator()(const Scheme& scheme, float least, float most) const {
    return torch_fused_fit(least, most, scheme.format.codes(), symmetric);
  }
};
FAKEQUANT_PREBUILT(torch_fit_op<TorchFusedFit>);

class TorchFusedObserver : public TorchObserver {
 public:
  FAKEQUANT_TAGGED explicit TorchFusedObserver(const compat::pytorch::ObserverArgs& args)
      : TorchObserver(kName, args, TorchUpdate::toward) {
    check_torch_fused_range(kName, scheme().format.codes());
    if (scheme().convention != Convention::pytorch)
      fail(kName, {"its zero points are integers, and cannot be float qparams"});
  }

  FAKEQUANT_TAGGED QParams qparams() const { return new_qparams(*this); }
  FAKEQUANT_TAGGED void qparams(QParams& target) const {
    torch_fit_op(TorchFusedFit{is_symmetric()}, scheme(), min_val(), max_val(), target);
  }

 private:
  static constexpr const char* kName = "pytorch::FusedMovingAvgObsFakeQuantize";
};

}  // namespace fakequant::detail

namespace fakequant::compat::pytorch {

/// Per tensor or per channel, as the qscheme says. As in PyTorch, `calculate_qparams()` follows
/// the observers' rule, and may differ from the `qparams()` that it quantizes with.
class FusedMovingAvgObsFakeQuantize : public FakeQuantize<detail::TorchFusedObserver> {
 public:
  /// The range is [0, 255] unless it is given.
  FAKEQUANT_TAGGED explicit FusedMovingAvgObsFakeQuantize(const ObserverArgs& args = {})
      : FakeQuantize(with_range(args)) {}

 private:
  static ObserverArgs with_range(ObserverArgs args) {
    args.quant_min = args.quant_min.value_or(0);
    args.quant_max = args.quant_max.value_or(255);
    return args;
  }
};

inline namespace FAKEQUANT_ABI {

/// Affine quint8.
inline FusedMovingAvgObsFakeQuantize default_fused_act_fake_quant() {
  return FusedMovingAvgObsFakeQuantize();
}

/// Symmetric qint8.
inline FusedMovingAvgObsFakeQuantize default_fused_wt_fake_quant() {
  return FusedMovingAvgObsFakeQuantize(
      {DType::qint8, QScheme::per_tensor_symmetric, /*reduce_range=*/false, -128, 127});
}

/// Symmetric qint8, for each index along axis 0.
inline FusedMovingAvgObsFakeQuantize default_fused_per_channel_wt_fake_quant() {
  return FusedMovingAvgObsFakeQuantize(
      {DType::qint8, QScheme::per_channel_symmetric, /*reduce_range=*/false, -128, 127});
}

/// If `observer_on`, updates the running range, which starts at +inf and -inf. If `fake_quant_on`,
/// writes the scale and zero point and quantizes. Each array has one value for each channel.
/// The backward is `fake_quantize_per_tensor_affine_cachemask_backward`.
template <class X>
Masked<detail::Owning<X>> fused_moving_avg_obs_fake_quant(
    const X& x, bool observer_on, bool fake_quant_on, Span<float> running_min,
    Span<float> running_max, Span<float> scale, Span<std::int32_t> zero_point,
    double averaging_const, std::int64_t quant_min, std::int64_t quant_max, int ch_axis,
    bool per_row_fake_quant = false, bool symmetric_quant = false, const Options& options = {}) {
  constexpr const char* kOp = "fused_moving_avg_obs_fake_quant";
  const IntFormat range{quant_min, quant_max};
  const Scheme grid = scheme(range, per_row_fake_quant ? per_channel(ch_axis) : per_tensor());
  detail::check_torch_fused_range(kOp, range);
  detail::check_decay(kOp, averaging_const, detail::kTorchWeight);
  const AnyView input(x);
  const detail::StandardFloats floats;
  const Shape channels = detail::checked_grid(kOp, input, grid.granularity, options);
  const AnyView arrays[] = {running_min, running_max, scale, zero_point};
  const char* const names[] = {"running minima", "running maxima", "scales", "zero points"};
  detail::Footprint footprint;
  footprint.add(kOp, input, "x", detail::Footprint::kReadInStep);
  for (int k = 0; k < 4; ++k) {
    detail::check_fits_grid(kOp, names[k], arrays[k].shape(), grid.granularity, input.shape(),
                            channels);
    footprint.add(kOp, arrays[k], names[k], detail::Footprint::kWrite);
  }
  detail::check_ranges<float>(kOp, running_min, running_max, "channel ");

  detail::Undo undo;
  for (const Span<float> values : {running_min, running_max, scale}) undo.save_span(values);
  undo.save_span(zero_point);
  if (observer_on) {
    detail::Arena arena;
    const auto batch =
        detail::ranges_op<detail::RealOf<X>>(kOp, input, grid.granularity, options, arena);
    detail::torch_observe(batch, detail::TorchUpdate::toward, averaging_const, running_min,
                          running_max);
  }
  for (std::size_t i = 0; fake_quant_on && i < scale.size(); ++i) {
    const auto fitted =
        detail::torch_fused_fit(running_min[i], running_max[i], range, symmetric_quant);
    scale[i] = fitted.scale.value;
    zero_point[i] = static_cast<std::int32_t>(fitted.zero_point.value);
  }
  const QParamsView q = fake_quant_on ? QParamsView{grid, scale, zero_point}
                                      : QParamsView{scheme(quint8), std::array<float, 1>{1}};
  auto result = detail::torch_cachemask<X>(kOp, input, q, fake_quant_on, options);
  undo.keep();
  return result;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::compat::pytorch
