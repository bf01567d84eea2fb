// Matching a name with a pattern, as Python's fnmatchcase does.
#pragma once

#include <cstddef>
#include <string_view>

#include "fakequant/core/config.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Takes one UTF-8 character off the text. Characters compare by their bytes as their numbers do.
inline std::string_view take_character(std::string_view& text) {
  std::size_t length = 1;
  while (length < text.size() && (static_cast<unsigned char>(text[length]) & 0xC0U) == 0x80U)
    ++length;
  const std::string_view character = text.substr(0, length);
  text.remove_prefix(length);
  return character;
}

/// Takes a character, a ? or a [set] off the pattern, and tells whether it stands for this one.
inline bool take_match(std::string_view& pattern, std::string_view character) {
  const std::string_view first = take_character(pattern);
  const bool negated = pattern.substr(0, 1) == "!";
  // A set's first character may be a ]. A [ that is never closed stands for itself.
  const std::size_t end = first == "[" ? pattern.find(']', negated ? 2 : 1) : pattern.npos;
  if (end == pattern.npos) return first == "?" || first == character;
  std::string_view set = pattern.substr(0, end).substr(negated ? 1 : 0);
  pattern.remove_prefix(end + 1);
  while (!set.empty()) {
    const std::string_view low = take_character(set);
    const bool range = set.size() > 1 && set.front() == '-';
    set.remove_prefix(range ? 1 : 0);
    const std::string_view high = range ? take_character(set) : low;
    if (low <= character && character <= high) return !negated;
  }
  return negated;
}

/// A * stands for any text, dots included. Only the latest * is ever tried again, so the time is at
/// most the product of the lengths.
inline bool glob_matches(std::string_view pattern, std::string_view name) {
  bool starred = false;
  std::string_view after_star;
  std::string_view unstarred;  // what that star has not taken of the name
  while (!name.empty()) {
    if (pattern.substr(0, 1) == "*") {
      starred = true;
      after_star = pattern = pattern.substr(1);
      unstarred = name;
    } else if (pattern.empty() || !take_match(pattern, take_character(name))) {
      if (!starred) return false;
      take_character(unstarred);
      pattern = after_star;
      name = unstarred;
    }
  }
  return pattern.find_first_not_of('*') == pattern.npos;
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
