// Hands generated problems to the library, on every instruction set and kind of executor.
#pragma once

#include <functional>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include <fakequant/fakequant.hpp>
#include "support/catch.hpp"
#include "support/generators.hpp"

/// Checks that a call throws `Error` with a message that contains `text`.
#define CHECK_FAILS(Error, text, ...) \
  CHECK(::fakequant::test::fails_with<Error>(text, [&] { static_cast<void>(__VA_ARGS__); }))
#define CHECK_REFUSED(text, ...) CHECK_FAILS(std::invalid_argument, text, __VA_ARGS__)
#define CHECK_MISUSE(text, ...) CHECK_FAILS(std::logic_error, text, __VA_ARGS__)

namespace fakequant::test {

using Floats = std::vector<float>;

inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
inline constexpr Noise kProblemNoise{11, 5, 3};

/// A call that costs less to compile than a std::function.
struct Attempt {
  const void* callable;
  void (*run)(const void*);
};

Verdict failure_of(const std::type_info& error, const char* text, Attempt attempt);

template <class Error, class Callable>
Verdict fails_with(const char* text, const Callable& callable) {
  return failure_of(typeid(Error), text,
                    {&callable, [](const void* held) { (*static_cast<const Callable*>(held))(); }});
}

/// The elements of a container, exactly and in the order of its memory.
template <class Container>
Values values_of(const Container& container) {
  Values values(static_cast<std::size_t>(container.size()));
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<double>(container.data()[i]);
  return values;
}

/// The elements of a buffer, whose padding must not have been written.
Values values_of(const Buffer& buffer);

Floats floats_of(const Values& values);

template <class T>
View<T> view_as(Buffer& buffer) {
  return view(static_cast<T*>(buffer.data()), buffer.shape(), buffer.strides());
}

/// Calls `use` with a typed view of a buffer of reals.
template <class Use>
void with_reals(Buffer& buffer, Use use) {
  if (buffer.type() == Type::half) return use(view_as<Eigen::half>(buffer));
  if (buffer.type() == Type::bfloat16) return use(view_as<Eigen::bfloat16>(buffer));
  if (buffer.type() == Type::float32) return use(view_as<float>(buffer));
  use(view_as<double>(buffer));
}

AnyView in(Buffer& buffer);
AnyOutput out(Buffer& buffer);
Gradient overwrite(Buffer& buffer);

QParams qparams_of(const Problem& problem);

/// Whether a zero point with a fraction is added after rounding, so that codes cannot be had.
bool has_fractional_levels(const Problem& problem);

/// Compares parameters with the reference's.
Verdict same_params(const QParams& got, const std::vector<reference::Group>& want);

/// Compares a forward with the reference's, by bits where the scheme defines the sign of zero.
Verdict same_forward(const Buffer& y, const Scheme& scheme, const Values& want);

/// Calls `check` under each instruction set of this machine.
void for_each_instruction_set(const std::function<void()>& check);

/// The same, with `kProblemNoise`. A large tensor also gets an Eigen pool, and threads that take
/// the work in a shuffled order.
void for_each_runner(const Shape& shape, const std::function<void(const Options&)>& check);

struct Trials {
  int small;
  int large;
  Data data;
};

/// Calls `check` with problems whose seeds follow from the name of the running test.
void for_each_problem(const Trials& trials, const std::function<Format(Dice&)>& format,
                      const std::function<void(Dice&, Problem&)>& check);

/// Checks `fake_quant` with its backward and mask, `quantize` and `dequantize`.
void check_against_reference(Dice& dice, Problem& problem);

/// Checks the dynamic ops, with parameters that the reference fits.
void check_dynamic_against_reference(Dice& dice, Problem& problem);

}  // namespace fakequant::test
