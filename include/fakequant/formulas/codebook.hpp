// Rounding to the levels of a codebook.
#pragma once

#include "fakequant/formulas/rounding.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

struct CodebookSearch {
  const float* padded = nullptr;  // see CodebookArrays
  const CodebookArrays* table = nullptr;
  int size = 0;
  int first_stride = 0;

  CodebookSearch() = default;
  explicit CodebookSearch(const Format& format)
      : padded(format.table()->padded),
        table(format.table()),
        size(static_cast<int>(format.codebook_levels().size())),
        first_stride(1 << (format.bits() - 1)) {}

  template <class V>
  FAKEQUANT_FORMULA V level(const V& index) const noexcept {
    return lookup(padded + 1, size, index);
  }

  /// Makes the search read a copy of the arrays, such as one on a device.
  void use_copy(const CodebookArrays* copy) noexcept {
    table = copy;
    padded = copy->padded;
  }

  /// Whether a short codebook tells any two values apart that are both less than this in size.
  bool splits_below(float bound) const noexcept {
    const auto splits = [&](float at) { return std::abs(at) < bound; };
    for (int i = 1; i < size; ++i) {
      if (splits(table->starts[i % 2][i / 2])) return true;
    }
    return splits(table->inside[0]) || splits(table->inside[1]);
  }

  bool is_short() const noexcept { return size <= int{CodebookArrays::kShort}; }

  /// The level that half_even chooses, for a short codebook and registers of floats; any level for
  /// NaN.
  template <class V>
  FAKEQUANT_FORMULA V nearest(const V& a) const noexcept {
    const V pair = pair_around(a, table->starts[0]);
    return select(a >= pick_of_eight(table->starts[1], pair), pick_of_eight(table->levels[1], pair),
                  pick_of_eight(table->levels[0], pair));
  }

  /// The index of the last level that is at most `a`, or else 0. It may lie past the last level.
  template <bool Short = false, class V>
  FAKEQUANT_FORMULA V floor_index(const V& a) const noexcept {
    if constexpr (Short) {
      const V pair = pair_around(a, table->levels[0]);
      return index_in(pair, a >= pick_of_eight(table->levels[1], pair));
    } else {
      V index(0);
      for (int stride = first_stride; stride > 0; stride /= 2) {
        const V step(static_cast<typename V::Element>(stride));
        index = index + keep(lookup(padded + 1 + stride, size, index) <= a, step);
      }
      return index;
    }
  }

  /// The index of the chosen level: -1 or `size` past the ends, NaN for NaN.
  /// Levels are neither even nor odd, so half_even sends a tie to the lower one, as an argmin does.
  template <class V, class Source>
  FAKEQUANT_FORMULA V round(const V& a, Rounding mode, const Source& source) const noexcept {
    using T = typename V::Element;
    const V index = min(floor_index(a), V(static_cast<T>(size - 1)));
    const auto under = a < V(padded[1]);
    const V below = select(under, V(padded[0]), level(index));
    const V above = select(under, V(padded[1]), lookup(padded + 2, size, index));
    const V chosen = index - keep(under, V(1)) + keep(goes_up(a, below, above, mode, source), V(1));
    return select(is_nan(a), a, chosen);
  }

  /// The index of `nearest`.
  template <class V>
  FAKEQUANT_FORMULA V nearest_index(const V& a) const noexcept {
    const V pair = pair_around(a, table->starts[0]);
    const V index = index_in(pair, a >= pick_of_eight(table->starts[1], pair));
    return min(index, V(static_cast<float>(size - 1)));
  }

  /// `round` where `nearest` can be used.
  template <class V>
  FAKEQUANT_FORMULA V round_short(const V& a) const noexcept {
    const V beyond = keep(a >= V(table->inside[1]), V(1)) - keep(a < V(table->inside[0]), V(1));
    return select(is_nan(a), a, nearest_index(a) + beyond);
  }

 private:
  template <class V>
  FAKEQUANT_FORMULA V index_in(const V& pair, const typename V::Mask& is_second) const noexcept {
    return pick_of_eight(table->even_indices, pair) + keep(is_second, V(1));
  }

  /// Three steps of a binary search, among the values at which pairs of levels start. The bits of
  /// the result are the number of a pair.
  template <class V>
  FAKEQUANT_FORMULA static V pair_around(const V& a, const float* pairs) noexcept {
    const auto half = a >= V(pairs[4]);
    const auto quarter = a >= select(half, V(pairs[6]), V(pairs[2]));
    const V pair = bit_or(keep(half, V::from_bits(4)), keep(quarter, V::from_bits(2)));
    return count_up(a >= pick_of_eight(pairs + 1, pair), pair);
  }

  template <class V, class Source>
  FAKEQUANT_FORMULA static typename V::Mask goes_up(const V& a, const V& below, const V& above,
                                                    Rounding mode, const Source& source) noexcept {
    const V risen = a - below;
    const V left = above - a;
    switch (mode) {
      case Rounding::half_even:
        return left < risen;
      case Rounding::half_away:
        return (left < risen) | ((left == risen) & (a >= V(0)));
      case Rounding::half_up:
        return left <= risen;
      case Rounding::floor:
        return a >= above;
      case Rounding::ceil:
        return a > below;
      case Rounding::toward_zero:
        return (a >= above) | ((a > below) & (magnitude(above) < magnitude(below)));
      default:
        return risen / (above - below) > source.noise();
    }
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
