// A tensor as a kernel sees it: dense values of the compute type. Any other goes through a tile.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/kernels/convert.hpp"
#include "fakequant/kernels/plan.hpp"
#include "fakequant/kernels/prefetch.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T>
class Operand : private Elements {
 public:
  /// `capacity` is the most elements that will be asked for at a time.
  FAKEQUANT_INLINE void open(const Layout& tensor, const Shape& order, std::int64_t capacity) {
    Elements::open(tensor, order);
    capacity_ = capacity;
    tile_ = nullptr;
    raw_ = nullptr;
  }

  using Elements::bytes;
  using Elements::continue_to;
  using Elements::dense_length;
  using Elements::is_dense;

  bool is_direct() const { return is_native() && is_dense(); }

  /// The memory from this position on; none if the tensor is not dense.
  Prefetch prefetch(std::int64_t position) const {
    if (!is_dense()) return {};
    return Prefetch::at(address(0, 0), position, static_cast<std::uintptr_t>(bytes()));
  }

  /// Positions [first, first + count). Past the last, a short batch holds zeros.
  FAKEQUANT_INLINE T* read(std::int64_t first, std::int64_t count, Arena& arena) {
    T* const own = in_place(first, count);
    return own != nullptr ? own : held_ = stage(first, count, arena);
  }

  /// A dense tensor from this position on, for a kernel that knows its element type.
  T* unconverted(std::int64_t first) const { return static_cast<T*>(address(first, 0)); }

  /// Where to put those positions before calling `write`.
  FAKEQUANT_INLINE T* room(std::int64_t first, std::int64_t count, Arena& arena) {
    T* const own = in_place(first, count);
    return own != nullptr ? own : held_ = stand_in(first, count, arena);
  }

  FAKEQUANT_INLINE void write(std::int64_t first, std::int64_t count, const IntFormat& codes,
                              Arena& arena) {
    if (in_place(first, count) == nullptr) store(held_, first, count, codes, arena);
  }

  FAKEQUANT_NOINLINE void store(T* values, std::int64_t first, std::int64_t count,
                                const IntFormat& codes, Arena& arena) {
    void* const own = is_native() ? nullptr : address(first, count);
    void* dense = is_native() ? values : own;
    if (dense == nullptr) dense = in_band(Way::scatter, first, count, arena);
    if (dense == nullptr) dense = raw(arena);
    if (!is_native()) narrow(type(), values, count, dense, codes);
    if (own == nullptr) copy(Way::scatter, first, count, dense, arena);
  }

 private:
  bool is_native() const { return type() == element_type<T>(); }

  FAKEQUANT_INLINE T* in_place(std::int64_t first, std::int64_t count) const {
    return is_native() && count % kBatch == 0 ? static_cast<T*>(address(first, count)) : nullptr;
  }

  T* tile(Arena& arena) { return tile_ != nullptr ? tile_ : tile_ = arena.take<T>(capacity_); }
  void* raw(Arena& arena) { return raw_ != nullptr ? raw_ : raw_ = arena.take<double>(capacity_); }

  FAKEQUANT_NOINLINE T* stand_in(std::int64_t first, std::int64_t count, Arena& arena) {
    const bool fits = is_native() && count % kBatch == 0;
    void* const band = fits ? in_band(Way::scatter, first, count, arena) : nullptr;
    return band != nullptr ? static_cast<T*>(band) : tile(arena);
  }

  FAKEQUANT_NOINLINE T* stage(std::int64_t first, std::int64_t count, Arena& arena) {
    void* dense = nullptr;
    if (!is_native()) dense = address(first, count);
    if (dense == nullptr && (!is_native() || count % kBatch == 0))
      dense = in_band(Way::gather, first, count, arena);
    if (dense != nullptr && is_native()) return static_cast<T*>(dense);
    T* values = tile(arena);
    if (dense == nullptr)
      copy(Way::gather, first, count, dense = is_native() ? values : raw(arena), arena);
    if (!is_native()) widen(type(), dense, count, values);
    if (count % kBatch != 0) std::fill_n(values + count, kBatch, T(0));
    return values;
  }

  std::int64_t capacity_;
  T* held_;  // what `read` or `room` last gave, if not the tensor's own memory
  T* tile_;
  void* raw_;
};

/// All of a small tensor, such as an array of parameters, in row-major order.
template <class T>
const T* read_values(const Layout& tensor, Arena& arena) {
  Operand<T> operand;
  operand.open(tensor, index_order(tensor.shape.rank()), tensor.size());
  if (operand.is_direct() || tensor.size() == 0) return static_cast<const T*>(tensor.data);
  return operand.read(0, tensor.size(), arena);
}

/// The reverse of `read_values`. Integers saturate at the ends of int32.
template <class T>
void write_values(const T* values, const Layout& tensor, Arena& arena) {
  if (tensor.size() == 0) return;
  Operand<T> operand;
  operand.open(tensor, index_order(tensor.shape.rank()), tensor.size());
  operand.store(const_cast<T*>(values), 0, tensor.size(), qint32, arena);
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
