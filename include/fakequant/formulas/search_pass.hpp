// The search for the scales of a batch of groups, with a group in each lane.
//
// A CPU thread holds a whole batch, and a GPU thread one lane of it. A `Batch` says which:
//
//     kLanes, lanes                     how many lanes a thread can hold, and how many it does
//     weigh<V>(ends, heaviest)          finds each group's extremes, and its largest weight
//     score(params, sums)               finds each group's ErrorSums under these parameters
//     for_each_nest(together, use)      use(first), for each nest that this thread has a lane of
//     read(values, lane)                the value in any lane of such a nest
//     for_each_held(first, count, use)  use(i), with the place of each of its lanes in this thread
#pragma once

#include <cstdint>

#include "fakequant/formulas/search.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// A longer group is folded, so that its elements fill the lanes of a batch in turn. Floats then
/// add up so many rows at a time, and doubles the rest.
inline constexpr std::int64_t kLongestUnfolded = 1024;
inline constexpr std::int64_t kFoldedRows = 256;

/// A float for each lane of a batch.
template <int Count>
struct LaneValues {
  alignas(Count > 1 ? 64 : 4) float values[Count];

  template <class V>
  FAKEQUANT_FORMULA V at(int lane) const noexcept {
    return V::load(values + lane);
  }
  template <class V>
  FAKEQUANT_FORMULA void set(int lane, const V& value) noexcept {
    value.store(values + lane);
  }
};

template <int Count>
struct LaneGroups {
  LaneValues<Count> scale;
  LaneValues<Count> zero_point;

  template <class V>
  FAKEQUANT_FORMULA Group<V> at(int lane) const noexcept {
    return {scale.template at<V>(lane), zero_point.template at<V>(lane)};
  }
  template <class V>
  FAKEQUANT_FORMULA void set(int lane, const Group<V>& group) noexcept {
    scale.set(lane, group.scale);
    zero_point.set(lane, group.zero_point);
  }
};

template <int Count>
struct LaneSums {
  static constexpr int kCount = 6;
  LaneValues<Count> each[kCount];

  template <class V>
  FAKEQUANT_FORMULA ErrorSums<V> at(int lane) const noexcept {
    return {each[0].template at<V>(lane), each[1].template at<V>(lane),
            each[2].template at<V>(lane), each[3].template at<V>(lane),
            each[4].template at<V>(lane), each[5].template at<V>(lane)};
  }
  template <class V>
  FAKEQUANT_FORMULA void set(int lane, const ErrorSums<V>& sums) noexcept {
    each[0].set(lane, sums.rr);
    each[1].set(lane, sums.rq);
    each[2].set(lane, sums.qq);
    each[3].set(lane, sums.r);
    each[4].set(lane, sums.q);
    each[5].set(lane, sums.one);
  }
};

struct SearchRules {
  ScaleSearch search;
  NestStore nest;
  bool is_nested;
  bool refits = true;
  bool improves = false;  // whether it is given the parameters to beat, or else the plain fit

  SearchRules(const Scheme& scheme, float tensor_scale)
      : search(scheme, tensor_scale), nest(scheme), is_nested(scheme.nested.has_value()) {}
};

template <class V, class Batch>
class SearchPass {
 public:
  using Values = LaneValues<Batch::kLanes>;
  using Groups = LaneGroups<Batch::kLanes>;

  FAKEQUANT_FORMULA SearchPass(const SearchRules& rules, const Batch& batch) noexcept
      : rules_(rules), batch_(batch), search_(rules.search) {}

  /// `result` holds the parameters to beat, if the rules `improve`.
  FAKEQUANT_FORMULA void run(const SearchCandidates& candidates, Groups& result) noexcept {
    start();
    try_candidates(candidates);
    if (rules_.is_nested) choose_codes(rules_.nest);
    if (!rules_.improves) result = rules_.is_nested ? Groups(best_) : Groups(plain_);
    if (rules_.improves || !rules_.is_nested) replace_if_better(result);
  }

 private:
  template <class Held>
  FAKEQUANT_FORMULA static auto at(const Held& held, int g) noexcept {
    return held.template at<V>(g);
  }

  FAKEQUANT_FORMULA void start() noexcept {
    Range<Values> ends{};
    batch_.template weigh<V>(ends, heaviest_);
    for (int g = 0; g < batch_.lanes; g += V::kWidth) {
      const Range<V> own{at(ends.low, g), at(ends.high, g)};
      plain_.set(g, search_.plain()(own.low, own.high));
      first_.set(g, search_.first(own, at(plain_.zero_point, g)));
      least_.set(g, infinity<V>());
    }
    best_ = plain_;
  }

  FAKEQUANT_FORMULA void try_candidates(const SearchCandidates& candidates) noexcept {
    FAKEQUANT_ROLLED
    for (int k = 0; k < candidates.size(); ++k) {
      for (int g = 0; g < batch_.lanes; g += V::kWidth)
        trial_.set(g, search_.trial(at(first_, g), candidates[k]));
      batch_.score(trial_, sums_);
      for (int g = 0; g < batch_.lanes; g += V::kWidth) {
        const Group<V> own = at(trial_, g);
        const V worth = search_.worth(own.scale, at(first_.scale, g));
        offer(g, {own, at(sums_, g).rr * worth});
        if (rules_.refits) offer(g, search_.refit(own, at(sums_, g), worth));
      }
    }
  }

  FAKEQUANT_FORMULA void share_outer(const Values& wanted, Values& outer) const noexcept {
    const NestStore& nest = rules_.nest;
    batch_.for_each_nest(nest.groups(), [&](int first) {
      const float shared = nest.outer([&](int i) { return batch_.read(wanted, first + i); });
      batch_.for_each_held(first, nest.groups(), [&](int i) { outer.values[i] = shared; });
    });
  }

  /// Finds the outer scales of the best parameters. Under those it tries the plain ones, and then
  /// the codes of the best with those next to them.
  FAKEQUANT_FORMULA void choose_codes(const NestStore& nest) noexcept {
    const auto further = [](int k) { return static_cast<float>(k == 2 ? 1 : -k); };
    const bool offset = search_.plain().fit.fits_offset();
    const Groups wanted = best_;
    Groups outer = {};
    share_outer(wanted.scale, outer.scale);
    if (offset) share_outer(wanted.zero_point, outer.zero_point);
    FAKEQUANT_ROLLED
    for (int k = -1; k < (offset ? 9 : 3); ++k) {
      const int step = k < 0 ? 0 : k;
      Groups stored = wanted;
      if (k < 0) stored = plain_;
      for (int g = 0; g < batch_.lanes; g += V::kWidth) {
        const auto [scale, z] = at(stored, g);
        const Group<V> above = at(outer, g);
        stored.set(g, Group<V>{nest(scale, above.scale, further(step % 3)),
                               offset ? nest(z, above.zero_point, further(step / 3)) : z});
        if (k < 0) least_.set(g, infinity<V>());
      }
      if (k < 0) best_ = stored;
      const Values error = errors_of(stored);
      for (int g = 0; g < batch_.lanes; g += V::kWidth) offer(g, {at(stored, g), at(error, g)});
    }
  }

  FAKEQUANT_FORMULA void replace_if_better(Groups& rival) noexcept {
    Verdict verdict{};
    FAKEQUANT_ROLLED
    for (int k = 0; k < 2; ++k) {
      verdict.found = verdict.rival;
      verdict.rival = errors_of(k == 0 ? Groups(best_) : Groups(rival));
    }
    for (int g = 0; g < batch_.lanes; g += V::kWidth) {
      const ErrorSums<V> own = at(sums_, g);
      const V unit = at(first_.scale, g);
      const V offset = at(rival.zero_point, g) / unit;
      verdict.squares.set(g, own.qq * search_.worth(at(rival.scale, g), unit) +
                                 keep(own.one > V(0), own.one * offset * offset));
    }
    const int together = rules_.nest.groups();
    batch_.for_each_nest(together, [&](int first) FAKEQUANT_INLINE_LAMBDA {
      if (!is_gain(verdict, first, together)) return;
      batch_.for_each_held(first, together,
                           [&](int i) { rival.set(i, best_.template at<One<float>>(i)); });
    });
  }

  FAKEQUANT_FORMULA Values errors_of(const Groups& stored) noexcept {
    trial_ = stored;
    for (int g = 0; g < batch_.lanes; g += V::kWidth)
      trial_.scale.set(g, search_.divisor(at(stored.scale, g), at(first_.scale, g)));
    batch_.score(trial_, sums_);
    Values error = {};
    for (int g = 0; g < batch_.lanes; g += V::kWidth)
      error.set(g, search_.error(at(stored.scale, g), at(sums_, g), at(first_.scale, g)));
    return error;
  }

  FAKEQUANT_FORMULA void offer(int g, const Scored<V>& other) noexcept {
    const Scored<V> chosen = Scored<V>{at(best_, g), at(least_, g)}.or_better(other);
    best_.set(g, chosen.group);
    least_.set(g, chosen.error);
  }

  /// The errors of what was found and of its rival, and the weighted squares of the rival's values.
  struct Verdict {
    Values found;
    Values rival;
    Values squares;
  };

  /// Whether these groups together gain more than the rounding of floats could account for: that
  /// of the sums, and that of each error, which is a small difference of two large numbers.
  FAKEQUANT_FORMULA bool is_gain(const Verdict& verdict, int first, int count) const noexcept {
    using D = One<double>;
    D gain(0);
    D before(0);
    D size(0);
    for (int g = first; g < first + count; ++g) {
      const auto of = [&](const Values& values) { return D(batch_.read(values, g)); };
      const D share = count == 1 ? D(1) : of(first_.scale) * of(first_.scale) * of(heaviest_);
      gain = gain + share * (of(verdict.rival) - of(verdict.found));
      before = before + share * of(verdict.rival);
      size = size + share * of(verdict.squares);
    }
    return ((gain > D(0x1p-16) * before) & (gain * gain > D(0x1p-40) * before * size)).set;
  }

  const SearchRules& rules_;
  const Batch& batch_;
  ScaleSearch search_;
  Values heaviest_ = {};
  Groups plain_ = {};
  Groups first_ = {};
  Groups best_ = {};
  Values least_ = {};  // the error of `best_`
  Groups trial_ = {};
  LaneSums<Batch::kLanes> sums_ = {};
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
