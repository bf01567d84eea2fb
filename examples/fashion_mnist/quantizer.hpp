// What the network asks of a quantizer.
#pragma once

#include <vector>

#include "adam.hpp"
#include "dataset.hpp"

namespace fashion {

class Quantizer {
 public:
  virtual ~Quantizer() = default;

  /// `y` already has the shape of `x`.
  virtual void forward(const Matrix& x, Matrix& y) = 0;

  /// Turns the gradient of the last forward's `y` into that of its `x`.
  virtual void backward(const Matrix& x, Matrix& gradient) = 0;

  virtual void set_training(bool training) = 0;
  virtual std::vector<Parameter> parameters() = 0;
};

}  // namespace fashion
