// The noise of stochastic rounding, for the lanes of one thread.
#pragma once

#include <cstdint>

#include "fakequant/cuda/strip.hpp"
#include "fakequant/formulas/noise.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

class DeviceNoise {
 public:
  DeviceNoise() = default;
  DeviceNoise(const Options& options, const Shape& shape, const Shape& order)
      : noise_(*options.noise), key_(noise_key(noise_)), seed_(options.seed_offset) {
    const auto [origin, walk] = noise_indices(options, shape, order);
    origin_ = origin;
    indices_ = Indexer(walk);
    stride_ = walk.inner_stride();
    // A strip must lie along one axis, and its indices must share a `page_key`.
    const bool is_one_page =
        (options.shard ? options.shard->whole : shape).elements() <= std::int64_t{1} << 32;
    if (is_one_page || (walk.is_dense() && origin % 16 == 0)) run_ = walk.extent(walk.rank() - 1);
  }

  bool takes_strips(int width) const { return stride_ == 0 || run_ % width == 0; }

  template <class V>
  FAKEQUANT_STRIP V at(std::int64_t position) const {
    const std::int64_t index = origin_ + indices_(position);
    const std::uint64_t page = page_key(seed_ != nullptr ? noise_key(noise_, seed_) : key_, index);
    V lanes;
    FAKEQUANT_LANES
    for (int i = 0; i < V::kWidth; ++i) {
      auto word = static_cast<std::uint32_t>(index) +
                  static_cast<std::uint32_t>(i) * static_cast<std::uint32_t>(stride_);
      scramble(word, page);
      lane_of(lanes, i) = One<typename V::Element>(word);
    }
    return lanes * V(kNoiseUnit);
  }

 private:
  Noise noise_;
  std::uint64_t key_ = 0;
  const std::uint64_t* seed_ = nullptr;
  std::int64_t origin_ = 0;
  std::int64_t stride_ = 0;  // 0 if there is no noise
  std::int64_t run_ = 1;
  Indexer indices_;
};

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
