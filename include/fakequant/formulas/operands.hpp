// What an op binds to a formula's operands, and what it gets back.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "fakequant/formulas/formula.hpp"
#include "fakequant/scheme/qparams.hpp"

namespace fakequant::detail {

/// What becomes of a level whose value is too large for the output's type. Only `compat/` asks for
/// the infinity, where the framework gives one.
enum class Overflow { saturate, infinite };

struct InputOperand {
  const Layout* tensor;
};

struct OutputOperand {
  const Layout* tensor;  // if it is null, the output is computed and dropped
  bool accumulates;
  IntFormat codes;  // where integers saturate
};

/// A value for each group, in the order of traversal; or, if `shared`, one for all.
template <class T>
struct ParamOperand {
  const T* values;
  bool shared;
};

struct Counts {
  std::int64_t values[kMaxOperands] = {};
};

// The arrays of these three are row-major over the grid, and lie in an arena.

/// Indexed by the names of the formula's sums and counts.
struct Results {
  double* sums[kMaxOperands];
  Counts counts;
};

/// A group with no finite value has +inf and -inf.
template <class T>
struct Ranges {
  Shape grid;
  T* least;
  T* most;
  std::int64_t non_finite;
};

struct Fitted {
  float* scale;
  float* zero_point;
  float tensor_scale;
};

/// Where fitted parameters are to go. Each may be null, or name an array that was left out.
struct FitTargets {
  const Layout* scale = nullptr;
  const Layout* zero_point = nullptr;
  const Layout* tensor_scale = nullptr;
  QParams* qparams = nullptr;  // only the CPU fills these
};

namespace FAKEQUANT_ABI {

inline bool is_given(const Layout* array) { return array != nullptr && array->given; }

/// All that a LevelFormula needs of a scheme and its parameters.
template <class T>
struct GroupOperands {
  LevelMap<T> levels;
  ParamOperand<T> scale;
  ParamOperand<T> zero_point;
};

/// How many operands of one kind an argument of `Call::run` stands for.
template <class Kind, class Argument>
inline constexpr int kOperandsIn = std::is_same_v<Kind, Argument> ? 1 : 0;
template <class Kind, class Argument, std::size_t Count>
inline constexpr int kOperandsIn<Kind, std::array<Argument, Count>> =
    kOperandsIn<Kind, Argument>* int{Count};
template <class T>
inline constexpr int kOperandsIn<ParamOperand<T>, GroupOperands<T>> = 2;

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail
