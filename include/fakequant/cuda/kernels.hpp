// The GPU kernels, as functions of a thread's number, which run on the host as well.
//
// A queue runs them, in whole blocks of kBlockThreads:
//
//     queue.for_each(threads, kernel)      kernel(thread)
//     queue.reduce(threads, team, kernel)  held = kernel.gather(thread); merge_team; then
//                                          kernel.finish(held)
#pragma once

#include <cstdint>

#include "fakequant/cuda/passes.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// Leaves each thread of a team with the team's total, merged in an order that never changes.
/// `exchange(total, distance)` gives the total of the thread whose number differs in that bit.
template <class Total, class Exchange>
FAKEQUANT_FORMULA void merge_team(Total& total, int team, Exchange exchange) {
  FAKEQUANT_ROLLED
  for (int distance = 1; distance < team; distance *= 2) total.merge(exchange(total, distance));
}

/// What a thread keeps while its team merges. Only a thread with one total has a team.
template <class Total, int Count>
struct Held {
  Place place;
  Total totals[Count];
};

template <class P, class Source>
FAKEQUANT_FORMULA auto gather_totals(const ThreadMap& map, const Source& source,
                                     std::int64_t thread) {
  using Total = typename Source::Total;
  Held<Total, P::kGroups> held{map.place(thread), {}};
  FAKEQUANT_UNROLLED
  for (int g = 0; g < P::kGroups; ++g) held.totals[g] = Total::none();
  if (held.place.active) source(map, held.place, held.totals);
  return held;
}

template <class P, class F, class Params>
struct MapKernel {
  ThreadMap map;
  MapSource<P, F, Params> source;

  FAKEQUANT_FORMULA void operator()(std::int64_t thread) const {
    const Place place = map.place(thread);
    if (place.active) source(map, place, nullptr);
  }
};

/// Gives each group's total to the sink. If a group has several parts, they go to `partials`.
template <class P, class Source, class Sink>
struct ReduceKernel {
  using Total = typename Source::Total;

  ThreadMap map;
  Source source;
  Sink sink;
  Total* partials;

  FAKEQUANT_FORMULA auto gather(std::int64_t thread) const {
    return gather_totals<P>(map, source, thread);
  }

  FAKEQUANT_FORMULA void finish(const Held<Total, P::kGroups>& held) const {
    if (!held.place.active || (held.place.slice & (map.team() - 1)) != 0) return;
    FAKEQUANT_UNROLLED
    for (int g = 0; g < P::kGroups; ++g) {
      const std::int64_t group = map.group_of(held.place, g);
      if (map.parts() == 1) {
        sink(group, held.totals[g]);
      } else {
        partials[group * map.parts() + held.place.slice / map.team()] = held.totals[g];
      }
    }
  }
};

/// Merges the parts of each group, with one team for each group, and gives the total to the sink.
template <class Total, class Sink>
struct PartsKernel {
  const Total* partials;
  int groups;
  int parts;
  int team;
  Sink sink;

  FAKEQUANT_FORMULA Held<Total, 1> gather(std::int64_t thread) const {
    const int group = static_cast<int>(thread) / team;
    const int slice = static_cast<int>(thread) % team;
    Total total = Total::none();
    for (int part = slice; group < groups && part < parts; part += team) {
      total.merge(partials[group * parts + part]);
    }
    return {{group < groups, slice, 0, group, {0, 0}}, {total}};
  }

  FAKEQUANT_FORMULA void finish(const Held<Total, 1>& held) const {
    if (held.place.active && held.place.slice == 0) sink(held.place.group, held.totals[0]);
  }
};

/// For groups of one part. A thread maps the elements that it has just measured, from the cache.
template <class P, class F>
struct FusedKernel {
  ThreadMap map;
  MapPass<P, F> pass;
  WriteFit fitter;

  FAKEQUANT_FORMULA auto gather(std::int64_t thread) const {
    return gather_totals<P>(map, MeasureSource<P>{pass.operands.inputs[0]}, thread);
  }

  FAKEQUANT_FORMULA void finish(const Held<Extremes<typename P::T>, P::kGroups>& held) const {
    if (!held.place.active) return;
    Group groups[P::kGroups];
    FAKEQUANT_UNROLLED
    for (int g = 0; g < P::kGroups; ++g) {
      groups[g] = fitter.fit(held.totals[g]);
      if (held.place.slice == 0) fitter.write(map.group_of(held.place, g), groups[g]);
    }
    pass.run(map, held.place, groups, nullptr);
  }
};

/// Brings a codebook to the device in the kernel's own arguments, which needs no waiting.
struct TableKernel {
  static constexpr int kSize = Codebook::max_size + 2;

  float values[kSize];
  float* table;

  FAKEQUANT_FORMULA void operator()(std::int64_t thread) const {
    if (thread < kSize) table[thread] = values[thread];
  }
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
