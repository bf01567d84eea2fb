// Any supported tensor, with its container and element type erased.
#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include "fakequant/core/tensor_traits.hpp"

namespace fakequant {
namespace detail {

/// Where a tensor's elements are. The default stands for an argument that was left out.
struct Layout {
  void* data = nullptr;
  Shape shape;
  Shape strides;
  ElementType type = ElementType::float32;
  bool given = false;

  Layout() = default;

  template <class X, class Element = ElementOf<X>>
  FAKEQUANT_TAGGED FAKEQUANT_NOINLINE explicit Layout(const X& x)
      : data(const_cast<Element*>(x.data())), type(element_type<Element>()), given(true) {
    TraitsOf<X>::describe(x, shape, strides);
  }

  template <class T, class Element = ElementOf<View<T>>>
  FAKEQUANT_INLINE explicit Layout(const View<T>& x)
      : data(const_cast<Element*>(x.data())),
        shape(x.shape()),
        strides(x.strides()),
        type(element_type<Element>()),
        given(true) {}

  std::int64_t size() const { return given ? shape.elements() : 0; }
};

template <class X>
using DataPointer = decltype(std::declval<X&>().data());

/// Names a type only if X is a tensor whose elements can be written.
template <class X>
using Writable =
    std::enable_if_t<!std::is_const_v<std::remove_pointer_t<DataPointer<X>>>, ElementOf<X>>;

}  // namespace detail

/// A tensor to read: any Eigen type, view, NdArray, Span, std::vector or std::array converts to it.
/// It refers to its source, unless that is an expression or a temporary container, which it keeps.
class AnyView {
 public:
  AnyView() = default;

  template <class X, class Element = detail::ElementOf<X>>
  FAKEQUANT_INLINE AnyView(X&& x)  // NOLINT(bugprone-forwarding-reference-overload)
      : layout_(in_memory(std::forward<X>(x))) {}

  const Shape& shape() const { return layout_.shape; }

  /// For the library's own use.
  const detail::Layout& layout() const { return layout_; }
  operator const detail::Layout&() const { return layout_; }

 private:
  template <class X>
  FAKEQUANT_INLINE const auto& in_memory(X&& x) {
    using Plain = std::decay_t<X>;
    constexpr bool kExpiring = !std::is_lvalue_reference_v<X> && detail::kOwnsElements<Plain>;
    if constexpr (detail::TraitsOf<X>::kInMemory && !kExpiring) {
      return x;
    } else {
      using Kept = std::conditional_t<kExpiring, Plain, detail::Owning<Plain>>;
      kept_ = std::allocate_shared<Kept>(Eigen::aligned_allocator<Kept>(), std::forward<X>(x));
      return *static_cast<const Kept*>(kept_.get());
    }
  }

  detail::Shared kept_;
  detail::Layout layout_;
};

/// A tensor to write. Left empty, it says that the result is not wanted.
class AnyOutput {
 public:
  AnyOutput() = default;

  template <class X, class Element = detail::Writable<X>>
  FAKEQUANT_INLINE AnyOutput(X&& x)  // NOLINT(bugprone-forwarding-reference-overload)
      : layout_(x) {
    static_assert(detail::TraitsOf<X>::kInMemory, "fakequant: an expression cannot be an output");
  }

  /// For the library's own use.
  const detail::Layout& layout() const { return layout_; }
  operator const detail::Layout&() const { return layout_; }

 private:
  detail::Layout layout_;
};

/// Where a gradient goes: a tensor to overwrite, `add_to(tensor)`, or `{}` for nowhere.
class Gradient {
 public:
  Gradient() = default;

  template <class X, class Element = detail::Writable<X>>
  FAKEQUANT_INLINE Gradient(X&& x)  // NOLINT(bugprone-forwarding-reference-overload)
      : output_(x) {}

  /// For the library's own use.
  const detail::Layout& layout() const { return output_.layout(); }
  bool accumulates() const { return accumulates_; }

 private:
  friend Gradient add_to(const AnyOutput& tensor);

  AnyOutput output_;
  bool accumulates_ = false;
};

/// Adds the gradient to what `tensor` holds, in the same pass.
inline Gradient add_to(const AnyOutput& tensor) {
  Gradient gradient;
  gradient.output_ = tensor;
  gradient.accumulates_ = true;
  return gradient;
}

}  // namespace fakequant
