// Scratch memory. Each thread keeps its blocks, so that a steady step allocates nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "fakequant/core/config.hpp"

namespace fakequant::detail {

struct ScratchStack {
  std::vector<std::vector<unsigned char>> blocks;
  std::size_t used = 0;
};

inline thread_local ScratchStack scratch_stack;

inline namespace FAKEQUANT_ABI {

/// Lends blocks until it is destroyed. Only the thread's newest arena may be asked for one.
class Arena {
 public:
  Arena() = default;
  ~Arena() {
    if (stack_ != nullptr) stack_->used = floor_;
  }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Room for `count` values, and for 32 more that vector code may run over into.
  template <class T>
  T* take(std::int64_t count) {
    return static_cast<T*>(take_bytes(static_cast<std::size_t>(count + 32) * sizeof(T)));
  }

 private:
  FAKEQUANT_NOINLINE void* take_bytes(std::size_t bytes) {
    constexpr std::size_t kLine = 64;
    if (stack_ == nullptr) {
      stack_ = &scratch_stack;
      floor_ = stack_->used;
    }
    if (stack_->used == stack_->blocks.size()) stack_->blocks.emplace_back();
    std::vector<unsigned char>& block = stack_->blocks[stack_->used++];
    if (block.size() < bytes + kLine) block = std::vector<unsigned char>(bytes + kLine);
    return block.data() + (kLine - reinterpret_cast<std::uintptr_t>(block.data()) % kLine);
  }

  ScratchStack* stack_ = nullptr;
  std::size_t floor_ = 0;
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
