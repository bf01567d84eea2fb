// The vector lane types of this build.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "fakequant/core/bits.hpp"
#include "fakequant/core/instruction_set.hpp"

// Each of these defines FAKEQUANT_SIMD, as the attribute of the functions that use its registers.
#if defined(FAKEQUANT_AVX2)
#include "fakequant/simd/avx2.hpp"
#elif defined(FAKEQUANT_NEON)
#include "fakequant/simd/neon.hpp"
#endif
#if defined(FAKEQUANT_AVX512)
#include "fakequant/simd/avx512.hpp"
#endif

#if defined(FAKEQUANT_SIMD)

namespace fakequant::detail::FAKEQUANT_ABI {

/// A pack has this base so that calls on it find the functions of this namespace, as on one lane.
struct VectorLanes {};

namespace simd {
#define FAKEQUANT_TARGET FAKEQUANT_SIMD
#include "fakequant/simd/pack_body.hpp"
#undef FAKEQUANT_TARGET
}  // namespace simd

/// AVX2 or NEON. Every loop can run on it.
using SimdIsa = simd::Isa;

#if defined(FAKEQUANT_AVX512)
namespace avx512 {
#define FAKEQUANT_TARGET FAKEQUANT_WIDE
#include "fakequant/simd/pack_body.hpp"  // NOLINT(readability-duplicate-include)
#undef FAKEQUANT_TARGET
}  // namespace avx512
#endif

}  // namespace fakequant::detail::FAKEQUANT_ABI

#endif
