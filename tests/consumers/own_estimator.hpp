// An estimator of a user's own, which files with different flags each build for themselves.
#pragma once

#include <fakequant/extending.hpp>
#include <vector>

struct StepParams {
  fakequant::Scheme scheme;
  fakequant::AnyView scale;
};

/// It passes half of dy, and gives the scale the sum of dy * y / s.
template <class T>
struct StepBackward : fakequant::experimental::LevelFormula<T> {
  using fakequant::experimental::LevelFormula<T>::LevelFormula;
  enum Input { kX, kDy, kInputs };
  enum Output { kDx, kOutputs };
  enum Sum { kOfScale, kSums };

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    io.output(kDx, io.input(kDy) * typename Io::V(0.5));
    io.add(kOfScale, io.input(kDy) * this->level(io).steps());
  }
};

template <>
struct fakequant::experimental::Estimator<StepParams> : EstimatorBase {
  enum { kScale, kRaws };
  static constexpr Names kNames{"step", "step_backward", "StepQuantizer"};
  static constexpr Learned kLearned[] = {{"scale"}};

  Estimator(const Scheme& /*scheme*/, const StepParams& /*params*/) {}

  template <class S>
  static auto fields(S& s) {
    return std::array{&s.scale};
  }
  template <class V>
  FAKEQUANT_FORMULA Group<V> group(const V* raw) const noexcept {
    return {max(raw[kScale], V(0.125)), V(0)};
  }
  template <class T>
  static auto formula(const LevelMap<T>& levels) {
    return StepBackward<T>(levels);
  }
  FAKEQUANT_FORMULA static Number gradient(int /*k*/, const GroupSums& at) { return at.sums[0]; }
  static double first_value(int /*k*/, const Start& /*start*/) { return 0.5; }
};

using StepQuantizer = fakequant::experimental::LearnedQuantizer<StepParams>;
