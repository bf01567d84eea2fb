// PyTorch's quantization under its own names and defaults, in fakequant::compat::pytorch.
#pragma once

#include "fakequant/compat/pytorch/fake_quantize.hpp"
#include "fakequant/compat/pytorch/functional.hpp"
#include "fakequant/compat/pytorch/fused.hpp"
#include "fakequant/compat/pytorch/histogram.hpp"
#include "fakequant/compat/pytorch/observers.hpp"
#include "fakequant/compat/pytorch/ops.hpp"
