// The learned ops as layers.
#pragma once

#include <optional>

#include "fakequant/ops/dsq.hpp"
#include "fakequant/ops/lsq.hpp"
#include "fakequant/ops/pact.hpp"
#include "fakequant/ops/pareto.hpp"
#include "fakequant/ops/tqt.hpp"
#include "fakequant/quantizers/learned_quantizer.hpp"

namespace fakequant {

/// Learns "scale"; and "zero_point" too (LSQ+), under an affine scheme.
class LsqQuantizer : public detail::LearnedQuantizer<LsqParams> {
 public:
  FAKEQUANT_LAZY explicit LsqQuantizer(const Scheme& scheme,
                                       std::optional<double> gradient_scale = {})
      : LearnedQuantizer(LsqParams{scheme, {}, {}, gradient_scale}) {
    if (gradient_scale) detail::check_gradient_scale("LsqQuantizer", *gradient_scale);
  }
};

/// Learns "log2_threshold".
class TqtQuantizer : public detail::LearnedQuantizer<TqtParams> {
 public:
  FAKEQUANT_LAZY explicit TqtQuantizer(const Scheme& scheme)
      : LearnedQuantizer(TqtParams{scheme, {}}) {}
};

/// Learns "upper"; and "lower" too, under an affine scheme.
class PactQuantizer : public detail::LearnedQuantizer<PactParams> {
 public:
  FAKEQUANT_LAZY explicit PactQuantizer(const Scheme& scheme)
      : LearnedQuantizer(PactParams{scheme, {}, {}}) {}
};

/// Learns "alpha" and "upper"; and "lower" too, under an affine scheme.
class DsqQuantizer : public detail::LearnedQuantizer<DsqParams> {
 public:
  FAKEQUANT_LAZY explicit DsqQuantizer(const Scheme& scheme, float initial_alpha = 0.4F)
      : LearnedQuantizer(DsqParams{scheme, {}, {}, {}}, initial_alpha) {
    if (!detail::is_positive_finite(initial_alpha) || initial_alpha >= 1) {
      detail::fail("DsqQuantizer",
                   {"the initial alpha must lie between 0 and 1, got ", initial_alpha});
    }
  }
};

/// Learns "alpha".
class ParetoQuantizer : public detail::LearnedQuantizer<ParetoParams> {
 public:
  FAKEQUANT_LAZY explicit ParetoQuantizer(const Scheme& scheme)
      : LearnedQuantizer(ParetoParams{scheme, {}}) {}
};

}  // namespace fakequant
