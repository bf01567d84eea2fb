// The program that every version has to compile as it stands.
// clang-format off
// NOLINTBEGIN
#include <fakequant/fakequant.hpp>
namespace fq = fakequant;

void in_a_trainer(const Eigen::Tensor<float, 2>& w, const Eigen::Tensor<float, 2>& dy) {
  fq::Scheme scheme = fq::symmetric(fq::qint4, fq::per_channel(0));
  fq::MinMaxObserver observer(scheme);
  observer.observe(w);
  fq::QParams q = observer.qparams();
  Eigen::Tensor<float, 2> y = fq::fake_quant(w, q);
  Eigen::Tensor<float, 2> dw = fq::fake_quant_backward(dy, w, q);
}

void in_a_custom_op(const float* x, const float* dy, float* y, float* dx, std::int64_t rows,
                    std::int64_t cols, std::vector<float> scale, std::vector<float> zero_point) {
  fq::Scheme scheme = fq::affine(fq::IntFormat{0, 15}, fq::per_group(/*axis=*/-1, /*size=*/32));
  scheme.rounding = fq::Rounding::half_away;
  fq::QParams q(scheme, scale, zero_point);
  fq::fake_quant(fq::view(x, {rows, cols}), q, fq::view(y, {rows, cols}));
  fq::fake_quant_backward(fq::view(dy, {rows, cols}), fq::view(x, {rows, cols}), q,
                          fq::view(dx, {rows, cols}));
}
// NOLINTEND
