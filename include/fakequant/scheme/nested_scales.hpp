// Nested scales. QParams hold only their products, and the outer scale is found again from those.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <optional>

#include "fakequant/scheme/scheme.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Of so many finite values, which `value(i)` gives, the first that has the greatest magnitude.
template <class Read>
FAKEQUANT_FORMULA auto peak_among(int count, const Read& value) {
  using T = decltype(value(0));
  BitsOf<T> peak = 0;
  FAKEQUANT_ROLLED
  for (int i = 0; i < count; ++i) {
    const auto bits = bit_cast<BitsOf<T>>(value(i));
    peak = bits << 1 > peak << 1 ? bits : peak;
  }
  return bit_cast<T>(peak);
}

template <class T>
T peak_of(const T* values, int count) {
  return peak_among(count, [=](int i) { return values[i]; });
}

/// An outer scale of which each finite value of one nest is a code times, if there is one. Several
/// may give the same products, and this takes the one that gives the peak the farthest code.
/// Like `NestStore::exact_outer`, which searches on a GPU, it takes no subnormal one.
template <class T>
FAKEQUANT_NOINLINE std::optional<float> outer_scale(const NestedScales& nested,
                                                    const ScaleStorage& storage, const T* values) {
  const double peak = peak_of(values, nested.groups);
  if (peak == 0) return 0.0F;
  const auto lowest = static_cast<double>(nested.codes.qmin);
  const auto highest = static_cast<double>(nested.codes.qmax);
  for (int size = static_cast<int>(std::max(-lowest, highest)); size > 0; --size) {
    for (const int code : {size, -size}) {
      if (code < lowest || code > highest || std::abs(peak) > 0x1p128) continue;
      // Each quotient is a guess that an exact product then confirms, so no flag can change it.
      const double outer = nearest_float(peak / code);
      const double size_of_outer = std::abs(outer);
      bool divides = is_positive_finite(size_of_outer) && size_of_outer >= FLT_MIN &&
                     storage.has(size_of_outer);
      const double inverse = divides ? 1 / outer : 0;
      for (int i = 0; divides && i < nested.groups; ++i) {
        constexpr double kLift = 0x1p20 + 0.5;  // so that cutting rounds negative quotients too
        const double own = static_cast<int>(values[i] * inverse + kLift) - 0x1p20;
        divides = own >= lowest && own <= highest && fenced(own * outer) == values[i];
      }
      if (divides) return static_cast<float>(outer);
    }
  }
  return std::nullopt;
}

inline void check_whole_nests(const char* op, const Scheme& scheme, const NestedScales& nested,
                              const char* name, std::int64_t count) {
  if (count % nested.groups != 0)
    fail(op, {"'", scheme, "' needs a multiple of ", nested.groups, " ", name, ", got ", count});
}

/// Refuses finite scales or offsets that no outer scales and codes give.
template <class T>
FAKEQUANT_COLD void check_nests(const char* op, const Scheme& scheme, const NestedScales& nested,
                                const char* name, const T* values, std::int64_t count) {
  check_whole_nests(op, scheme, nested, name, count);
  for (std::int64_t i = 0; i < count; i += nested.groups) {
    if (outer_scale(nested, storage_of(scheme), values + i)) continue;
    fail(op, {name, " ", i, " to ", i + nested.groups - 1, " of '", scheme,
              "' must be nested codes times ", storage_of(scheme).holds, " that they share"});
  }
}

/// A nest cannot run from one row into the next, or have a short group.
FAKEQUANT_COLD inline void check_nested_rows(const char* op, const Scheme& scheme,
                                             const NestedScales& nested, const Shape& tensor) {
  const std::int64_t length = tensor[tensor.rank() - 1];
  const std::int64_t size = scheme.granularity.block[0];
  if (length % size == 0 && length / size % nested.groups == 0) return;
  fail(op, {"'", scheme, "' needs rows of a multiple of ", nested.groups, " times ", size,
            " elements, got ", length});
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
