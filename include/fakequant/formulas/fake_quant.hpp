// Fake quantization, its straight-through gradient, and real quantization.
#pragma once

#include "fakequant/formulas/formula.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

template <class T>
struct FakeQuantForward : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  static constexpr int kCommonWidth = 32;
  using PlainVariants =
      VariantList<PlainInteger<>, PlainFloat,
                  PlainInteger<Rounding::half_even, Convention::pytorch>,
                  PlainInteger<Rounding::half_away>, PlainInteger<Rounding::half_up>,
                  PlainInteger<Rounding::floor>, PlainInteger<Rounding::ceil>,
                  PlainInteger<Rounding::toward_zero>, PlainInteger<Rounding::stochastic>>;
  static constexpr bool kTakesShortRuns = true;

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto at = this->template level<Variant>(io);
    if constexpr (!Variant::kPlain) {
      if (io.has_mask()) io.save(this->template inside<Variant>(at, io));
    }
    io.output(this->template value<Variant>(at.q, io));
  }
};

/// Input 1 is dy.
template <class T>
struct ClippedBackward : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  static constexpr int kInputs = 2;
  static constexpr int kCommonWidth = 32;

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(
        keep(this->template inside<Variant>(this->template level<Variant>(io), io), io.input(1)));
  }
};

/// Input 0 is dy. With no mask it is the identity.
struct Copy : Formula {
  static constexpr int kCommonWidth = 32;
  static bool is_common() noexcept { return true; }

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(io.has_mask() ? keep(io.saved(), io.input(0)) : io.input(0));
  }
};

/// Count 0 is of NaNs, and count 1 of clipped values.
template <class T>
struct Encode : LevelFormula<T> {
  static constexpr int kCounts = 2;
  static constexpr int kCommonWidth = 16;

  /// Levels that T cannot hold are clamped loosely here, and exactly when they are stored.
  Encode(const LevelMap<T>& levels, const IntFormat& codes) : LevelFormula<T>(levels) {
    if (levels.kind != FormatKind::integer) return;
    this->levels.lowest = round_magnitude<T>(codes.qmin, true);
    this->levels.highest = round_magnitude<T>(codes.qmax, true);
  }

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const LevelMap<T>& levels = this->levels;
    const Level<V> at = this->template level<Variant>(io);
    const auto missing = is_nan(at.q);
    io.count(0, missing);
    io.count(1, this->template clipped<Variant>(at, io));
    if (levels.kind == FormatKind::floating) {
      io.output(select(missing, V(levels.small_float.nan_code), levels.small_float.encode(at.q)));
    } else if (!Variant::kCommon && levels.kind == FormatKind::codebook) {
      const V zero = levels.codebook.round(V(0), Rounding::half_even, NoNoise<V>());
      io.output(select(missing, clamp(zero, V(0), V(levels.highest)), at.q));
    } else {
      const V zero = clamp(round_half_even(io.param(1)), V(levels.lowest), V(levels.highest));
      io.output(select(missing, zero, at.q));
    }
  }
};

/// Input 0 is the code.
template <class T>
struct Decode : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  static constexpr int kCommonWidth = 16;
  using PlainVariants = VariantList<PlainInteger<>>;

  template <class Variant, class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    auto level = io.input(0);
    if constexpr (Variant::kPlain) {
      level = level - io.param(1);  // a plain build counts its levels from the zero point
    } else if (this->levels.kind == FormatKind::floating) {
      level = this->levels.small_float.decode(level);
    }
    io.output(this->template value<Variant>(level, io));
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
