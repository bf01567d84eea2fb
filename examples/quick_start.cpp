// Trains a linear layer whose weights have 4 bits, then takes their integer codes.
#include <fakequant/fakequant.hpp>
#include <iostream>

namespace fq = fakequant;

int main() {
  const Eigen::MatrixXf x = Eigen::MatrixXf::Random(16, 256);
  const Eigen::MatrixXf target = Eigen::MatrixXf::Random(4, 16) * x;
  Eigen::MatrixXf w = Eigen::MatrixXf::Random(4, 16) * 0.1F;

  // Symmetric, with a scale for each row that follows the weights.
  fq::FakeQuantize quantizer = fq::weight_fake_quantize(fq::qint4);
  fq::Context context;

  for (int step = 0; step <= 100; ++step) {
    const Eigen::MatrixXf w_quantized = quantizer.forward(w, context);
    const Eigen::MatrixXf error = w_quantized * x - target;
    const Eigen::MatrixXf gradient = error * x.transpose() / x.cols();
    w -= 0.1F * quantizer.backward(gradient, w, context);
    if (step % 25 == 0) {
      std::cout << "step " << step << ": loss " << error.array().square().mean() << '\n';
    }
  }

  // What you train is what you deploy: the codes give back the forward's weights, bit for bit.
  quantizer.eval();
  const auto deployed = fq::quantize<std::int8_t>(w, quantizer.qparams());
  const bool same = fq::dequantize(deployed) == quantizer.forward(w);
  std::cout << "codes:\n" << deployed.codes.cast<int>() << '\n';
  std::cout << "dequantized codes " << (same ? "equal" : "differ from") << " the forward\n";
  return same ? 0 : 1;
}
