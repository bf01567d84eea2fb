// Weights and inputs like a trained layer's.
#pragma once

#include <cmath>
#include <random>

#include "support/harness.hpp"

namespace fakequant::test {

using Rows = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

inline Rows random_rows(Eigen::Index rows, Eigen::Index columns, unsigned seed = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Rows x(rows, columns);
  for (Eigen::Index i = 0; i < x.size(); ++i) x.data()[i] = normal(random);
  return x;
}

/// Each column leans on the one before it, and they differ in size.
inline Rows correlated_inputs(Eigen::Index tokens, Eigen::Index columns, unsigned seed = 2) {
  Rows x = random_rows(tokens, columns, seed);
  for (Eigen::Index row = 0; row < tokens; ++row) {
    float held = 0;
    for (Eigen::Index j = 0; j < columns; ++j) {
      held = 0.9F * held + x(row, j);
      x(row, j) = held * (0.5F + static_cast<float>(j * 7 % 11) / 4);
    }
  }
  return x;
}

inline View<const float> view_of(const Rows& x) { return view(x.data(), {x.rows(), x.cols()}); }

}  // namespace fakequant::test
