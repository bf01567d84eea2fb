// GPTQ's loop over a span of columns on a GPU. A warp takes a row. All its threads round each
// column, and each keeps the sums of every 32nd.
#pragma once

#include <cstdint>

#include "fakequant/cuda/kernels.hpp"
#include "fakequant/formulas/feedback.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

static_assert(ColumnSpan::kWidest <= std::int64_t{kWarpThreads} * kScratchFloats);

struct FeedbackKernel {
  using V = One<float>;

  ColumnSpan span;
  int width;
  int group_size;
  LevelMap<float> levels;

  template <class Thread>
  FAKEQUANT_FORMULA void operator()(Thread& thread) const {
    const int lane = static_cast<int>(thread.number()) & (kWarpThreads - 1);
    const bool is_active = thread.number() / kWarpThreads < span.rows;
    const std::int64_t row = is_active ? thread.number() / kWarpThreads : 0;
    FAKEQUANT_ROLLED
    for (int held = 0; held * kWarpThreads < width; ++held) thread.scratch(held) = 0;
    FAKEQUANT_ROLLED
    for (int j = width - 1; j >= 0; --j) {
      const float* factor = span.factor + std::int64_t{j} * width;
      const auto column = static_cast<int>(span.column[j]);
      const std::int64_t group = row * span.groups + column / group_size;
      const V w(span.w[row * width + column]);
      const V sum(thread.read(thread.scratch(j / kWarpThreads), j % kWarpThreads));
      const Group<V> own{V(span.scale[group]), V(span.zero_point[group])};
      const V moved = moved_weight(w, sum, V(1) / V(factor[j]));
      const V y = level_of<General>(levels, moved, own, GivenNoise<V>()).value();
      if (is_active && lane == 0) span.y[row * width + column] = y.value;
      FAKEQUANT_ROLLED
      for (int place = lane; place < j; place += kWarpThreads) {
        float& held = thread.scratch(place / kWarpThreads);
        held = add_product(V(held), V(factor[place]), w - y).value;
      }
    }
  }
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
