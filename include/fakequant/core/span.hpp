// Pointers: one with a count, for C++17, and one that shares what it points to.
#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

#include "fakequant/core/config.hpp"

namespace fakequant {

/// Contiguous elements that someone else owns.
template <class T>
class Span {
 public:
  using value_type = std::remove_cv_t<T>;

  constexpr Span() = default;
  constexpr Span(T* data, std::size_t size) : data_(data), size_(size) {}

  template <class Range,
            class Element = std::remove_pointer_t<decltype(std::declval<Range&>().data())>,
            class = decltype(std::declval<Range&>().begin()),
            std::enable_if_t<std::is_same_v<const Element, const T> &&
                                 std::is_convertible_v<Element*, T*>,
                             int> = 0>
  constexpr Span(Range&& range)  // NOLINT(bugprone-forwarding-reference-overload)
      : data_(range.data()), size_(static_cast<std::size_t>(range.size())) {}

  constexpr T* data() const { return data_; }
  constexpr std::size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr T* begin() const { return data_; }
  constexpr T* end() const { return data_ + size_; }
  constexpr T& operator[](std::size_t i) const { return data_[i]; }

 private:
  T* data_ = nullptr;
  std::size_t size_ = 0;
};

namespace detail {

/// Its reference counting is not inlined, which would make every call of an op slow to compile.
struct Shared : std::shared_ptr<const void> {
  Shared() = default;
  FAKEQUANT_NOINLINE Shared(const Shared&) = default;
  FAKEQUANT_NOINLINE Shared& operator=(const Shared&) = default;
  FAKEQUANT_NOINLINE ~Shared() = default;
  using std::shared_ptr<const void>::operator=;
};

}  // namespace detail
}  // namespace fakequant
