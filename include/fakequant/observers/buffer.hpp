// Merging the observers of several workers, through buffers that any collective can carry.
//
// A buffer holds a State in 64-bit words: a mark, the number of arrays, and for each its name, its
// type and its values. A name or an array is its length and then one word for each element.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "fakequant/core/bits.hpp"
#include "fakequant/core/span.hpp"
#include "fakequant/core/state.hpp"
#include "fakequant/formulas/noise.hpp"
#include "fakequant/observers/traits.hpp"

namespace fakequant {
namespace detail {

inline constexpr std::int64_t kBufferMark = 0x4651'4F42'5300'0001;  // "FQOBS", version 1

namespace FAKEQUANT_ABI {

template <class Sequence>
void append_words(const Sequence& values, std::vector<std::int64_t>& words) {
  words.push_back(static_cast<std::int64_t>(values.size()));
  for (const auto value : values) {
    if constexpr (std::is_floating_point_v<std::decay_t<decltype(values[0])>>) {
      words.push_back(static_cast<std::int64_t>(bits_of(value)));
    } else {
      words.push_back(value);
    }
  }
}

/// Reads buffers that lie one after another, with any number of zeros between them.
template <class Word>
class BufferReader {
 public:
  BufferReader(const char* op, Span<const Word> words) : op_(op), words_(words) {
    if (!has_next()) fail(op, {"it was given no buffer"});
  }

  bool has_next() {
    while (at_ < words_.size() && words_[at_] == 0) ++at_;
    return at_ < words_.size();
  }

  State next() {
    if (word() != kBufferMark)
      fail(op_, {"word ", at_ - 1, " does not start a buffer of this version"});
    State state;
    for (std::size_t arrays = length(); arrays > 0; --arrays) {
      StateArray& array = state[sequence<std::string>()];
      const Word type = word();
      if (type == 0) array = sequence<std::vector<float>>();
      if (type == 1) array = sequence<std::vector<double>>();
      if (type == 2) array = sequence<std::vector<std::int64_t>>();
      if (type < 0 || type > 2) fail(op_, {"a buffer has an array of the unknown type ", type});
    }
    return state;
  }

 private:
  Word word() {
    if (at_ == words_.size()) fail(op_, {"a buffer is cut short"});
    return words_[at_++];
  }

  std::size_t length() {
    const auto count = static_cast<std::uint64_t>(word());
    if (count > words_.size() - at_) fail(op_, {"a buffer is cut short"});
    return static_cast<std::size_t>(count);
  }

  template <class Sequence>
  Sequence sequence() {
    using Element = typename Sequence::value_type;
    Sequence values(length(), Element{});
    for (Element& value : values) {
      if constexpr (std::is_floating_point_v<Element>) {
        value = bit_cast<Element>(static_cast<BitsOf<Element>>(word()));
      } else {
        value = static_cast<Element>(word());
      }
    }
    return values;
  }

  const char* op_;
  Span<const Word> words_;
  std::size_t at_ = 0;
};

using BufferWords = std::vector<std::int64_t>;

template <class = void>
BufferWords words_of(const State& state) {
  BufferWords words{kBufferMark, static_cast<std::int64_t>(state.size())};
  for (const auto& [name, array] : state) {
    append_words(name, words);
    words.push_back(static_cast<std::int64_t>(array.index()));
    std::visit([&words](const auto& values) { append_words(values, words); }, array);
  }
  return words;
}

/// The count in this array of a library's observer, or null.
inline std::int64_t* count_in(State& state, const char* name) {
  const auto found = state.find(name);
  BufferWords* words = found != state.end() ? std::get_if<BufferWords>(&found->second) : nullptr;
  return words != nullptr && words->size() == 1 ? words->data() : nullptr;
}

/// The mark of workers that all have this state.
template <class = void>
MergeMark mark_of(State state) {
  std::uint64_t hash = 0;
  for (const std::int64_t word : words_of(state))
    hash = mix64(hash ^ static_cast<std::uint64_t>(word));
  MergeMark mark{static_cast<std::int64_t>(hash | 1U)};
  if (state.count("decay") != 0) return mark;  // a merge of averages adds nothing up
  for (const char* name : {"non_finite", "step_non_finite"}) {
    if (const std::int64_t* count = count_in(state, name)) mark.non_finite += *count;
  }
  return mark;
}

/// One observer with the settings of `like`, and all that the buffers hold. Each worker that has
/// seen anything has its state and mark passed to `visit` first, which says whether it counts.
template <class Observer, class Visit>
Observer merged_buffers(const char* op, const Observer& like, Span<const std::int64_t> buffers,
                        Visit visit) {
  Observer blank = like;
  blank.reset();
  const State nothing = blank.state();
  Observer merged = blank;
  for (BufferReader<std::int64_t> reader(op, buffers); reader.has_next();) {
    State state = reader.next();
    MergeMark mark;
    if (state.count("merged") != 0) {
      const BufferWords& words = state_array<std::int64_t>(op, state, "merged", 2);
      mark = {words[0], std::max<std::int64_t>(words[1], 0)};
      state.erase("merged");
    }
    Observer worker = blank;
    worker.load_state(state);
    if (state == nothing || visit(std::move(state), mark, worker)) merged.merge(worker);
  }
  return merged;
}

}  // namespace FAKEQUANT_ABI
}  // namespace detail

/// An observer's state as plain words. Workers that hold the same grid, and have taken as many
/// steps, give buffers of one length.
template <class Observer>
FAKEQUANT_TAGGED std::vector<std::int64_t> to_buffer(const Observer& observer) {
  using detail::merge_mark;
  State state = observer.state();
  if (const detail::MergeMark mark = merge_mark(&observer); mark.id != 0)
    state["merged"] = detail::BufferWords{mark.id, mark.non_finite};
  return detail::words_of(state);
}

/// Replaces the observer by the merge of the buffers of all workers, its own among them. They come
/// in any order, and may be padded with zeros. What an earlier merge gave them counts once. It
/// changes nothing if it fails.
template <class Observer>
FAKEQUANT_TAGGED void merge_all_steps(Observer& observer, Span<const std::int64_t> buffers) {
  using detail::set_merge_mark;
  constexpr const char* kOp = "merge_all_steps";
  std::map<std::int64_t, State> first_with;
  const auto counts = [&](State state, const detail::MergeMark& mark, Observer& worker) {
    if (mark.id == 0) return true;
    const auto [first, is_first] = first_with.emplace(mark.id, state);
    if (is_first) return true;
    if (state.count("counts") != 0 && first->second == state &&
        mark.id == detail::mark_of(state).id)
      return false;
    if (state.count("counts") != 0) {
      detail::misuse(kOp, {"the histograms were merged before and have grown since, so their "
                           "common part would count twice; merge once, or merge each step"});
    }
    if (std::int64_t* own = detail::count_in(state, "non_finite"))
      *own -= std::min(*own, mark.non_finite);
    worker.load_state(state);
    return true;
  };
  Observer merged = detail::merged_buffers(kOp, observer, buffers, counts);
  set_merge_mark(&merged, detail::mark_of(merged.state()));
  observer = std::move(merged);
}

/// The same for the current step alone, between `accumulate` and `commit`. What the workers have
/// committed must be the same, and is kept once: so this can be called at every step.
template <class Observer>
FAKEQUANT_TAGGED void merge_current_step(Observer& observer, Span<const std::int64_t> buffers) {
  using detail::set_merge_mark;
  constexpr const char* kOp = "merge_current_step";
  State committed;
  Observer merged =
      detail::merged_buffers(kOp, observer, buffers, [&](State state, auto&&... /*others*/) {
        for (auto array = state.begin(); array != state.end();) {
          const bool shared = array->first.rfind("step_", 0) != 0 && array->first != "grid";
          array = shared ? std::next(array) : state.erase(array);
        }
        if (!committed.empty() && state != committed) {
          detail::misuse(kOp, {"the workers have committed different values; call accumulate(), "
                               "merge_current_step(), then commit()"});
        }
        committed = std::move(state);
        return true;
      });
  State state = merged.state();
  for (auto& [name, array] : committed) state[name] = std::move(array);
  merged.load_state(state);
  set_merge_mark(&merged, detail::mark_of(std::move(state)));
  observer = std::move(merged);
}

}  // namespace fakequant
