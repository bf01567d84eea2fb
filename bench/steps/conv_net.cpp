// Times training steps of the conv net example, in a runtime's integers and in float, in turn.
#include <algorithm>
#include <chrono>
#include <cstdio>

#include "../../examples/conv_net/network.hpp"

namespace conv_net {
namespace {

constexpr int kImages = 128;
constexpr std::size_t kSteps = 101;

class Training {
 public:
  /// In float the batch norms are live, and in integers they are folded, as in the example.
  Training(const fq::IntegerRuntime& runtime, int bits, bool quantized, const Matrix& images)
      : network_(runtime, bits, random_), quantized_(quantized) {
    network_.quantizers.set_observing(quantized);
    network_.forward(images, false);
    network_.quantizers.set_quantizing(quantized);
    network_.forward(images, false);
    adam_ = fashion::Adam(network_.parameters(quantized));
  }

  /// The loss is half the mean square of the logits.
  double seconds_of_step(const Matrix& images) {
    const auto start = std::chrono::steady_clock::now();
    network_.backward(network_.forward(images, !quantized_) / kImages);
    adam_.step(1e-5F);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  std::mt19937 random_{0};
  Network network_;
  bool quantized_;
  fashion::Adam adam_{{}};
};

void compare(const char* name, int bits) {
  const fq::IntegerRuntime runtime = fq::deploy::integer_runtime(name);
  const Matrix images = Matrix::Random(kImages, 28 * 28).cwiseAbs();
  Training in_float(runtime, bits, false, images);
  Training quantized(runtime, bits, true, images);
  std::vector<double> seconds;
  std::vector<double> ratios;
  while (ratios.size() < kSteps) {
    seconds.push_back(in_float.seconds_of_step(images));
    ratios.push_back(quantized.seconds_of_step(images) / seconds.back());
  }
  std::sort(seconds.begin(), seconds.end());
  std::sort(ratios.begin(), ratios.end());
  std::printf(
      "%s, %d bits. A float step takes %.1f ms, and a quantized one %.3f times that (%.3f to "
      "%.3f).\n",
      name, bits, seconds[kSteps / 2] * 1000, ratios[kSteps / 2], ratios[kSteps / 4],
      ratios[3 * kSteps / 4]);
}

}  // namespace
}  // namespace conv_net

int main() {
  for (const char* name : {"tflite-micro", "xnnpack", "onnxruntime"}) conv_net::compare(name, 8);
  conv_net::compare("xnnpack", 4);
}
