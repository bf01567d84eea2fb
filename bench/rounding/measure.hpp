// The error of each scheme on one tensor.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "fakequant/ops/dynamic.hpp"
#include "fakequant/ops/pack.hpp"
#include "rounding/candidates.hpp"
#include "rounding/drift.hpp"
#include "rounding/magnitude.hpp"
#include "rounding/results.hpp"
#include "rounding/settings.hpp"
#include "rounding/tensor.hpp"

namespace rounding {

/// The matrix that a scheme is applied to. Only tokens keep the last axis apart from the others.
inline fq::Shape matrix_shape(const Tensor& tensor, const fq::Scheme& scheme) {
  const bool tokens = scheme.granularity == fq::per_token() && !tensor.shape.empty();
  const std::int64_t columns = tokens ? tensor.shape.back() : tensor.columns();
  return {tensor.size() / columns, columns};
}

class Measurer {
 public:
  /// NaNs and infinities are left out of the scales and of every figure.
  Measurer(Tensor tensor, const Settings& settings, std::uint64_t stream, bool own_magnitude)
      : tensor_{tensor.shape, to_measure(std::move(tensor.values), own_magnitude)},
        finite_(tensor_.values),
        noise_{settings.seed, stream, 0} {
    if (!has_signal()) return;
    if (settings.updates > 0) {
      drift_.emplace(tensor_, finite_, settings.updates, settings.update_size, noise_);
    }
    result_.resize(tensor_.values.size());
  }

  std::int64_t non_finite_count() const {
    return tensor_.size() - static_cast<std::int64_t>(finite_.count);
  }
  bool has_signal() const { return finite_.energy > 0; }

  Sums measure(const Candidate& candidate) {
    const fq::Scheme& scheme = candidate.scheme;
    const fq::Shape shape = matrix_shape(tensor_, scheme);
    const auto x = fq::view(std::as_const(tensor_).values.data(), shape);
    const auto result = fq::view(result_.data(), shape);
    const fq::QParams q = candidate.fit(x);
    fq::fake_quant(x, q, result, at_step(noise_, 0));
    Sums sums = error_sums();
    const auto size = static_cast<double>(tensor_.size());
    sums.bits = std::round(fq::bits_per_weight(scheme, shape) * size) * finite_.count / size;
    if (drift_) {
      const Movement movement = drift_->measure(result_, shape, q, candidate);
      sums.moved = movement.actual;
      sums.intended_move = movement.intended;
    }

    std::fill(result_.begin(), result_.end(), 1.0F);
    fq::fake_quant_backward(result, x, q, result, at_step(noise_, 0));
    sums.clipped = static_cast<double>(count_without_gradient());
    return sums;
  }

 private:
  Sums error_sums() const {
    double squared = 0;
    double signed_error = 0;
    double magnitude = 0;
    for (std::size_t i = 0; i < result_.size(); ++i) {
      const double x = tensor_.values[i];
      const double y = result_[i];
      if (std::isnan(x)) continue;
      squared += (y - x) * (y - x);
      signed_error += y - x;
      magnitude += std::abs(y) - std::abs(x);
    }
    const double rms = finite_.rms();
    return {finite_.count, squared / (rms * rms), signed_error / rms, magnitude / rms};
  }

  std::int64_t count_without_gradient() const {
    std::int64_t count = 0;
    for (std::size_t i = 0; i < result_.size(); ++i) {
      if (result_[i] == 0 && !std::isnan(tensor_.values[i])) ++count;
    }
    return count;
  }

  Tensor tensor_;
  Magnitudes finite_;
  fq::Noise noise_;
  std::optional<DriftMeter> drift_;
  std::vector<float> result_;
};

}  // namespace rounding
