// The kernels that go through a tensor's elements. A kernel is a function of its thread, and runs
// on the host too. A queue launches it, in blocks of kBlockThreads:
//
//     queue.launch(threads, team, kernel)   calls kernel(thread), for those threads and maybe more
//
//     thread.number()
//     thread.exchange(value, distance)   the value of the thread whose number differs in that bit
//     thread.read(value, lane)           the value of that thread of the same 32
//     thread.scratch(i)                  the thread's own floats, of which there are kScratchFloats
//
// Threads exchange only within their team, and all the threads of a launch do so equally often.
#pragma once

#include <cstdint>

#include "fakequant/cuda/geometry.hpp"
#include "fakequant/cuda/sources.hpp"

namespace fakequant::detail::gpu {

inline constexpr int kBlockThreads = 256;
inline constexpr int kWarpThreads = 32;
inline constexpr int kScratchFloats = 32;

}  // namespace fakequant::detail::gpu

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// Leaves each thread of a team with the team's total, merged in an order that never changes. The
/// team's threads lie `first` apart, and `end` is that times their number.
template <class Thread, class Total>
FAKEQUANT_FORMULA void merge_team(Thread& thread, Total& total, int first, int end) {
  FAKEQUANT_ROLLED
  for (int distance = first; distance < end; distance *= 2)
    total.merge(total.exchanged(thread, distance));
}

/// The formula, under the tensor scale that a kernel before this one has fitted, if there is one.
template <class F>
FAKEQUANT_FORMULA F with_tensor_scale(F formula, const float* tensor_scale) {
  if (rarely(tensor_scale != nullptr))
    formula.levels.use_tensor_scale(exact::convert<decltype(formula.levels.lowest)>(*tensor_scale));
  return formula;
}

/// For a formula with no totals. Neighbouring threads take neighbouring positions.
template <class Lanes, class F, class Source>
struct MapKernel {
  using V = typename Lanes::V;

  Window positions;
  Window groups;
  Geometry geometry;
  Source source;
  Pass<F> pass;

  /// Single elements that share a byte of the mask must be one thread's.
  FAKEQUANT_FORMULA int per_thread() const {
    return V::kWidth > 1 ? V::kWidth : kSavesMask<F> && pass.mask.data != nullptr ? 8 : 1;
  }

  template <class Thread>
  FAKEQUANT_FORMULA void operator()(Thread& thread) const {
    const std::int64_t first = positions.first + thread.number() * per_thread();
    std::uint32_t bits = 0;
    std::uint32_t valid = 0;
    FAKEQUANT_ROLLED
    for (int i = 0; i < (V::kWidth > 1 ? 1 : per_thread()); ++i) {
      if (!positions.has(first + i)) break;
      const std::int64_t number = geometry.group_at(first + i);
      if (!groups.has(number)) continue;
      bits |= run(first + i, number) << i;
      valid |= V::kWidth > 1 ? 0xFF : 1U << i;
    }
    if (valid != 0) pass.template save<V>(first, bits, valid);
  }

 private:
  FAKEQUANT_FORMULA std::uint32_t run(std::int64_t position, std::int64_t number) const {
    const auto loaded = pass.template load<V>(position);
    const auto values = source.template values<V, F>(source.know(number));
    auto none = Pass<F>::Totals::none();
    if constexpr (Source::kGoesAcross && F::kOnlyRounds) {
      return pass.apply(with_tensor_scale(pass.formula, source.tensor_scale), position,
                        pass.unpack(loaded), values, none);
    } else {
      return pass.apply(pass.formula, position, pass.unpack(loaded), values, none);
    }
  }
};

/// The same where neighbouring positions are in different groups. A thread reads the parameters of
/// a strip of groups once, and maps some elements of each.
template <class F, class Source>
struct AcrossKernel {
  using V = Across::V;
  static constexpr int kRows = 16;

  std::int64_t first_group;
  Divider strips;  // of groups
  Geometry geometry;
  Source source;
  Pass<F> pass;

  template <class Thread>
  FAKEQUANT_FORMULA void operator()(Thread& thread) const {
    std::int64_t part = thread.number();
    const std::int64_t number = first_group + strips.split(part) * V::kWidth;
    const Members members = geometry.members(number);
    const std::int64_t end =
        members.count < (part + 1) * kRows ? members.count : (part + 1) * kRows;
    const auto values = source.template across<V>(number);
    const F formula = with_tensor_scale(pass.formula, source.tensor_scale);
    auto none = Pass<F>::Totals::none();
    FAKEQUANT_ROLLED
    for (std::int64_t i = part * kRows; i < end; ++i) {
      const std::int64_t position = geometry.position(members, i);
      const auto inputs = pass.unpack(pass.template load<V>(position));
      pass.template save<V>(position, pass.apply(formula, position, inputs, values, none));
    }
  }
};

/// How the threads of a launch share the groups. A team takes one part of a group, or of the groups
/// that a strip goes across; each of its threads takes every so many strips of that.
struct Teams {
  Window groups;
  int lead_bits;  // 2^this neighbouring threads are of different teams, and read neighbours
  int team_bits;
  int parts;
  Divider rows;  // how many times so many teams there are, for each part
};

/// Adds up each group. The `Work` has
///
///     Total, with none(), merge(other) and exchanged(thread, distance)
///     know(number)                         what `add` and `finish` need to know of the group
///     add<Lanes>(known, position, totals)  takes in a strip
///     finish(number, known, total)
///
/// With `Once`, no thread has more than one strip. It then needs a quarter fewer registers.
template <class Lanes, class Work, bool Once = false>
struct ReduceKernel {
  using Total = typename Work::Total;
  static constexpr int kGroups = Lanes::kGroups;
  static constexpr int kStep = Lanes::V::kWidth / kGroups;

  Teams teams;
  Total* partials;  // of each part of each group, if a group has several
  Geometry geometry;
  Work work;

  template <class Thread>
  FAKEQUANT_FORMULA void operator()(Thread& thread) const {
    const int lead = 1 << teams.lead_bits;
    const int team = 1 << teams.team_bits;
    const int in_block = static_cast<int>(thread.number()) & (kBlockThreads - 1);
    const int slice = (in_block >> teams.lead_bits) & (team - 1);
    std::int64_t part = thread.number() >> (teams.lead_bits + teams.team_bits);
    std::int64_t local = part;
    if (rarely(teams.parts > 1 || lead > 1)) {
      local = teams.rows.split(part) * lead + (in_block & (lead - 1));
      if (part >= teams.parts) local = teams.groups.count;
    } else {
      part = 0;
    }
    local *= kGroups;
    const std::int64_t number = teams.groups.first + local;
    const bool is_active = local < teams.groups.count;

    Total totals[kGroups];
    FAKEQUANT_UNROLLED
    for (Total& total : totals) total = Total::none();
    decltype(work.know(0)) known{};
    if (is_active) {
      known = work.know(number);
      const Members members = geometry.members(number);
      FAKEQUANT_ROLLED
      for (std::int64_t i = (part * team + slice) * kStep; i < members.count;
           i += teams.parts * team * kStep) {
        work.template add<Lanes>(known, geometry.position(members, i), totals);
        if (Once) break;
      }
    }
    FAKEQUANT_UNROLLED
    for (Total& total : totals) merge_team(thread, total, lead, lead * team);
    if (!is_active || slice != 0) return;
    FAKEQUANT_UNROLLED
    for (int g = 0; g < kGroups; ++g) {
      if (teams.parts > 1) {
        partials[(local + g) * teams.parts + part] = totals[g];
      } else {
        work.finish(number + g, known, totals[g]);
      }
    }
  }
};

/// Merges each so many partial totals, with a team for each, and finishes that group.
template <class Work>
struct PartsKernel {
  using Total = typename Work::Total;

  const Total* partials;
  std::int64_t count;  // of those
  Window groups;
  int parts;
  int team_bits;
  Work work;

  template <class Thread>
  FAKEQUANT_FORMULA void operator()(Thread& thread) const {
    const int team = 1 << team_bits;
    const std::int64_t local = thread.number() >> team_bits;
    const int slice = static_cast<int>(thread.number()) & (team - 1);
    Total total = Total::none();
    for (int part = slice; part < parts && local * parts + part < count; part += team)
      total.merge(partials[local * parts + part]);
    merge_team(thread, total, 1, team);
    const std::int64_t number = groups.first + local;
    if (local < groups.count && slice == 0) work.finish(number, work.know(number), total);
  }
};

/// Calls `work(i)` for each i below a count.
template <class Work>
struct EachKernel {
  std::int64_t count;
  Work work;

  template <class Thread>
  FAKEQUANT_FORMULA void operator()(Thread& thread) const {
    if (thread.number() < count) work(thread.number());
  }
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
