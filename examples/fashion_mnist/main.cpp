// Trains a small network on Fashion-MNIST.
#include <CLI/CLI.hpp>
#include <cstdio>

#include "training.hpp"

namespace fashion {
namespace {

struct Settings {
  std::string data = FASHION_MNIST_DIR;
  int float_epochs = 4;
  unsigned seed = 0;
};

void run(const Settings& settings) {
  const Dataset training = load_dataset(settings.data, "train");
  const Dataset test = load_dataset(settings.data, "t10k");
  std::mt19937 random(settings.seed);
  Network network(random_weights(random));
  train(network, training, {settings.float_epochs, 2e-3F, settings.seed}, "float");
  std::printf("float: %.2f%%\n", agreement(predict(network, test), test.labels));
}

}  // namespace
}  // namespace fashion

int main(int argc, char** argv) try {
  fashion::Settings settings;
  CLI::App app("Trains a 784-256-128-10 network on Fashion-MNIST.");
  app.option_defaults()->always_capture_default();
  app.add_option("--data", settings.data, "Folder of the four IDX files, gzipped or not");
  app.add_option("--float-epochs", settings.float_epochs, "Epochs in float")
      ->check(CLI::Range(1, 1000));
  app.add_option("--seed", settings.seed, "Seed of the weights and of the order of the images");
  CLI11_PARSE(app, argc, argv);
  fashion::run(settings);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "fashion_mnist: %s\n", error.what());
  return 1;
}
