// A tensor as a kernel sees it: dense values of the compute type. Any other goes through a tile.
#pragma once

#include <algorithm>
#include <cstdint>
#include <new>

#include "fakequant/core/any_view.hpp"
#include "fakequant/core/arena.hpp"
#include "fakequant/kernels/convert.hpp"
#include "fakequant/kernels/plan.hpp"
#include "fakequant/kernels/prefetch.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

template <class T>
class Operand {
 public:
  /// `capacity` is the most elements that will be asked for at a time.
  FAKEQUANT_NOINLINE void open(const Layout& tensor, const Shape& order, std::int64_t capacity) {
    tensor_ = &tensor;
    new (&walk_) Strided(tensor.shape, tensor.strides, order);  // in place, as assigning is slower
    capacity_ = capacity;
    tile_ = nullptr;
    raw_ = nullptr;
  }

  bool is_direct() const { return is_native() && walk_.is_dense(); }

  int bytes() const { return info(tensor_->type).bytes; }

  /// The memory from this position on; none if the tensor is not dense.
  Prefetch prefetch(std::int64_t position) const {
    if (!walk_.is_dense()) return {};
    return Prefetch::at(tensor_->data, position, static_cast<std::uintptr_t>(bytes()));
  }

  /// Positions [first, first + count). Past the last, a short batch holds zeros.
  FAKEQUANT_INLINE T* read(std::int64_t first, std::int64_t count, Arena& arena) {
    return in_place(count) ? static_cast<T*>(tensor_->data) + first : stage(first, count, arena);
  }

  /// Where to put those positions before calling `write`.
  FAKEQUANT_INLINE T* room(std::int64_t first, std::int64_t count, Arena& arena) {
    return in_place(count) ? static_cast<T*>(tensor_->data) + first : tile(arena);
  }

  FAKEQUANT_INLINE void write(std::int64_t first, std::int64_t count, const IntFormat& codes,
                              Arena& arena) {
    if (!in_place(count)) store(tile_, first, count, codes, arena);
  }

  FAKEQUANT_NOINLINE void store(T* values, std::int64_t first, std::int64_t count,
                                const IntFormat& codes, Arena& arena) {
    void* dense = values;
    if (!is_native()) {
      dense = walk_.is_dense() ? address(first) : raw(arena);
      narrow(tensor_->type, values, count, dense, codes);
      if (walk_.is_dense()) return;
    }
    walk_.copy(Strided::Way::scatter, tensor_->data, bytes(), first, count, dense);
  }

 private:
  bool is_native() const { return tensor_->type == element_type<T>(); }
  bool in_place(std::int64_t count) const { return is_direct() && count % kBatch == 0; }
  void* address(std::int64_t first) const {
    return static_cast<char*>(tensor_->data) + first * bytes();
  }
  T* tile(Arena& arena) { return tile_ != nullptr ? tile_ : tile_ = arena.take<T>(capacity_); }
  void* raw(Arena& arena) { return raw_ != nullptr ? raw_ : raw_ = arena.take<double>(capacity_); }

  FAKEQUANT_NOINLINE T* stage(std::int64_t first, std::int64_t count, Arena& arena) {
    T* values = tile(arena);
    void* dense = values;
    if (!is_native()) dense = walk_.is_dense() ? address(first) : raw(arena);
    if (is_native() || !walk_.is_dense()) {
      walk_.copy(Strided::Way::gather, tensor_->data, bytes(), first, count, dense);
    }
    if (!is_native()) widen(tensor_->type, dense, count, values);
    if (count % kBatch != 0) std::fill_n(values + count, kBatch, T(0));
    return values;
  }

  const Layout* tensor_;
  Strided walk_;
  std::int64_t capacity_;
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
