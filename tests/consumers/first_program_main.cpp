#include <cstdint>
#include <unsupported/Eigen/CXX11/Tensor>
#include <vector>

#include "expect.hpp"

void in_a_trainer(const Eigen::Tensor<float, 2>& w, const Eigen::Tensor<float, 2>& dy);
void in_a_custom_op(const float* x, const float* dy, float* y, float* dx, std::int64_t rows,
                    std::int64_t cols, std::vector<float> scale, std::vector<float> zero_point);

int main() {
  Eigen::Tensor<float, 2> w(4, 6);
  w.setConstant(0.5F);
  in_a_trainer(w, w);

  // x / s is 2.5, which goes away from zero to 3; then 5, which the zero point 13 clips to 2.
  const std::vector<float> x(64, 1.25F);
  const std::vector<float> dy(64, 7);
  std::vector<float> y(64);
  std::vector<float> dx(64);
  in_a_custom_op(x.data(), dy.data(), y.data(), dx.data(), 1, 64, {0.5F, 0.25F}, {3, 13});
  expect(y[31] == 1.5F && dx[31] == 7, "the first group is rounded, and passes its gradient");
  expect(y[32] == 0.5F && dx[32] == 0, "the second group is clipped, and stops its gradient");
}
