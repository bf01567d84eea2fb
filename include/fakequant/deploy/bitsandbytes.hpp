// The NF4 bytes of bitsandbytes, without its second quantization of the scales.
#pragma once

#include <cstdint>
#include <vector>

#include "fakequant/deploy/weight.hpp"

namespace fakequant {
namespace deploy::bitsandbytes {

/// What `quantize_4bit` returns with `quant_type="nf4"`.
struct Nf4 {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t blocksize = 0;
  std::vector<std::uint8_t> weight;  ///< two codes in each byte, the first in the high half
  std::vector<float> absmax;         ///< the scale of each block
};

}  // namespace deploy::bitsandbytes

namespace detail::FAKEQUANT_ABI {

inline bool is_nf4_block(std::int64_t size) {
  return size >= 64 && size <= 4096 && (size & (size - 1)) == 0;
}

inline std::vector<std::uint8_t> with_halves_swapped(std::vector<std::uint8_t> bytes) {
  const std::size_t size = bytes.size();
  const auto swap = [first = bytes.data()](std::size_t i) {
    first[i] = static_cast<std::uint8_t>(first[i] << 4 | first[i] >> 4);
  };
  std::size_t done = 0;
  for (; done + 32 <= size; done += 32) {
    for (std::size_t i = 0; i < 32; ++i) swap(done + i);  // a loop that becomes vector code
  }
  for (; done < size; ++done) swap(done);
  return bytes;
}

inline deploy::bitsandbytes::Nf4 encode_nf4(const Layout& codes, const QParams& q) {
  constexpr const char* kOp = "bitsandbytes::encode";
  const Scheme& scheme = q.scheme();
  const std::int64_t size = group_size(scheme.granularity);
  if (scheme.format != nf4) refuse_scheme(kOp, "bitsandbytes:", scheme, "its levels are NF4's");
  if (!is_nf4_block(size)) {
    refuse_scheme(kOp, "bitsandbytes:", scheme,
                  "its groups lie along rows, and have a power of two from 64 to 4096 weights");
  }
  check_weight(kOp, codes, q);
  check_row_length(kOp, codes.shape[1], size);
  return {codes.shape[0],
          codes.shape[1],
          size,
          with_halves_swapped(packed_rows(kOp, codes, scheme.format, 0, 4, codes.shape[1] / 2)),
          {q.scale().begin(), q.scale().end()}};
}

}  // namespace detail::FAKEQUANT_ABI

namespace deploy::bitsandbytes {
inline namespace FAKEQUANT_ABI {

/// The weight's own codes and scales. The size of a group must divide the rows.
template <class Codes>
Nf4 encode(const QuantizedTensor<Codes>& weight) {
  return detail::encode_nf4(detail::view_of_codes(weight.codes), weight.qparams);
}

/// If blocks run from one row into the next, give the weight as one row.
inline Decoded decode(const Nf4& layer) {
  constexpr const char* kOp = "bitsandbytes::decode";
  if (!detail::is_nf4_block(layer.blocksize))
    detail::fail(kOp, {"blocksize is a power of two from 64 to 4096, got ", layer.blocksize});
  const std::int64_t size = detail::check_extents(kOp, layer.rows, layer.columns);
  if (layer.rows > 1) detail::check_row_length(kOp, layer.columns, layer.blocksize);
  detail::check_count(kOp, "bytes", layer.weight.size(), detail::divide_up(size, 2));
  detail::check_count(kOp, "scales", layer.absmax.size(), detail::divide_up(size, layer.blocksize));
  Scheme scheme = symmetric(nf4, per_group(-1, layer.blocksize));
  scheme.signed_scales = true;
  const std::vector<std::uint8_t> bytes = detail::with_halves_swapped(layer.weight);
  return detail::decoded(detail::unpacked_rows(kOp, bytes, scheme.format, layer.rows, layer.columns,
                                               4, layer.columns / 2),
                         scheme, layer.absmax);
}

}  // namespace FAKEQUANT_ABI
}  // namespace deploy::bitsandbytes
}  // namespace fakequant
