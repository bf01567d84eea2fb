// What the learned ops share. Each maps the optimizer's raw parameters, whatever their values, to
// good scales and zero points; its forward is `fake_quant` with those.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "fakequant/formulas/learned.hpp"
#include "fakequant/kernels/values.hpp"
#include "fakequant/ops/fake_quant.hpp"

namespace fakequant {
namespace detail {

/// For one kind of parameters: `scheme(op, params)`, checked; `lead(params)`, the array that has
/// the grid's shape; and `map<T>(reader, scheme, params)`, which gives a Mapped<T> or more.
template <class Params>
struct Learned;

inline namespace FAKEQUANT_ABI {

template <class T>
struct Mapped {
  const T* scale;
  const T* zero_point;
};

/// Reads raw parameters: against the grid of a call, or without one.
template <class T>
class RawReader {
 public:
  RawReader(const char* op, const Layout& lead, Arena& arena, Call<T>* call)
      : op_(op), groups_(lead.size()), arena_(arena), call_(call) {}

  const char* op() const { return op_; }
  std::int64_t groups() const { return groups_; }
  Arena& arena() const { return arena_; }
  T* room() const { return arena_.take<T>(groups_); }

  T* constant(T value) const {
    T* values = room();
    fill(value, groups_, values);
    return values;
  }

  const T* read(const AnyView& array, const char* name) const {
    return finite(unchecked(array, name), groups_, name);
  }

  /// The same, through a function of any lane type.
  template <class Function>
  const T* read(const AnyView& array, const char* name, const Function& function) const {
    const T* raw = unchecked(array, name);
    T* values = room();
    if (!transform(function, raw, groups_, values)) finite(raw, groups_, name);
    return values;
  }

  const T* finite(const T* values, std::int64_t count, const char* name) const {
    for (std::int64_t i = 0; i < count; ++i) {
      if (!is_finite(values[i]))
        fail(op_, {name, " must be finite, but number ", i, " is ", values[i]});
    }
    return values;
  }

 private:
  const T* unchecked(const AnyView& array, const char* name) const {
    const Layout& layout = array.layout();
    const T* values =
        call_ != nullptr ? call_->group_values(layout, name) : read_values<T>(layout, arena_);
    if (layout.size() != groups_)
      fail(op_, {"needs ", groups_, " ", name, ", got ", layout.size()});
    return values;
  }

  const char* op_;
  std::int64_t groups_;
  Arena& arena_;
  Call<T>* call_;
};

inline const Scheme& check_learnable(const char* op, const Scheme& scheme) {
  if (!has_free_scale(check_scheme(op, scheme).scale_rule)) {
    fail(op, {"a scale under the ", scheme.scale_rule,
              " rule is not a free float, and cannot be learned"});
  }
  return scheme;
}

inline bool has_zero_point(const Scheme& scheme) {
  return scheme.symmetry == Symmetry::affine && !is_wide(scheme.format.codes());
}

/// The zero point of an op that is given none to learn: the level nearest the scheme's own.
inline double fixed_zero_point(const Scheme& scheme) {
  const auto [qmin, qmax] = scheme.format.codes();
  return static_cast<double>(std::clamp(default_zero_point(scheme), qmin, qmax));
}

/// A learned op up to its kernel: the checks, and the mapped parameters as parameters 0 and 1.
template <class T, class Params>
class LearnedCall {
 public:
  const Scheme scheme;
  Call<T> call;
  RawReader<T> reader;
  const decltype(Learned<Params>::map(reader, scheme, std::declval<const Params&>())) mapped;

  LearnedCall(const char* op, const Layout& x, const Params& params, const Options& options)
      : scheme(Learned<Params>::scheme(op, params)),
        call(op, x, scheme.granularity, options),
        reader(op, Learned<Params>::lead(params).layout(), call.arena(), &call),
        mapped(Learned<Params>::map(reader, scheme, params)) {}

  LevelMap<T> quantizer() {
    call.use_rounding(scheme.rounding);
    return call.use_params(scheme, mapped.scale, mapped.zero_point);
  }

  void backward(const Layout& dy, const Gradient& dx) {
    if (call.options().ste != Ste::clipped) {
      fail(call.op(), {"a learned op has its own estimator, and cannot use Ste::identity"});
    }
    call.input(dy, "dy");
    call.output(dx, "dx");
  }

  /// Checks where the gradient of `parameter` is to go.
  void gradient(const Gradient& target, const char* name, const AnyView& parameter) {
    const Layout& layout = target.layout();
    check_float_or_double(call.op(), layout, name);
    if (layout.given && layout.size() != parameter.layout().size()) {
      fail(call.op(),
           {"needs room for ", parameter.layout().size(), " ", name, ", got ", layout.size()});
    }
    if (layout.size() > 1) call.check_fits(layout.shape, name);
    call.other_output(layout, name);
  }

  /// Writes `value(i)` for each parameter i; zeros for an empty tensor.
  template <class Value>
  void write(const Gradient& target, Value value) {
    const Layout& layout = target.layout();
    if (layout.type == ElementType::float32) return write_as_type<float>(target, value);
    write_as_type<double>(target, value);
  }

 private:
  template <class Stored, class Value>
  void write_as_type(const Gradient& target, Value value) {
    const Layout& layout = target.layout();
    const std::int64_t count = layout.size();
    if (count == 0) return;
    Operand<Stored> operand;
    operand.open(layout, index_order(layout.shape.rank()), count);
    Stored* values = operand.is_direct() ? static_cast<Stored*>(layout.data)
                                         : operand.read(0, count, call.arena());
    const bool adds = target.accumulates();
    const bool empty = call.empty();
    for (std::int64_t i = 0; i < count; ++i) {
      const One<Stored> gradient(empty ? 0 : value(i).value);
      values[i] = (adds ? One<Stored>(values[i]) + gradient : gradient).value;
    }
    if (!operand.is_direct()) operand.store(values, 0, count, qint32, call.arena());
  }
};

template <class T, class Params>
void learned_forward_op(const char* op, const Layout& x, const Params& params, const Layout& y,
                        const Options& options, Overflow overflow = Overflow::saturate) {
  LearnedCall<T, Params> learned(op, x, params, options);
  FakeQuantForward<T> formula(learned.quantizer());
  learned.call.output(y, "y");
  run_forward(learned.call, formula, overflow);
}

template <class X, class Params>
Owning<X> learned_forward(const char* op, const X& x, const Params& params, const Options& options,
                          Overflow overflow = Overflow::saturate) {
  return filled_like<ElementOf<X>>(x, [&](const Layout& in, auto& y) {
    learned_forward_op<RealOf<X>>(op, in, params, Layout(y), options, overflow);
  });
}

template <class Params>
void map_to_qparams(const char* op, const Params& params, QParams& target) {
  const StandardFloats floats;
  Arena arena;
  const Scheme scheme = Learned<Params>::scheme(op, params);
  const Layout& lead = Learned<Params>::lead(params).layout();
  if (!lead.given) fail(op, {"the parameters are missing"});
  if (scheme.granularity.kind == GranularityKind::tensor && lead.size() != 1) {
    fail(op, {"per_tensor() needs 1 scale, got ", lead.size()});
  }
  const Mapped<float> mapped =
      Learned<Params>::map(RawReader<float>(op, lead, arena, nullptr), scheme, params);
  QParamsWriter::assign(target, scheme, lead.shape, mapped.scale, mapped.zero_point);
}

/// A gradient for each value of a parameter.
template <class X>
std::vector<RealOf<X>> gradient_for(const AnyView& parameter) {
  return std::vector<RealOf<X>>(static_cast<std::size_t>(parameter.layout().size()));
}

/// Where training starts, for each group.
struct Start {
  double* scale;  // LSQ's: 2 mean|x| / sqrt(steps up to the highest level)
  double* zero_point;
  double* lower;  // the range that they span, but no more than x does
  double* upper;
};

/// With `shifts`, the zero point divides the levels as zero divides the range of x. A group with
/// nothing but zeros has no size to go by, and from the least step most parameters would never
/// recover, so its levels span [-1, 1].
template <class T>
Start starting_point(Call<T>& call, const Scheme& scheme, bool shifts) {
  using V = One<double>;
  const auto room = [&] { return call.arena().template take<double>(call.groups()); };
  const Start start{room(), room(), room(), room()};
  const Ranges<T> ranges = call.ranges();
  bool* blank = call.arena().template take<bool>(call.groups());
  for (std::int64_t i = 0; i < call.groups(); ++i) {
    blank[i] = ((V(ranges.least[i]) >= V(0)) & (V(ranges.most[i]) <= V(0))).set;
    if (!blank[i]) continue;
    ranges.least[i] = -1;
    ranges.most[i] = 1;
  }
  const Fitted fitted = fit_scheme(scheme, ranges.least, ranges.most, call.groups(), call.arena());
  const Results sums = call.run(MeanMagnitude());
  for (std::int64_t i = 0; i < call.groups(); ++i) {
    const V zero_point(shifts ? fitted.zero_point[i] : fixed_zero_point(scheme));
    const V up = V(scheme.format.highest()) - zero_point;
    const V down = zero_point - V(scheme.format.lowest());
    const V steps = shifts || up.value <= 0 ? max(up, down) : up;
    const V mean(sums.sums[1][i] > 0 ? (V(sums.sums[0][i]) / V(sums.sums[1][i])).value : 0);
    const V wanted = blank[i] ? V(1) / steps : V(2) * mean / V(exact::square_root(steps.value));
    const V scale = clamp(wanted, V(least_scale(scheme)), V(FLT_MAX));
    const V least = min(V(range_end(ranges.least[i])), V(0));
    const V most = max(V(range_end(ranges.most[i])), V(0));
    const bool symmetric = scheme.symmetry == Symmetry::symmetric;
    start.scale[i] = scale.value;
    start.zero_point[i] = zero_point.value;
    start.lower[i] = max(V(0) - down * scale, least).value;
    start.upper[i] = min(up * scale, symmetric ? max(most, V(0) - least) : most).value;
  }
  return start;
}

/// Checks an array that an initializer fills.
template <class T>
void initial_output(Call<T>& call, const Layout& array, const char* name) {
  check_float_or_double(call.op(), array, name);
  call.group_output(array, name);
}

}  // namespace FAKEQUANT_ABI
}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// The QParams that LsqParams, TqtParams, PactParams or DsqParams stand for: those to deploy.
template <class Params, class = decltype(&detail::Learned<Params>::lead)>
QParams to_qparams(const Params& params) {
  QParams q;
  detail::map_to_qparams("to_qparams", params, q);
  return q;
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
