// Which scales and zero points a scheme accepts.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "fakequant/core/element.hpp"
#include "fakequant/scheme/nested_scales.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Widens a positive value. A plain conversion would give 0 for a subnormal under flush-to-zero.
inline double exact_double(float value) {
  const std::uint32_t bits = bits_of(value);
  return bits < 0x800000U ? bits * 0x1p-149 : value;
}
inline double exact_double(double value) { return value; }

/// What a positive finite scale must be and is not, or null if the scheme accepts it.
FAKEQUANT_NOINLINE inline const char* fault_of_scale(const Scheme& scheme, double scale,
                                                     double tensor_scale) {
  const ScaleStorage& storage = storage_of(scheme);
  if (!scheme.nested && !storage.has(scale)) return storage.holds;
  const ScaleStorage& of_rule = info(scheme.scale_rule).storage;
  if (!of_rule.has(scale)) return of_rule.holds;
  if (storage.has_tensor_scale && scale * tensor_scale > FLT_MAX)
    return "small enough to multiply by the tensor scale";
  const bool inverted = info(scheme.convention).inverts_scale() || storage.has_tensor_scale;
  return inverted && scale * tensor_scale < 0x1p-127 ? "large enough to have a reciprocal"
                                                     : nullptr;
}

[[noreturn]] inline void refuse_scale_bytes(const char* op) {
  fail(op, {"the scales are bytes, as scale_codes gives them; pass their values, as "
            "QParams::scale() has them"});
}

/// Some of the bytes that store MX and NVFP4 scales would pass for scales themselves.
inline void check_scale_type(const char* op, const Scheme& scheme, ElementType type) {
  if (storage_of(scheme).bits == 8 && type == ElementType::uint8) refuse_scale_bytes(op);
}

/// The tensor scale in use: the scheme's if it has one, for which 1 may be given.
inline float tensor_scale_of(const char* op, const Scheme& scheme, float given) {
  const float own = scheme.tensor_scale.value_or(given);
  if (rarely(scheme.tensor_scale.has_value()) && given != 1 && bits_of(given) != bits_of(own))
    fail(op, {"the scheme has the tensor scale ", own, ", but the parameters have ", given});
  return own;
}

/// Checks take a block of values at a time, in a loop that compilers turn into vector code.
inline constexpr int kScreened = 32;

/// Whether all of a block's values are among the usual ones of a scheme, which need no closer look.
template <class T>
class UsualValues {
 public:
  static UsualValues scales(const Scheme& scheme, float tensor_scale) {
    UsualValues usual(scheme.signed_scales, tensor_scale);
    if (!scheme.nested) usual.store_in(storage_of(scheme));
    usual.store_in(info(scheme.scale_rule).storage);
    return usual;
  }

  static UsualValues offsets(const Scheme& scheme) {
    UsualValues usual(true, 1);
    if (!scheme.nested) usual.store_in(storage_of(scheme));
    return usual;
  }

  FAKEQUANT_FORMULA bool has(T value) const noexcept {
    const Bits size = bits_of(value) & ~Layout::kSign;
    return (bits_of(value) & zero_bits_) == 0 && size >= least_ && size <= most_;
  }

  /// The first place from `i` on that may have another value.
  std::int64_t skip(const T* values, std::int64_t i, std::int64_t count) const {
    for (; i % kScreened == 0 && i + kScreened <= count; i += kScreened) {
      Bits all = 0;
      Bits beyond = 0;
      for (int k = 0; k < kScreened; ++k) {
        const auto bits = read_as<Bits>(values + i, k);
        all |= bits;
        beyond |= ((bits & ~Layout::kSign) - least_) | (most_ - (bits & ~Layout::kSign));
      }
      if (((all & zero_bits_) | (beyond & Layout::kSign)) != 0) break;
    }
    return i;
  }

 private:
  using Layout = FloatLayout<T>;
  using Bits = BitsOf<T>;

  /// Normal numbers, that stay normal when they are multiplied by the tensor scale.
  UsualValues(bool is_signed, float tensor_scale) : zero_bits_(is_signed ? 0 : Layout::kSign) {
    const int exponent = exponent_of(tensor_scale);
    least_ = bits_of(power_of_two<T>(-126 - std::min(exponent, 0)));
    most_ = bits_of(power_of_two<T>(126 - std::max(exponent, 0)));
  }

  /// Keeps only those that the storage has.
  void store_in(const ScaleStorage& storage) {
    if (storage.kind == ScaleStorage::kFloat) return;
    zero_bits_ |= (Bits{1} << (Layout::kMantissaBits - storage.format.mantissa_bits)) - 1;
    if (storage.kind != ScaleStorage::kSmallFloat) return;
    least_ = std::max(least_, bits_of(power_of_two<T>(1 - storage.format.bias)));
    most_ = std::min(most_, bits_of(static_cast<T>(largest_value(storage.format))));
  }

  Bits zero_bits_;
  Bits least_;
  Bits most_;
};

/// Whether they are all whole numbers in a range that is not wide.
template <class T>
FAKEQUANT_NOINLINE bool are_codes(const T* values, std::int64_t count, const IntFormat& range) {
  if (is_wide(range)) return false;
  const auto lowest = static_cast<std::uint32_t>(range.qmin);
  const auto width = static_cast<std::uint32_t>(range.qmax - range.qmin);
  const BitsOf<T> most = bits_of(T(0x1p24));
  std::uint32_t odd = 0;
  const auto look_at = [&](std::int64_t i) {
    const auto bits = read_as<BitsOf<T>>(values, i);
    const BitsOf<T> size = bits & ~FloatLayout<T>::kSign;
    const BitsOf<T> small = size > most ? 0 : ~BitsOf<T>{0};
    const auto whole = static_cast<std::int32_t>(bit_cast<T>(bits & small));
    const BitsOf<T> again = bit_cast<BitsOf<T>>(static_cast<T>(whole)) & ~FloatLayout<T>::kSign;
    odd |= (again != size ? 1 : 0) | (static_cast<std::uint32_t>(whole) - lowest > width ? 1 : 0);
  };
  std::int64_t i = 0;
  for (; i + kScreened <= count; i += kScreened) {
    for (int k = 0; k < kScreened; ++k) look_at(i + k);
  }
  for (; i < count; ++i) look_at(i);
  return odd == 0;
}

inline void check_tensor_scale(const char* op, const Scheme& scheme, float tensor_scale) {
  if (!is_positive_finite(tensor_scale) || tensor_scale < 0x1p-126F) {
    fail(op, {"the tensor scale must be positive, finite and normal, got ", tensor_scale});
  }
  if (tensor_scale != 1 && !storage_of(scheme).has_tensor_scale) {
    fail(op, {"only the nvfp4 scale rule has a tensor scale, got ", tensor_scale});
  }
}

template <class T>
void check_scales(const char* op, const Scheme& scheme, const T* scales, std::int64_t count,
                  float tensor_scale) {
  check_tensor_scale(op, scheme, tensor_scale);
  const bool is_free = storage_of(scheme).kind == ScaleStorage::kFloat;
  const bool takes_zero = takes_zero_scales(scheme);
  const auto usual = UsualValues<T>::scales(scheme, tensor_scale);
  for (std::int64_t i = 0; (i = usual.skip(scales, i, count)) < count; ++i) {
    const T size = scheme.signed_scales ? std::abs(scales[i]) : scales[i];
    if (!is_positive_finite(size)) {
      if (takes_zero && bits_of(size) << 1 == 0) continue;
      const char* sign = takes_zero ? "zero or positive, and " : "positive and ";
      fail(op,
           {"scale ", i, " must be ", scheme.signed_scales ? "" : sign, "finite, got ", scales[i]});
    }
    if (is_free && size >= T(0x1p-126)) continue;
    if (const char* fault = fault_of_scale(scheme, exact_double(size), tensor_scale)) {
      fail(op, {"scale ", i, " of '", scheme, "' must be ", fault, ", got ", scales[i]});
    }
  }
  if (scheme.nested) check_nests(op, scheme, *scheme.nested, "scales", scales, count);
}

template <class T>
FAKEQUANT_NOINLINE void check_offsets(const char* op, const Scheme& scheme, const T* offsets,
                                      std::int64_t count) {
  const ScaleStorage& storage = storage_of(scheme);
  const auto usual = UsualValues<T>::offsets(scheme);
  for (std::int64_t i = 0; (i = usual.skip(offsets, i, count)) < count; ++i) {
    if (!is_finite(offsets[i])) fail(op, {"offset ", i, " must be finite, got ", offsets[i]});
    if (scheme.nested || offsets[i] == 0 || storage.has(std::abs(offsets[i]))) continue;
    fail(op, {"offset ", i, " of '", scheme, "' must be ", storage.holds, ", got ", offsets[i]});
  }
  if (scheme.nested) check_nests(op, scheme, *scheme.nested, "offsets", offsets, count);
}

template <class T>
void check_zero_points(const char* op, const Scheme& scheme, const T* zero_points,
                       std::int64_t count) {
  if (rarely(has_offset(scheme))) return check_offsets(op, scheme, zero_points, count);
  const auto [qmin, qmax] = scheme.format.codes();
  const bool symmetric = scheme.symmetry == Symmetry::symmetric;
  const bool fixed = !has_zero_point(scheme);
  const bool any = info(scheme.convention).zero_point == ConventionRow::kAny;
  const std::int64_t usual = default_zero_point(scheme);
  if (are_codes(zero_points, count, fixed ? IntFormat{usual, usual} : IntFormat{qmin, qmax}))
    return;
  for (std::int64_t i = 0; i < count; ++i) {
    const double z = zero_points[i];
    if (!is_finite(z)) fail(op, {"zero point ", i, " must be finite, got ", z});
    if (fixed && z != static_cast<double>(usual)) {
      fail(op, {"zero point ", i, " must be ", usual, " for ",
                symmetric ? "symmetric " : "a range beyond 2^24, ", scheme.format, ", got ", z});
    }
    if (!fixed && !any &&
        (z < static_cast<double>(qmin) || z > static_cast<double>(qmax) || !is_whole(z))) {
      fail(op, {"zero point ", i, " must be an integer in [", qmin, ",", qmax, "], got ", z});
    }
  }
}

/// Parameters of rank 0 or 1 are flat, and checked by count; others must match the grid.
inline void check_fits_grid(const char* op, const char* name, const Shape& parameters,
                            const Granularity& granularity, const Shape& tensor,
                            const Shape& grid) {
  const bool counted = parameters.elements() == grid.elements();
  if (counted && (parameters.rank() <= 1 || same_grid(parameters, grid))) return;
  const std::string subject = join({granularity, " of a ", tensor, " tensor needs "});
  if (counted) fail(op, {subject, name, " of shape ", grid, ", got ", parameters});
  fail(op, {subject, grid.elements(), " ", name, ", got ", parameters.elements()});
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
