// The names that the manual's snippets take as given. Only the compiler looks at them.
#pragma once

#include <cstdint>
#include <cstdio>
#include <fakequant/compat/megengine.hpp>
#include <fakequant/compat/paddle.hpp>
#include <fakequant/compat/pytorch.hpp>
#include <vector>

#include <fakequant/deploy/integer.hpp>
#include "support/catch.hpp"

namespace fq = fakequant;

struct Given {
  Eigen::MatrixXf x, y, z, w, a, b;
  Eigen::MatrixXf dx, dy, dz, dw, da, db, d_deployed, d_used;
  std::vector<Eigen::MatrixXf> batches;
  std::vector<float> gamma, beta, running_mean, running_variance, d_bias;
  fq::QParams q;
  fq::QuantizedTensor<fq::NdArray<std::uint8_t>> qa, qb;
  fq::MovingAverageObserver observer{fq::Scheme()};
  fq::FakeQuantize<> quantizer{fq::Scheme()};
  fq::Context context;

  static std::vector<std::int64_t> all_gather(const std::vector<std::int64_t>& own) { return own; }
};
