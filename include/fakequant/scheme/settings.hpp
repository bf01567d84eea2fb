// Schemes: everything about a quantizer but its scales and zero points.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <optional>
#include <string>

#include "fakequant/scheme/convention.hpp"
#include "fakequant/scheme/granularity.hpp"
#include "fakequant/scheme/scale_rule.hpp"

namespace fakequant {

// Checkpoints store these enumerations by value: add to their ends only.

/// Which neighbouring level a value goes to.
enum class Rounding { half_even, half_away, half_up, floor, ceil, toward_zero, stochastic };

enum class Symmetry {
  symmetric,  ///< the zero point is 0, or mid-range for a format of one sign
  affine,     ///< each group has a zero point
  offset,     ///< each group has a real offset in place of a zero point: y = q * scale + offset
};

struct Scheme {
  Format format;
  Granularity granularity;
  Symmetry symmetry = Symmetry::symmetric;
  ScaleRule scale_rule = ScaleRule::fit;
  Rounding rounding = Rounding::half_even;
  Convention convention = Convention::onnx;

  /// The smallest scale that is fitted or learned. By default it is 2^-23 for an integer format,
  /// which leaves an int32 bias some range, and 2^-126 for any other that would lose by that.
  /// With 0, a scale may be zero.
  std::optional<float> least_scale = {};

  /// What scales and offsets are stored as, if not as the scale rule has them. A fitted or learned
  /// one is rounded to this type before any code is chosen.
  std::optional<ScaleType> scale_type = {};

  /// Whether scales may be negative or zero. Only `peak` and `search` fit negative ones.
  bool signed_scales = false;

  /// Makes scales and offsets small integers, under outer scales of the `scale_type`.
  std::optional<NestedScales> nested = {};

  /// Under the `nvfp4` rule, the tensor scale to fit the block scales under. By default each tensor
  /// gets its own.
  std::optional<float> tensor_scale = {};
};

inline bool operator==(const Scheme& a, const Scheme& b) {
  return a.format == b.format && a.granularity == b.granularity && a.symmetry == b.symmetry &&
         a.scale_rule == b.scale_rule && a.rounding == b.rounding && a.convention == b.convention &&
         a.least_scale == b.least_scale && a.scale_type == b.scale_type &&
         a.signed_scales == b.signed_scales && a.nested == b.nested &&
         a.tensor_scale == b.tensor_scale;
}
inline bool operator!=(const Scheme& a, const Scheme& b) { return !(a == b); }

namespace detail {

inline constexpr NamedRow kRoundings[] = {{"half_even"}, {"half_away"},   {"half_up"},   {"floor"},
                                          {"ceil"},      {"toward_zero"}, {"stochastic"}};
inline constexpr NamedRow kSymmetries[] = {{"symmetric"}, {"affine"}, {"offset"}};

}  // namespace detail

inline std::string to_string(Rounding value) { return detail::name_of(value, detail::kRoundings); }
inline std::string to_string(Symmetry value) { return detail::name_of(value, detail::kSymmetries); }

/// Text that `parse_scheme` reads back. The settings from `least_scale` on appear only if set.
FAKEQUANT_COLD inline std::string to_string(const Scheme& scheme) {
  std::string text =
      detail::join({scheme.symmetry, " ", scheme.format, " ", scheme.granularity, " ",
                    scheme.scale_rule, " ", scheme.rounding, " ", scheme.convention});
  if (scheme.least_scale) detail::append(text, {" least_scale ", *scheme.least_scale});
  if (scheme.scale_type) detail::append(text, {" scale_type ", *scheme.scale_type});
  if (scheme.signed_scales) detail::append(text, {" signed_scales"});
  if (const auto& nested = scheme.nested) {
    detail::append(text, {" nested(", nested->groups, ", int[", nested->codes.qmin, ",",
                          nested->codes.qmax, "])"});
  }
  if (scheme.tensor_scale) detail::append(text, {" tensor_scale ", *scheme.tensor_scale});
  return text;
}

namespace detail {

/// Of a nested scheme, this is the storage of the outer scales.
inline const ScaleStorage& storage_of(const Scheme& scheme) {
  return scheme.scale_type ? info(*scheme.scale_type).storage : info(scheme.scale_rule).storage;
}

/// Whether each scale that is wanted is raised to a power of two.
inline bool is_raised(const Scheme& scheme) {
  return storage_of(scheme).kind == ScaleStorage::kPowerOfTwo ||
         info(scheme.scale_rule).storage.kind == ScaleStorage::kPowerOfTwo;
}

inline bool has_power_of_two_scales(const Scheme& scheme) {
  return is_raised(scheme) || storage_of(scheme).kind == ScaleStorage::kExponent;
}

/// Whether the rounding always goes one way, and so need not find the nearest level.
inline bool is_directed(Rounding rounding) {
  return rounding == Rounding::floor || rounding == Rounding::ceil ||
         rounding == Rounding::toward_zero;
}

inline bool has_offset(const Scheme& scheme) { return scheme.symmetry == Symmetry::offset; }

inline bool takes_zero_scales(const Scheme& scheme) {
  return scheme.signed_scales || (scheme.least_scale && bits_of(*scheme.least_scale) == 0);
}

inline bool is_searched(const Scheme& scheme) {
  return info(scheme.scale_rule).fit.kind == ScaleFit::kSearch;
}

/// Whether a scale comes from all of a group's values, and not from its range alone.
inline bool fits_values(const Scheme& scheme) {
  return is_searched(scheme) || info(scheme.scale_rule).fit.kind == ScaleFit::kMean;
}

/// Whether a fitted scale takes the sign that puts the group's peak on the farthest level.
inline bool fits_signs(const Scheme& scheme) {
  return (info(scheme.scale_rule).fit.kind == ScaleFit::kPeak || is_searched(scheme)) &&
         scheme.signed_scales && scheme.symmetry == Symmetry::symmetric &&
         (!scheme.nested || scheme.nested->codes.qmin < 0);
}

/// Whether each tensor gets a tensor scale of its own.
inline bool fits_tensor_scale(const Scheme& scheme) {
  return storage_of(scheme).has_tensor_scale && !scheme.tensor_scale;
}

/// Whether the scheme uses any of the settings that reproduce a runtime's scales.
inline bool has_scale_settings(const Scheme& scheme) {
  const ScaleFit::Kind fit = info(scheme.scale_rule).fit.kind;
  return scheme.scale_type || scheme.nested || scheme.tensor_scale || takes_zero_scales(scheme) ||
         has_offset(scheme) || fit == ScaleFit::kPeak || fits_values(scheme);
}

/// Whether a float cannot hold each level and each difference of two.
constexpr bool is_wide(const IntFormat& range) {
  constexpr std::int64_t kExact = std::int64_t{1} << 24;
  return range.qmax >= kExact || range.qmin <= -kExact || range.qmax - range.qmin >= kExact;
}

/// The least scale of an integer format, unless its scheme has another; and the scale of a range
/// that holds only zero, where a smaller one would gain nothing.
inline constexpr float kUsualLeastScale = 0x1p-23F;

/// The bounds of a tensor scale, which keep each step and its reciprocal finite.
inline constexpr float kLeastTensorScale = 0x1p-117F;
inline constexpr float kMostTensorScale = 0x1p119F;

/// The least magnitude of a fitted or learned scale, under any rule but MX's.
inline float least_scale(const Scheme& scheme) {
  if (scheme.least_scale || scheme.signed_scales) return scheme.least_scale.value_or(0);
  const Format& format = scheme.format;
  // From this bias on, a small float holds every normal float in full under the usual scale.
  constexpr int kDeepBias = 104;
  const bool usual = format.kind() == FormatKind::integer || format.floating().bias >= kDeepBias;
  return std::max(usual ? kUsualLeastScale : FLT_MIN, static_cast<float>(storage_of(scheme).least));
}

/// It is lower where no block scale is a subnormal of E4M3.
inline float least_tensor_scale(const Scheme& scheme) {
  return least_scale(scheme) >= 0x1p-6F ? 0x1p-120F : kLeastTensorScale;
}

/// The zero point of a scheme that is given none.
inline std::int64_t default_zero_point(const Scheme& scheme) {
  const auto [qmin, qmax] = scheme.format.codes();
  if (scheme.format.kind() != FormatKind::integer || scheme.symmetry != Symmetry::symmetric ||
      (qmin < 0 && qmax > 0)) {
    return 0;
  }
  return qmin + (qmax - qmin + 1) / 2;
}

/// Whether each group has a zero point of its own.
inline bool has_zero_point(const Scheme& scheme) {
  return scheme.symmetry == Symmetry::affine && !is_wide(scheme.format.codes());
}

/// Whether each group has a second parameter: a zero point or an offset.
inline bool has_shift(const Scheme& scheme) { return has_zero_point(scheme) || has_offset(scheme); }

}  // namespace detail
}  // namespace fakequant
