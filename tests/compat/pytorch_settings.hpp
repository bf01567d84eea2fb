// PyTorch's dtypes and qschemes, from their names in a record.
#pragma once

#include <map>
#include <string>

#include "fakequant/compat/pytorch/types.hpp"

namespace fakequant::test {

inline compat::pytorch::DType dtype_named(const std::string& name) {
  using compat::pytorch::DType;
  const std::map<std::string, DType> dtypes{
      {"quint8", DType::quint8}, {"qint8", DType::qint8}, {"quint4x2", DType::quint4x2},
      {"qint32", DType::qint32}, {"int16", DType::int16}, {"uint16", DType::uint16}};
  return dtypes.at(name);
}

inline compat::pytorch::QScheme qscheme_named(const std::string& name) {
  using compat::pytorch::QScheme;
  const std::map<std::string, QScheme> qschemes{
      {"per_tensor_affine", QScheme::per_tensor_affine},
      {"per_tensor_symmetric", QScheme::per_tensor_symmetric},
      {"per_channel_affine", QScheme::per_channel_affine},
      {"per_channel_symmetric", QScheme::per_channel_symmetric},
      {"per_channel_affine_float_qparams", QScheme::per_channel_affine_float_qparams}};
  return qschemes.at(name);
}

}  // namespace fakequant::test
