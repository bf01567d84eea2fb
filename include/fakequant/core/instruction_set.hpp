// The instruction sets that kernels are written for, and which one they run on.
#pragma once

#include <atomic>
#include <string>

#include "fakequant/core/error.hpp"

#if defined(__GNUC__) && defined(__x86_64__) && !defined(__CUDA_ARCH__)
#define FAKEQUANT_AVX2
#elif defined(__GNUC__) && defined(__AARCH64EL__) && defined(__ARM_NEON) && !defined(__CUDACC__)
#define FAKEQUANT_NEON
#endif

namespace fakequant {

enum class InstructionSet { scalar, avx2, neon };

inline std::string to_string(InstructionSet set) {
  if (set == InstructionSet::avx2) return "avx2";
  return set == InstructionSet::neon ? "neon" : "scalar";
}

namespace detail {

inline std::atomic<bool> scalar_only{false};

FAKEQUANT_TAGGED inline InstructionSet best_instruction_set() {
#if defined(FAKEQUANT_AVX2)
  // Every CPU with these two has F16C, which older compilers cannot ask about.
  static const bool available =
      (__builtin_cpu_init(), __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
  return available ? InstructionSet::avx2 : InstructionSet::scalar;
#elif defined(FAKEQUANT_NEON)
  return InstructionSet::neon;
#else
  return InstructionSet::scalar;
#endif
}

FAKEQUANT_TAGGED FAKEQUANT_NOINLINE inline bool use_simd() {
  return best_instruction_set() != InstructionSet::scalar &&
         !scalar_only.load(std::memory_order_relaxed);
}

}  // namespace detail

/// The instruction set that the kernels run on. Results do not depend on it.
FAKEQUANT_TAGGED inline InstructionSet instruction_set() {
  return detail::use_simd() ? detail::best_instruction_set() : InstructionSet::scalar;
}

namespace experimental {

/// Makes the whole program use this instruction set: for tests and benchmarks.
FAKEQUANT_TAGGED inline void use_instruction_set(InstructionSet set) {
  if (set != InstructionSet::scalar && set != detail::best_instruction_set()) {
    detail::fail("use_instruction_set", {"this machine cannot run ", set});
  }
  detail::scalar_only = set == InstructionSet::scalar;
}

}  // namespace experimental
}  // namespace fakequant
