#include "export.hpp"

#include <fakequant/fakequant.hpp>
#include <fakequant/io/safetensors.hpp>
#include <nlohmann/json.hpp>
#include <string>

#include "training.hpp"

namespace fashion {
namespace {

using Shape = std::vector<std::int64_t>;

std::string layer_name(std::size_t index) { return "layers." + std::to_string(index); }

/// safetensors has no 4-bit integers, so codes are stored as bytes, and the metadata entry "packed"
/// gives the format and shape of each such tensor.
class ModelFile {
 public:
  void add_qparams(const std::string& name, const fq::QParams& q, const Shape& shape) {
    writer_.add(name + ".scale", q.scale().data(), shape);
    const std::vector<int> zero_point(q.zero_point().begin(), q.zero_point().end());
    add_codes(name + ".zero_point", zero_point, q.scheme().format, shape);
  }

  void add_codes(const std::string& name, const std::vector<int>& codes, const fq::Format& format,
                 const Shape& shape) {
    writer_.add(name, format.bits() <= 4 ? fq::pack(codes, format)
                                         : std::vector<std::uint8_t>(codes.begin(), codes.end()));
    packed_[name] = {{"format", fq::to_string(format)}, {"shape", shape}};
  }

  void add_layer(const std::string& name, const IntegerLayer& layer) {
    const auto& codes = layer.weight_codes;
    add_qparams(name + ".input", layer.input_qparams, {});
    add_qparams(name + ".weight", layer.weight_qparams, {codes.rows()});
    add_codes(name + ".weight.codes", {codes.data(), codes.data() + codes.size()},
              layer.weight_qparams.scheme().format, {codes.rows(), codes.cols()});
    writer_.add(name + ".bias", layer.bias.data(), {layer.bias.size()});
  }

  void save(const std::filesystem::path& path) {
    writer_.set_metadata("packed", packed_.dump());
    writer_.save(path);
  }

 private:
  fq::io::SafetensorsWriter writer_;
  nlohmann::json packed_;
};

}  // namespace

void export_model(const IntegerModel& model, const std::filesystem::path& path) {
  ModelFile file;
  for (std::size_t i = 0; i < model.size(); ++i) file.add_layer(layer_name(i), model[i]);
  file.save(path);
}

void export_expected(Network& network, const Dataset& test, const std::filesystem::path& path) {
  fq::io::SafetensorsWriter writer;
  writer.add("pixels", test.pixels.data(), {test.pixels.rows(), test.pixels.cols()});
  writer.add("labels", test.labels);
  writer.add("predictions", predict(network, test));
  for (std::size_t i = 0; i < network.layers.size(); ++i) {
    const Matrix& weight = network.layers[i].quantized_weight;
    writer.add(layer_name(i) + ".weight", weight.data(), {weight.rows(), weight.cols()});
  }
  writer.save(path);
}

}  // namespace fashion
