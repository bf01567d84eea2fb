// The element-wise parts of batch-norm folding.
#pragma once

#include "fakequant/formulas/formula.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

struct FoldForward : Formula {
  enum Param { kFactor, kParams };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(kY, io.input(kX) * io.param(kFactor));
  }
};

struct FoldBackward : Formula {
  enum Input { kWeight, kFoldedGradient, kInputs };
  enum Param { kFactor, kParams };
  enum Output { kWeightGradient, kOutputs };
  enum Sum { kFactorGradient, kSums };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto gradient = io.input(kFoldedGradient);
    io.add(kFactorGradient, gradient * io.input(kWeight));
    io.output(kWeightGradient, gradient * io.param(kFactor));
  }
};

struct Moments : Formula {
  enum Param { kCentre, kParams };
  enum Output { kOutputs };
  enum Sum { kDistances, kSquares, kSums };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto distance = io.input(kX) - io.param(kCentre);
    io.add(kDistances, distance);
    io.add(kSquares, distance * distance);
  }
};

struct MomentsBackward : Formula {
  enum Param { kMean, kSlope, kOffset, kParams };
  enum Output { kDx, kOutputs };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(kDx, (io.input(kX) - io.param(kMean)) * io.param(kSlope) + io.param(kOffset));
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
