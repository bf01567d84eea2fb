// The bytes that a deployed model stores: codes of 2 and 4 bits, and block scales.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "fakequant/formulas/scale.hpp"
#include "fakequant/ops/quantize.hpp"

namespace fakequant {
namespace detail::FAKEQUANT_ABI {

/// The narrower of 2 and 4 bits that holds every code, in two's complement if some are negative.
inline int packed_bits(const char* op, const Format& format) {
  const auto [qmin, qmax] = format.codes();
  for (const int bits : {2, 4}) {
    const IntFormat field = qmin < 0 ? qint(bits) : quint(bits);
    if (qmin >= field.qmin && qmax <= field.qmax) return bits;
  }
  fail(op, {"the codes of ", format, " do not fit in 2 or 4 bits"});
}

}  // namespace detail::FAKEQUANT_ABI

/// Packs codes in row-major order, the first in the low bits, as ONNX does. Each takes 2 bits if
/// the format allows, else 4. Zeros fill the last byte.
template <class Codes, class Code = detail::ElementOf<Codes>>
FAKEQUANT_TAGGED std::vector<std::uint8_t> pack(const Codes& codes, const Format& format) {
  const AnyView input = detail::view_of_codes(codes);
  const detail::Layout& layout = input.layout();
  const int bits = detail::packed_bits("pack", format);
  detail::check_codes("pack", layout, format);
  std::vector<std::uint8_t> bytes(
      static_cast<std::size_t>(detail::divide_up(layout.size() * bits, 8)));
  if (bytes.empty()) return bytes;
  const detail::Strided walk(layout.shape, layout.strides,
                             detail::index_order(layout.shape.rank()));
  walk.for_each_run(
      0, layout.size(), [&](std::int64_t done, std::int64_t offset, std::int64_t length) {
        for (std::int64_t i = 0; i < length; ++i) {
          const Code code = static_cast<const Code*>(layout.data)[offset + i * walk.inner_stride()];
          const auto bit = static_cast<std::size_t>((done + i) * bits);
          bytes[bit / 8] |= static_cast<std::uint8_t>(
              (static_cast<unsigned>(+code) & ((1U << bits) - 1)) << bit % 8);
        }
      });
  return bytes;
}

/// The reverse of `pack`, into a tensor of the right shape.
template <class Codes, class Code = detail::Writable<Codes>>
FAKEQUANT_TAGGED void unpack(Span<const std::uint8_t> bytes, const Format& format, Codes&& codes) {
  constexpr const char* kOp = "unpack";
  const detail::Layout layout(codes);
  const detail::Layout packed(bytes);
  const int bits = detail::packed_bits(kOp, format);
  const std::int64_t needed = detail::divide_up(layout.size() * bits, 8);
  if (packed.size() != needed) {
    detail::fail(kOp, {"a ", layout.shape, " tensor of ", bits, "-bit codes needs ", needed,
                       " bytes, got ", bytes.size()});
  }
  detail::check_holds(kOp, layout, "codes", format.codes());
  detail::Footprint footprint;
  footprint.add(kOp, packed, "the bytes", detail::Footprint::kRead);
  footprint.add(kOp, layout, "the codes", detail::Footprint::kWrite);
  if (needed == 0) return;

  const int sign = format.codes().qmin < 0 ? 1 << (bits - 1) : 0;
  std::vector<Code> values(static_cast<std::size_t>(layout.size()));
  for (std::size_t i = 0, bit = 0; i < values.size(); ++i, bit += static_cast<std::size_t>(bits)) {
    values[i] =
        static_cast<Code>((((bytes[bit / 8] >> bit % 8) & ((1 << bits) - 1)) ^ sign) - sign);
  }
  detail::check_codes(kOp, detail::view_of_codes(values), format);
  detail::Strided(layout.shape, layout.strides, detail::index_order(layout.shape.rank()))
      .copy(detail::Strided::Way::scatter, layout.data, sizeof(Code), 0, layout.size(),
            values.data());
}

/// The byte that stores each scale: E8M0 under an MX rule, and E4M3 under NVFP4's.
FAKEQUANT_LAZY std::vector<std::uint8_t> scale_codes(const QParams& q) {
  const Scheme& scheme = q.scheme();
  if (detail::storage_of(scheme).bits != 8) {
    detail::fail("scale_codes",
                 {"the scales of the ", scheme.scale_rule, " rule are plain floats"});
  }
  const detail::ScaleStore store(scheme);
  std::vector<std::uint8_t> bytes;
  for (const float scale : q.scale()) {
    const int code = store.code(scale);
    if (code < 0 || code > 254) detail::fail("scale_codes", {"E8M0 cannot hold the scale ", scale});
    bytes.push_back(static_cast<std::uint8_t>(code));
  }
  return bytes;
}

}  // namespace fakequant
