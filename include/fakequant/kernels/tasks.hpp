// Handing work to the caller's threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>

#include "fakequant/core/environment.hpp"
#include "fakequant/core/options.hpp"

namespace fakequant::detail {
inline namespace FAKEQUANT_ABI {

/// Runs work items 0 to count - 1, each in the standard floating-point mode. If one runs out of
/// memory, the exception is thrown from here, since a pool's thread would end the program for it.
FAKEQUANT_NOINLINE inline void run_tasks(const Executor& executor, std::int64_t count, Task work) {
  std::exception_ptr error;
  [[maybe_unused]] std::atomic<bool> failed{false};
  const auto guarded = [&](std::int64_t first, std::int64_t last) {
    const StandardFloats floats;
#if FAKEQUANT_HAS_EXCEPTIONS
    try {
      work(first, last);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
#else
    work(first, last);
#endif
  };
  executor.run(count, Task(guarded));
  if (error) std::rethrow_exception(error);
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
