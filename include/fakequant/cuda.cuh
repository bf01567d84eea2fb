// The ops on a CUDA stream, for files that nvcc compiles. See docs/cuda.md.
#pragma once

#include "fakequant/cuda/stream.cuh"
#include "fakequant/ops/cuda.hpp"
