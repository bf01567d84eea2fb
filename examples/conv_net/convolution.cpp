#include "convolution.hpp"

#include <algorithm>

namespace conv_net {

using Eigen::Index;

/// Calls `visit(output row, tap, input row)` for each place of each window that is not padding.
template <class Visit>
void Convolution::for_each_tap(Index rows, Visit visit) const {
  const int side = g_.new_side();
  const int before = std::max((side - 1) * g_.stride + g_.window - g_.side, 0) / 2;
  for (Index output = 0, image = 0; output < rows; ++image) {
    for (int top = -before; top < side * g_.stride - before; top += g_.stride) {
      for (int left = -before; left < side * g_.stride - before; left += g_.stride, ++output) {
        for (int i = std::max(top, 0); i < std::min(top + g_.window, g_.side); ++i) {
          for (int j = std::max(left, 0); j < std::min(left + g_.window, g_.side); ++j)
            visit(output, Index{(i - top) * g_.window + j - left},
                  (image * g_.side + i) * g_.side + j);
        }
      }
    }
  }
}

void Convolution::forward(const Matrix& x, const Matrix& weight, Matrix& sums) {
  const Index rows = x.rows() / g_.side / g_.side * g_.new_side() * g_.new_side();
  if (g_.depthwise) {
    const Matrix taps = weight.transpose();
    sums.setZero(rows, g_.outputs);
    for_each_tap(rows, [&](Index output, Index tap, Index input) {
      sums.row(output) += x.row(input).cwiseProduct(taps.row(tap));
    });
    return;
  }
  patches_.setZero(rows, g_.terms());
  for_each_tap(rows, [&](Index output, Index tap, Index input) {
    patches_.row(output).segment(tap * g_.inputs, g_.inputs) = x.row(input);
  });
  sums.noalias() = patches_ * weight.transpose();
}

void Convolution::backward(const Matrix& d_sums, const Matrix& x, const Matrix& weight, Matrix* dx,
                           Matrix& d_weight) {
  if (dx != nullptr) dx->setZero(x.rows(), x.cols());
  if (g_.depthwise) {
    const Matrix taps = weight.transpose();
    Matrix d_taps = Matrix::Zero(taps.rows(), taps.cols());
    for_each_tap(d_sums.rows(), [&](Index output, Index tap, Index input) {
      d_taps.row(tap) += d_sums.row(output).cwiseProduct(x.row(input));
      if (dx != nullptr) dx->row(input) += d_sums.row(output).cwiseProduct(taps.row(tap));
    });
    d_weight = d_taps.transpose();
    return;
  }
  d_weight.noalias() = d_sums.transpose() * patches_;
  if (dx == nullptr) return;
  patches_.noalias() = d_sums * weight;
  for_each_tap(d_sums.rows(), [&](Index output, Index tap, Index input) {
    dx->row(input) += patches_.row(output).segment(tap * g_.inputs, g_.inputs);
  });
}

}  // namespace conv_net
