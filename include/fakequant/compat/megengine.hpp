// MegEngine's quantization utilities. Parameters are broadcast against the tensor, as in NumPy;
// every op divides by the step and sends ties away from zero.
#pragma once

#include "fakequant/compat/megengine/fake_quant.hpp"
#include "fakequant/compat/megengine/learned.hpp"
#include "fakequant/compat/megengine/qparams.hpp"
