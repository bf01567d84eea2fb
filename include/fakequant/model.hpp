// fakequant.hpp, and what a whole model needs: a set of quantizers with its rules and diagnostics,
// and layers that compute as an integer runtime does.
#pragma once

#include "fakequant/fakequant.hpp"
#include "fakequant/integer/average.hpp"
#include "fakequant/integer/elementwise.hpp"
#include "fakequant/integer/product.hpp"
#include "fakequant/model/oscillation.hpp"
#include "fakequant/model/quantizer_set.hpp"
#include "fakequant/model/set_buffers.hpp"
#include "fakequant/ops/dampening.hpp"
