// The floating-point mode of the running thread.
#pragma once

#include <cstdint>

#include "fakequant/core/config.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// While it lives, the thread keeps subnormals and rounds to nearest. Some frameworks turn on
/// flush-to-zero in their threads, and so does linking with -Ofast.
class StandardFloats {
 public:
  StandardFloats() noexcept : saved_(read()) {
    if ((saved_ & kUnusual) != 0) write(saved_ & ~kUnusual);
  }
  ~StandardFloats() {
    if ((saved_ & kUnusual) != 0) write(saved_);
  }
  StandardFloats(const StandardFloats&) = delete;
  StandardFloats& operator=(const StandardFloats&) = delete;

 private:
#if defined(__GNUC__) && defined(__SSE2__)
  using Mode = std::uint32_t;
  static constexpr Mode kUnusual = 0xE040;  // flush to zero, rounding, denormals are zero
  static Mode read() noexcept {
    Mode mode = 0;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode;
  }
  static void write(Mode mode) noexcept { __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#elif defined(__GNUC__) && defined(__aarch64__)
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
#else
  using Mode = std::uint32_t;
  static constexpr Mode kUnusual = 0;
  static Mode read() noexcept { return 0; }
  static void write(Mode /*mode*/) noexcept {}
#endif

  Mode saved_;
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
