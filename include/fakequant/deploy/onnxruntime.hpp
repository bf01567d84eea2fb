// The attributes and inputs of ONNX Runtime's com.microsoft MatMulNBits.
#pragma once

#include <cstdint>
#include <vector>

#include "fakequant/deploy/weight.hpp"

namespace fakequant {
namespace deploy::onnxruntime {

/// The fields have the operator's names. A row has G = ceil(K / block_size) blocks.
struct MatMulNBits {
  std::int64_t K = 0;  ///< inputs
  std::int64_t N = 0;  ///< outputs
  int bits = 0;
  std::int64_t block_size = 0;
  std::vector<std::uint8_t> B;            ///< N x G x (block_size * bits / 8)
  std::vector<float> scales;              ///< N x G
  std::vector<std::uint8_t> zero_points;  ///< N x ceil(G * bits / 8); or empty, to leave it out
};

}  // namespace deploy::onnxruntime

namespace detail::FAKEQUANT_ABI {

inline bool is_nbits_block(std::int64_t size) {
  return size >= 16 && size <= 256 && (size & (size - 1)) == 0;
}

inline deploy::onnxruntime::MatMulNBits encode_nbits(const Layout& codes, const QParams& q) {
  constexpr const char* kOp = "onnxruntime::encode";
  const Scheme& scheme = q.scheme();
  const std::int64_t size = group_size(scheme.granularity);
  const char* fault = fault_of_integers(scheme);
  if (fault == nullptr && !is_nbits_block(size))
    fault = "its groups lie along rows, and have 16, 32, 64, 128 or 256 weights";
  if (fault != nullptr) refuse_scheme(kOp, "onnxruntime:", scheme, fault);
  check_weight(kOp, codes, q);
  const std::int64_t rows = codes.shape[0];
  const std::int64_t groups = divide_up(codes.shape[1], size);
  const int bits = first_width(scheme.format, {2, 4, 8});
  const auto shift = static_cast<int>(-field_for(scheme.format, bits).qmin);
  deploy::onnxruntime::MatMulNBits node{
      codes.shape[1],
      rows,
      bits,
      size,
      packed_rows(kOp, codes, scheme.format, shift, bits, groups * size * bits / 8),
      {q.scale().begin(), q.scale().end()},
      {}};
  if (has_zero_point(scheme) || default_zero_point(scheme) + shift != 1 << (bits - 1)) {
    node.zero_points =
        packed_rows(kOp, view_of_codes(zero_point_rows(q, rows)), field_for(scheme.format, bits),
                    shift, bits, divide_up(groups * bits, 8));
  }
  return node;
}

}  // namespace detail::FAKEQUANT_ABI

namespace deploy::onnxruntime {
inline namespace FAKEQUANT_ABI {

/// The weight's own codes, scales and zero points, in the fewest of 2, 4 and 8 bits that hold them.
template <class Codes>
MatMulNBits encode(const QuantizedTensor<Codes>& weight) {
  return detail::encode_nbits(detail::view_of_codes(weight.codes), weight.qparams);
}

/// The codes are unsigned if there are zero points, and otherwise signed.
inline Decoded decode(const MatMulNBits& node) {
  constexpr const char* kOp = "onnxruntime::decode";
  const int bits = node.bits;
  if (bits != 2 && bits != 4 && bits != 8) detail::fail(kOp, {"bits is 2, 4 or 8, got ", bits});
  if (!detail::is_nbits_block(node.block_size))
    detail::fail(kOp, {"block_size is 16, 32, 64, 128 or 256, got ", node.block_size});
  detail::check_extents(kOp, node.N, node.K);
  const std::int64_t groups = detail::divide_up(node.K, node.block_size);
  const std::int64_t row_bytes = groups * node.block_size * bits / 8;
  detail::check_count(kOp, "bytes in B", node.B.size(), node.N * row_bytes);
  detail::check_count(kOp, "scales", node.scales.size(), node.N * groups);
  Scheme scheme = symmetric(qint(bits), per_group(-1, node.block_size));
  std::vector<float> zero_points;
  if (!node.zero_points.empty()) {
    const std::int64_t each = detail::divide_up(groups * bits, 8);
    detail::check_count(kOp, "bytes of zero points", node.zero_points.size(), node.N * each);
    const auto points =
        detail::unpacked_rows(kOp, node.zero_points, quint(bits), node.N, groups, bits, each);
    zero_points.assign(points.data(), points.data() + points.size());
    scheme = affine(quint(bits), scheme.granularity);
  }
  scheme.signed_scales = true;
  return detail::decoded(
      detail::unpacked_rows(kOp, node.B, scheme.format, node.N, node.K, bits, row_bytes), scheme,
      node.scales, zero_points);
}

}  // namespace FAKEQUANT_ABI
}  // namespace deploy::onnxruntime
}  // namespace fakequant
