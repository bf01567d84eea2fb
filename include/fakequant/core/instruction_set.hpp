// The instruction sets that kernels are written for, and which one they run on.
#pragma once

#include <atomic>
#include <string>

#include "fakequant/core/error.hpp"

// On x86-64 compiled.cpp builds its loops for both vector sets. Any other file builds them for one:
// AVX-512 if its flags allow that, and else AVX2. A checking build may save the time with
// FAKEQUANT_NO_AVX512.
#if defined(__GNUC__) && defined(__x86_64__) && !defined(__CUDA_ARCH__)
#define FAKEQUANT_AVX2
#if (defined(FAKEQUANT_BUILDING) || defined(FAKEQUANT_AVX512_FLAGS)) && \
    !defined(FAKEQUANT_NO_AVX512)
#define FAKEQUANT_AVX512
#endif
#elif defined(__GNUC__) && defined(__AARCH64EL__) && defined(__ARM_NEON) && !defined(__CUDACC__)
#define FAKEQUANT_NEON
#endif

namespace fakequant {

enum class InstructionSet { scalar, avx2, neon, avx512 };

inline std::string to_string(InstructionSet set) {
  constexpr const char* kNames[] = {"scalar", "avx2", "neon", "avx512"};
  return kNames[static_cast<int>(set)];
}

namespace detail {

/// The last set, in the order above, that kernels may use.
inline std::atomic<InstructionSet> widest_allowed{InstructionSet::avx512};

/// Whether the library's kernels, as this file sees them, were built for the set, and this machine
/// has it.
FAKEQUANT_TAGGED inline bool can_run(InstructionSet set) {
#if defined(FAKEQUANT_AVX2) && defined(FAKEQUANT_AVX512) && !defined(FAKEQUANT_COMPILED)
  if (set == InstructionSet::avx512) return true;
#elif defined(FAKEQUANT_AVX2)
  // Every CPU with these two has F16C, which older compilers cannot ask about.
  static const bool has_avx2 =
      (__builtin_cpu_init(), __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
  if (set == InstructionSet::avx2) return has_avx2;
#if defined(FAKEQUANT_COMPILED) && !defined(FAKEQUANT_NO_AVX512)
  if (set == InstructionSet::avx512) {
    return has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  }
#endif
#elif defined(FAKEQUANT_NEON)
  if (set == InstructionSet::neon) return true;
#endif
  return set == InstructionSet::scalar;
}

}  // namespace detail

/// The instruction set that the kernels run on. Results do not depend on it.
FAKEQUANT_TAGGED FAKEQUANT_NOINLINE inline InstructionSet instruction_set() {
  const InstructionSet widest = detail::widest_allowed.load(std::memory_order_relaxed);
  if (widest == InstructionSet::scalar) return widest;
  if (detail::can_run(widest)) return widest;
  for (const auto set : {InstructionSet::avx2, InstructionSet::neon, InstructionSet::avx512}) {
    if (detail::can_run(set)) return set;
  }
  return InstructionSet::scalar;
}

namespace detail {

FAKEQUANT_TAGGED FAKEQUANT_NOINLINE inline bool use_simd() {
  using Set = InstructionSet;
  return widest_allowed.load(std::memory_order_relaxed) != Set::scalar &&
         (can_run(Set::avx2) || can_run(Set::neon) || can_run(Set::avx512));
}

}  // namespace detail

namespace experimental {

/// Makes the whole program use this instruction set: for tests and benchmarks.
FAKEQUANT_TAGGED inline void use_instruction_set(InstructionSet set) {
  if (!detail::can_run(set))
    detail::fail("use_instruction_set", {"this machine cannot run ", set, " in this build"});
  detail::widest_allowed = set;
}

}  // namespace experimental
}  // namespace fakequant
