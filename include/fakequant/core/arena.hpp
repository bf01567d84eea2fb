// Scratch memory. Each thread keeps its blocks, so that a steady step allocates nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "fakequant/core/config.hpp"

namespace fakequant::detail {

using ScratchBlock = std::vector<unsigned char>;

/// Static objects, and older thread-local ones, outlive a thread's stack, and their destructors may
/// still call an op. This flag has no destructor, so they can read it.
inline thread_local bool scratch_stack_is_gone = false;

struct ScratchStack {
  std::vector<ScratchBlock> blocks;
  std::size_t used = 0;

  ~ScratchStack() { scratch_stack_is_gone = true; }
};

inline ScratchStack& scratch_stack() {
  thread_local ScratchStack stack;
  return stack;
}

/// Lends blocks from the thread's stack of them, until it is destroyed. An arena must not be asked
/// for more while a newer one holds any.
class Arena {
 public:
  Arena() = default;
  FAKEQUANT_NOINLINE ~Arena() {
    if (stack_ != nullptr) stack_->used = floor_;
  }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Room for `count` values, and for 32 more that vector code may run over into. It is for tiles
  /// and for values of each group, and the thread keeps it.
  template <class T>
  FAKEQUANT_TAGGED T* take(std::int64_t count) {
    return static_cast<T*>(take_bytes(count, sizeof(T), true));
  }

  /// The same for an array of elements or of bins. The thread keeps it only if it is small.
  template <class T>
  FAKEQUANT_TAGGED T* borrow(std::int64_t count) {
    const bool small = static_cast<std::size_t>(count) <= kMostKeptBytes / sizeof(T);
    return static_cast<T*>(take_bytes(count, sizeof(T), small));
  }

 private:
  static constexpr std::size_t kMostKeptBytes = std::size_t{4} << 20;

  FAKEQUANT_LAZY FAKEQUANT_NOINLINE void* take_bytes(std::int64_t count, std::size_t each,
                                                     bool kept) {
    constexpr std::size_t kLine = 64;
    const std::size_t bytes = static_cast<std::size_t>(count + 32) * each + kLine;
    ScratchBlock& block = kept && !scratch_stack_is_gone ? next_of_thread() : own_.emplace_back();
    if (block.size() < bytes) block = ScratchBlock(bytes);
    return block.data() + (kLine - reinterpret_cast<std::uintptr_t>(block.data()) % kLine);
  }

  FAKEQUANT_LAZY ScratchBlock& next_of_thread() {
    if (stack_ == nullptr) {
      stack_ = &scratch_stack();
      floor_ = stack_->used;
    }
    if (stack_->used == stack_->blocks.size()) stack_->blocks.emplace_back();
    return stack_->blocks[stack_->used++];
  }

  ScratchStack* stack_ = nullptr;
  std::size_t floor_ = 0;
  std::vector<ScratchBlock> own_;
};

}  // namespace fakequant::detail
