// A layer in the `pack-quantized` format of compressed-tensors, which transformers loads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "fakequant/deploy/weight.hpp"

namespace fakequant {
namespace deploy::compressed_tensors {

/// The fields have the names of the format's settings and tensors. A row has G groups.
struct PackQuantized {
  std::int64_t rows = 0;  ///< these two are `weight_shape`
  std::int64_t columns = 0;
  int num_bits = 0;
  std::int64_t group_size = 0;  ///< 0 for the strategy "channel", with one group for each row
  std::vector<std::int32_t> weight_packed;  ///< rows x ceil(columns * num_bits / 32)
  std::vector<float> weight_scale;          ///< rows x G
  /// ceil(rows * num_bits / 32) x G; or empty, if it is symmetric.
  std::vector<std::int32_t> weight_zero_point;
};

}  // namespace deploy::compressed_tensors

namespace detail::FAKEQUANT_ABI {

using WordRows = Eigen::Matrix<std::int32_t, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// `packed_rows`, with each row in whole words.
inline WordRows packed_words(const char* op, const Layout& codes, const Format& format, int shift,
                             int bits) {
  WordRows words(codes.shape[0], divide_up(codes.shape[1] * bits, 32));
  const auto bytes = packed_rows(op, codes, format, shift, bits, 4 * words.cols());
  const std::uint8_t* from = bytes.data();
  for (std::int32_t& word : Span<std::int32_t>(words.data(), bytes.size() / 4)) {
    word = bit_cast<std::int32_t>(static_cast<std::uint32_t>(read_word(from, 4)));
    from += 4;
  }
  return words;
}

/// The reverse of `packed_words`, to signed codes.
inline CodeRows unpacked_words(const char* op, const WordRows& words, std::int64_t columns,
                               int bits) {
  std::vector<std::uint8_t> bytes(static_cast<std::size_t>(4 * words.size()));
  std::uint8_t* to = bytes.data();
  for (const std::int32_t word : Span<const std::int32_t>(words.data(), bytes.size() / 4)) {
    write_word(bit_cast<std::uint32_t>(word), to, 4);
    to += 4;
  }
  return unpacked_rows(op, bytes, qint(bits), words.rows(), columns, bits, 4 * words.cols());
}

inline deploy::compressed_tensors::PackQuantized encode_pack_quantized(const Layout& codes,
                                                                       const QParams& q) {
  constexpr const char* kOp = "compressed_tensors::encode";
  const Scheme& scheme = q.scheme();
  const Granularity& granularity = scheme.granularity;
  const std::int64_t size = group_size(granularity);
  const char* fault = fault_of_integers(scheme);
  if (fault == nullptr && size == 0 && granularity != per_channel(0) && granularity != per_token())
    fault = "its groups are rows, or lie along rows";
  if (fault != nullptr) refuse_scheme(kOp, "compressed_tensors:", scheme, fault);
  check_weight(kOp, codes, q);
  if (size != 0) check_row_length(kOp, codes.shape[1], size);
  const int bits = first_width(scheme.format, {1, 2, 3, 4, 5, 6, 7, 8});
  const auto shift = static_cast<int>(-field_for(scheme.format, bits).qmin);
  const WordRows words = packed_words(kOp, codes, scheme.format, shift, bits);
  deploy::compressed_tensors::PackQuantized layer{codes.shape[0],
                                                  codes.shape[1],
                                                  bits,
                                                  size,
                                                  {words.data(), words.data() + words.size()},
                                                  {q.scale().begin(), q.scale().end()},
                                                  {}};
  if (has_zero_point(scheme) || default_zero_point(scheme) + shift != 1 << (bits - 1)) {
    // Zero points are packed down the columns.
    const CodeRows points = zero_point_rows(q, layer.rows).transpose();
    const WordRows down =
        packed_words(kOp, view_of_codes(points), field_for(scheme.format, bits), shift, bits)
            .transpose();
    layer.weight_zero_point.assign(down.data(), down.data() + down.size());
  }
  return layer;
}

}  // namespace detail::FAKEQUANT_ABI

namespace deploy::compressed_tensors {
inline namespace FAKEQUANT_ABI {

/// The weight's own codes, scales and zero points. A loader converts the scales to the model's
/// type, so train with that `scale_type`.
template <class Codes>
PackQuantized encode(const QuantizedTensor<Codes>& weight) {
  return detail::encode_pack_quantized(detail::view_of_codes(weight.codes), weight.qparams);
}

/// The codes and zero points are signed.
inline Decoded decode(const PackQuantized& layer) {
  constexpr const char* kOp = "compressed_tensors::decode";
  using Words = Eigen::Map<const detail::WordRows>;
  const int bits = layer.num_bits;
  if (bits < 1 || bits > 8) detail::fail(kOp, {"num_bits is from 1 to 8, got ", bits});
  detail::check_extents(kOp, layer.rows, layer.columns);
  Scheme scheme{qint(bits),
                layer.group_size == 0 ? per_channel(0) : per_group(-1, layer.group_size)};
  scheme.signed_scales = true;
  const std::int64_t size = layer.group_size == 0 ? layer.columns : layer.group_size;
  detail::check_row_length(kOp, layer.columns, size);
  const std::int64_t groups = layer.columns / size;
  const std::int64_t across = detail::divide_up(layer.columns * bits, 32);
  detail::check_count(kOp, "words in weight_packed", layer.weight_packed.size(),
                      layer.rows * across);
  detail::check_count(kOp, "scales", layer.weight_scale.size(), layer.rows * groups);
  std::vector<float> zero_points;
  if (!layer.weight_zero_point.empty()) {
    const std::int64_t down = detail::divide_up(layer.rows * bits, 32);
    detail::check_count(kOp, "words of zero points", layer.weight_zero_point.size(), down * groups);
    const Words words(layer.weight_zero_point.data(), down, groups);
    const detail::CodeRows points =
        detail::unpacked_words(kOp, words.transpose(), layer.rows, bits).transpose();
    zero_points.assign(points.data(), points.data() + points.size());
  }
  if (!zero_points.empty() || bits == 1) scheme.symmetry = Symmetry::affine;
  const Words words(layer.weight_packed.data(), layer.rows, across);
  return detail::decoded(detail::unpacked_words(kOp, words, layer.columns, bits), scheme,
                         layer.weight_scale, zero_points);
}

}  // namespace FAKEQUANT_ABI
}  // namespace deploy::compressed_tensors
}  // namespace fakequant
