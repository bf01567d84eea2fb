// GPTQ on one span of columns, for a framework that does the moments, their factor and the updates
// of the other columns with its own matrix products.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstddef>
#include <cstdint>

#include "fakequant/formulas/feedback.hpp"
#include "fakequant/ops/op.hpp"

#if defined(FAKEQUANT_KERNELS)
#include "fakequant/kernels/feedback.hpp"
#endif

namespace fakequant::detail {
namespace FAKEQUANT_ABI {

template <class T>
void round_given_span(const ColumnSpan& span, const LevelMap<T>& levels, const Executor& executor);

template <class T>
void search_span(Call<T>& call, const Scheme& scheme, const ColumnSpan& span) {
  const Fitted fitted = call.fit(scheme);
  call.improve(scheme, {}, true, {span.importance, static_cast<std::size_t>(span.width)}, fitted);
  std::copy_n(fitted.scale, call.groups(), span.scale);
  std::copy_n(fitted.zero_point, call.groups(), span.zero_point);
}

template <class T>
void round_span(Call<T>& call, const LevelMap<T>& levels, const ColumnSpan& span) {
  round_given_span(span, levels, call.options().executor);
}

}  // namespace FAKEQUANT_ABI

/// The weights must be finite, and NVFP4 must have its tensor scale.
template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void round_span_op(Scheme scheme, const ColumnSpan& span, const Where& options) {
  constexpr const char* kOp = "round_span";
  if (span.groups < 1 || span.width < 1 || span.width % span.groups != 0 ||
      span.width > ColumnSpan::kWidest)
    fail(kOp, {"cannot take ", span.width, " columns in ", span.groups, " groups"});
  scheme.granularity = per_group(-1, span.width / span.groups);
  const Layout w(view(span.w, {span.rows, span.width}));
  CallOn<T, Where> call(kOp, w, scheme.granularity, options, "w");
  if (call.empty()) return;
  if (span.importance != nullptr) search_span(call, check_scheme(kOp, scheme), span);
  LevelMap<T> levels(scheme, scheme.tensor_scale.value_or(1));
  levels.saturate_at(FLT_MAX);
  round_span(call, levels, span);
}
FAKEQUANT_PREBUILT(round_span_op<float>);

}  // namespace fakequant::detail
