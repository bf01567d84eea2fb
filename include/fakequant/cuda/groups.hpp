// What a GPU thread reads and writes once for each group.
#pragma once

#include <cstdint>

#include "fakequant/formulas/estimator.hpp"
#include "fakequant/formulas/scale.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// The scale is NaN if a parameter is bad.
using Group = detail::Group<One<float>>;

/// A dense array of floats or of 32-bit integers, or none.
struct Numbers {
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
  Numbers zero_point;
  float usual_zero_point;
  float lowest_zero_point;
  float highest_zero_point;
  float least_scale = 0;
  bool allows_fractions = false;
  bool allows_zero = false;  // these two are of the scale
  bool allows_signs = false;

  FAKEQUANT_FORMULA Group operator()(std::int64_t group) const {
    using V = One<float>;
    const V lowest(lowest_zero_point);
    const V highest(highest_zero_point);
    const V s(scale[group]);
    const V z(zero_point.data != nullptr ? zero_point.get(group) : usual_zero_point);
    const V size = allows_signs ? magnitude(s) : s;
    const bool good =
        is_finite(s.value) && is_finite(z.value) &&
        ((s == V(0)).set ? allows_zero : ((size > V(0)) & (size >= V(least_scale))).set) &&
        (clamp(z, lowest, highest) == z).set && (allows_fractions || (round_half_even(z) == z).set);
    return {good ? s : quiet_nan<V>(), select(lowest == highest, lowest, z)};
  }
};

/// The same for an estimator's raw values.
template <class E>
struct RawParams {
  E estimator;
  Numbers arrays[E::kRaws];
  ScaleStore store;
  bool stores;
  bool has_offset;

  FAKEQUANT_FORMULA One<float> raw(int k, std::int64_t group) const {
    return One<float>(arrays[k].data != nullptr ? arrays[k].get(group) : 0);
  }

  FAKEQUANT_FORMULA Group operator()(std::int64_t group) const {
    One<float> values[E::kRaws];
    bool good = true;
    FAKEQUANT_UNROLLED
    for (int k = 0; k < E::kRaws; ++k) good = is_finite((values[k] = raw(k, group)).value) && good;
    Group mapped = estimator.group(values);
    if (stores) mapped.scale = store.learned(mapped.scale);
    if (has_offset) mapped.zero_point = store.nearest(mapped.zero_point);
    return {good ? mapped.scale : quiet_nan<One<float>>(), mapped.zero_point};
  }
};

// Each kind of total holds two values. It starts as `none()`, and its `merge` is commutative.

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
  Numbers zero_point;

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

template <class E>
struct WriteGradients {
  RawParams<E> params;
  double gradient_scale;
  GradientArray targets[E::kRaws];

  FAKEQUANT_FORMULA void operator()(std::int64_t group, const Sums& sums) const {
    const Group mapped = params(group);
    const Number scale(mapped.scale.value);
    GroupSums at{{scale, Number(mapped.zero_point.value)},
                 Number(gradient_scale),
                 {Number(sums.first), Number(sums.second)},
                 {}};
    FAKEQUANT_UNROLLED
    for (int k = 0; k < E::kRaws; ++k) at.raw[k] = Number(params.raw(k, group).value);
    FAKEQUANT_UNROLLED
    for (int k = 0; k < E::kRaws; ++k)
      targets[k].write(group, select(is_nan(scale), scale, params.estimator.gradient(k, at)));
  }
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
