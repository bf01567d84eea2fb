// The ops on a CUDA stream. See docs/cuda.md.
#pragma once

// nvcc only warns of a call from a kernel to a function that is not a FAKEQUANT_FORMULA.
#if defined(__NVCC__)
#pragma nv_diag_error 20011, 20014
#endif

#include "fakequant/cuda/prebuilt.hpp"
#include "fakequant/cuda/stream.cuh"

#if defined(FAKEQUANT_CUDA_COMPILED)
FAKEQUANT_CUDA_PARTS(extern template, fakequant::cuda::Stream);
#endif
