// Adam over memory that others own.
#pragma once

#include <Eigen/Core>
#include <cmath>
#include <vector>

namespace fashion {

/// Values to learn and their gradients. `rate` multiplies the optimizer's learning rate.
struct Parameter {
  float* values;
  const float* gradients;
  Eigen::Index size;
  float rate = 1;
};

class Adam {
 public:
  explicit Adam(const std::vector<Parameter>& parameters) {
    for (const Parameter& parameter : parameters) {
      const Eigen::ArrayXf zeros = Eigen::ArrayXf::Zero(parameter.size);
      slots_.push_back({parameter, zeros, zeros});
    }
  }

  void step(float learning_rate) {
    ++steps_;
    const float mean_weight = 1 - std::pow(beta1, steps_);
    const float square_weight = 1 - std::pow(beta2, steps_);
    for (auto& [parameter, mean, square] : slots_) {
      Eigen::Map<Eigen::ArrayXf> values(parameter.values, parameter.size);
      const Eigen::Map<const Eigen::ArrayXf> gradients(parameter.gradients, parameter.size);
      mean = beta1 * mean + (1 - beta1) * (gradients + nudge);
      square = beta2 * square + (1 - beta2) * (gradients + nudge).square();
      values -= (learning_rate * parameter.rate / mean_weight) * mean /
                ((square * (1 / square_weight)).sqrt() + epsilon);
    }
  }

 private:
  static constexpr float beta1 = 0.9F;
  static constexpr float beta2 = 0.999F;
  static constexpr float epsilon = 1e-8F;
  // Keeps the moments of dead units from decaying into subnormals, which many CPUs handle slowly.
  static constexpr float nudge = 1e-16F;

  struct Slot {
    Parameter parameter;
    Eigen::ArrayXf mean;
    Eigen::ArrayXf square;
  };

  std::vector<Slot> slots_;
  float steps_ = 0;
};

}  // namespace fashion
