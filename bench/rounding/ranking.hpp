// Which tensors a scheme does worst on.
#pragma once

#include <algorithm>
#include <cstddef>
#include <set>
#include <vector>

#include "rounding/results.hpp"

namespace rounding {

/// At most `count` tensors, from the lowest SQNR up under one candidate.
inline std::vector<const Section*> worst_first(const std::vector<Section>& tensors,
                                               std::size_t candidate, std::size_t count) {
  std::vector<const Section*> order;
  for (const Section& tensor : tensors) order.push_back(&tensor);
  std::stable_sort(order.begin(), order.end(), [&](const Section* a, const Section* b) {
    return a->sums[candidate].sqnr_db() < b->sums[candidate].sqnr_db();
  });
  order.resize(std::min(count, order.size()));
  return order;
}

/// Each format and granularity is ranked once, under the first rounding mode.
inline std::vector<std::size_t> ranked_candidates(const std::vector<Candidate>& candidates) {
  std::vector<std::size_t> ranked;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    if (candidates[i].scheme.rounding == candidates[0].scheme.rounding) ranked.push_back(i);
  }
  return ranked;
}

/// The tensors that have rows in CSV and JSON: all in their order, or the worst in theirs.
inline std::vector<const Section*> reported_tensors(const Results& results) {
  std::vector<const Section*> reported;
  if (results.each_tensor) {
    for (const Section& tensor : results.tensors) reported.push_back(&tensor);
    return reported;
  }
  std::set<const Section*> seen;
  for (const std::size_t candidate : ranked_candidates(results.candidates)) {
    for (const Section* tensor : worst_first(results.tensors, candidate, results.worst)) {
      if (seen.insert(tensor).second) reported.push_back(tensor);
    }
  }
  return reported;
}

}  // namespace rounding
