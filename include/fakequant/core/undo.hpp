// Putting objects back as they were, when a call that has begun to change them fails.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>
#include <type_traits>
#include <utility>
#include <vector>

#include "fakequant/core/arena.hpp"
#include "fakequant/core/span.hpp"

namespace fakequant::detail {

/// When it is destroyed, it restores all that it saved, unless `keep` was called.
///
/// The copies are in an arena, so make it before any Call, and save before that takes memory.
/// An AnyObserver hands it to the file that made the observer, so only its members are tagged.
class Undo {
 public:
  Undo() = default;
  Undo(const Undo&) = delete;
  Undo& operator=(const Undo&) = delete;
  ~Undo() {
    while (last_ != nullptr) last_ = last_->finish(last_, !kept_);
  }

  /// The call has succeeded.
  void keep() { kept_ = true; }

  /// `restore` must not throw.
  template <class Restore>
  FAKEQUANT_TAGGED void on_failure(Restore restore) {
    struct Held : Entry {
      Restore restore;
    };
    const auto finish = [](Entry* entry, bool failed) {
      Held* const held = static_cast<Held*>(entry);
      Entry* const previous = held->previous;
      if (failed) held->restore();
      held->~Held();
      return previous;
    };
    last_ =
        new (arena_.take<unsigned char>(sizeof(Held))) Held{{last_, finish}, std::move(restore)};
  }

  /// For values that are assigned without allocating.
  template <class... Values>
  FAKEQUANT_TAGGED void save(Values&... values) {
    (on_failure([&values, copy = values] { values = copy; }), ...);
  }

  /// For values that stay where they are.
  template <class T>
  FAKEQUANT_TAGGED void save_span(Span<T> values) {
    T* const copy = arena_.take<T>(static_cast<std::int64_t>(values.size()));
    std::copy(values.begin(), values.end(), copy);
    on_failure([=] { std::copy_n(copy, values.size(), values.data()); });
  }

  /// For a vector with values for each group, which keeps its memory or grows to `most`. The copy
  /// gets that much room from the start, so that the next step does not have to allocate.
  template <class T>
  FAKEQUANT_TAGGED void save_vector(std::vector<T>& values, std::size_t most) {
    save_in(arena_.take<T>(static_cast<std::int64_t>(std::max(values.size(), most))), values);
  }

  /// For the size of a vector that may grow.
  template <class T>
  FAKEQUANT_TAGGED void save_size(std::vector<T>& values) {
    on_failure([&values, size = values.size()] { values.resize(size); });
  }

  /// Saves the size, and `count` values from `first` on. A later step may save up to `most`.
  template <class T>
  FAKEQUANT_TAGGED void save_part(std::vector<T>& values, std::size_t first, std::size_t count,
                                  std::size_t most) {
    T* const copy = arena_.take<T>(static_cast<std::int64_t>(std::max(count, most)));
    std::copy_n(values.data() + first, count, copy);
    on_failure([&values, copy, first, count] { std::copy_n(copy, count, values.data() + first); });
    save_size(values);
  }

  /// `save_vector` for the bins of a histogram.
  template <class T>
  FAKEQUANT_TAGGED void save_bins(std::vector<T>& values, std::size_t most) {
    save_in(arena_.borrow<T>(static_cast<std::int64_t>(std::max(values.size(), most))), values);
  }

  /// For a vector of zeros that may grow.
  template <class T>
  FAKEQUANT_TAGGED void save_zeros(std::vector<T>& values) {
    on_failure([&values, size = values.size()] { values.assign(size, 0); });
  }

  /// Saves what observing a tensor with so many groups may change. The library's observers have a
  /// private `remember` for this. A user's own is copied, if that cannot throw.
  template <class Observer>
  FAKEQUANT_TAGGED void save_observer(Observer& observer, std::size_t groups) {
    ask_observer(observer, groups, 0);
  }

  /// Saves the gradients of a learned quantizer. Any other takes the second overload.
  template <class Quantizer>
  FAKEQUANT_TAGGED auto save_gradients(Quantizer& quantizer)
      -> decltype(quantizer.remember_gradients(*this)) {
    quantizer.remember_gradients(*this);
  }
  template <class Quantizer>
  FAKEQUANT_TAGGED static void save_gradients(const Quantizer& /*quantizer*/) {}

 private:
  struct Entry {
    Entry* previous;
    Entry* (*finish)(Entry* self, bool failed);  // returns `previous`
  };

  template <class T>
  FAKEQUANT_TAGGED void save_in(T* copy, std::vector<T>& values) {
    on_failure([&values, copy, end = std::copy(values.begin(), values.end(), copy)] {
      values.assign(copy, end);
    });
  }

  template <class Observer>
  FAKEQUANT_TAGGED auto ask_observer(Observer& observer, std::size_t groups, int /*first choice*/)
      -> decltype(observer.remember(*this, groups)) {
    observer.remember(*this, groups);
  }
  template <class Observer>
  FAKEQUANT_TAGGED void ask_observer([[maybe_unused]] Observer& observer, std::size_t /*groups*/,
                                     long /*otherwise*/) {
    if constexpr (std::is_nothrow_copy_constructible_v<Observer> &&
                  std::is_nothrow_copy_assignable_v<Observer>) {
      save(observer);
    }
  }

  Arena arena_;
  Entry* last_ = nullptr;
  bool kept_ = false;
};

}  // namespace fakequant::detail
