// The CUDA kernels of compiled mode, beside compiled.cpp. FAKEQUANT_CUDA_PART may name one of the
// lists of cuda/prebuilt.hpp, to build only that.
#undef FAKEQUANT_COMPILED
#define FAKEQUANT_COMPILED
#undef FAKEQUANT_CUDA_COMPILED

#include "fakequant/cuda.cuh"

#if !defined(FAKEQUANT_CUDA_PART)
#define FAKEQUANT_CUDA_PART FAKEQUANT_CUDA_PARTS
#endif
FAKEQUANT_CUDA_PART(template, fakequant::cuda::Stream);
