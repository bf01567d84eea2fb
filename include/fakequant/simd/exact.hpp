// Single operations on a float or a double, as IEEE 754 defines them, under any compiler flags.
//
// Compilers have flags that fuse, regroup and approximate arithmetic, flush subnormals, or assume
// that NaNs and signed zeros do not exist, and no macro announces them all. So each operation here
// is always hidden from the optimizer. `min` and `max` give `b` unless `a` is strictly beyond it,
// and a comparison with NaN is false.
#pragma once

#include <cmath>
#include <type_traits>

#include "fakequant/core/bits.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {
namespace exact {

// NOLINTBEGIN(bugprone-macro-parentheses)
#if defined(__CUDA_ARCH__)

/// Under -ftz=true, which --use_fast_math implies, CUDA's own functions flush subnormals. Assembly
/// does not, but the compiler then repeats whatever is the same for all of a thread's values.
extern "C" __device__ int __nvvm_reflect(const char*);  // NOLINT(bugprone-reserved-identifier)
__device__ FAKEQUANT_INLINE bool flushes() noexcept { return __nvvm_reflect("__CUDA_FTZ") != 0; }

// An instruction that names its rounding is never fused.
#define FAKEQUANT_UNARY(name, op, T, reg, own) \
  FAKEQUANT_FORMULA T name(T a) noexcept {     \
    if (!flushes()) return own(a);             \
    asm(op " %0, %1;" : "=" reg(a) : reg(a));  \
    return a;                                  \
  }
#define FAKEQUANT_ARITHMETIC(name, op, T, reg, own)       \
  FAKEQUANT_FORMULA T name(T a, T b) noexcept {           \
    if (!flushes()) return own(a, b);                     \
    asm(op " %0, %1, %2;" : "=" reg(a) : reg(a), reg(b)); \
    return a;                                             \
  }
#define FAKEQUANT_COMPARISON(name, op, T, reg, sign)                                           \
  FAKEQUANT_FORMULA bool name(T a, T b) noexcept {                                             \
    if (!flushes()) return a sign b;                                                           \
    unsigned holds;                                                                            \
    asm("{\n.reg .pred %%holds;\nsetp." op " %%holds, %1, %2;\nselp.u32 %0, 1, 0, %%holds;\n}" \
        : "=r"(holds)                                                                          \
        : reg(a), reg(b));                                                                     \
    return holds != 0;                                                                         \
  }
#define FAKEQUANT_OPERATIONS(T, type, reg, letter)                                \
  FAKEQUANT_ARITHMETIC(add, "add.rn." type, T, reg, __##letter##add_rn)           \
  FAKEQUANT_ARITHMETIC(subtract, "sub.rn." type, T, reg, __##letter##sub_rn)      \
  FAKEQUANT_ARITHMETIC(multiply, "mul.rn." type, T, reg, __##letter##mul_rn)      \
  FAKEQUANT_ARITHMETIC(divide, "div.rn." type, T, reg, __##letter##div_rn)        \
  FAKEQUANT_ARITHMETIC(lesser, "min." type, T, reg, ::fmin)                       \
  FAKEQUANT_ARITHMETIC(greater, "max." type, T, reg, ::fmax)                      \
  FAKEQUANT_COMPARISON(less, "lt." type, T, reg, <)                               \
  FAKEQUANT_COMPARISON(less_equal, "le." type, T, reg, <=)                        \
  FAKEQUANT_COMPARISON(equal, "eq." type, T, reg, ==)                             \
  FAKEQUANT_UNARY(round_half_even, "cvt.rni." type "." type, T, reg, ::rint)      \
  FAKEQUANT_UNARY(floor, "cvt.rmi." type "." type, T, reg, ::floor)               \
  FAKEQUANT_UNARY(ceil, "cvt.rpi." type "." type, T, reg, ::ceil)                 \
  FAKEQUANT_UNARY(trunc, "cvt.rzi." type "." type, T, reg, ::trunc)               \
  FAKEQUANT_UNARY(magnitude, "abs." type, T, reg, ::fabs)                         \
  FAKEQUANT_FORMULA T fma(T a, T b, T c) noexcept {                               \
    asm("fma.rn." type " %0, %1, %2, %3;" : "=" reg(a) : reg(a), reg(b), reg(c)); \
    return a;                                                                     \
  }

FAKEQUANT_OPERATIONS(float, "f32", "f", f)
FAKEQUANT_OPERATIONS(double, "f64", "d", d)
#undef FAKEQUANT_UNARY

#elif defined(FAKEQUANT_FLOAT_REGISTER)

// The compiler writes these instructions itself, so that they match the encoding of vector code
// around them. It knows nothing of the operands, and cannot look through the result.
#define FAKEQUANT_ARITHMETIC(name, op, T)                                   \
  FAKEQUANT_FORMULA T name(T a, T b) noexcept {                             \
    __asm__("" : FAKEQUANT_FLOAT_REGISTER(a), FAKEQUANT_FLOAT_REGISTER(b)); \
    return fenced(a op b);                                                  \
  }

#if defined(__aarch64__)
#define FAKEQUANT_INSTRUCTION(op, size) \
  __asm__(op " %" size "0, %" size "1, %" size "2" : "=w"(a) : "w"(a), "w"(b))
#elif defined(__AVX__)
#define FAKEQUANT_INSTRUCTION(op, size) \
  __asm__("v" op "s" size " {%2, %1, %0|%0, %1, %2}" : "=x"(a) : "x"(a), "x"(b))
#else
#define FAKEQUANT_INSTRUCTION(op, size) __asm__(op "s" size " {%1, %0|%0, %1}" : "+x"(a) : "x"(b))
#endif

#define FAKEQUANT_BINARY(name, op, T, size)     \
  FAKEQUANT_FORMULA T name(T a, T b) noexcept { \
    FAKEQUANT_INSTRUCTION(op, size);            \
    return a;                                   \
  }
#define FAKEQUANT_COMPARISON(name, op, T, size, first, second) \
  FAKEQUANT_FORMULA bool name(T first, T second) noexcept {    \
    FAKEQUANT_INSTRUCTION(op, size);                           \
    return bits_of(a) != 0;                                    \
  }

#if defined(__aarch64__)
#define FAKEQUANT_MACHINE_OPERATIONS(T, size)              \
  FAKEQUANT_BINARY(divide, "fdiv", T, size)                \
  FAKEQUANT_COMPARISON(less, "fcmgt", T, size, b, a)       \
  FAKEQUANT_COMPARISON(less_equal, "fcmge", T, size, b, a) \
  FAKEQUANT_COMPARISON(equal, "fcmeq", T, size, a, b)
#else
#define FAKEQUANT_MACHINE_OPERATIONS(T, size)              \
  FAKEQUANT_BINARY(divide, "div", T, size)                 \
  FAKEQUANT_BINARY(min, "min", T, size)                    \
  FAKEQUANT_BINARY(max, "max", T, size)                    \
  FAKEQUANT_COMPARISON(less, "cmplt", T, size, a, b)       \
  FAKEQUANT_COMPARISON(less_equal, "cmple", T, size, a, b) \
  FAKEQUANT_COMPARISON(equal, "cmpeq", T, size, a, b)
#endif

#define FAKEQUANT_OPERATIONS(T, size)  \
  FAKEQUANT_ARITHMETIC(add, +, T)      \
  FAKEQUANT_ARITHMETIC(subtract, -, T) \
  FAKEQUANT_ARITHMETIC(multiply, *, T) \
  FAKEQUANT_MACHINE_OPERATIONS(T, size)

FAKEQUANT_OPERATIONS(float, "s")
FAKEQUANT_OPERATIONS(double, "d")

#undef FAKEQUANT_MACHINE_OPERATIONS
#undef FAKEQUANT_BINARY
#undef FAKEQUANT_INSTRUCTION

#else

// Any other compiler or processor: each operand and each result goes through memory.
#define FAKEQUANT_ARITHMETIC(name, op, T) \
  FAKEQUANT_FORMULA T name(T a, T b) noexcept { return fenced(fenced(a) op fenced(b)); }
#define FAKEQUANT_COMPARISON(name, op, T)                                  \
  FAKEQUANT_FORMULA bool name(T a, T b) noexcept {                         \
    return !is_nan_value(a) && !is_nan_value(b) && fenced(a) op fenced(b); \
  }
#define FAKEQUANT_OPERATIONS(T)           \
  FAKEQUANT_ARITHMETIC(add, +, T)         \
  FAKEQUANT_ARITHMETIC(subtract, -, T)    \
  FAKEQUANT_ARITHMETIC(multiply, *, T)    \
  FAKEQUANT_ARITHMETIC(divide, /, T)      \
  FAKEQUANT_COMPARISON(less, <, T)        \
  FAKEQUANT_COMPARISON(less_equal, <=, T) \
  FAKEQUANT_COMPARISON(equal, ==, T)

FAKEQUANT_OPERATIONS(float)
FAKEQUANT_OPERATIONS(double)

#endif
// NOLINTEND(bugprone-macro-parentheses)

#undef FAKEQUANT_OPERATIONS
#undef FAKEQUANT_COMPARISON
#undef FAKEQUANT_ARITHMETIC

// These templates serve wherever the section above has no function of the same name.

template <class T>
FAKEQUANT_FORMULA T min(T a, T b) noexcept {
  return less(a, b) ? a : b;
}

template <class T>
FAKEQUANT_FORMULA T max(T a, T b) noexcept {
  return less(b, a) ? a : b;
}

/// These two give `b` if `a` is NaN, and either one of two zeros. `b` is not NaN.
template <class T>
FAKEQUANT_FORMULA T lesser(T a, T b) noexcept {
  return min(a, b);
}

template <class T>
FAKEQUANT_FORMULA T greater(T a, T b) noexcept {
  return max(a, b);
}

/// A compiler that saw the call might split it into a product and a sum. That goes for the inline
/// overload for float too, so these are the C library's functions.
template <class T>
T fma(T a, T b, T c) noexcept {
  T (*volatile fused)(T, T, T) = nullptr;
  if constexpr (std::is_same_v<T, float>) {
    fused = std::fmaf;
  } else {
    fused = std::fma;
  }
  return fused(a, b, c);
}

/// A compiler that saw the call might approximate it.
inline double square_root(double a) noexcept {
  double (*const volatile root)(double) = std::sqrt;
  return root(a);
}

/// The nearest value of the type `To`, which is float or double.
template <class To, class From>
FAKEQUANT_FORMULA To convert(From value) noexcept {
  if constexpr (std::is_same_v<To, From> || std::is_integral_v<From>) {
    return static_cast<To>(value);
  } else {
#if defined(__CUDA_ARCH__)
    To converted;
    if constexpr (std::is_same_v<To, float>) {
      asm("cvt.rn.f32.f64 %0, %1;" : "=f"(converted) : "d"(value));
    } else {
      asm("cvt.f64.f32 %0, %1;" : "=d"(converted) : "f"(value));
    }
    return converted;
#else
    // Without the fence, a round trip through float could be left out.
    return sizeof(To) < sizeof(From) ? fenced(static_cast<To>(value)) : static_cast<To>(value);
#endif
  }
}

}  // namespace exact
}  // namespace fakequant::detail::FAKEQUANT_ABI
