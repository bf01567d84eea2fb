// Saying which layer, rule or file an error is about, in messages from code that does not know.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "fakequant/core/error.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// A name on one line, with a question mark for each control character.
inline std::string printable(std::string_view name) {
  std::string text(name);
  for (char& letter : text) {
    if (static_cast<unsigned char>(letter) < ' ' || letter == '\x7F') letter = '?';
  }
  return text;
}

/// While it lives, this thread's messages start with the text, which must outlive it. Null leaves
/// them as they are.
class ErrorSubject {
 public:
  explicit ErrorSubject(const char* text)
      : outer_(std::exchange(error_subject, text != nullptr ? text : error_subject)) {}
  ErrorSubject(const ErrorSubject&) = delete;
  ErrorSubject& operator=(const ErrorSubject&) = delete;
  ~ErrorSubject() { error_subject = outer_; }

 private:
  const char* outer_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
