#include "network.hpp"

#include <cmath>
#include <utility>

namespace fashion {
namespace {

constexpr std::array<int, layer_count + 1> widths = {pixel_count, 256, 128, class_count};

/// Returns `x` itself where there is no quantizer, else `y` after filling it.
const Matrix& quantized(Quantizer* quantizer, const Matrix& x, Matrix& y) {
  if (quantizer == nullptr) return x;
  y.resizeLike(x);
  quantizer->forward(x, y);
  return y;
}

}  // namespace

Weights random_weights(std::mt19937& random) {
  Weights weights;
  for (int i = 0; i < layer_count; ++i) {
    const double bound = 1 / std::sqrt(widths[i]);
    const auto draw = [&] { return static_cast<float>((std::ldexp(random(), -31) - 1) * bound); };
    weights[i].weight = Matrix::NullaryExpr(widths[i + 1], widths[i], draw);
    weights[i].bias = Eigen::RowVectorXf::NullaryExpr(widths[i + 1], draw);
  }
  return weights;
}

Network::Network(const Weights& weights) {
  for (int i = 0; i < layer_count; ++i) layers[i].master = layers[i].gradient = weights[i];
}

Network::Network(const Weights& weights, Method method, int bits) : Network(weights) {
  for (int i = 0; i < layer_count; ++i) {
    layers[i].weight_quantizer = weight_quantizer(method, bits);
    if (i > 0) layers[i].input_quantizer = activation_quantizer(method, bits);
  }
}

Matrix Network::forward(Matrix images) {
  Matrix y = std::move(images);
  for (Layer& layer : layers) {
    layer.input = std::move(y);
    const Matrix& x = quantized(layer.input_quantizer.get(), layer.input, layer.quantized_input);
    const Matrix& w =
        quantized(layer.weight_quantizer.get(), layer.master.weight, layer.quantized_weight);
    y = x * w.transpose();
    y.rowwise() += layer.master.bias;
    if (&layer != &layers.back()) y = y.cwiseMax(0.0F);
  }
  return y;
}

void Network::backward(Matrix gradient) {
  for (int i = layer_count - 1; i >= 0; --i) {
    Layer& layer = layers[i];
    const Matrix& x = layer.input_quantizer ? layer.quantized_input : layer.input;
    const Matrix& w = layer.weight_quantizer ? layer.quantized_weight : layer.master.weight;
    layer.gradient.bias = gradient.colwise().sum();
    layer.gradient.weight.noalias() = gradient.transpose() * x;
    if (layer.weight_quantizer) {
      layer.weight_quantizer->backward(layer.master.weight, layer.gradient.weight);
    }
    if (i == 0) break;
    gradient = gradient * w;
    if (layer.input_quantizer) layer.input_quantizer->backward(layer.input, gradient);
    gradient.array() *= (layer.input.array() > 0).cast<float>();
  }
}

std::vector<Parameter> Network::parameters() {
  std::vector<Parameter> all;
  for (Layer& layer : layers) {
    Linear& master = layer.master;
    all.push_back({master.weight.data(), layer.gradient.weight.data(), master.weight.size()});
    all.push_back({master.bias.data(), layer.gradient.bias.data(), master.bias.size()});
  }
  for (Quantizer* quantizer : quantizers()) {
    for (const Parameter& parameter : quantizer->parameters()) all.push_back(parameter);
  }
  return all;
}

void Network::set_training(bool training) {
  for (Quantizer* quantizer : quantizers()) quantizer->set_training(training);
}

Weights Network::weights() const {
  Weights weights;
  for (int i = 0; i < layer_count; ++i) weights[i] = layers[i].master;
  return weights;
}

std::vector<Quantizer*> Network::quantizers() {
  std::vector<Quantizer*> all;
  for (Layer& layer : layers) {
    if (layer.weight_quantizer) all.push_back(layer.weight_quantizer.get());
    if (layer.input_quantizer) all.push_back(layer.input_quantizer.get());
  }
  return all;
}

}  // namespace fashion
