// Seeded shapes, layouts, schemes and data for property tests, the same on every platform.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <memory_resource>
#include <random>
#include <string>
#include <vector>

#include "support/reference.hpp"

namespace fakequant::test {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  /// Both ends included.
  std::int64_t between(std::int64_t least, std::int64_t most);
  double uniform(double least, double most);
  double normal();
  bool one_in(int count) { return between(1, count) == 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<std::int64_t>(choices.size()) - 1)];
  }

  std::vector<float> normals(std::size_t count);

 private:
  std::mt19937_64 engine_;
};

/// A strided tensor of any element type, amid padding that shows stray reads and writes.
class Buffer {
 public:
  Buffer(Type type, const Shape& shape, const Shape& strides, std::int64_t misalignment = 0);

  Type type() const { return type_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  void* data() { return memory_.data() + origin_; }
  const void* data() const { return memory_.data() + origin_; }

  /// In row-major order. Values are narrowed to the element type.
  void assign(const Values& values);
  Values values() const;
  bool padding_is_intact() const;

 private:
  std::vector<std::int64_t> byte_offsets() const;

  Type type_;
  Shape shape_;
  Shape strides_;
  std::int64_t origin_;
  std::pmr::vector<unsigned char> memory_;  // the tests on a GPU set the default resource
};

Buffer dense_buffer(Type type, const Shape& shape);

/// Its axes are in any order, padded, stepped or reversed; or it is dense like `usual`.
Buffer random_buffer(Dice& dice, Type type, const Buffer& usual);

/// A type that may be used together with `type`.
Type companion_type(Dice& dice, Type type);

/// An integer type that holds the format's codes.
Type code_type(Dice& dice, const Format& format);

Format random_integer_format(Dice& dice, int most_bits = 32);
Format random_float_format(Dice& dice);
Format random_named_float(Dice& dice);
Format random_codebook(Dice& dice);

enum class Size { small, large };  ///< a large tensor is cut into several chunks for threads
enum class Data { finite, wild };  ///< wild data has NaNs, infinities, huge and subnormal values

/// A tensor that is rich in ties and edges, its upstream gradient, and parameters for it.
struct Problem {
  Scheme scheme;
  Buffer x;
  Buffer dy;
  std::vector<std::size_t> group;
  std::vector<reference::Group> params;
  Values noise = {};  ///< of each element, if the rounding is stochastic

  const Shape& shape() const { return x.shape(); }
  std::string label() const;

  /// What the reference makes of each element.
  std::vector<reference::Outcome> outcomes() const;
};

Problem random_problem(Dice& dice, const Format& format, Size size, Data data);

/// One field of each entry.
Values column(const std::vector<reference::Outcome>& outcomes, double reference::Outcome::*field);
Values column(const std::vector<reference::Group>& groups, double reference::Group::*field);

/// dy where the clipped estimator passes it, else 0.
Values passed(const std::vector<reference::Outcome>& outcomes, Values dy);

/// The result of comparing two arrays, which prints their first difference.
struct Verdict {
  std::string difference;
  explicit operator bool() const { return difference.empty(); }
};

std::ostream& operator<<(std::ostream& out, const Verdict& verdict);

/// NaNs are alike in all three. The second also takes -0 for 0.
Verdict same_bits(const Values& got, const Values& want);
Verdict same_values(const Values& got, const Values& want);
Verdict within(const Values& got, const Values& want, const Values& magnitudes, double tolerance);

}  // namespace fakequant::test
