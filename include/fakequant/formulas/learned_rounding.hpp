// Learned rounding: each element has a value v, which moves it between the two levels around it.
#pragma once

#include <limits>

#include "fakequant/formulas/estimator.hpp"

namespace fakequant {

enum class LearnedRounding {
  auto_round,  ///< x moves by v times the gap between those levels, and is then rounded
  ada_round,   ///< y lies the share h = clamp(1.2 sigmoid(v) - 0.1, 0, 1) of the way up that gap
  hard_ada_round,  ///< what AdaRound deploys: the upper level where v >= 0, and else the lower
};

namespace detail::FAKEQUANT_ABI {

/// AdaRound's h, as 2h - 1 = clamp(1.2 tanh(v / 2), -1, 1).
template <class V>
struct SoftChoice {
  static constexpr auto kStretch = static_cast<typename V::Element>(1.2);

  V lean;   // 2h - 1
  V slope;  // dh/dv

  FAKEQUANT_FORMULA explicit SoftChoice(const V& v) noexcept {
    const V curve = small_tanh(clamp(v * V(0.5), V(-2), V(2)));
    lean = clamp(curve * V(kStretch), V(-1), V(1));
    slope = keep(magnitude(lean) < V(1), (V(1) - curve * curve) * V(kStretch / 4));
  }

  FAKEQUANT_FORMULA V share() const noexcept { return lean * V(0.5) + V(0.5); }

  FAKEQUANT_FORMULA static V of_share(const V& h) noexcept {
    const V lean = h + h - V(1);
    return portable_log((V(kStretch) + lean) / (V(kStretch) - lean));
  }
};

/// The levels on either side of a position, in steps. An integer's and a small float's go on past
/// the ends. A codebook's are both the end there, and the gap is the last one.
template <class V>
struct Bracket {
  V below;
  V above;
  V gap;

  template <class Variant, class T>
  FAKEQUANT_FORMULA static Bracket of(const LevelMap<T>& map, const V& position) noexcept {
    if (map.template has_kind<Variant>(FormatKind::codebook)) {
      const CodebookSearch& book = map.codebook;
      const V lower = min(book.template floor_index<Variant::kStaged>(position),
                          V(static_cast<T>(book.size - 2)));
      const V low = book.level(lower);
      const V high = book.level(lower + V(1));
      return {select(position > high, high, low), select(position < low, low, high), high - low};
    }
    if (!map.template has_kind<Variant>(FormatKind::floating)) {
      const V whole = floor(position);
      return {whole, whole + V(1), V(1)};
    }
    // The gap above a negative power of two is that of the binade nearer to zero.
    const V nearer = position * V(1 - std::numeric_limits<T>::epsilon() / 2);
    const V gap = map.small_float.binade(max(position, nearer)) * V(map.small_float.step);
    const V below = floor(position / gap) * gap;
    return {below, below + gap, gap};
  }
};

template <class T>
struct RoundingFormula : LevelFormula<T> {
  static constexpr int kStagedWidth = 32;
  using PlainVariants = AlignedFormats<>;

  LevelMap<T> unscaled;
  LearnedRounding method;
  T first_level;
  T last_level;
  T largest_value = std::numeric_limits<T>::max();  // that y can hold

  RoundingFormula(const LevelMap<T>& map, const Scheme& scheme, LearnedRounding chosen)
      : LevelFormula<T>(map),
        unscaled(
            {scheme.format, per_tensor(), Symmetry::symmetric, ScaleRule::fit, scheme.rounding}),
        method(chosen),
        first_level(static_cast<T>(scheme.format.lowest())),
        last_level(static_cast<T>(scheme.format.highest())) {}

  void use_copy(const CodebookArrays* copy) noexcept {
    LevelFormula<T>::use_copy(copy);
    unscaled.codebook.use_copy(copy);
  }

  template <class V>
  struct Moved {
    V y;
    V position;  // x, in steps
    V steps;     // y, likewise
    V slope;     // d steps / dv
    typename V::Mask inside;
  };

  template <class Io, class V = typename Io::V>
  FAKEQUANT_FORMULA Moved<V> moved(const Io& io, const V& v) const noexcept {
    using Variant = typename Io::Variant;
    const LevelMap<T>& map = this->levels;
    const auto at = this->level(io);
    const V position = at.position();
    const V z = map.template zero_point_of<Variant>(at.group);
    const auto [below, above, gap] = Bracket<V>::template of<Variant>(map, position);
    const auto missing = is_nan(position) | is_nan(v);
    if (method == LearnedRounding::auto_round) {
      // The next gaps may be narrower, but a v within 1/2 still chooses between these two levels.
      const V wanted = position + v * gap;
      const auto close = (wanted > below - gap * V(0.5)) & (wanted < above + gap * V(0.5));
      const auto level = level_at<Variant>(select(close, clamp(wanted, below, above), wanted), z);
      return {value_of<Variant>(map, level.q, at.group), position, level.steps(),
              keep(level.inside(), gap), level.inside()};
    }
    const auto open = below < above;
    if (method == LearnedRounding::hard_ada_round) {
      const V wanted = select(missing, quiet_nan<V>(), select(v >= V(0), above, below));
      const auto level = level_at<Variant>(wanted, z);
      return {value_of<Variant>(map, level.q, at.group), position, level.steps(), V(0),
              level.inside() & open};
    }
    const SoftChoice<V> choice(v);
    const V wanted = select(missing, quiet_nan<V>(), below + keep(open, choice.share() * gap));
    const V steps = clamp(wanted, V(first_level) - z, V(last_level) - z);
    const V y = steps * (at.group.scale * V(map.tensor_scale)) + (at.group.zero_point - z);
    const auto inside = (wanted == steps) & open;
    return {clamp(y, V(0) - V(largest_value), V(largest_value)), position, steps,
            keep(inside, gap * choice.slope), inside};
  }

 private:
  template <class Variant, class V>
  FAKEQUANT_FORMULA Level<Variant, V> level_at(const V& steps, const V& z) const noexcept {
    const Group<V> unit{V(1), z};
    if constexpr (Variant::kStaged) {
      // These variants can leave out the division by 1.
      const Rounded<V> rounded = round_stage<Variant>(unscaled, steps, z, GivenNoise<V>());
      return {rounded, unscaled, steps, unit};
    } else {
      return level_of<Variant>(unscaled, steps, unit, GivenNoise<V>());
    }
  }
};

template <class T>
struct RoundingForward : RoundingFormula<T> {
  using RoundingFormula<T>::RoundingFormula;
  enum Input { kX, kV, kInputs };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(Formula::kY, this->moved(io, io.input(kV)).y);
  }
};

/// The sums are LSQ's.
template <class T>
struct RoundingBackward : RoundingFormula<T> {
  using RoundingFormula<T>::RoundingFormula;
  enum Input { kX, kV, kDy, kInputs };
  enum Output { kDx, kDv, kOutputs };
  enum Sum { kScaleGradient, kClippedDy, kSums };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const auto at = this->moved(io, io.input(kV));
    const auto counted = at.steps == at.steps;  // NOLINT(misc-redundant-expression): not NaN
    const V dy = io.input(kDy);
    const V step = this->group(io).scale * V(this->levels.tensor_scale);
    io.output(kDx, keep(at.inside, dy));
    io.output(kDv, keep(at.inside, dy * (at.slope * step)));
    io.add(kScaleGradient, keep(counted, dy * (at.steps - keep(at.inside, at.position))));
    if (io.wants(kClippedDy)) io.add(kClippedDy, select(at.inside, V(0), keep(counted, dy)));
  }
};

/// The gradients of the scale and the zero point, from RoundingBackward's sums.
struct RoundingGradients {
  float tensor_scale;
  bool has_offset;

  FAKEQUANT_FORMULA Number gradient(int k, const GroupSums& at) const noexcept {
    if (k == 0) return at.sums[0] * Number(tensor_scale);
    return has_offset ? at.sums[1] : Number(0) - at.sums[1] * at.group.scale;
  }
};

/// The v under which AdaRound's y is x, within the range.
template <class T>
struct AdaRoundStart : LevelFormula<T> {
  using LevelFormula<T>::LevelFormula;
  static constexpr int kStagedWidth = 32;
  using PlainVariants = VariantList<Aligned<PlainCodebook>>;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const V position = this->level(io).position();
    const auto around = Bracket<V>::template of<typename Io::Variant>(this->levels, position);
    const V share = min(max((position - around.below) / around.gap, V(0)), V(1));  // 0 for NaN
    io.output(Formula::kY, SoftChoice<V>::of_share(share));
  }
};

/// 1 - |2h - 1|^beta, and its gradient times a factor.
template <class T>
struct AdaRoundPenalty : Formula {
  enum Output { kGradient, kOutputs };
  enum Sum { kPenalty, kSums };
  static constexpr int kStagedWidth = 32;

  T beta;
  T strength;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const SoftChoice<V> choice(io.input(kX));
    const V size = max(V(0x1p-60), magnitude(choice.lean));
    const V lower_power = portable_exp2((V(beta) - V(1)) * portable_log(size) / V(T(kLn2)));
    const V pull = choice.lean / size * lower_power * choice.slope;
    io.output(kGradient, pull * (V(-2) * V(beta) * V(strength)));
    io.add(kPenalty, V(1) - lower_power * size);
  }
};

}  // namespace detail::FAKEQUANT_ABI
}  // namespace fakequant
