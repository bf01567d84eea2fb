// Compiler switches, and the namespace that keeps differently built files apart.
#pragma once

#include <cfloat>

// Where intermediate results are wider than their types, even a conversion need not round.
#if (defined(__GNUC__) && (defined(__i386__) || defined(__x86_64__)) && \
     !defined(__SSE2_MATH__)) ||                                        \
    FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2 || (FLT_EVAL_METHOD < 0 && !defined(__clang__))
#error \
    "fakequant cannot give its usual results with x87 or extended-precision arithmetic; on x86, compile with -msse2 -mfpmath=sse"
#endif
static_assert(sizeof(1.0) == sizeof(double),
              "fakequant cannot give its usual results with -fsingle-precision-constant");

#if defined(__CUDA_ARCH__)
#define FAKEQUANT_HOST_NOINLINE FAKEQUANT_INLINE
#else
#define FAKEQUANT_HOST_NOINLINE FAKEQUANT_NOINLINE
#endif

#if defined(__CUDACC__)
#define FAKEQUANT_HOST_DEVICE __host__ __device__
#else
#define FAKEQUANT_HOST_DEVICE
#endif

// A sanitizer makes long loops very slow to compile: clang spends minutes allocating their
// registers. So loops are then not unrolled, and the general ones are kept short.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define FAKEQUANT_SANITIZED true
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define FAKEQUANT_SANITIZED true
#endif
#endif
#if !defined(FAKEQUANT_SANITIZED)
#define FAKEQUANT_SANITIZED false
#endif

#if defined(__GNUC__)
#define FAKEQUANT_INLINE inline __attribute__((always_inline))
#define FAKEQUANT_NOINLINE __attribute__((noinline))
#define FAKEQUANT_COLD __attribute__((noinline, cold))
#define FAKEQUANT_INLINE_LAMBDA __attribute__((always_inline))
#else
#define FAKEQUANT_INLINE inline
#define FAKEQUANT_NOINLINE
#define FAKEQUANT_COLD
#define FAKEQUANT_INLINE_LAMBDA
#endif

// Code over a lane type. It has to be inlined: only its caller knows the instruction set.
#define FAKEQUANT_FORMULA FAKEQUANT_HOST_DEVICE FAKEQUANT_INLINE

// Before a short loop. An array stays in registers only if its loops are unrolled.
#if defined(__CUDA_ARCH__)
#define FAKEQUANT_UNROLLED _Pragma("unroll")
#define FAKEQUANT_ROLLED _Pragma("unroll 1")
#elif defined(__GNUC__) && !defined(__CUDACC__) && !FAKEQUANT_SANITIZED
#define FAKEQUANT_UNROLLED _Pragma("GCC unroll 8")
#define FAKEQUANT_ROLLED
#else
#define FAKEQUANT_UNROLLED
#define FAKEQUANT_ROLLED
#endif

// The assembler constraint of a float or a double, on the processors that we write assembly for.
#if defined(__GNUC__) && defined(__SSE2_MATH__) && !defined(__CUDA_ARCH__)
#define FAKEQUANT_FLOAT_REGISTER "+x"
#elif defined(__GNUC__) && defined(__aarch64__) && !defined(__CUDA_ARCH__)
#define FAKEQUANT_FLOAT_REGISTER "+w"
#endif

#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
#define FAKEQUANT_HAS_EXCEPTIONS 1
#else
#define FAKEQUANT_HAS_EXCEPTIONS 0
#endif

// Only for the name below. No result depends on it, since some flags define none of these macros.
#if defined(__FAST_MATH__) || defined(__RECIPROCAL_MATH__) || \
    (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#define FAKEQUANT_FAST_MATH 1
#else
#define FAKEQUANT_FAST_MATH 0
#endif

#if defined(__AVX512F__) && defined(__AVX512DQ__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define FAKEQUANT_AVX512_FLAGS
#define FAKEQUANT_BASELINE avx512
#elif defined(__AVX512F__)
#define FAKEQUANT_BASELINE avx512f
#elif defined(__AVX2__)
#define FAKEQUANT_BASELINE avx2
#elif defined(__AVX__)
#define FAKEQUANT_BASELINE avx
#elif defined(__SSE4_1__)
#define FAKEQUANT_BASELINE sse4
#elif defined(__ARM_FEATURE_SVE)
#define FAKEQUANT_BASELINE sve
#else
#define FAKEQUANT_BASELINE base
#endif

// compiled.cpp has a name of its own, so that a Debug build's copies never replace its own.
#if defined(FAKEQUANT_BUILDING)
#define FAKEQUANT_DIALECT library
#elif defined(__CUDACC__)
#define FAKEQUANT_DIALECT cuda
#else
#define FAKEQUANT_DIALECT cpp
#endif

// The linker keeps one copy of each inline function. Naming the build's flags in the symbol stops
// it from handing a file the copy that was compiled for another CPU or other arithmetic.
#define FAKEQUANT_JOIN_(a, b, c, d) abi_##a##_##b##_##c##d
#define FAKEQUANT_JOIN(a, b, c, d) FAKEQUANT_JOIN_(a, b, c, d)
#define FAKEQUANT_ABI                                                        \
  FAKEQUANT_JOIN(FAKEQUANT_BASELINE, FAKEQUANT_DIALECT, FAKEQUANT_FAST_MATH, \
                 FAKEQUANT_HAS_EXCEPTIONS)

// Public functions stand in an inline namespace of that name, and those of `detail` in this one.
namespace fakequant::detail {
namespace FAKEQUANT_ABI {}
using namespace FAKEQUANT_ABI;
}  // namespace fakequant::detail

// A function may carry the same name as a tag instead. Data types live outside the namespace, so
// that objects pass between such files, and those of their members that compute or fail are tagged.
#if defined(__GNUC__)
#define FAKEQUANT_QUOTE_(name) #name
#define FAKEQUANT_QUOTE(name) FAKEQUANT_QUOTE_(name)
#define FAKEQUANT_TAGGED __attribute__((abi_tag(FAKEQUANT_QUOTE(FAKEQUANT_ABI))))
#else
#define FAKEQUANT_TAGGED
#endif

// Makes a tagged function a template, so that only the files that call it compile it.
#define FAKEQUANT_LAZY    \
  template <class = void> \
  FAKEQUANT_TAGGED

// The boundary of compiled mode is a set of function templates. Each stands outside that
// namespace, is marked FAKEQUANT_BOUNDARY, and is followed by FAKEQUANT_PREBUILT. Then compiled.cpp
// builds it, and other files only refer to it, whatever their flags. In header-only mode it is an
// ordinary template. A function that needs no type is a template on `void`.
#if defined(FAKEQUANT_BUILDING)
#define FAKEQUANT_PREBUILT(...) template decltype(__VA_ARGS__) __VA_ARGS__
#elif defined(FAKEQUANT_COMPILED)
#define FAKEQUANT_PREBUILT(...) extern template decltype(__VA_ARGS__) __VA_ARGS__
#else
#define FAKEQUANT_PREBUILT(...) static_assert(true)
#endif
#define FAKEQUANT_PREBUILT_OP(name) /* NOLINTBEGIN(bugprone-macro-parentheses) */ \
  FAKEQUANT_PREBUILT(name<float>);                                                \
  FAKEQUANT_PREBUILT(name<double>) /* NOLINTEND(bugprone-macro-parentheses) */

// Whether this file builds the functions of the boundary, and so needs the kernels.
#if !defined(FAKEQUANT_COMPILED) || defined(FAKEQUANT_BUILDING)
#define FAKEQUANT_KERNELS
#endif

#if defined(FAKEQUANT_COMPILED)
#define FAKEQUANT_BOUNDARY FAKEQUANT_NOINLINE
#else
#define FAKEQUANT_BOUNDARY FAKEQUANT_TAGGED FAKEQUANT_NOINLINE
#endif
