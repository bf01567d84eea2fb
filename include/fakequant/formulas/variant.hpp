// The builds of a formula. Each leaves out more than the last, and all give the same bits.
#pragma once

#include "fakequant/core/scheme.hpp"

namespace fakequant::detail {

/// Takes any scheme.
struct General {
  static constexpr bool kCommon = false;
  static constexpr bool kPlain = false;
};

/// Leaves out codebooks, very wide formats and the rarer conventions.
struct Common {
  static constexpr bool kCommon = true;
  static constexpr bool kPlain = false;
};

/// Has no branch: one kind of format, rounding and convention, with no tensor scale, no STE mask,
/// no value that could overflow, and an output that is overwritten.
template <FormatKind Kind, Rounding Mode, Convention Order>
struct Plain {
  static constexpr bool kCommon = true;
  static constexpr bool kPlain = true;
  static constexpr FormatKind kKind = Kind;
  static constexpr Rounding kRounding = Mode;
  static constexpr Convention kConvention = Order;
};

template <Rounding Mode = Rounding::half_even, Convention Order = Convention::onnx>
using PlainInteger = Plain<FormatKind::integer, Mode, Order>;
using PlainFloat = Plain<FormatKind::floating, Rounding::half_even, Convention::onnx>;

template <class... Variants>
struct VariantList {};

}  // namespace fakequant::detail
