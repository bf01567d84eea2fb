// What the map kernel asks of a formula.
//
// A formula is a small copyable struct with
//
//     template <class Variant, class Io> FAKEQUANT_FORMULA void apply(Io& io) const;
//
// It is run for a few neighbouring elements at a time, as lanes of type `typename Io::V`:
//
//     io.input(k)        element of input tensor k, for k < kInputs
//     io.param(k)        parameter k of the element's group, for k < kParams
//     io.noise()         uniform in [0, 1), if the call has noise
//     io.output(v)       the element of the output tensor
//     io.term(k, v)      a term of the group's sum k; once for each k < kSums
//     io.wants_term(k)   false if that term may be left out
//     io.count(k, mask)  adds to the tensor's count k, for k < kCounts
//     io.save(mask)      the element's bit of the STE mask, if `io.has_mask()`
//     io.saved()         that bit again
//     io.left_by_prelude(k)  what the prelude wrote as term k
#pragma once

#include "fakequant/formulas/level_map.hpp"

namespace fakequant::detail {

inline constexpr int kMaxInputs = 2;
inline constexpr int kMaxParams = 5;
inline constexpr int kMaxSums = 3;
inline constexpr int kMaxCounts = 4;

inline namespace FAKEQUANT_ABI {

/// The defaults, which a formula hides with its own values.
struct Formula {
  static constexpr int kInputs = 1;
  static constexpr int kParams = 0;
  static constexpr int kSums = 0;
  static constexpr int kCounts = 0;

  /// Floats at a time in the `Common` build: 8, 16 or 32; 0 for no such build.
  /// Each other build takes one register at a time.
  static constexpr int kCommonWidth = 0;

  /// Its plain builds, each for when `is_common()` and `is_plain<Variant>()`.
  using PlainVariants = VariantList<>;

  /// Whether plain builds first run `prelude` over a whole tile. That cuts a chain of operations
  /// that is too long for the CPU to overlap with the next.
  static constexpr bool kHasPrelude = false;

  /// Whether `PlainInteger<>` gets a second loop, for groups that are shorter than a batch.
  static constexpr bool kTakesShortRuns = false;
};

/// An Io may overload this with a smaller type, so that all formulas share one build of the
/// rounding.
template <class Io>
FAKEQUANT_FORMULA const Io& noise_source(const Io& io) noexcept {
  return io;
}

/// A formula whose input 0 is x, and whose parameters 0 and 1 are the scale and the zero point.
template <class T>
struct LevelFormula : Formula {
  static constexpr int kParams = 2;

  LevelMap<T> levels;

  explicit LevelFormula(const LevelMap<T>& map) : levels(map) {}

  bool is_common() const noexcept { return levels.is_common(); }
  template <class Variant>
  bool is_plain() const noexcept {
    return levels.template is_plain<Variant>();
  }

  template <class Variant, class Io>
  FAKEQUANT_FORMULA Level<typename Io::V> level(const Io& io) const noexcept {
    return levels.template level<Variant>(io.input(0), io.param(0), io.param(1), noise_source(io));
  }

  template <class Variant, class Io>
  FAKEQUANT_FORMULA auto inside(const Level<typename Io::V>& at, const Io& io) const noexcept {
    return levels.template inside<Variant>(at, io.input(0), io.param(0), io.param(1));
  }

  template <class Variant, class Io>
  FAKEQUANT_FORMULA auto clipped(const Level<typename Io::V>& at, const Io& io) const noexcept {
    return levels.template clipped<Variant>(at, io.input(0), io.param(0), io.param(1));
  }

  template <class Variant, class Io>
  FAKEQUANT_FORMULA auto value(const typename Io::V& q, const Io& io) const noexcept {
    return levels.template value<Variant>(q, io.param(0), io.param(1));
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
