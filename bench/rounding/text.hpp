// Users' names as text that no terminal, spreadsheet or browser acts on, and numbers as text.
#pragma once

#include <cctype>
#include <cstddef>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace rounding {

template <class... Values>
std::string printed(const char* format, Values... values) {
  std::string text(static_cast<std::size_t>(std::snprintf(nullptr, 0, format, values...)), '\0');
  std::snprintf(text.data(), text.size() + 1, format, values...);
  return text;
}

inline std::string joined(const std::vector<std::string>& words, const char* separator) {
  std::string text;
  for (std::size_t i = 0; i < words.size(); ++i) text += (i == 0 ? "" : separator) + words[i];
  return text;
}

inline bool starts_with(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

inline bool ends_with(std::string_view text, std::string_view end) {
  return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}

inline std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

/// The length of the character that begins valid UTF-8 `text` if it must not be shown, else 0:
/// controls, line separators, changes of direction, and the two that XML forbids.
inline std::size_t unprintable_length(std::string_view text) {
  const auto within = [&](std::string_view first, std::string_view last) {
    const std::string_view start = text.substr(0, last.size());
    return start >= first && start <= last;
  };
  if (within({"\0", 1}, "\x1f") || text[0] == '\x7f') return 1;
  if (within("\xc2\x80", "\xc2\x9f")) return 2;
  const bool redirects =
      within("\xe2\x80\xa8", "\xe2\x80\xae") || within("\xe2\x81\xa6", "\xe2\x81\xa9");
  return redirects || within("\xef\xbf\xbe", "\xef\xbf\xbf") ? 3 : 0;
}

/// Valid UTF-8 on one line. Invalid bytes become U+FFFD, and unprintable characters \xNN.
inline std::string plain_text(const std::string& text) {
  using nlohmann::json;
  const auto valid = json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace))
                         .get<std::string>();
  std::string result;
  for (std::string_view rest = valid; !rest.empty();) {
    const std::size_t length = unprintable_length(rest);
    for (const unsigned char byte : rest.substr(0, length)) result += printed("\\x%02x", byte);
    if (length == 0) result += rest[0];
    rest.remove_prefix(length == 0 ? 1 : length);
  }
  return result;
}

/// At most `characters` characters of valid UTF-8, and an ellipsis if there were more.
inline std::string shortened(const std::string& text, std::size_t characters) {
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool starts_character = (text[i] & 0xC0) != 0x80;
    if (starts_character && characters-- == 0) return text.substr(0, i) + "...";
  }
  return text;
}

inline std::string xml_text(const std::string& text) {
  std::string result;
  for (const char c : plain_text(text)) {
    const bool markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    result += markup ? printed("&#%d;", c) : std::string(1, c);
  }
  return result;
}

/// A quoted field. An apostrophe goes before what a spreadsheet would take for a formula.
inline std::string csv_text(const std::string& text) {
  const std::string plain = plain_text(text);
  const std::size_t start = plain.find_first_not_of(' ');
  const bool formula = start != std::string::npos && plain.find_first_of("=+-@") == start;
  std::string result = formula ? "\"'" : "\"";
  for (const char c : plain) result.append(c == '"' ? 2 : 1, c);
  return result + '"';
}

}  // namespace rounding
