// The matrix product behind GPTQ. Each sum is one chain of fused multiply-adds in order, so its
// bits do not depend on the instruction set, or on how the work is cut up.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/core/shape.hpp"
#include "fakequant/kernels/dispatch.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// A panel is a row-major matrix of floats with so many columns, and a square has as many rows.
inline constexpr int kPanel = 48;
inline constexpr int kSquare = kPanel * kPanel;

/// Three registers or more, which divide a panel's row.
template <class Isa>
using PanelLanes = typename Isa::template Lanes<float, Isa::kBytes == 64 ? kPanel : kPanel / 2>;

/// Adds the transpose of panel a, times panel b, to the square c. Both have `depth` rows.
struct PanelProduct {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const float* a, const float* b, std::int64_t depth,
                                    float* c) noexcept {
    using V = PanelLanes<Isa>;
    // A square of each panel stays in L1 while the sums go through the registers.
    for (std::int64_t first = 0; first < depth; first += kPanel) {
      const std::int64_t end = std::min<std::int64_t>(depth, first + kPanel) * kPanel;
      for (int j = 0; j < kPanel; j += V::kWidth) {
        for (int i = 0; i < kPanel; i += kRows) {
          float* to = c + (i * kPanel + j);
          V sums[kRows];
          FAKEQUANT_UNROLLED
          for (std::int64_t r = 0; r < kRows; ++r) sums[r] = V::load(to + r * kPanel);
          for (std::int64_t at = first * kPanel; at < end; at += kPanel) {
            const V row = V::load(b + at + j);
            FAKEQUANT_UNROLLED
            for (int r = 0; r < kRows; ++r) sums[r] = add_product(sums[r], V(a[at + i + r]), row);
          }
          FAKEQUANT_UNROLLED
          for (std::int64_t r = 0; r < kRows; ++r) sums[r].store(to + r * kPanel);
        }
      }
    }
  }

  /// The same for one row of each, and for the rows of c from `begin` to `end`.
  template <class Isa>
  FAKEQUANT_FORMULA static void add_row(const float* a, const float* b, int begin, int end,
                                        float* c) noexcept {
    using V = PanelLanes<Isa>;
    for (int j = 0; j < kPanel; j += V::kWidth) {
      const V row = V::load(b + j);
      for (std::int64_t i = begin; i < end; ++i)
        add_product(V::load(c + i * kPanel + j), V(a[i]), row).store(c + i * kPanel + j);
    }
  }

 private:
  static constexpr int kRows = 4;
};

template <class = void>
auto panel_product() {
  return wide_entry<float, PanelProduct, const float*, const float*, std::int64_t, float*>();
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
