// The search for the scale, and any offset, with the least weighted squared error. Each lane is a
// group of its own, so each sum runs over a group in order, on any instruction set.
#pragma once

#include <algorithm>
#include <type_traits>

#include "fakequant/formulas/level.hpp"
#include "fakequant/formulas/scale.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// The elements of neighbouring groups: element i of each lies `i * kStride` further on.
struct GroupColumns {
  static constexpr int kStride = kMostNested;

  const float* values;   // finite
  const float* weights;  // of each squared error; 0 for an element that is missing or not finite
  int size;
};

/// Weighted sums over a group, of its levels q and of their errors r = x / s - q.
template <class V>
struct ErrorSums {
  V rr;
  V rq;
  V qq;
  V r;
  V q;
};

/// Its members take the variant `PlainInteger<>`, `PlainOffset`, `PlainCodebook` or `General`.
class ScaleSearch {
 public:
  /// The candidates' scales lie whole steps from the plain one. A step is a share of it that moves
  /// the end of the range by about a third of the gap between two levels.
  explicit ScaleSearch(const Scheme& scheme)
      : levels_(rounding_alone(scheme)), has_offset_(has_offset(scheme)) {
    using V = One<float>;
    const V step = V(0.6F) / V(1 << std::max(scheme.format.bits(), 3));
    const auto add = [&](int sign, int steps, float anchor) {
      candidates_[count_++] = {(V(sign) * (V(1) + V(steps) * step)).value, anchor};
    };
    if (has_offset_) {
      for (int steps = -3; steps <= 1; ++steps) {
        add(1, steps, levels_.lowest);
        if (steps != 0) add(1, steps, levels_.highest);
      }
    } else {
      for (int steps = -4; steps <= 4; ++steps) add(1, steps, 0);
      for (int steps = 1; steps <= 2 && fits_signs(scheme); ++steps) add(-1, steps, 0);
    }
  }

  int plain_variant() const noexcept {
    const int key = levels_.plain_variant();
    return has_offset_ && key == PlainInteger<>::kKey ? PlainOffset::kKey : key;
  }

  /// The best parameters that it finds from a plain fit with a normal scale, before they are
  /// stored. It rounds the group under each scale in turn, and fits a line to those levels.
  template <class Variant, class V>
  FAKEQUANT_FORMULA Group<V> refine(const GroupColumns& columns,
                                    const Group<V>& plain) const noexcept {
    V weight(0);
    for (int i = 0; i < columns.size; ++i)
      weight = weight + V::load(columns.weights + i * GroupColumns::kStride);
    Group<V> best = plain;
    V least = infinity<V>();
    for (int k = 0; k < count_; ++k) {
      const V ratio(candidates_[k].ratio);
      const V s = plain.scale * ratio;
      const V z = plain.zero_point + (plain.scale - s) * V(candidates_[k].anchor);
      const ErrorSums<V> sums = error_sums<Variant>(columns, Group<V>{s, z});
      // The errors are nearest to slope * q + rise.
      const V spread = has_offset_ ? weight * sums.qq - sums.q * sums.q : sums.qq;
      const V slope = (has_offset_ ? weight * sums.rq - sums.q * sums.r : sums.rq) / spread;
      const V rise = has_offset_ ? (sums.r - slope * sums.q) / weight : V(0);
      const V error = (sums.rr - slope * sums.rq - rise * sums.r) * ratio * ratio;
      const auto better = (error < least) & (spread > V(0)) & (error > negative_infinity<V>());
      least = select(better, error, least);
      best = {select(better, s + s * slope, best.scale),
              select(better, z + s * rise, best.zero_point)};
    }
    return best;
  }

  /// The error under stored parameters, in squares of the normal scale `unit`.
  template <class Variant, class V>
  FAKEQUANT_FORMULA V error(const GroupColumns& columns, const Group<V>& group,
                            const V& unit) const noexcept {
    const auto zero = group.scale == V(0);
    const V s = select(zero, unit, group.scale);
    const ErrorSums<V> sums = error_sums<Variant>(columns, Group<V>{s, group.zero_point});
    const V ratio = s / unit;
    return select(zero, sums.rr + sums.rq + sums.rq + sums.qq, sums.rr * ratio * ratio);
  }

 private:
  struct Candidate {
    float ratio;   // of its scale to the plain one; if negative, the peak goes to the other end
    float anchor;  // the level that keeps its value, by a change of the offset
  };

  static Scheme rounding_alone(const Scheme& scheme) { return {scheme.format, per_tensor()}; }

  /// Without an offset, the sums of r and of q are not needed, and are left at zero.
  template <class Variant, class V>
  FAKEQUANT_FORMULA ErrorSums<V> error_sums(const GroupColumns& columns,
                                            const Group<V>& group) const noexcept {
    constexpr bool kOffset = !kIsOneOf<Variant, PlainInteger<>, PlainCodebook>;
    const V inverse = V(1) / group.scale;
    const V offset = has_offset_ ? group.zero_point : V(0);
    const V z = has_offset_ ? V(0) : group.zero_point;
    ErrorSums<V> sums{V(0), V(0), V(0), V(0), V(0)};
    for (int at = 0; at < columns.size * GroupColumns::kStride; at += GroupColumns::kStride) {
      const V x = V::load(columns.values + at);
      const V scaled = (kOffset ? x - offset : x) * inverse;
      const V q = nearest<Variant>(scaled, z);
      const V r = scaled - q;
      const V weighted_q = q * V::load(columns.weights + at);
      const V weighted_r = r * V::load(columns.weights + at);
      sums.rr = add_product(sums.rr, weighted_r, r);
      sums.rq = add_product(sums.rq, weighted_r, q);
      sums.qq = add_product(sums.qq, weighted_q, q);
      if (!kOffset) continue;
      sums.r = sums.r + weighted_r;
      sums.q = sums.q + weighted_q;
    }
    return sums;
  }

  /// The nearest level, counted from the zero point.
  template <class Variant, class V>
  FAKEQUANT_FORMULA V nearest(const V& scaled, const V& z) const noexcept {
    if constexpr (std::is_same_v<Variant, PlainCodebook>) {
      return levels_.codebook.nearest(scaled);
    } else if constexpr (Variant::kPlain) {
      return levels_.round_plain<Variant>(scaled, z, GivenNoise<V>()).q;
    } else {
      return level_of<Variant>(levels_, scaled, Group<V>{V(1), z}, GivenNoise<V>()).steps();
    }
  }

  LevelMap<float> levels_;
  bool has_offset_;
  Candidate candidates_[11] = {};
  int count_ = 0;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
