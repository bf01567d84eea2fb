// Prefetching: loading memory into the cache before it is needed.
#pragma once

#include <cstdint>

#include "fakequant/core/bits.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Memory that later tiles will need. A loop requests two cache lines of it with each batch, so
/// that they are loaded while this tile is converted, measured or summed.
struct Prefetch {
  std::uintptr_t lines[2];
  std::uintptr_t element_bytes;  // 0 for none

  /// From this element of a dense array on, which may be past its end.
  static Prefetch at(const void* array, std::int64_t element, std::uintptr_t bytes) noexcept {
    if (bytes > 4) return {};  // a request would cover only half a batch of doubles
    const std::uintptr_t line =
        reinterpret_cast<std::uintptr_t>(array) + static_cast<std::uintptr_t>(element) * bytes;
    return {{line, line + 64}, bytes};
  }

  /// The same memory for a tile of `count` floats, with a line from each half at a time.
  Prefetch in_halves(std::int64_t count) const noexcept {
    return {{lines[0], lines[0] + 2 * static_cast<std::uintptr_t>(count)}, 2};
  }

  FAKEQUANT_FORMULA void request([[maybe_unused]] std::int64_t element) const noexcept {
#if defined(__GNUC__) && !defined(__CUDA_ARCH__)
    if (!rarely(element_bytes != 0)) return;
    const std::uintptr_t offset = static_cast<std::uintptr_t>(element) * element_bytes;
    // NOLINTBEGIN(performance-no-int-to-ptr): they may lie past the tensor
    __builtin_prefetch(reinterpret_cast<const void*>(lines[0] + offset), 0, 2);
    __builtin_prefetch(reinterpret_cast<const void*>(lines[1] + offset), 0, 2);
    // NOLINTEND(performance-no-int-to-ptr)
#endif
  }
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
