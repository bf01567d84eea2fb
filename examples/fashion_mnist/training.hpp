// The training and evaluation loops, the same for float and quantized networks.
#pragma once

#include <string>

#include "dataset.hpp"
#include "network.hpp"

namespace fashion {

struct Schedule {
  int epochs;
  float learning_rate;  ///< Adam's first; it falls to zero along a cosine.
  unsigned seed;        ///< Of the order of the images.
};

/// Minimises cross-entropy, and prints a line under `name` after each epoch.
void train(Network& network, const Dataset& data, const Schedule& schedule,
           const std::string& name);

/// Shows the first images to the quantizers, and changes no weight.
void calibrate(Network& network, const Dataset& data);

Labels predict(Network& network, const Dataset& data);

/// The column of each row's largest logit.
Labels best_classes(const Matrix& logits);

/// The percentage of places at which two lists of labels agree.
double agreement(const Labels& a, const Labels& b);

}  // namespace fashion
