// What is needed to hold an object whose type is chosen at run time.
#pragma once

#include <type_traits>

#include "fakequant/core/any_view.hpp"

namespace fakequant::detail {

/// Whether `Expression<Types...>` compiles. The first argument is `void`.
template <class, template <class...> class Expression, class... Types>
inline constexpr bool kCompilesWith = false;
template <template <class...> class Expression, class... Types>
inline constexpr bool kCompilesWith<std::void_t<Expression<Types...>>, Expression, Types...> = true;

template <template <class...> class Expression, class... Types>
inline constexpr bool kCompiles = kCompilesWith<void, Expression, Types...>;

/// Calls `use` with a typed view of a tensor of reals.
template <class Use>
FAKEQUANT_INLINE void with_real_view(const Layout& x, Use use) {
  const auto as = [&](auto zero) {
    use(View<const decltype(zero)>(static_cast<const decltype(zero)*>(x.data), x.shape, x.strides));
  };
  if (x.type == ElementType::float16) return as(Eigen::half());
  if (x.type == ElementType::bfloat16) return as(Eigen::bfloat16());
  return x.type == ElementType::float32 ? as(float()) : as(double());
}

}  // namespace fakequant::detail
