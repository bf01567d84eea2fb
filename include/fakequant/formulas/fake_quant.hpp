// Fake quantization, its straight-through gradient, and real quantization.
#pragma once

#include "fakequant/formulas/formula.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T>
struct FakeQuantForward : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  template <Rounding Mode>
  using Rare = Aligned<PlainInteger<Mode>>;
  static constexpr bool kOnlyRounds = true;
  static constexpr int kStagedWidth = 32;
  using PlainVariants = HotSchemes<AnyTile, ReciprocalInteger, Aligned<InvertedInteger>,
                                   PlainInteger<Rounding::stochastic>, Rare<Rounding::half_away>,
                                   Rare<Rounding::half_up>, Rare<Rounding::floor>,
                                   Rare<Rounding::ceil>, Rare<Rounding::toward_zero>>;
  static constexpr bool kHasMaskLoops = true;
  static constexpr bool kScreensInput = true;
  static constexpr bool kHasConventionLoops = true;
  using ShortRunVariants = ShortGroupSchemes;
  using ConvertedTypes = ShortReals;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto at = this->level(io);
    if constexpr (!Io::Variant::kPlain || kIsWithMask<typename Io::Variant>) {
      if (Io::Variant::kPlain || io.has_mask()) io.save(at.inside());
    }
    io.output(Formula::kY, at.value());
  }
};

template <class T>
struct ClippedBackward : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  enum Input { kX, kDy, kInputs };
  enum Output { kDx, kOutputs };
  static constexpr bool kOnlyRounds = true;
  static constexpr int kStagedWidth = 16;
  using PlainVariants = AlignedFormats<Aligned<ReciprocalInteger>>;
  static constexpr bool kHasConventionLoops = true;
  using ShortRunVariants = ShortGroupSchemes;
  using ConvertedTypes = ShortReals;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto inside = this->level(io).inside();
    io.output(kDx, keep(inside, io.input(kDy)));
  }
};

/// Copies x; or, if the call has a mask, the part of x that the mask lets through.
struct Copy : Formula {
  static constexpr int kStagedWidth = 32;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(kY, io.has_mask() ? keep(io.saved(), io.input(kX)) : io.input(kX));
  }
};

template <class T>
struct Encode : LevelFormula<T> {
  enum Output { kCode, kOutputs };
  enum Count { kNans, kClipped, kCounts };
  static constexpr bool kOnlyRounds = true;
  static constexpr int kStagedWidth = 16;
  using PlainVariants = AlignedFormats<Aligned<ReciprocalInteger>>;
  static constexpr bool kHasConventionLoops = true;
  using ShortRunVariants = ShortGroupSchemes;
  using ConvertedTypes = VariantList<Types<float, std::uint8_t>, Types<float, std::uint16_t>,
                                     Types<float, std::int32_t>>;

  T code_of_nan = 0;  // of a small float or a codebook

  /// Levels that T cannot hold are clamped loosely here, and exactly when they are stored.
  Encode(const LevelMap<T>& map, const IntFormat& codes) : LevelFormula<T>(map) {
    if (map.kind == FormatKind::floating) code_of_nan = map.small_float.nan_code;
    if (map.kind == FormatKind::codebook) {
      using V = One<T>;
      const V index = map.codebook.round(V(0), Rounding::half_even, GivenNoise<V>());
      code_of_nan = clamp(index, V(map.lowest), V(map.highest)).value;
    }
    if (map.kind != FormatKind::integer) return;
    this->levels.lowest = round_magnitude<T>(codes.qmin, true);
    this->levels.highest = round_magnitude<T>(codes.qmax, true);
  }

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    write_code(this->level(io), io);
  }

  template <class Variant, class V, class Io>
  FAKEQUANT_FORMULA void write_code(const Level<Variant, V>& at, Io& io) const noexcept {
    const LevelMap<T>& map = at.map;
    const auto missing = is_nan(Variant::kStaged ? at.scaled : at.q);
    io.count(kClipped, at.clipped());
    V code = at.q;
    if (map.template has_kind<Variant>(FormatKind::floating)) {
      code = map.small_float.template encode<Variant::kStaged>(at.q);
    } else if constexpr (Variant::kStaged) {
      code = at.number();
    }
    if (rarely(any_lane(missing))) {
      io.count(kNans, missing);
      code = select(missing, stand_in(at), code);
    }
    io.output(kCode, code);
  }

  /// The code that a NaN gets.
  template <class Variant, class V>
  FAKEQUANT_FORMULA V stand_in(const Level<Variant, V>& at) const noexcept {
    const LevelMap<T>& map = at.map;
    if (!map.template has_kind<Variant>(FormatKind::integer)) return V(code_of_nan);
    const Division<V> parts = division<Variant>(map, V(0), at.group);
    const V zero = map.template reads_offset<Variant>() ? parts.x / parts.s : parts.z;
    return clamp(round_half_even(zero), V(map.lowest), V(map.highest));
  }
};

template <class T>
struct Decode : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  enum Input { kCode, kInputs };
  static constexpr int kStagedWidth = 16;
  using PlainVariants = AlignedFormats<>;
  static constexpr bool kHasConventionLoops = true;
  using ShortRunVariants = ShortGroupSchemes;
  using ConvertedTypes = VariantList<Types<std::int8_t, float>, Types<std::uint8_t, float>,
                                     Types<std::int16_t, float>, Types<std::int32_t, float>>;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(Formula::kY,
              value_of_code<typename Io::Variant>(this->levels, io.input(kCode), this->group(io)));
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
