// Learned step size quantization (Esser et al., 2020), and LSQ+ with a learned zero point.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "fakequant/formulas/learned.hpp"
#include "fakequant/ops/learned.hpp"

namespace fakequant {

/// The step in use is max(|scale|, the scheme's least scale). The zero point in use is rounded and
/// clamped to the format. Gradients pass straight through the floor, the rounding and the clamp.
/// Signed scales keep their sign, and offsets are not rounded to whole numbers. Both are stored as
/// the scheme says, and gradients pass straight through that too.
struct LsqParams {
  Scheme scheme;
  AnyView scale;
  AnyView zero_point = {};  ///< for LSQ+, with an affine scheme; or the offsets
  /// Multiplies both parameter gradients. By default 1 / sqrt(group size * highest level).
  std::optional<double> gradient_scale = {};
};

struct LsqGradientBuffers {
  Gradient x = {}, scale = {}, zero_point = {};
};

template <class Tensor>
struct LsqGradients {
  Tensor x;
  std::vector<detail::ComputeOf<Tensor>> scale, zero_point;
};

/// Inside the range: dx = dy, dy/ds = round(x / s) - x / s, dy/dz = 0. Outside it: dx = 0,
/// dy/ds = q - z, dy/dz = -s. For an offset, x is taken less the offset, and dy/dz = 1 outside.
template <>
struct experimental::Estimator<LsqParams> : detail::EstimatorBase {
  enum { kScale, kZeroPoint, kRaws };
  static constexpr Names kNames{"lsq", "lsq_backward", "LsqQuantizer"};
  static constexpr Learned kLearned[] = {
      {"scale", Learned::kAlways, "scales", "scale gradients", 1},
      {"zero_point", Learned::kIfAffine, "zero points", "zero point gradients", 2}};
  static constexpr bool kGroupsAreValid = true;

  float least_scale;
  float lowest_zero_point;
  float highest_zero_point = lowest_zero_point;
  bool is_signed;
  bool has_offset;

  Estimator(const Scheme& scheme, const LsqParams& params)
      : least_scale(detail::least_scale(scheme)),
        lowest_zero_point(detail::fixed_zero_point(scheme)),
        is_signed(scheme.signed_scales),
        has_offset(detail::has_offset(scheme)) {
    if (params.zero_point.layout().size() == 0) return;
    lowest_zero_point = static_cast<float>(scheme.format.lowest());
    highest_zero_point = static_cast<float>(scheme.format.highest());
  }

  template <class S>
  static auto fields(S& s) {
    return std::array{&s.scale, &s.zero_point};
  }

  static const Scheme& scheme(const char* op, const LsqParams& params) {
    if (params.zero_point.layout().size() > 0 && !detail::has_shift(params.scheme)) {
      detail::fail(op, {"'", params.scheme, "' has no zero point to learn"});
    }
    return detail::check_learnable(op, params.scheme, true);
  }

  static double gradient_scale(const char* op, const LsqParams& params, const Shape& whole,
                               const Shape& block) {
    if (params.gradient_scale) return detail::check_gradient_scale(op, *params.gradient_scale);
    std::int64_t size = 1;
    for (int axis = 0; axis < whole.rank(); ++axis) size *= std::min(whole[axis], block[axis]);
    const double steps = params.scheme.format.highest() -
                         static_cast<double>(detail::default_zero_point(params.scheme));
    const double product = std::max(1.0, static_cast<double>(size) * std::max(steps, 1.0));
    return (Number(1) / Number(detail::exact::square_root(product))).value;
  }

  template <class V>
  FAKEQUANT_FORMULA detail::Group<V> group(const V* raw) const noexcept {
    const V whole = round_half_even(raw[kZeroPoint]);
    return {is_signed ? raw[kScale] : max(magnitude(raw[kScale]), V(least_scale)),
            has_offset ? raw[kZeroPoint]
                       : clamp(whole, V(lowest_zero_point), V(highest_zero_point)) + V(0)};
  }

  template <class T>
  static auto formula(const detail::LevelMap<T>& levels) {
    return detail::LsqBackward<T>(levels);
  }

  FAKEQUANT_FORMULA Number gradient(int k, const GroupSums& at) const noexcept {
    if (k == kZeroPoint ? has_offset : is_signed) return at.sums[k] * at.gradient_scale;
    if (k == kZeroPoint) return (Number(0) - at.sums[k]) * at.group.scale * at.gradient_scale;
    return at.sums[k] * at.gradient_scale * select(at.raw[k] < Number(0), Number(-1), Number(1));
  }

  static double first_value(int k, const Start& start) {
    return k == kScale ? start.scale : start.zero_point;
  }
};

FAKEQUANT_ESTIMATOR_OP(lsq, Lsq);
FAKEQUANT_PREBUILT_ESTIMATOR(LsqParams);

/// Writes the paper's first step, 2 mean|x| / sqrt(highest level), for each group. If asked for
/// zero points, it places them as min-max calibration would, and counts levels from there. With
/// signed scales, offsets or a search, it writes the parameters that fit x.
template <class X>
FAKEQUANT_TAGGED void lsq_initialize(const X& x, const Scheme& scheme, const AnyOutput& scale,
                                     const AnyOutput& zero_point = {},
                                     const Options& options = {}) {
  constexpr const char* kOp = "lsq_initialize";
  detail::initialize<LsqParams>(kOp, x, detail::check_learnable(kOp, scheme, true), options, scale,
                                zero_point);
}

/// The same, with no zero points.
template <class X, class Given, detail::IfOptions<Given> = 0>
FAKEQUANT_TAGGED void lsq_initialize(const X& x, const Scheme& scheme, const AnyOutput& scale,
                                     const Given& options) {
  lsq_initialize(x, scheme, scale, AnyOutput(), options);
}

}  // namespace fakequant
