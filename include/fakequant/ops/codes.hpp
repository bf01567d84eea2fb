// Checking a tensor of codes, and moving it to and from rows of packed fields.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "fakequant/formulas/fields.hpp"
#include "fakequant/ops/op.hpp"

#if defined(FAKEQUANT_KERNELS)
#include "fakequant/kernels/codes.hpp"
#endif

namespace fakequant::detail {

/// Where fields lie: each `length` codes, in row-major order, start a row of so many `bytes`.
struct FieldRows {
  Fields fields;
  std::int64_t length;
  std::int64_t bytes;
};

namespace FAKEQUANT_ABI {

template <class>
class CodeTiles;

}  // namespace FAKEQUANT_ABI

template <class Codes>
FAKEQUANT_INLINE AnyView view_of_codes(const Codes& codes) {
  static_assert(std::is_integral_v<ElementOf<Codes>>, "fakequant: codes are integers");
  return codes;
}

/// Refuses a code that the format does not have.
template <class Lazy = void>
FAKEQUANT_BOUNDARY void check_codes(const char* op, const Layout& codes, const Format& format) {
  const IntFormat range = format.codes();
  const ElementInfo& type = info(codes.type);
  if (codes.size() == 0 || (type.lowest >= range.qmin && type.highest <= range.qmax)) return;
  CodeTiles<Lazy> tiles(codes, memory_order(codes));
  for (std::int64_t first = 0; first < codes.size(); first += tiles.kSize)
    tiles.read(op, format, first, std::min(tiles.kSize, codes.size() - first));
}
FAKEQUANT_PREBUILT(check_codes<>);

/// Checks the codes, and packs them. Zeros fill each row.
template <class Lazy = void>
FAKEQUANT_BOUNDARY std::vector<std::uint8_t> pack_op(const char* op, const Layout& codes,
                                                     const Format& format, const FieldRows& rows) {
  if (codes.size() == 0) return {};
  std::vector<std::uint8_t> bytes(
      static_cast<std::size_t>(codes.size() / rows.length * rows.bytes));
  CodeTiles<Lazy> tiles(codes, index_order(codes.shape.rank()));
  tiles.for_each(rows.length, [&](std::int64_t first, std::int64_t count, std::int64_t row,
                                  std::int64_t column) {
    tiles.pack(op, format, first, count, rows.fields,
               bytes.data() + row * rows.bytes + column / 8 * rows.fields.bits,
               bytes.data() + bytes.size());
  });
  return bytes;
}
FAKEQUANT_PREBUILT(pack_op<>);

/// The reverse of `pack_op`, into a tensor that holds the format's codes. It writes nothing if one
/// of the fields is no such code.
template <class Lazy = void>
FAKEQUANT_BOUNDARY void unpack_op(const char* op, Span<const std::uint8_t> bytes,
                                  const Format& format, const FieldRows& rows,
                                  const Layout& codes) {
  if (codes.size() == 0) return;
  const IntFormat range = format.codes();
  CodeTiles<Lazy> tiles(codes, index_order(codes.shape.rank()));
  const auto pass = [&](bool writes) {
    tiles.for_each(rows.length, [&](std::int64_t first, std::int64_t count, std::int64_t row,
                                    std::int64_t column) {
      tiles.unpack(bytes.data() + row * rows.bytes + column / 8 * rows.fields.bits, bytes.end(),
                   rows.fields, count);
      writes ? tiles.write_unpacked(first, count) : tiles.check_unpacked(op, format, count);
    });
  };
  if (range.qmax - range.qmin + 1 < 1 << rows.fields.bits) pass(false);
  pass(true);
}
FAKEQUANT_PREBUILT(unpack_op<>);

}  // namespace fakequant::detail
