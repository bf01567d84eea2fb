// The vector registers of the target, if it has some that we use. FAKEQUANT_SIMD is then defined,
// as the attribute of the functions that use them.
#pragma once

#if defined(__GNUC__) && defined(__x86_64__) && !defined(__CUDA_ARCH__)
#include "fakequant/simd/avx2.hpp"
#elif defined(__GNUC__) && defined(__AARCH64EL__) && defined(__ARM_NEON) && !defined(__CUDACC__)
#include "fakequant/simd/neon.hpp"
#endif
