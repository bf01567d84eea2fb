// Which bin of a histogram a value is in.
#pragma once

#include <cfloat>
#include <cstdint>

#include "fakequant/formulas/formula.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

// The output of a binning formula is not a number. Its bits are those of an integer: one more than
// the index of the value's count, or 0 for a value that is not counted.

/// Adding a small whole number of either sign to this float adds the same number to its bits.
template <class T>
FAKEQUANT_FORMULA T signed_carrier() noexcept {
  return 3 * power_of_two<T>(FloatLayout<T>::kMantissaBits - 1);
}

/// The parameter that puts bin 0 at this index, which must be below 2^30.
template <class T>
T bin_origin(std::int64_t index) {
  return bit_cast<T>(bits_of(signed_carrier<T>()) - static_cast<BitsOf<T>>(index + 1));
}

/// The output for x, which is in `bin` unless it is not finite.
template <class V>
FAKEQUANT_FORMULA V bin_output(const V& x, const V& bin, const V& origin) noexcept {
  const V carrier(signed_carrier<typename V::Element>());
  return keep(magnitude(x) < infinity<V>(), bit_subtract(bin + carrier, origin));
}

/// ceil(|x| / width) with the sign of x, for a width that is a power of two. Only zero is in bin 0.
template <class V>
FAKEQUANT_FORMULA V dyadic_bin(const V& x, const V& inverse_width) noexcept {
  V size = magnitude(x);
  if constexpr (sizeof(typename V::Element) > sizeof(float)) size = min(size, V(FLT_MAX));
  // The product alone may underflow to 0.
  return with_sign_of(ceil(max(size * inverse_width, min(size, V(1)))), x);
}

struct DyadicBins : Formula {
  enum Param { kInverseWidth, kOrigin, kParams };
  static constexpr int kStagedWidth = 32;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto x = io.input(kX);
    io.output(kY, bin_output(x, dyadic_bin(x, io.param(kInverseWidth)), io.param(kOrigin)));
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
