// An estimator is a quantizer whose parameters are learned. One descriptor defines it, and its op
// (ops/learned.hpp), its layer (quantizers/learned_quantizer.hpp) and its CUDA launch follow.
#pragma once

#include "fakequant/formulas/operands.hpp"

namespace fakequant {
namespace experimental {
inline namespace FAKEQUANT_ABI {

/// Specialize this for a struct with a `scheme` and an AnyView for each learned array. The values
/// in those arrays, as the optimizer has them, are called raw. Derive from EstimatorBase, and give:
///
///     Estimator(scheme, params)  takes the constants that the functions below need
///     kNames                     its Names
///     enum { ..., kRaws }        a name for each array, with a Learned for each in `kLearned`
///     fields(s)                  their addresses in the struct, or in a struct of their gradients
///     group(raw)                 a scale and zero point that QParams would accept, from any finite
///                                raw values, for any lane type. The op rounds them to the scheme's
///                                `scale_type`, if it has one
///     formula(levels)            the backward. Its inputs are x and dy, and its output is dx. Its
///                                parameters are the scale and zero point if it is a LevelFormula,
///                                and then as many of the raw values as it declares
///     gradient(k, at)            the gradient of raw value k, from a GroupSums. For a GPU, this
///     and
///                                `group` are FAKEQUANT_FORMULAs
///     first_value(k, start)      where raw value k starts, from a Start
template <class Params>
struct Estimator;

}  // namespace FAKEQUANT_ABI
}  // namespace experimental

namespace detail {

using experimental::Estimator;

/// One array that is learned.
struct Learned {
  /// It is always there; or only with zero points or offsets, and reads as 0 when it is left out;
  /// or it may be one value for all groups, and starts at a number that the layer is constructed
  /// with.
  enum Kind { kAlways, kIfAffine, kSetting };

  const char* name;  // in a layer's parameters and state
  Kind kind = kAlways;
  const char* plural = name;  // these two are for messages
  const char* gradients = name;
  int sums = kMaxOperands;  // its gradient reads only so many of the formula's sums
  double factor = 1;        // multiplies its gradient last, after any sum over the groups

  bool is_left_out(const Layout& array) const { return kind == kIfAffine && array.size() == 0; }
  bool is_shared(const Layout& array) const { return kind == kSetting && array.size() == 1; }
};

/// Where training starts, for one group.
struct Start {
  double scale;  // LSQ's: 2 mean|x| / sqrt(steps up to the highest level)
  double zero_point;
  double lower;  // the range that they span, but no more than x does
  double upper;
  double abs_max = 0;  // these two are of x, and are 0 for a start from fitted parameters
  double mean_magnitude = 0;
};

namespace FAKEQUANT_ABI {

/// One double, whose arithmetic no compiler flag changes.
using Number = One<double>;

/// What is known of one group once the formula has run.
struct GroupSums {
  Group<Number> group;
  Number gradient_scale;
  Number sums[kMaxOperands];
  Number raw[kMaxOperands];
};

/// Whether a formula's first two parameters are the scale and the zero point.
template <class F>
inline constexpr bool kQuantizes =
    std::is_base_of_v<LevelFormula<float>, F> || std::is_base_of_v<LevelFormula<double>, F>;

/// How many of an estimator's formula's parameters come from the raw values.
template <class F>
inline constexpr int kRawParams = std::max(F::kParams - (kQuantizes<F> ? 2 : 0), 0);

/// Only LSQ and ParetoQ take `any_scales`: offsets, and scales that are not positive.
inline const Scheme& check_learnable(const char* op, const Scheme& scheme,
                                     bool any_scales = false) {
  check_scheme(op, scheme);
  if (!any_scales) check_positive_scheme(op, scheme);
  if (info(scheme.scale_rule).storage.kind != ScaleStorage::kFloat) {
    fail(op, {"a scale under the ", scheme.scale_rule,
              " rule is not a free float, and cannot be learned"});
  }
  return scheme;
}

/// The zero point of an op that is given none to learn: the level nearest the scheme's own.
inline float fixed_zero_point(const Scheme& scheme) {
  if (has_offset(scheme)) return 0;
  const auto [qmin, qmax] = scheme.format.codes();
  return static_cast<float>(std::clamp(default_zero_point(scheme), qmin, qmax));
}

/// The defaults, which a descriptor may hide.
struct EstimatorBase {
  using Number = detail::Number;
  using Learned = detail::Learned;
  using GroupSums = detail::GroupSums;
  using Start = detail::Start;

  struct Names {
    const char* forward;
    const char* backward;
    const char* layer;  // it marks the layer's saved state, and so must never change
  };

  /// Set this once tests have shown it, and each call no longer checks what `group` returns.
  static constexpr bool kGroupsAreValid = false;

  /// Whether a scheme with signed scales or offsets, or whose rule reads all the values, starts
  /// from the parameters that fit x.
  static constexpr bool kStartsFromFit = true;

  /// Checks the parameters' scheme, and returns the one to quantize with.
  template <class Params>
  static Scheme scheme(const char* op, const Params& params) {
    return check_learnable(op, params.scheme);
  }

  /// Gives `GroupSums::gradient_scale`, for a tensor of the shape `whole` cut into these blocks.
  template <class Params>
  static double gradient_scale(const char* /*op*/, const Params& /*params*/, const Shape& /*whole*/,
                               const Shape& /*block*/) {
    return 1;
  }

  /// The formula's parameters after the scale and zero point, for one group on a GPU.
  template <int Count, class T>
  FAKEQUANT_FORMULA static void group_params(const One<T>* raw, One<T>* params) noexcept {
    FAKEQUANT_UNROLLED
    for (int k = 0; k != Count; ++k) params[k] = raw[k];
  }

  /// The same for all groups, on the CPU.
  template <std::size_t Count, class Call, class T, std::size_t Raws>
  static auto more_params(Call& call, const ParamOperand<T> (&raw)[Raws]) {
    static_assert(Count <= Raws,
                  "fakequant: the formula has more parameters than there are raw values");
    std::array<ParamOperand<T>, Count> params{};
    for (std::size_t k = 0; k != Count; ++k) params[k] = call.param(raw[k].values, raw[k].shared);
    return params;
  }
};

}  // namespace FAKEQUANT_ABI
}  // namespace detail
}  // namespace fakequant
