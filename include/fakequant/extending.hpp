// What a file needs to build a kernel of its own, in either mode. See docs/extending.md.
#pragma once

#include "fakequant/fakequant.hpp"
#include "fakequant/ops/call.hpp"

namespace fakequant::experimental {

using detail::ComputeOf, detail::EstimatorBase, detail::LearnedQuantizer;
using detail::fixed_zero_point, detail::least_scale;
using detail::Formula, detail::Group, detail::LevelFormula, detail::LevelMap;

}  // namespace fakequant::experimental
