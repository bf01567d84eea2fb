// Trains a conv net for an integer runtime. block.cpp and network.cpp hold all of its quantization.
#include <CLI/CLI.hpp>
#include <cstdio>
#include <fakequant/io/rules.hpp>
#include <future>

#include "../fashion_mnist/loops.hpp"
#include "export.hpp"

namespace conv_net {
namespace {

using fashion::Dataset;

struct Settings {
  std::filesystem::path data = FASHION_MNIST_DIR;
  std::filesystem::path export_folder;
  std::filesystem::path rules;
  std::vector<std::string> runtimes{"tflite-micro"};
  int bits = 8;
  int float_epochs = 8;
  int qat_epochs = 3;
  int images = 60000;
  int test_images = 10000;
  bool hold_out = false;
  unsigned seed = 0;
};

constexpr float kFloatRate = 1e-2F;
constexpr float kTuningRate = 2e-3F;

Dataset part_of(const Dataset& data, Eigen::Index first, Eigen::Index most) {
  const Eigen::Index count = std::min(most, data.pixels.rows() - first);
  const auto labels = data.labels.begin() + first;
  return {data.pixels.middleRows(first, count), {labels, labels + count}};
}

void train(Network& network, bool quantized, const Dataset& data, const fashion::Schedule& schedule,
           const std::string& name) {
  fashion::minimise([&](const Matrix& images) { return network.forward(images, !quantized); },
                    [&](const Matrix& gradient) { network.backward(gradient); },
                    fashion::Adam(network.parameters(quantized)), data, schedule, name);
}

fashion::Forward folded(Network& network) {
  return [&network](const Matrix& images) { return network.forward(images, false); };
}

double accuracy(const Matrix& logits, const Dataset& test) {
  return fashion::agreement(fashion::best_classes(logits), test.labels);
}

void calibrate(Network& network, const Dataset& data, Eigen::Index images) {
  network.quantizers.set_observing(true);
  fashion::logits_of(folded(network), data, images);
  network.quantizers.set_quantizing(true);
  fashion::logits_of(folded(network), data, 1);  // starts the quantizers that learn
}

/// Whatever the runtime would refuse is tried here, before any training.
Network network_for(const fq::IntegerRuntime& runtime, const Settings& settings,
                    const Dataset& data) {
  std::mt19937 random(settings.seed);
  Network network(runtime, settings.bits, random);
  if (!settings.rules.empty()) network.quantizers.apply(fq::io::load_rules(settings.rules));
  Network trial = network;
  calibrate(trial, data, 1);
  if (!settings.export_folder.empty()) check_exportable(trial);
  return network;
}

/// Starts from the float network's weights, and returns a line of the table.
std::string train_for(Network& network, const fq::IntegerRuntime& runtime, const Settings& settings,
                      const Dataset& data, const Dataset& test) {
  fq::QuantizerSet& quantizers = network.quantizers;
  calibrate(network, data, fashion::calibration_images);
  quantizers.eval();
  const double calibrated = accuracy(fashion::logits_of(folded(network), test), test);

  quantizers.train();
  train(network, true, data, {settings.qat_epochs, kTuningRate, settings.seed + 1}, runtime.name());
  quantizers.eval();
  const Matrix logits = fashion::logits_of(folded(network), test);
  const std::string name = runtime.name() + ("_" + std::to_string(settings.bits));
  if (!settings.export_folder.empty())
    export_network(network, runtime, test, logits,
                   settings.export_folder / (name + ".safetensors"));

  quantizers.set_measuring(true);
  fashion::logits_of(folded(network), data, 512);
  std::printf("\n%s\n", to_string(quantizers.report(3)).c_str());
  char line[100];
  std::snprintf(line, sizeof line, "%-24s %6.2f %11.2f\n", name.c_str(), accuracy(logits, test),
                calibrated);
  return line;
}

void run(const Settings& settings) {
  if (!settings.export_folder.empty()) std::filesystem::create_directories(settings.export_folder);
  const Dataset all = fashion::load_dataset(settings.data, "train");
  const Eigen::Index kept = all.pixels.rows() - (settings.hold_out ? all.pixels.rows() / 6 : 0);
  const Dataset data = part_of(all, 0, std::min<Eigen::Index>(kept, settings.images));
  const Dataset test = settings.hold_out ? part_of(all, kept, settings.test_images)
                                         : part_of(fashion::load_dataset(settings.data, "t10k"), 0,
                                                   settings.test_images);

  std::vector<std::pair<fq::IntegerRuntime, Network>> targets;
  for (const std::string& name : settings.runtimes) {
    const fq::IntegerRuntime runtime = fq::deploy::integer_runtime(name);
    targets.emplace_back(runtime, network_for(runtime, settings, data));
  }

  std::mt19937 random(settings.seed);
  Network in_float(targets.at(0).first, 8, random);
  train(in_float, false, data, {settings.float_epochs, kFloatRate, settings.seed}, "float");
  for (auto& [runtime, network] : targets) network.take_weights(in_float);
  std::future<double> baseline = std::async(std::launch::async, [&] {
    train(in_float, false, data, {settings.qat_epochs, kTuningRate, settings.seed + 1}, "float");
    return accuracy(fashion::logits_of(folded(in_float), test), test);
  });
  std::string lines;
  for (auto& [runtime, network] : targets)
    lines += train_for(network, runtime, settings, data, test);
  std::printf("%-24s %6s %11s\n%-24s %6.2f\n%s", "accuracy", "trained", "calibrated", "float",
              baseline.get(), lines.c_str());
}

}  // namespace
}  // namespace conv_net

int main(int argc, char** argv) try {
  conv_net::Settings settings;
  CLI::App app("Trains a conv net on Fashion-MNIST in float, and then in a runtime's integers.");
  app.option_defaults()->always_capture_default();
  app.add_option(
         "--runtime", settings.runtimes,
         "Any of tflite-micro, litert-reference, xnnpack, onnxruntime and onnxruntime-qlinear")
      ->delimiter(',');
  app.add_option("--bits", settings.bits, "Bits of the weights")->check(CLI::IsMember({4, 8}));
  app.add_option("--rules", settings.rules, "JSON file of rules for the quantizers");
  app.add_option("--data", settings.data, "Folder of the four IDX files, gzipped or not");
  app.add_option("--export", settings.export_folder, "Folder to write the models to");
  app.add_option("--float-epochs", settings.float_epochs, "Epochs in float")
      ->check(CLI::Range(1, 1000));
  app.add_option("--qat-epochs", settings.qat_epochs, "Further epochs, in integers and in float")
      ->check(CLI::Range(1, 1000));
  app.add_option("--images", settings.images, "The most images to train on")
      ->check(CLI::Range(128, 1000000));
  app.add_option("--test-images", settings.test_images, "The most images to score on")
      ->check(CLI::Range(1, 1000000));
  app.add_flag("--hold-out", settings.hold_out,
               "Score on the last sixth of the training images, to choose settings");
  app.add_option("--seed", settings.seed, "Seed of the weights and of the order of the images");
  CLI11_PARSE(app, argc, argv);

  conv_net::run(settings);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "conv_net: %s\n", error.what());
  return 1;
}
