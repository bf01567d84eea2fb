// Cutting text into words, matching a word with a pattern, and finding the names nearest to it.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "fakequant/core/environment.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Takes the next word off the text, in lower case. White space within brackets is dropped.
FAKEQUANT_LAZY std::string take_word(std::string_view& text) {
  std::string word;
  for (int depth = 0; !text.empty(); text.remove_prefix(1)) {
    const char letter = text.front();
    if (letter == ' ' || (letter >= '\t' && letter <= '\r')) {
      if (depth <= 0 && !word.empty()) break;
      continue;
    }
    depth += int{letter == '(' || letter == '[' || letter == '{'};
    depth -= int{letter == ')' || letter == ']' || letter == '}'};
    word += letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return word;
}

struct WordNumbers {
  std::vector<std::int64_t> wholes;
  std::vector<float> reals;
};

FAKEQUANT_LAZY bool take_number(std::string_view& text, bool real, WordNumbers& numbers) {
  const std::size_t length =
      std::min(text.find_first_not_of(real ? "+-.0123456789e" : "-0123456789"), text.size());
  const std::string digits(text.substr(0, length));
  text.remove_prefix(length);
  if (!real) {
    const char* end = digits.data() + length;
    const auto read = std::from_chars(digits.data(), end, numbers.wholes.emplace_back());
    return read.ec == std::errc() && read.ptr == end;
  }
  std::istringstream stream(digits);
  stream.imbue(std::locale::classic());
  double value = 0;
  stream >> value;
  numbers.reals.push_back(nearest_float(value));
  return !stream.fail() && stream.eof();
}

/// In a pattern, # is a whole number and % a real one. With a * and a separator after it, either is
/// a list of one or more.
FAKEQUANT_LAZY bool matches(std::string_view word, std::string_view pattern, WordNumbers& numbers) {
  numbers = {};
  const auto take = [&](char letter) {
    const bool found = !word.empty() && word.front() == letter;
    word.remove_prefix(found ? 1 : 0);
    return found;
  };
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] != '#' && pattern[i] != '%') {
      if (!take(pattern[i])) return false;
      continue;
    }
    const bool list = pattern.substr(i + 1, 1) == "*";
    do {
      if (!take_number(word, pattern[i] == '%', numbers)) return false;
    } while (list && take(pattern[i + 2]));
    i += list ? 2 : 0;
  }
  return word.empty();
}

/// How many letters must be added, dropped or changed to make `word` into `name`.
FAKEQUANT_LAZY std::size_t edit_distance(std::string_view word, std::string_view name) {
  std::vector<std::size_t> row(name.size() + 1);
  for (std::size_t j = 0; j < row.size(); ++j) row[j] = j;
  for (const char letter : word) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t changed = diagonal + (letter == name[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({changed, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

/// The names as a phrase: "a, b and c".
FAKEQUANT_LAZY std::string listed(const std::vector<const char*>& names) {
  std::string phrase;
  for (std::size_t i = 0; i < names.size(); ++i)
    phrase.append(i == 0 ? "" : i + 1 < names.size() ? ", " : " and ").append(names[i]);
  return phrase;
}

/// The three names nearest to the word, as a phrase. What a name has before a colon may be left
/// out, which counts as half a letter.
FAKEQUANT_LAZY std::string nearest_names(std::string_view word,
                                         const std::vector<const char*>& names) {
  std::vector<std::size_t> distances;
  for (const std::string_view name : names) {
    const std::string_view tail = name.substr(name.find(':') + 1);
    distances.push_back(std::min(2 * edit_distance(word, name), 2 * edit_distance(word, tail) + 1));
  }
  std::vector<const char*> chosen(3);
  for (const char*& name : chosen) {
    const auto nearest = std::min_element(distances.begin(), distances.end());
    name = names[static_cast<std::size_t>(nearest - distances.begin())];
    *nearest = SIZE_MAX;
  }
  return listed(chosen);
}

/// A user's text as it can stand in a message: short, and with no control characters.
FAKEQUANT_LAZY std::string shown(std::string_view text, std::size_t longest = 100) {
  std::string kept;
  for (const char letter : text.substr(0, longest))
    kept += letter >= ' ' && letter <= '~' ? letter : '?';
  return text.size() > longest ? kept + "..." : kept;
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
