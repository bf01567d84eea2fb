#include "integer_model.hpp"

#include <fakequant/fakequant.hpp>

#include "training.hpp"

namespace fashion {
namespace {

Matrix forward(const IntegerLayer& layer, const MatrixOf<std::uint8_t>& codes) {
  const auto zero_point = static_cast<std::int32_t>(layer.input_qparams.zero_point()[0]);
  const MatrixOf<std::int32_t> x = codes.cast<std::int32_t>().array() - zero_point;
  const MatrixOf<std::int32_t> w = layer.weight_codes.cast<std::int32_t>();
  const MatrixOf<std::int32_t> sums = x * w.transpose();

  const Eigen::RowVectorXf scale =
      layer.input_qparams.scale()[0] *
      Eigen::RowVectorXf::Map(layer.weight_qparams.scale().data(), w.rows());
  return (sums.cast<float>() * scale.asDiagonal()).rowwise() + layer.bias;
}

}  // namespace

IntegerModel to_integers(const Network& network) {
  const fq::QParams pixels(fq::affine(fq::quint8), std::vector<float>{pixel_scale});
  IntegerModel model;
  for (const Layer& layer : network.layers) {
    const fq::AnyQuantizer& input = network.quantizers[layer.input_name];
    const fq::QParams weight_qparams = network.quantizers[layer.weight_name].qparams();
    model.push_back({input.is_float() ? pixels : input.qparams(), weight_qparams,
                     fq::quantize<std::int8_t>(layer.master.weight, weight_qparams).codes,
                     layer.master.bias});
  }
  return model;
}

Labels predict(const IntegerModel& model, const Dataset& data) {
  Matrix y = forward(model[0], data.pixels);
  for (std::size_t i = 1; i < model.size(); ++i) {
    const auto input = fq::quantize<std::uint8_t>(y.cwiseMax(0.0F), model[i].input_qparams);
    y = forward(model[i], input.codes);
  }
  return best_classes(y);
}

}  // namespace fashion
