#include "network.hpp"

#include <cmath>
#include <utility>

namespace fashion {
namespace {

constexpr std::array<int, layer_count + 1> widths = {pixel_count, 256, 128, class_count};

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
  for (int i = 0; i < layer_count; ++i) {
    Layer& layer = layers[i];
    layer.master = layer.gradient = weights[i];
    layer.weight_name = "layers." + std::to_string(i) + ".weight";
    layer.input_name = "layers." + std::to_string(i) + ".input";
    quantizers.add(layer.weight_name, {});
    quantizers.add(layer.input_name, {});
  }
}

Network::Network(const Weights& weights, Method method, int bits) : Network(weights) {
  for (int i = 0; i < layer_count; ++i) {
    quantizers[layers[i].weight_name] = weight_quantizer(method, bits);
    if (i > 0) quantizers[layers[i].input_name] = activation_quantizer(method, bits);
  }
}

Matrix Network::forward(Matrix images) {
  Matrix y = std::move(images);
  for (Layer& layer : layers) {
    layer.input = std::move(y);
    Matrix& x = layer.quantized_input;
    Matrix& w = layer.quantized_weight;
    x.resizeLike(layer.input);
    w.resizeLike(layer.master.weight);
    quantizers[layer.input_name].forward(layer.input, x, layer.input_context);
    quantizers[layer.weight_name].forward(layer.master.weight, w, layer.weight_context);
    y = x * w.transpose();
    y.rowwise() += layer.master.bias;
    if (&layer != &layers.back()) y = y.cwiseMax(0.0F);
  }
  return y;
}

void Network::backward(Matrix gradient) {
  quantizers.zero_gradients();
  for (int i = layer_count - 1; i >= 0; --i) {
    Layer& layer = layers[i];
    Matrix& dw = layer.gradient.weight;
    layer.gradient.bias = gradient.colwise().sum();
    dw.noalias() = gradient.transpose() * layer.quantized_input;
    quantizers[layer.weight_name].backward(dw, layer.master.weight, layer.weight_context, dw);
    if (i == 0) break;
    gradient = gradient * layer.quantized_weight;
    quantizers[layer.input_name].backward(gradient, layer.input, layer.input_context, gradient);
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
  for (const fq::Parameter& learned : quantizers.parameters()) all.push_back(for_adam(learned));
  return all;
}

Weights Network::weights() const {
  Weights weights;
  for (int i = 0; i < layer_count; ++i) weights[i] = layers[i].master;
  return weights;
}

}  // namespace fashion
