// A 784-256-128-10 network with a hand-written backward, and the places where it is quantized.
#pragma once

#include <array>
#include <memory>
#include <random>
#include <vector>

#include "adam.hpp"
#include "dataset.hpp"
#include "quantizer.hpp"

namespace fashion {

constexpr int layer_count = 3;

/// What the float network hands on to each quantized one.
struct Linear {
  Matrix weight;  ///< One output channel a row.
  Eigen::RowVectorXf bias;
};
using Weights = std::array<Linear, layer_count>;

/// Uniform in ±1/sqrt(inputs), as PyTorch starts a linear layer.
Weights random_weights(std::mt19937& random);

/// y = x W' + b. Without quantizers it computes in float.
struct Layer {
  Linear master;
  Linear gradient;
  std::unique_ptr<Quantizer> weight_quantizer;
  std::unique_ptr<Quantizer> input_quantizer;

  // What the backward needs of the last forward.
  Matrix input;
  Matrix quantized_input;
  Matrix quantized_weight;
};

class Network {
 public:
  explicit Network(const Weights& weights);

  /// Quantizes every weight matrix and both hidden activations.
  Network(const Weights& weights, Method method, int bits);

  /// Returns the logits of a batch of images.
  Matrix forward(Matrix images);

  /// Overwrites every gradient, given that of the last forward's logits.
  void backward(Matrix gradient);

  /// The weights, the biases and whatever the quantizers learn.
  std::vector<Parameter> parameters();

  /// Out of training, forward leaves the quantizers as they are.
  void set_training(bool training);

  Weights weights() const;

  std::array<Layer, layer_count> layers;

 private:
  std::vector<Quantizer*> quantizers();
};

}  // namespace fashion
