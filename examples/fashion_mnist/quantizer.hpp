// The network's quantizers, and how Adam learns their parameters.
#pragma once

#include <fakequant/model.hpp>

#include "adam.hpp"

namespace fashion {

namespace fq = fakequant;

enum class Method { ste, lsq, dsq };

/// Signed and symmetric, with a scale for each output channel.
fq::AnyQuantizer weight_quantizer(Method method, int bits);

/// Unsigned, with one scale.
fq::AnyQuantizer activation_quantizer(Method method, int bits);

Parameter for_adam(const fq::Parameter& parameter);

}  // namespace fashion
