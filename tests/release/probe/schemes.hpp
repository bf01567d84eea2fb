// The schemes, and parameters for them that the library has no part in choosing.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "samples.hpp"

namespace probe {

using Floats = std::vector<float>;

/// By format/variant.
using Schemes = std::map<std::string, fq::Scheme>;

inline const std::map<std::string, fq::Format>& formats() {
  static const std::map<std::string, fq::Format> all{
      {"int:quint1", fq::quint(1)},
      {"int:qint2", fq::qint2},
      {"int:quint2", fq::quint2},
      {"int:qint3", fq::qint(3)},
      {"int:qint4", fq::qint4},
      {"int:quint4", fq::quint4},
      {"int:qint8", fq::qint8},
      {"int:quint8", fq::quint8},
      {"int:narrow8", fq::IntFormat{-127, 127}},
      {"int:qint16", fq::qint16},
      {"int:quint16", fq::quint16},
      {"int:qint32", fq::qint32},
      {"float:e4m3fn", fq::float8_e4m3fn},
      {"float:e5m2", fq::float8_e5m2},
      {"float:e4m3fnuz", fq::float8_e4m3fnuz},
      {"float:e5m2fnuz", fq::float8_e5m2fnuz},
      {"float:e3m2fn", fq::float6_e3m2fn},
      {"float:e2m3fn", fq::float6_e2m3fn},
      {"float:e2m1fn", fq::float4_e2m1fn},
      {"float:e3m4_bias1", fq::FloatFormat{3, 4, fq::FloatSpecials::none, 1}},
      {"float:e8m7", fq::FloatFormat{8, 7, fq::FloatSpecials::ieee}},
      {"codebook:nf4", fq::nf4},
      {"codebook:signs", fq::Codebook{-1, 1}}};
  return all;
}

/// Not checked yet: a scheme that has no meaning is refused by each op.
inline fq::Scheme channels(const fq::Format& format, fq::Symmetry symmetry) {
  return {format, fq::per_channel(0), symmetry};
}

/// Per channel, and affine if it is an unsigned integer format.
inline fq::Scheme usual_scheme(const std::string& name) {
  const fq::Format& format = formats().at(name);
  return channels(format, format.lowest() == 0 ? fq::Symmetry::affine : fq::Symmetry::symmetric);
}

/// Adds a variant of each named format for each value of one field.
template <class Value>
void vary(Schemes& all, const std::vector<std::string>& names, Value fq::Scheme::*field,
          const std::map<std::string, Value>& values) {
  for (const std::string& name : names) {
    for (const auto& [variant, value] : values) {
      fq::Scheme scheme = usual_scheme(name);
      scheme.*field = value;
      all.emplace(name + "/" + variant, scheme);
    }
  }
}

inline void add_presets(Schemes& all) {
  using Rule = fq::ScaleRule;
  for (const auto& [name, rule] : {std::pair{"mx_floor", Rule::mx_floor},
                                   {"mx_ceil", Rule::mx_ceil},
                                   {"mx_rceil", Rule::mx_rceil},
                                   {"mx_even", Rule::mx_even}}) {
    all.emplace(std::string("mx:fp8/") + name, fq::mxfp8(rule));
    all.emplace(std::string("mx:fp6/") + name, fq::mxfp6(rule));
    all.emplace(std::string("mx:fp4/") + name, fq::mxfp4(rule));
    all.emplace(std::string("mx:int8/") + name, fq::mxint8(rule));
  }
  all.emplace("nvfp4/preset", fq::nvfp4());
}

/// Each convention of two integer formats again, with three other roundings.
inline void add_rounded_conventions(Schemes& all) {
  for (const auto& [name, scheme] : Schemes(all)) {
    if (scheme.convention == fq::Convention::onnx || name.rfind("int:", 0) != 0) continue;
    for (const auto& [suffix, rounding] : {std::pair{"+half_away", fq::Rounding::half_away},
                                           {"+half_up", fq::Rounding::half_up},
                                           {"+stochastic", fq::Rounding::stochastic}}) {
      all.emplace(name + suffix, scheme).first->second.rounding = rounding;
    }
  }
}

/// Every format, and every value of every other field on a format of each kind.
inline Schemes all_schemes() {
  using fq::Convention;
  using fq::Rounding;
  Schemes all;
  for (const auto& [name, format] : formats()) {
    all.emplace(name + "/symmetric", channels(format, fq::Symmetry::symmetric));
    if (format.kind() == fq::FormatKind::integer || name == "float:e4m3fn") {
      all.emplace(name + "/affine", channels(format, fq::Symmetry::affine));
    }
  }
  const std::vector<std::string> kinds{"int:qint8", "int:quint4", "float:e4m3fn", "codebook:nf4"};
  vary(all, kinds, &fq::Scheme::granularity,
       {{"per_tensor", fq::per_tensor()},
        {"per_middle_axis", fq::per_channel(1)},
        {"per_last_axis", fq::per_channel(-1)},
        {"per_token", fq::per_token()},
        {"per_group", fq::per_group(-1, 16)},
        {"per_block", fq::per_block({2, 32})}});
  vary(all, kinds, &fq::Scheme::rounding,
       {{"half_away", Rounding::half_away},
        {"half_up", Rounding::half_up},
        {"floor", Rounding::floor},
        {"ceil", Rounding::ceil},
        {"toward_zero", Rounding::toward_zero},
        {"stochastic", Rounding::stochastic}});
  vary(all, kinds, &fq::Scheme::scale_rule,
       {{"half_range", fq::ScaleRule::half_range}, {"power_of_two", fq::ScaleRule::power_of_two}});
  vary(all, {"int:qint8", "int:quint4", "float:e4m3fn"}, &fq::Scheme::convention,
       {{"pytorch", Convention::pytorch},
        {"pytorch_float_zero_point", Convention::pytorch_float_zero_point},
        {"megengine", Convention::megengine},
        {"megengine_lsq", Convention::megengine_lsq},
        {"megengine_tqt", Convention::megengine_tqt},
        {"mqbench_dsq", Convention::mqbench_dsq},
        {"paddle", Convention::paddle},
        {"tensorflow", Convention::tensorflow}});
  add_rounded_conventions(all);
  add_presets(all);
  return all;
}

/// For what takes long.
inline Schemes few_schemes() {
  const Schemes all = all_schemes();
  Schemes few;
  for (const char* name :
       {"int:qint8/per_tensor", "int:quint4/affine", "int:qint8/stochastic",
        "float:e4m3fn/symmetric", "codebook:nf4/per_tensor", "mx:fp4/mx_floor", "nvfp4/preset"}) {
    few.emplace(name, all.at(name));
  }
  return few;
}

inline fq::Options with_noise() {
  fq::Options options;
  options.noise = fq::Noise{7, 3, 11};
  return options;
}

inline std::int64_t groups_of(const fq::Scheme& scheme, const fq::Shape& shape = kShape) {
  return fq::grid_shape(scheme.granularity, shape).elements();
}

/// `size` times each of the factors in turn, kept within the normal floats.
inline Floats around(double size, std::int64_t count) {
  Floats values;
  for (std::int64_t i = 0; i < count; ++i) {
    const double factor = kScaleFactors.at(i % kScaleFactors.size());
    values.push_back(static_cast<float>(std::clamp(size, 0x1p-120, 0x1p126) * factor));
  }
  return values;
}

/// A power of two with which so many steps clip the largest values of a sample.
inline double step_for(double magnitude, double steps) {
  return std::ldexp(1.0, std::clamp(std::ilogb(magnitude / steps * 6), -120, 126));
}

inline fq::QParams given_qparams(const fq::Scheme& scheme, double magnitude,
                                 const fq::Shape& shape = kShape, float zero_point_fraction = 0) {
  const fq::Format& format = scheme.format;
  const std::int64_t groups = groups_of(scheme, shape);
  const double step = step_for(magnitude, format.highest() - format.lowest());
  const bool is_free =
      scheme.scale_rule == fq::ScaleRule::fit || scheme.scale_rule == fq::ScaleRule::half_range;
  const bool is_nvfp4 = scheme.scale_rule == fq::ScaleRule::nvfp4;
  Floats scale = around(step, groups);
  Floats zero_point;
  for (std::int64_t i = 0; i < groups; ++i) {
    if (!is_free) scale[i] = std::ldexp(is_nvfp4 ? 1.25F : static_cast<float>(step), -(i % 2 == 1));
    if (scheme.symmetry != fq::Symmetry::affine) continue;
    const double middle = std::ceil((format.lowest() + format.highest()) / 2);
    zero_point.push_back(static_cast<float>(middle - (i % 2 == 1)) + zero_point_fraction);
  }
  return {scheme, scale, zero_point, is_nvfp4 ? around(step, 1)[0] : 1};
}

}  // namespace probe
