// What the file built for AVX2 offers to the one built for any x86-64.
#pragma once

#include <fakequant/fakequant.hpp>
#include <vector>

#include "own_estimator.hpp"

namespace avx2 {

using Floats = std::vector<float>;
using Op = void (*)(const Floats&, const fakequant::AnyQParams&, const fakequant::AnyOutput&,
                    const fakequant::Options&);

/// This file's copy of `fake_quant`.
Op fake_quant();

fakequant::MinMaxObserver observed(const fakequant::Scheme& scheme, const Floats& x);

/// Keeps the first observer, so that this file frees what the other allocated.
fakequant::QParams merged(fakequant::MinMaxObserver first, const fakequant::MinMaxObserver& second);

/// The backward of a forward that the other file ran, with dy = x.
Floats backward(StepQuantizer& quantizer, const Floats& x, const fakequant::Context& context);

}  // namespace avx2
