// From the names on the command line to the schemes that are compared.
#pragma once

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "fakequant/core/scheme.hpp"
#include "rounding/log.hpp"
#include "rounding/settings.hpp"
#include "rounding/tensor.hpp"

namespace rounding {

struct Candidate {
  std::string format;
  std::string granularity;
  fq::Scheme scheme;
};

/// The numbers in `name`, if it is `pattern` with a number for each #.
inline std::optional<std::vector<int>> numbers_in(const std::string& name,
                                                  const std::string& pattern) {
  std::vector<int> numbers;
  const char* at = name.data();
  const char* const end = at + name.size();
  for (const char expected : pattern) {
    if (expected == '#') {
      const auto [next, error] = std::from_chars(at, end, numbers.emplace_back());
      if (error != std::errc()) return std::nullopt;
      at = next;
    } else if (at == end || *at++ != expected) {
      return std::nullopt;
    }
  }
  if (at != end) return std::nullopt;
  return numbers;
}

inline std::map<std::string, fq::Scheme> named_formats() {
  using fq::ScaleRule;
  std::map<std::string, fq::Scheme> formats{
      {"e2m1fn", fq::symmetric(fq::float4_e2m1fn)},
      {"e2m3fn", fq::symmetric(fq::float6_e2m3fn)},
      {"e3m2fn", fq::symmetric(fq::float6_e3m2fn)},
      {"e4m3fn", fq::symmetric(fq::float8_e4m3fn)},
      {"e4m3fnuz", fq::symmetric(fq::float8_e4m3fnuz)},
      {"e5m2fnuz", fq::symmetric(fq::float8_e5m2fnuz)},
      {"nf4", fq::symmetric(fq::nf4)},
      {"nvfp4", fq::nvfp4()},
  };
  const std::map<std::string, ScaleRule> rules{{"", ScaleRule::mx_floor},
                                               {":floor", ScaleRule::mx_floor},
                                               {":ceil", ScaleRule::mx_ceil},
                                               {":rceil", ScaleRule::mx_rceil},
                                               {":even", ScaleRule::mx_even}};
  for (const auto& [suffix, rule] : rules) {
    formats["mxfp8" + suffix] = fq::mxfp8(rule);
    formats["mxfp8_e5m2" + suffix] = fq::mx(fq::float8_e5m2, rule);
    formats["mxfp6" + suffix] = fq::mxfp6(rule);
    formats["mxfp6_e3m2" + suffix] = fq::mx(fq::float6_e3m2fn, rule);
    formats["mxfp4" + suffix] = fq::mxfp4(rule);
    formats["mxint8" + suffix] = fq::mxint8(rule);
  }
  return formats;
}

inline fq::Scheme affine_format(int bits) {
  const fq::IntFormat format = fq::quint(bits);
  if (fq::detail::is_wide(format)) {
    throw std::invalid_argument(
        "a zero point cannot be fitted beyond 24 bits, since a float does not hold it; use uint24, "
        "or int" +
        std::to_string(bits));
  }
  return fq::affine(format);
}

/// A scheme that is per tensor, unless the format comes with blocks of its own.
inline fq::Scheme parse_format(const std::string& name) {
  const std::map<std::string, fq::Scheme> named = named_formats();
  if (const auto found = named.find(name); found != named.end()) return found->second;
  if (const auto bits = numbers_in(name, "int#")) return fq::symmetric(fq::qint(bits->at(0)));
  if (const auto bits = numbers_in(name, "uint#")) return affine_format(bits->at(0));
  if (const auto bits = numbers_in(name, "e#m#")) {
    return fq::symmetric(fq::FloatFormat{bits->at(0), bits->at(1), fq::FloatSpecials::ieee});
  }
  if (const auto bits = numbers_in(name, "e#m#finite")) {
    return fq::symmetric(fq::FloatFormat{bits->at(0), bits->at(1)});
  }
  throw std::invalid_argument("unknown format; --help lists them");
}

inline fq::Granularity parse_granularity(const std::string& name) {
  if (name == "tensor") return fq::per_tensor();
  if (name == "channel") return fq::per_channel(0);
  if (name == "column") return fq::per_channel(1);
  if (name == "token") return fq::per_token();
  if (const auto size = numbers_in(name, "group:#")) return fq::per_group(-1, size->at(0));
  if (const auto size = numbers_in(name, "block:#x#")) return fq::per_block(*size);
  throw std::invalid_argument("unknown granularity; --help lists them");
}

inline std::vector<fq::Rounding> parse_rounding(const std::string& name) {
  std::vector<fq::Rounding> modes;
  for (int value = 0; value <= static_cast<int>(fq::Rounding::stochastic); ++value) {
    const auto mode = static_cast<fq::Rounding>(value);
    if (name == "all" || name == fq::to_string(mode)) modes.push_back(mode);
  }
  if (modes.empty()) throw std::invalid_argument("unknown rounding mode; --help lists them");
  return modes;
}

/// Parses each name, and says in an error which one it was.
template <class Parse>
auto parse_each(const char* flag, const std::vector<std::string>& names, Parse parse) {
  std::vector<std::pair<std::string, decltype(parse(names[0]))>> parsed;
  for (const std::string& name : names) {
    try {
      parsed.emplace_back(name, parse(name));
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument(fq::detail::join({flag, " ", name, ": ", error.what()}));
    }
  }
  return parsed;
}

inline std::vector<Candidate> formats_by_granularity(const Settings& settings, Log& log) {
  const auto granularities = parse_each("--granularity", settings.granularities, parse_granularity);
  std::vector<Candidate> candidates;
  std::vector<std::string> with_own_blocks;
  for (auto [format, scheme] : parse_each("--format", settings.formats, parse_format)) {
    if (scheme.granularity != fq::per_tensor()) {
      candidates.push_back(
          {format, "group:" + std::to_string(scheme.granularity.block[0]), scheme});
      with_own_blocks.push_back(format);
      continue;
    }
    for (const auto& [name, granularity] : granularities) {
      scheme.granularity = granularity;
      candidates.push_back({format, name, scheme});
    }
  }
  if (!with_own_blocks.empty() && settings.granularities != Settings().granularities) {
    log.note("--granularity is skipped for formats that fix their own groups: " +
             joined(with_own_blocks, ", "));
  }
  return candidates;
}

/// Every format with every granularity and rounding mode, once, in the order given.
inline std::vector<Candidate> make_candidates(const Settings& settings, Log& log) {
  std::vector<fq::Rounding> modes;
  for (const auto& [name, named] : parse_each("--rounding", settings.roundings, parse_rounding)) {
    modes.insert(modes.end(), named.begin(), named.end());
  }
  std::vector<Candidate> candidates;
  for (Candidate candidate : formats_by_granularity(settings, log)) {
    for (const fq::Rounding mode : modes) {
      candidate.scheme.rounding = mode;
      const auto same = [&](const Candidate& other) { return other.scheme == candidate.scheme; };
      if (std::none_of(candidates.begin(), candidates.end(), same)) candidates.push_back(candidate);
    }
  }
  return candidates;
}

}  // namespace rounding
