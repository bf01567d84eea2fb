#include "training.hpp"

#include <utility>

namespace fashion {
namespace {

Forward forward_of(Network& network) {
  return [&network](Matrix images) { return network.forward(std::move(images)); };
}

}  // namespace

void train(Network& network, const Dataset& data, const Schedule& schedule,
           const std::string& name) {
  network.quantizers.train();
  const auto backward = [&](Matrix gradient) { network.backward(std::move(gradient)); };
  minimise(forward_of(network), backward, Adam(network.parameters()), data, schedule, name);
}

void calibrate(Network& network, const Dataset& data) {
  network.quantizers.train();
  logits_of(forward_of(network), data, calibration_images);
}

Labels predict(Network& network, const Dataset& data) {
  network.quantizers.eval();
  return best_classes(logits_of(forward_of(network), data));
}

}  // namespace fashion
