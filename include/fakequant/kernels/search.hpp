// Running the scale search over a tensor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "fakequant/formulas/search.hpp"
#include "fakequant/kernels/group_reader.hpp"
#include "fakequant/kernels/run.hpp"
#include "fakequant/kernels/search_batch.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

struct SearchRequest {
  const SearchCandidates* candidates;
  bool refits = true;
  Span<const float> importance = {};
  /// Whether the arrays to be written hold the parameters to beat. If not, the plain fit is those.
  bool improves = false;
};

struct SearchRules {
  SearchRequest request;
  ScaleSearch search;
  std::optional<NestStore> nest;
};

/// Searches one batch. `result` holds the parameters to beat, if the request `improves`.
struct SearchLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const SearchRules* rules, const SearchBatch* batch,
                                    BatchParams* result) noexcept {
    Pass<typename Isa::template Lanes<float, 8>> pass{*rules, *batch, rules->search};
    pass.start();
    pass.try_candidates();
    if (rules->nest) pass.choose_codes(*rules->nest);
    if (!rules->request.improves) *result = rules->nest ? pass.best : pass.plain;
    if (rules->request.improves || !rules->nest) pass.replace_if_better(*result);
  }

 private:
  template <class V>
  struct Pass {
    const SearchRules& rules;
    const SearchBatch& batch;
    ScaleSearch search;
    BatchLanes heaviest = {};
    BatchParams plain = {};
    BatchParams first = {};
    BatchParams best = {};
    BatchLanes least = {};  // the error of `best`
    BatchParams trial = {};
    BatchSums sums = {};

    FAKEQUANT_FORMULA void start() noexcept {
      Range<BatchLanes> ends{};
      batch.weigh<V>(ends, heaviest);
      for (int g = 0; g < batch.lanes; g += V::kWidth) {
        const Range<V> own{ends.low.at<V>(g), ends.high.at<V>(g)};
        plain.set(g, search.plain()(own.low, own.high));
        first.set(g, search.first(own, plain.zero_point.at<V>(g)));
        least.set(g, infinity<V>());
      }
      best = plain;
    }

    FAKEQUANT_FORMULA void try_candidates() noexcept {
      for (const SearchCandidate& candidate : *rules.request.candidates) {
        for (int g = 0; g < batch.lanes; g += V::kWidth)
          trial.set(g, search.trial(first.at<V>(g), candidate));
        batch.score(trial, sums);
        for (int g = 0; g < batch.lanes; g += V::kWidth) {
          const Group<V> own = trial.at<V>(g);
          const V worth = search.worth(own.scale, first.scale.at<V>(g));
          offer(g, {own, sums.at<V>(g).rr * worth});
          if (rules.request.refits) offer(g, search.refit(own, sums.at<V>(g), worth));
        }
      }
    }

    /// Finds the outer scales of the best parameters. Under those it tries the plain ones, and then
    /// the codes of the best with those next to them.
    FAKEQUANT_FORMULA void choose_codes(const NestStore& nest) noexcept {
      constexpr float kFurther[] = {0, -1, 1};
      const bool offset = search.plain().fit.fits_offset();
      const BatchParams wanted = best;
      BatchParams outer = {};
      for (int g = 0; g < batch.lanes; g += nest.groups()) {
        std::fill_n(outer.scale.values + g, nest.groups(), nest.outer(wanted.scale.values + g));
        if (!offset) continue;
        std::fill_n(outer.zero_point.values + g, nest.groups(),
                    nest.outer(wanted.zero_point.values + g));
      }
      for (int k = -1; k < (offset ? 9 : 3); ++k) {
        const int step = std::max(k, 0);
        BatchParams stored = k < 0 ? plain : wanted;
        for (int g = 0; g < batch.lanes; g += V::kWidth) {
          const auto [scale, z] = stored.at<V>(g);
          const Group<V> above = outer.at<V>(g);
          stored.set(g, Group<V>{nest(scale, above.scale, kFurther[step % 3]),
                                 offset ? nest(z, above.zero_point, kFurther[step / 3]) : z});
          if (k < 0) least.set(g, infinity<V>());
        }
        if (k < 0) best = stored;
        const BatchLanes error = errors_of(stored);
        for (int g = 0; g < batch.lanes; g += V::kWidth)
          offer(g, {stored.at<V>(g), error.at<V>(g)});
      }
    }

    FAKEQUANT_FORMULA void replace_if_better(BatchParams& rival) noexcept {
      Verdict verdict{{}, {}, {}, first.scale, heaviest};
      for (int k = 0; k < 2; ++k)
        (k == 0 ? verdict.found : verdict.rival) = errors_of(k == 0 ? best : rival);
      for (int g = 0; g < batch.lanes; g += V::kWidth) {
        const ErrorSums<V> own = sums.at<V>(g);
        const V unit = first.scale.at<V>(g);
        const V offset = rival.zero_point.at<V>(g) / unit;
        verdict.squares.set(g, own.qq * search.worth(rival.scale.at<V>(g), unit) +
                                   keep(own.one > V(0), own.one * offset * offset));
      }
      const int together = rules.nest ? rules.nest->groups() : 1;
      for (int g = 0; g < batch.lanes; g += together) {
        if (!verdict.is_gain(g, together)) continue;
        for (int i = g; i < g + together; ++i) rival.set(i, best.at<One<float>>(i));
      }
    }

    FAKEQUANT_FORMULA BatchLanes errors_of(const BatchParams& stored) noexcept {
      trial = stored;
      for (int g = 0; g < batch.lanes; g += V::kWidth)
        trial.scale.set(g, search.divisor(stored.scale.at<V>(g), first.scale.at<V>(g)));
      batch.score(trial, sums);
      BatchLanes error = {};
      for (int g = 0; g < batch.lanes; g += V::kWidth)
        error.set(g, search.error(stored.scale.at<V>(g), sums.at<V>(g), first.scale.at<V>(g)));
      return error;
    }

    FAKEQUANT_FORMULA void offer(int g, const Scored<V>& other) noexcept {
      const Scored<V> chosen = Scored<V>{best.at<V>(g), least.at<V>(g)}.or_better(other);
      best.set(g, chosen.group);
      least.set(g, chosen.error);
    }
  };

  /// The errors of what was found and of its rival, and the weighted squares of the rival's values.
  struct Verdict {
    BatchLanes found;
    BatchLanes rival;
    BatchLanes squares;
    const BatchLanes& unit;
    const BatchLanes& heaviest;

    /// Whether these groups together gain more than the rounding of floats could account for: that
    /// of the sums, and that of each error, which is a small difference of two large numbers.
    FAKEQUANT_INLINE bool is_gain(int first, int count) const noexcept {
      using D = One<double>;
      D gain(0);
      D before(0);
      D size(0);
      for (int g = first; g < first + count; ++g) {
        const D share =
            count == 1 ? D(1) : D(unit.values[g]) * D(unit.values[g]) * D(heaviest.values[g]);
        gain = gain + share * (D(rival.values[g]) - D(found.values[g]));
        before = before + share * D(rival.values[g]);
        size = size + share * D(squares.values[g]);
      }
      return ((gain > D(0x1p-16) * before) & (gain * gain > D(0x1p-40) * before * size)).set;
    }
  };
};

/// Searches each of the groups of x, and writes their parameters in row-major order.
template <class T>
void search_scales(const Scheme& scheme, const Layout& x, const Shape& block,
                   const SearchRequest& request, const Executor& executor, const Fitted& fitted) {
  if (x.size() == 0) return;
  SearchRules rules{request, {scheme, fitted.tensor_scale}, {}};
  if (scheme.nested) rules.nest.emplace(scheme, *scheme.nested);
  const GroupErrors errors(scheme, fitted.tensor_scale);
  const auto search =
      wide_entry<float, SearchLoop, const SearchRules*, const SearchBatch*, BatchParams*>();
  const std::int64_t groups = count_blocks(x.shape, block).elements();
  const std::int64_t size = whole_group(x.shape, block).elements();
  const bool folds = size > SearchBatch::kLongestUnfolded && !scheme.nested;
  const std::int64_t rows = folds ? divide_up(size, kSearchLanes) : size;
  const std::int64_t stride = folds ? 1 : kSearchLanes;
  const int together = rules.nest ? rules.nest->groups() : 1;
  const int in_batch = folds ? 1 : kSearchLanes - kSearchLanes % together;

  // A task is so many batches that handing it to a thread costs little.
  const std::int64_t in_task = in_batch * divide_up(16 * kTile, in_batch * size);
  const auto run_task = [&](std::int64_t first, std::int64_t last) {
    const float missing = quiet_nan<One<float>>().value;
    Arena arena;
    SearchBatch batch{&errors,
                      error_kernel(errors.plain_variant()),
                      arena.borrow<float>(rows * kSearchLanes),
                      arena.borrow<float>(rows * kSearchLanes),
                      rows,
                      kSearchLanes,
                      folds,
                      !request.importance.empty()};
    GroupReader<T> reader(x, block, request.importance, first * in_task, arena);
    const std::int64_t stop = std::min(groups, last * in_task);
    for (std::int64_t g = first * in_task; g < stop; g += in_batch) {
      const auto count = static_cast<int>(std::min<std::int64_t>(in_batch, stop - g));
      for (int k = 0; k < (folds ? 1 : kSearchLanes); ++k) {
        const std::int64_t read =
            k < count ? reader.read(batch.values + k, batch.weights + k, stride) : 0;
        for (std::int64_t at = k + read * stride; at < rows * kSearchLanes; at += stride)
          batch.values[at] = missing;
      }
      if (!folds) batch.lanes = count;
      BatchParams result = {};
      for (int k = 0; request.improves && k < batch.lanes; ++k) {
        result.scale.values[k] = fitted.scale[g + (folds ? 0 : k)];
        result.zero_point.values[k] = fitted.zero_point[g + (folds ? 0 : k)];
      }
      search(&rules, &batch, &result);
      std::copy_n(result.scale.values, count, fitted.scale + g);
      std::copy_n(result.zero_point.values, count, fitted.zero_point + g);
    }
  };
  run_tasks(executor, divide_up(groups, in_task), Task(run_task));
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
