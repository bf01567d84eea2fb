// The vector registers of the target, if it has some that we use. FAKEQUANT_SIMD is then defined,
// as the attribute of the functions that use them.
#pragma once

#include "fakequant/core/instruction_set.hpp"

#if defined(FAKEQUANT_AVX2)
#include "fakequant/simd/avx2.hpp"
#elif defined(FAKEQUANT_NEON)
#include "fakequant/simd/neon.hpp"
#endif
