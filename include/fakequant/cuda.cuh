// The ops on a CUDA stream, for files that nvcc compiles. See docs/cuda.md.
#pragma once

#include "fakequant/cuda/ops.hpp"
#include "fakequant/cuda/stream.cuh"
