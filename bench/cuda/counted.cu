// The kernels whose instructions ./count counts. They are compiled, and never run.
#include <fakequant/cuda.cuh>

namespace fq = fakequant;

template <class Element>
void step(const fq::experimental::cuda::Stream& stream, const fq::View<Element>& tensor,
          const fq::QParamsView& q, const fq::LsqGradientBuffers& gradients) {
  fq::experimental::cuda::fake_quant(stream, tensor, q, tensor);
  fq::experimental::cuda::lsq_backward(stream, tensor, tensor, {q.scheme, q.scale}, gradients);
}

template decltype(step<float>) step<float>;
template decltype(step<Eigen::bfloat16>) step<Eigen::bfloat16>;
