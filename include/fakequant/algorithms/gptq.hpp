// GPTQ (Frantar et al., 2022): rounding a weight so that its layer's output changes least.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "fakequant/algorithms/input_moments.hpp"
#include "fakequant/algorithms/search.hpp"

#if defined(FAKEQUANT_KERNELS)
#include "fakequant/algorithms/gptq_steps.hpp"
#endif

namespace fakequant {

struct GptqSettings {
  /// Whether the columns with the largest inputs are rounded first, while most others can still
  /// make up for them. Each column keeps its own group. Where it searches for the scales of groups
  /// along the rows, it takes one whole group after another.
  bool act_order = true;

  /// The share of its own mean square that is added to each input's. It weakens the correlations,
  /// which hold less well on other data than on the calibration's.
  double shrinkage = 0.3;

  /// The share of the average of those mean squares that is added to each. By default it is 0.01,
  /// and 2 / tokens more.
  std::optional<double> damping = {};
};

namespace detail {
namespace FAKEQUANT_ABI {

template <class T>
class Gptq;

}  // namespace FAKEQUANT_ABI

/// With a `scheme` it searches for q. With none, q is given.
template <class T>
FAKEQUANT_BOUNDARY void gptq_op(const Layout& w, const Scheme* scheme, const InputMoments& moments,
                                const GptqSettings& settings, const Layout& y, QParams& q,
                                const Options& options) {
  constexpr const char* kOp = "gptq";
  const Scheme& own = check_nearest(kOp, scheme != nullptr ? *scheme : q.scheme());
  Call<T> call(kOp, w, own.granularity, options, "w");
  if (scheme == nullptr) call.params_for_codes(q);
  call.output(y, "y");
  if (w.shape.rank() < 2 || (!call.empty() && w.size() / w.shape[0] != moments.columns()))
    fail(kOp,
         {"w must be outputs x ", moments.columns(), " inputs, as the moments are, got ", w.shape});
  check_not_negative(kOp, "the shrinkage", settings.shrinkage);
  check_not_negative(kOp, "the damping", settings.damping.value_or(0));
  if (const std::int64_t odd = call.ranges().non_finite; odd > 0)
    fail(kOp, {"w must be finite, but ", odd, " of its values are NaN or infinite"});

  if (call.empty()) {
    if (scheme != nullptr) search_op<T>(kOp, w, own, {}, q, options);
    return;
  }
  Gptq<T> gptq(kOp, moments, settings, w.shape, call.block(), scheme, options.executor);
  if (gptq.has_spans()) {
    Fitted fitted = call.fit(own);
    gptq.search_and_round(w, own, fitted, y);
    call.deliver(own, fitted, {nullptr, nullptr, nullptr, &q});
  } else {
    if (scheme != nullptr) search_op<T>(kOp, w, own, {gptq.importance()}, q, options);
    gptq.round(w, q, y);
  }
  // The levels were chosen in float.
  if (sizeof(T) != sizeof(float)) fake_quant_op<T>(y, q, y, nullptr, options, kOp);
}
FAKEQUANT_PREBUILT_OP(gptq_op);

template <class W>
FAKEQUANT_TAGGED DynamicResult<Owning<W>> run_gptq(const W& w, const Scheme* scheme, QParams q,
                                                   const InputMoments& moments,
                                                   const GptqSettings& settings,
                                                   const Options& options) {
  auto y = filled_like(w, [&](const auto& in, auto& out) {
    gptq_op<RealOf<W>>(Layout(in), scheme, moments, settings, Layout(out), q, options);
  });
  return {std::move(y), std::move(q)};
}

}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// Searches for the parameters of w, which is outputs x inputs, and rounds it under them. The axes
/// after the first all count as inputs. `quantize(y, qparams)` gives the codes that it chose.
template <class W>
DynamicResult<detail::Owning<W>> gptq(const W& w, const Scheme& scheme, const InputMoments& moments,
                                      const GptqSettings& settings = {},
                                      const Options& options = {}) {
  return detail::run_gptq(w, &scheme, {}, moments, settings, options);
}

/// The same, under parameters that are given.
template <class W>
DynamicResult<detail::Owning<W>> gptq(const W& w, const QParams& q, const InputMoments& moments,
                                      const GptqSettings& settings = {},
                                      const Options& options = {}) {
  return detail::run_gptq(w, nullptr, q, moments, settings, options);
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
