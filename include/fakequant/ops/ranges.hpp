// The ranges of a tensor's groups, their moving average, and the parameters that they give, all in
// the caller's arrays. These are an observer's steps, for a device on which no object keeps state.
#pragma once

#include <array>
#include <utility>

#include "fakequant/ops/dynamic.hpp"

namespace fakequant::detail {
namespace FAKEQUANT_ABI {

struct AverageRange : Formula {
  enum Input { kLeast, kMost, kStepLeast, kStepMost, kInputs };
  enum Output { kMovedLeast, kMovedMost, kOutputs };

  double decay;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const Range<V> moved = average_range<V>({io.input(kLeast), io.input(kMost)},
                                            {io.input(kStepLeast), io.input(kStepMost)}, V(decay));
    io.output(kMovedLeast, moved.low);
    io.output(kMovedMost, moved.high);
  }
};

/// The granularity under which each element of an array is a group.
inline Granularity per_element(const Layout& array) {
  return array.shape.rank() == 0 ? per_tensor() : per_group(-1, 1);
}

}  // namespace FAKEQUANT_ABI

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void min_max_op(const Layout& x, const Granularity& granularity,
                                   const Layout& least, const Layout& most, const Where& options) {
  constexpr const char* kOp = "min_max";
  CallOn<T, Where> call(kOp, x, check_granularity(kOp, granularity), options);
  for (const auto& [ends, name] : {std::pair{&least, "minima"}, std::pair{&most, "maxima"}}) {
    if (!ends->given) fail(kOp, {"the ", name, " are missing"});
    check_float_or_double(kOp, *ends, name);
    if (info(ends->type).bytes < int{sizeof(T)})
      fail(kOp, {"the ", name, " of doubles are doubles"});
    call.group_output(*ends, name);
  }
  call.ranges_into(least, most);
}
FAKEQUANT_PREBUILT_OP(min_max_op);

template <class Where = Options>
FAKEQUANT_BOUNDARY void moving_average_op(const Layout& step_least, const Layout& step_most,
                                          double decay, const Layout& least, const Layout& most,
                                          const Where& options) {
  constexpr const char* kOp = "moving_average";
  CallOn<double, Where> call(kOp, least, per_tensor(), options, "the lower ends");
  const auto most_in = call.input(most, "the upper ends");
  const std::array step{call.input(step_least, "the minima"), call.input(step_most, "the maxima")};
  const std::array moved{call.output(least, "the lower ends"), call.output(most, "the upper ends")};
  call.run(AverageRange{{}, check_decay(kOp, decay)}, most_in, step, moved);
}
FAKEQUANT_PREBUILT(moving_average_op<>);

template <class Where = Options>
FAKEQUANT_BOUNDARY void range_qparams_op(const Layout& least, const Layout& most,
                                         const Scheme& scheme, const DynamicBuffers& buffers,
                                         const Where& options) {
  constexpr const char* kOp = "range_qparams";
  if (fits_tensor_scale(check_positive_scheme(kOp, scheme)))
    fail(kOp, {"'", scheme, "' needs its tensor scale in the scheme"});
  if (buffers.mask.data() != nullptr) fail(kOp, {"it does not quantize, and so saves no mask"});
  CallOn<double, Where> call(kOp, least, per_element(least), options, "the lower ends");
  call.input(least, "the lower ends");
  call.input(most, "the upper ends");
  call.fit_ranges(scheme, most, check_dynamic(call, scheme, buffers, nullptr));
}
FAKEQUANT_PREBUILT(range_qparams_op<>);

}  // namespace fakequant::detail
