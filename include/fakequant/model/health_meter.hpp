// The health of one layer's tensors, added up over its forwards.
#pragma once

#include <cstddef>
#include <mutex>
#include <optional>
#include <vector>

#include "fakequant/ops/health.hpp"

namespace fakequant::detail {

struct HealthRecord {
  bool measuring = false;
  std::optional<int> channel_axis;  // splits a tensor that has one scale

  std::optional<Shape> grid = {};  // of the first forward that was measured
  Scheme scheme = {};              // of the last
  HealthSums whole = {};
  std::vector<HealthSums> groups = {};  // empty if there is one, or once the grid has changed
};

/// Several threads may run forwards in evaluation, and each of them adds to the record.
class HealthMeter {
 public:
  HealthRecord record;

  /// Refuses a channel axis that x lacks, before its forward has changed anything.
  FAKEQUANT_LAZY void check(const Layout& x, const Scheme& scheme) const {
    block_shape(kOp, measured_by(scheme), x.shape);
  }

  template <class T>
  FAKEQUANT_TAGGED void add(const Layout& x, const QParams& q, const Options& options) {
    const Granularity granularity = measured_by(q.scheme());
    const Shape grid = grid_shape(granularity, x.shape);
    std::vector<HealthSums> groups;
    const HealthSums whole = health_op<T>(
        kOp, x, granularity == q.scheme().granularity ? q : spread(q, granularity, grid),
        grid.elements() > 1 ? &groups : nullptr, options);
    const std::lock_guard<std::mutex> lock(mutex_);
    record.scheme = q.scheme();
    record.whole.add(whole);
    if (!record.grid) {
      record.grid = grid;
      record.groups = std::move(groups);
    } else if (!same_grid(*record.grid, grid)) {
      record.groups.clear();
    } else {
      for (std::size_t i = 0; i < record.groups.size(); ++i) record.groups[i].add(groups[i]);
    }
  }

  FAKEQUANT_LAZY HealthRecord snapshot() const {
    const std::lock_guard<std::mutex> lock(mutex_);
    return record;
  }

 private:
  static constexpr const char* kOp = "measuring";

  FAKEQUANT_LAZY Granularity measured_by(const Scheme& scheme) const {
    const bool splits = record.channel_axis && scheme.granularity.kind == GranularityKind::tensor;
    return splits ? per_channel(*record.channel_axis) : scheme.granularity;
  }

  /// A tensor's one scale and zero point, given to each group.
  FAKEQUANT_LAZY static QParams spread(const QParams& q, const Granularity& granularity,
                                       const Shape& grid) {
    Scheme scheme = q.scheme();
    scheme.granularity = granularity;
    const auto count = static_cast<std::size_t>(grid.elements());
    return {scheme, std::vector<float>(count, q.scale()[0]),
            std::vector<float>(count, q.zero_point()[0]), q.tensor_scale()};
  }

  mutable std::mutex mutex_;
};

}  // namespace fakequant::detail
