#include "export.hpp"

#include <fakequant/io/safetensors.hpp>
#include <nlohmann/json.hpp>

namespace conv_net {
namespace {

using nlohmann::json;
using Shape = std::vector<std::int64_t>;

json tensor(const fq::QParams& q, const Shape& shape) {
  return {{"shape", shape},
          {"dtype", q.scheme().format == fq::quint8 ? "uint8" : "int8"},
          {"scale", q.scale()[0]},
          {"zero_point", static_cast<int>(q.zero_point()[0])}};
}

struct File {
  fq::io::SafetensorsWriter arrays;
  json layers;

  /// Returns the place of the layer's output among the graph's tensors, where the input is 0.
  template <class Layer>
  int add(const Layer& layer, const std::vector<int>& inputs, const Shape& shape, int window = 1,
          int stride = 1, int bits = 0) {
    layers.push_back({{"name", layer.name()},
                      {"kind", to_string(layer.kind())},
                      {"inputs", inputs},
                      {"output", tensor(layer.context().qparams(), shape)},
                      {"activation", to_string(layer.activation())},
                      {"clip", {layer.codes().qmin, layer.codes().qmax}},
                      {"window", window},
                      {"stride", stride},
                      {"bits", bits}});
    return static_cast<int>(layers.size());
  }

  int add(const Block& block, int input) {
    const fq::IntegerProduct& layer = block.layer;
    const Geometry& g = block.convolution.geometry();
    const fq::QParams& q = layer.weight_qparams();
    fashion::MatrixOf<std::int16_t> codes(g.outputs, g.terms());
    layer.weight_codes(codes);
    arrays.add(layer.name() + ".codes", codes.data(),
               {g.outputs, g.window, g.window, g.depthwise ? 1 : g.inputs});
    arrays.add(layer.name() + ".scale", std::vector(q.scale().begin(), q.scale().end()));
    arrays.add(layer.name() + ".zero_point",
               std::vector(q.zero_point().begin(), q.zero_point().end()));
    arrays.add(layer.name() + ".bias",
               std::vector<std::int32_t>(layer.bias_codes().begin(), layer.bias_codes().end()));
    const Shape shape =
        g.side == 1 ? Shape{1, g.outputs} : Shape{1, g.new_side(), g.new_side(), g.outputs};
    return add(layer, {input}, shape, g.window, g.stride, q.scheme().format.bits() <= 4 ? 4 : 8);
  }
};

File described(const Network& network) {
  File file;
  const int stem = file.add(network.stem, 0);
  const int branch = file.add(network.pointwise, file.add(network.depthwise, stem));
  const int added = file.add(network.add, {stem, branch}, {1, 14, 14, 16});
  const int pooled = file.add(network.pool, {added}, {1, 7, 7, 16}, 2, 2);
  const int last = file.add(network.last, file.add(network.middle, pooled));
  file.add(network.dense, file.add(network.mean, {last}, {1, 64}));
  return file;
}

}  // namespace

void check_exportable(const Network& network) { described(network); }

void export_network(const Network& network, const fq::IntegerRuntime& runtime,
                    const fashion::Dataset& test, const Matrix& logits,
                    const std::filesystem::path& path) {
  File file = described(network);
  const json input = tensor(network.input.qparams(), {1, 28, 28, 1});
  file.arrays.set_metadata(
      "graph", json{{"runtime", runtime.name()}, {"input", input}, {"layers", file.layers}}.dump());

  const Matrix images = test.pixels.cast<float>() * fashion::pixel_scale;
  const auto inputs = fq::quantize<std::int16_t>(images, network.input.qparams()).codes;
  const auto outputs =
      fq::quantize<std::int16_t>(logits, network.dense.layer.context().qparams()).codes;
  file.arrays.add("test.inputs", inputs.data(), {inputs.rows(), 1, 28, 28, 1});
  file.arrays.add("test.logits", outputs.data(), {outputs.rows(), outputs.cols()});
  file.arrays.add("test.labels", test.labels);
  file.arrays.save(path);
}

}  // namespace conv_net
