// The floating-point modes that frameworks leave their threads in.
#pragma once

#include <cfenv>
#include <cstdint>

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace fakequant::test {

/// While it lives, the thread flushes subnormals to zero and rounds in this direction.
class UnusualFloats {
 public:
  explicit UnusualFloats(int rounding = FE_UPWARD) {
    std::fegetenv(&saved_);
    std::fesetround(rounding);
#if defined(__SSE2__)
    _mm_setcsr(_mm_getcsr() | 0x8040);
#elif defined(__aarch64__)
    std::uint64_t mode = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    __asm__ volatile("msr fpcr, %0" : : "r"(mode | 1 << 24));
#endif
  }
  ~UnusualFloats() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace fakequant::test
