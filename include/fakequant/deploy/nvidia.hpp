// An NVFP4 layer, as NVIDIA's Model Optimizer writes it to a checkpoint.
#pragma once

#include <cstdint>
#include <vector>

#include "fakequant/deploy/weight.hpp"

namespace fakequant {
namespace deploy::nvidia {

/// The fields have the names of the checkpoint's tensors.
struct Nvfp4 {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::vector<std::uint8_t> weight;        ///< rows x columns / 2, the first code in the low half
  std::vector<std::uint8_t> weight_scale;  ///< rows x columns / 16, as E4M3 bytes
  float weight_scale_2 = 1;                ///< the tensor scale
};

}  // namespace deploy::nvidia

namespace detail::FAKEQUANT_ABI {

inline constexpr std::int64_t kNvfp4Block = 16;

inline deploy::nvidia::Nvfp4 encode_nvfp4(const Layout& codes, const QParams& q) {
  constexpr const char* kOp = "nvidia::encode";
  const Scheme& scheme = q.scheme();
  const char* fault = nullptr;
  if (group_size(scheme.granularity) != kNvfp4Block) fault = "its groups are 16 along a row";
  if (!storage_of(scheme).has_tensor_scale) fault = "its scales are those of the nvfp4 rule";
  if (scheme.format != float4_e2m1fn) fault = "its levels are E2M1's";
  if (fault != nullptr) refuse_scheme(kOp, "nvfp4:", scheme, fault);
  check_weight(kOp, codes, q);
  check_row_length(kOp, codes.shape[1], kNvfp4Block);
  return {codes.shape[0], codes.shape[1],
          packed_rows(kOp, codes, scheme.format, 0, 4, codes.shape[1] / 2), scale_codes(q),
          q.tensor_scale()};
}

}  // namespace detail::FAKEQUANT_ABI

namespace deploy::nvidia {
inline namespace FAKEQUANT_ABI {

/// The weight's own codes, block scales and tensor scale.
template <class Codes>
Nvfp4 encode(const QuantizedTensor<Codes>& weight) {
  return detail::encode_nvfp4(detail::view_of_codes(weight.codes), weight.qparams);
}

/// The scheme is "nvfp4:transformer_engine", which takes every vendor's block scales.
inline Decoded decode(const Nvfp4& layer) {
  constexpr const char* kOp = "nvidia::decode";
  const detail::StandardFloats floats;
  const std::int64_t size = detail::check_extents(kOp, layer.rows, layer.columns);
  detail::check_row_length(kOp, layer.columns, detail::kNvfp4Block);
  detail::check_count(kOp, "bytes", layer.weight.size(), size / 2);
  detail::check_count(kOp, "block scales", layer.weight_scale.size(), size / detail::kNvfp4Block);
  const Scheme scheme = parse_scheme("nvfp4:transformer_engine");
  const detail::ScaleStore store(scheme, detail::storage_of(scheme));
  float values[256];
  for (int byte = 0; byte < 256; ++byte) values[byte] = store.value(byte);
  std::vector<float> scales(layer.weight_scale.size());
  for (std::size_t i = 0; i < scales.size(); ++i) scales[i] = values[layer.weight_scale[i]];
  return detail::decoded(detail::unpacked_rows(kOp, layer.weight, scheme.format, layer.rows,
                                               layer.columns, 4, layer.columns / 2),
                         scheme, std::move(scales), {}, layer.weight_scale_2);
}

}  // namespace FAKEQUANT_ABI
}  // namespace deploy::nvidia
}  // namespace fakequant
