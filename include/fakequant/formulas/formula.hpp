// A formula is the mathematics of one element: a small copyable struct with
//
//     template <class Io> FAKEQUANT_FORMULA void apply(Io& io) const noexcept;
//
// A kernel runs it on a few neighbouring elements at a time, as lanes of type `typename Io::V`.
// The formula names its operands in up to five enums, each of which ends with its count:
//
//     enum Input { kX, kDy, kInputs };   io.input(kDy)         the element of an input tensor
//     enum Param { kLimit, kParams };    io.param(kLimit)      a parameter of the element's group
//     enum Output { kDx, kOutputs };     io.output(kDx, v)     writes an element of an output
//     enum Sum { kAbove, kSums };        io.add(kAbove, v)     adds to a sum of the group, once
//     enum Count { kNans, kCounts };     io.count(kNans, mask) adds to a count of the tensor
//
// It may skip a sum for which `io.wants(sum)` is false. If `io.has_mask()`, the call has an
// SteMask, whose bit for the element is written by `io.save(mask)` and read by `io.saved()`.
#pragma once

#include <type_traits>

#include "fakequant/formulas/level.hpp"

namespace fakequant::detail {

/// The most operands of each kind. It only sizes a few arrays, and can be raised.
inline constexpr int kMaxOperands = 8;

namespace FAKEQUANT_ABI {

/// The defaults, which a formula hides with its own.
struct Formula {
  enum Input { kX, kInputs };
  enum Param { kParams };
  enum Output { kY, kOutputs };
  enum Sum { kSums };
  enum Count { kCounts };

  /// How many floats the `Staged` and `Aligned` variants take at a time: 8, 16 or 32; or 0 to have
  /// no such variant. The `General` variant takes 64 bytes at a time.
  static constexpr int kStagedWidth = 0;
  static bool has_stages() noexcept { return true; }

  /// One of these is used if `plain_variant()` is its key.
  using PlainVariants = VariantList<>;
  static int plain_variant() noexcept { return -1; }

  /// Whether x / s is only rounded, or goes into a sum. It may then come from `Staged<true>`.
  static constexpr bool kOnlyRounds = false;

  /// Whether plain variants first run `prelude(io)` over a whole tile. What it gives to `io.add` is
  /// not added, but kept for `apply` to read as `io.left_by_prelude(sum)`. That cuts a chain of
  /// operations that is too long for the CPU to overlap with the next.
  static constexpr bool kHasPrelude = false;

  /// The plain variants that get a loop for groups that are shorter than a batch.
  using ShortRunVariants = VariantList<>;

  /// The `Types` for which its plain variants get a loop that converts in registers.
  using ConvertedTypes = VariantList<>;

  /// Whether its hot variants get a loop that saves an SteMask.
  static constexpr bool kHasMaskLoops = false;

  /// Whether its loops can tell that all of the first input was finite, which saves a pass over it.
  /// If it was not, the tile is run again.
  static constexpr bool kScreensInput = false;

  /// Whether it gets the variant `InConvention` for each convention.
  static constexpr bool kHasConventionLoops = false;
};

template <class Names, class Count>
constexpr bool ends_with_count(Count count) {
  return std::is_same_v<Names, Count> && static_cast<int>(count) <= kMaxOperands;
}

/// Whether a kernel can trust the formula's counts of its operands.
template <class F>
inline constexpr bool kDeclaresOperands =
    ends_with_count<typename F::Input>(F::kInputs) &&
    ends_with_count<typename F::Param>(F::kParams) &&
    ends_with_count<typename F::Output>(F::kOutputs) &&
    ends_with_count<typename F::Sum>(F::kSums) && ends_with_count<typename F::Count>(F::kCounts);

/// A formula that quantizes its first input. Its first two parameters are the scale and zero point.
template <class T>
struct LevelFormula : Formula {
  enum Param { kScale, kZeroPoint, kParams };

  LevelMap<T> levels;

  explicit LevelFormula(const LevelMap<T>& map) : levels(map) {}

  bool has_stages() const noexcept { return levels.has_stages(); }
  int plain_variant() const noexcept { return levels.plain_variant(); }

  /// See CodebookSearch.
  void use_copy(const CodebookArrays* copy) noexcept { levels.codebook.use_copy(copy); }

  template <class Io>
  FAKEQUANT_FORMULA static Group<typename Io::V> group(const Io& io) noexcept {
    using Names = typename Io::Declared::Param;
    static_assert(Io::Declared::kParams >= 2,
                  "fakequant: a LevelFormula's parameters start with the scale and the zero point");
    return {io.param(static_cast<Names>(0)), io.param(static_cast<Names>(1))};
  }

  template <class Io>
  FAKEQUANT_FORMULA Level<typename Io::Variant, typename Io::V> level(const Io& io) const noexcept {
    return level_of<typename Io::Variant>(levels, io.input({}), group(io), io.noise_source());
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
