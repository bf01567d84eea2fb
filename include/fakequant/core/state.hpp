// The whole state of an observer or quantizer, as named arrays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "fakequant/core/error.hpp"

namespace fakequant {

/// A flat array of one of the three types that state is kept in.
using StateArray = std::variant<std::vector<float>, std::vector<double>, std::vector<std::int64_t>>;

/// What `state()` gives and `load_state()` takes.
using State = std::map<std::string, StateArray>;

/// Copies every array of `part` into `whole`, under `prefix` and a dot.
FAKEQUANT_LAZY void insert_state(State& whole, const std::string& prefix, const State& part) {
  State renamed;
  for (const auto& [name, array] : part) renamed[detail::join({prefix, ".", name})] = array;
  // Neither of these can fail, so `whole` gets all of the part or nothing.
  for (const auto& entry : renamed) whole.erase(entry.first);
  whole.merge(renamed);
}

/// The arrays that `insert_state` put under `prefix`.
FAKEQUANT_LAZY State extract_state(const State& whole, const std::string& prefix) {
  const std::string start = prefix + ".";
  State part;
  for (auto entry = whole.lower_bound(start);
       entry != whole.end() && entry->first.compare(0, start.size(), start) == 0; ++entry) {
    part[entry->first.substr(start.size())] = entry->second;
  }
  return part;
}

namespace detail {

template <class T>
FAKEQUANT_TAGGED const std::vector<T>& state_array(const char* op, const State& state,
                                                   const char* name) {
  const auto found = state.find(name);
  if (found == state.end()) fail(op, {"the state has no array named '", name, "'"});
  const auto* array = std::get_if<std::vector<T>>(&found->second);
  if (array == nullptr) fail(op, {"the state's array '", name, "' has the wrong element type"});
  return *array;
}

template <class T>
FAKEQUANT_TAGGED const std::vector<T>& state_array(const char* op, const State& state,
                                                   const char* name, std::size_t size) {
  const std::vector<T>& array = state_array<T>(op, state, name);
  if (array.size() != size) {
    fail(op, {"the state's array '", name, "' needs ", size, " values, got ", array.size()});
  }
  return array;
}

}  // namespace detail
}  // namespace fakequant
