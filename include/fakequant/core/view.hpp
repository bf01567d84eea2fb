// Tensors that are not Eigen's: a view of the caller's memory, and an owning row-major array.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "fakequant/core/shape.hpp"

namespace fakequant {

/// A tensor in someone else's memory. Strides count elements.
template <class T>
class View {
 public:
  FAKEQUANT_MEMBER View(T* data, const Shape& shape, const Shape& strides)
      : data_(data), shape_(detail::check_shape("view", shape)), strides_(strides) {
    if (strides.rank() != shape.rank()) {
      detail::fail("view",
                   {"a ", shape, " tensor needs ", shape.rank(), " strides, got ", strides.rank()});
    }
    if (data == nullptr && shape.elements() != 0) {
      detail::fail("view", {"the pointer to a ", shape, " tensor is null"});
    }
  }

  template <class U, std::enable_if_t<std::is_same_v<const U, T>, int> = 0>
  View(const View<U>& other)
      : data_(other.data()), shape_(other.shape()), strides_(other.strides()) {}

  T* data() const { return data_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }

 private:
  T* data_;
  Shape shape_;
  Shape strides_;
};

/// A row-major tensor that owns its elements: what an op returns for a view.
template <class T>
class NdArray {
 public:
  NdArray() : shape_{0} {}

  /// Filled with zeros.
  FAKEQUANT_MEMBER explicit NdArray(const Shape& shape)
      : shape_(detail::check_shape("NdArray", shape)),
        values_(static_cast<std::size_t>(shape.elements()), T(0)) {}

  FAKEQUANT_MEMBER NdArray(const Shape& shape, std::vector<T> values)
      : shape_(detail::check_shape("NdArray", shape)), values_(std::move(values)) {
    if (static_cast<std::int64_t>(values_.size()) != shape.elements()) {
      detail::fail("NdArray", {"a ", shape, " tensor needs ", shape.elements(), " values, got ",
                               values_.size()});
    }
  }

  const Shape& shape() const { return shape_; }
  std::size_t size() const { return values_.size(); }
  T* data() { return values_.data(); }
  const T* data() const { return values_.data(); }
  T* begin() { return data(); }
  const T* begin() const { return data(); }
  T* end() { return data() + size(); }
  const T* end() const { return data() + size(); }
  T& operator[](std::size_t i) { return values_[i]; }
  const T& operator[](std::size_t i) const { return values_[i]; }

 private:
  Shape shape_;
  std::vector<T> values_;
};

inline namespace FAKEQUANT_ABI {

/// Views strided memory as a tensor.
template <class T>
View<T> view(T* data, const Shape& shape, const Shape& strides) {
  return View<T>(data, shape, strides);
}

/// Views dense row-major memory as a tensor.
template <class T>
View<T> view(T* data, const Shape& shape) {
  return View<T>(data, shape, detail::row_major_strides(detail::check_shape("view", shape)));
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
