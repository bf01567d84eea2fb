// A scheme as the list of integers that the ops take. scheme.py writes and reads the same list.
#pragma once

#include <torch/headeronly/util/Exception.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <fakequant/fakequant.hpp>
#include <map>
#include <vector>

namespace fakequant_torch {

namespace fq = fakequant;
using Integers = std::vector<std::int64_t>;

// The list has these, then the extents of a group, and then the levels of a codebook. Floats are
// given by their bits, and kUnset stands for a setting that is left out.
enum {
  kFormat,
  kFirst,
  kSecond,
  kSpecials,
  kSymmetry,
  kRule,
  kRounding,
  kOrder,
  kBias,
  kLeastScale,
  kScaleType,
  kSigned,
  kNestedGroups,
  kNestedMin,
  kNestedMax,
  kTensorScale,
  kKind,
  kAxis,
  kExtents,
  kSettings
};
inline constexpr std::int64_t kUnset = -(std::int64_t{1} << 40);

inline float float_of(std::int64_t bits) {
  const auto narrow = static_cast<std::uint32_t>(bits);
  float value = 0;
  std::memcpy(&value, &narrow, sizeof value);
  return value;
}

inline std::int64_t bits_of(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline fq::Format decode_format(const Integers& code, const Integers& bits) {
  const auto kind = static_cast<fq::FormatKind>(code[kFormat]);
  if (kind == fq::FormatKind::integer) return fq::IntFormat{code[kFirst], code[kSecond]};
  if (kind == fq::FormatKind::codebook) {
    std::vector<float> levels(bits.size());
    std::transform(bits.begin(), bits.end(), levels.begin(), float_of);
    return fq::Codebook(levels);
  }
  fq::FloatFormat format{static_cast<int>(code[kFirst]), static_cast<int>(code[kSecond]),
                         static_cast<fq::FloatSpecials>(code[kSpecials])};
  if (code[kBias] != kUnset) format.bias = static_cast<int>(code[kBias]);
  return format;
}

/// The library checks the settings.
inline fq::Scheme decode_anew(const Integers& code) {
  const std::int64_t rest = std::ssize(code) - kSettings;
  STD_TORCH_CHECK(rest >= 0 && code[kExtents] >= 0 && code[kExtents] <= rest,
                  "fakequant: the scheme must come from Scheme.encode()");
  const auto end = code.begin() + kSettings + code[kExtents];
  fq::Scheme scheme;
  scheme.format = decode_format(code, Integers(end, code.end()));
  scheme.symmetry = static_cast<fq::Symmetry>(code[kSymmetry]);
  scheme.scale_rule = static_cast<fq::ScaleRule>(code[kRule]);
  scheme.rounding = static_cast<fq::Rounding>(code[kRounding]);
  scheme.convention = static_cast<fq::Convention>(code[kOrder]);
  scheme.granularity = {static_cast<fq::GranularityKind>(code[kKind]),
                        static_cast<int>(code[kAxis]), Integers(code.begin() + kSettings, end)};
  if (scheme.granularity.kind == fq::GranularityKind::block) scheme.granularity.axis = 0;
  if (code[kLeastScale] != kUnset) scheme.least_scale = float_of(code[kLeastScale]);
  if (code[kScaleType] != kUnset) scheme.scale_type = static_cast<fq::ScaleType>(code[kScaleType]);
  scheme.signed_scales = code[kSigned] != 0;
  if (code[kNestedGroups] != kUnset) {
    scheme.nested = fq::NestedScales{static_cast<int>(code[kNestedGroups]),
                                     {code[kNestedMin], code[kNestedMax]}};
  }
  if (code[kTensorScale] != kUnset) scheme.tensor_scale = float_of(code[kTensorScale]);
  return scheme;
}

/// A model has a few schemes, and a codebook's tables take longer to make than a launch.
inline fq::Scheme decode(const Integers& code) {
  constexpr std::size_t kMostKept = 64;
  thread_local std::map<Integers, fq::Scheme> kept;
  if (const auto found = kept.find(code); found != kept.end()) return found->second;
  if (kept.size() == kMostKept) kept.clear();
  return kept.emplace(code, decode_anew(code)).first->second;
}

inline Integers encode(const fq::Scheme& scheme) {
  const auto number = [](auto value) { return static_cast<std::int64_t>(value); };
  const fq::Format& format = scheme.format;
  const fq::FloatFormat& small = format.floating();
  const bool floating = format.kind() == fq::FormatKind::floating;
  Integers code{number(format.kind()),
                floating ? small.exponent_bits : format.codes().qmin,
                floating ? small.mantissa_bits : format.codes().qmax,
                number(small.specials),
                number(scheme.symmetry),
                number(scheme.scale_rule),
                number(scheme.rounding),
                number(scheme.convention)};
  const fq::Granularity& groups = scheme.granularity;
  code.resize(kKind, kUnset);
  code.insert(code.end(), {number(groups.kind), groups.axis, groups.block.rank()});
  code.insert(code.end(), groups.block.begin(), groups.block.end());
  if (small.bias != fq::FloatFormat{small.exponent_bits, small.mantissa_bits, small.specials}.bias)
    code[kBias] = small.bias;
  if (scheme.least_scale) code[kLeastScale] = bits_of(*scheme.least_scale);
  if (scheme.scale_type) code[kScaleType] = number(*scheme.scale_type);
  code[kSigned] = number(scheme.signed_scales);
  if (scheme.nested) {
    code[kNestedGroups] = scheme.nested->groups;
    code[kNestedMin] = scheme.nested->codes.qmin;
    code[kNestedMax] = scheme.nested->codes.qmax;
  }
  if (scheme.tensor_scale) code[kTensorScale] = bits_of(*scheme.tensor_scale);
  for (const float level : format.codebook_levels()) code.push_back(bits_of(level));
  return code;
}

}  // namespace fakequant_torch
