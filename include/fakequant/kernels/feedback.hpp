// GPTQ's loop: rounding the columns of a weight in turn, each moved by the errors of those before.
//
// With the moments written as H = S L L' S, where S is diagonal and L is lower triangular, the
// error of a row is the sum over j of (the sum over k >= j of e[k] S[k] L[k][j])^2, for e = w - y.
// So going from the last column to the first, each y[j] can make one term as small as its levels
// allow. This gives the codes of the paper's form, and needs no inverse.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/formulas/level.hpp"
#include "fakequant/formulas/scale.hpp"
#include "fakequant/kernels/cholesky.hpp"
#include "fakequant/kernels/operand.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// The moments, factored. The arrays have an entry for each row of the factor.
struct FactoredMoments {
  SquareTriangle factor;
  const std::int64_t* column;  // of the weight
  const float* spread;         // S
};

/// 48 rows of 48 columns of a weight, transposed, so that each lane is a row.
struct FeedbackSquare {
  alignas(64) float values[kSquare];  // w, and then y
  float scale[kSquare];
  float zero_point[kSquare];
  float sums[kSquare];  // of the columns that are done
};

/// Rounds one square, and writes its errors times S.
struct FeedbackLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const LevelMap<float>* levels, const float* diagonal,
                                    const float* spread, FeedbackSquare* square,
                                    float* errors) noexcept {
    using V = typename Isa::template Lanes<float, 8>;
    using F = One<float>;
    for (int j = kPanel - 1; j >= 0; --j) {
      const int row = j * kPanel;
      const V inverse((F(1) / (F(spread[j]) * F(diagonal[row + j]))).value);
      for (int at = row; at < row + kPanel; at += V::kWidth) {
        const V w = V::load(square->values + at);
        const V moved = w + V::load(square->sums + at) * inverse;
        const Group<V> group{V::load(square->scale + at), V::load(square->zero_point + at)};
        const V y = level_of<General>(*levels, select(is_not_finite(moved), w, moved), group,
                                      GivenNoise<V>())
                        .value();
        y.store(square->values + at);
        ((w - y) * V(spread[j])).store(errors + at);
      }
      PanelProduct::add_row<Isa>(diagonal + row, errors + row, 0, j, square->sums);
    }
  }
};

/// The parameters of each element of a matrix. Its group's number is the sum of two parts.
struct MatrixParams {
  LevelMap<float> levels;
  const float* scale;
  const float* zero_point;
  const std::int64_t* of_row;
  const std::int64_t* of_column;
};

/// The first axis of w and of y is the rows, and all the others are the columns.
template <class T>
void round_with_feedback(const Layout& w, const MatrixParams& params,
                         const FactoredMoments& moments, const Layout& y,
                         const Executor& executor) {
  const std::int64_t rows = w.shape[0];
  const std::int64_t columns = w.size() / rows;
  const SquareTriangle& factor = moments.factor;
  const auto product = panel_product();
  const auto round = entry<FeedbackLoop, const LevelMap<float>*, const float*, const float*,
                           FeedbackSquare*, float*>();

  const auto round_rows = [&](std::int64_t begin, std::int64_t end) {
    Arena arena;
    FeedbackSquare square;
    auto* errors = arena.borrow<float>(factor.across * kSquare);
    T* values = arena.borrow<T>(kPanel * columns);
    Operand<T> input;
    Operand<T> output;
    input.open(w, index_order(w.shape.rank()), columns);
    output.open(y, index_order(w.shape.rank()), columns);
    for (std::int64_t top = begin * kPanel; top < std::min(rows, end * kPanel); top += kPanel) {
      const std::int64_t height = std::min<std::int64_t>(kPanel, rows - top);
      for (std::int64_t r = 0; r < height; ++r)
        std::copy_n(input.read((top + r) * columns, columns, arena), columns, values + r * columns);
      for (std::int64_t along = factor.across - 1; along >= 0; --along) {
        const std::int64_t* column = moments.column + along * kPanel;
        // Lanes past the last row repeat it, and columns past the last meet zeros of the factor.
        for (std::int64_t lane = 0; lane < kPanel; ++lane) {
          const std::int64_t r = std::min(lane, height - 1);
          for (std::int64_t j = 0; j < kPanel; ++j) {
            const std::int64_t group = params.of_row[top + r] + params.of_column[column[j]];
            square.values[j * kPanel + lane] = range_end(values[r * columns + column[j]]);
            square.scale[j * kPanel + lane] = params.scale[group];
            square.zero_point[j * kPanel + lane] = params.zero_point[group];
          }
        }
        std::fill_n(square.sums, kSquare, 0.0F);
        for (std::int64_t down = along + 1; down < factor.across; ++down)
          product(factor.square(down, along), errors + down * kSquare, kPanel, square.sums);
        round(&params.levels, factor.square(along, along), moments.spread + along * kPanel, &square,
              errors + along * kSquare);
        const std::int64_t width = std::min<std::int64_t>(kPanel, columns - along * kPanel);
        for (std::int64_t r = 0; r < height; ++r) {
          for (std::int64_t j = 0; j < width; ++j)
            values[r * columns + column[j]] = One<T>(square.values[j * kPanel + r]).value;
        }
      }
      for (std::int64_t r = 0; r < height; ++r)
        output.store(values + r * columns, (top + r) * columns, columns, {}, arena);
    }
  };
  run_tasks(executor, divide_up(rows, kPanel), Task(round_rows));
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
