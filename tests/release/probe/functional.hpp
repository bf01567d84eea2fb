// The functional ops, on floats and on codes.
#pragma once

#include <fakequant/compat/pytorch.hpp>
#include <string>
#include <type_traits>
#include <vector>

#include "schemes.hpp"

namespace probe {

template <class Functional, class Array>
void float_functional(Digest& add, Functional functional, const Array& a, const Array& dy) {
  const auto b = fq::view(a.data() + 120, {40});
  Array da = zeros_like(a);
  Array db({40});
  fq::Context context;
  add(functional.add(a, b, context));
  functional.add_backward(dy, a, b, context, {da, db});
  add(da, db, functional.add_relu(a, b, context));
  functional.add_relu_backward(dy, a, b, context, {da, db});
  add(da, db, functional.mul(a, b, context));
  functional.mul_backward(dy, a, b, context, {da, db});
  add(da, db);

  const Array joined = functional.cat(std::vector<Array>{a, a}, 1, context);
  Array second = zeros_like(a);
  functional.cat_backward(joined, {a, a}, 1, context, {da, second});
  add(joined, da, second, functional.add_scalar(a, 0.3), functional.mul_scalar(a, -1.7));
  functional.add_scalar_backward(dy, da);
  functional.mul_scalar_backward(dy, -1.7, second);
  add(da, second);
}

/// Prints a line for each op of `make(sample)`, on operands that are quantized under `scheme`.
template <class Make>
void code_functional(const std::string& owner, const std::string& name, const fq::Scheme& scheme,
                     const Make& make) {
  for (const std::string op : {"add", "add_relu", "mul", "cat", "add_scalar", "mul_scalar"}) {
    on_samples(owner + "." + op + "/" + name, [&](Digest& add, const Sample& s, auto& x, auto& dy) {
      const auto a = fq::quantize(x, given_qparams(scheme, s.magnitude));
      const auto b = fq::quantize(dy, given_qparams(scheme, 1));
      const auto functional = make(given_qparams(scheme, s.magnitude * 0.4));
      if (op == "add") add(functional.add(a, b));
      if (op == "add_relu") add(functional.add_relu(a, b));
      if (op == "mul") add(functional.mul(a, b));
      if (op == "cat") add(functional.cat(std::vector{a, b}, 1));
      if (op == "add_scalar") add(functional.add_scalar(a, 0.3), functional.add_scalar(a, -9));
      if (op == "mul_scalar") add(functional.mul_scalar(a, 0.3), functional.mul_scalar(a, -9));
    });
  }
}

inline void functional_ops() {
  namespace torch = fq::compat::pytorch;
  on_samples("PlainFunctional/none/plain", [](Digest& add, const Sample&, auto& x, auto& dy) {
    float_functional(add, fq::PlainFunctional(), x, dy);
  });
  const Schemes all = all_schemes();
  for (const std::string name : {"int:qint8/per_tensor", "int:quint4/per_tensor",
                                 "float:e4m3fn/per_tensor", "codebook:nf4/per_tensor"}) {
    const fq::Scheme& scheme = all.at(name);
    on_samples("FloatFunctional/" + name, [&](Digest& add, const Sample&, auto& x, auto& dy) {
      float_functional(add, fq::FloatFunctional(fq::FakeQuantize<>(scheme)), x, dy);
    });
    code_functional("QFunctional", name, scheme,
                    [](const fq::QParams& output) { return fq::QFunctional(output); });
  }
  code_functional("pytorch.QFunctional", "int:quint8/plain", torch::scheme(fq::quint8),
                  [](const fq::QParams& output) {
                    return torch::QFunctional{output.scale()[0], 100};
                  });
}

}  // namespace probe
