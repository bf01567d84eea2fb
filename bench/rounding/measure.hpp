// The error of each scheme on one tensor.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "fakequant/ops/dynamic.hpp"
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

/// Codes, scales and zero points together.
inline double stored_bits(const fq::QParams& q, std::int64_t values) {
  const fq::Scheme& scheme = q.scheme();
  const double code_bits = scheme.format.bits();
  const bool nvfp4 = scheme.scale_rule == fq::ScaleRule::nvfp4;
  const double scale_bits = nvfp4 || fq::detail::is_mx(scheme.scale_rule) ? 8 : 32;
  const double zero_point_bits = scheme.symmetry == fq::Symmetry::affine ? code_bits : 0;
  return code_bits * static_cast<double>(values) +
         (scale_bits + zero_point_bits) * static_cast<double>(q.scale().size()) + (nvfp4 ? 32 : 0);
}

/// The first 65536 values or so of a tensor, as the corner of its matrix.
inline Tensor corner_of(const Tensor& tensor) {
  constexpr std::int64_t kValues = 65536;
  const std::int64_t columns =
      std::min(tensor.columns(), kValues / std::min<std::int64_t>(tensor.rows(), 64));
  Tensor corner{{std::min(tensor.rows(), kValues / columns), columns}, {}};
  for (std::int64_t row = 0; row < corner.rows(); ++row) {
    const auto first = tensor.values.begin() + row * tensor.columns();
    corner.values.insert(corner.values.end(), first, first + columns);
  }
  return corner;
}

class Measurer {
 public:
  /// NaNs and infinities become zeros, which no scheme changes, and are left out of the counts.
  Measurer(Tensor tensor, const Settings& settings, std::uint64_t stream)
      : tensor_(std::move(tensor)), updates_(settings.updates), noise_{settings.seed, stream, 0} {
    double energy = 0;
    for (float& x : tensor_.values) {
      if (!std::isfinite(x)) {
        x = 0;
        ++non_finite_;
      }
      energy += double{x} * x;
    }
    rms_ = energy > 0 ? std::sqrt(energy / finite_count()) : 0;
    update_ = static_cast<float>(settings.update_size * rms_);
    corner_ = corner_of(tensor_);
    result_.resize(tensor_.values.size());
  }

  std::int64_t non_finite_count() const { return non_finite_; }
  bool has_signal() const { return rms_ > 0; }

  Sums measure(const fq::Scheme& scheme) {
    const fq::Shape shape = matrix_shape(tensor_, scheme);
    const auto x = fq::view(std::as_const(tensor_).values.data(), shape);
    const auto result = fq::view(result_.data(), shape);
    const fq::QParams q = fq::dynamic_qparams(x, scheme);
    fq::fake_quant(x, q, result, at_step(0));
    Sums sums = error_sums();
    sums.bits =
        stored_bits(q, tensor_.size()) * finite_count() / static_cast<double>(tensor_.size());

    std::fill(result_.begin(), result_.end(), 1.0F);
    fq::fake_quant_backward(result, x, q, result, at_step(0));
    sums.clipped = static_cast<double>(std::count(result_.begin(), result_.end(), 0.0F));
    if (updates_ > 0) add_drift(scheme, sums);
    return sums;
  }

 private:
  double finite_count() const { return static_cast<double>(tensor_.size() - non_finite_); }

  fq::Options at_step(int step) const {
    fq::Options options;
    options.noise = noise_;
    options.noise->step = static_cast<std::uint64_t>(step);
    return options;
  }

  Sums error_sums() const {
    double squared = 0;
    double signed_error = 0;
    double magnitude = 0;
    for (std::size_t i = 0; i < result_.size(); ++i) {
      const double x = tensor_.values[i];
      const double y = result_[i];
      squared += (y - x) * (y - x);
      signed_error += y - x;
      magnitude += std::abs(y) - std::abs(x);
    }
    return {finite_count(), squared / (rms_ * rms_), signed_error / rms_, magnitude / rms_};
  }

  /// Keeps weights only in quantized form, under fixed scales, and adds the update again and again.
  /// Exact arithmetic would move each by the updates' sum, or up to its group's highest level.
  void add_drift(const fq::Scheme& scheme, Sums& sums) const {
    const fq::QParams q =
        fq::dynamic_qparams(fq::view(corner_.values.data(), corner_.shape), scheme);
    const auto quantize = [&](Eigen::ArrayXf& values, int step) {
      const auto matrix = fq::view(values.data(), corner_.shape);
      fq::fake_quant(matrix, q, matrix, at_step(step));
    };
    Eigen::ArrayXf start = Eigen::ArrayXf::Map(corner_.values.data(), corner_.size());
    Eigen::ArrayXf highest =
        Eigen::ArrayXf::Constant(start.size(), std::numeric_limits<float>::infinity());
    quantize(start, 0);
    quantize(highest, 0);
    Eigen::ArrayXf weights = start;
    for (int step = 1; step <= updates_; ++step) {
      weights += update_;
      quantize(weights, step);
    }
    const double share = finite_count() / static_cast<double>(corner_.size()) / rms_;
    const Eigen::ArrayXd from = start.cast<double>();
    sums.moved = share * (weights.cast<double>() - from).sum();
    sums.intended_move =
        share * (highest.cast<double>() - from).min(double{update_} * updates_).sum();
  }

  Tensor tensor_;
  Tensor corner_;
  std::vector<float> result_;
  int updates_;
  fq::Noise noise_;
  std::int64_t non_finite_ = 0;
  double rms_ = 0;
  float update_ = 0;
};

}  // namespace rounding
