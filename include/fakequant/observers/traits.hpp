// What the library asks of its own observers, with the answers for a user's.
#pragma once

#include <cstdint>

namespace fakequant::detail {

/// What an observer remembers of its last merge among workers, so that a later one counts nothing
/// twice. It travels in buffers, and is no part of the state.
struct MergeMark {
  std::int64_t id = 0;          // the same on all the workers of that merge; 0 before any
  std::int64_t non_finite = 0;  // how many of those they then had in common
};

inline MergeMark merge_mark(const void* /*observer*/) { return {}; }
inline void set_merge_mark(void* /*observer*/, const MergeMark& /*mark*/) {}

/// Whether the user chose its range, which then holds for infinities too.
inline bool has_given_range(const void* /*observer*/) { return false; }

}  // namespace fakequant::detail
