// A formula is compiled in several kinds of variant. Each leaves out more cases than the one
// before, and so is faster. All give the same bits.
#pragma once

#include <type_traits>

#include "fakequant/scheme/scheme.hpp"
#include "fakequant/simd/float16.hpp"

namespace fakequant::detail {

/// Takes any scheme, through formulas/general.hpp.
struct General {
  static constexpr bool kStaged = false;
  static constexpr bool kPlain = false;
  static constexpr bool kInverts = false;
  static constexpr bool kTakesAnyFormat = true;
};

/// The same code for integers in one convention. Its loop calls `LevelMap::assume`, from which the
/// compiler drops the branches, and finds each group's constants once.
template <Convention Assumed>
struct InConvention : General {
  static constexpr bool kTakesAnyFormat = false;
  static constexpr Convention kConvention = Assumed;
};

/// Runs the three stages of formulas/stages.hpp, and chooses each when it gets there. If it
/// `Inverts`, as on a GPU, a tiny x / s may be a last place off, but rounds to the same level.
template <bool Inverts>
struct Staged {
  static constexpr bool kStaged = true;
  static constexpr bool kPlain = false;
  static constexpr bool kInverts = Inverts;
  static constexpr bool kHasTensorScale = true;
};

/// Tells plain variants apart.
constexpr int plain_key(FormatKind kind, Rounding mode, ConventionRow::Scaling scaling,
                        bool offset) {
  return static_cast<int>(offset) << 24 | static_cast<int>(kind) << 16 |
         static_cast<int>(mode) << 8 | scaling;
}

/// The same stages, chosen when it is compiled, so that it has no branch. It takes one kind of
/// format, rounding and scaling, with no STE mask, no value that could overflow, and outputs that
/// are overwritten. Only `ScaledFloat` takes a tensor scale. With `Offset` it takes scales of any
/// sign or zero, and its second parameter is an offset.
template <FormatKind Kind, Rounding Mode, ConventionRow::Scaling Scaling, bool Offset = false>
struct Plain {
  static constexpr bool kStaged = true;
  static constexpr bool kPlain = true;
  static constexpr bool kInverts = false;
  static constexpr bool kHasTensorScale =
      Kind == FormatKind::floating && Scaling == ConventionRow::kReciprocal;
  static constexpr FormatKind kKind = Kind;
  static constexpr Rounding kRounding = Mode;
  static constexpr ConventionRow::Scaling kScaling = Scaling;
  static constexpr bool kOffset = Offset;
  static constexpr int kKey = plain_key(Kind, Mode, Scaling, Offset);
  using Bare = Plain;
};

template <Rounding Mode = Rounding::half_even,
          ConventionRow::Scaling Scaling = ConventionRow::kDivide>
using PlainInteger = Plain<FormatKind::integer, Mode, Scaling>;

/// The forward of `PlainInteger<>` with no division, where one inverse serves many values.
struct InvertedInteger : PlainInteger<> {
  static constexpr bool kInverts = true;
  static constexpr int kFlag = 1 << 25;
  static constexpr int kKey = PlainInteger<>::kKey | kFlag;
};

/// For the `pytorch` convention.
using ReciprocalInteger = PlainInteger<Rounding::half_even, ConventionRow::kReciprocal>;

/// It also takes a zero point of 0, as an offset of 0.
using PlainOffset = Plain<FormatKind::integer, Rounding::half_even, ConventionRow::kDivide, true>;

using PlainFloat = Plain<FormatKind::floating, Rounding::half_even, ConventionRow::kDivide>;
using ScaledFloat = Plain<FormatKind::floating, Rounding::half_even, ConventionRow::kReciprocal>;
using PlainCodebook = Plain<FormatKind::codebook, Rounding::half_even, ConventionRow::kDivide>;

/// Whether a staged variant can meet this kind of format.
template <class Variant, FormatKind Kind, bool = Variant::kPlain>
inline constexpr bool kMayBe = true;
template <class Variant, FormatKind Kind>
inline constexpr bool kMayBe<Variant, Kind, true> = Variant::kKind == Kind;

/// Small floats and codebooks clamp before they round, and so have no unclamped level. A variant
/// that may meet them tells what was clipped by comparing with two thresholds.
template <class Variant>
inline constexpr bool kComparesEnds = Variant::kStaged && (kMayBe<Variant, FormatKind::floating> ||
                                                           kMayBe<Variant, FormatKind::codebook>);

/// A plain variant only for tiles in which no batch has two groups. It is a third of the code, and
/// leaves other tiles to `Staged`.
template <class Variant>
struct Aligned : Variant {};

/// A plain variant that also saves an SteMask.
template <class Variant>
struct WithMask : Variant {};

template <class Variant>
inline constexpr bool kIsWithMask = false;
template <class Variant>
inline constexpr bool kIsWithMask<WithMask<Variant>> = true;

template <class... Variants>
struct VariantList {};

template <class Variant>
using AnyTile = Variant;

/// The hot schemes, each as an `Each`, and any more.
template <template <class> class Each, class... More>
using HotSchemes = VariantList<Each<PlainInteger<>>, Each<PlainOffset>, Each<PlainFloat>,
                               Each<PlainCodebook>, More...>;

/// Those, for a formula that takes every kind of format and is not the forward.
template <class... More>
using AlignedFormats = HotSchemes<Aligned, More...>;

/// Those whose groups are often shorter than a batch: 3x3 filters, Q6_K and NVFP4.
using ShortGroupSchemes = VariantList<PlainInteger<>, ScaledFloat, PlainOffset>;

/// The element types of all of a formula's inputs, and of its one output. An integer output stands
/// for any of its size.
template <class From, class To = From>
struct Types {};

using ShortReals = VariantList<Types<BFloat16>, Types<Half>>;

template <class List>
inline constexpr bool kHasAlignedFormats = false;
template <class... More>
inline constexpr bool kHasAlignedFormats<AlignedFormats<More...>> = true;

template <class Variant, class... Variants>
inline constexpr bool kIsOneOf = (std::is_same_v<Variant, Variants> || ...);

}  // namespace fakequant::detail
