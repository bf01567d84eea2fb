// Streaming stores, for an output that is too large to be in the cache when it is next read.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fakequant/kernels/dispatch.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

#if defined(FAKEQUANT_STREAMS)
template <class T>
inline constexpr bool kStreams = std::is_same_v<T, float>;
#else
template <class T>
inline constexpr bool kStreams = false;

inline void finish_streaming() noexcept {}
#endif

/// An output of this size and its input together are twice a usual last cache.
inline constexpr std::int64_t kLeastStreamed = (std::int64_t{32} << 20) / 4;

template <class T>
bool is_worth_streaming(const void* dense, std::int64_t count) {
  return kStreams<T> && count >= kLeastStreamed &&
         reinterpret_cast<std::uintptr_t>(dense) % 16 == 0 && use_simd();
}

/// Lanes that have no streaming store use an ordinary one.
template <class V>
FAKEQUANT_FORMULA void stream(const V& value, typename V::Element* to) noexcept {
  if constexpr (kStreams<typename V::Element> && V::kWidth > 1) {
    value.stream(to);
  } else {
    value.store(to);
  }
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
