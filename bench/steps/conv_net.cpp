// Times training steps of the conv net example, in a runtime's integers and in float, in turn.
#include <algorithm>
#include <chrono>
#include <cstdio>

#include "../../examples/conv_net/network.hpp"

namespace conv_net {
namespace {

constexpr int kImages = 128;
constexpr std::size_t kSteps = 101;

/// The example trains with live batch norms in float, and with folded ones in integers.
enum class Mode { live, folded, quantized };

class Training {
 public:
  Training(const fq::IntegerRuntime& runtime, int bits, Mode mode, const Matrix& images)
      : network_(runtime, bits, random_), mode_(mode) {
    const bool quantized = mode == Mode::quantized;
    network_.quantizers.set_observing(quantized);
    network_.forward(images, false);
    network_.quantizers.set_quantizing(quantized);
    network_.forward(images, false);
    adam_ = fashion::Adam(network_.parameters(quantized));
  }

  /// The loss is half the mean square of the logits.
  double seconds_of_step(const Matrix& images) {
    const auto start = std::chrono::steady_clock::now();
    network_.backward(network_.forward(images, mode_ == Mode::live) / kImages);
    adam_.step(1e-5F);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  std::mt19937 random_{0};
  Network network_;
  Mode mode_;
  fashion::Adam adam_{{}};
};

void print(const char* label, std::vector<double> values) {
  std::sort(values.begin(), values.end());
  std::printf("  %s: %.3f (%.3f to %.3f)\n", label, values[kSteps / 2], values[kSteps / 4],
              values[3 * kSteps / 4]);
}

void compare(const char* name, int bits) {
  const fq::IntegerRuntime runtime = fq::deploy::integer_runtime(name);
  const Matrix images = Matrix::Random(kImages, 28 * 28).cwiseAbs();
  Training live(runtime, bits, Mode::live, images);
  Training folded(runtime, bits, Mode::folded, images);
  Training quantized(runtime, bits, Mode::quantized, images);
  std::vector<double> milliseconds;
  std::vector<double> over_live;
  std::vector<double> over_folded;
  while (milliseconds.size() < kSteps) {
    const double seconds = quantized.seconds_of_step(images);
    milliseconds.push_back(1000 * seconds);
    over_live.push_back(seconds / live.seconds_of_step(images));
    over_folded.push_back(seconds / folded.seconds_of_step(images));
  }
  std::printf("The conv net for %s, at %d bits\n", name, bits);
  print("a quantized step, in ms", milliseconds);
  print("against float with live batch norms", over_live);
  print("against float with folded ones", over_folded);
}

}  // namespace
}  // namespace conv_net

int main() {
  for (const char* name : {"tflite-micro", "xnnpack", "onnxruntime"}) conv_net::compare(name, 8);
  conv_net::compare("xnnpack", 4);
}
