// The training and evaluation loops, for any network.
#pragma once

#include <functional>
#include <limits>
#include <string>

#include "adam.hpp"
#include "dataset.hpp"

namespace fashion {

struct Schedule {
  int epochs;
  float learning_rate;  ///< Adam's first; it falls to zero along a cosine.
  unsigned seed;        ///< Of the order of the images.
};

/// From a batch of images to its logits, and from their gradient to those of the parameters.
using Forward = std::function<Matrix(Matrix)>;
using Backward = std::function<void(Matrix)>;

constexpr Eigen::Index calibration_images = 4096;

/// Minimises cross-entropy, and prints a line under `name` after each epoch.
void minimise(const Forward& forward, const Backward& backward, Adam adam, const Dataset& data,
              const Schedule& schedule, const std::string& name);

/// The logits of the first images.
Matrix logits_of(const Forward& forward, const Dataset& data,
                 Eigen::Index most_images = std::numeric_limits<Eigen::Index>::max());

/// The column of each row's largest logit.
Labels best_classes(const Matrix& logits);

/// The percentage of places at which two lists of labels agree.
double agreement(const Labels& a, const Labels& b);

}  // namespace fashion
