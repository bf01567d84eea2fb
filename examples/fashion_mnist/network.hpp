// A 784-256-128-10 network with a hand-written backward, and the places where it is quantized.
#pragma once

#include <array>
#include <random>
#include <string>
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

/// y = x W' + b.
struct Layer {
  Linear master;
  Linear gradient;
  std::string weight_name;  ///< These two name its quantizers.
  std::string input_name;

  // What the backward needs of the last forward.
  Matrix input;
  Matrix quantized_input;
  Matrix quantized_weight;
  fq::Context input_context;
  fq::Context weight_context;
};

class Network {
 public:
  /// Computes in float.
  explicit Network(const Weights& weights);

  /// Quantizes every weight matrix and both hidden activations.
  Network(const Weights& weights, Method method, int bits);

  /// Returns the logits of a batch of images.
  Matrix forward(Matrix images);

  /// Overwrites every gradient, given that of the last forward's logits.
  void backward(Matrix gradient);

  /// The weights, the biases and whatever the quantizers learn.
  std::vector<Parameter> parameters();

  Weights weights() const;

  std::array<Layer, layer_count> layers;
  fq::QuantizerSet quantizers;
};

}  // namespace fashion
