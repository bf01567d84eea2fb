// Where a thread gets the parameters of a group. A source has
//
//     know(number)          what is known of that group: at least its checked `group`
//     values<V, F>(known)   the GroupValues that the formula F gets from that
#pragma once

#include <cstdint>

#include "fakequant/cuda/param_checks.hpp"
#include "fakequant/cuda/pass.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

template <class T>
struct Known {
  Group<One<T>> group;
};

template <class V, class T>
FAKEQUANT_FORMULA GroupValues<V, 2> in_lanes(const Group<One<T>>& group) {
  return {V(group.scale.value), {V(group.scale.value), V(group.zero_point.value), V(0)}};
}

/// For a formula that has no parameters.
template <class T>
struct NoParams {
  static constexpr bool kGoesAcross = false;

  FAKEQUANT_FORMULA static Known<T> know(std::int64_t /*number*/) {
    return {{One<T>(1), One<T>(0)}};
  }

  template <class V, class F>
  FAKEQUANT_FORMULA static GroupValues<V, 0> values(const Known<T>& /*known*/) {
    return {V(1), {V(0)}};
  }
};

/// Scales and zero points in arrays: the caller's, or those that another kernel has staged.
template <class T>
struct GivenParams {
  static constexpr bool kGoesAcross = true;

  ParamCheck<T> check;
  T usual_zero_point;
  Array scale;
  Array zero_point;
  const float* tensor_scale = nullptr;  // if it lies on the device

  FAKEQUANT_FORMULA Known<T> know(std::int64_t number) const {
    const One<T> s = scale.get<T>(number);
    if (zero_point.data == nullptr) return {{check.scale(s), One<T>(usual_zero_point)}};
    const One<T> z = zero_point.get<T>(number);
    return {check.with_zero_point(check.scale(s), z)};
  }

  template <class V, class F>
  FAKEQUANT_FORMULA static GroupValues<V, 2> values(const Known<T>& known) {
    return in_lanes<V>(known.group);
  }

  bool takes_strips() const {
    const auto is_aligned = [](Array array) {
      array.first = 0;  // a window starts at a multiple of any width
      return takes_packets(array, false);
    };
    return is_aligned(scale) && is_aligned(zero_point);
  }

  /// Those of the groups from this one on, a lane each.
  template <class V>
  FAKEQUANT_FORMULA GroupValues<V, 2> across(std::int64_t number) const {
    V s = load_lanes<V>(scale, number - scale.first);
    V z(usual_zero_point);
    FAKEQUANT_LANES
    for (One<T>& lane : s.at) lane = check.scale(lane);
    if (zero_point.data != nullptr) {
      z = load_lanes<V>(zero_point, number - zero_point.first);
      FAKEQUANT_LANES
      for (int i = 0; i < V::kWidth; ++i) {
        const Group<One<T>> group = check.with_zero_point(s.at[i], z.at[i]);
        s.at[i] = group.scale;
        z.at[i] = group.zero_point;
      }
    }
    return {s, {s, z, V(0)}};
  }
};

/// An estimator's raw values, which each thread turns into a scale and a zero point.
template <class T, class E>
struct RawParams {
  static constexpr bool kGoesAcross = false;

  struct Known {
    Group<One<T>> group;
    One<T> raw[E::kRaws];
  };

  E estimator;
  ParamCheck<T> check;
  ScaleStore store;
  NestStore nest;
  Divider nest_size;
  bool stores;
  bool is_nested;
  bool has_offset;
  Array raws[E::kRaws] = {};
  bool is_shared[E::kRaws] = {};

  RawParams(const E& made, const Scheme& scheme)
      : estimator(made),
        check(scheme, 1),
        store(scheme, storage_of(scheme)),
        nest(scheme),
        nest_size(nest.groups()),
        stores(has_scale_settings(scheme)),
        is_nested(scheme.nested.has_value()),
        has_offset(detail::has_offset(scheme)) {}

  FAKEQUANT_FORMULA Known know(std::int64_t number) const {
    using F = One<float>;
    Known known = unstored(number);
    auto& [scale, zero_point] = known.group;
    const auto is_bad = is_nan(scale);
    if (stores) {
      Group<F> stored{F(range_end(scale.value)), F(range_end(zero_point.value))};
      if (rarely(is_nested)) {
        stored = nested(number, stored);
      } else {
        stored.scale = store.learned(stored.scale);
        if (has_offset) stored.zero_point = store.nearest(stored.zero_point);
      }
      scale = nan_where(is_bad, One<T>(stored.scale.value));
      zero_point = One<T>(stored.zero_point.value);
    }
    if constexpr (!E::kGroupsAreValid)
      known.group = check.with_zero_point(check.scale(scale), zero_point);
    return known;
  }

  template <class V, class F>
  FAKEQUANT_FORMULA static GroupValues<V, F::kParams> values(const Known& known) {
    constexpr int kFirst = kQuantizes<F> ? 2 : 0;
    One<T> params[kFirst + kRawParams<F> + 2] = {known.group.scale, known.group.zero_point};
    if constexpr (kRawParams < F >> 0)
      E::template group_params<kRawParams<F>>(known.raw, params + kFirst);
    GroupValues<V, F::kParams> all{V(known.group.scale.value), {}};
    FAKEQUANT_UNROLLED
    for (int k = 0; k != F::kParams; ++k) all.params[k] = V(params[k].value);
    return all;
  }

 private:
  FAKEQUANT_FORMULA Known unstored(std::int64_t number) const {
    Known known;
    bool good = true;
    FAKEQUANT_UNROLLED
    for (int k = 0; k < E::kRaws; ++k) {
      known.raw[k] = One<T>(0);
      if (raws[k].data == nullptr) continue;
      known.raw[k] = raws[k].template get<T>(is_shared[k] ? 0 : number);
      good = good && is_finite(known.raw[k].value);
    }
    known.group = estimator.group(known.raw);
    if (!good) known.group.scale = quiet_nan<One<T>>();
    return known;
  }

  /// Each thread reads its group's whole nest.
  FAKEQUANT_FORMULA Group<One<float>> nested(std::int64_t number, Group<One<float>> wanted) const {
    const std::int64_t first = nest_size.quotient(number) * nest.groups();
    FAKEQUANT_ROLLED
    for (int k = 0; k < (has_offset ? 2 : 1); ++k) {
      const One<float> outer(nest.learned_outer([&](int i) {
        const Group<One<T>> other = unstored(first + i).group;
        return range_end(k == 0 ? other.scale.value : other.zero_point.value);
      }));
      const One<float> stored =
          nest(k == 0 ? One<float>(wanted.scale) : One<float>(wanted.zero_point), outer, 0);
      if (k == 0) wanted.scale = stored;
      if (k == 1) wanted.zero_point = stored;
    }
    return wanted;
  }
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
