// The product of a convolution, in plain floats. It knows nothing of quantization.
#pragma once

#include <Eigen/Core>

#include "../fashion_mnist/dataset.hpp"

namespace conv_net {

/// Images are channels last: a row for each pixel of each image.
using fashion::Matrix;

/// Its images are square, and padded as TensorFlow's SAME does. A weight has a row for each output
/// channel, which holds height x width x inputs. A dense layer has a side and a window of 1.
struct Geometry {
  int side;
  int inputs;
  int outputs;
  int window = 1;
  int stride = 1;
  bool depthwise = false;

  int new_side() const { return (side + stride - 1) / stride; }
  int terms() const { return window * window * (depthwise ? 1 : inputs); }
};

class Convolution {
 public:
  explicit Convolution(const Geometry& geometry) : g_(geometry) {}

  const Geometry& geometry() const { return g_; }

  void forward(const Matrix& x, const Matrix& weight, Matrix& sums);

  /// Of the last forward. `dx` may be null.
  void backward(const Matrix& d_sums, const Matrix& x, const Matrix& weight, Matrix* dx,
                Matrix& d_weight);

 private:
  template <class Visit>
  void for_each_tap(Eigen::Index rows, Visit visit) const;

  Geometry g_;
  Matrix patches_;
};

}  // namespace conv_net
