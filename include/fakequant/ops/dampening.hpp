// A penalty that pulls each weight toward its level, and so away from the edges between levels
// (Nagel et al., 2022).
#pragma once

#include <cstdint>

#include "fakequant/ops/op.hpp"

namespace fakequant {
namespace detail {

template <class T>
struct Dampening : LevelFormula<T> {
  enum Output { kGradient, kOutputs };
  enum Sum { kSquares, kSums };
  static constexpr int kStagedWidth = 16;

  T twice_strength;

  Dampening(const LevelMap<T>& map, T factor) : LevelFormula<T>(map), twice_strength(factor) {}

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    using Variant = typename Io::Variant;
    const auto at = this->level(io);
    const V first = value_of_level<Variant>(this->levels, V(this->levels.lowest), at.group);
    const V last = value_of_level<Variant>(this->levels, V(this->levels.highest), at.group);
    // Beyond the ends, Q(w) and clip(w) are the same. A negative scale swaps the ends.
    const V gap =
        keep(within(at.x, min(first, last), max(first, last)) | is_nan(at.x), at.x - at.value());
    io.output(kGradient, gap * V(twice_strength));
    io.add(kSquares, gap * gap);
  }
};

template <class T>
FAKEQUANT_BOUNDARY double dampening_penalty_op(const Layout& w, const AnyQParams& q,
                                               double strength, const Gradient& dw,
                                               const Options& options) {
  using V = One<double>;
  Call<T> call("dampening_penalty", w, q.scheme().granularity, options, "w");
  const V lambda(check_not_negative(call.op(), "the strength", strength));
  const auto group = call.params(q);
  call.use_rounding(q.scheme().rounding);
  const Dampening<T> formula(group.levels, One<T>((lambda + lambda).value).value);
  const Results results = call.run(formula, group, call.gradient(dw, "dw"));
  V sum(0);
  for (std::int64_t i = 0; i < call.groups(); ++i)
    sum = sum + V(results.sums[Dampening<T>::kSquares][i]);
  return (lambda * sum).value;
}
FAKEQUANT_PREBUILT_OP(dampening_penalty_op);

}  // namespace detail

/// Returns strength * sum (Q(w) - clip(w))^2, and gives its gradient with Q(w) held constant:
/// 2 strength (w - Q(w)) between the end levels, and 0 beyond them.
template <class W>
FAKEQUANT_TAGGED double dampening_penalty(const W& w, const AnyQParams& q, double strength,
                                          const Gradient& dw, const Options& options = {}) {
  return detail::dampening_penalty_op<detail::RealOf<W>>(AnyView(w), q, strength, dw, options);
}

}  // namespace fakequant
