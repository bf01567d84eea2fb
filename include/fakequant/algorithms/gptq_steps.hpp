// The steps of GPTQ, once its arguments are checked: from moments to a factor, and from that to y.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include "fakequant/algorithms/input_moments.hpp"
#include "fakequant/kernels/feedback.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// The part of each element's group number that comes from the axes from `begin` to `end`, for each
/// place along those axes in row-major order.
template <class = void>
std::vector<std::int64_t> group_numbers(const Shape& shape, const Shape& block, int begin,
                                        int end) {
  const Shape strides = row_major_strides(count_blocks(shape, block));
  std::vector<std::int64_t> numbers{0};
  for (int axis = begin; axis < end; ++axis) {
    std::vector<std::int64_t> longer;
    for (const std::int64_t number : numbers) {
      for (std::int64_t i = 0; i < shape[axis]; ++i)
        longer.push_back(number + i / block[axis] * strides[axis]);
    }
    numbers.swap(longer);
  }
  return numbers;
}

template <class T>
class Gptq {
 public:
  template <class Settings>
  Gptq(const char* op, const InputMoments& moments, const Settings& settings,
       const Executor& executor)
      : executor_(executor),
        across_(divide_up(moments.columns(), kPanel)),
        squares_(moments.importance()),
        column_(static_cast<std::size_t>(across_ * kPanel)),
        spread_(column_.size(), 1),
        factor_(static_cast<std::size_t>(triangle_row(across_) * kSquare)) {
    const std::int64_t size = moments.columns();
    // The factor's last row is the first to be rounded.
    const auto first = column_.rend() - size;
    std::iota(first, column_.rend(), 0);
    const double* squares = squares_.data();
    if (settings.act_order) {
      std::stable_sort(first, column_.rend(),
                       [&](std::int64_t a, std::int64_t b) { return squares[a] > squares[b]; });
    }
    const D by_default = D(0.01) + D(2) / D(std::max<std::int64_t>(moments.tokens(), 1));
    const D largest =
        raise_diagonal(D(settings.shrinkage), D(settings.damping.value_or(by_default.value)));

    std::vector<double> inverse_roots;
    for (std::size_t i = 0; i < squares_.size(); ++i) {
      const D square(squares[column_[i]]);
      inverse_roots.push_back((D(1) / D(exact::square_root(square.value))).value);
      spread_[i] = One<float>(exact::square_root((square / largest).value)).value;
    }
    const auto correlation = [&, column = column_.data(), inverse = inverse_roots.data()](
                                 std::int64_t i, std::int64_t j) {
      const D moment(moments.moment(column[i], column[j]));
      return One<float>((moment * D(inverse[i]) * D(inverse[j])).value).value;
    };
    if (!cholesky({factor_.data(), across_}, size, correlation, executor))
      fail(op, {"the moments are not positive definite; raise the damping or the shrinkage"});
  }

  /// For each column.
  Span<const double> importance() const { return squares_; }

  void round(const Layout& w, const Shape& block, const QParams& q, const Layout& y) const {
    const std::vector<std::int64_t> of_row = group_numbers(w.shape, block, 0, 1);
    const std::vector<std::int64_t> of_column = group_numbers(w.shape, block, 1, w.shape.rank());
    MatrixParams params{LevelMap<float>(q.scheme(), q.tensor_scale()), q.scale().data(),
                        q.zero_point().data(), of_row.data(), of_column.data()};
    params.levels.saturate_at(std::min<double>(info(y.type).largest_finite, FLT_MAX));
    const FactoredMoments moments{
        {const_cast<float*>(factor_.data()), across_}, column_.data(), spread_.data()};
    round_with_feedback<T>(w, params, moments, y, executor_);
  }

 private:
  using D = One<double>;

  /// It returns the largest mean square. A dead input has no correlations, and so its column is
  /// rounded to the nearest level: other data may yet need it.
  D raise_diagonal(D shrinkage, D damping) {
    constexpr double kMostShare = 0x1p60;
    D mean(0);
    for (const double square : squares_) mean = mean + D(square) / D(squares_.size());
    mean = max(mean, D(0x1p-600));
    const D added = mean * clamp(damping, D(1 / kMostShare), D(kMostShare));
    D largest(0);
    for (double& square : squares_) {
      square = (D(square) * (D(1) + min(shrinkage, D(kMostShare))) + added).value;
      largest = max(largest, D(square));
    }
    return largest;
  }

  const Executor& executor_;
  std::int64_t across_;
  std::vector<double> squares_;
  std::vector<std::int64_t> column_;
  std::vector<float> spread_;
  std::vector<float> factor_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
