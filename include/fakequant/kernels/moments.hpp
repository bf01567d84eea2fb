// Adding up the products of each two columns of a matrix.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "fakequant/kernels/operand.hpp"
#include "fakequant/kernels/panels.hpp"
#include "fakequant/kernels/run.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// Adds to the lower triangle `sums`. The rows of x are finite, with no magnitude over `abs_max`.
template <class T>
void add_moments(const Layout& x, std::int64_t columns, float abs_max, const Executor& executor,
                 double* sums) {
  using D = One<double>;
  // Floats add up so many rows, in units of a power of two that keeps them from overflowing.
  constexpr std::int64_t kDepth = 512;
  const D unit(
      power_below(clamp(One<float>(abs_max), One<float>(FLT_MIN), One<float>(0x1p126F))).value);
  const One<T> inverse((D(1) / unit).value);
  const std::int64_t rows = x.size() / columns;
  const std::int64_t across = divide_up(columns, kPanel);
  const std::int64_t in_panel = std::min(rows, kDepth) * kPanel;
  const auto product = panel_product();

  Arena arena;
  auto* panels = arena.borrow<float>(across * in_panel);
  std::fill_n(panels + (across - 1) * in_panel, in_panel, 0.0F);
  Operand<T> input;
  input.open(x, index_order(x.shape.rank()), columns);
  input.continue_to(x.size());
  for (std::int64_t first = 0; first < rows; first += kDepth) {
    const std::int64_t depth = std::min(kDepth, rows - first);
    for (std::int64_t k = 0; k < depth; ++k) {
      const T* row = input.read((first + k) * columns, columns, arena);
      for (std::int64_t start = 0; start < columns; start += kPanel) {
        float* to = panels + start / kPanel * in_panel + k * kPanel;
        for (std::int64_t i = start; i < std::min(columns, start + kPanel); ++i)
          *to++ = One<float>((One<T>(row[i]) * inverse).value).value;
      }
    }
    const auto add_squares = [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t square = begin, down = 0; square < end; ++square) {
        while (triangle_row(down + 1) <= square) ++down;
        const std::int64_t along = square - triangle_row(down);
        alignas(64) float own[kSquare] = {};
        product(panels + down * in_panel, panels + along * in_panel, depth, own);
        for (std::int64_t i = down * kPanel; i < std::min(columns, (down + 1) * kPanel); ++i) {
          const float* from = own + i % kPanel * kPanel;
          double* row = sums + triangle_row(i);
          for (std::int64_t j = along * kPanel; j < std::min(i + 1, (along + 1) * kPanel); ++j)
            row[j] = (D(row[j]) + D(*from++) * (unit * unit)).value;
        }
      }
    };
    run_tasks(executor, triangle_row(across), Task(add_squares));
  }
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
