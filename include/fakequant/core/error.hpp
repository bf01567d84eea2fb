// How bad arguments and misuse of state are reported.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "fakequant/core/config.hpp"

namespace fakequant {

/// Receives the message of an error in code built without exceptions. If it returns, we abort.
using ErrorHandler = void (*)(const char* message);

namespace detail {

inline std::atomic<ErrorHandler> error_handler{nullptr};

/// One piece of a message. It only points at its text, so that a check costs its caller little.
class Word {
 public:
  Word(const char* text) : text_(text) {}
  Word(const std::string& text) : text_(text.c_str()) {}
  Word(double real) : real_(real), is_real_(true) {}
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  Word(Integer whole) : whole_(static_cast<std::int64_t>(whole)) {}

  std::string str() const {
    if (text_ != nullptr) return text_;
    if (!is_real_) return std::to_string(whole_);
    char digits[32];
    std::snprintf(digits, sizeof digits, "%g", real_);
    return digits;
  }

 private:
  const char* text_ = nullptr;
  double real_ = 0;
  std::int64_t whole_ = 0;
  bool is_real_ = false;
};

using Words = std::initializer_list<Word>;

FAKEQUANT_NOINLINE inline std::string join(Words words) {
  std::string text;
  for (const Word& word : words) text += word.str();
  return text;
}

inline namespace FAKEQUANT_ABI {

template <class Error>
[[noreturn]] FAKEQUANT_NOINLINE void raise(const char* op, Words words) {
  const std::string message = join({op, ": ", join(words)});
#if FAKEQUANT_HAS_EXCEPTIONS
  throw Error(message);
#else
  if (const ErrorHandler handler = error_handler.load()) {
    handler(message.c_str());
  } else {
    std::fprintf(stderr, "%s\n", message.c_str());
  }
  std::abort();
#endif
}

/// Reports a bad argument of `op`.
[[noreturn]] inline void fail(const char* op, Words words) {
  raise<std::invalid_argument>(op, words);
}

/// Reports a call that the object's state does not allow.
[[noreturn]] inline void misuse(const char* op, Words words) { raise<std::logic_error>(op, words); }

}  // namespace FAKEQUANT_ABI
}  // namespace detail

/// Installs the handler for builds without exceptions, and returns the previous one.
inline ErrorHandler set_error_handler(ErrorHandler handler) {
  return detail::error_handler.exchange(handler);
}

}  // namespace fakequant
