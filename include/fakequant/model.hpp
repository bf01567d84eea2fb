// fakequant.hpp, and what a whole model needs: a set of quantizers with its rules and diagnostics,
// and layers that compute as an integer runtime does.
#pragma once

#include "fakequant/fakequant.hpp"
#include "fakequant/ops/dampening.hpp"
#include "fakequant/quantizers/integer_average.hpp"
#include "fakequant/quantizers/integer_elementwise.hpp"
#include "fakequant/quantizers/integer_product.hpp"
#include "fakequant/quantizers/oscillation.hpp"
#include "fakequant/quantizers/quantizer_set.hpp"
#include "fakequant/quantizers/set_buffers.hpp"
