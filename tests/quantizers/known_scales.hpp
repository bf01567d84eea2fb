// Tensors whose scales are exact, and the scale that a quantizer gives one.
#pragma once

#include <fakequant/model.hpp>

#include "support/harness.hpp"

namespace fakequant::test {

inline const Scheme kNibbles = affine(quint4);  // a range of [0, 15 s] has the scale s

inline Floats up_to(float scale) { return {0, 15 * scale}; }

inline float scale_used(AnyQuantizer& quantizer, const Floats& x) {
  Context context;
  quantizer.forward(x, context);
  return context.quantized() ? context.qparams().scale()[0] : 0;
}

}  // namespace fakequant::test
