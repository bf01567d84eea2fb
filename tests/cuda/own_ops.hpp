// Defines those two of device.hpp, for the one file of each device that includes it.
#pragma once

#include "cuda/device.hpp"

namespace fakequant::test {

FAKEQUANT_CUDA_ESTIMATOR_OP(step, Step);

// NOLINTBEGIN(misc-definitions-in-headers)
void own_forward(const View<float>& x, const StepParams& params, const AnyOutput& y) {
  step(Session().queue(), x, params, y);
}

void own_backward(const AnyView& dy, const View<float>& x, const StepParams& params,
                  const StepGradientBuffers& gradients) {
  step_backward(Session().queue(), dy, x, params, gradients);
}
// NOLINTEND(misc-definitions-in-headers)

}  // namespace fakequant::test
