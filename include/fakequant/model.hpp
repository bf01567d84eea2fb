// fakequant.hpp, and what a whole model needs: a set of quantizers, its rules, and its diagnostics.
#pragma once

#include "fakequant/fakequant.hpp"
#include "fakequant/ops/dampening.hpp"
#include "fakequant/quantizers/oscillation.hpp"
#include "fakequant/quantizers/quantizer_set.hpp"
#include "fakequant/quantizers/set_buffers.hpp"
