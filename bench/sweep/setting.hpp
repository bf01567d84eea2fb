// What the sweep crosses its ops with.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <fakequant/fakequant.hpp>
#include <iterator>
#include <random>
#include <string>
#include <vector>

namespace sweep {

namespace fq = fakequant;

inline constexpr std::int64_t kSide = 1024;
inline constexpr std::int64_t kElements = kSide * kSide;

/// Where x lies, and where the other tensors do. None has more than twice `kElements` of memory.
struct Layout {
  const char* name;
  fq::Shape shape;
  fq::Shape strides;
  fq::Shape other_strides = strides;
};

inline const std::vector<Layout>& layouts() {
  static const std::vector<Layout> all{
      {"", {kSide, kSide}, {kSide, 1}},
      {"column-major", {kSide, kSide}, {1, kSide}},
      {"transposed", {kSide, kSide}, {kSide, 1}, {1, kSide}},
      {"padded", {kSide, kSide}, {kSide + 8, 1}},
      {"ragged", {1021, 1027}, {1027, 1}},
      {"filters", {342, 340, 3, 3}, {3060, 9, 3, 1}},
      {"channels-last", {16, 64, 32, 32}, {65536, 1, 2048, 64}},
      {"to-channels-last", {16, 64, 32, 32}, {65536, 1024, 32, 1}, {65536, 1, 2048, 64}},
      {"spaced", {kSide, kSide}, {2 * kSide, 2}}};
  return all;
}

enum Factor { kFormat, kGroups, kArithmetic, kElement, kLayout, kFactors };

/// The first value of each factor is the usual one. The first three factors are words of a scheme.
inline const std::vector<std::string>& values_of(int factor) {
  static const auto all = [] {
    std::array<std::vector<std::string>, kFactors> values{
        {{"",
          "uint8",
          "int4",
          "int2",
          "uint4 offset",
          "int16",
          "int32",
          "e4m3fn",
          "e5m2fnuz",
          "e2m1fn",
          "nf4",
          "mxfp4",
          "mxfp8",
          "nvfp4",
          "bitnet",
          "bitsandbytes:nf4",
          "gguf:q4_0",
          "gguf:q5_1",
          "gguf:q8_0",
          "gguf:q4_k",
          "gguf:q6_k",
          "gguf:iq4_nl",
          "onnxruntime:uint4",
          "compressed_tensors:int4"},
         {"", "channel", "column", "group:128", "group:32", "group:16", "per_group(0, 32)",
          "block:128x128"},
         {"", "half_away", "floor", "stochastic", "pytorch", "pytorch_float_zero_point",
          "megengine half_away", "megengine_lsq half_away", "megengine_tqt half_away",
          "mqbench_dsq", "paddle half_away", "tensorflow half_up"},
         {"", "half", "bfloat16", "double"},
         {}}};
    for (const Layout& layout : layouts()) values[kLayout].emplace_back(layout.name);
    return values;
  }();
  return all[factor];
}

/// One value of each factor.
struct Setting {
  std::array<std::size_t, kFactors> choices = {};

  const std::string& operator[](int factor) const { return values_of(factor)[choices[factor]]; }

  /// A bit for each factor that does not have its usual value.
  unsigned unusual() const {
    unsigned bits = 0;
    for (int factor = 0; factor < kFactors; ++factor) bits |= (choices[factor] != 0) << factor;
    return bits;
  }

  std::string words(int factors = kFactors) const {
    std::string text;
    for (int factor = 0; factor < factors; ++factor)
      text += choices[factor] != 0 ? " " + (*this)[factor] : "";
    return text;
  }

  fq::Scheme scheme() const {
    return fq::parse_scheme((choices[kFormat] == 0 ? "int8" : "") + words(kElement));
  }
};

/// The usual setting, each that differs from it in one factor, and so many that differ in two.
inline std::vector<Setting> settings(int crossed, unsigned seed) {
  std::vector<Setting> all(1);
  for (int factor = 0; factor < kFactors; ++factor) {
    for (std::size_t choice = 1; choice < values_of(factor).size(); ++choice)
      all.emplace_back().choices[factor] = choice;
  }
  std::vector<Setting> pairs;
  for (std::size_t i = 1; i < all.size(); ++i) {
    for (std::size_t j = 1; j < i && all[j].unusual() != all[i].unusual(); ++j) {
      Setting& both = pairs.emplace_back(all[i]);
      for (int factor = 0; factor < kFactors; ++factor)
        both.choices[factor] += all[j].choices[factor];
    }
  }
  std::sample(pairs.begin(), pairs.end(), std::back_inserter(all), crossed, std::mt19937(seed));
  return all;
}

}  // namespace sweep
