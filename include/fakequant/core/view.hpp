// Tensors that are not Eigen's: a view of the caller's memory, and an owning row-major array.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "fakequant/core/shape.hpp"

namespace fakequant {
namespace detail {

template <class = void>
FAKEQUANT_BOUNDARY void check_view(const void* data, const Shape& shape, const Shape& strides) {
  if (strides.rank() != check_shape("view", shape).rank()) {
    fail("view", {"a ", shape, " tensor needs ", shape.rank(), " strides, got ", strides.rank()});
  }
  if (data == nullptr && shape.elements() != 0)
    fail("view", {"the pointer to a ", shape, " tensor is null"});
}
FAKEQUANT_PREBUILT(check_view<>);

}  // namespace detail

/// A tensor in someone else's memory. Strides count elements.
template <class T>
class View {
 public:
  FAKEQUANT_TAGGED View(T* data, const Shape& shape, const Shape& strides)
      : data_(data), shape_(shape), strides_(strides) {
    detail::check_view(data, shape, strides);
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
  FAKEQUANT_TAGGED explicit NdArray(const Shape& shape)
      : shape_(detail::check_shape("NdArray", shape)),
        values_(static_cast<std::size_t>(shape.elements()), T(0)) {}

  FAKEQUANT_TAGGED NdArray(const Shape& shape, std::vector<T> values)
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

/// Views strided memory as a tensor.
template <class T>
FAKEQUANT_TAGGED View<T> view(T* data, const Shape& shape, const Shape& strides) {
  return View<T>(data, shape, strides);
}

/// Views dense row-major memory as a tensor.
template <class T>
FAKEQUANT_TAGGED View<T> view(T* data, const Shape& shape) {
  return View<T>(data, shape, detail::row_major_strides(detail::check_shape("view", shape)));
}

}  // namespace fakequant
