#pragma once

#include "fakequant/fakequant.hpp"
#include "fakequant/quantizers/integer_average.hpp"
#include "fakequant/quantizers/integer_elementwise.hpp"
#include "fakequant/quantizers/integer_product.hpp"
