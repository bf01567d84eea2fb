// The steps of the ops that differ between the back ends, for a call on a GPU. Each has a namesake
// for the CPU beside its op.
#pragma once

#include <array>
#include <cstdint>

#include "fakequant/cuda/call.hpp"
#include "fakequant/cuda/feedback.hpp"
#include "fakequant/cuda/hadamard.hpp"
#include "fakequant/ops/hadamard.hpp"
#include "fakequant/ops/learned.hpp"
#include "fakequant/ops/ranges.hpp"
#include "fakequant/ops/span.hpp"

namespace fakequant::detail::gpu {

/// The kernel reads the order that the mask was saved in.
template <class Queue>
Shape mask_order(const char* /*op*/, const SteMask& /*mask*/, const Layout& dy,
                 const On<Queue>& /*where*/) {
  return memory_order(dy);
}

namespace FAKEQUANT_ABI {

/// The kernel checks them.
template <class T, class Queue>
void check_codes_of(const Call<T, Queue>& /*call*/, const Layout& /*codes*/,
                    const Format& /*format*/) {}

template <class T, class Queue>
void follow_abs_max(Call<T, Queue>& call, const Scheme& scheme, const MovingAbsMax& state,
                    const FitTargets& targets, const OutputOperand& y) {
  call.follow_abs_max(scheme, state.abs_max, state.decay, targets, y);
}

template <class T, class Queue>
void rotate(Call<T, Queue>& call, const RotationCall& given) {
  using Kernel = HadamardKernel<T>;
  if (call.empty()) return;
  const auto on = call.launcher();
  const Array x = call.elements(given.x);
  const Array y = call.elements(given.y);
  const int held = static_cast<int>(std::min<std::int64_t>(given.size, Kernel::kHeld));
  const int bits = bits_for(given.size / held);
  const bool packets = on.geometry().is_along(Kernel::kHeld) && on.geometry().is_flat() &&
                       takes_packets(x, false) && takes_packets(y, false);
  const One<T> factor(exact::square_root(1 / static_cast<double>(given.size)));
  on.launch(call.groups() << bits, 1 << bits,
            Kernel{bits, held, given.inverse, packets, factor.value, call.groups(), on.geometry(),
                   x, y, call.flat(given.signs)});
}

template <class T, class Queue>
void search_span(Call<T, Queue>& call, const Scheme& scheme, const ColumnSpan& span) {
  static_assert(ColumnSpan::kWidest <= kLongestUnfolded);
  const Layout scale(view(span.scale, {span.rows, span.groups}));
  const Layout zero_point(view(span.zero_point, {span.rows, span.groups}));
  call.fit_into(scheme, {&scale, &zero_point});
  call.improve(scheme, span.importance, {{0, call.groups()}, span.scale, span.zero_point});
}

template <class T, class Queue>
void round_span(Call<T, Queue>& call, LevelMap<T> levels, const ColumnSpan& span) {
  const auto on = call.launcher();
  if (const CodebookArrays* codebook = levels.codebook.table)
    levels.codebook.use_copy(on.copy_of(*codebook));
  const auto width = static_cast<int>(span.width);
  on.launch(span.rows * kWarpThreads, kWarpThreads,
            FeedbackKernel{span, width, width / static_cast<int>(span.groups), levels});
}

template <class T, class E>
struct LearnedGroups {
  Groups<T, RawParams<T, E>> group;
  E estimator;
};

template <class T, class Queue, class Params, class E = Estimator<Params>>
LearnedGroups<T, E> read_raw(Call<T, Queue>& call, const Scheme& scheme, const Params& params) {
  const E estimator(scheme, params);
  RawParams<T, E> source(estimator, scheme);
  for (int k = 0; k < E::kRaws; ++k) {
    const Layout& array = *E::fields(params)[static_cast<std::size_t>(k)];
    if (E::kLearned[k].is_left_out(array)) continue;
    source.is_shared[k] = E::kLearned[k].is_shared(array);
    source.is_shared[k] ? call.other_input(array, E::kLearned[k].plural)
                        : call.group_input(array, E::kLearned[k].plural);
    source.raws[k] = call.group_array(array);
  }
  return {{levels_for<T>(scheme), source}, estimator};
}

template <class T, class Queue, class Params>
auto read_learned(Call<T, Queue>& call, const Scheme& scheme, const Params& params) {
  call.use_scheme(scheme);
  return read_raw(call, scheme, params);
}

struct ZeroWork {
  Array gradients;

  FAKEQUANT_FORMULA void operator()(std::int64_t i) const { gradients.deliver(i, Number(0)); }
};

/// Where a gradient goes. That of an empty tensor is zero, which this queues at once.
template <class T, class Queue>
Array target_of(const Call<T, Queue>& call, const Gradient& gradient) {
  Array array = call.group_array(gradient.layout());
  array.accumulates = gradient.accumulates();
  if (call.empty()) call.launcher().each(gradient.layout().size(), ZeroWork{array});
  return array;
}

template <class T, class Queue, class E, class F>
void run_learned(Call<T, Queue>& call, const LearnedGroups<T, E>& at, const F& formula,
                 const InputOperand& dy, const OutputOperand& dx, const Gradient* const* targets,
                 double gradient_scale) {
  EstimatorGradients<E> sink;
  sink.gradient_scale = gradient_scale;
  int shared = -1;  // the raw value whose one gradient is the sum of every group's
  for (int k = 0; k < E::kRaws; ++k) {
    if (!at.group.source.is_shared[k] || call.groups() == 1 || targets[k]->layout().size() == 0)
      continue;
    if (shared >= 0)
      fail(call.op(), {"on a GPU, only one value for all groups can have a gradient"});
    shared = k;
  }
  const Pass<F> pass = call.bind(formula, dy, dx);
  for (int k = 0; k < E::kRaws; ++k) {
    sink.targets[k] = target_of(call, *targets[k]);
    sink.factors[k] = E::kLearned[k].factor;
  }
  if (call.empty()) return;
  const auto on = call.launcher();
  const AddTotals last{nullptr, false, 1, 1, shared >= 0 ? sink.targets[shared] : Array()};
  on.for_windows(shared >= 0, 1, [&](const Window& window) {
    if (shared >= 0) {
      sink.targets[shared] = {&on.staged_totals()->each[0].value, window.first};
      sink.targets[shared].place = Indexer(Strided({window.count + 1}, {2}, {0}));
    }
    on.map_and_sum(pass, at.group.source, sink, window);
    if (shared >= 0) on.add_up(window, last, window.first + window.count == call.groups());
  });
}

template <class T, class Queue, class F, class Rule, class... Operands>
void run_with_gradients(Call<T, Queue>& call, const F& formula,
                        const Groups<T, GivenParams<T>>& group, const Rule& rule,
                        const std::array<const Gradient*, 2>& targets,
                        const Operands&... operands) {
  const Pass<F> pass = call.bind(formula, operands...);
  const RuleGradients<Rule> sink{
      {{target_of(call, *targets[0]), target_of(call, *targets[1])}, {1, 1}}, rule};
  if (call.empty()) return;
  const auto on = call.launcher();
  call.for_windows(on, group.source, group.nests, false,
                   [&](const GivenParams<T>& source, const Window& window) {
                     on.map_and_sum(pass, source, sink, window);
                   });
}

template <class Source>
struct QParamsWork {
  Source source;
  FittedArrays targets;

  FAKEQUANT_FORMULA void operator()(std::int64_t number) const {
    targets.write(number, source.know(number).group);
  }
};

}  // namespace FAKEQUANT_ABI

/// The CPU's `to_qparams_op` returns QParams, which a device cannot fill.
template <class Params, class Queue, class = BuiltWith<Params>>
FAKEQUANT_BOUNDARY void to_qparams_op(const Params& params, const DynamicBuffers& buffers,
                                      const On<Queue>& options) {
  constexpr const char* kOp = "to_qparams";
  const Scheme scheme = Estimator<Params>::scheme(kOp, params);
  const Layout& lead = check_lead(kOp, scheme, params);
  if (scheme.nested) check_whole_nests(kOp, scheme, *scheme.nested, "scales", lead.size());
  if (buffers.mask.data() != nullptr || buffers.tensor_scale.layout().given)
    fail(kOp, {"it writes only scales and zero points"});
  const Shape order = index_order(lead.shape.rank());
  Call<float, Queue> call(kOp, lead, per_element(lead), options, "the parameters", &order);
  const auto at = read_raw(call, scheme, params);
  check_dynamic(call, scheme, buffers, nullptr);
  const FittedArrays targets{call.group_array(buffers.scale), call.group_array(buffers.zero_point)};
  call.launcher().each(lead.size(),
                       QParamsWork<decltype(at.group.source)>{at.group.source, targets});
}

}  // namespace fakequant::detail::gpu
