// Everything that needs only Eigen, but for the frameworks' own names under compat/.
#pragma once

#include "fakequant/observers/min_max.hpp"
#include "fakequant/observers/moving_average.hpp"
#include "fakequant/ops/bias.hpp"
#include "fakequant/ops/dsq.hpp"
#include "fakequant/ops/dynamic.hpp"
#include "fakequant/ops/estimator.hpp"
#include "fakequant/ops/fake_quant.hpp"
#include "fakequant/ops/lsq.hpp"
#include "fakequant/ops/pack.hpp"
#include "fakequant/ops/pact.hpp"
#include "fakequant/ops/quantize.hpp"
#include "fakequant/ops/tqt.hpp"
#include "fakequant/quantizers/fake_quantize.hpp"
#include "fakequant/quantizers/functional.hpp"
#include "fakequant/quantizers/learned.hpp"
#include "fakequant/quantizers/qfunctional.hpp"
