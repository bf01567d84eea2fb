// The learned ops as layers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>

#include "fakequant/ops/dsq.hpp"
#include "fakequant/ops/lsq.hpp"
#include "fakequant/ops/pact.hpp"
#include "fakequant/ops/tqt.hpp"
#include "fakequant/quantizers/learned_quantizer.hpp"

namespace fakequant {

/// Learns "scale"; and "zero_point" too (LSQ+), under an affine scheme.
class LsqQuantizer : public detail::LearnedQuantizer<LsqQuantizer> {
 public:
  FAKEQUANT_MEMBER explicit LsqQuantizer(const Scheme& scheme,
                                         std::optional<double> gradient_scale = {})
      : LearnedQuantizer(detail::check_learnable(kName, scheme)), gradient_scale_(gradient_scale) {
    if (gradient_scale) detail::check_gradient_scale(kName, *gradient_scale);
  }

 private:
  friend LearnedQuantizer;
  friend detail::QuantizerBase<LsqQuantizer>;
  static constexpr const char* kName = "LsqQuantizer";
  static constexpr const char* kParameters[] = {"scale", "zero_point"};

  FAKEQUANT_INLINE std::size_t count() const { return detail::has_zero_point(scheme()) ? 2 : 1; }

  FAKEQUANT_INLINE LsqParams params(const detail::Arrays<const float>& raw) const {
    return {scheme(), raw[0], raw[1], gradient_scale_};
  }

  template <class X>
  FAKEQUANT_INLINE void start(const X& x, const detail::Arrays<float>& raw,
                              const Options& options) const {
    lsq_initialize(x, scheme(), raw[0], raw[1], options);
  }

  template <class T>
  FAKEQUANT_INLINE static void run_backward(const detail::Layout& dy, const detail::Layout& x,
                                            const LsqParams& params, const Gradient& dx,
                                            const detail::Arrays<float>& sums,
                                            const Options& options) {
    detail::lsq_backward_op<T>(dy, x, params, {dx, add_to(sums[0]), add_to(sums[1])}, options);
  }

  std::optional<double> gradient_scale_;
};

/// Learns "log2_threshold".
class TqtQuantizer : public detail::LearnedQuantizer<TqtQuantizer> {
 public:
  FAKEQUANT_MEMBER explicit TqtQuantizer(const Scheme& scheme)
      : LearnedQuantizer(detail::Learned<TqtParams>::scheme(kName, {scheme, {}})) {}

 private:
  friend LearnedQuantizer;
  friend detail::QuantizerBase<TqtQuantizer>;
  static constexpr const char* kName = "TqtQuantizer";
  static constexpr const char* kParameters[] = {"log2_threshold"};

  static std::size_t count() { return 1; }

  FAKEQUANT_INLINE TqtParams params(const detail::Arrays<const float>& raw) const {
    return {scheme(), raw[0]};
  }

  template <class X>
  FAKEQUANT_INLINE void start(const X& x, const detail::Arrays<float>& raw,
                              const Options& options) const {
    tqt_initialize(x, scheme(), raw[0], options);
  }

  template <class T>
  FAKEQUANT_INLINE static void run_backward(const detail::Layout& dy, const detail::Layout& x,
                                            const TqtParams& params, const Gradient& dx,
                                            const detail::Arrays<float>& sums,
                                            const Options& options) {
    detail::tqt_backward_op<T>(dy, x, params, {dx, add_to(sums[0])}, options);
  }
};

/// Learns "upper"; and "lower" too, under an affine scheme.
class PactQuantizer : public detail::LearnedQuantizer<PactQuantizer> {
 public:
  FAKEQUANT_MEMBER explicit PactQuantizer(const Scheme& scheme)
      : LearnedQuantizer(detail::Learned<PactParams>::scheme(kName, {scheme, {}, {}})) {}

 private:
  friend LearnedQuantizer;
  friend detail::QuantizerBase<PactQuantizer>;
  static constexpr const char* kName = "PactQuantizer";
  static constexpr const char* kParameters[] = {"upper", "lower"};

  FAKEQUANT_INLINE std::size_t count() const { return detail::has_zero_point(scheme()) ? 2 : 1; }

  FAKEQUANT_INLINE PactParams params(const detail::Arrays<const float>& raw) const {
    return {scheme(), raw[1], raw[0]};
  }

  template <class X>
  FAKEQUANT_INLINE void start(const X& x, const detail::Arrays<float>& raw,
                              const Options& options) const {
    clip_range_initialize(x, scheme(), raw[1], raw[0], options);
  }

  template <class T>
  FAKEQUANT_INLINE static void run_backward(const detail::Layout& dy, const detail::Layout& x,
                                            const PactParams& params, const Gradient& dx,
                                            const detail::Arrays<float>& sums,
                                            const Options& options) {
    detail::pact_backward_op<T>(dy, x, params, {dx, add_to(sums[1]), add_to(sums[0])}, options);
  }
};

/// Learns "alpha" and "upper"; and "lower" too, under an affine scheme.
class DsqQuantizer : public detail::LearnedQuantizer<DsqQuantizer> {
 public:
  FAKEQUANT_MEMBER explicit DsqQuantizer(const Scheme& scheme, float initial_alpha = 0.4F)
      : LearnedQuantizer(detail::Learned<DsqParams>::scheme(kName, {scheme, {}, {}, {}})),
        initial_alpha_(initial_alpha) {
    if (!detail::is_positive_finite(initial_alpha) || initial_alpha >= 1) {
      detail::fail(kName, {"the initial alpha must lie between 0 and 1, got ", initial_alpha});
    }
  }

 private:
  friend LearnedQuantizer;
  friend detail::QuantizerBase<DsqQuantizer>;
  static constexpr const char* kName = "DsqQuantizer";
  static constexpr const char* kParameters[] = {"alpha", "upper", "lower"};

  FAKEQUANT_INLINE std::size_t count() const { return detail::has_zero_point(scheme()) ? 3 : 2; }

  FAKEQUANT_INLINE DsqParams params(const detail::Arrays<const float>& raw) const {
    return {scheme(), raw[0], raw[2], raw[1]};
  }

  template <class X>
  FAKEQUANT_INLINE void start(const X& x, const detail::Arrays<float>& raw,
                              const Options& options) const {
    std::fill(raw[0].begin(), raw[0].end(), initial_alpha_);
    clip_range_initialize(x, scheme(), raw[2], raw[1], options);
  }

  template <class T>
  FAKEQUANT_INLINE static void run_backward(const detail::Layout& dy, const detail::Layout& x,
                                            const DsqParams& params, const Gradient& dx,
                                            const detail::Arrays<float>& sums,
                                            const Options& options) {
    detail::dsq_backward_op<T>(dy, x, params,
                               {dx, add_to(sums[0]), add_to(sums[2]), add_to(sums[1])}, options);
  }

  float initial_alpha_;
};

}  // namespace fakequant
