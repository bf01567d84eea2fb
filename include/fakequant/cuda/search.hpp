// The search for scales on a GPU. A warp is a batch of formulas/search_pass.hpp, with a lane in
// each thread, so that each sum has the CPU's order.
#pragma once

#include <cfloat>
#include <cstdint>

#include "fakequant/cuda/fit.hpp"
#include "fakequant/formulas/search_pass.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// One that `Improves` betters the staged parameters of a matrix, with an importance for each
/// column.
template <class T, bool Improves = false>
struct SearchKernel {
  using V = One<float>;

  Staging staged;
  int in_warp;  // how many groups
  bool is_folded;
  bool has_stages;
  std::int64_t rows;  // how many elements a thread has, some of which may be missing
  Geometry geometry;
  Array x;
  SearchRules rules;
  GroupErrors errors;
  SearchCandidates candidates;
  const float* importance = nullptr;
  std::int64_t groups_in_row = 1;

  template <class Thread>
  FAKEQUANT_FORMULA void operator()(Thread& thread) const {
    const int lane = static_cast<int>(thread.number()) & (kWarpThreads - 1);
    const std::int64_t local = thread.number() / kWarpThreads * in_warp + (is_folded ? 0 : lane);
    const bool is_active = local < staged.window.count && (is_folded || lane < in_warp);
    Lane<Thread> batch{*this, thread, lane,
                       is_active ? geometry.members(staged.window.first + local) : Members{}};
    LaneGroups<1> found{};
    if (Improves && is_active) {
      found = {{{staged.scale[local]}}, {{staged.zero_point[local]}}};
      batch.weigh_by(importance + local % groups_in_row * batch.members.count);
    }
    SearchPass<V, Lane<Thread>>(rules, batch).run(candidates, found);
    if (!is_active || (is_folded && lane > 0)) return;
    staged.scale[local] = found.scale.values[0];
    staged.zero_point[local] = found.zero_point.values[0];
  }

 private:
  template <class Thread>
  struct Lane {
    static constexpr int kLanes = 1;
    // NOLINTNEXTLINE(readability-identifier-naming): as a CPU's batch has it
    static constexpr int lanes = 1;

    const SearchKernel& kernel;
    Thread& thread;
    int lane;
    Members members;
    const float* importance = nullptr;  // of its elements
    V most_important = V(Improves ? 0 : 1);

    FAKEQUANT_FORMULA void weigh_by(const float* own) {
      importance = own;
      FAKEQUANT_ROLLED
      for (std::int64_t i = 0; i < members.count; ++i)
        most_important = max(most_important, V(own[i]));
    }

    FAKEQUANT_FORMULA V weight(std::int64_t row) const {
      if (!Improves || !(most_important >= V(FLT_MIN)).set) return V(1);
      return V(importance[row]) * (V(1) / most_important);
    }

    /// Some of the thread's elements, as GroupErrors takes them.
    struct Rows {
      const Lane& lane;
      std::int64_t first;
      int count;

      template <class Lanes, class Visit>
      FAKEQUANT_FORMULA void for_each(const Visit& visit) const {
        const bool is_cached = lane.kernel.rows <= kScratchFloats;
        FAKEQUANT_ROLLED
        for (int i = 0; i < count; ++i) {
          const V value = is_cached ? V(lane.thread.scratch(i)) : lane.element(first + i);
          const auto finite = value <= infinity<V>();
          visit(keep(finite, value), keep(finite, lane.weight(first + i)));
        }
      }
    };

    /// It is NaN if it is missing or not finite.
    FAKEQUANT_FORMULA V element(std::int64_t row) const {
      const std::int64_t i = kernel.is_folded ? row * kWarpThreads + lane : row;
      if (i >= members.count) return quiet_nan<V>();
      return nan_unless_finite(
          V(range_end(kernel.x.template get<T>(kernel.geometry.position(members, i)).value)));
    }

    template <class Lanes>
    FAKEQUANT_FORMULA void weigh(Range<LaneValues<1>>& ends, LaneValues<1>& heaviest) const {
      auto range = Extremes<float>::none();
      FAKEQUANT_ROLLED
      for (std::int64_t row = 0; row < kernel.rows; ++row) {
        const float value = element(row).value;
        if (kernel.rows <= kScratchFloats) thread.scratch(static_cast<int>(row)) = value;
        range.merge({value, value});
      }
      merge_team(thread, range, 1, kernel.is_folded ? kWarpThreads : 1);
      ends = {{{range.least}}, {{range.most}}};
      heaviest = {{most_important.value}};
    }

    FAKEQUANT_FORMULA void score(const LaneGroups<1>& params, LaneSums<1>& sums) const {
      const std::int64_t together = kernel.is_folded ? kFoldedRows : kernel.rows;
      One<double> totals[LaneSums<1>::kCount] = {};
      FAKEQUANT_ROLLED
      for (std::int64_t first = 0; first < kernel.rows; first += together) {
        const Rows rows{
            *this, first,
            static_cast<int>(kernel.rows - first < together ? kernel.rows - first : together)};
        if (kernel.has_stages) {
          sums.set(0, kernel.errors.template sums<Staged<false>>(rows, params.at<V>(0)));
        } else {
          sums.set(0, kernel.errors.template sums<General>(rows, params.at<V>(0)));
        }
        if (!kernel.is_folded) return;
        FAKEQUANT_ROLLED
        for (int other = 0; other < kWarpThreads; ++other) {
          FAKEQUANT_UNROLLED
          for (int k = 0; k < LaneSums<1>::kCount; ++k)
            totals[k] = totals[k] + One<double>(read(sums.each[k], other));
        }
      }
      FAKEQUANT_UNROLLED
      for (int k = 0; k < LaneSums<1>::kCount; ++k)
        sums.each[k].values[0] = V(totals[k].value).value;
    }

    template <class Use>
    FAKEQUANT_FORMULA void for_each_nest(int together, const Use& use) const {
      use(lane - lane % together);
    }
    template <class Use>
    FAKEQUANT_FORMULA static void for_each_held(int /*first*/, int /*count*/, const Use& use) {
      use(0);
    }
    FAKEQUANT_FORMULA float read(const LaneValues<1>& own, int other) const {
      return thread.read(own.values[0], other & (kWarpThreads - 1));
    }
  };
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
