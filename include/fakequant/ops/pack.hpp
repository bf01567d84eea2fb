// The bytes that a deployed model stores: codes of 1 to 8 bits, and block scales.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "fakequant/formulas/scale.hpp"
#include "fakequant/ops/quantize.hpp"

namespace fakequant {
namespace detail::FAKEQUANT_ABI {

/// What a field of so many bits holds: two's complement if some of the format's codes are negative.
inline IntFormat field_for(const Format& format, int bits) {
  return format.codes().qmin < 0 ? qint(bits) : quint(bits);
}

inline bool contains(const IntFormat& outer, const IntFormat& inner) {
  return inner.qmin >= outer.qmin && inner.qmax <= outer.qmax;
}

/// The first of these widths whose field holds every code, or 0.
inline int first_width(const Format& format, std::initializer_list<int> widths) {
  for (const int bits : widths) {
    if (contains(field_for(format, bits), format.codes())) return bits;
  }
  return 0;
}

inline int packed_bits(const char* op, const Format& format, std::optional<int> given) {
  if (given && (*given < 1 || *given > 8)) fail(op, {"needs from 1 to 8 bits, got ", *given});
  const int bits = given ? first_width(format, {*given}) : first_width(format, {2, 4, 5, 6, 7, 8});
  if (bits == 0) fail(op, {"the codes of ", format, " do not fit in ", given.value_or(8), " bits"});
  return bits;
}

/// These two write and read field `index` of a stream that starts at the low bit of its first byte.
/// A field may run into the next byte, and must be zero before it is written.
inline void put_field(std::uint8_t* stream, std::int64_t index, int bits, int value) {
  const int shift = static_cast<int>(index * bits % 8);
  const unsigned placed = (static_cast<unsigned>(value) & ((1U << bits) - 1)) << shift;
  std::uint8_t* at = stream + index * bits / 8;
  at[0] |= static_cast<std::uint8_t>(placed);
  if (shift + bits > 8) at[1] |= static_cast<std::uint8_t>(placed >> 8);
}

inline int get_field(const std::uint8_t* stream, std::int64_t index, int bits) {
  const int shift = static_cast<int>(index * bits % 8);
  const std::uint8_t* at = stream + index * bits / 8;
  return ((at[0] | (shift + bits > 8 ? at[1] << 8 : 0)) >> shift) & ((1 << bits) - 1);
}

/// The value of a field in two's complement.
inline int signed_field(int field, int bits) {
  const int sign = 1 << (bits - 1);
  return (field ^ sign) - sign;
}

/// Calls `visit(i, code)` for each code, in row-major order. They must fit in an int.
template <class Visit>
void for_each_code(const Layout& codes, Visit visit) {
  if (codes.size() == 0) return;
  const Strided walk(codes.shape, codes.strides, index_order(codes.shape.rank()));
  const std::int64_t stride = walk.inner_stride();
  with_integer_type(codes.type, [&](auto zero) {
    walk.for_each_run(
        0, codes.size(), [&](std::int64_t done, std::int64_t offset, std::int64_t length) {
          for (std::int64_t i = 0; i < length; ++i)
            visit(done + i,
                  static_cast<int>(+read_as<decltype(zero)>(codes.data, offset + i * stride)));
        });
  });
}

}  // namespace detail::FAKEQUANT_ABI

/// Packs codes in row-major order, the first in the low bits, as ONNX does. Zeros fill the last
/// byte. By default each code takes 2 bits if the format allows, else 4, else as many as it needs.
template <class Codes, class Code = detail::ElementOf<Codes>>
FAKEQUANT_TAGGED std::vector<std::uint8_t> pack(const Codes& codes, const Format& format,
                                                std::optional<int> bits = {}) {
  const AnyView input = detail::view_of_codes(codes);
  const detail::Layout& layout = input.layout();
  const int width = detail::packed_bits("pack", format, bits);
  detail::check_codes("pack", layout, format);
  std::vector<std::uint8_t> bytes(
      static_cast<std::size_t>(detail::divide_up(layout.size() * width, 8)));
  detail::for_each_code(
      layout, [&](std::int64_t i, int code) { detail::put_field(bytes.data(), i, width, code); });
  return bytes;
}

/// The reverse of `pack`, into a tensor of the right shape.
template <class Codes, class Code = detail::Writable<Codes>>
FAKEQUANT_TAGGED void unpack(Span<const std::uint8_t> bytes, const Format& format, Codes&& codes,
                             std::optional<int> bits = {}) {
  constexpr const char* kOp = "unpack";
  const detail::Layout layout(codes);
  const detail::Layout packed(bytes);
  const int width = detail::packed_bits(kOp, format, bits);
  const std::int64_t needed = detail::divide_up(layout.size() * width, 8);
  if (packed.size() != needed) {
    detail::fail(kOp, {"a ", layout.shape, " tensor of ", width, "-bit codes needs ", needed,
                       " bytes, got ", bytes.size()});
  }
  detail::check_holds(kOp, layout, "codes", format.codes());
  detail::Footprint footprint;
  footprint.add(kOp, packed, "the bytes", detail::Footprint::kRead);
  footprint.add(kOp, layout, "the codes", detail::Footprint::kWrite);
  if (needed == 0) return;

  const bool has_sign = format.codes().qmin < 0;
  std::vector<std::int16_t> fields(static_cast<std::size_t>(layout.size()));
  for (std::size_t i = 0; i < fields.size(); ++i) {
    const int field = detail::get_field(bytes.data(), static_cast<std::int64_t>(i), width);
    fields[i] = static_cast<std::int16_t>(has_sign ? detail::signed_field(field, width) : field);
  }
  detail::check_codes(kOp, detail::view_of_codes(fields), format);
  std::vector<Code> values(fields.size());
  for (std::size_t i = 0; i < fields.size(); ++i) values[i] = static_cast<Code>(fields[i]);
  detail::Strided(layout.shape, layout.strides, detail::index_order(layout.shape.rank()))
      .copy(detail::Strided::Way::scatter, layout.data, sizeof(Code), 0, layout.size(),
            values.data());
}

/// The byte that stores each scale, where that is an E8M0 or an E4M3.
FAKEQUANT_LAZY std::vector<std::uint8_t> scale_codes(const QParams& q) {
  const Scheme& scheme = q.scheme();
  const detail::ScaleStorage& storage = detail::storage_of(scheme);
  if (storage.bits == 32) {
    detail::fail("scale_codes",
                 {"the scales of the ", scheme.scale_rule, " rule are plain floats"});
  }
  if (storage.bits != 8 || scheme.nested)
    detail::fail("scale_codes", {"the scales of '", scheme, "' are not single bytes"});
  const detail::StandardFloats floats;
  const detail::ScaleStore store(scheme, storage);
  std::vector<std::uint8_t> bytes;
  for (const float scale : q.scale()) {
    const int code = store.code(scale);
    if (code < 0 || code > 254) detail::fail("scale_codes", {"E8M0 cannot hold the scale ", scale});
    bytes.push_back(static_cast<std::uint8_t>(code));
  }
  return bytes;
}

/// What a tensor of this shape takes for each element: its codes, with their scales, zero points
/// and offsets as the scheme stores them. It is 0 for an empty tensor.
FAKEQUANT_LAZY double bits_per_weight(const Scheme& scheme, const Shape& tensor) {
  using V = detail::One<double>;
  const detail::StandardFloats floats;
  const detail::ScaleStorage& storage =
      detail::storage_of(detail::check_scheme("bits_per_weight", scheme));
  const std::int64_t groups = grid_shape(scheme.granularity, tensor).elements();
  if (tensor.elements() == 0) return 0;
  V scales = V(groups) * V(storage.bits);
  if (scheme.nested) {
    detail::check_nested_rows("bits_per_weight", scheme, *scheme.nested, tensor);
    scales = scales / V(scheme.nested->groups) + V(groups) * V(Format(scheme.nested->codes).bits());
  }
  V beside = scales + V(storage.has_tensor_scale ? 32 : 0);
  if (scheme.symmetry == Symmetry::offset) beside = beside + scales;
  if (scheme.symmetry == Symmetry::affine) beside = beside + V(groups) * V(scheme.format.bits());
  return (V(scheme.format.bits()) + beside / V(tensor.elements())).value;
}

}  // namespace fakequant
