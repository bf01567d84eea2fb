// Paddle's fake-quantization ops. Its "scale" is the clipping threshold, not the step, and its
// quantize-only ops write their levels as floats.
#pragma once

#include "fakequant/compat/paddle/abs_max.hpp"
#include "fakequant/compat/paddle/linear.hpp"
#include "fakequant/compat/paddle/running.hpp"
