// What the library needs to know of each kind of container: where its elements are, and which
// owning type stands for it in a result.
#pragma once

#include <Eigen/Core>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <unsupported/Eigen/CXX11/Tensor>
#include <utility>
#include <vector>

#include "fakequant/core/element.hpp"
#include "fakequant/core/span.hpp"
#include "fakequant/core/view.hpp"

namespace fakequant::detail {

/// Has `Element`; `kInMemory`, false for an expression; `describe`, which gives the shape and
/// strides (a View has its own); and `Owning<U>`, which `make<U>` builds from a shape.
template <class X, class = void>
struct TensorTraits {};

template <class T>
struct TensorTraits<Span<T>> {
  using Element = std::remove_const_t<T>;
  static constexpr bool kInMemory = true;
  template <class U>
  using Owning = std::vector<U>;

  template <class X>
  FAKEQUANT_INLINE static void describe(const X& x, Shape& shape, Shape& strides) {
    shape.push_back(static_cast<std::int64_t>(x.size()));
    strides.push_back(1);
  }
  template <class U>
  static Owning<U> make(const Shape& shape) {
    return Owning<U>(static_cast<std::size_t>(shape[0]), U(0));
  }
};

template <class T, class Allocator>
struct TensorTraits<std::vector<T, Allocator>> : TensorTraits<Span<T>> {};
template <class T, std::size_t Size>
struct TensorTraits<std::array<T, Size>> : TensorTraits<Span<T>> {};

template <class T>
struct TensorTraits<NdArray<T>> {
  using Element = T;
  static constexpr bool kInMemory = true;
  template <class U>
  using Owning = NdArray<U>;

  FAKEQUANT_INLINE static void describe(const NdArray<T>& x, Shape& shape, Shape& strides) {
    shape = x.shape();
    strides = row_major_strides(shape);
  }
  template <class U>
  FAKEQUANT_INLINE static Owning<U> make(const Shape& shape) {
    return Owning<U>(shape);
  }
};

template <class T>
struct TensorTraits<View<T>> : TensorTraits<NdArray<std::remove_const_t<T>>> {};

/// std::void_t, in a form whose uses clang tells apart.
template <class>
struct Void {
  using type = void;
};

template <class Derived>
Derived dense_type(const Eigen::DenseBase<Derived>&);

template <class Derived>
Derived eigen_tensor_type(const Eigen::TensorBase<Derived, Eigen::ReadOnlyAccessors>&);

/// Matrices, arrays, their maps, blocks and expressions. A compile-time vector has one axis.
template <class X>
struct TensorTraits<X, typename Void<decltype(dense_type(std::declval<const X&>()))>::type> {
  using Element = std::remove_const_t<typename X::Scalar>;
  using Plain = typename X::PlainObject;
  static constexpr bool kInMemory = (X::Flags & Eigen::DirectAccessBit) != 0;
  static constexpr bool kVector = X::IsVectorAtCompileTime != 0;
  template <class U>
  using Owning = std::conditional_t<
      std::is_base_of_v<Eigen::ArrayBase<Plain>, Plain>,
      Eigen::Array<U, Plain::RowsAtCompileTime, Plain::ColsAtCompileTime, Plain::Options>,
      Eigen::Matrix<U, Plain::RowsAtCompileTime, Plain::ColsAtCompileTime, Plain::Options>>;

  FAKEQUANT_INLINE static void describe(const X& x, Shape& shape, Shape& strides) {
    if constexpr (kVector) {
      shape.push_back(x.size());
      strides.push_back(x.innerStride());
    } else {
      shape.push_back(x.rows());
      shape.push_back(x.cols());
      strides.push_back(x.rowStride());
      strides.push_back(x.colStride());
    }
  }
  template <class U>
  FAKEQUANT_INLINE static Owning<U> make(const Shape& shape) {
    Owning<U> result;
    if constexpr (kVector) {
      result.resize(shape[0]);
    } else {
      result.resize(shape[0], shape[1]);
    }
    return result;
  }
};

template <class X, class = void>
inline constexpr bool kHasData = false;
template <class X>
inline constexpr bool kHasData<X, std::void_t<decltype(std::declval<const X&>().data()),
                                              decltype(std::declval<const X&>().dimension(0))>> =
    true;
template <class Plain>
inline constexpr bool kHasData<Eigen::TensorRef<Plain>> = false;

/// Eigen's tensors, their maps and expressions.
template <class X>
struct TensorTraits<X, typename Void<decltype(eigen_tensor_type(std::declval<const X&>()))>::type> {
  using Traits = Eigen::internal::traits<decltype(eigen_tensor_type(std::declval<const X&>()))>;
  using Element = std::remove_const_t<typename Traits::Scalar>;
  static constexpr bool kInMemory = kHasData<X>;
  static constexpr int kRank = Traits::NumDimensions;
  static constexpr bool kRowMajor = static_cast<int>(Traits::Layout) == Eigen::RowMajor;
  static_assert(kRank <= max_rank, "fakequant: a tensor may have at most 8 axes");
  template <class U>
  using Owning = Eigen::Tensor<U, kRank, kRowMajor ? Eigen::RowMajor : Eigen::ColMajor,
                               typename Traits::Index>;

  FAKEQUANT_INLINE static void describe(const X& x, Shape& shape, Shape& strides) {
    if constexpr (kRank > 0) {
      for (int axis = 0; axis < kRank; ++axis) shape.push_back(x.dimension(axis));
      strides = shape;
      std::int64_t stride = 1;
      for (int inward = 0; inward < kRank; ++inward) {
        const int axis = kRowMajor ? kRank - 1 - inward : inward;
        strides[axis] = stride;
        stride *= shape[axis];
      }
    }
  }
  template <class U>
  FAKEQUANT_INLINE static Owning<U> make(const Shape& shape) {
    if constexpr (kRank == 0) {
      return Owning<U>();
    } else {
      Eigen::array<typename Traits::Index, kRank> extents;
      for (int axis = 0; axis < kRank; ++axis) {
        extents[axis] = static_cast<typename Traits::Index>(shape[axis]);
      }
      return Owning<U>(extents);
    }
  }
};

template <class X>
using TraitsOf = TensorTraits<std::remove_cv_t<std::remove_reference_t<X>>>;

/// Names a type only if X is a tensor, so it also selects overloads.
template <class X>
using ElementOf = typename TraitsOf<X>::Element;

template <class X>
using ComputeOf = ComputeType<ElementOf<X>>;

/// The owning container of X's kind, with elements of type U.
template <class X, class U = ElementOf<X>>
using Owning = typename TraitsOf<X>::template Owning<U>;

template <class T, class Allocator>
std::true_type owns_elements(const std::vector<T, Allocator>*);
template <class T, std::size_t Size>
std::true_type owns_elements(const std::array<T, Size>*);
template <class T>
std::true_type owns_elements(const NdArray<T>*);
template <class Derived>
std::true_type owns_elements(const Eigen::PlainObjectBase<Derived>*);
template <class T, int Rank, int Order, class Index>
std::true_type owns_elements(const Eigen::Tensor<T, Rank, Order, Index>*);
template <class T, class Extents, int Order, class Index>
std::true_type owns_elements(const Eigen::TensorFixedSize<T, Extents, Order, Index>*);
std::false_type owns_elements(const void*);

/// Whether the elements end with the object.
template <class X>
inline constexpr bool kOwnsElements = decltype(owns_elements(static_cast<X*>(nullptr)))::value;

template <class X, class U = ElementOf<X>>
FAKEQUANT_TAGGED FAKEQUANT_NOINLINE Owning<X, U> make_like(const Shape& shape) {
  return TraitsOf<X>::template make<U>(shape);
}

}  // namespace fakequant::detail
