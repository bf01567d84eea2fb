// A convolution with its batch norm and activation, in floats or in a runtime's integers.
#pragma once

#include <fakequant/deploy/integer.hpp>
#include <random>
#include <string>
#include <vector>

#include "../fashion_mnist/adam.hpp"
#include "convolution.hpp"

namespace conv_net {

namespace fq = fakequant;
using Vector = Eigen::VectorXf;

/// What is learned, or its gradient.
struct Learned {
  Matrix weight;
  Vector gamma;
  Vector beta;
};

class Block {
 public:
  /// A dense layer keeps no statistics: its gamma and beta are a plain factor and bias.
  Block(const std::string& name, const fq::IntegerRuntime& runtime, fq::LayerKind kind,
        const Geometry& geometry, fq::FusedActivation activation, std::mt19937& random);

  /// With `live`, the batch norm takes the batch's statistics, and nothing may be quantized.
  /// Otherwise its running statistics are folded into the weight and bias, as they are deployed.
  const Matrix& forward(fq::QuantizerSet& quantizers, const Matrix& x, const fq::Context& input,
                        bool live);

  /// Of the last forward. `dx` may be null.
  void backward(fq::QuantizerSet& quantizers, const Matrix& dy, Matrix* dx);

  void take_weights(const Block& other);
  void list_parameters(std::vector<fashion::Parameter>& list);

  fq::IntegerProduct layer;
  Convolution convolution;
  Matrix y;

 private:
  void normalize();
  void normalize_backward();

  Learned values_;
  Learned gradients_;
  Vector running_mean_;
  Vector running_variance_;
  bool live_ = false;

  // What a step keeps.
  Vector mean_, variance_, bias_, d_bias_;
  Matrix folded_, x_levels_, weight_levels_, unnormalized_, sums_, d_sums_, d_levels_;
};

}  // namespace conv_net
