// One problem for the CUDA ops, and the checks of each op on it against the CPU's.
#pragma once

#include <string>

#include "cuda/device.hpp"
#include "support/harness.hpp"

namespace fakequant::test::on_device {

/// A result twice over: for the device to write, and for the CPU.
struct Pair {
  Buffer got;
  Buffer want = got;

  Verdict same() const { return same_bits(values_of(got), values_of(want)); }
};

inline Buffer filled(Buffer buffer, const Values& values) {
  buffer.assign(values);
  return buffer;
}

inline Buffer filled(Type type, const Values& values) {
  return filled(dense_buffer(type, {values.size()}), values);
}

struct Trial {
  Dice& dice;
  Scheme scheme;
  Buffer x;
  Buffer dy;
  bool is_tidy;  // whether the other tensors lie as x does, and have its type
  Options options = {};

  /// A tensor of x's shape that holds whole numbers.
  Buffer like_x(Type type) const;
  Buffer like_x() const { return like_x(is_tidy ? x.type() : companion_type(dice, x.type())); }

  /// An array that fits the grid. Unless the trial is tidy, it has any strides.
  Buffer group_array(Type type, const Values& values) const;
  Pair group_output(Type type = Type::float32) const;

  std::string label() const;
};

/// x has ties, zeros of either sign, and, if it is `wild`, subnormals and values that are not
/// finite.
Trial make_trial(Dice& dice, const Scheme& scheme, const Buffer& layout, bool is_tidy,
                 bool wild = true);

/// The forward, the mask, the backwards and the codes, under these parameters.
void check_given(Trial& trial, const QParams& q);

/// The dynamic ops, the ranges, and `check_given` under parameters that clip.
void check_dynamic(Trial& trial);

/// Each estimator that takes the scheme, and learned rounding.
void check_learned(Trial& trial);

}  // namespace fakequant::test::on_device
