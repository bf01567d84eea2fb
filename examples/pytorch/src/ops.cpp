// fakequant's ops as PyTorch custom ops for the CPU, on LibTorch's stable ABI.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cstdint>
#include <fakequant/fakequant.hpp>
#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

namespace {

namespace fq = fakequant;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Integers = std::vector<std::int64_t>;

/// Reads what Scheme.encode() in scheme.py writes. The library checks the settings.
fq::Scheme decode(const Integers& code) {
  enum { kFormat, kFirst, kSecond, kSpecials, kSymmetry, kRule, kRounding, kOrder, kKind, kAxis };
  STD_TORCH_CHECK(code.size() > kAxis, "fakequant: the scheme must come from Scheme.encode()");
  fq::Scheme scheme;
  if (static_cast<fq::FormatKind>(code[kFormat]) == fq::FormatKind::integer) {
    scheme.format = fq::IntFormat{code[kFirst], code[kSecond]};
  } else {
    scheme.format = fq::FloatFormat{static_cast<int>(code[kFirst]), static_cast<int>(code[kSecond]),
                                    static_cast<fq::FloatSpecials>(code[kSpecials])};
  }
  scheme.symmetry = static_cast<fq::Symmetry>(code[kSymmetry]);
  scheme.scale_rule = static_cast<fq::ScaleRule>(code[kRule]);
  scheme.rounding = static_cast<fq::Rounding>(code[kRounding]);
  scheme.convention = static_cast<fq::Convention>(code[kOrder]);
  scheme.granularity = {static_cast<fq::GranularityKind>(code[kKind]),
                        static_cast<int>(code[kAxis]),
                        Integers(code.begin() + kAxis + 1, code.end())};
  return scheme;
}

fq::Options on_aten_threads() {
  fq::Options options;
  options.executor = [](std::int64_t count, fq::Task task) {
    torch::stable::parallel_for(0, count, /*grain_size=*/1, task);
  };
  return options;
}

/// The tensor's own memory, whatever its strides. Reading leaves a copy-on-write tensor shared.
template <class T>
fq::View<T> view(const Tensor& tensor) {
  if constexpr (std::is_const_v<T>) {
    return fq::view(static_cast<T*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides());
  } else {
    return fq::view(static_cast<T*>(tensor.mutable_data_ptr()), tensor.sizes(), tensor.strides());
  }
}

/// Calls `body` with a zero of the tensor's element type.
template <class Body>
auto with_element(const Tensor& tensor, Body body) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::BFloat16) return body(Eigen::bfloat16(0));
  if (type == ScalarType::Half) return body(Eigen::half(0));
  STD_TORCH_CHECK(type == ScalarType::Float,
                  "fakequant: tensors must be float32, bfloat16 or float16, got ", type);
  return body(0.0F);
}

/// A parameter or a gradient to read. Zero points may be integers, or be left out.
fq::AnyView input(const OptionalTensor& tensor) {
  if (!tensor) return {};
  if (tensor->scalar_type() == ScalarType::Int) return view<const std::int32_t>(*tensor);
  if (tensor->scalar_type() == ScalarType::Long) return view<const std::int64_t>(*tensor);
  return with_element(*tensor,
                      [&](auto zero) { return fq::AnyView(view<const decltype(zero)>(*tensor)); });
}

/// Returns a tensor with the type and layout of x, filled by `kernel(x, result, options)`.
template <class Kernel>
Tensor map(const Tensor& x, Kernel kernel) {
  Tensor result = torch::stable::empty_like(x);
  with_element(x, [&](auto zero) {
    using T = decltype(zero);
    kernel(view<const T>(x), view<T>(result), on_aten_threads());
  });
  return result;
}

Tensor floats(const Tensor& neighbour, const fq::Shape& shape) {
  return torch::stable::new_empty(neighbour, {shape.begin(), shape.end()}, ScalarType::Float);
}

/// Room for a parameter's gradient: empty, if the parameter was left out.
Tensor gradient_of(const OptionalTensor& parameter, const Tensor& x) {
  return floats(x, parameter ? fq::Shape(parameter->sizes()) : fq::Shape{0});
}

Tensor fake_quant(const Tensor& x, const Tensor& scale, const OptionalTensor& zero_point,
                  const Integers& scheme) {
  const fq::QParamsView q{decode(scheme), input(scale), input(zero_point)};
  return map(x, [&](auto in, auto y, const auto& options) { fq::fake_quant(in, q, y, options); });
}

Tensor fake_quant_backward(const Tensor& dy, const Tensor& x, const Tensor& scale,
                           const OptionalTensor& zero_point, const Integers& scheme) {
  const fq::QParamsView q{decode(scheme), input(scale), input(zero_point)};
  return map(x, [&](auto in, auto dx, const auto& options) {
    fq::fake_quant_backward(input(dy), in, q, dx, options);
  });
}

Tensor dynamic_fake_quant(const Tensor& x, const Integers& scheme) {
  return map(x, [&](auto in, auto y, const auto& options) {
    fq::dynamic_fake_quant(in, decode(scheme), y, options);
  });
}

Tensor dynamic_fake_quant_backward(const Tensor& dy, const Tensor& x, const Integers& scheme) {
  return map(x, [&](auto in, auto dx, const auto& options) {
    fq::dynamic_fake_quant_backward(input(dy), in, decode(scheme), dx, options);
  });
}

std::tuple<Tensor, Tensor> dynamic_qparams(const Tensor& x, const Integers& scheme) {
  const fq::QParams q = with_element(x, [&](auto zero) {
    return fq::dynamic_qparams(view<const decltype(zero)>(x), decode(scheme), on_aten_threads());
  });
  STD_TORCH_CHECK(q.scheme().scale_rule != fq::ScaleRule::nvfp4,
                  "dynamic_qparams: NVFP4's tensor scale is not returned; use dynamic_fake_quant");
  const Tensor scale = floats(x, q.grid());
  const Tensor zero_point = floats(x, q.grid());
  std::copy(q.scale().begin(), q.scale().end(), view<float>(scale).data());
  std::copy(q.zero_point().begin(), q.zero_point().end(), view<float>(zero_point).data());
  return {scale, zero_point};
}

Tensor lsq(const Tensor& x, const Tensor& scale, const OptionalTensor& zero_point,
           const Integers& scheme, std::optional<double> gradient_scale) {
  const fq::LsqParams params{decode(scheme), input(scale), input(zero_point), gradient_scale};
  return map(x, [&](auto in, auto y, const auto& options) { fq::lsq(in, params, y, options); });
}

std::tuple<Tensor, Tensor, Tensor> lsq_backward(const Tensor& dy, const Tensor& x,
                                                const Tensor& scale,
                                                const OptionalTensor& zero_point,
                                                const Integers& scheme,
                                                std::optional<double> gradient_scale) {
  const fq::LsqParams params{decode(scheme), input(scale), input(zero_point), gradient_scale};
  const Tensor d_scale = gradient_of(scale, x);
  const Tensor d_zero_point = gradient_of(zero_point, x);
  const Tensor d_x = map(x, [&](auto in, auto dx, const auto& options) {
    fq::lsq_backward(input(dy), in, params, {dx, view<float>(d_scale), view<float>(d_zero_point)},
                     options);
  });
  return {d_x, d_scale, d_zero_point};
}

Tensor dsq(const Tensor& x, const Tensor& alpha, const Tensor& upper, const OptionalTensor& lower,
           const Integers& scheme) {
  const fq::DsqParams params{decode(scheme), input(alpha), input(lower), input(upper)};
  return map(x, [&](auto in, auto y, const auto& options) { fq::dsq(in, params, y, options); });
}

std::tuple<Tensor, Tensor, Tensor, Tensor> dsq_backward(const Tensor& dy, const Tensor& x,
                                                        const Tensor& alpha, const Tensor& upper,
                                                        const OptionalTensor& lower,
                                                        const Integers& scheme) {
  const fq::DsqParams params{decode(scheme), input(alpha), input(lower), input(upper)};
  const Tensor d_alpha = gradient_of(alpha, x);
  const Tensor d_upper = gradient_of(upper, x);
  const Tensor d_lower = gradient_of(lower, x);
  const Tensor d_x = map(x, [&](auto in, auto dx, const auto& options) {
    fq::dsq_backward(input(dy), in, params,
                     {dx, view<float>(d_alpha), view<float>(d_lower), view<float>(d_upper)},
                     options);
  });
  return {d_x, d_alpha, d_upper, d_lower};
}

}  // namespace

// A backward op takes dy and then the arguments of its forward.
STABLE_TORCH_LIBRARY(fakequant, m) {
  m.def("fake_quant(Tensor x, Tensor scale, Tensor? zero_point, int[] scheme) -> Tensor");
  m.def(
      "fake_quant_backward(Tensor dy, Tensor x, Tensor scale, Tensor? zero_point, int[] scheme)"
      " -> Tensor");
  m.def("dynamic_fake_quant(Tensor x, int[] scheme) -> Tensor");
  m.def("dynamic_fake_quant_backward(Tensor dy, Tensor x, int[] scheme) -> Tensor");
  m.def("dynamic_qparams(Tensor x, int[] scheme) -> (Tensor, Tensor)");
  m.def(
      "lsq(Tensor x, Tensor scale, Tensor? zero_point, int[] scheme, float? gradient_scale)"
      " -> Tensor");
  m.def(
      "lsq_backward(Tensor dy, Tensor x, Tensor scale, Tensor? zero_point, int[] scheme,"
      " float? gradient_scale) -> (Tensor, Tensor, Tensor)");
  m.def("dsq(Tensor x, Tensor alpha, Tensor upper, Tensor? lower, int[] scheme) -> Tensor");
  m.def(
      "dsq_backward(Tensor dy, Tensor x, Tensor alpha, Tensor upper, Tensor? lower, int[] scheme)"
      " -> (Tensor, Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(fakequant, CPU, m) {
  m.impl("fake_quant", TORCH_BOX(&fake_quant));
  m.impl("fake_quant_backward", TORCH_BOX(&fake_quant_backward));
  m.impl("dynamic_fake_quant", TORCH_BOX(&dynamic_fake_quant));
  m.impl("dynamic_fake_quant_backward", TORCH_BOX(&dynamic_fake_quant_backward));
  m.impl("dynamic_qparams", TORCH_BOX(&dynamic_qparams));
  m.impl("lsq", TORCH_BOX(&lsq));
  m.impl("lsq_backward", TORCH_BOX(&lsq_backward));
  m.impl("dsq", TORCH_BOX(&dsq));
  m.impl("dsq_backward", TORCH_BOX(&dsq_backward));
}
