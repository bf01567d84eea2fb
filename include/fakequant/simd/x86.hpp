// The instructions that AVX2 and AVX-512 spell alike, as macros for their two headers. Those define
// FAKEQUANT_REGISTER, which starts a function, and FAKEQUANT_VECTOR, the constraint of a register.
//
// This is assembly, not intrinsics: compilers fuse, reorder and approximate even those, and
// <immintrin.h> takes longer to parse than the rest of the library.
#pragma once

// Given the choice of a memory operand, clang always takes it.
#if defined(__clang__)
#define FAKEQUANT_SOURCE FAKEQUANT_VECTOR
#else
#define FAKEQUANT_SOURCE FAKEQUANT_VECTOR "m"
#endif
#define FAKEQUANT_RESULT "=" FAKEQUANT_VECTOR
#define FAKEQUANT_UPDATED "+" FAKEQUANT_VECTOR

// Each instruction is spelled for both assembler dialects: {AT&T|Intel}.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FAKEQUANT_X86_UNARY(Result, name, Source, instruction)                                \
  FAKEQUANT_REGISTER Result name(Source a) noexcept {                                         \
    Result result;                                                                            \
    __asm__(instruction " {%1, %0|%0, %1}" : FAKEQUANT_RESULT(result) : FAKEQUANT_VECTOR(a)); \
    return result;                                                                            \
  }

#define FAKEQUANT_X86_UNARY_WITH(Result, name, instruction, constant)   \
  FAKEQUANT_REGISTER Result name(Type a) noexcept {                     \
    Result result;                                                      \
    __asm__(instruction " {$" constant ", %1, %0|%0, %1, " constant "}" \
            : FAKEQUANT_RESULT(result)                                  \
            : FAKEQUANT_VECTOR(a));                                     \
    return result;                                                      \
  }

#define FAKEQUANT_X86_BINARY(name, instruction)           \
  FAKEQUANT_REGISTER Type name(Type a, Type b) noexcept { \
    Type result;                                          \
    __asm__(instruction " {%2, %1, %0|%0, %1, %2}"        \
            : FAKEQUANT_RESULT(result)                    \
            : FAKEQUANT_VECTOR(a), FAKEQUANT_SOURCE(b));  \
    return result;                                        \
  }

#define FAKEQUANT_X86_BINARY_WITH(name, instruction, constant)                  \
  FAKEQUANT_REGISTER Type name(Type a, Type b) noexcept {                       \
    Type result;                                                                \
    __asm__(instruction " {$" constant ", %2, %1, %0|%0, %1, %2, " constant "}" \
            : FAKEQUANT_RESULT(result)                                          \
            : FAKEQUANT_VECTOR(a), FAKEQUANT_VECTOR(b));                        \
    return result;                                                              \
  }

// What floats and doubles share. `Bits` is a vector of unsigned integers of the same size.
#define FAKEQUANT_X86_ARITHMETIC(Element, round, suffix, mantissa_bits)               \
  FAKEQUANT_X86_BINARY(add, "vadd" suffix)                                            \
  FAKEQUANT_X86_BINARY(subtract, "vsub" suffix)                                       \
  FAKEQUANT_X86_BINARY(multiply, "vmul" suffix)                                       \
  FAKEQUANT_X86_BINARY(divide, "vdiv" suffix)                                         \
  FAKEQUANT_X86_BINARY(min, "vmin" suffix)                                            \
  FAKEQUANT_X86_BINARY(max, "vmax" suffix)                                            \
  FAKEQUANT_X86_BINARY(bit_and, "vand" suffix)                                        \
  FAKEQUANT_X86_BINARY(bit_or, "vor" suffix)                                          \
  FAKEQUANT_X86_UNARY_WITH(Type, round_half_even, round suffix, "8")                  \
  FAKEQUANT_X86_UNARY_WITH(Type, floor, round suffix, "9")                            \
  FAKEQUANT_X86_UNARY_WITH(Type, ceil, round suffix, "10")                            \
  FAKEQUANT_X86_UNARY_WITH(Type, trunc, round suffix, "11")                           \
  FAKEQUANT_X86_UNARY_WITH(Type, swap_quarters, "vpermilps", "0x4E")                  \
  FAKEQUANT_REGISTER Type fma(Type a, Type b, Type c) noexcept {                      \
    __asm__("vfmadd213" suffix " {%2, %1, %0|%0, %1, %2}"                             \
            : FAKEQUANT_UPDATED(a)                                                    \
            : FAKEQUANT_VECTOR(b), FAKEQUANT_SOURCE(c));                              \
    return a;                                                                         \
  }                                                                                   \
  FAKEQUANT_REGISTER Type add_product(Type sum, Type a, Type b) noexcept {            \
    __asm__("vfmadd231" suffix " {%2, %1, %0|%0, %1, %2}"                             \
            : FAKEQUANT_UPDATED(sum)                                                  \
            : FAKEQUANT_VECTOR(a), FAKEQUANT_SOURCE(b));                              \
    return sum;                                                                       \
  }                                                                                   \
  template <bool Highest>                                                             \
  FAKEQUANT_REGISTER Type extreme(Type a, Type b) noexcept {                          \
    return Highest ? max(a, b) : min(a, b);                                           \
  }                                                                                   \
  FAKEQUANT_REGISTER Bits bits(Type a) noexcept { return reinterpret_cast<Bits>(a); } \
  FAKEQUANT_REGISTER Type real(Bits a) noexcept { return reinterpret_cast<Type>(a); } \
  /* The fence keeps a constant such as -0 or NaN from being simplified. */           \
  FAKEQUANT_REGISTER Type from_bits(BitsOf<Element> pattern) noexcept {               \
    Type value = real(Bits{} + pattern);                                              \
    __asm__("" : FAKEQUANT_UPDATED(value));                                           \
    return value;                                                                     \
  }                                                                                   \
  FAKEQUANT_REGISTER Type load(const Element* from) noexcept {                        \
    return *reinterpret_cast<const Unaligned*>(from);                                 \
  }                                                                                   \
  FAKEQUANT_REGISTER void store(Element* to, Type a) noexcept {                       \
    *reinterpret_cast<Unaligned*>(to) = a;                                            \
  }                                                                                   \
  FAKEQUANT_REGISTER Type bit_subtract(Type a, Type b) noexcept {                     \
    return real(bits(a) - bits(b));                                                   \
  }                                                                                   \
  FAKEQUANT_REGISTER Type shift_to_exponent(Type a) noexcept {                        \
    return real(bits(a) << mantissa_bits);                                            \
  }                                                                                   \
  FAKEQUANT_REGISTER Type shift_from_exponent(Type a) noexcept {                      \
    return real(bits(a) >> mantissa_bits);                                            \
  }
// NOLINTEND(bugprone-macro-parentheses)
