// What becomes of many small updates to weights that are kept only in quantized form.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "fakequant/ops/dynamic.hpp"
#include "rounding/candidates.hpp"
#include "rounding/magnitude.hpp"
#include "rounding/tensor.hpp"

namespace rounding {

inline constexpr std::int64_t kSampleValues = 65536;

inline fq::Options at_step(fq::Noise noise, int step) {
  noise.step = static_cast<std::uint64_t>(step);
  fq::Options options;
  options.noise = noise;
  return options;
}

/// The first values of a tensor, as the corner of its matrix.
inline Tensor corner_of(const Tensor& tensor) {
  const std::int64_t columns =
      std::min(tensor.columns(), kSampleValues / std::min<std::int64_t>(tensor.rows(), 64));
  Tensor corner{{std::min(tensor.rows(), kSampleValues / columns), columns}, {}};
  for (std::int64_t row = 0; row < corner.rows(); ++row) {
    const auto first = tensor.values.begin() + row * tensor.columns();
    corner.values.insert(corner.values.end(), first, first + columns);
  }
  return corner;
}

/// Sums over a tensor, in units of its RMS.
struct Movement {
  double actual = 0;
  double intended = 0;
};

/// Measures on a sample: the tensor's corner if that is like the whole and can move, and otherwise
/// values from all over the tensor that can.
class DriftMeter {
 public:
  DriftMeter(const Tensor& tensor, const Magnitudes& whole, int updates, double update_size,
             fq::Noise noise)
      : corner_(corner_of(tensor)),
        columns_(tensor.columns()),
        rms_(whole.rms()),
        updates_(updates),
        update_(static_cast<float>(update_size * rms_)),
        noise_(noise) {
    constexpr double kAlike = 1.25;
    const Magnitudes part(corner_.values);
    const double ratio = part.mean() / whole.mean();
    if (ratio < kAlike && ratio > 1 / kAlike) corner_weight_ = whole.count / part.count;
  }

  /// `quantized` is the tensor under `q`, as a matrix of this shape.
  Movement measure(const std::vector<float>& quantized, const fq::Shape& shape,
                   const fq::QParams& q, const Candidate& candidate) const {
    if (corner_weight_ > 0 && shape[1] == columns_ && !q.scheme().nested) {
      const auto corner = fq::view(corner_.values.data(), corner_.shape);
      const Movement movement = follow(corner_, candidate.fit(corner), corner_weight_);
      if (movement.intended > 0) return movement;
    }
    return measure_all_over(quantized, shape, q);
  }

 private:
  /// The least range of a group that can move. One update takes a narrower one to its end under any
  /// rounding. NVFP4's least block scale can be above that, and is what its groups of zeros have.
  double least_range(const fq::QParams& q) const {
    if (q.scheme().scale_rule != fq::ScaleRule::nvfp4) return update_;
    constexpr double kAboveLeastBlockScale = 0x1.1p-6;
    const double range = 2 * q.scheme().format.highest() * kAboveLeastBlockScale * q.tensor_scale();
    return std::max<double>(range, update_);
  }

  /// Calls `visit(value, group)` for each value below the highest level of a group that can move.
  template <class Visit>
  void for_each_movable(const std::vector<float>& quantized, const fq::Shape& shape,
                        const fq::QParams& q, Visit visit) const {
    const fq::Shape block = fq::detail::block_shape("drift", q.scheme().granularity, shape);
    const std::int64_t width = std::min(block[1], shape[1]);
    const double least = least_range(q);
    const double levels = q.scheme().format.highest() - q.scheme().format.lowest();
    const auto lowest_level = static_cast<float>(q.scheme().format.lowest());
    const auto highest_level = static_cast<float>(q.scheme().format.highest());
    const bool has_offset = q.scheme().symmetry == fq::Symmetry::offset;
    for (std::int64_t row = 0; row < shape[0]; ++row) {
      const float* values = quantized.data() + row * shape[1];
      auto group = static_cast<std::size_t>(row / block[0] * q.grid()[1]);
      for (std::int64_t first = 0; first < shape[1]; first += width, ++group) {
        const float scale = q.scale()[group] * q.tensor_scale();
        const float top = scale < 0 ? lowest_level : highest_level;
        const float shift = q.zero_point()[group];
        const float highest = has_offset ? top * scale + shift : (top - shift) * scale;
        if (levels * std::abs(scale) < least) continue;
        for (std::int64_t i = first; i < std::min(first + width, shape[1]); ++i) {
          if (values[i] < highest) visit(values[i], group);
        }
      }
    }
  }

  /// Cuts the values that can move into equal runs, and draws one from each, with its group's
  /// scale.
  Movement measure_all_over(const std::vector<float>& quantized, const fq::Shape& shape,
                            const fq::QParams& q) const {
    std::int64_t movable = 0;
    for_each_movable(quantized, shape, q, [&](float, std::size_t) { ++movable; });
    if (movable == 0) return {};
    const std::int64_t runs = std::min(movable, kSampleValues);
    std::mt19937_64 engine(noise_.seed);
    const auto draw = [&](std::int64_t run) {
      const std::int64_t first = run * movable / runs;
      return first + static_cast<std::int64_t>(engine() / 2) % ((run + 1) * movable / runs - first);
    };
    Tensor sample{{1, runs}, {}};
    std::vector<float> scales;
    std::vector<float> zero_points;
    std::int64_t seen = 0;
    std::int64_t next = draw(0);
    for_each_movable(quantized, shape, q, [&](float value, std::size_t group) {
      if (seen++ != next) return;
      sample.values.push_back(value);
      scales.push_back(q.scale()[group]);
      zero_points.push_back(q.zero_point()[group]);
      next = draw(sample.size());
    });
    fq::Scheme scheme = q.scheme();
    scheme.granularity = fq::per_channel(1);
    if (scheme.nested) scheme.scale_type.reset();  // the products are only floats
    scheme.nested.reset();
    if (scheme.scale_rule == fq::ScaleRule::search) scheme.scale_rule = fq::ScaleRule::fit;
    return follow(sample, {scheme, std::move(scales), std::move(zero_points), q.tensor_scale()},
                  static_cast<double>(movable) / static_cast<double>(runs));
  }

  /// Adds the update again and again under fixed scales. Exact arithmetic would move each value by
  /// the updates' sum, or up to its group's highest level. Each stands for `weight` values.
  Movement follow(const Tensor& sample, const fq::QParams& q, double weight) const {
    const auto quantized = [&](Eigen::ArrayXf values, int step) {
      const auto matrix = fq::view(values.data(), sample.shape);
      fq::fake_quant(matrix, q, matrix, at_step(noise_, step));
      return values;
    };
    const auto all = [&](float value) { return Eigen::ArrayXf::Constant(sample.size(), value); };
    const Eigen::ArrayXf lowest = quantized(all(-std::numeric_limits<float>::infinity()), 0);
    const Eigen::ArrayXf highest = quantized(all(std::numeric_limits<float>::infinity()), 0);
    const Eigen::ArrayXf start =
        quantized(Eigen::ArrayXf::Map(sample.values.data(), sample.size()), 0);
    Eigen::ArrayXf weights = start;
    for (int step = 1; step <= updates_; ++step) {
      weights += update_;
      weights = quantized(std::move(weights), step);
    }
    const double least = least_range(q);
    Movement sum;
    for (Eigen::Index i = 0; i < start.size(); ++i) {
      const double from = start[i];
      if (std::isnan(from) || highest[i] - lowest[i] < least) continue;
      sum.actual += weights[i] - from;
      sum.intended += std::min(highest[i] - from, double{update_} * updates_);
    }
    return {weight / rms_ * sum.actual, weight / rms_ * sum.intended};
  }

  Tensor corner_;
  std::int64_t columns_;
  double rms_;
  int updates_;
  float update_;
  fq::Noise noise_;
  double corner_weight_ = 0;  ///< 0 if the corner is unlike the whole
};

}  // namespace rounding
