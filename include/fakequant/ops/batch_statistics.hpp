// The mean and variance of each channel of a batch: the live statistics of a batch norm.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "fakequant/ops/channel_call.hpp"

namespace fakequant {

template <class T>
struct BatchStatistics {
  std::vector<T> mean;
  std::vector<T> variance;  ///< divided by the number of values, not by one less
};

namespace detail {

struct Total : Formula {
  enum Output { kOutputs };
  enum Sum { kTotal, kSums };
  static constexpr int kStagedWidth = 32;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.add(kTotal, io.input(kX));
  }
};

struct Moments : Formula {
  enum Param { kCentre, kParams };
  enum Output { kOutputs };
  enum Sum { kDistances, kSquares, kSums };
  static constexpr int kStagedWidth = 32;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto distance = io.input(kX) - io.param(kCentre);
    io.add(kDistances, distance);
    io.add(kSquares, distance * distance);
  }
};

struct MomentsBackward : Formula {
  enum Param { kMean, kSlope, kOffset, kParams };
  enum Output { kDx, kOutputs };
  static constexpr int kStagedWidth = 32;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(kDx, (io.input(kX) - io.param(kMean)) * io.param(kSlope) + io.param(kOffset));
  }
};

template <class T>
FAKEQUANT_TAGGED One<double> values_per_channel(const Call<T>& call) {
  if (call.empty()) fail(call.op(), {"a ", call.shape(), " tensor has no statistics"});
  const std::int64_t values = call.shape().elements() / call.groups();
  return One<double>(static_cast<double>(values));
}

/// The second pass is centred on the first one's mean, so that a large mean costs no precision.
template <class T>
FAKEQUANT_BOUNDARY void batch_statistics_op(const Layout& x, int axis, const Layout& mean,
                                            const Layout& variance, const Options& options) {
  using V = One<double>;
  constexpr const char* kOp = "batch_statistics";
  ChannelCall<T> first(kOp, x, per_channel(axis), options, "x");
  const V count = values_per_channel(first);
  first.expect(mean, "means");
  first.expect(variance, "variances");
  const double* total = first.run(Total()).sums[Total::kTotal];
  const T* centre = first.computed([&](std::int64_t i) { return V(total[i]) / count; });

  ChannelCall<T> second(kOp, x, per_channel(axis), options, "x");
  const Results moments = second.run(Moments(), second.param(centre));
  const auto offset = [&](std::int64_t i) {
    return V(moments.sums[Moments::kDistances][i]) / count;
  };
  second.write(mean, [&](std::int64_t i) { return V(centre[i]) + offset(i); });
  second.write(variance, [&](std::int64_t i) {
    return max(V(0), V(moments.sums[Moments::kSquares][i]) / count - offset(i) * offset(i));
  });
}
FAKEQUANT_PREBUILT_OP(batch_statistics_op);

template <class T>
FAKEQUANT_BOUNDARY void batch_statistics_backward_op(const AnyView& d_mean,
                                                     const AnyView& d_variance, const Layout& x,
                                                     int axis, const AnyView& mean,
                                                     const Gradient& dx, const Options& options) {
  using V = One<double>;
  ChannelCall<T> call("batch_statistics_backward", x, per_channel(axis), options, "x");
  const V count = values_per_channel(call);
  const T* of_mean = call.read(d_mean, "mean gradients");
  const T* of_variance = call.read(d_variance, "variance gradients");
  const T* means = call.read(mean, "means");
  const T* slope = call.computed([&](std::int64_t i) { return V(2) * V(of_variance[i]) / count; });
  const T* offset = call.computed([&](std::int64_t i) { return V(of_mean[i]) / count; });
  call.run(MomentsBackward(), call.param(means), call.param(slope), call.param(offset),
           call.gradient(dx, "dx"));
}
FAKEQUANT_PREBUILT_OP(batch_statistics_backward_op);

}  // namespace detail

/// The mean and the biased variance for each index along `axis`.
template <class X>
FAKEQUANT_TAGGED void batch_statistics(const X& x, int axis, const AnyOutput& mean,
                                       const AnyOutput& variance, const Options& options = {}) {
  detail::batch_statistics_op<detail::RealOf<X>>(AnyView(x), axis, mean, variance, options);
}

/// The same, into new arrays.
template <class X>
FAKEQUANT_TAGGED BatchStatistics<detail::RealOf<X>> batch_statistics(const X& x, int axis,
                                                                     const Options& options = {}) {
  using T = detail::RealOf<X>;
  const AnyView input(x);
  const Shape block = detail::block_shape("batch_statistics", per_channel(axis), input.shape());
  const std::vector<T> zeros(
      static_cast<std::size_t>(detail::count_blocks(input.shape(), block).elements()));
  BatchStatistics<T> result{zeros, zeros};
  detail::batch_statistics_op<T>(input, axis, detail::Layout(result.mean),
                                 detail::Layout(result.variance), options);
  return result;
}

/// The gradient that reaches x through its statistics. `mean` is that of the forward.
template <class X>
FAKEQUANT_TAGGED void batch_statistics_backward(const AnyView& d_mean, const AnyView& d_variance,
                                                const X& x, int axis, const AnyView& mean,
                                                const Gradient& dx, const Options& options = {}) {
  detail::batch_statistics_backward_op<detail::RealOf<X>>(d_mean, d_variance, AnyView(x), axis,
                                                          mean, dx, options);
}

}  // namespace fakequant
