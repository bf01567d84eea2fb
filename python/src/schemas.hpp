// What the ops of device_ops.hpp take and return.
#pragma once

#include <string>

namespace fakequant_torch {

/// Declares an op and its backward, which takes dy and then the same arguments.
template <class Library>
void declare(Library& m, const std::string& name, const std::string& arguments,
             const char* gradients) {
  const std::string rest = arguments + ", Tensor? seed=None) -> ";
  m.def((name + "(Tensor x, " + rest + "Tensor").c_str());
  m.def((name + "_backward(Tensor dy, Tensor x, " + rest + gradients).c_str());
}

template <class Library>
void declare_device_ops(Library& m) {
  declare(m, "fake_quant", "Tensor scale, Tensor? zero_point, int[] scheme", "Tensor");
  declare(m, "dynamic_fake_quant", "int[] scheme", "Tensor");
  declare(m, "lsq", "Tensor scale, Tensor? zero_point, int[] scheme, float? gradient_scale",
          "(Tensor, Tensor, Tensor)");
  declare(m, "dsq", "Tensor alpha, Tensor upper, Tensor? lower, int[] scheme",
          "(Tensor, Tensor, Tensor, Tensor)");
  declare(m, "tqt", "Tensor log2_threshold, int[] scheme", "(Tensor, Tensor)");
  declare(m, "pact", "Tensor upper, Tensor? lower, int[] scheme", "(Tensor, Tensor, Tensor)");
  declare(m, "pareto", "Tensor alpha, int[] scheme", "(Tensor, Tensor)");
  declare(m, "learned_round",
          "Tensor v, Tensor scale, Tensor? zero_point, int[] scheme, int method",
          "(Tensor, Tensor, Tensor, Tensor)");
  m.def("_fake_quant_with_mask(Tensor x, int[] scheme, Tensor? seed=None) -> (Tensor, Tensor)");
  m.def("_apply_mask(Tensor dy, Tensor mask) -> Tensor");
  m.def("_identity_ste_fake_quant(Tensor x, int[] scheme, Tensor? seed=None) -> Tensor");
  m.def(
      "_ada_round_initialize(Tensor x, Tensor scale, Tensor? zero_point, int[] scheme) -> Tensor");
  m.def("ada_round_penalty(Tensor v, float beta) -> (Tensor, Tensor)");
  m.def("hadamard(Tensor x, Tensor? signs, int size, int axis, bool inverse) -> Tensor");
  m.def("dynamic_qparams(Tensor x, int[] scheme) -> (Tensor, Tensor)");
  m.def("_tensor_scale(Tensor x, int[] scheme) -> Tensor");
  m.def("_stored(Tensor scale, Tensor? shift, int[] scheme) -> (Tensor, Tensor)");
  m.def(
      "_round_span(Tensor w, Tensor column, Tensor factor, Tensor? importance, Tensor(a!) scale, "
      "Tensor(b!) "
      "zero_point, int[] scheme) -> Tensor");
  m.def("_ranges(Tensor x, int[] scheme) -> Tensor");
  m.def(
      "_average_ranges(Tensor(a!) held, Tensor? step, int[] scheme, float decay) -> (Tensor, "
      "Tensor)");
}

}  // namespace fakequant_torch
