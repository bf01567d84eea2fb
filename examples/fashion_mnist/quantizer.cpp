#include "quantizer.hpp"

#include <fakequant/fakequant.hpp>
#include <type_traits>
#include <utility>

namespace fashion {
namespace {

/// Adam moves every value by about its learning rate, and an 8-bit step is 64 times smaller than a
/// 2-bit one. So each array learns in proportion to its starting size. That also holds the
/// activations' zero point and lower bound at 0, where ReLU puts them.
Parameter for_adam(const fq::Parameter& parameter) {
  const auto size = static_cast<Eigen::Index>(parameter.values.size());
  const float magnitude = Eigen::ArrayXf::Map(parameter.values.data(), size).abs().mean();
  return {parameter.values.data(), parameter.gradients.data(), size, 10 * magnitude};
}

template <class Inner>
class Adapter final : public Quantizer {
 public:
  explicit Adapter(Inner inner) : inner_(std::move(inner)) {}

  void forward(const Matrix& x, Matrix& y) override { inner_.forward(x, y, context_); }

  void backward(const Matrix& x, Matrix& gradient) override {
    if constexpr (learns) inner_.zero_gradients();
    inner_.backward(gradient, x, context_, gradient);
  }

  void set_training(bool training) override { training ? inner_.train() : inner_.eval(); }

  std::vector<Parameter> parameters() override {
    std::vector<Parameter> all;
    if constexpr (learns) {
      for (const fq::Parameter& parameter : inner_.parameters()) all.push_back(for_adam(parameter));
    }
    return all;
  }

  fq::QParams qparams() const override { return inner_.qparams(); }

 private:
  static constexpr bool learns = !std::is_same_v<Inner, fq::FakeQuantize<>>;

  Inner inner_;
  fq::Context context_;
};

template <class Inner>
std::unique_ptr<Quantizer> adapt(Inner inner) {
  return std::make_unique<Adapter<Inner>>(std::move(inner));
}

/// The learned methods take the scheme of the observing one.
std::unique_ptr<Quantizer> make_quantizer(Method method, const fq::FakeQuantize<>& observing) {
  if (method == Method::lsq) return adapt(fq::LsqQuantizer(observing.scheme()));
  if (method == Method::dsq) return adapt(fq::DsqQuantizer(observing.scheme()));
  return adapt(observing);
}

}  // namespace

std::unique_ptr<Quantizer> weight_quantizer(Method method, int bits) {
  return make_quantizer(method, fq::weight_fake_quantize(fq::qint(bits)));
}

std::unique_ptr<Quantizer> activation_quantizer(Method method, int bits) {
  return make_quantizer(method, fq::activation_fake_quantize(fq::quint(bits)));
}

}  // namespace fashion
