// Defines OnDevice over `Session`, which the including file defines first: made from a workspace
// size, it has a `queue()`, and waits for the queue when it ends.
#pragma once

#include "cuda/device.hpp"

namespace fakequant::test {

template <class E>
void OnDevice<E>::fake_quant(const X& x, const QParamsView& q, const AnyOutput& y,
                             const Options& options) const {
  experimental::cuda::fake_quant(Session(workspace_bytes).queue(), x, q, y, options);
}

template <class E>
void OnDevice<E>::fake_quant_backward(const X& dy, const X& x, const QParamsView& q,
                                      const Gradient& dx, const Options& options) const {
  experimental::cuda::fake_quant_backward(Session(workspace_bytes).queue(), dy, x, q, dx, options);
}

template <class E>
void OnDevice<E>::lsq(const X& x, const LsqParams& raw, const X& y, const Options& options) const {
  experimental::cuda::lsq(Session(workspace_bytes).queue(), x, raw, y, options);
}

template <class E>
void OnDevice<E>::lsq_backward(const X& dy, const X& x, const LsqParams& raw,
                               const LsqGradientBuffers& gradients, const Options& options) const {
  experimental::cuda::lsq_backward(Session(workspace_bytes).queue(), dy, x, raw, gradients,
                                   options);
}

template <class E>
void OnDevice<E>::min_max(const X& x, const Granularity& granularity, const AnyOutput& least,
                          const AnyOutput& most) const {
  experimental::cuda::min_max(Session(workspace_bytes).queue(), x, granularity, least, most);
}

template <class E>
void OnDevice<E>::dynamic_qparams(const X& x, const Scheme& scheme, const Fitted& fitted) const {
  experimental::cuda::dynamic_qparams(Session(workspace_bytes).queue(), x, scheme, fitted);
}

template <class E>
void OnDevice<E>::dynamic_fake_quant(const X& x, const Scheme& scheme, const X& y,
                                     const Fitted& fitted, const Options& options) const {
  experimental::cuda::dynamic_fake_quant(Session(workspace_bytes).queue(), x, scheme, y, fitted,
                                         options);
}

template struct OnDevice<float>;
template struct OnDevice<double>;
template struct OnDevice<Eigen::half>;
template struct OnDevice<Eigen::bfloat16>;

}  // namespace fakequant::test
