// Choosing the instruction set, at run time.
#pragma once

#include "fakequant/core/instruction_set.hpp"
#include "fakequant/simd/pack.hpp"
#include "fakequant/simd/scalar.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

#if !defined(FAKEQUANT_SIMD)
using SimdIsa = ScalarIsa;
#endif

template <class... Arguments>
using Entry = void (*)(Arguments...) noexcept;

/// `Body::run<Isa>`, for the instruction set in use.
template <class Body, class... Arguments>
Entry<Arguments...> entry() {
  if (use_simd()) return &SimdIsa::enter<Body, Arguments...>;
  return &ScalarIsa::enter<Body, Arguments...>;
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
