// The weighted squared error of groups under given parameters. Each lane is a group of its own, so
// each sum runs over a group in order, on any instruction set.
#pragma once

#include <type_traits>

#include "fakequant/formulas/level.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// The elements of neighbouring groups: element i of each lies `i * kStride` further on.
struct GroupColumns {
  static constexpr int kStride = kMostNested;

  const float* values;   // finite
  const float* weights;  // of each squared error; 0 for an element that is missing or not finite
  int size;

  /// Calls `visit(x, weight)` for each element, in order.
  template <class V, class Visit>
  FAKEQUANT_FORMULA void for_each(const Visit& visit) const noexcept {
    for (int at = 0; at < size * kStride; at += kStride)
      visit(V::load(values + at), V::load(weights + at));
  }
};

/// Weighted sums over a group, of its levels q and of their errors r = x / step - q. Only an offset
/// needs the last three, which are otherwise zero.
template <class V>
struct ErrorSums {
  V rr;
  V rq;
  V qq;
  V r;
  V q;
  V one;

  /// The error, in squared steps, if each level q decoded as q + slope * q + rise.
  FAKEQUANT_FORMULA V error_after(const V& slope, const V& rise) const noexcept {
    return rr + slope * (slope * qq - rq - rq) + rise * (rise * one + (slope * q - r) * V(2));
  }
};

/// `sums` takes the variant `PlainInteger<>`, `PlainOffset`, `PlainFloat`, `PlainCodebook`,
/// `Staged` or `General`.
class GroupErrors {
 public:
  GroupErrors(const Scheme& scheme, float tensor_scale)
      : is_directed_(is_directed(scheme.rounding)),
        has_offset_(has_offset(scheme)),
        tensor_scale_(tensor_scale),
        levels_(is_directed_ ? scheme : Scheme{scheme.format, per_tensor()},
                is_directed_ ? tensor_scale : 1) {}

  int plain_variant() const noexcept {
    const int key = is_directed_ ? -1 : levels_.plain_variant();
    return has_offset_ && key == PlainInteger<>::kKey ? PlainOffset::kKey : key;
  }

  bool has_stages() const noexcept { return !is_directed_ && levels_.has_stages(); }
  void use_copy(const CodebookArrays* copy) noexcept { levels_.codebook.use_copy(copy); }

  /// `Columns` has the `for_each` of GroupColumns.
  template <class Variant, class Columns, class V>
  FAKEQUANT_FORMULA ErrorSums<V> sums(const Columns& columns,
                                      const Group<V>& group) const noexcept {
    const bool offset = Variant::kPlain ? std::is_same_v<Variant, PlainOffset> : has_offset_;
    const V inverse = V(1) / (group.scale * V(tensor_scale_));
    const V z = has_offset_ ? V(0) : group.zero_point;
    ErrorSums<V> sums{V(0), V(0), V(0), V(0), V(0), V(0)};
    columns.template for_each<V>([&](const V& x, const V& weight) FAKEQUANT_INLINE_LAMBDA {
      const V scaled = (offset ? x - group.zero_point : x) * inverse;
      V q;
      if constexpr (std::is_same_v<Variant, PlainCodebook>) {
        q = levels_.codebook.nearest(scaled);
      } else if constexpr (Variant::kStaged) {
        q = round_stage<Variant>(levels_, scaled, z, GivenNoise<V>()).q;
      } else {
        const Group<V> own = is_directed_ ? group : Group<V>{V(1), z};
        q = level_of<Variant>(levels_, is_directed_ ? V(x) : V(scaled), own, GivenNoise<V>())
                .steps();
      }
      const V r = scaled - q;
      const V weighted_q = q * weight;
      const V weighted_r = r * weight;
      sums.rr = add_product(sums.rr, weighted_r, r);
      sums.rq = add_product(sums.rq, weighted_r, q);
      sums.qq = add_product(sums.qq, weighted_q, q);
      if (!offset) return;
      sums.r = sums.r + weighted_r;
      sums.q = sums.q + weighted_q;
      sums.one = sums.one + weight;
    });
    return sums;
  }

 private:
  // The two sides of a tie have one error, so any other rounding is judged as half_even is. A
  // directed one turns on the last bit of x / s, which only the scheme's own arithmetic gives.
  bool is_directed_;
  bool has_offset_;
  float tensor_scale_;
  LevelMap<float> levels_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
