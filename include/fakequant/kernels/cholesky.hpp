// The Cholesky factor of a matrix of floats whose diagonal is 1, with the same bits everywhere.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "fakequant/kernels/panels.hpp"
#include "fakequant/kernels/run.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// A lower triangular matrix, as a triangle of squares.
struct SquareTriangle {
  float* values;
  std::int64_t across;

  float* square(std::int64_t down, std::int64_t along) const {
    return values + (triangle_row(down) + along) * kSquare;
  }
};

/// Turns a square of the matrix into the factor's, column by column. Both are transposed. `sums`
/// holds the products of the factor's earlier columns, and `diagonal` is the square on the
/// diagonal above this one, or this one itself. A pivot that is too small clears `sound`.
struct CholeskyLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const float* diagonal, float* square, float* sums,
                                    bool* sound) noexcept {
    using V = PanelLanes<Isa>;
    using F = One<float>;
    for (int j = 0; j < kPanel; ++j) {
      const int row = j * kPanel;
      F pivot(diagonal[row + j]);
      if (square == diagonal) {
        const F rest = pivot - F(sums[row + j]);
        const bool positive = (rest > F(0x1p-20F)).set;
        *sound = *sound && positive;
        pivot = positive ? F(exact::square_root(One<double>(rest.value).value)) : F(1);
      }
      for (int at = row; at < row + kPanel; at += V::kWidth)
        ((V::load(square + at) - V::load(sums + at)) / V(pivot.value)).store(square + at);
      PanelProduct::add_row<Isa>(diagonal + row, square + row, j + 1, kPanel, sums);
    }
  }
};

/// Writes the factor of the matrix whose element `entry_at(i, j)` gives, for j < i < size. Past
/// that size it is the identity. It returns whether the matrix was clearly positive definite.
template <class EntryAt>
bool cholesky(const SquareTriangle& factor, std::int64_t size, const EntryAt& entry_at,
              const Executor& executor) {
  const auto product = panel_product();
  const auto finish = wide_entry<float, CholeskyLoop, const float*, float*, float*, bool*>();
  bool sound = true;
  for (std::int64_t along = 0; along < factor.across && sound; ++along) {
    const auto factor_square = [&](std::int64_t down) {
      float* square = factor.square(down, along);
      for (std::int64_t i = down * kPanel; i < (down + 1) * kPanel; ++i) {
        for (std::int64_t j = along * kPanel; j < (along + 1) * kPanel; ++j)
          square[j % kPanel * kPanel + i % kPanel] = j < i && i < size ? entry_at(i, j) : i == j;
      }
      alignas(64) float sums[kSquare] = {};
      product(factor.square(along, 0), factor.square(down, 0), along * kPanel, sums);
      finish(factor.square(along, along), square, sums, &sound);
    };
    factor_square(along);
    const auto below = [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t k = begin; k < end; ++k) factor_square(along + 1 + k);
    };
    if (along + 1 < factor.across) run_tasks(executor, factor.across - along - 1, Task(below));
  }
  // Until now the squares were transposed, which made each row of them one panel.
  for (std::int64_t k = 0; sound && k < triangle_row(factor.across); ++k) {
    float* square = factor.values + k * kSquare;
    for (int i = 0; i < kPanel; ++i) {
      for (int j = 0; j < i; ++j) std::swap(square[i * kPanel + j], square[j * kPanel + i]);
    }
  }
  return sound;
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
