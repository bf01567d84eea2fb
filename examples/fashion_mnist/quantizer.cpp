#include "quantizer.hpp"

namespace fashion {
namespace {

const char* name_of(Method method, const char* observing) {
  return method == Method::lsq ? "lsq" : method == Method::dsq ? "dsq" : observing;
}

}  // namespace

fq::AnyQuantizer weight_quantizer(Method method, int bits) {
  return {fq::symmetric(fq::qint(bits), fq::per_channel(0)), name_of(method, "moving_average(0)")};
}

fq::AnyQuantizer activation_quantizer(Method method, int bits) {
  return {fq::affine(fq::quint(bits)), name_of(method, "moving_average")};
}

/// Adam moves every value by about its learning rate, and an 8-bit step is 64 times smaller than a
/// 2-bit one. So each array learns in proportion to its starting size. That also holds the
/// activations' zero point and lower bound at 0, where ReLU puts them.
Parameter for_adam(const fq::Parameter& parameter) {
  const auto size = static_cast<Eigen::Index>(parameter.values.size());
  const float magnitude = Eigen::ArrayXf::Map(parameter.values.data(), size).abs().mean();
  return {parameter.values.data(), parameter.gradients.data(), size, 10 * magnitude};
}

}  // namespace fashion
