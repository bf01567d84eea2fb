// The floating-point mode of the running thread.
#pragma once

#include <cfenv>
#include <cstdint>

#include "fakequant/core/config.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// While it lives, the thread keeps subnormals and rounds to nearest. Some frameworks turn on
/// flush-to-zero in their threads, and so does linking with -Ofast.
class StandardFloats {
 public:
  StandardFloats(const StandardFloats&) = delete;
  StandardFloats& operator=(const StandardFloats&) = delete;

#if defined(__GNUC__) && (defined(__x86_64__) || defined(__aarch64__))
  StandardFloats() noexcept : saved_(read()) {
    if ((saved_ & kUnusual) != 0) write(saved_ & ~kUnusual);
  }
  ~StandardFloats() {
    if ((saved_ & kUnusual) != 0) write(saved_);
  }

 private:
#if defined(__x86_64__)
  using Mode = std::uint32_t;
  static constexpr Mode kUnusual = 0xE040;  // flush to zero, rounding, denormals are zero
  static Mode read() noexcept {
    Mode mode = 0;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode;
  }
  static void write(Mode mode) noexcept { __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#else
  using Mode = std::uint64_t;
  static constexpr Mode kUnusual = 0x1C00000;  // flush to zero, rounding
  static Mode read() noexcept {
    Mode mode = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(Mode mode) noexcept {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
  }
#endif

  Mode saved_;
#else
  StandardFloats() noexcept {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloats() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

/// The float nearest to a number that a caller gave, whatever the thread's mode.
template <class Number>
float nearest_float(Number number) noexcept {
  const StandardFloats floats;
  // Volatile, so that the conversion stays between the two changes of mode.
  const volatile Number given = number;
  const volatile auto nearest = static_cast<float>(given);
  return nearest;
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
