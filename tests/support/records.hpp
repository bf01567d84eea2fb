// Replays what the scripts in tests/peers recorded from other frameworks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "fakequant/core/view.hpp"
#include "support/catch.hpp"

namespace fakequant::test {

/// A row-major array of a record.
template <class T>
struct Array {
  std::vector<T> values;
  std::vector<std::int64_t> shape;

  View<T> view() { return fakequant::view(values.data(), shape); }
  View<const T> view() const { return fakequant::view(values.data(), shape); }

  /// A copy of slice `i` along the first axis: one step of a recorded sequence.
  Array step(std::int64_t i) const {
    const std::int64_t size = static_cast<std::int64_t>(values.size()) / shape.at(0);
    const auto first = values.begin() + i * size;
    return {{first, first + size}, {shape.begin() + 1, shape.end()}};
  }
};

/// Zeros in the shape of `array`.
template <class T>
Array<T> like(const Array<T>& array) {
  return {std::vector<T>(array.values.size(), T(0)), array.shape};
}

/// One call of a peer's op. Asking for a field that it lacks fails the test.
struct Case {
  std::string origin;
  std::map<std::string, Array<double>> arrays;
  std::map<std::string, std::variant<double, std::string>> attributes;

  /// Where the case comes from, and its attributes.
  std::string label() const;

  bool has(const std::string& name) const;
  double real(const std::string& name) const;
  std::int64_t integer(const std::string& name) const;
  bool flag(const std::string& name) const { return real(name) != 0; }
  std::string text(const std::string& name) const;

  /// The array, whatever its stored type, as elements of type T.
  template <class T>
  Array<T> array(const std::string& name) const {
    const Array<double>& wide = stored(name);
    Array<T> result{{}, wide.shape};
    using Via = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
    for (const double value : wide.values) result.values.push_back(T(static_cast<Via>(value)));
    return result;
  }

 private:
  const Array<double>& stored(const std::string& name) const;
};

inline std::vector<float> at_step(const Case& c, const char* name, std::int64_t step) {
  return c.array<float>(name).step(step).values;
}

/// The cases of `op` in the record of `peer`, of which there must be some. Records are read from
/// tests/peers/records, or from the folder that the variable FAKEQUANT_RECORDS names.
std::vector<Case> cases(const std::string& peer, const std::string& op);

/// Whether -0 and +0 count as different.
enum class Zeros { signed_apart, alike };

void check_equal(const std::vector<double>& got, const std::vector<double>& want, Zeros zeros);
void check_close(const std::vector<double>& got, const std::vector<double>& want,
                 const std::vector<double>& magnitudes);

/// The elements of a container, exactly.
template <class Range>
std::vector<double> widened(const Range& values) {
  std::vector<double> result;
  for (const auto& value : values) result.push_back(static_cast<double>(value));
  return result;
}

/// Checks that no bit differs, NaN payloads aside.
template <class Got, class Want>
void check_same_bits(const Got& got, const Want& want) {
  check_equal(widened(got), widened(want), Zeros::signed_apart);
}

/// The same, but for the sign of zero: a peer that multiplies by a mask gives -0 where we give 0.
template <class Got, class Want>
void check_same_values(const Got& got, const Want& want) {
  check_equal(widened(got), widened(want), Zeros::alike);
}

/// Checks that each sum is within 1e-5 of the summed magnitudes of its terms.
template <class Got, class Want, class Magnitudes>
void check_sums(const Got& got, const Want& want, const Magnitudes& magnitudes) {
  check_close(widened(got), widened(want), widened(magnitudes));
}

}  // namespace fakequant::test
