// Choosing the instruction set, at run time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fakequant/core/instruction_set.hpp"
#include "fakequant/simd/pack.hpp"
#include "fakequant/simd/scalar.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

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

/// Calls `use(isa)` with the widest vector set in use, if `use_simd()`.
template <class Use>
FAKEQUANT_INLINE auto with_widest(const Use& use) {
#if defined(FAKEQUANT_AVX512) && defined(FAKEQUANT_BUILDING)
  if (instruction_set() != InstructionSet::avx512) return use(SimdIsa());
#endif
#if defined(FAKEQUANT_AVX512)
  return use(avx512::Isa());
#else
  return use(SimdIsa());
#endif
}

/// `entry` for a loop over T that also takes 16 floats as one register. Doubles, and loops that
/// gain nothing from AVX-512, are not worth compiling for it.
template <class T, class Body, class... Arguments>
Entry<Arguments...> wide_entry() {
  if constexpr (!std::is_same_v<T, float>) {
    return entry<Body, Arguments...>();
  } else {
    if (!use_simd()) return &ScalarIsa::enter<Body, Arguments...>;
    return with_widest([](auto isa) -> Entry<Arguments...> {
      return &decltype(isa)::template enter<Body, Arguments...>;
    });
  }
}

template <class T>
struct LaneLoop {
  template <class Isa, class Body>
  FAKEQUANT_FORMULA static void run(const Body* shared, std::int64_t begin,
                                    std::int64_t end) noexcept {
    using V = typename Isa::template Lanes<T, 16>;
    const Body body = *shared;
    for (std::int64_t i = begin; i < end; i += V::kWidth) body(V(0), i);
  }
};

/// Calls `body(zeros, i)` for each place i in arrays of `count` values at which lanes of T start.
/// The zeros have the type of those lanes. Mark a lambda with FAKEQUANT_INLINE_LAMBDA.
template <class T, class Body>
void for_lanes(std::int64_t count, const Body& body) {
  const std::int64_t whole = count >= 16 && use_simd() ? count - count % 16 : 0;
  if (whole > 0) SimdIsa::enter<LaneLoop<T>>(&body, std::int64_t{0}, whole);
  ScalarIsa::enter<LaneLoop<T>>(&body, whole, count);
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
