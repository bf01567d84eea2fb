// The steps of GPTQ, once its arguments are checked: from moments to a factor, and from that to y.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "fakequant/algorithms/input_moments.hpp"
#include "fakequant/algorithms/search.hpp"
#include "fakequant/kernels/feedback.hpp"
#include "fakequant/kernels/group_reader.hpp"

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

/// The first column of each span, and then the number of columns. A span is the neighbours in a row
/// whose parameters are chosen together: a group or a nest, or else the whole row.
template <class = void>
std::vector<std::int64_t> spans_of(const Shape& shape, const Shape& group, const Scheme* searched) {
  const int last = shape.rank() - 1;
  const std::int64_t columns = shape.elements() / shape[0];
  if (searched == nullptr || group.elements() != group[last]) return {0, columns};
  const std::int64_t width = group[last] * (searched->nested ? searched->nested->groups : 1);
  std::vector<std::int64_t> firsts;
  for (std::int64_t run = 0; run < columns; run += shape[last]) {
    for (std::int64_t i = 0; i < shape[last]; i += width) firsts.push_back(run + i);
  }
  firsts.push_back(columns);
  return firsts;
}

template <class T>
class Gptq {
 public:
  template <class Settings>
  Gptq(const char* op, const InputMoments& moments, const Settings& settings, const Shape& shape,
       const Shape& block, const Scheme* searched, const Executor& executor)
      : op_(op),
        executor_(executor),
        block_(whole_group(shape, block)),
        across_(divide_up(moments.columns(), kPanel)),
        squares_(moments.importance()),
        spread_(squares_.size()),
        factor_(static_cast<std::size_t>(triangle_row(across_) * kSquare)) {
    const std::int64_t size = moments.columns();
    const double* squares = squares_.data();
    put_in_order(spans_of(shape, block_, searched), settings.act_order);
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
    for (std::int64_t i = 0; i < size; ++i) {
      const D pivot(factored().factor.square(i / kPanel, i / kPanel)[i % kPanel * (kPanel + 1)]);
      double& square = squares_[static_cast<std::size_t>(factored().column[i])];
      square = (D(square) * pivot * pivot).value;
    }
  }

  /// For each column, what its squared error costs once the later ones have made up for it.
  Span<const double> importance() const { return squares_; }

  /// Whether a row has several spans, and so is for `search_and_round`.
  bool has_spans() const { return spans_.size() > 1; }

  void round(const Layout& w, const QParams& q, const Layout& y) {
    const Groups groups(w.shape, block_);
    const MatrixParams params =
        groups.params(q.scheme(), q.tensor_scale(), q.scale().data(), q.zero_point().data(), y);
    round_with_feedback<T>(w, factored(), y, executor_, [&](auto& feedback, auto... /*rows*/) {
      feedback.round(0, static_cast<std::int64_t>(column_.size()), params);
    });
  }

  /// Searches for the parameters of each span when its turn comes, on the values that it has been
  /// moved to by then. It writes them over the plain ones.
  void search_and_round(const Layout& w, Scheme scheme, Fitted& fitted, const Layout& y) {
    const std::int64_t size = block_[block_.rank() - 1];
    scheme.granularity = per_group(-1, size);
    if (fits_tensor_scale(scheme)) {
      fitted.tensor_scale = std::clamp(fitted.tensor_scale, kLeastTensorScale, kMostTensorScale);
      scheme.tensor_scale = fitted.tensor_scale;
    }
    const Groups groups(w.shape, block_);
    const MatrixParams params =
        groups.params(scheme, fitted.tensor_scale, fitted.scale, fitted.zero_point, y);
    const auto round_rows = [&](auto& feedback, std::int64_t top, std::int64_t height) {
      std::vector<float> moved;
      QParams found;
      auto end = static_cast<std::int64_t>(column_.size());
      for (const auto& [first, width] : spans_) {
        moved.resize(static_cast<std::size_t>(height * width));
        feedback.look_ahead(end - width, end, first, moved.data());
        search_op<float>(op_, AnyView(view(moved.data(), {height, width})), scheme,
                         {view(squares_.data() + first, {width})}, found, {});
        const std::int64_t across = divide_up(width, size);
        for (std::int64_t r = 0; r < height; ++r) {
          const std::int64_t to = params.of_row[top + r] + params.of_column[first];
          std::copy_n(found.scale().data() + r * across, across, fitted.scale + to);
          std::copy_n(found.zero_point().data() + r * across, across, fitted.zero_point + to);
        }
        feedback.round(end - width, end, params);
        end -= width;
      }
    };
    round_with_feedback<T>(w, factored(), y, executor_, round_rows);
  }

 private:
  using D = One<double>;

  struct Columns {
    std::int64_t first;
    std::int64_t width;
  };

  struct Groups {
    std::vector<std::int64_t> of_row;
    std::vector<std::int64_t> of_column;

    Groups(const Shape& shape, const Shape& block)
        : of_row(group_numbers(shape, block, 0, 1)),
          of_column(group_numbers(shape, block, 1, shape.rank())) {}

    MatrixParams params(const Scheme& scheme, float tensor_scale, const float* scale,
                        const float* zero_point, const Layout& y) const {
      LevelMap<float> levels(scheme, tensor_scale);
      levels.saturate_at(std::min<double>(info(y.type).largest_finite, FLT_MAX));
      return {levels, scale, zero_point, of_row.data(), of_column.data()};
    }
  };

  FactoredMoments factored() { return {{factor_.data(), across_}, column_.data(), spread_.data()}; }

  /// Under act-order the spans go by the mean square of their inputs, and so do their columns.
  void put_in_order(const std::vector<std::int64_t>& firsts, bool act_order) {
    const double* squares = squares_.data();
    for (std::size_t i = 1; i < firsts.size(); ++i)
      spans_.push_back({firsts[i - 1], firsts[i] - firsts[i - 1]});
    const auto weight_of = [&](const Columns& span) {
      D sum(0);
      for (std::int64_t i = 0; i < span.width; ++i) sum = sum + D(squares[span.first + i]);
      return (sum / D(span.width)).value;
    };
    if (act_order) {
      std::stable_sort(spans_.begin(), spans_.end(),
                       [&](const auto& a, const auto& b) { return weight_of(a) > weight_of(b); });
    }
    for (const auto& [first, width] : spans_) {
      for (std::int64_t i = 0; i < width; ++i) column_.push_back(first + i);
      if (!act_order) continue;
      std::stable_sort(column_.end() - width, column_.end(),
                       [&](std::int64_t a, std::int64_t b) { return squares[a] > squares[b]; });
    }
    // The factor's last row is the first to be rounded.
    std::reverse(column_.begin(), column_.end());
  }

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

  const char* op_;
  const Executor& executor_;
  Shape block_;
  std::int64_t across_;
  std::vector<double> squares_;
  std::vector<Columns> spans_;  // in the order of rounding
  std::vector<std::int64_t> column_;
  std::vector<float> spread_;
  std::vector<float> factor_;
};

}  // namespace fakequant::detail::FAKEQUANT_ABI
