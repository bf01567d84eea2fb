#include "quantizers/heap.hpp"

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "fakequant/core/config.hpp"

namespace heap = fakequant::test::heap;

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  if (++heap::allocations == heap::failing) return nullptr;
  void* memory = std::malloc(std::max<std::size_t>(bytes, 1));
  heap::live_bytes += static_cast<std::int64_t>(malloc_usable_size(memory));
  return memory;
}

void* operator new(std::size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}

FAKEQUANT_NOINLINE void operator delete(void* memory) noexcept {
  heap::live_bytes -= static_cast<std::int64_t>(malloc_usable_size(memory));
  std::free(memory);
}

FAKEQUANT_NOINLINE void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  operator delete(memory);
}
