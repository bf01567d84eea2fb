// Training and evaluating this network, the same whether it is quantized or not.
#pragma once

#include <string>

#include "loops.hpp"
#include "network.hpp"

namespace fashion {

/// Minimises cross-entropy, and prints a line under `name` after each epoch.
void train(Network& network, const Dataset& data, const Schedule& schedule,
           const std::string& name);

/// Shows the first images to the quantizers, and changes no weight.
void calibrate(Network& network, const Dataset& data);

Labels predict(Network& network, const Dataset& data);

}  // namespace fashion
