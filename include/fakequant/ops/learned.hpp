// The ops of any estimator, from its descriptor. The forward is `fake_quant` with the scales and
// zero points that the raw values stand for.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "fakequant/formulas/estimator.hpp"
#include "fakequant/ops/fake_quant.hpp"
#include "fakequant/ops/learned_call.hpp"
#include "fakequant/ops/learned_start.hpp"

namespace fakequant {
namespace detail {
namespace FAKEQUANT_ABI {

/// The array that has the grid's shape.
template <class Params>
const Layout& lead_of(const Params& params) {
  using E = Estimator<Params>;
  return *E::fields(params)[E::kLearned[0].kind == Learned::kSetting ? 1 : 0];
}

/// The same, for an op that has no tensor to check it against.
template <class Params>
const Layout& check_lead(const char* op, const Scheme& scheme, const Params& params) {
  const Layout& lead = lead_of(params);
  if (!lead.given) fail(op, {"the parameters are missing"});
  if (scheme.granularity.kind == GranularityKind::tensor && lead.size() != 1) {
    fail(op, {"per_tensor() needs 1 scale, got ", lead.size()});
  }
  return lead;
}

/// The raw values of each group, checked, and the parameters that they stand for.
template <class T, class E>
struct RawGroups {
  static constexpr T kLeftOut = 0;

  E estimator;
  ParamOperand<T> raw[E::kRaws];
  Group<T*> groups;

  template <class Params>
  RawGroups(const Scheme& scheme, const Params& params, const RawReader<T>& reader)
      : estimator(scheme, params) {
    const char* op = reader.op();
    const std::int64_t count = reader.groups();
    for (std::size_t k = 0; k < E::kRaws; ++k) {
      const Layout& array = *E::fields(params)[k];
      const Learned& learned = E::kLearned[k];
      if (learned.is_left_out(array)) {
        raw[k] = {&kLeftOut, true};
      } else if (learned.is_shared(array)) {
        raw[k] = {check_finite(op, read_values<T>(array, reader.arena()), 1, learned.plural), true};
      } else {
        raw[k] = {reader.read(array, learned.plural), false};
      }
    }
    groups = {reader.room(), reader.room()};
    const bool finite = raw_to_groups(estimator, raw, count, groups);
    for (int k = 0; k < E::kRaws && !finite; ++k) {
      if (!raw[k].shared) check_finite(op, raw[k].values, count, E::kLearned[k].plural);
    }
    if (scheme.nested) check_whole_nests(op, scheme, *scheme.nested, "scales", count);
    if (has_scale_settings(scheme)) store_learned(scheme, groups, count, reader.arena());
    if constexpr (!E::kGroupsAreValid) {
      check_scales(op, scheme, groups.scale, count, 1);
      check_zero_points(op, scheme, groups.zero_point, count);
    }
  }
};

/// Writes the gradients of raw array K and those after it.
template <int K, int Sums, class T, class E>
void write_gradients(LearnedCall<T>& call, const RawGroups<T, E>& at, const Results& results,
                     double gradient_scale, const Gradient* const* targets) {
  static constexpr Learned kLearned = E::kLearned[K];
  static constexpr int kSums = std::min(Sums, kLearned.sums);
  const auto of_group = [&](std::int64_t i) {
    GroupSums known{{Number(at.groups.scale[i]), Number(at.groups.zero_point[i])},
                    Number(gradient_scale),
                    {},
                    {}};
    FAKEQUANT_UNROLLED
    for (int k = 0; k < kSums; ++k) known.sums[k] = Number(results.sums[k][i]);
    FAKEQUANT_UNROLLED
    for (int k = 0; k < E::kRaws; ++k)
      known.raw[k] = Number(at.raw[k].values[at.raw[k].shared ? 0 : i]);
    return at.estimator.gradient(K, known);
  };
  call.write(*targets[K], [&](std::int64_t i) {
    Number total = of_group(i);
    if (kLearned.kind == Learned::kSetting && at.raw[K].shared) {
      for (std::int64_t group = 1; group < call.groups(); ++group) total = total + of_group(group);
    }
    return kLearned.factor == 1 ? total : total * Number(kLearned.factor);
  });
  if constexpr (K + 1 < E::kRaws)
    write_gradients<K + 1, Sums>(call, at, results, gradient_scale, targets);
}

/// The raw values on the CPU, with their groups as operands.
template <class T, class E>
struct LearnedGroups : RawGroups<T, E> {
  GroupOperands<T> group;

  template <class Params>
  LearnedGroups(Call<T>& call, const Scheme& scheme, const Params& params)
      : RawGroups<T, E>(scheme, params, {call, lead_of(params)}),
        group(call.params(scheme, this->groups.scale, this->groups.zero_point)) {}
};

template <class T, class Params>
LearnedGroups<T, Estimator<Params>> read_learned(Call<T>& call, const Scheme& scheme,
                                                 const Params& params) {
  return {call, scheme, params};
}

/// Runs an estimator's backward, and writes the gradient of each raw array.
template <class T, class E, class F>
void run_learned(LearnedCall<T>& call, const LearnedGroups<T, E>& at, const F& formula,
                 const InputOperand& dy, const OutputOperand& dx, const Gradient* const* targets,
                 double gradient_scale) {
  const auto more = E::template more_params<kRawParams<F>>(call, at.raw);
  Results results;
  if constexpr (kQuantizes<F>) {
    results = call.run(formula, at.group, more, dy, dx);
  } else {
    results = call.run(formula, more, dy, dx);
  }
  write_gradients<0, F::kSums>(call, at, results, gradient_scale, targets);
}

}  // namespace FAKEQUANT_ABI

template <class Params>
inline constexpr bool kPrebuilt = false;

/// Each file builds a user's estimator for itself. This type puts that file's flags in the symbols.
template <class Params>
using BuiltWith = std::conditional_t<kPrebuilt<Params>, void, Estimator<Params>>;

template <class T, class Params, class = BuiltWith<Params>, class Where = Options>
FAKEQUANT_BOUNDARY void learned_forward_op(const Layout& x, const Params& params, const Layout& y,
                                           const Where& options,
                                           Overflow overflow = Overflow::saturate) {
  using E = Estimator<Params>;
  const Scheme scheme = E::scheme(E::kNames.forward, params);
  CallOn<T, Where> call(E::kNames.forward, x, scheme.granularity, options);
  const auto at = read_learned(call, scheme, params);
  call.use_rounding(scheme.rounding);
  call.run_forward(at.group, call.output(y, "y"), overflow);
}

/// `targets` has a gradient for each raw array.
template <class T, class Params, class = BuiltWith<Params>, class Where = Options>
FAKEQUANT_BOUNDARY void learned_backward_op(const Layout& dy, const Layout& x, const Params& params,
                                            const Gradient& dx, const Gradient* const* targets,
                                            const Where& options) {
  using E = Estimator<Params>;
  const Scheme scheme = E::scheme(E::kNames.backward, params);
  LearnedCall<T, Where> call(E::kNames.backward, x, scheme.granularity, options);
  const auto at = read_learned(call, scheme, params);
  auto formula = at.estimator.formula(at.group.levels);
  if (kQuantizes<decltype(formula)>) call.use_rounding(scheme.rounding);
  const double gradient_scale = E::gradient_scale(
      call.op(), params, options.shard ? options.shard->whole : x.shape, call.block());
  const auto dy_in = call.upstream(dy);
  const auto dx_out = call.gradient(dx, "dx");
  int sums = 0;
  for (std::size_t k = 0; k < E::kRaws; ++k) {
    call.expect(*targets[k], E::kLearned[k].gradients, *E::fields(params)[k]);
    if (targets[k]->layout().size() > 0) sums = std::max(sums, E::kLearned[k].sums);
  }
  call.want_sums(sums);
  run_learned(call, at, formula, dy_in, dx_out, targets, gradient_scale);
}

/// Writes the first raw values to the `targets` that are given, under a scheme that has been
/// checked. It returns whether x has a finite value. With no `reach` they are the papers'. With it,
/// they are a quantizer's: see `with_blank_groups`.
template <class T, class Params, class = BuiltWith<Params>>
FAKEQUANT_BOUNDARY bool initialize_op(const char* op, const Layout& x, const Params& params,
                                      const AnyOutput* const* targets, float* reach,
                                      const Options& options) {
  using E = Estimator<Params>;
  Call<T> call(op, x, params.scheme.granularity, options);
  if (call.empty()) return false;
  bool shifts = false;
  for (int k = 0; k < E::kRaws; ++k) {
    const bool optional = E::kLearned[k].kind == Learned::kIfAffine;
    if (optional && targets[k]->layout().size() == 0) continue;
    check_float_or_double(op, *targets[k], E::kLearned[k].plural);
    call.group_output(*targets[k], E::kLearned[k].plural);
    shifts = shifts || (optional && has_zero_point(params.scheme));
  }
  const Scheme& scheme = params.scheme;
  const Ranges<T> ranges = call.ranges();
  const Start* starts = nullptr;
  const bool has_own_fit = scheme.signed_scales || has_offset(scheme) || fits_values(scheme);
  if (E::kStartsFromFit &&
      (has_own_fit || (reach != nullptr && shifts == has_zero_point(scheme)))) {
    const Fitted fitted = call.fit(scheme);
    if (!has_own_fit) call.improve(scheme, {}, true, {}, fitted);
    starts = fitted_starts(scheme, fitted.scale, fitted.zero_point, call.groups(), call.arena());
  } else {
    starts = starting_points(call, call.ranges(), scheme, shifts);
  }
  if (reach != nullptr) starts = with_blank_groups(call, ranges, scheme, shifts, starts, reach);
  const E estimator(scheme, params);
  auto* values = call.template room<double>();
  for (int k = 0; k < E::kRaws; ++k) {
    for (std::int64_t i = 0; i < call.groups(); ++i)
      values[i] = estimator.first_value(k, starts[i]);
    write_values(values, *targets[k], call.arena());
  }
  return ranges.non_finite < x.size();
}

template <class Params, class = BuiltWith<Params>>
FAKEQUANT_BOUNDARY void to_qparams_op(const char* op, const Params& params, QParams& target) {
  using E = Estimator<Params>;
  const StandardFloats floats;
  Arena arena;
  const Scheme scheme = E::scheme(op, params);
  const Layout& lead = check_lead(op, scheme, params);
  const RawGroups<float, E> at(scheme, params, {op, lead, arena});
  QParamsAccess::assign(target, scheme, lead.shape, at.groups.scale, at.groups.zero_point);
}

template <class X, class Params>
FAKEQUANT_TAGGED Owning<X> learned_forward(const X& x, const Params& params, const Options& options,
                                           Overflow overflow = Overflow::saturate) {
  return filled_like(x, [&](const auto& in, auto& y) {
    learned_forward_op<RealOf<X>>(Layout(in), params, Layout(y), options, overflow);
  });
}

/// `Gradients` has `x`, and a vector for each raw array.
template <class Gradients, class X, class Params>
FAKEQUANT_TAGGED Gradients learned_backward(const Layout& dy, const X& x, const Params& params,
                                            const Options& options) {
  using E = Estimator<Params>;
  const AnyView input(x);
  Gradients result{};
  result.x = make_like<X>(input.shape());
  Gradient gradients[E::kRaws];
  const Gradient* targets[E::kRaws];
  for (std::size_t k = 0; k < E::kRaws; ++k) {
    gradients[k] = *E::fields(result)[k] = gradient_for<X>(*E::fields(params)[k]);
    targets[k] = &gradients[k];
  }
  learned_backward_op<RealOf<X>>(dy, input, params, result.x, targets, options);
  return result;
}

/// `initialize_op` for a public initializer, which has only a scheme.
template <class Params, class X, class... Targets>
FAKEQUANT_TAGGED void initialize(const char* op, const X& x, const Scheme& scheme,
                                 const Options& options, const Targets&... targets) {
  Params params{};
  params.scheme = scheme;
  initialize_op<RealOf<X>>(op, AnyView(x), params, std::array{&targets...}.data(), nullptr,
                           options);
}

}  // namespace detail

/// The QParams that an estimator's parameters, such as LsqParams, stand for: those to deploy.
template <class Params, class = decltype(experimental::Estimator<Params>::kNames)>
FAKEQUANT_TAGGED QParams to_qparams(const Params& params) {
  QParams q;
  detail::to_qparams_op("to_qparams", params, q);
  return q;
}

}  // namespace fakequant

/// Defines an estimator's functions, given the structs NameParams, NameGradientBuffers and
/// NameGradients. `name` is `fake_quant` with `to_qparams(params)`, and `name_backward` gives all
/// gradients in one pass. Each has a form that fills arrays, and one that returns new ones.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FAKEQUANT_ESTIMATOR_OP(name, Name)                                                      \
  inline namespace FAKEQUANT_ABI {                                                              \
  template <class X>                                                                            \
  void name(const X& x, const Name##Params& params, const fakequant::AnyOutput& y,              \
            const fakequant::Options& options = {}) {                                           \
    using namespace fakequant::detail;                                                          \
    learned_forward_op<RealOf<X>>(fakequant::AnyView(x), params, y, options);                   \
  }                                                                                             \
  template <class X>                                                                            \
  fakequant::detail::Owning<X> name(const X& x, const Name##Params& params,                     \
                                    const fakequant::Options& options = {}) {                   \
    return fakequant::detail::learned_forward(x, params, options);                              \
  }                                                                                             \
  template <class X>                                                                            \
  void name##_backward(const fakequant::AnyView& dy, const X& x, const Name##Params& params,    \
                       const Name##GradientBuffers& gradients,                                  \
                       const fakequant::Options& options = {}) {                                \
    using namespace fakequant::detail;                                                          \
    learned_backward_op<RealOf<X>>(dy, fakequant::AnyView(x), params, gradients.x,              \
                                   Estimator<Name##Params>::fields(gradients).data(), options); \
  }                                                                                             \
  template <class X, class Result = Name##Gradients<fakequant::detail::Owning<X>>>              \
  Result name##_backward(const fakequant::AnyView& dy, const X& x, const Name##Params& params,  \
                         const fakequant::Options& options = {}) {                              \
    return fakequant::detail::learned_backward<Result>(dy, x, params, options);                 \
  }                                                                                             \
  }                                                                                             \
  static_assert(true)

/// Puts one of the library's own estimators behind the boundary of compiled mode.
#define FAKEQUANT_PREBUILT_ESTIMATOR(Params)                       \
  template <>                                                      \
  inline constexpr bool detail::kPrebuilt<Params> = true;          \
  FAKEQUANT_PREBUILT(detail::learned_forward_op<float, Params>);   \
  FAKEQUANT_PREBUILT(detail::learned_forward_op<double, Params>);  \
  FAKEQUANT_PREBUILT(detail::learned_backward_op<float, Params>);  \
  FAKEQUANT_PREBUILT(detail::learned_backward_op<double, Params>); \
  FAKEQUANT_PREBUILT(detail::initialize_op<float, Params>);        \
  FAKEQUANT_PREBUILT(detail::initialize_op<double, Params>);       \
  FAKEQUANT_PREBUILT(detail::to_qparams_op<Params>)
// NOLINTEND(bugprone-macro-parentheses)
