// The one-lane type: the fallback, and the definition that every wider type must match.
//
// A lane type V has `Element`, `Mask` and `kWidth`; V(element); `load`, `store`, `from_bits`;
// arithmetic that rounds once, as IEEE 754 says; ordered comparisons; and the functions below.
#pragma once

#include <cstdint>

#include "fakequant/simd/exact.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

struct OneMask {
  bool set;

  FAKEQUANT_FORMULA static OneMask from_bitset(std::uint32_t bits) noexcept {
    return {(bits & 1U) != 0};
  }
  FAKEQUANT_FORMULA friend std::uint32_t bitset(OneMask a) noexcept { return a.set ? 1 : 0; }
  FAKEQUANT_FORMULA friend OneMask operator&(OneMask a, OneMask b) noexcept {
    return {(bitset(a) & bitset(b)) != 0};
  }
  FAKEQUANT_FORMULA friend OneMask operator|(OneMask a, OneMask b) noexcept {
    return {(bitset(a) | bitset(b)) != 0};
  }
};

template <class T>
struct One {
  using Element = T;
  using Mask = OneMask;
  using Doubles = One<double>;
  using Bits = BitsOf<T>;
  static constexpr int kWidth = 1;

  T value;

  One() = default;
  template <class Number>
  FAKEQUANT_FORMULA explicit One(Number element) noexcept : value(exact::convert<T>(element)) {}

  /// From a float or a double.
  template <class Source>
  FAKEQUANT_FORMULA static One load(const Source* from) noexcept {
    return One(*from);
  }
  /// To either of those.
  template <class Target>
  FAKEQUANT_FORMULA void store(Target* to) const noexcept {
    *to = exact::convert<Target>(value);
  }
  FAKEQUANT_FORMULA static One from_bits(Bits bits) noexcept {
    return One(fenced(bit_cast<T>(bits)));
  }

#define FAKEQUANT_BINARY(Result, name, operation)                                               \
  FAKEQUANT_FORMULA friend Result name(One a, One b) noexcept {                                 \
    return Result{exact::operation(a.value, b.value)}; /* NOLINT(bugprone-macro-parentheses) */ \
  }
  FAKEQUANT_BINARY(One, operator+, add)
  FAKEQUANT_BINARY(One, operator-, subtract)
  FAKEQUANT_BINARY(One, operator*, multiply)
  FAKEQUANT_BINARY(One, operator/, divide)
  FAKEQUANT_BINARY(Mask, operator<, less)
  FAKEQUANT_BINARY(Mask, operator<=, less_equal)
  FAKEQUANT_BINARY(Mask, operator==, equal)
  /// These two give `b` if the operands are equal or either is NaN.
  FAKEQUANT_BINARY(One, min, min)
  FAKEQUANT_BINARY(One, max, max)
#undef FAKEQUANT_BINARY

  FAKEQUANT_FORMULA friend One fma(One a, One b, One c) noexcept {
    return One(exact::fma(a.value, b.value, c.value));
  }

  /// fma(a, b, sum), in the instruction that overwrites `sum` rather than `a`.
  FAKEQUANT_FORMULA friend One add_product(One sum, One a, One b) noexcept {
    return fma(a, b, sum);
  }

  FAKEQUANT_FORMULA friend Mask operator>(One a, One b) noexcept { return b < a; }
  FAKEQUANT_FORMULA friend Mask operator>=(One a, One b) noexcept { return b <= a; }
  FAKEQUANT_FORMULA friend Mask is_nan(One a) noexcept {
#if defined(__CUDA_ARCH__)
    return Mask{!exact::equal(a.value, a.value)};
#else
    return Mask{is_nan_value(a.value)};
#endif
  }

  FAKEQUANT_FORMULA friend One select(Mask mask, One a, One b) noexcept { return mask.set ? a : b; }
  /// `a` where `sign` has its sign bit set, else `b`.
  FAKEQUANT_FORMULA friend One select_by_sign(One sign, One a, One b) noexcept {
    return bits_of(sign.value) >= FloatLayout<T>::kSign ? a : b;
  }
  /// `a` where the mask is set, else +0.
  FAKEQUANT_FORMULA friend One keep(Mask mask, One a) noexcept {
#if defined(__CUDA_ARCH__)
    return select(mask, a, One(0));
#else
    return from_bits(bits_of(a.value) & (Bits{0} - bitset(mask)));  // with no branch
#endif
  }

  /// NaN where the mask is set, else `a`.
  FAKEQUANT_FORMULA friend One nan_where(Mask mask, One a) noexcept {
    return select(mask, from_bits(~Bits{0}), a);
  }
  /// Adds 1 to the bits of `a`, as an integer, where the mask is set.
  FAKEQUANT_FORMULA friend One count_up(Mask mask, One a) noexcept {
    return from_bits(bits_of(a.value) + bitset(mask));
  }

  FAKEQUANT_FORMULA friend One bit_and(One a, One b) noexcept {
    return from_bits(bits_of(a.value) & bits_of(b.value));
  }
  FAKEQUANT_FORMULA friend One bit_or(One a, One b) noexcept {
    return from_bits(bits_of(a.value) | bits_of(b.value));
  }
  FAKEQUANT_FORMULA friend One bit_subtract(One a, One b) noexcept {
    return from_bits(bits_of(a.value) - bits_of(b.value));
  }
  /// Counts the lanes that a mask has set. The count is the sum of these lanes' bits, as integers.
  FAKEQUANT_FORMULA void tally(Mask mask) noexcept {
    value = bit_cast<T>(bits_of(value) + bitset(mask));
  }
  /// These two move the bits by the width of the mantissa.
  FAKEQUANT_FORMULA friend One shift_to_exponent(One a) noexcept {
    return from_bits(bits_of(a.value) << FloatLayout<T>::kMantissaBits);
  }
  FAKEQUANT_FORMULA friend One shift_from_exponent(One a) noexcept {
    return from_bits(bits_of(a.value) >> FloatLayout<T>::kMantissaBits);
  }

  /// These four keep the sign of a zero result.
#if defined(__CUDA_ARCH__)
  FAKEQUANT_FORMULA friend One round_half_even(One a) noexcept {
    return One(exact::round_half_even(a.value));
  }
  FAKEQUANT_FORMULA friend One floor(One a) noexcept { return One(exact::floor(a.value)); }
  FAKEQUANT_FORMULA friend One ceil(One a) noexcept { return One(exact::ceil(a.value)); }
  FAKEQUANT_FORMULA friend One trunc(One a) noexcept { return One(exact::trunc(a.value)); }
#else
  FAKEQUANT_HOST_DEVICE friend One round_half_even(One a) noexcept {
    const One whole(power_of_two<T>(FloatLayout<T>::kMantissaBits));
    const One size = bit_and(a, from_bits(~FloatLayout<T>::kSign));
    return signed_like(select(size < whole, (size + whole) - whole, size), a);
  }
  FAKEQUANT_HOST_DEVICE FAKEQUANT_NOINLINE friend One floor(One a) noexcept {
    const One nearest = round_half_even(a);
    return nearest - keep(nearest > a, One(1));
  }
  FAKEQUANT_HOST_DEVICE FAKEQUANT_NOINLINE friend One ceil(One a) noexcept {
    const One nearest = round_half_even(a);
    return signed_like(nearest + keep(nearest < a, One(1)), a);
  }
  FAKEQUANT_HOST_DEVICE FAKEQUANT_NOINLINE friend One trunc(One a) noexcept {
    return signed_like(floor(bit_and(a, from_bits(~FloatLayout<T>::kSign))), a);
  }
#endif

  FAKEQUANT_FORMULA friend One round_to_float(One a) noexcept {
    return One(exact::convert<float>(a.value));
  }

  /// table[index], for whole indices below `size`. At least 16 entries must be readable.
  FAKEQUANT_FORMULA friend One lookup(const float* table, int /*size*/, One index) noexcept {
    // The sum has the index in its low bits.
    const One carried = index + One(power_of_two<T>(FloatLayout<T>::kMantissaBits));
    return One(table[bits_of(carried.value) & 0xFFFFU]);
  }

  /// `eight[i]`, where the bits of `index` are an integer i below 8.
  FAKEQUANT_FORMULA friend One pick_of_eight(const float* eight, One index) noexcept {
    return One(eight[bits_of(index.value)]);
  }

  /// The highest or the lowest of all lanes, none of which may be NaN.
  template <bool Highest>
  FAKEQUANT_FORMULA T extreme_lane() const noexcept {
    return value;
  }

  /// Calls `Body::run(arguments...)` through a function that is compiled once, for all its callers.
  template <class Body, class... Arguments>
  FAKEQUANT_HOST_DEVICE FAKEQUANT_HOST_NOINLINE static auto outlined(
      const Arguments&... arguments) noexcept {
    return Body::run(arguments...);
  }

 private:
  FAKEQUANT_FORMULA static One signed_like(One size, One sign) noexcept {
    return bit_or(size, bit_and(sign, from_bits(FloatLayout<T>::kSign)));
  }
};

/// The instruction set that every machine has.
struct ScalarIsa {
  static constexpr int kBytes = 0;  // of a vector register

  template <class T, int Width>
  using Lanes = One<T>;

  /// The function through which code over this set's lanes is entered.
  template <class Body, class... Arguments>
  static void enter(Arguments... arguments) noexcept {
    Body::template run<ScalarIsa>(arguments...);
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
