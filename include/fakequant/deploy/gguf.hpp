// The bytes of a tensor in a GGUF file, which llama.cpp runs.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "fakequant/deploy/gguf_blocks.hpp"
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

/// Moves `count` numbers of a range to and from the planes of a block.
class PlaneMap {
 public:
  PlaneMap(const BitPlanes& planes, int count, const IntFormat& range)
      : count_(count),
        is_signed_byte_(planes.planes[0].bits == 8),
        lowest_(is_signed_byte_ ? 0 : static_cast<int>(range.qmin)) {
    for (const BitPlane& plane : planes.planes) {
      for (int i = 0; plane.bits > 0 && plane.begin + i < std::min(plane.end, count); ++i) {
        const int in_byte = 8 / plane.bits;
        const int turn = i / plane.width;
        pieces_.push_back(
            {plane.begin + i, plane.byte + turn / in_byte * plane.width + i % plane.width,
             plane.low_bit + turn % in_byte * plane.bits, plane.place, (1U << plane.bits) - 1});
      }
    }
  }

  /// The block's bytes must be zero before.
  void write(const std::int16_t* numbers, std::uint8_t* block) const {
    for (const Piece& p : pieces_) {
      const auto stored = static_cast<unsigned>(numbers[p.number] - lowest_);
      block[p.byte] |= static_cast<std::uint8_t>((stored >> p.place & p.mask) << p.bit);
    }
  }

  void read(const std::uint8_t* block, std::int16_t* numbers) const {
    std::fill_n(numbers, count_, static_cast<std::int16_t>(lowest_));
    for (const Piece& p : pieces_) {
      const auto part = static_cast<int>((unsigned{block[p.byte]} >> p.bit & p.mask) << p.place);
      numbers[p.number] = static_cast<std::int16_t>(is_signed_byte_ ? signed_field(part, 8)
                                                                    : numbers[p.number] + part);
    }
  }

 private:
  struct Piece {
    int number;
    int byte;
    int bit;
    int place;
    unsigned mask;
  };

  int count_;
  bool is_signed_byte_;
  int lowest_;
  std::vector<Piece> pieces_;
};

/// Moves the scales, or the offsets, of one block to and from its bytes.
class ParameterMap {
 public:
  ParameterMap(const Scheme& scheme, int byte, const BitPlanes& planes, bool is_offset)
      : storage_(storage_of(scheme)),
        store_(scheme, storage_),
        nested_(scheme.nested.value_or(NestedScales{1, {}})),
        codes_(planes, nested_.groups, nested_.codes),
        byte_(byte),
        negates_(is_offset && nested_.groups > 1) {}

  int groups() const { return nested_.groups; }

  void write(const char* op, const float* values, std::uint8_t* block) const {
    using V = One<float>;
    float outer = *values;
    if (groups() > 1) {
      outer = outer_scale(nested_, storage_, values).value_or(0);  // QParams has checked it
      std::int16_t codes[kMostNested] = {};
      for (int i = 0; i < groups() && outer != 0; ++i)
        codes[i] = static_cast<std::int16_t>((V(values[i]) / V(outer)).value);
      codes_.write(codes, block);
    }
    const int code = store_.code(negates_ ? (V(0) - V(outer)).value : outer);
    if (storage_.bits == 8 && (code < 0 || code > 254))
      fail(op, {"E8M0 cannot hold the scale ", outer});
    for (int i = 0; i < storage_.bits / 8; ++i)
      block[byte_ + i] = static_cast<std::uint8_t>(code >> 8 * i);
  }

  void read(const std::uint8_t* block, float* values) const {
    using V = One<float>;
    const V outer(store_.value(block[byte_] | (storage_.bits == 16 ? block[byte_ + 1] << 8 : 0)));
    std::int16_t codes[kMostNested] = {1};
    if (groups() > 1) codes_.read(block, codes);
    for (int i = 0; i < groups(); ++i)
      values[i] = (outer * V(negates_ ? -codes[i] : codes[i])).value;
  }

 private:
  const ScaleStorage& storage_;
  ScaleStore store_;
  NestedScales nested_;
  PlaneMap codes_;
  int byte_;
  bool negates_;
};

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
};

inline std::vector<std::uint8_t> encode_gguf(const Layout& codes, const QParams& q) {
  constexpr const char* kOp = "gguf::encode";
  const StandardFloats floats;
  const GgufCodec codec(gguf_block(kOp, q.scheme()));
  const deploy::gguf::Type& type = codec.type;
  check_weight(kOp, codes, q);
  check_row_length(kOp, codes.shape[1], type.block_size);
  std::vector<std::uint8_t> bytes(
      static_cast<std::size_t>(codes.size() / type.block_size * type.block_bytes));
  const std::int64_t repeats =
      codes.size() / type.block_size * codec.scales.groups() / q.grid().elements();
  std::vector<std::int16_t> held;
  for_each_code(codes, [&](std::int64_t i, int code) {
    held.push_back(static_cast<std::int16_t>(code));
    if (static_cast<int>(held.size()) < type.block_size) return;
    const std::int64_t number = i / type.block_size;
    const std::int64_t group = number * codec.scales.groups() / repeats;
    std::uint8_t* block = bytes.data() + number * type.block_bytes;
    codec.codes.write(held.data(), block);
    codec.scales.write(kOp, q.scale().data() + group, block);
    if (has_offset(codec.scheme)) codec.offsets.write(kOp, q.zero_point().data() + group, block);
    held.clear();
  });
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
  detail::CodeRows codes(rows, columns);
  const int groups = codec.scales.groups();
  std::vector<float> scales(static_cast<std::size_t>(blocks * groups));
  std::vector<float> offsets(detail::has_offset(codec.scheme) ? scales.size() : 0);
  for (std::int64_t i = 0; i < blocks; ++i) {
    const std::uint8_t* block = bytes.data() + i * codec.type.block_bytes;
    codec.codes.read(block, codes.data() + i * codec.type.block_size);
    codec.scales.read(block, scales.data() + i * groups);
    if (!offsets.empty()) codec.offsets.read(block, offsets.data() + i * groups);
  }
  return detail::decoded(kOp, std::move(codes), codec.scheme, std::move(scales),
                         std::move(offsets));
}

}  // namespace FAKEQUANT_ABI
}  // namespace deploy::gguf
}  // namespace fakequant
