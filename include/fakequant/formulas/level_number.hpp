// Numbering the levels of any format.
#pragma once

#include "fakequant/formulas/level_map.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// A whole number that rises by one from each level to the next. `q` is a `Level::q`.
template <class T, class V>
FAKEQUANT_FORMULA V level_number(const LevelMap<T>& levels, const V& q) noexcept {
  if (levels.kind != FormatKind::floating) return q;
  return with_sign_of(levels.small_float.encode(magnitude(q)), q);
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
