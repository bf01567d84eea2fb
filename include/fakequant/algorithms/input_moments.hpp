// The second moments of a layer's inputs, which say what an error in its weight costs.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "fakequant/ops/op.hpp"
#include "fakequant/scheme/state.hpp"

#if defined(FAKEQUANT_KERNELS)
#include "fakequant/kernels/moments.hpp"
#endif

namespace fakequant {
namespace detail {
namespace FAKEQUANT_ABI {

template <class T>
void add_moments(const Layout& x, std::int64_t columns, float abs_max, const Executor& executor,
                 double* sums);

}  // namespace FAKEQUANT_ABI

/// Changes nothing if it fails.
template <class T>
FAKEQUANT_BOUNDARY void moments_op(const char* op, const Layout& x, std::int64_t columns,
                                   std::vector<double>& sums, const Options& options) {
  Call<T> call(op, x, per_tensor(), options, "the inputs");
  if (x.shape.rank() == 0 || x.shape[x.shape.rank() - 1] != columns)
    fail(op, {"the last axis of the inputs must have ", columns, " elements, got ", x.shape});
  if (call.empty()) return;
  const Ranges<T> ends = call.ranges();
  if (ends.non_finite > 0)
    fail(op, {"the inputs must be finite, but ", ends.non_finite, " are NaN or infinite"});
  const T abs_max = std::max(std::abs(*ends.least), std::abs(*ends.most));
  if (abs_max > FLT_MAX) fail(op, {"the inputs must be within the range of float, got ", abs_max});
  std::vector<double> added = sums;
  add_moments<T>(x, columns, range_end(abs_max), options.executor, added.data());
  sums.swap(added);
}
FAKEQUANT_PREBUILT_OP(moments_op);

}  // namespace detail

/// The mean product of each two inputs of a layer, over all the tokens that it has been given. It
/// takes 4 bytes for each element of a square matrix of its columns.
class InputMoments {
 public:
  static constexpr std::int64_t max_columns = 65536;

  FAKEQUANT_LAZY explicit InputMoments(std::int64_t columns) : columns_(columns) {
    if (columns < 1 || columns > max_columns)
      detail::fail(kName, {"a layer has from 1 to ", max_columns, " inputs, got ", columns});
    sums_.resize(index(columns, 0));
  }

  /// The last axis is the layer's inputs, and all others count tokens. It refuses a tensor that is
  /// not finite, and keeps what it had.
  template <class X>
  FAKEQUANT_TAGGED void accumulate(const X& inputs, const Options& options = {}) {
    const AnyView x(inputs);
    detail::moments_op<detail::RealOf<X>>(kName, x, columns_, sums_, options);
    tokens_ += x.layout().size() / columns_;
  }

  FAKEQUANT_LAZY void merge(const InputMoments& other) {
    const detail::StandardFloats floats;
    if (other.columns_ != columns_)
      detail::fail(kName, {"cannot merge ", other.columns_, " columns into ", columns_});
    if (other.tokens_ > kMostTokens - tokens_) detail::fail(kName, {"too many tokens to merge"});
    for (std::size_t i = 0; i < sums_.size(); ++i)
      sums_[i] = detail::exact::add(sums_[i], other.sums_[i]);
    tokens_ += other.tokens_;
  }

  void reset() {
    std::fill(sums_.begin(), sums_.end(), 0.0);
    tokens_ = 0;
  }

  std::int64_t columns() const { return columns_; }
  std::int64_t tokens() const { return tokens_; }

  /// The mean of input i times input j, or 0 before any token.
  FAKEQUANT_LAZY double moment(std::int64_t i, std::int64_t j) const {
    if (std::min(i, j) < 0 || std::max(i, j) >= columns_)
      detail::fail(kName, {"it has ", columns_, " columns, and so no moment of ", i, " and ", j});
    const double sum = sums_[index(std::max(i, j), std::min(i, j))];
    return detail::exact::divide(sum, static_cast<double>(std::max<std::int64_t>(tokens_, 1)));
  }

  /// The mean square of each input, as `SearchSettings` takes it.
  FAKEQUANT_LAZY std::vector<double> importance() const {
    const detail::StandardFloats floats;
    std::vector<double> squares;
    for (std::int64_t i = 0; i < columns_; ++i) squares.push_back(moment(i, i));
    return squares;
  }

  FAKEQUANT_LAZY State state() const {
    State state = detail::state_of(kName);
    state["tokens"] = std::vector<std::int64_t>{tokens_};
    state["sums"] = sums_;
    return state;
  }

  /// Changes nothing if it fails.
  FAKEQUANT_LAZY void load_state(const State& state) {
    detail::check_state_of(kName, state, kName);
    const std::int64_t tokens = detail::state_array<std::int64_t>(kName, state, "tokens", 1)[0];
    const auto& sums = detail::state_array<double>(kName, state, "sums", sums_.size());
    if (tokens < 0 || tokens > kMostTokens)
      detail::fail(kName, {"the state has ", tokens, " tokens"});
    for (const double sum : sums) {
      // Inputs that are floats reach no further, and merging such sums cannot overflow.
      if (!detail::is_finite(sum) || std::abs(sum) > static_cast<double>(tokens) * 0x1p257)
        detail::fail(kName,
                     {"the moments must be finite sums over ", tokens, " tokens, got ", sum});
    }
    for (std::int64_t i = 0; i < columns_; ++i)
      detail::check_not_negative(kName, "each sum of squares", sums[index(i, i)]);
    std::copy(sums.begin(), sums.end(), sums_.begin());
    tokens_ = tokens;
  }

 private:
  static constexpr const char* kName = "InputMoments";
  static constexpr std::int64_t kMostTokens = std::int64_t{1} << 62;

  static std::size_t index(std::int64_t i, std::int64_t j) {
    return static_cast<std::size_t>(detail::triangle_row(i) + j);
  }

  std::int64_t columns_;
  std::int64_t tokens_ = 0;
  std::vector<double> sums_;  // the lower triangle, row by row
};

}  // namespace fakequant
