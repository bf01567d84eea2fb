// MQBench's DSQ and PACT under its own names and defaults, in fakequant::compat::mqbench.
#pragma once

#include "fakequant/compat/mqbench/dsq.hpp"
#include "fakequant/compat/mqbench/observers.hpp"
#include "fakequant/compat/mqbench/pact.hpp"
