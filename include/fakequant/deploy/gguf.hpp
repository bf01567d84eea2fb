// The bytes of a tensor in a GGUF file, which llama.cpp runs.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "fakequant/deploy/gguf_planes.hpp"
#include "fakequant/deploy/weight.hpp"

namespace fakequant {
namespace detail::FAKEQUANT_ABI {

inline Scheme scheme_of(const GgufBlock& block) {
  return parse_scheme(std::string("gguf:") + block.type.name);
}

/// Whether each row of a matrix has one scale, which every block of the row can repeat.
inline bool spans_rows(const Granularity& granularity) {
  const GranularityKind kind = granularity.kind;
  return kind == GranularityKind::tensor || kind == GranularityKind::token ||
         (kind == GranularityKind::channel && (granularity.axis == 0 || granularity.axis == -2));
}

/// Why the type whose scheme is `own` cannot hold another scheme, or null. How scales were fitted
/// and codes were rounded makes no difference.
inline const char* gguf_fault(const Scheme& own, const Scheme& scheme) {
  const Format& format = scheme.format;
  const bool integers = format.kind() == FormatKind::integer && own.format.kind() == format.kind();
  if (integers ? format.bits() != own.format.bits() || !contains(own.format.codes(), format.codes())
               : format != own.format) {
    return "no type has those levels";
  }
  if (scheme.symmetry == Symmetry::affine || default_zero_point(scheme) != 0)
    return "no type has zero points, though some have offsets";
  if (scheme.symmetry != own.symmetry) return "no type of those levels has that symmetry";
  if (group_size(scheme.granularity) != group_size(own.granularity) &&
      (own.nested || !spans_rows(scheme.granularity)))
    return "no type of those levels has those groups";
  const bool exponents =
      storage_of(own).kind == ScaleStorage::kExponent &&
      (storage_of(scheme).kind == ScaleStorage::kExponent || scheme.scale_type == ScaleType::e8m0);
  if (!exponents && (!own.scale_type || scheme.scale_type != own.scale_type))
    return "its scales are not of the type that GGUF stores";
  if (scheme.nested != own.nested) return "its scales are not nested as GGUF's are";
  return info(scheme.convention).is_simple() ? nullptr : "it needs the onnx or pytorch convention";
}

inline const GgufBlock& gguf_block(const char* op, const Scheme& scheme) {
  check_scheme(op, scheme);
  for (const GgufBlock& block : kGgufBlocks) {
    if (gguf_fault(scheme_of(block), scheme) == nullptr) return block;
  }
  refuse_scheme(op, "gguf:", scheme,
                gguf_fault(parse_scheme(nearest_preset("gguf:", scheme)), scheme));
}

struct GgufCodec {
  deploy::gguf::Type type;
  Scheme scheme;
  PlaneMap codes;
  ParameterMap scales;
  ParameterMap offsets;

  explicit GgufCodec(const GgufBlock& block)
      : type(block.type),
        scheme(scheme_of(block)),
        codes(block.codes, type.block_size, scheme.format.codes()),
        scales(scheme, block.scale_byte, block.scale_codes, false),
        offsets(scheme, block.offset_byte, block.offset_codes, true) {}

  /// So many codes as the numbers that the planes hold, one in each byte.
  FieldRows numbers(std::int64_t count) const { return {codes.as_bytes(), count, count}; }
};

inline std::vector<std::uint8_t> encode_gguf(const Layout& codes, const QParams& q) {
  constexpr const char* kOp = "gguf::encode";
  const StandardFloats floats;
  const GgufCodec codec(gguf_block(kOp, q.scheme()));
  const deploy::gguf::Type& type = codec.type;
  check_weight(kOp, codes, q);
  check_row_length(kOp, codes.shape[1], type.block_size);
  const std::int64_t blocks = codes.size() / type.block_size;
  const std::vector<std::uint8_t> numbers =
      pack_op(kOp, codes, q.scheme().format, codec.numbers(codes.size()));
  std::vector<std::uint8_t> bytes(static_cast<std::size_t>(blocks * type.block_bytes));
  codec.codes.write(numbers.data(), {bytes.data(), blocks, type.block_bytes});
  const std::int64_t repeats = blocks * codec.scales.groups() / q.grid().elements();
  codec.scales.write(kOp, q.scale().data(), repeats, {bytes.data(), blocks, type.block_bytes});
  if (has_offset(codec.scheme))
    codec.offsets.write(kOp, q.zero_point().data(), repeats,
                        {bytes.data(), blocks, type.block_bytes});
  return bytes;
}

}  // namespace detail::FAKEQUANT_ABI

namespace deploy::gguf {
inline namespace FAKEQUANT_ABI {

/// The type that holds tensors of this scheme.
inline Type type_of(const Scheme& scheme) {
  return detail::gguf_block("gguf::type_of", scheme).type;
}

/// The data of a tensor of `type_of` its scheme: the weight's own codes and scales, row by row.
template <class Codes>
std::vector<std::uint8_t> encode(const QuantizedTensor<Codes>& weight) {
  return detail::encode_gguf(detail::view_of_codes(weight.codes), weight.qparams);
}

/// Reads the data of a tensor, whose type is given as a scheme such as `parse_scheme("gguf:q4_k")`.
inline Decoded decode(Span<const std::uint8_t> bytes, const Scheme& type, std::int64_t rows,
                      std::int64_t columns) {
  constexpr const char* kOp = "gguf::decode";
  const detail::StandardFloats floats;
  const detail::GgufCodec codec(detail::gguf_block(kOp, type));
  const std::int64_t blocks = detail::check_extents(kOp, rows, columns) / codec.type.block_size;
  detail::check_row_length(kOp, columns, codec.type.block_size);
  detail::check_count(kOp, "bytes", bytes.size(), blocks * codec.type.block_bytes);
  const detail::Blocks<const std::uint8_t> all{bytes.data(), blocks, codec.type.block_bytes};
  detail::CodeRows codes(rows, columns);
  detail::unpack_op(kOp, codec.codes.read(all), codec.scheme.format, codec.numbers(codes.size()),
                    detail::Layout(codes));
  return detail::decoded(
      std::move(codes), codec.scheme, codec.scales.read(all),
      detail::has_offset(codec.scheme) ? codec.offsets.read(all) : std::vector<float>());
}

}  // namespace FAKEQUANT_ABI
}  // namespace deploy::gguf
}  // namespace fakequant
