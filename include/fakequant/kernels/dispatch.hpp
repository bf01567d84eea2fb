// Choosing the instruction set, at run time.
#pragma once

#include <atomic>

#include "fakequant/core/error.hpp"
#include "fakequant/core/instruction_set.hpp"
#include "fakequant/simd/pack.hpp"
#include "fakequant/simd/scalar.hpp"

namespace fakequant {
namespace detail {

inline std::atomic<bool> scalar_only{false};

inline namespace FAKEQUANT_ABI {

FAKEQUANT_NOINLINE inline InstructionSet best_instruction_set() {
#if defined(FAKEQUANT_SIMD)
  static const bool available = cpu_has_simd();
  if (available) return kSimdSet;
#endif
  return InstructionSet::scalar;
}

inline bool use_simd() {
  return best_instruction_set() != InstructionSet::scalar &&
         !scalar_only.load(std::memory_order_relaxed);
}

#if !defined(FAKEQUANT_SIMD)
using SimdIsa = ScalarIsa;
#endif

template <class... Arguments>
using Entry = void (*)(Arguments...) noexcept;

/// `Body::run<Isa>`, for the instruction set in use.
template <class Body, class... Arguments>
Entry<Arguments...> entry() {
  if (use_simd()) return &SimdIsa::enter<Body, Arguments...>;
  return &ScalarIsa::enter<Body, Arguments...>;
}

}  // namespace FAKEQUANT_ABI
}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// The instruction set that the kernels run on. Results do not depend on it.
inline InstructionSet instruction_set() {
  return detail::use_simd() ? detail::best_instruction_set() : InstructionSet::scalar;
}

}  // namespace FAKEQUANT_ABI

namespace experimental {
inline namespace FAKEQUANT_ABI {

/// Makes the whole program use this instruction set: for tests and benchmarks.
inline void use_instruction_set(InstructionSet set) {
  if (set != InstructionSet::scalar && set != detail::best_instruction_set()) {
    detail::fail("use_instruction_set", {"this machine cannot run ", to_string(set)});
  }
  detail::scalar_only = set == InstructionSet::scalar;
}

}  // namespace FAKEQUANT_ABI
}  // namespace experimental
}  // namespace fakequant
