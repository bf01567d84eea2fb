// Parameterized clipping activation (Choi et al., 2018).
#pragma once

#include "fakequant/ops/clip_range.hpp"

namespace fakequant {

/// See clip_range.hpp. A symmetric integer format loses its unpaired lowest level, so that the
/// forward clips where the gradient does.
struct PactParams {
  Scheme scheme;
  AnyView lower;  ///< may be `{}`
  AnyView upper;
};

struct PactGradientBuffers {
  Gradient x = {}, lower = {}, upper = {};
};

template <class Tensor>
struct PactGradients {
  Tensor x;
  std::vector<detail::ComputeOf<Tensor>> lower, upper;
};

namespace detail::FAKEQUANT_ABI {

/// dx = dy within the range, ends included. Each end gets the dy of the values beyond it.
struct PactBackward : Formula {
  enum Input { kX, kDy, kInputs };
  enum Param { kUpper, kLower, kParams };
  enum Output { kDx, kOutputs };
  enum Sum { kBelow, kAbove, kSums };
  static constexpr int kStagedWidth = 16;
  bool mirrored;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto x = io.input(kX);
    const auto dy = io.input(kDy);
    const auto [lower, upper] = clip_ends(io.param(kLower), io.param(kUpper), mirrored);
    io.output(kDx, keep(within(x, lower, upper), dy));
    io.add(kBelow, keep(x < lower, dy));
    io.add(kAbove, keep(x > upper, dy));
  }
};

}  // namespace detail::FAKEQUANT_ABI

template <>
struct experimental::Estimator<PactParams> : detail::ClipRange<> {
  using ClipRange::ClipRange;
  static constexpr Names kNames{"pact", "pact_backward", "PactQuantizer"};
  static constexpr Learned kLearned[] = {detail::kUpperEnds, detail::kLowerEnds};

  template <class S>
  static auto fields(S& s) {
    return std::array{&s.upper, &s.lower};
  }

  static Scheme scheme(const char* op, const PactParams& params) {
    Scheme scheme = detail::check_clip_range(op, params.scheme, params.lower);
    if (scheme.symmetry == Symmetry::symmetric && scheme.scale_rule == ScaleRule::fit &&
        scheme.format.kind() == FormatKind::integer) {
      const auto [qmin, qmax] = scheme.format.codes();
      const std::int64_t middle = detail::default_zero_point(scheme);
      const std::int64_t reach = std::min(middle - qmin, qmax - middle);
      scheme.format = IntFormat{middle - reach, middle + reach};
    }
    return scheme;
  }

  template <class Levels>
  detail::PactBackward formula(const Levels& /*levels*/) const {
    return {{}, mirrored};
  }

  FAKEQUANT_FORMULA Number gradient(int k, const GroupSums& at) const {
    const auto below = at.sums[detail::PactBackward::kBelow];
    if (k == kLower) return below;
    return at.sums[detail::PactBackward::kAbove] - (mirrored ? below : Number(0));
  }
};

FAKEQUANT_ESTIMATOR_OP(pact, Pact);
FAKEQUANT_PREBUILT_ESTIMATOR(PactParams);

}  // namespace fakequant
