// Filling a tile with the noise of its elements.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "fakequant/core/strided.hpp"
#include "fakequant/formulas/noise.hpp"
#include "fakequant/kernels/dispatch.hpp"
#include "fakequant/kernels/prefetch.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

struct NoiseSource {
  std::uint64_t key;
  NoiseIndices place;
};

/// May write up to 32 values past `count`.
struct FillNoise {
  template <class Isa, class T>
  FAKEQUANT_FORMULA static void run(std::uint64_t key, std::int64_t index, std::int64_t stride,
                                    std::int64_t count, T* to,
                                    [[maybe_unused]] const Prefetch* prefetch) {
#if defined(FAKEQUANT_SIMD)
    if constexpr (Isa::kBytes > 0) {
      if (index >> 32 == (index + (count - 1) * stride) >> 32) {
        return within_page<std::max(Isa::kBytes / 4, 8)>(
            page_key(key, index), static_cast<std::uint32_t>(index),
            static_cast<std::uint32_t>(stride), count, to, *prefetch);
      }
    }
#endif
    for (std::int64_t i = 0; i < count; ++i) to[i] = uniform_noise(key, index + i * stride);
  }

#if defined(FAKEQUANT_SIMD)
  template <class Element, int Width>
  struct VectorOf {
    typedef Element Type
        __attribute__((vector_size(Width * sizeof(Element))));  // NOLINT(*-use-using)
  };

  template <int Width, class T>
  FAKEQUANT_INLINE static void within_page(std::uint64_t page, std::uint32_t index,
                                           std::uint32_t stride, std::int64_t count, T* to,
                                           const Prefetch prefetch) {
    using Words = typename VectorOf<std::uint32_t, Width>::Type;
    using Integers = typename VectorOf<std::int32_t, Width>::Type;
    using Reals = typename VectorOf<T, Width>::Type;
    static constexpr std::uint32_t kLanes[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};
    Words indices;
    std::memcpy(&indices, kLanes, sizeof indices);
    indices = indices * stride + index;
    for (std::int64_t start = 0; start < count; start += 32) {
      prefetch.request(start);
      FAKEQUANT_UNROLLED
      for (int i = 0; i < 32; i += Width, indices += Width * stride) {
        Words words = indices;
        scramble(words, page);
        const Reals noise =
            __builtin_convertvector(reinterpret_cast<Integers>(words), Reals) * T(kNoiseUnit);
        std::memcpy(to + start + i, &noise, sizeof noise);
      }
    }
  }
#endif
};

template <class T>
FAKEQUANT_NOINLINE void fill_noise(const NoiseSource& source, std::int64_t first,
                                   std::int64_t count, T* to, const Prefetch& prefetch) {
  const auto fill = wide_entry<T, FillNoise, std::uint64_t, std::int64_t, std::int64_t,
                               std::int64_t, T*, const Prefetch*>();
  source.place.indices.for_each_run(
      first, count, [&](std::int64_t done, std::int64_t offset, std::int64_t length) {
        fill(source.key, source.place.origin + offset, source.place.indices.inner_stride(), length,
             to + done, &prefetch);
      });
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
