// Running the scale search over a tensor.
#pragma once

#include <algorithm>
#include <cstdint>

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

struct SearchLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const SearchRules* rules, const SearchCandidates* candidates,
                                    const SearchBatch* batch, BatchParams* result) noexcept {
    SearchPass<typename Isa::template Lanes<float, 8>, SearchBatch>(*rules, *batch)
        .run(*candidates, *result);
  }
};

/// Searches each of the groups of x, and writes their parameters in row-major order.
template <class T>
void search_scales(const Scheme& scheme, const Layout& x, const Shape& block,
                   const SearchRequest& request, const Executor& executor, const Fitted& fitted) {
  if (x.size() == 0) return;
  SearchRules rules(scheme, fitted.tensor_scale);
  rules.refits = request.refits;
  rules.improves = request.improves;
  const GroupErrors errors(scheme, fitted.tensor_scale);
  const auto search = wide_entry<float, SearchLoop, const SearchRules*, const SearchCandidates*,
                                 const SearchBatch*, BatchParams*>();
  const std::int64_t groups = count_blocks(x.shape, block).elements();
  const std::int64_t size = whole_group(x.shape, block).elements();
  const bool folds = size > kLongestUnfolded && !scheme.nested;
  const std::int64_t rows = folds ? divide_up(size, kSearchLanes) : size;
  const std::int64_t stride = folds ? 1 : kSearchLanes;
  const int together = rules.nest.groups();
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
      search(&rules, request.candidates, &batch, &result);
      std::copy_n(result.scale.values, count, fitted.scale + g);
      std::copy_n(result.zero_point.values, count, fitted.zero_point + g);
    }
  };
  run_tasks(executor, divide_up(groups, in_task), Task(run_task));
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
