// How bad arguments and misuse of state are reported.
#pragma once

#include <atomic>
#include <cfenv>
#include <cinttypes>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "fakequant/core/environment.hpp"

namespace fakequant {

/// Receives the message of an error in code built without exceptions. If it returns, we abort.
using ErrorHandler = void (*)(const char* message);

namespace detail {

inline std::atomic<ErrorHandler> error_handler{nullptr};

/// Whether a file without exceptions installed that handler. If so, compiled.cpp must not throw.
inline std::atomic<bool> handler_replaces_exceptions{false};

/// While an ErrorSubject lives, what it puts before this thread's messages.
inline thread_local const char* error_subject = "";

/// One piece of a message. It is put into words only if the message is, so that a check costs its
/// caller little code.
class Word {
 public:
  Word(const char* text) : object_(text), write_(&write_text) {}
  Word(const std::string& text) : Word(text.c_str()) {}
  Word(double real) : real_(real), write_(&write_real) {}
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  Word(Integer whole) : whole_(static_cast<std::int64_t>(whole)), write_(&write_whole) {}
  template <class T, std::enable_if_t<!std::is_arithmetic_v<T>, int> = 0,
            class = decltype(to_string(std::declval<const T&>()))>
  Word(const T& object) : object_(&object), write_(&write_object<T>) {}

  void append_to(std::string& text) const { write_(*this, text); }

 private:
  static void write_text(const Word& word, std::string& text) {
    text += static_cast<const char*>(word.object_);
  }
  /// With as many digits as tell it from every other float, or double if it is not a float.
  static void write_real(const Word& word, std::string& text) {
    // The C library may follow the x87's rounding mode, which StandardFloats leaves alone.
    std::fenv_t saved;
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
    const double real = word.real_;
    const bool is_float = nearest_float(real) == real;
    char digits[32];
    for (int precision = 6; precision <= 17; ++precision) {
      std::snprintf(digits, sizeof digits, "%.*g", precision, real);
      const double read = std::strtod(digits, nullptr);
      if ((is_float ? nearest_float(read) : read) == real) break;
    }
    std::fesetenv(&saved);
    if (char* comma = std::strchr(digits, ',')) *comma = '.';  // whatever the locale
    text += digits;
  }
  static void write_whole(const Word& word, std::string& text) {
    char digits[32];
    std::snprintf(digits, sizeof digits, "%" PRId64, word.whole_);
    text += digits;
  }
  template <class T>
  FAKEQUANT_COLD static void write_object(const Word& word, std::string& text) {
    text += to_string(*static_cast<const T*>(word.object_));
  }

  union {
    const void* object_;
    double real_;
    std::int64_t whole_;
  };
  void (*write_)(const Word&, std::string&);
};

using Words = std::initializer_list<Word>;

FAKEQUANT_COLD inline void append(std::string& text, Words words) {
  for (const Word& word : words) word.append_to(text);
}

FAKEQUANT_COLD inline std::string join(Words words) {
  std::string text;
  append(text, words);
  return text;
}

// An enumeration has a table with one row for each of its values, and each row has a name.

struct NamedRow {
  const char* name;
};

template <class Enum, class Row, std::size_t Count>
constexpr bool has_row(Enum value, const Row (&/*rows*/)[Count]) {
  return static_cast<std::size_t>(value) < Count;
}

/// An unknown value gets the first row, so that it is harmless until a check refuses it.
template <class Enum, class Row, std::size_t Count>
constexpr const Row& row_of(Enum value, const Row (&rows)[Count]) {
  return rows[has_row(value, rows) ? static_cast<std::size_t>(value) : 0];
}

template <class Enum, class Rows>
FAKEQUANT_COLD std::string name_of(Enum value, const Rows& rows) {
  if (has_row(value, rows)) return join({row_of(value, rows).name});
  return join({"unknown(", static_cast<int>(value), ")"});
}

template <class Error>
[[noreturn]] FAKEQUANT_BOUNDARY FAKEQUANT_COLD void raise(const char* op, Words words) {
  const std::string message = join({error_subject, op, ": ", join(words)});
  const ErrorHandler handler = error_handler.load();
#if FAKEQUANT_HAS_EXCEPTIONS && defined(FAKEQUANT_BUILDING)
  if (handler == nullptr || !handler_replaces_exceptions) throw Error(message);
#elif FAKEQUANT_HAS_EXCEPTIONS
  throw Error(message);
#endif
  if (handler != nullptr) {
    handler(message.c_str());
  } else {
    std::fprintf(stderr, "%s\n", message.c_str());
  }
  std::abort();
}
FAKEQUANT_PREBUILT(raise<std::invalid_argument>);
FAKEQUANT_PREBUILT(raise<std::logic_error>);
FAKEQUANT_PREBUILT(raise<std::runtime_error>);

namespace FAKEQUANT_ABI {

/// Reports a bad argument of `op`.
[[noreturn]] inline void fail(const char* op, Words words) {
  raise<std::invalid_argument>(op, words);
}

/// Reports a call that the object's state does not allow.
[[noreturn]] inline void misuse(const char* op, Words words) { raise<std::logic_error>(op, words); }

}  // namespace FAKEQUANT_ABI
}  // namespace detail

/// Installs the handler for builds without exceptions, and returns the previous one.
FAKEQUANT_TAGGED inline ErrorHandler set_error_handler(ErrorHandler handler) {
  detail::handler_replaces_exceptions = FAKEQUANT_HAS_EXCEPTIONS == 0;
  return detail::error_handler.exchange(handler);
}

}  // namespace fakequant
