// The checks of scheme/parameter_checks.hpp, for values that only a kernel can see. A bad scale or
// zero point becomes a scale of NaN.
#pragma once

#include <cfloat>
#include <cstdint>
#include <limits>

#include "fakequant/cuda/strip.hpp"
#include "fakequant/formulas/scale.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// A ScaleStorage, as a test.
class StoredSizes {
 public:
  explicit StoredSizes(const ScaleStorage& storage)
      : kept_bits_(storage.kind == ScaleStorage::kFloat ? 52 : storage.format.mantissa_bits) {
    if (storage.kind != ScaleStorage::kSmallFloat) return;
    least_exponent_ = 1 - storage.format.bias;
    largest_ = largest_value(storage.format);
  }

  /// Whether a positive finite number is one of them.
  FAKEQUANT_FORMULA bool has(double size) const {
    const int exponent = exponent_of(size);
    const int kept = kept_bits_ - (exponent < least_exponent_ ? least_exponent_ - exponent : 0);
    return size <= largest_ && kept >= 0 && bits_of(size) << 11 << (kept + 1) == 0;
  }

 private:
  int kept_bits_;
  int least_exponent_ = -1074;
  double largest_ = DBL_MAX;
};

template <class T>
class ParamCheck {
 public:
  using V = One<T>;

  /// With `for_codes`, levels must be whole numbers.
  ParamCheck(const Scheme& scheme, float tensor_scale, bool for_codes = false)
      : usual_scales_(UsualValues<T>::scales(scheme, tensor_scale)),
        usual_offsets_(UsualValues<T>::offsets(scheme)),
        own_(scheme.nested ? kFloatScales : storage_of(scheme)),
        of_rule_(info(scheme.scale_rule).storage),
        lowest_(static_cast<T>(default_zero_point(scheme))),
        has_offset_(detail::has_offset(scheme)),
        takes_zero_(takes_zero_scales(scheme)),
        is_signed_(scheme.signed_scales) {
    const ConventionRow& convention = info(scheme.convention);
    if (storage_of(scheme).has_tensor_scale) most_ = double{FLT_MAX} / tensor_scale;
    if (convention.inverts_scale() || storage_of(scheme).has_tensor_scale)
      least_ = 0x1p-127 / tensor_scale;
    if (!has_zero_point(scheme)) return;
    const bool any = convention.zero_point == ConventionRow::kAny;
    highest_ = any ? std::numeric_limits<T>::max() : static_cast<T>(scheme.format.highest());
    lowest_ = any ? -highest_ : static_cast<T>(scheme.format.lowest());
    takes_fractions_ = any && !(for_codes && convention.has_fractional_levels());
  }

  bool has_offset() const { return has_offset_; }

  FAKEQUANT_FORMULA V scale(V s) const {
    if (!rarely(!usual_scales_.has(s.value))) return s;
    const double size = One<double>((is_signed_ ? magnitude(s) : s).value).value;
    const bool good = size == 0 ? takes_zero_
                                : is_positive_finite(size) && size >= least_ && size <= most_ &&
                                      own_.has(size) && of_rule_.has(size);
    return good ? s : quiet_nan<V>();
  }

  /// The scale has passed through `scale`.
  FAKEQUANT_FORMULA Group<V> with_zero_point(V s, V z) const {
    bool good = true;
    if (!has_offset_) {
      good = within(z, V(lowest_), V(highest_)).set &&
             (takes_fractions_ || (round_half_even(z) == z).set);
      z = select(V(lowest_) == V(highest_), V(lowest_), z);  // not -0
    } else if (rarely(!usual_offsets_.has(z.value))) {
      const double size = One<double>(magnitude(z).value).value;
      good = size == 0 || (is_finite(size) && own_.has(size));
    }
    return {good ? s : quiet_nan<V>(), z};
  }

 private:
  UsualValues<T> usual_scales_;
  UsualValues<T> usual_offsets_;
  StoredSizes own_;
  StoredSizes of_rule_;
  double least_ = 0;  // of the scales
  double most_ = DBL_MAX;
  T lowest_;  // of the zero points
  T highest_ = lowest_;
  bool has_offset_;
  bool takes_zero_;
  bool is_signed_;
  bool takes_fractions_ = false;
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
