// The one name of today's `experimental` that the guard uses. Follow it here if it changes.
#pragma once

#include <fakequant/fakequant.hpp>

namespace fakequant::shim {

using experimental::use_instruction_set;

}  // namespace fakequant::shim
