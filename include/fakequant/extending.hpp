// What a file needs to build a kernel of its own, in either mode. See docs/extending.md.
#pragma once

#include "fakequant/fakequant.hpp"
#include "fakequant/ops/call.hpp"

namespace fakequant::experimental {

using detail::EstimatorBase, detail::EstimatorNames, detail::Learned, detail::LearnedQuantizer;
using detail::Formula, detail::LevelFormula, detail::LevelMap;
using detail::Group, detail::GroupSums, detail::Number, detail::Start;

}  // namespace fakequant::experimental
