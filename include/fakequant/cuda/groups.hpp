// What a GPU thread reads and writes once for each group.
#pragma once

#include <cfloat>
#include <cstdint>

#include "fakequant/formulas/learned.hpp"
#include "fakequant/formulas/scale.hpp"

namespace fakequant::detail::gpu {
inline namespace FAKEQUANT_ABI {

/// The scale is NaN if either parameter is bad.
using Group = ScaleAndZero<One<float>>;

/// A dense array of floats or of 32-bit integers, or none.
struct ZeroPoints {
  void* data = nullptr;
  bool are_integers = false;

  FAKEQUANT_FORMULA float get(std::int64_t i) const {
    return are_integers ? static_cast<float>(static_cast<const std::int32_t*>(data)[i])
                        : static_cast<const float*>(data)[i];
  }

  FAKEQUANT_FORMULA void set(std::int64_t i, float value) const {
    if (are_integers) {
      static_cast<std::int32_t*>(data)[i] = static_cast<std::int32_t>(value);
    } else {
      static_cast<float*>(data)[i] = value;
    }
  }
};

/// Scales and zero points on the device, where only the thread that reads them can check them.
struct DeviceParams {
  const float* scale;
  ZeroPoints zero_point;
  float usual_zero_point;
  float lowest_zero_point;
  float highest_zero_point;
  float least_scale = 0;
  bool allows_fractions = false;
  bool is_raw = false;  // LSQ's parameters, as the optimizer has them

  FAKEQUANT_FORMULA Group operator()(std::int64_t group) const {
    using V = One<float>;
    const V lowest(lowest_zero_point);
    const V highest(highest_zero_point);
    V s(scale[group]);
    V z(zero_point.data != nullptr ? zero_point.get(group) : usual_zero_point);
    bool good = is_finite(s.value) && is_finite(z.value);
    if (is_raw) {
      s = LsqStep{least_scale}(s);
      z = LsqZeroPoint<typename V::Element>{lowest.value, highest.value}(z);
    }
    good = good && ((s > V(0)) & (s >= V(least_scale))).set &&
           (clamp(z, lowest, highest) == z).set &&
           (allows_fractions || (round_half_even(z) == z).set);
    return {good ? s : quiet_nan<V>(), select(lowest == highest, lowest, z)};
  }
};

// A total has two values, `none()` and a commutative `merge`.

struct Sums {
  double first;
  double second;

  FAKEQUANT_FORMULA static Sums none() { return {0, 0}; }
  FAKEQUANT_FORMULA void merge(const Sums& other) {
    first += other.first;
    second += other.second;
  }
};

/// The least and the greatest value.
template <class T>
struct Extremes {
  T first;
  T second;

  FAKEQUANT_FORMULA static Extremes none() {
    return {infinity<One<T>>().value, negative_infinity<One<T>>().value};
  }
  /// NaNs in `other` are dropped.
  FAKEQUANT_FORMULA void merge(const Extremes& other) {
    first = min(One<T>(other.first), One<T>(first)).value;
    second = max(One<T>(other.second), One<T>(second)).value;
  }
};

template <class T>
struct WriteExtremes {
  T* least;
  T* most;

  FAKEQUANT_FORMULA void operator()(std::int64_t group, const Extremes<T>& range) const {
    least[group] = range.first;
    most[group] = range.second;
  }
};

/// Either array may be null.
struct WriteFit {
  RangeToScale rule;
  float* scale;
  ZeroPoints zero_point;

  template <class T>
  FAKEQUANT_FORMULA Group fit(const Extremes<T>& range) const {
    return rule(One<float>(range_end(range.first)), One<float>(range_end(range.second)));
  }

  FAKEQUANT_FORMULA void write(std::int64_t group, const Group& fitted) const {
    if (scale != nullptr) scale[group] = fitted.scale.value;
    if (zero_point.data != nullptr) zero_point.set(group, fitted.zero_point.value);
  }

  template <class T>
  FAKEQUANT_FORMULA void operator()(std::int64_t group, const Extremes<T>& range) const {
    write(group, fit(range));
  }
};

struct GradientArray {
  float* data;
  bool accumulates;

  FAKEQUANT_FORMULA void write(std::int64_t i, One<double> gradient) const {
    if (data == nullptr) return;
    const One<float> value(gradient.value);
    data[i] = (accumulates ? One<float>(data[i]) + value : value).value;
  }
};

struct WriteLsqGradients {
  DeviceParams params;
  double factor;
  GradientArray scale;
  GradientArray zero_point;

  FAKEQUANT_FORMULA void operator()(std::int64_t group, const Sums& sums) const {
    using V = One<double>;
    const V step(params(group).scale.value);
    const V gradient = lsq_step_gradient(sums.first, V(params.scale[group]), factor);
    scale.write(group, select(is_nan(step), step, gradient));
    zero_point.write(group, lsq_zero_point_gradient(sums.second, step.value, factor));
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail::gpu
