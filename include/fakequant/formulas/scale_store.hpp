// From a scale or an offset that is wanted to one that can be stored.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "fakequant/formulas/small_float.hpp"
#include "fakequant/scheme/parameter_checks.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// A ScaleStorage, with a scheme's limits, as constants.
class ScaleStore {
 public:
  FAKEQUANT_NOINLINE ScaleStore(const Scheme& scheme, const ScaleStorage& storage)
      : kind_(storage.kind),
        raises_(is_raised(scheme)),
        takes_zero_(takes_zero_scales(scheme)),
        has_tensor_scale_(storage.has_tensor_scale),
        least_(least_scale(scheme)),
        of_zeros_(bits_of(least_) == 0 ? 0 : std::max(least_, kUsualLeastScale)),
        tensor_scale_(scheme.tensor_scale.value_or(1)),
        least_tensor_scale_(least_tensor_scale(scheme)) {
    if (kind_ == ScaleStorage::kExponent) {
      // A stored exponent multiplies an integer that has first been divided by its top binade.
      if (scheme.format.kind() == FormatKind::integer)
        exponent_shift_ = exponent_of(scheme.format.highest());
      least_ = of_zeros_ =
          static_cast<float>(storage.least * power_of_two<double>(-exponent_shift_));
    }
    if (kind_ != ScaleStorage::kSmallFloat) return;
    small_float_ = SmallFloat<float>(storage.format);
    is_short_ = small_float_.is_short();
    most_ = raises_ ? small_float_.top_binade : static_cast<float>(largest_value(storage.format));
  }

  /// Chooses the tensor scale under which `abs_max` needs the largest stored scale, and returns it.
  FAKEQUANT_FORMULA float fit_tensor_scale(float abs_max, float highest_level) {
    using V = One<float>;
    const V least(least_tensor_scale_);
    return tensor_scale_ =
               clamp(V(abs_max) / (V(most_) * V(highest_level)), least, V(kMostTensorScale)).value;
  }

  FAKEQUANT_FORMULA void use_tensor_scale(float tensor_scale) { tensor_scale_ = tensor_scale; }

  /// The stored scale that stands for the wanted one. `zeros` marks groups that hold only zero.
  template <class V>
  FAKEQUANT_FORMULA V operator()(const V& wanted, const typename V::Mask& zeros) const noexcept {
    const bool small = kind_ == ScaleStorage::kSmallFloat;
    V size = has_tensor_scale_ ? magnitude(wanted) / V(tensor_scale_) : magnitude(wanted);
    size = max(size, select(zeros, V(of_zeros_), V(least_)));
    if (raises_) size = power_above(size);
    return small || takes_zero_ ? with_sign_of(nearest_size(size), wanted) + V(0) : size;
  }

  /// The nearest stored value of either sign, which for an offset is all that there is to do.
  template <class V>
  FAKEQUANT_FORMULA V nearest(const V& wanted) const noexcept {
    return with_sign_of(nearest_size(min(magnitude(wanted), V(FLT_MAX))), wanted) + V(0);
  }

  /// The stored scale that stands for a finite learned one.
  template <class V>
  FAKEQUANT_FORMULA V learned(const V& wanted) const noexcept {
    return limited((*this)(wanted, V::Mask::from_bitset(0)), V(FLT_MAX));
  }

  FAKEQUANT_FORMULA bool needs_limit() const noexcept {
    return kind_ == ScaleStorage::kFloat || kind_ == ScaleStorage::kPowerOfTwo;
  }

  /// Lowers a stored scale to this limit, unless the storage has a largest value of its own.
  template <class V>
  FAKEQUANT_FORMULA V limited(const V& scale, const V& limit) const noexcept {
    if (kind_ == ScaleStorage::kFloat) return clamp(scale, V(0) - limit, limit);
    return kind_ == ScaleStorage::kPowerOfTwo ? min(scale, power_below(limit)) : scale;
  }

  /// The bit pattern of a scale that is stored as an exponent or a small float.
  int code(float scale) const {
    if (kind_ != ScaleStorage::kSmallFloat)
      return exponent_of(exact_double(scale)) + 127 + exponent_shift_;
    return static_cast<int>(small_float_.encode(One<float>(scale)).value);
  }

  /// The reverse of `code`. It is NaN for a pattern that is no number.
  float value(int code) const {
    if (kind_ == ScaleStorage::kSmallFloat) return small_float_.decode(One<float>(code)).value;
    if (code == 255) return quiet_nan<One<float>>().value;
    return exact::convert<float>(power_of_two<double>(code - 127 - exponent_shift_));
  }

 private:
  /// A subnormal float has no reciprocal, and becomes zero.
  template <class V>
  FAKEQUANT_FORMULA V nearest_size(const V& size) const noexcept {
    if (is_short_) return small_float_.round_short(min(size, V(most_)));
    const V normal = keep(size >= V(FLT_MIN), size);
    return kind_ == ScaleStorage::kSmallFloat ? small_float_.round(min(normal, V(most_))) : normal;
  }

  ScaleStorage::Kind kind_;
  bool raises_;  // to a power of two
  bool takes_zero_;
  bool has_tensor_scale_;
  bool is_short_ = false;
  int exponent_shift_ = 0;
  float least_;
  float of_zeros_;
  float most_ = 0;
  float tensor_scale_;
  float least_tensor_scale_;
  SmallFloat<float> small_float_;
};

/// A scheme's NestedScales, as constants.
class NestStore {
 public:
  /// A scheme that has none gets nests of one group, which must not be used to store.
  explicit NestStore(const Scheme& scheme)
      : NestStore(scheme, scheme.nested.value_or(NestedScales{1, {0, 1}})) {}

  NestStore(const Scheme& scheme, const NestedScales& nested)
      : outer_(scheme, storage_of(scheme)),
        groups_(nested.groups),
        lowest_(static_cast<float>(nested.codes.qmin)),
        highest_(static_cast<float>(nested.codes.qmax)),
        farthest_(-lowest_ > highest_ ? lowest_ : highest_),
        least_(static_cast<float>(storage_of(scheme).least)) {}

  FAKEQUANT_FORMULA int groups() const noexcept { return groups_; }

  /// The outer scale that puts the peak of one nest's wanted values on the farthest code.
  /// `wanted(i)` gives each.
  template <class Read>
  FAKEQUANT_HOST_DEVICE FAKEQUANT_HOST_NOINLINE float outer(const Read& wanted) const noexcept {
    using V = One<float>;
    const V share = V(peak_among(groups_, wanted)) / V(farthest_);
    // The upper bound keeps the product with any code finite.
    const V size = keep(magnitude(share) > V(0), clamp(magnitude(share), V(least_), V(0x1p119F)));
    return outer_.nearest(with_sign_of(size, share)).value;
  }

  /// An outer scale of which each value is exactly a code times, or else NaN.
  template <class Read>
  FAKEQUANT_HOST_DEVICE FAKEQUANT_HOST_NOINLINE float exact_outer(
      const Read& value) const noexcept {
    using V = One<float>;
    constexpr std::uint32_t kSpareBits = 31;  // that a byte times a half leaves of a float
    bool may_be = true;
    FAKEQUANT_ROLLED
    for (int i = 0; may_be && i < groups_; ++i) may_be = (bits_of(value(i)) & kSpareBits) == 0;
    if (!may_be) return quiet_nan<V>().value;
    const V peak(peak_among(groups_, value));
    if ((peak == V(0)).set) return 0;
    FAKEQUANT_ROLLED
    for (int k = 2 * static_cast<int>(magnitude(V(farthest_)).value) + 1; k > 1; --k) {
      const V outer = peak / V(k % 2 == 1 ? k / 2 : -(k / 2));
      bool divides = (outer_.nearest(outer) == outer).set;
      FAKEQUANT_ROLLED
      for (int i = 0; divides && i < groups_; ++i) {
        const V own(value(i));
        const V code = round_half_even(own / outer);
        divides =
            (within(code, V(lowest_), V(highest_)) & (fma(code, outer, V(0) - own) == V(0))).set;
      }
      if (divides) return outer.value;
    }
    return quiet_nan<V>().value;
  }

  /// Learned values may be stored ones already, as a search's are, and those must not move.
  template <class Read>
  FAKEQUANT_FORMULA float learned_outer(const Read& wanted) const noexcept {
    const float exact = exact_outer(wanted);
    return is_nan_value(exact) ? outer(wanted) : exact;
  }

  /// The stored value that is nearest to the wanted one, or so many codes further on.
  template <class V>
  FAKEQUANT_FORMULA V operator()(const V& wanted, const V& outer, float further) const noexcept {
    const V code = round_half_even(wanted / select(outer == V(0), infinity<V>(), outer));
    return clamp(code + V(further), V(lowest_), V(highest_)) * outer + V(0);
  }

  /// Replaces the wanted values of whole nests with the stored ones.
  FAKEQUANT_HOST_DEVICE FAKEQUANT_HOST_NOINLINE void store(
      float* values, std::int64_t count, bool are_learned = false) const noexcept {
    using V = One<float>;
    for (float* nest = values; nest < values + count; nest += groups_) {
      const auto wanted = [=](int i) { return nest[i]; };
      const V shared(are_learned ? learned_outer(wanted) : outer(wanted));
      for (int i = 0; i < groups_; ++i) nest[i] = (*this)(V(nest[i]), shared, 0).value;
    }
  }

 private:
  ScaleStore outer_;
  int groups_;
  float lowest_;
  float highest_;
  float farthest_;
  float least_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
