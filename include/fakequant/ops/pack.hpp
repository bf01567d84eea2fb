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

/// One row of all the codes, in two's complement if some are negative.
inline FieldRows as_one_row(const Format& format, int bits, std::int64_t count) {
  const auto sign = static_cast<int>(-field_for(format, bits).qmin);
  return {{bits, sign, sign}, count, divide_up(count * bits, 8)};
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
  return detail::pack_op("pack", layout, format, detail::as_one_row(format, width, layout.size()));
}

/// The reverse of `pack`, into a tensor of the right shape.
template <class Codes, class Code = detail::Writable<Codes>>
FAKEQUANT_TAGGED void unpack(Span<const std::uint8_t> bytes, const Format& format, Codes&& codes,
                             std::optional<int> bits = {}) {
  constexpr const char* kOp = "unpack";
  const detail::Layout layout(codes);
  const detail::Layout packed(bytes);
  const int width = detail::packed_bits(kOp, format, bits);
  const detail::FieldRows rows = detail::as_one_row(format, width, layout.size());
  if (packed.size() != rows.bytes) {
    detail::fail(kOp, {"a ", layout.shape, " tensor of ", width, "-bit codes needs ", rows.bytes,
                       " bytes, got ", bytes.size()});
  }
  detail::check_holds(kOp, layout, "codes", format.codes());
  detail::Footprint footprint;
  footprint.add(kOp, packed, "the bytes", detail::Footprint::kRead);
  footprint.add(kOp, layout, "the codes", detail::Footprint::kWrite);
  detail::unpack_op(kOp, bytes, format, rows, layout);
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
  std::vector<std::uint8_t> bytes(q.scale().size());
  std::uint8_t* byte = bytes.data();
  for (const float scale : q.scale()) {
    const int code = store.code(scale);
    if (code < 0 || code > 254) detail::fail("scale_codes", {"E8M0 cannot hold the scale ", scale});
    *byte++ = static_cast<std::uint8_t>(code);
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
