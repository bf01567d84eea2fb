#include <utility>

#include "mixed_march.hpp"

namespace avx2 {

Op fake_quant() { return fakequant::fake_quant<Floats>; }

fakequant::MinMaxObserver observed(const fakequant::Scheme& scheme, const Floats& x) {
  fakequant::MinMaxObserver observer(scheme);
  observer.observe(x);
  return observer;
}

fakequant::QParams merged(fakequant::MinMaxObserver first,
                          const fakequant::MinMaxObserver& second) {
  fakequant::MinMaxObserver sum = std::move(first);
  sum.merge(second);
  return sum.qparams();
}

Floats backward(StepQuantizer& quantizer, const Floats& x, const fakequant::Context& context) {
  return quantizer.backward(x, x, context);
}

}  // namespace avx2
