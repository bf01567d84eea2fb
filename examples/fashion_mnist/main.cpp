// Quantization-aware training on Fashion-MNIST. network.cpp is where the library comes in.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <thread>

#include "experiment.hpp"

int main(int argc, char** argv) try {
  fashion::Settings settings;
  settings.data_folder = FASHION_MNIST_DIR;
  settings.threads = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));

  CLI::App app(
      "Trains a 784-256-128-10 network on Fashion-MNIST in float, then with quantized weights and "
      "activations, and prints the test accuracies.");
  app.option_defaults()->always_capture_default();
  app.add_option("--data", settings.data_folder, "Folder of the four IDX files, gzipped or not");
  app.add_option("--export", settings.export_folder, "Folder to write the LSQ models to");
  app.add_option("--bits", settings.bits, "Widths to try")->delimiter(',')->check(CLI::Range(2, 8));
  app.add_option("--float-epochs", settings.float_epochs, "Epochs in float")
      ->check(CLI::Range(1, 1000));
  app.add_option("--qat-epochs", settings.qat_epochs, "Epochs for each method and width")
      ->check(CLI::Range(1, 1000));
  app.add_option("--seed", settings.seed, "Seed of the weights and of the order of the images");
  app.add_option("--threads", settings.threads, "Quantized networks to train at once")
      ->check(CLI::Range(1, 4096));
  CLI11_PARSE(app, argc, argv);

  fashion::run_experiment(settings);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "fashion_mnist: %s\n", error.what());
  return 1;
}
