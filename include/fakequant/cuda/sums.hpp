// The work of a formula that has sums or counts, and what becomes of them.
#pragma once

#include <cstdint>

#include "fakequant/cuda/kernels.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// The `Sink` is called with the source, a group's number, what is known of it, and its totals.
template <class F, class Source, class Sink>
struct SumWork {
  using Total = typename Pass<F>::Totals;

  Source source;
  Sink sink;
  Pass<F> pass;

  FAKEQUANT_FORMULA auto know(std::int64_t number) const { return source.know(number); }

  template <class Lanes, class Known, class V = typename Lanes::V>
  FAKEQUANT_FORMULA void add(const Known& known, std::int64_t position, Total* total) const {
    const auto loaded = pass.template load<V>(position);
    const auto values = source.template values<V, F>(known);
    pass.apply(pass.formula, position, pass.unpack(loaded), values, *total);
  }

  template <class Known>
  FAKEQUANT_FORMULA void finish(std::int64_t number, const Known& known, const Total& total) const {
    sink(source, number, known, total);
  }
};

/// What is added up over all the groups. Each group's is first staged in the workspace.
using GrandTotal = Sums<2>;

struct StageTotals {
  GrandTotal* staged = nullptr;
  std::int64_t first = 0;

  template <class Source, class Known, class Total>
  FAKEQUANT_FORMULA void operator()(const Source& /*source*/, std::int64_t number,
                                    const Known& /*known*/, const Total& total) const {
    constexpr int kLast = sizeof total.each / sizeof(double) - 1;
    staged[number - first] = {{total.each[0], total.each[kLast]}};
  }
};

/// A PartsKernel's work on those. The last one delivers the first `count`, times a factor.
struct AddTotals {
  using Total = GrandTotal;

  Total* sums;
  bool adds = false;  // to what `sums` has
  int count = 0;
  double factor = 1;
  Array target = {};  // of reals, or of int64

  FAKEQUANT_FORMULA static int know(std::int64_t /*number*/) { return 0; }

  FAKEQUANT_FORMULA void finish(std::int64_t number, int /*known*/, Total total) const {
    using D = One<double>;
    if (adds) total.merge(sums[number]);
    sums[number] = total;
    FAKEQUANT_UNROLLED
    for (int k = 0; k < 2; ++k) {
      if (k >= count) continue;
      if (target.type != ElementType::int64) {
        target.deliver(k, total.each[k] * D(factor));
      } else {
        target.set_number(
            k, target.accumulates ? target.get<double>(k) + total.each[k] : total.each[k]);
      }
    }
  }
};

/// Writes the gradients of a group's parameters, by the `gradient` of a rule or of the source's
/// estimator. They are NaN if a parameter is bad.
template <int Count>
struct GradientTargets {
  Array targets[Count] = {};
  double factors[Count] = {};
  double gradient_scale = 1;

  template <class Rule, class T, int Raws, class Total>
  FAKEQUANT_FORMULA void write(const Rule& rule, std::int64_t number, const Group<One<T>>& group,
                               const One<T> (&raw)[Raws], const Total& total) const {
    const Number scale(group.scale.value);
    GroupSums at{{scale, Number(group.zero_point.value)}, Number(gradient_scale), {}, {}};
    FAKEQUANT_UNROLLED
    for (int k = 0; k < int{sizeof total.each / sizeof(double)}; ++k) at.sums[k] = total.each[k];
    FAKEQUANT_UNROLLED
    for (int k = 0; k < Raws; ++k) at.raw[k] = Number(raw[k].value);
    FAKEQUANT_UNROLLED
    for (int k = 0; k < Count; ++k) {
      if (targets[k].data != nullptr)
        targets[k].deliver(number,
                           nan_where(is_nan(scale), rule.gradient(k, at) * Number(factors[k])));
    }
  }
};

template <class E>
struct EstimatorGradients : GradientTargets<E::kRaws> {
  template <class Source, class Known, class Total>
  FAKEQUANT_FORMULA void operator()(const Source& source, std::int64_t number, const Known& known,
                                    const Total& total) const {
    this->write(source.estimator, number, known.group, known.raw, total);
  }
};

template <class Rule>
struct RuleGradients : GradientTargets<2> {
  Rule rule;

  template <class Source, class T, class Total>
  FAKEQUANT_FORMULA void operator()(const Source& /*source*/, std::int64_t number,
                                    const Known<T>& known, const Total& total) const {
    const One<T> no_raw[] = {One<T>(0)};
    write(rule, number, known.group, no_raw, total);
  }
};

/// Counts the NaNs and infinities.
struct NonFinite : Formula {
  enum Output { kOutputs };
  enum Count { kFound, kCounts };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.count(kFound, is_not_finite(io.input(kX)));
  }
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
