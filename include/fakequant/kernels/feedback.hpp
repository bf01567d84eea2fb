// GPTQ's loop: rounding the columns of a weight in turn, each moved by the errors of those before.
//
// With the moments written as H = S L L' S, where S is diagonal and L is lower triangular, the
// error of a row is the sum over j of (the sum over k >= j of e[k] S[k] L[k][j])^2, for e = w - y.
// So going from the last column to the first, each y[j] can make one term as small as its levels
// allow. This gives the codes of the paper's form, and needs no inverse.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fakequant/formulas/feedback.hpp"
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
  alignas(64) float values[kSquare];  // w, and then what it became
  float scale[kSquare];
  float zero_point[kSquare];
  int begin;  // of the columns to do
  int end;
};

/// Moves and rounds some columns of a square, and writes their errors times S. With no `levels` it
/// only moves them. `sums` has the terms of the columns that are done.
struct FeedbackLoop {
  template <class Isa>
  FAKEQUANT_FORMULA static void run(const LevelMap<float>* levels, const float* diagonal,
                                    const float* spread, FeedbackSquare* square, float* sums,
                                    float* errors) noexcept {
    using V = typename Isa::template Lanes<float, 8>;
    using F = One<float>;
    for (int j = square->end - 1; j >= square->begin; --j) {
      const int row = j * kPanel;
      const V inverse((F(1) / (F(spread[j]) * F(diagonal[row + j]))).value);
      for (int at = row; at < row + kPanel; at += V::kWidth) {
        const V w = V::load(square->values + at);
        V y = moved_weight(w, V::load(sums + at), inverse);
        if (levels != nullptr) {
          const Group<V> group{V::load(square->scale + at), V::load(square->zero_point + at)};
          y = level_of<General>(*levels, y, group, GivenNoise<V>()).value();
        }
        y.store(square->values + at);
        ((w - y) * V(spread[j])).store(errors + at);
      }
      PanelProduct::add_row<Isa>(diagonal + row, errors + row, 0, j, sums);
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

/// The state of the loop for up to 48 rows. A place is a row of the factor, and so names a column.
/// Each call takes the places from `begin` to `end`, which must be the last ones that are not done.
/// It is a template so that only the files that call GPTQ compile the kernels.
template <class Loop = FeedbackLoop>
class Feedback {
 public:
  Feedback(const FactoredMoments& moments, std::int64_t columns, Arena& arena)
      : moments_(moments),
        columns_(columns),
        rows_(arena.borrow<float>(kPanel * columns)),
        errors_(arena.borrow<float>(moments.factor.across * kSquare)),
        sums_(arena.borrow<float>(moments.factor.across * kSquare)),
        saved_sums_(arena.borrow<float>(moments.factor.across * kSquare)),
        added_(arena.borrow<std::int64_t>(moments.factor.across)) {}

  /// It is for the caller to fill with w after `start`, and holds y in the end.
  float* row(std::int64_t r) const { return rows_ + r * columns_; }

  void start(std::int64_t top, std::int64_t height) {
    top_ = top;
    height_ = height;
    std::fill_n(sums_, moments_.factor.across * kSquare, 0.0F);
    std::fill_n(added_, moments_.factor.across, columns_);
  }

  void round(std::int64_t begin, std::int64_t end, const MatrixParams& params) {
    sweep(begin, end, &params, rows_, columns_);
  }

  /// Writes where these columns would move to if none of them were rounded. They are neighbours in
  /// the weight from `first_column` on, and `moved` is a row-major matrix of just them.
  void look_ahead(std::int64_t begin, std::int64_t end, std::int64_t first_column, float* moved) {
    const std::int64_t first = begin / kPanel;
    const std::int64_t count = divide_up(end, kPanel) - first;
    for (std::int64_t along = first; along < first + count; ++along) catch_up(along, end);
    std::copy_n(sums_ + first * kSquare, count * kSquare, saved_sums_);
    sweep(begin, end, nullptr, moved, end - begin, first_column);
    std::copy_n(saved_sums_, count * kSquare, sums_ + first * kSquare);
    std::fill_n(added_ + first, count, end);
  }

 private:
  /// Adds the terms of the places from `done` on to the sums of a square. It has those of its own.
  void catch_up(std::int64_t along, std::int64_t done) {
    for (std::int64_t at = std::max(done, (along + 1) * kPanel); at < added_[along];) {
      const std::int64_t depth = std::min(kPanel - at % kPanel, added_[along] - at);
      product_(moments_.factor.square(at / kPanel, along) + at % kPanel * kPanel,
               errors_ + at * kPanel, depth, sums_ + along * kSquare);
      at += depth;
    }
    added_[along] = done;
  }

  void sweep(std::int64_t begin, std::int64_t end, const MatrixParams* params, float* to,
             std::int64_t stride, std::int64_t first_column = 0) {
    for (std::int64_t along = (end - 1) / kPanel; along >= begin / kPanel; --along) {
      const std::int64_t corner = along * kPanel;
      const std::int64_t* column = moments_.column + corner;
      square_.begin = static_cast<int>(std::max<std::int64_t>(begin - corner, 0));
      square_.end = static_cast<int>(std::min<std::int64_t>(end - corner, kPanel));
      catch_up(along, corner + square_.end);
      gather(column, params);
      loop_(params != nullptr ? &params->levels : nullptr, moments_.factor.square(along, along),
            moments_.spread + corner, &square_, sums_ + along * kSquare, errors_ + along * kSquare);
      for (std::int64_t r = 0; r < height_; ++r) {
        for (std::int64_t j = square_.begin; j < square_.end; ++j)
          to[r * stride + column[j] - first_column] = square_.values[j * kPanel + r];
      }
    }
  }

  /// Lanes past the last row repeat it.
  void gather(const std::int64_t* column, const MatrixParams* params) {
    for (std::int64_t lane = 0; lane < kPanel; ++lane) {
      const std::int64_t r = std::min(lane, height_ - 1);
      for (std::int64_t j = square_.begin; j < square_.end; ++j) {
        square_.values[j * kPanel + lane] = row(r)[column[j]];
        if (params == nullptr) continue;
        const std::int64_t group = params->of_row[top_ + r] + params->of_column[column[j]];
        square_.scale[j * kPanel + lane] = params->scale[group];
        square_.zero_point[j * kPanel + lane] = params->zero_point[group];
      }
    }
  }

  FeedbackSquare square_;
  Entry<const float*, const float*, std::int64_t, float*> product_ = panel_product<Loop>();
  Entry<const LevelMap<float>*, const float*, const float*, FeedbackSquare*, float*, float*> loop_ =
      wide_entry<float, Loop, const LevelMap<float>*, const float*, const float*, FeedbackSquare*,
                 float*, float*>();
  const FactoredMoments& moments_;
  std::int64_t columns_;
  std::int64_t top_ = 0;
  std::int64_t height_ = 0;
  float* rows_;
  float* errors_;
  float* sums_;
  float* saved_sums_;
  std::int64_t* added_;  // for each square, the place from which its sums have all terms
};

/// Has `round(feedback, top, height)` do each 48 rows. The first axis of w and of y is the rows,
/// and all the others are the columns.
template <class T, class Round>
void round_with_feedback(const Layout& w, const FactoredMoments& moments, const Layout& y,
                         const Executor& executor, const Round& round) {
  const std::int64_t rows = w.shape[0];
  const std::int64_t columns = w.size() / rows;
  const auto round_rows = [&](std::int64_t begin, std::int64_t end) {
    Arena arena;
    Feedback<> feedback(moments, columns, arena);
    T* wide = arena.borrow<T>(columns);
    Operand<T> input;
    Operand<T> output;
    input.open(w, index_order(w.shape.rank()), columns);
    output.open(y, index_order(w.shape.rank()), columns);
    for (std::int64_t top = begin * kPanel; top < std::min(rows, end * kPanel); top += kPanel) {
      const std::int64_t height = std::min<std::int64_t>(kPanel, rows - top);
      feedback.start(top, height);
      input.continue_to((top + height) * columns);
      output.continue_to((top + height) * columns);
      for (std::int64_t r = 0; r < height; ++r) {
        const T* from = input.read((top + r) * columns, columns, arena);
        std::transform(from, from + columns, feedback.row(r), [](T x) { return range_end(x); });
      }
      round(feedback, top, height);
      for (std::int64_t r = 0; r < height; ++r) {
        std::transform(feedback.row(r), feedback.row(r) + columns, wide,
                       [](float x) { return One<T>(x).value; });
        output.store(wide, (top + r) * columns, columns, {}, arena);
      }
    }
  };
  run_tasks(executor, divide_up(rows, kPanel), Task(round_rows));
}

template <class T>
void round_given_span(const ColumnSpan& span, const LevelMap<T>& levels, const Executor& executor) {
  Arena arena;
  const std::int64_t across = divide_up(span.width, kPanel);
  const SquareTriangle factor{arena.borrow<float>(triangle_row(across) * kSquare), across};
  auto* of_column = arena.borrow<std::int64_t>(span.width);
  auto* of_row = arena.borrow<std::int64_t>(span.rows);
  auto* spread = arena.borrow<float>(span.width);
  std::fill_n(factor.values, triangle_row(across) * kSquare, 0.0F);
  for (std::int64_t i = 0; i < span.width; ++i) {
    of_column[i] = i / (span.width / span.groups);
    spread[i] = 1;
    for (std::int64_t j = 0; j <= i; j += kPanel) {
      std::copy_n(span.factor + i * span.width + j, std::min<std::int64_t>(kPanel, i + 1 - j),
                  factor.square(i / kPanel, j / kPanel) + i % kPanel * kPanel);
    }
  }
  for (std::int64_t r = 0; r < span.rows; ++r) of_row[r] = r * span.groups;
  const MatrixParams params{levels, span.scale, span.zero_point, of_row, of_column};
  round_with_feedback<T>(
      Layout(view(span.w, {span.rows, span.width})), {factor, span.column, spread},
      Layout(view(span.y, {span.rows, span.width})), executor,
      [&](auto& feedback, auto... /*rows*/) { feedback.round(0, span.width, params); });
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
