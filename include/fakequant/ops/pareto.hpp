// ParetoQ (Liu et al., 2025): learned ranges for weights of 1, 1.58 and 2 bits.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <vector>

#include "fakequant/ops/learned.hpp"

namespace fakequant {

/// The scheme's format chooses the levels, in units of alpha: `Codebook{-1, 1}` has those two,
/// `IntFormat{-1, 1}` has 0 and +-2/3, and `qint2` has +-1/4 and +-3/4, for which it gets offsets.
struct ParetoParams {
  Scheme scheme;
  AnyView alpha;  ///< the one in use is at least 1e-5
};

struct ParetoGradientBuffers {
  Gradient x = {}, alpha = {};
};

template <class Tensor>
struct ParetoGradients {
  Tensor x;
  std::vector<detail::ComputeOf<Tensor>> alpha;
};

namespace detail::FAKEQUANT_ABI {

/// All but `levels` are in units of alpha.
struct ParetoRow {
  int levels;
  double step;
  double offset;
  double passes_to;      // the largest |x| that has a gradient
  double clipped_slope;  // |dy / d alpha| beyond that
};

inline constexpr ParetoRow kParetoRows[] = {
    {2, 1, 0, 1, 1}, {3, 2.0 / 3, 0, 0.99, 1}, {4, 0.5, 0.25, 0.99, 0.75}};
inline constexpr float kLeastAlpha = 1e-5F;

/// Null for any other format.
inline const ParetoRow* pareto_row(const Format& format) {
  const Span<const float> book = format.codebook_levels();
  if (book.size() == 2 && book[0] == -1 && book[1] == 1) return &kParetoRows[0];
  if (format == IntFormat{-1, 1}) return &kParetoRows[1];
  return format == qint2 ? &kParetoRows[2] : nullptr;
}

template <class T>
struct ParetoBackward : LevelFormula<T> {
  enum Input { kX, kDy, kInputs };
  enum Param { kScale, kZeroPoint, kAlpha, kParams };
  enum Output { kDx, kOutputs };
  enum Sum { kAlphaGradient, kSums };
  static constexpr int kStagedWidth = 16;

  bool is_binary;
  T step;
  T offset;
  T passes_to;
  T clipped_slope;

  ParetoBackward(const LevelMap<T>& map, const ParetoRow& row)
      : LevelFormula<T>(map),
        is_binary(row.levels == 2),
        step(One<T>(row.step).value),
        offset(One<T>(row.offset).value),
        passes_to(One<T>(row.passes_to).value),
        clipped_slope(One<T>(row.clipped_slope).value) {}

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    using V = typename Io::V;
    const auto at = this->level(io);
    const V u = at.x / max(io.param(kAlpha), V(kLeastAlpha));
    const auto inside = magnitude(u) <= V(passes_to);
    const V level = at.steps() * V(step) + V(offset);
    const V slope =
        is_binary ? level : select(inside, level - u, with_sign_of(V(clipped_slope), u));
    const V dy = io.input(kDy);
    io.output(kDx, keep(inside, dy));
    io.add(kAlphaGradient, keep(at.x == at.x, dy * slope));  // NOLINT(misc-redundant-expression)
  }
};

}  // namespace detail::FAKEQUANT_ABI

template <>
struct experimental::Estimator<ParetoParams> : detail::EstimatorBase {
  enum { kAlpha, kRaws };
  static constexpr Names kNames{"pareto", "pareto_backward", "ParetoQuantizer"};
  static constexpr Learned kLearned[] = {{"alpha", Learned::kAlways, "alphas", "alpha gradients"}};
  static constexpr bool kStartsFromFit = false;

  detail::ParetoRow row;
  float least_scale;

  Estimator(const Scheme& scheme, const ParetoParams& /*params*/)
      : row(*detail::pareto_row(scheme.format)), least_scale(detail::least_scale(scheme)) {}

  template <class S>
  static auto fields(S& s) {
    return std::array{&s.alpha};
  }

  static Scheme scheme(const char* op, const ParetoParams& params) {
    Scheme scheme = detail::check_learnable(op, params.scheme, true);
    const detail::ParetoRow* row = detail::pareto_row(scheme.format);
    if (row == nullptr || scheme.nested || detail::has_zero_point(scheme) ||
        (detail::has_offset(scheme) && row->offset == 0)) {
      detail::fail(op, {"it takes a symmetric scheme of codebook[2]{-1,1}, int[-1,1] or int2, with "
                        "no nested scales, got '",
                        scheme, "'; from 3 bits on, ParetoQ is lsq"});
    }
    if (row->offset != 0) scheme.symmetry = Symmetry::offset;
    return detail::check_scheme(op, scheme);
  }

  static double gradient_scale(const char* /*op*/, const ParetoParams& /*params*/,
                               const Shape& whole, const Shape& /*block*/) {
    const Number elements(std::max<std::int64_t>(whole.elements(), 1));
    return (Number(1) / Number(detail::exact::square_root(elements.value))).value;
  }

  template <class V, class F = detail::One<typename V::Element>>
  FAKEQUANT_FORMULA detail::Group<V> group(const V* raw) const noexcept {
    const V alpha = max(raw[kAlpha], V(detail::kLeastAlpha));
    return {max(alpha * V(F(row.step).value), V(least_scale)), alpha * V(F(row.offset).value)};
  }

  template <class T>
  auto formula(const detail::LevelMap<T>& levels) const {
    return detail::ParetoBackward<T>(levels, row);
  }

  FAKEQUANT_FORMULA static Number gradient(int /*k*/, const GroupSums& at) {
    return at.sums[0] * at.gradient_scale;
  }

  double first_value(int /*k*/, const Start& start) const {
    const double size = row.levels == 2 ? start.mean_magnitude : start.abs_max;
    const Number of_scale = magnitude(Number(start.scale)) / Number(row.step);
    return size > 0 ? size : min(of_scale, Number(FLT_MAX)).value;
  }
};

FAKEQUANT_ESTIMATOR_OP(pareto, Pareto);
FAKEQUANT_PREBUILT_ESTIMATOR(ParetoParams);

/// Writes each group's first alpha: its mean magnitude at 1 bit, and else its largest.
template <class X>
FAKEQUANT_TAGGED void pareto_initialize(const X& x, const Scheme& scheme, const AnyOutput& alpha,
                                        const Options& options = {}) {
  constexpr const char* kOp = "pareto_initialize";
  const Scheme own = experimental::Estimator<ParetoParams>::scheme(kOp, {scheme, {}});
  detail::initialize<ParetoParams>(kOp, x, own, options, alpha);
}

}  // namespace fakequant
