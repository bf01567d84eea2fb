// A search for the parameters with the least weighted squared error, under any scheme.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "fakequant/ops/dynamic.hpp"

namespace fakequant {

struct SearchSettings {
  /// What each squared error is multiplied by: a number for each column, such as the mean square of
  /// the input that it meets. It may also span more of the last axes. By default it is 1.
  AnyView importance = {};

  /// Up to 256 scales to try, as multiples of the one that the scheme's rule asks for. By default
  /// they are chosen for the scheme.
  std::vector<float> ratios = {};

  /// Whether each candidate's levels also get the scale, and any offset, that fits them best.
  bool refit = true;
};

namespace detail {
namespace FAKEQUANT_ABI {

/// Whether `count` is the number of elements along some of the last axes.
inline bool spans_last_axes(std::int64_t count, const Shape& shape) {
  std::int64_t elements = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if ((elements *= shape[axis]) == count) return true;
  }
  return count == elements;
}

template <class = void>
Span<const float> read_importance(const char* op, const Layout& importance, const Shape& shape,
                                  Arena& arena) {
  if (!importance.given) return {};
  const std::int64_t count = importance.size();
  const Shape& own = importance.shape;
  const bool rows_match =
      own.rank() < 2 || shape.rank() == 0 || own[own.rank() - 1] == shape[shape.rank() - 1];
  if (!spans_last_axes(count, shape) || !rows_match)
    fail(op, {"a ", shape, " tensor needs an importance for each column, got ", own});
  const double* given = read_values<double>(importance, arena);
  One<double> most(DBL_MIN);
  for (std::int64_t i = 0; i < count; ++i)
    most = max(most, One<double>(check_not_negative(op, "each importance", given[i])));
  // Only their ratios matter, and dividing by a power of two changes none.
  auto* scaled = arena.borrow<float>(count);
  for (std::int64_t i = 0; i < count; ++i)
    scaled[i] = One<float>((One<double>(given[i]) / power_below(most)).value).value;
  return {scaled, static_cast<std::size_t>(count)};
}

}  // namespace FAKEQUANT_ABI

template <class T>
FAKEQUANT_BOUNDARY void search_op(const char* op, const Layout& x, const Scheme& scheme,
                                  const SearchSettings& search, QParams& target,
                                  const Options& options) {
  Call<T> call(op, x, check_scheme(op, scheme).granularity, options);
  if (search.ratios.size() > kMostCandidates)
    fail(op, {"takes at most ", kMostCandidates, " ratios, got ", search.ratios.size()});
  for (const float ratio : search.ratios) {
    if (!is_positive_finite(scheme.signed_scales ? std::abs(ratio) : ratio)) {
      fail(op,
           {"each ratio must be finite, and positive unless the scales are signed, got ", ratio});
    }
  }
  const auto importance = read_importance(op, search.importance, x.shape, call.arena());
  const Fitted fitted = call.fit(scheme);
  call.improve(scheme, search.ratios, search.refit, importance, fitted);
  call.deliver(scheme, fitted, {nullptr, nullptr, nullptr, &target});
}
FAKEQUANT_PREBUILT_OP(search_op);

}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// The parameters with the least weighted squared error among many, each scored as it is stored.
/// No group, or nest of groups, has a larger error than under `dynamic_qparams`.
template <class X>
QParams search_qparams(const X& x, const Scheme& scheme, const SearchSettings& search = {},
                       const Options& options = {}) {
  QParams q;
  detail::search_op<detail::RealOf<X>>("search_qparams", AnyView(x), scheme, search, q, options);
  return q;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
