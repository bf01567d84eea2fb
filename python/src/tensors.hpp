// PyTorch's tensors and threads as fakequant's, on LibTorch's stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cstdint>
#include <fakequant/fakequant.hpp>
#include <optional>
#include <stdexcept>
#include <tuple>
#include <type_traits>
#include <vector>

#include "scheme_code.hpp"

namespace fakequant_torch {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

/// An op as the dispatcher calls it. PyTorch 2.10 to 2.14 choose a Python error by the C++ type.
template <auto Op>
void boxed(StableIValue* stack, std::uint64_t arguments, std::uint64_t results) try {
  TORCH_BOX(Op)(stack, arguments, results);
} catch (const std::logic_error& error) {
  throw std::runtime_error(error.what());
}

inline fq::Options on_aten_threads(fq::Options options = {}) {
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
inline fq::AnyView input(const OptionalTensor& tensor) {
  if (!tensor) return {};
  if (tensor->scalar_type() == ScalarType::Int) return view<const std::int32_t>(*tensor);
  if (tensor->scalar_type() == ScalarType::Long) return view<const std::int64_t>(*tensor);
  return with_element(*tensor,
                      [&](auto zero) { return fq::AnyView(view<const decltype(zero)>(*tensor)); });
}

inline fq::View<const double> doubles(const Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(tensor.scalar_type() == ScalarType::Double, "fakequant: ", name, " are float64");
  return view<const double>(tensor);
}

inline Tensor floats(const Tensor& neighbour, const fq::Shape& shape) {
  return torch::stable::new_empty(neighbour, {shape.begin(), shape.end()}, ScalarType::Float);
}

/// Room for a parameter's gradient: empty, if the parameter was left out.
inline Tensor gradient_of(const OptionalTensor& parameter, const Tensor& x) {
  return floats(x, parameter ? fq::Shape(parameter->sizes()) : fq::Shape{0});
}

/// A new tensor of this shape and type, with the values of a container.
template <class T, class Values>
Tensor tensor_of(const Tensor& neighbour, const fq::Shape& shape, ScalarType type,
                 const Values& values) {
  Tensor result = torch::stable::new_empty(neighbour, {shape.begin(), shape.end()}, type);
  std::copy(values.begin(), values.end(), view<T>(result).data());
  return result;
}

/// The tensors of QParams have no room for a tensor scale, so the scheme must hold it.
inline const fq::Scheme& with_tensor_scale(const char* op, const fq::Scheme& scheme) {
  STD_TORCH_CHECK(
      scheme.scale_rule != fq::ScaleRule::nvfp4 || scheme.tensor_scale, op,
      ": NVFP4's tensor scale is not returned; give the scheme one, with with_tensor_scale");
  return scheme;
}

inline fq::QParams qparams_of(const fq::Scheme& scheme, const Tensor& scale,
                              const Tensor& zero_point) {
  STD_TORCH_CHECK(
      scale.scalar_type() == ScalarType::Float && zero_point.scalar_type() == ScalarType::Float,
      "fakequant: the parameters must be float32");
  return {scheme, view<const float>(scale), view<const float>(zero_point)};
}

/// The scales and the zero points, in the shape of their grid.
inline std::tuple<Tensor, Tensor> tensors_of(const Tensor& neighbour, const fq::QParams& q) {
  return {tensor_of<float>(neighbour, q.grid(), ScalarType::Float, q.scale()),
          tensor_of<float>(neighbour, q.grid(), ScalarType::Float, q.zero_point())};
}

}  // namespace fakequant_torch
