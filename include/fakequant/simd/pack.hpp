// The wide lane type: several registers side by side, so that one branch serves them all.
// scalar.hpp says what each function means.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "fakequant/core/bits.hpp"
#include "fakequant/core/instruction_set.hpp"

// Each of these defines FAKEQUANT_SIMD, as the attribute of the functions that use its registers.
#if defined(FAKEQUANT_AVX2)
#include "fakequant/simd/avx2.hpp"
#elif defined(FAKEQUANT_NEON)
#include "fakequant/simd/neon.hpp"
#endif

#if defined(FAKEQUANT_SIMD)

namespace fakequant::detail::FAKEQUANT_ABI {

#define FAKEQUANT_UNARY(name) \
  FAKEQUANT_SIMD friend Pack name(const Pack& a) noexcept { return {kRaw, R::name(a.r[I])...}; }
#define FAKEQUANT_BINARY(name, primitive)                                  \
  FAKEQUANT_SIMD friend Pack name(const Pack& a, const Pack& b) noexcept { \
    return {kRaw, R::primitive(a.r[I], b.r[I])...};                        \
  }
#define FAKEQUANT_TERNARY(name)                                                           \
  FAKEQUANT_SIMD friend Pack name(const Pack& a, const Pack& b, const Pack& c) noexcept { \
    return {kRaw, R::name(a.r[I], b.r[I], c.r[I])...};                                    \
  }

template <class T, std::size_t... I>
struct Pack {
  using Element = T;
  using Mask = Pack;
  using Doubles = Pack<double, 0>;  // one register of them
  using R = Register<T>;
  static constexpr int kStep = kRegisterBytes / sizeof(T);
  static constexpr int kWidth = kStep * sizeof...(I);
  enum Raw { kRaw };
  template <std::size_t>
  using Part = const typename R::Type&;

  typename R::Type r[sizeof...(I)];

  Pack() = default;
  FAKEQUANT_SIMD Pack(Raw /*tag*/, Part<I>... parts) noexcept : r{parts...} {}
  FAKEQUANT_SIMD explicit Pack(T element) noexcept : r{((void)I, R::broadcast(element))...} {}
  FAKEQUANT_SIMD Pack(const Pack& other) noexcept : r{other.r[I]...} {}
  // With a copy constructor of its own, a pack is passed through memory. In registers, it would be
  // lost between a function that is built for the instruction set and one that is not.
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment)
  FAKEQUANT_SIMD Pack& operator=(const Pack& other) noexcept {
    ((r[I] = other.r[I]), ...);
    return *this;
  }

  /// They also load and store some other reals and integers.
  template <class Source>
  FAKEQUANT_SIMD static Pack load(const Source* from) noexcept {
    return {kRaw, R::load(from + I * kStep)...};
  }
  template <class Target>
  FAKEQUANT_SIMD void store(Target* to) const noexcept {
    (R::store(to + I * kStep, r[I]), ...);
  }
#if defined(FAKEQUANT_STREAMS)
  FAKEQUANT_SIMD void stream(T* to) const noexcept { (R::stream(to + I * kStep, r[I]), ...); }
#endif
  FAKEQUANT_SIMD static Pack from_bits(BitsOf<T> bits) noexcept {
    return {kRaw, ((void)I, R::from_bits(bits))...};
  }

  FAKEQUANT_SIMD static Mask from_bitset(std::uint32_t bits) noexcept {
    return {kRaw, R::from_bitset(bits, I * kStep)...};
  }
  FAKEQUANT_SIMD friend std::uint32_t bitset(const Mask& a) noexcept {
    return ((R::bitset(a.r[I]) << (I * kStep)) | ...);
  }

  FAKEQUANT_BINARY(operator+, add)
  FAKEQUANT_BINARY(operator-, subtract)
  FAKEQUANT_BINARY(operator*, multiply)
  FAKEQUANT_BINARY(operator/, divide)
  FAKEQUANT_BINARY(operator<, less)
  FAKEQUANT_BINARY(operator<=, less_equal)
  FAKEQUANT_BINARY(operator==, equal)
  FAKEQUANT_BINARY(operator&, bit_and)
  FAKEQUANT_BINARY(operator|, bit_or)
  FAKEQUANT_BINARY(keep, bit_and)
  FAKEQUANT_BINARY(min, min)
  FAKEQUANT_BINARY(max, max)
  FAKEQUANT_BINARY(bit_and, bit_and)
  FAKEQUANT_BINARY(bit_or, bit_or)
  FAKEQUANT_BINARY(bit_subtract, bit_subtract)
  FAKEQUANT_TERNARY(fma)
  FAKEQUANT_TERNARY(add_product)
  FAKEQUANT_TERNARY(select)
  FAKEQUANT_UNARY(shift_to_exponent)
  FAKEQUANT_UNARY(shift_from_exponent)
  FAKEQUANT_UNARY(round_half_even)
  FAKEQUANT_UNARY(floor)
  FAKEQUANT_UNARY(ceil)
  FAKEQUANT_UNARY(trunc)
  FAKEQUANT_UNARY(round_to_float)

  FAKEQUANT_SIMD friend Mask operator>(const Pack& a, const Pack& b) noexcept { return b < a; }
  FAKEQUANT_SIMD friend Mask operator>=(const Pack& a, const Pack& b) noexcept { return b <= a; }
  FAKEQUANT_SIMD friend Mask is_nan(const Pack& a) noexcept {
    return {kRaw, R::unordered(a.r[I], a.r[I])...};
  }
  FAKEQUANT_SIMD friend Pack select_by_sign(const Pack& sign, const Pack& a,
                                            const Pack& b) noexcept {
    return {kRaw, R::select(R::sign_mask(sign.r[I]), a.r[I], b.r[I])...};
  }
  FAKEQUANT_SIMD friend Pack lookup(const float* table, int size, const Pack& index) noexcept {
    return {kRaw, R::lookup(table, size, index.r[I])...};
  }
  /// `eight[i]`, for float lanes whose bits are an integer i below 8.
  FAKEQUANT_SIMD friend Pack pick_of_eight(const float* eight, const Pack& index) noexcept {
    return {kRaw, R::pick_of_eight(eight, index.r[I])...};
  }

  template <std::size_t... J>
  FAKEQUANT_SIMD void tally(const Pack<T, J...>& mask) noexcept {
    ((r[0] = R::bit_subtract(r[0], mask.r[J])), ...);  // a set lane is -1
  }

  template <bool Highest>
  FAKEQUANT_SIMD T extreme_lane() const noexcept {
    typename R::Type all = r[0];
    ((all = I == 0 ? all : R::template extreme<Highest>(all, r[I])), ...);
    return R::template extreme_lane<Highest>(all);
  }

  /// Lane i is `four[indices[i]]`.
  FAKEQUANT_SIMD static Pack pick_of_four(const float* four, const std::int32_t* indices) noexcept {
    return {kRaw, R::pick_of_four(four, indices + I * kStep)...};
  }
  /// Lane i is the lowest, or the highest, of the i-th `kStep` floats, which must be finite.
  template <bool Highest>
  FAKEQUANT_SIMD static Pack extreme_of_each(const float* from) noexcept {
    return {kRaw, R::template extreme_of_each<Highest>(from + I * kStep * kStep)...};
  }

  /// Lane i is (a + c) + (b + d), for the i-th four doubles a, b, c and d.
  FAKEQUANT_SIMD static Pack sum_of_fours(const double* from) noexcept {
    return {kRaw, R::sum_of_fours(from + 4 * I * kStep)...};
  }

  /// Each two float lanes a and b that lie `Distance` apart become a + b and a - b.
  template <int Distance>
  FAKEQUANT_SIMD Pack butterfly() const noexcept {
    if constexpr (Distance < kStep) {
      const auto upper = R::from_bitset(Distance == 1 ? 0xAA : Distance == 2 ? 0xCC : 0xF0, 0);
      const auto signs = R::select(upper, R::broadcast(-1), R::broadcast(1));
      return {kRaw, R::add_product(R::template partner<Distance>(r[I]), r[I], signs)...};
    } else {
      constexpr std::size_t kApart = Distance / kStep;
      return {kRaw, ((I & kApart) == 0 ? R::add(r[I], r[I ^ kApart])
                                       : R::subtract(r[I ^ kApart], r[I]))...};
    }
  }

  template <class Body, class... Arguments>
  FAKEQUANT_SIMD __attribute__((flatten, noinline)) static auto outlined(
      const Arguments&... arguments) noexcept {
    return Body::run(arguments...);
  }
};

#undef FAKEQUANT_UNARY
#undef FAKEQUANT_BINARY
#undef FAKEQUANT_TERNARY

template <class T, std::size_t... I>
Pack<T, I...> pack_of(std::index_sequence<I...>);

/// The machine's own vector instructions.
struct SimdIsa {
  /// At least one register.
  template <class T, int Width>
  using Lanes = decltype(pack_of<T>(
      std::make_index_sequence<(Width * sizeof(T) + kRegisterBytes - 1) / kRegisterBytes>()));

  template <class Body, class... Arguments>
  FAKEQUANT_SIMD __attribute__((flatten, noinline)) static void enter(
      Arguments... arguments) noexcept {
    Body::template run<SimdIsa>(arguments...);
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI

#endif
