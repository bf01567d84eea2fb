// The element-wise parts of batch-norm folding.
#pragma once

#include "fakequant/formulas/formula.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// Parameter 0 is the channel's factor.
struct FoldForward : Formula {
  static constexpr int kParams = 1;

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(io.input(0) * io.param(0));
  }
};

/// Input 1 is the gradient of the folded weight, and sum 0 that of the factor.
struct FoldBackward : Formula {
  static constexpr int kInputs = 2;
  static constexpr int kParams = 1;
  static constexpr int kSums = 1;

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto gradient = io.input(1);
    io.term(0, gradient * io.input(0));
    io.output(gradient * io.param(0));
  }
};

/// The sums of the distance from parameter 0, and of its square.
struct Moments : Formula {
  static constexpr int kParams = 1;
  static constexpr int kSums = 2;

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto distance = io.input(0) - io.param(0);
    io.term(0, distance);
    io.term(1, distance * distance);
  }
};

/// The parameters are the mean, a slope and an offset.
struct MomentsBackward : Formula {
  static constexpr int kParams = 3;

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output((io.input(0) - io.param(0)) * io.param(1) + io.param(2));
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
