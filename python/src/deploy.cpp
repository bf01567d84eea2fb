// The ops that turn a weight and its parameters into a runtime's bytes.
#include <fakequant/deploy/compressed_tensors.hpp>
#include <fakequant/deploy/gguf.hpp>
#include <fakequant/deploy/onnxruntime.hpp>
#include <numeric>
#include <string>

#include "tensors.hpp"

namespace fakequant_torch {
namespace {

/// A NaN would be written as the code of zero, where the forward gave NaN.
fq::deploy::Decoded quantized(const Tensor& weight, const Tensor& scale, const Tensor& zero_point,
                              const Integers& scheme) {
  STD_TORCH_CHECK(weight.dim() == 2, "fakequant: a weight is outputs x inputs, got ", weight.dim(),
                  " axes");
  fq::deploy::Decoded result{{}, qparams_of(decode(scheme), scale, zero_point)};
  result.codes.resize(weight.size(0), weight.size(1));
  with_element(weight, [&](auto zero) {
    result.counts = fq::quantize(view<const decltype(zero)>(weight), result.qparams, result.codes,
                                 on_aten_threads());
  });
  STD_TORCH_CHECK(result.counts.nan == 0, "fakequant: the weight holds ", result.counts.nan,
                  " NaNs");
  return result;
}

/// The values in so many rows.
template <class T>
Tensor rows_of(const Tensor& neighbour, std::int64_t rows, ScalarType type,
               const std::vector<T>& values) {
  return tensor_of<T>(neighbour, {rows, static_cast<std::int64_t>(values.size()) / rows}, type,
                      values);
}

/// The name of the type.
std::string gguf_type(const Integers& scheme) {
  return fq::deploy::gguf::type_of(decode(scheme)).name;
}

/// The names of all the types, with a space after each.
std::string gguf_types() {
  std::string names;
  for (const auto& block : fq::detail::kGgufBlocks) names.append(block.type.name).append(" ");
  return names;
}

Tensor encode_gguf(const Tensor& weight, const Tensor& scale, const Tensor& zero_point,
                   const Integers& scheme) {
  const auto bytes = fq::deploy::gguf::encode(quantized(weight, scale, zero_point, scheme));
  return rows_of(weight, weight.size(0), ScalarType::Byte, bytes);
}

/// The codes of a weight of any rank; and for a small float or a codebook, the level of each code.
std::tuple<Tensor, Tensor> encode_codes(const Tensor& weight, const Tensor& scale,
                                        const Tensor& zero_point, const Integers& code) {
  const fq::Scheme scheme = decode(code);
  STD_TORCH_CHECK(scheme.format.bits() <= 16, "fakequant: a code has at most 16 bits");
  const Tensor codes = torch::stable::new_empty(weight, weight.sizes(), ScalarType::Int);
  with_element(weight, [&](auto zero) {
    fq::quantize(view<const decltype(zero)>(weight), qparams_of(scheme, scale, zero_point),
                 view<std::int32_t>(codes), on_aten_threads());
  });
  if (scheme.format.kind() == fq::FormatKind::integer) return {codes, floats(weight, {0})};
  std::vector<std::int32_t> all(static_cast<std::size_t>(scheme.format.codes().qmax) + 1);
  std::iota(all.begin(), all.end(), 0);
  const Tensor levels = floats(weight, {all.size()});
  fq::dequantize(all, fq::QParams(fq::symmetric(scheme.format), 1.0F), view<float>(levels));
  return {codes, levels};
}

/// B, the zero points, and the bits.
std::tuple<Tensor, Tensor, std::int64_t> encode_matmul_nbits(const Tensor& weight,
                                                             const Tensor& scale,
                                                             const Tensor& zero_point,
                                                             const Integers& scheme) {
  const auto node = fq::deploy::onnxruntime::encode(quantized(weight, scale, zero_point, scheme));
  return {rows_of(weight, node.N, ScalarType::Byte, node.B),
          rows_of(weight, node.N, ScalarType::Byte, node.zero_points), node.bits};
}

/// The packed weight, the zero points as one row, and the bits.
std::tuple<Tensor, Tensor, std::int64_t> encode_pack_quantized(const Tensor& weight,
                                                               const Tensor& scale,
                                                               const Tensor& zero_point,
                                                               const Integers& scheme) {
  const auto layer =
      fq::deploy::compressed_tensors::encode(quantized(weight, scale, zero_point, scheme));
  return {rows_of(weight, layer.rows, ScalarType::Int, layer.weight_packed),
          rows_of(weight, 1, ScalarType::Int, layer.weight_zero_point), layer.num_bits};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fakequant, m) {
  const std::string arguments =
      "(Tensor weight, Tensor scale, Tensor zero_point, int[] scheme) -> ";
  m.def("_gguf_type(int[] scheme) -> str");
  m.def("_gguf_types() -> str");
  m.def(("_encode_gguf" + arguments + "Tensor").c_str());
  m.def(("_encode_codes" + arguments + "(Tensor, Tensor)").c_str());
  m.def(("_encode_matmul_nbits" + arguments + "(Tensor, Tensor, int)").c_str());
  m.def(("_encode_pack_quantized" + arguments + "(Tensor, Tensor, int)").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(fakequant, CompositeExplicitAutograd, m) {
  m.impl("_gguf_type", &boxed<&gguf_type>);
  m.impl("_gguf_types", &boxed<&gguf_types>);
}

STABLE_TORCH_LIBRARY_IMPL(fakequant, CPU, m) {
  m.impl("_encode_gguf", &boxed<&encode_gguf>);
  m.impl("_encode_codes", &boxed<&encode_codes>);
  m.impl("_encode_matmul_nbits", &boxed<&encode_matmul_nbits>);
  m.impl("_encode_pack_quantized", &boxed<&encode_pack_quantized>);
}

}  // namespace fakequant_torch
