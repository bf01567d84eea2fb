// PyTorch's dtypes and qschemes, and the QParams of its ops.
#pragma once

#include <iterator>

#include "fakequant/scheme/qparams.hpp"

namespace fakequant::compat::pytorch {

/// torch.int8, torch.uint8 and torch.int32 behave as qint8, quint8 and qint32.
enum class DType { quint8, qint8, quint4x2, qint32, int16, uint16 };

enum class QScheme {
  per_tensor_affine,
  per_tensor_symmetric,
  per_channel_affine,
  per_channel_symmetric,
  per_channel_affine_float_qparams,
};

/// The codes that a dtype holds.
FAKEQUANT_TAGGED inline IntFormat iinfo(DType dtype) {
  constexpr IntFormat kRanges[] = {quint8, qint8, quint4, qint32, qint16, quint16};
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= std::size(kRanges))
    fakequant::detail::fail("iinfo", {"unknown dtype ", static_cast<int>(dtype)});
  return kRanges[index];
}

/// The scheme under which the main API computes as PyTorch does with integer zero points.
FAKEQUANT_TAGGED inline Scheme scheme(const IntFormat& range,
                                      const Granularity& granularity = per_tensor()) {
  Scheme result = affine(range, granularity);
  result.convention = Convention::pytorch;
  return result;
}

}  // namespace fakequant::compat::pytorch
