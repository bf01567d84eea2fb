// The library's quantizers behind one interface, so that the network can hold any of them.
#pragma once

#include <fakequant/fakequant.hpp>
#include <memory>
#include <vector>

#include "adam.hpp"
#include "dataset.hpp"

namespace fashion {

namespace fq = fakequant;

class Quantizer {
 public:
  virtual ~Quantizer() = default;

  /// `y` already has the shape of `x`.
  virtual void forward(const Matrix& x, Matrix& y) = 0;

  /// Turns the gradient of the last forward's `y` into that of its `x`.
  virtual void backward(const Matrix& x, Matrix& gradient) = 0;

  virtual void set_training(bool training) = 0;
  virtual std::vector<Parameter> parameters() = 0;
  virtual fq::QParams qparams() const = 0;
};

enum class Method { ste, lsq, dsq };

/// Signed and symmetric, with a scale for each output channel.
std::unique_ptr<Quantizer> weight_quantizer(Method method, int bits);

/// Unsigned, with one scale.
std::unique_ptr<Quantizer> activation_quantizer(Method method, int bits);

}  // namespace fashion
