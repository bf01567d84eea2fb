// The range of each group, as observers measure and keep it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "fakequant/core/undo.hpp"
#include "fakequant/ops/op.hpp"
#include "fakequant/scheme/state.hpp"

namespace fakequant::detail {

/// The extremes of each group of x.
template <class T>
FAKEQUANT_BOUNDARY Ranges<T> ranges_op(const char* op, const Layout& x,
                                       const Granularity& granularity, const Options& options,
                                       Arena& arena) {
  return Call<T>(op, x, granularity, options).ranges(arena);
}
FAKEQUANT_PREBUILT_OP(ranges_op);

/// Fits the parameters of a grid of groups to their ranges, reusing the memory of `target`.
template <class T>
FAKEQUANT_BOUNDARY void fit_op(const Scheme& scheme, const Shape& grid, const T* least,
                               const T* most, QParams& target) {
  const StandardFloats floats;
  Arena arena;
  const Fitted fitted = fit_scheme(scheme, least, most, grid.elements(), arena);
  QParamsAccess::assign(target, scheme, grid, fitted.scale, fitted.zero_point, fitted.tensor_scale);
}
FAKEQUANT_PREBUILT_OP(fit_op);

// These loops are behind the boundary because a step runs them, and a Debug build would be slow.

template <class T>
FAKEQUANT_BOUNDARY void widen_ends(double* least, double* most, const T* other_least,
                                   const T* other_most, std::size_t count) {
  const StandardFloats floats;
  const auto widen_lanes = [=](auto zeros, std::int64_t i) FAKEQUANT_INLINE_LAMBDA {
    min(zeros.load(least + i), zeros.load(other_least + i)).store(least + i);
    max(zeros.load(most + i), zeros.load(other_most + i)).store(most + i);
  };
  for_lanes<double>(static_cast<std::int64_t>(count), widen_lanes);
}
FAKEQUANT_PREBUILT_OP(widen_ends);

template <class T>
FAKEQUANT_BOUNDARY void clear_ends(std::vector<T>& least, std::vector<T>& most, std::size_t count) {
  most.reserve(count);
  least.assign(count, infinity<One<T>>().value);
  most.assign(count, negative_infinity<One<T>>().value);
}
FAKEQUANT_PREBUILT_OP(clear_ends);

/// No count is larger, so that two can always be added.
inline constexpr std::int64_t kMostCount = INT64_MAX / 4;

inline std::int64_t add_counts(std::int64_t a, std::int64_t b) {
  return std::min(a + b, kMostCount);
}

FAKEQUANT_LAZY std::int64_t load_count(const char* op, const State& state,
                                       const std::string& name) {
  const std::int64_t count = state_array<std::int64_t>(op, state, name.c_str(), 1)[0];
  if (count < 0 || count > kMostCount) fail(op, {"the state has a count of ", count});
  return count;
}

FAKEQUANT_LAZY void check_same_scheme(const char* op, const Scheme& own, const Scheme& other) {
  if (other == own) return;
  fail(op, {"cannot merge '", other, "' into '", own, "': ", scheme_difference(own, other)});
}

/// Each range must be finite and in order, or else +inf and -inf. A message puts the number of a
/// bad one between `before` and `after`.
template <class T>
FAKEQUANT_TAGGED void check_ranges(const char* op, Span<const T> least, Span<const T> most,
                                   const char* before, const char* after = "") {
  using Bits = FloatLayout<T>;
  for (std::size_t i = 0; i < least.size(); ++i) {
    const bool none =
        bits_of(least[i]) == Bits::kInfinity && bits_of(most[i]) == (Bits::kInfinity | Bits::kSign);
    if (!none && !(is_finite(least[i]) && is_finite(most[i]) && least[i] <= most[i]))
      fail(op, {before, i, after, " has the range [", least[i], ", ", most[i], "]"});
  }
}

/// The ends of each group; +inf and -inf for a group that has none yet.
struct Bounds {
  std::vector<double> least;
  std::vector<double> most;
  std::int64_t non_finite = 0;

  std::size_t size() const { return least.size(); }
  bool has(std::size_t group) const { return is_finite(least[group]); }

  FAKEQUANT_NOINLINE bool has_any() const {
    for (std::size_t i = 0; i < size(); ++i) {
      if (has(i)) return true;
    }
    return false;
  }

  /// After this, growing to so many groups cannot fail.
  FAKEQUANT_LAZY void reserve(std::size_t groups) {
    least.reserve(groups);
    most.reserve(groups);
  }

  FAKEQUANT_LAZY void remember(Undo& undo, std::size_t groups) {
    undo.save_vector(least, groups);
    undo.save_vector(most, groups);
    undo.save(non_finite);
  }

  FAKEQUANT_LAZY void clear(std::size_t groups) {
    clear_ends(least, most, groups);
    non_finite = 0;
  }

  FAKEQUANT_LAZY void widen_group(std::size_t group, double other_least, double other_most) {
    widen_ends(&least[group], &most[group], &other_least, &other_most, 1);
  }

  /// Widens `count` groups from `first` on, by the other's from `others_first` on.
  FAKEQUANT_LAZY void widen_part(std::size_t first, const Bounds& other, std::size_t others_first,
                                 std::size_t count) {
    widen_ends(least.data() + first, most.data() + first, other.least.data() + others_first,
               other.most.data() + others_first, count);
  }

  FAKEQUANT_LAZY void widen(const Bounds& other) {
    widen_part(0, other, 0, size());
    non_finite = add_counts(non_finite, other.non_finite);
  }

  template <class T>
  FAKEQUANT_TAGGED void widen(const Ranges<T>& other) {
    widen_ends<T>(least.data(), most.data(), other.least, other.most, size());
    non_finite = add_counts(non_finite, other.non_finite);
  }

  FAKEQUANT_LAZY void save_ends(State& state, const std::string& prefix) const {
    state[prefix + "min"] = least;
    state[prefix + "max"] = most;
  }

  FAKEQUANT_LAZY void save(State& state, const std::string& prefix) const {
    save_ends(state, prefix);
    state[prefix + "non_finite"] = std::vector<std::int64_t>{non_finite};
  }

  FAKEQUANT_LAZY void load_ends(const char* op, const State& state, const std::string& prefix,
                                std::size_t groups) {
    const auto& saved_least = state_array<double>(op, state, (prefix + "min").c_str(), groups);
    const auto& saved_most = state_array<double>(op, state, (prefix + "max").c_str(), groups);
    check_ranges<double>(op, saved_least, saved_most, "group ", " of the state");
    least = saved_least;
    most = saved_most;
  }

  FAKEQUANT_LAZY void load(const char* op, const State& state, const std::string& prefix,
                           std::size_t groups) {
    load_ends(op, state, prefix, groups);
    non_finite = load_count(op, state, prefix + "non_finite");
  }
};

}  // namespace fakequant::detail
