// A device that is the host: it runs the kernels block by block and thread by thread.
#pragma once

#include <cstdint>
#include <new>
#include <vector>

#include "cuda/device.hpp"

namespace fakequant::test {

// NOLINTBEGIN(misc-definitions-in-headers): one file includes it
void* shared_allocate(std::size_t bytes) { return operator new (bytes, std::align_val_t{16}); }
void shared_free(void* memory) { operator delete (memory, std::align_val_t{16}); }
// NOLINTEND(misc-definitions-in-headers)

class Session {
 public:
  explicit Session(std::size_t bytes) : bytes_(bytes) {}

  const Session& queue() const { return *this; }

  Span<std::uint8_t> workspace() const {
    static std::vector<std::uint8_t> memory(experimental::cuda::workspace_bytes + 1, 0xFF);
    return {memory.data() + 1, bytes_};
  }

  /// Backwards, since a GPU promises no order.
  template <class Kernel>
  void for_each(std::int64_t threads, const Kernel& kernel) const {
    for (std::int64_t thread = padded(threads) - 1; thread >= 0; --thread) kernel(thread);
  }

  template <class Kernel>
  void reduce(std::int64_t threads, int team, const Kernel& kernel) const {
    for (std::int64_t first = padded(threads) - kBlock; first >= 0; first -= kBlock) {
      decltype(kernel.gather(0)) held[kBlock];
      for (int thread = 0; thread < kBlock; ++thread) held[thread] = kernel.gather(first + thread);
      merge_in_step(held, team);
      for (const auto& thread : held) kernel.finish(thread);
    }
  }

 private:
  static constexpr int kBlock = detail::gpu::kBlockThreads;

  static std::int64_t padded(std::int64_t threads) {
    return detail::divide_up(threads, kBlock) * kBlock;
  }

  /// Runs merge_team as thread 0, and takes the other threads through each of its exchanges.
  template <class Held>
  static void merge_in_step(Held* held, int team) {
    auto total = held[0].totals[0];
    detail::gpu::merge_team(total, team, [&](auto /*own*/, int distance) {
      decltype(total) offered[kBlock];
      for (int thread = 0; thread < kBlock; ++thread) offered[thread] = held[thread].totals[0];
      for (int thread = 0; thread < kBlock; ++thread)
        held[thread].totals[0].merge(offered[thread ^ distance]);
      return offered[distance];
    });
    held[0].totals[0] = total;
  }

  std::size_t bytes_;
};

}  // namespace fakequant::test

#include "cuda/device_ops.hpp"
