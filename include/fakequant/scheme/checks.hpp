// Which settings of a scheme go together.
#pragma once

#include <cfloat>

#include "fakequant/scheme/settings.hpp"

namespace fakequant::detail {

/// These two say why the parts of a scheme do not go together, or give null. The first is for a
/// scheme that `has_scale_settings`.
FAKEQUANT_TAGGED FAKEQUANT_COLD inline const char* conflict_in_scales(const Scheme& scheme) {
  const ScaleRuleRow& rule = info(scheme.scale_rule);
  const ScaleStorage& storage = storage_of(scheme);
  const Granularity& groups = scheme.granularity;
  const bool along_rows = groups.kind == GranularityKind::group && groups.axis == -1;
  const bool searched = rule.fit.kind == ScaleFit::kSearch;
  if (scheme.scale_type && !has_row(*scheme.scale_type, kScaleTypes))
    return "its scale type is unknown";
  if (scheme.scale_type && rule.storage.bits != 32) return "that scale rule has its own scale type";
  if (scheme.tensor_scale) {
    const float given = *scheme.tensor_scale;
    if (!storage.has_tensor_scale) return "only the nvfp4 scale rule has a tensor scale";
    if (!is_finite(given) || given < least_tensor_scale(scheme) || given > kMostTensorScale)
      return "tensor_scale must be from 2^-117 to 2^119, or from 2^-120 if no scale is subnormal";
  }
  if ((takes_zero_scales(scheme) || has_offset(scheme) || searched) &&
      (!info(scheme.convention).is_simple() || is_wide(scheme.format.codes()))) {
    return "offsets, searches and scales that may be zero are for the onnx and pytorch "
           "conventions, and for ranges within 2^24";
  }
  if (scheme.signed_scales && rule.storage.bits != 32) return "that rule's scales have no sign";
  if (is_raised(scheme) && (takes_zero_scales(scheme) || has_offset(scheme)))
    return "powers of two cannot be negative, zero or offsets";
  if (has_offset(scheme) && rule.fit.kind != ScaleFit::kEnds && !searched)
    return "offsets are fitted by the rules fit and search";
  if (rule.fit.kind == ScaleFit::kMean && scheme.symmetry != Symmetry::symmetric)
    return "mean_abs is for symmetric schemes";
  if (rule.fit.kind == ScaleFit::kPeak && !fits_signs(scheme))
    return "peak is for symmetric schemes with signed_scales, and with signed codes if nested";
  if (!scheme.nested) return nullptr;
  const auto [qmin, qmax] = scheme.nested->codes;
  if (scheme.nested->groups < 2 || scheme.nested->groups > kMostNested)
    return "from 2 to 32 groups can be nested";
  if (qmin > 0 || qmax < 1 || qmin < -128 || qmax > 255 || qmax - qmin > 255)
    return "nested codes must include 0 and 1, and fit in a byte";
  if (!along_rows || scheme.symmetry == Symmetry::affine)
    return "nested scales are for per_group(-1, n), with no zero points";
  if (!scheme.signed_scales || scheme.least_scale || storage.kind != ScaleStorage::kSmallFloat)
    return "nested scales need signed_scales, a scale_type with a sign, and no least_scale";
  return nullptr;
}

FAKEQUANT_TAGGED inline const char* conflict_in(const Scheme& scheme) {
  if (!has_row(scheme.rounding, kRoundings) || !has_row(scheme.symmetry, kSymmetries) ||
      !has_row(scheme.convention, ConventionRow::kRows) ||
      !has_row(scheme.scale_rule, kScaleRules)) {
    return "one of its settings is unknown";
  }
  const FormatKind kind = scheme.format.kind();
  const auto [qmin, qmax] = scheme.format.codes();
  const ConventionRow& convention = info(scheme.convention);
  const ScaleFit::Kind fit = info(scheme.scale_rule).fit.kind;
  const bool affine = scheme.symmetry != Symmetry::symmetric;
  const bool centred = !affine && default_zero_point(scheme) == 0;
  if (kind != FormatKind::integer) {
    if (has_offset(scheme)) return "only integer formats have offsets";
    if (affine) return "only integer formats have zero points";
    if (!convention.is_simple()) return "that convention is for integer formats";
    if (fit == ScaleFit::kHalfRange) return "half_range is for integer formats";
  } else {
    if (!affine && qmax - qmin == 1) return "symmetric 1-bit has no step; use Codebook{-1, 1}";
    if (is_wide({qmin, qmax}) && (default_zero_point(scheme) != 0 || qmin > 0 || qmax < 0)) {
      return "a range beyond 2^24 needs a zero point of 0 within it";
    }
    if (affine && fit == ScaleFit::kHalfRange) return "half_range is for symmetric schemes";
  }
  if (!centred && convention.zero_point == ConventionRow::kNone)
    return "that convention has no zero point";
  if (fit == ScaleFit::kExponent &&
      (!centred || kind == FormatKind::codebook || scheme.format.bits() > 16 ||
       scheme.format.highest() < 1 || !convention.is_simple())) {
    return "MX scales are for symmetric small floats and signed integers of up to 16 bits, in the "
           "onnx or pytorch convention";
  }
  if (fit == ScaleFit::kExponent && kind == FormatKind::integer && convention.inverts_scale()) {
    return "the smallest MX integer step has no reciprocal; use the onnx convention";
  }
  if (storage_of(scheme).has_tensor_scale && kind != FormatKind::floating) {
    return "nvfp4 scales are for small floats";
  }
  if (scheme.least_scale) {
    if (fit == ScaleFit::kExponent) return "that scale rule has its own least scale";
    const float least = *scheme.least_scale;
    if (bits_of(least) != 0 && (!is_finite(least) || least < FLT_MIN || least > 1))
      return "least_scale must be from 2^-126 to 1, or 0";
    const ScaleStorage& storage = storage_of(scheme);
    if (least > 0 && storage.kind == ScaleStorage::kSmallFloat && !storage.has(least))
      return "least_scale must be a value of the type that stores the scales";
  }
  return has_scale_settings(scheme) ? conflict_in_scales(scheme) : nullptr;
}

template <class = void>
FAKEQUANT_BOUNDARY const Scheme& check_scheme(const char* op, const Scheme& scheme) {
  check_granularity(op, scheme.granularity);
  if (const char* conflict = conflict_in(scheme)) {
    fail(op, {"the scheme '", scheme, "' has no meaning: ", conflict});
  }
  return scheme;
}
FAKEQUANT_PREBUILT(check_scheme<>);

/// For what knows only ranges, or relies on a step being positive.
template <class = void>
FAKEQUANT_BOUNDARY const Scheme& check_positive_scheme(const char* op, const Scheme& scheme) {
  const char* setting = nullptr;
  if (takes_zero_scales(check_scheme(op, scheme))) setting = "scales that are negative or zero";
  if (has_offset(scheme)) setting = "offsets";
  if (fits_values(scheme)) setting = is_searched(scheme) ? "searched scales" : "mean magnitudes";
  if (setting != nullptr) {
    fail(op, {"cannot take the ", setting, " of '", scheme,
              "'; those are for fake_quant, quantize, the dynamic ops and LSQ"});
  }
  return scheme;
}
FAKEQUANT_PREBUILT(check_positive_scheme<>);

/// For what chooses each level itself, and gives values that must round to those levels again.
FAKEQUANT_LAZY const Scheme& check_nearest(const char* op, const Scheme& scheme) {
  if (is_directed(check_scheme(op, scheme).rounding) || scheme.rounding == Rounding::stochastic)
    fail(op, {"it needs a rounding to the nearest level, got ", scheme.rounding});
  return scheme;
}

}  // namespace fakequant::detail
