// What the back ends share of GPTQ's loop, which kernels/feedback.hpp explains.
#pragma once

#include <cstdint>

#include "fakequant/formulas/level.hpp"

namespace fakequant::detail {

/// Neighbouring columns of a weight, to be rounded from the last place to the first. Each array is
/// dense and row-major. A row has `groups` parameters, each for as many columns.
struct ColumnSpan {
  static constexpr std::int64_t kWidest = 1024;

  std::int64_t rows;
  std::int64_t width;
  std::int64_t groups;
  const float* w;
  const std::int64_t* column;  // at each place; each is there once
  const float* factor;         // Cholesky's lower one, of the moments by their places
  const float* importance;  // of each column, to search with; or null, if the parameters are given
  float* scale;
  float* zero_point;
  float* y;
};

namespace FAKEQUANT_ABI {

/// Where a weight makes up best for the errors so far, whose terms are in `sum`.
template <class V>
FAKEQUANT_FORMULA V moved_weight(const V& w, const V& sum, const V& inverse_pivot) noexcept {
  const V moved = w + sum * inverse_pivot;
  return select(is_not_finite(moved), w, moved);
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
