// The network, and the quantizers of all its tensors.
#pragma once

#include <array>
#include <random>
#include <vector>

#include "block.hpp"

namespace conv_net {

/// stem -> depthwise -> pointwise, plus the stem -> pool -> middle -> last -> mean -> dense
struct Network {
  /// It starts in float.
  Network(const fq::IntegerRuntime& runtime, int weight_bits, std::mt19937& random);

  /// From a row of pixels for each image to a row of logits. See Block for `live`.
  const Matrix& forward(const Matrix& images, bool live);
  void backward(const Matrix& d_logits);

  void take_weights(Network& other);

  /// With those of the quantizers, if they are on.
  std::vector<fashion::Parameter> parameters(bool quantized);

  std::array<Block*, 6> blocks() { return {&stem, &depthwise, &pointwise, &middle, &last, &dense}; }

  fq::QuantizerSet quantizers;
  fq::Context input;
  Block stem, depthwise, pointwise;
  fq::IntegerElementwise add;
  fq::IntegerAverage pool;
  Block middle, last;
  fq::IntegerAverage mean;
  Block dense;

 private:
  Matrix pixels_, quantized_pixels_, added_, pooled_, means_;
  Matrix d_pixels_, d_stem_, d_depthwise_, d_pointwise_, d_added_;
  Matrix d_pooled_, d_middle_, d_last_, d_means_;
};

}  // namespace conv_net
