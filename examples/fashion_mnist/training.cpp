#include "training.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <numeric>

namespace fashion {
namespace {

constexpr Eigen::Index batch_size = 128;
constexpr Eigen::Index calibration_images = 32 * batch_size;

Matrix images_from(const Dataset& data, Eigen::Index first) {
  const Eigen::Index count = std::min(batch_size, data.pixels.rows() - first);
  return data.pixels.middleRows(first, count).cast<float>() * pixel_scale;
}

/// Fisher-Yates by hand, since std::shuffle gives another order in each standard library.
void shuffle(Dataset& data, std::mt19937& random) {
  for (Eigen::Index i = data.pixels.rows() - 1; i > 0; --i) {
    const auto j = static_cast<Eigen::Index>(random() % (i + 1));
    data.pixels.row(i).swap(data.pixels.row(j));
    std::swap(data.labels[i], data.labels[j]);
  }
}

/// Returns the summed cross-entropy, and turns `logits` into the gradient of its mean.
double cross_entropy(Matrix& logits, const std::uint8_t* labels) {
  double loss = 0;
  for (Eigen::Index i = 0; i < logits.rows(); ++i) {
    auto row = logits.row(i).array();
    row -= row.maxCoeff();
    const float log_sum = std::log(row.exp().sum());
    loss += log_sum - row[labels[i]];
    row = (row - log_sum).exp();
    row[labels[i]] -= 1;
  }
  logits /= static_cast<float>(logits.rows());
  return loss;
}

float cosine_decay(double progress) {
  return static_cast<float>((1 + std::cos(progress * static_cast<double>(EIGEN_PI))) / 2);
}

}  // namespace

void train(Network& network, const Dataset& data, const Schedule& schedule,
           const std::string& name) {
  network.quantizers.train();
  Adam adam(network.parameters());
  std::mt19937 random(schedule.seed);
  Dataset shuffled = data;
  const auto size = static_cast<double>(data.labels.size());
  for (int epoch = 0; epoch < schedule.epochs; ++epoch) {
    shuffle(shuffled, random);
    double loss = 0;
    for (Eigen::Index first = 0; first < data.pixels.rows(); first += batch_size) {
      Matrix logits = network.forward(images_from(shuffled, first));
      loss += cross_entropy(logits, &shuffled.labels[first]);
      network.backward(std::move(logits));
      const double progress = (epoch + static_cast<double>(first) / size) / schedule.epochs;
      adam.step(schedule.learning_rate * cosine_decay(progress));
    }
    std::printf("%-10s epoch %d/%d  loss %.4f\n", name.c_str(), epoch + 1, schedule.epochs,
                loss / size);
    std::fflush(stdout);
  }
}

void calibrate(Network& network, const Dataset& data) {
  network.quantizers.train();
  const Eigen::Index count = std::min(calibration_images, data.pixels.rows());
  for (Eigen::Index first = 0; first < count; first += batch_size) {
    network.forward(images_from(data, first));
  }
}

Labels predict(Network& network, const Dataset& data) {
  network.quantizers.eval();
  Matrix logits(data.pixels.rows(), class_count);
  for (Eigen::Index first = 0; first < logits.rows(); first += batch_size) {
    const Matrix batch = network.forward(images_from(data, first));
    logits.middleRows(first, batch.rows()) = batch;
  }
  return best_classes(logits);
}

Labels best_classes(const Matrix& logits) {
  Labels classes;
  for (const auto& row : logits.rowwise()) {
    classes.push_back(std::max_element(row.begin(), row.end()) - row.begin());
  }
  return classes;
}

double agreement(const Labels& a, const Labels& b) {
  const double same =
      std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus<>(), std::equal_to<>());
  return 100 * same / static_cast<double>(a.size());
}

}  // namespace fashion
