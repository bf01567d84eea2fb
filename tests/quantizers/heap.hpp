// This program's own operator new, which counts and can be made to fail.
#pragma once

#include <atomic>
#include <cstdint>

namespace fakequant::test::heap {

inline std::atomic<std::int64_t> allocations{0};
inline std::atomic<std::int64_t> live_bytes{0};

/// The allocation that brings `allocations` to this number throws std::bad_alloc.
inline std::atomic<std::int64_t> failing{-1};

}  // namespace fakequant::test::heap
