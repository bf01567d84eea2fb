// From the names on the command line to the schemes that are compared.
#pragma once

#include <algorithm>
#include <cstddef>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "fakequant/algorithms/search.hpp"
#include "fakequant/scheme/parse.hpp"
#include "rounding/log.hpp"
#include "rounding/settings.hpp"
#include "rounding/tensor.hpp"

namespace rounding {

struct Candidate {
  std::string format;
  std::string granularity;
  fq::Scheme scheme;
  bool is_searched = false;

  fq::QParams fit(const fq::View<const float>& x) const {
    return is_searched ? fq::search_qparams(x, scheme) : fq::dynamic_qparams(x, scheme);
  }
};

/// A list is cut at every comma, so this joins the pieces of a name such as int[-8,7] again.
inline std::vector<std::string> whole_names(const std::vector<std::string>& pieces) {
  std::vector<std::string> names;
  std::ptrdiff_t open = 0;
  for (const std::string& piece : pieces) {
    (open > 0 ? names.back() += ',' : names.emplace_back()) += piece;
    for (const char bracket : {'(', '[', '{'})
      open += std::count(piece.begin(), piece.end(), bracket);
    for (const char bracket : {')', ']', '}'})
      open -= std::count(piece.begin(), piece.end(), bracket);
  }
  return names;
}

/// A scheme that is per tensor, unless the format comes with groups of its own.
inline fq::Scheme parse_format(const std::string& name) {
  fq::Scheme scheme = fq::parse_scheme(name);
  if (scheme.symmetry == fq::Symmetry::affine && fq::detail::is_wide(scheme.format.codes())) {
    throw std::invalid_argument(
        "a zero point cannot be fitted beyond 24 bits, since a float does not hold it; use uint24, "
        "or int" +
        std::to_string(scheme.format.bits()));
  }
  if (scheme.rounding != fq::Rounding::half_even)
    throw std::invalid_argument("the rounding mode goes in --rounding");
  return scheme;
}

inline fq::Granularity parse_granularity(const std::string& name) {
  const fq::Scheme scheme = fq::parse_scheme("int8 " + name);
  if (name.empty() || scheme != fq::symmetric(fq::qint8, scheme.granularity))
    throw std::invalid_argument("unknown granularity; --help lists them");
  return scheme.granularity;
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
  for (const std::string& name : whole_names(names)) {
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
      const fq::Granularity& own = scheme.granularity;
      const bool along_rows = own.kind == fq::GranularityKind::group && own.axis == -1;
      candidates.push_back(
          {format, along_rows ? "group:" + std::to_string(own.block[0]) : to_string(own), scheme});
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
  const auto add_each_mode = [&](Candidate candidate) {
    for (const fq::Rounding mode : modes) {
      candidate.scheme.rounding = mode;
      const auto same = [&](const Candidate& other) {
        return other.scheme == candidate.scheme && other.is_searched == candidate.is_searched;
      };
      if (std::none_of(candidates.begin(), candidates.end(), same)) candidates.push_back(candidate);
    }
  };
  for (const Candidate& plain : formats_by_granularity(settings, log)) {
    add_each_mode(plain);
    if (settings.search)
      add_each_mode({plain.format + " searched", plain.granularity, plain.scheme, true});
  }
  return candidates;
}

}  // namespace rounding
