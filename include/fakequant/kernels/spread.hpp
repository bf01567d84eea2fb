// From one value for each group to one for each position.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "fakequant/kernels/dispatch.hpp"
#include "fakequant/kernels/group_map.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Writes each value `times` times until `count` are written, and maybe up to 32 more. The first
/// value is written only `times - phase` times.
struct Repeat {
  template <class Isa, class T>
  FAKEQUANT_FORMULA static void run(const T* values, std::int64_t times, std::int64_t phase,
                                    std::int64_t count, T* to) {
    using V = typename Isa::template Lanes<T, 16>;
    if (times <= V::kWidth) {
      V(*values).store(to);
      for (std::int64_t at = times - phase; at < count; at += times) V(*++values).store(to + at);
      return;
    }
    for (std::int64_t at = 0, end = times - phase; at < count; at = end, end += times) {
      const V value(*values++);
      const std::int64_t stop = std::min(end, count);
      do {
        value.store(to + at);
      } while ((at += V::kWidth) < stop);
    }
  }
};

/// Writes one value `count` times, and maybe up to 32 more.
template <class T>
FAKEQUANT_NOINLINE void fill(T value, std::int64_t count, T* to) {
  wide_entry<T, Repeat, const T*, std::int64_t, std::int64_t, std::int64_t, T*>()(&value, count, 0,
                                                                                  count, to);
}

/// The value of the group of each of the positions [first, first + count).
template <class T>
FAKEQUANT_NOINLINE void spread(const GroupMap& map, const T* values, std::int64_t first_group,
                               std::int64_t first, std::int64_t count, T* to) {
  const std::int64_t block = map.inner().block;
  const auto repeat =
      wide_entry<T, Repeat, const T*, std::int64_t, std::int64_t, std::int64_t, T*>();
  map.for_each_segment(first, count, [&](const GroupMap::Segment& segment) {
    const T* from = values + (segment.group - first_group);
    if (block == 1) {
      std::memcpy(to + segment.done, from, static_cast<std::size_t>(segment.length) * sizeof(T));
    } else {
      repeat(from, block, segment.phase, segment.length, to + segment.done);
    }
  });
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
