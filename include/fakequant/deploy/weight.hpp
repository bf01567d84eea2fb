// What the targets under deploy/ share: a weight as rows of codes, and the refusal of a scheme.
#pragma once

#include <Eigen/Core>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <utility>
#include <vector>

#include "fakequant/ops/pack.hpp"
#include "fakequant/scheme/names.hpp"
#include "fakequant/scheme/parse.hpp"

namespace fakequant {
namespace deploy {

/// A weight of outputs x inputs, as a runtime's bytes hold it. `dequantize` gives its values.
using Decoded =
    QuantizedTensor<Eigen::Matrix<std::int16_t, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>;

}  // namespace deploy

namespace detail::FAKEQUANT_ABI {

using CodeRows = decltype(deploy::Decoded::codes);

/// Refuses codes that are no matrix, or whose shape does not go with their parameters.
inline void check_weight(const char* op, const Layout& codes, const QParams& q) {
  if (codes.shape.rank() != 2) fail(op, {"a weight is outputs x inputs, got ", codes.shape});
  const Scheme& scheme = q.scheme();
  if (codes.size() == 0) fail(op, {"the weight is empty, ", codes.shape});
  check_fits_grid(op, "scales", q.grid(), scheme.granularity, codes.shape,
                  grid_shape(scheme.granularity, codes.shape));
}

/// The number of elements of a matrix that a runtime's description claims.
inline std::int64_t check_extents(const char* op, std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t kMost = std::int64_t{1} << 40;
  if (rows < 1 || columns < 1 || rows > kMost / columns)
    fail(op, {"a weight has from 1 to 2^40 elements, got ", rows, "x", columns});
  return rows * columns;
}

inline void check_count(const char* op, const char* name, std::size_t got, std::int64_t needed) {
  if (static_cast<std::int64_t>(got) != needed)
    fail(op, {"a weight of that shape needs ", needed, " ", name, ", got ", got});
}

inline void check_row_length(const char* op, std::int64_t columns, std::int64_t block) {
  if (columns % block != 0)
    fail(op, {"needs rows of a multiple of ", block, " weights, got ", columns});
}

/// Decoded codes with their parameters, which QParams checks.
inline deploy::Decoded decoded(CodeRows codes, const Scheme& scheme, std::vector<float> scale,
                               std::vector<float> zero_point = {}, float tensor_scale = 1) {
  QParams q(scheme, std::move(scale), std::move(zero_point), tensor_scale);
  QParamsAccess::reshape(q, grid_shape(scheme.granularity, {codes.rows(), codes.cols()}));
  return {std::move(codes), std::move(q)};
}

/// The size of a matrix's groups if they lie along its rows, and else 0.
inline std::int64_t group_size(const Granularity& granularity) {
  const bool along = granularity.kind == GranularityKind::group && std::abs(granularity.axis) == 1;
  return along ? granularity.block[0] : 0;
}

/// Why a target of integer levels with zero points cannot hold a scheme, or null.
inline const char* fault_of_integers(const Scheme& scheme) {
  if (scheme.format.kind() != FormatKind::integer) return "its levels must be integers";
  if (first_width(scheme.format, {8}) == 0) return "its codes must fit in 8 bits";
  if (has_offset(scheme)) return "it has zero points, and no offsets";
  return info(scheme.convention).is_simple() ? nullptr : "it needs the onnx or pytorch convention";
}

/// Of the short names that start with `target`, the one whose scheme is most like this one.
inline const char* nearest_preset(std::string_view target, const Scheme& scheme) {
  const char* nearest = nullptr;
  int least = 0;
  for (const ShortName& row : kShortNames) {
    if (std::string_view(row.name).substr(0, target.size()) != target) continue;
    const Scheme own = parse_scheme(row.name);
    // Each term outweighs all those after it.
    const int distance = 32 * std::abs(own.format.bits() - scheme.format.bits()) +
                         16 * int{own.format.kind() != scheme.format.kind()} +
                         8 * int{has_shift(own) != has_shift(scheme)} +
                         4 * int{own.nested.has_value() != scheme.nested.has_value()} +
                         2 * int{own.format != scheme.format} +
                         int{group_size(own.granularity) != group_size(scheme.granularity)};
    if (nearest != nullptr && distance >= least) continue;
    nearest = row.name;
    least = distance;
  }
  return nearest;
}

[[noreturn]] inline void refuse_scheme(const char* op, const char* target, const Scheme& scheme,
                                       const char* fault) {
  fail(op, {"cannot hold '", scheme, "': ", fault, ". The nearest scheme that it can is ",
            nearest_preset(target, scheme)});
}

/// Writes each code plus `shift` as a field of its row, which starts every `row_bytes`.
inline std::vector<std::uint8_t> packed_rows(const char* op, const Layout& codes,
                                             const Format& format, int shift, int bits,
                                             std::int64_t row_bytes) {
  return pack_op(op, codes, format, {{bits, shift}, codes.shape[1], row_bytes});
}

/// The reverse of `packed_rows`, where the shift is the one that makes the lowest code 0.
inline CodeRows unpacked_rows(const char* op, Span<const std::uint8_t> bytes, const Format& format,
                              std::int64_t rows, std::int64_t columns, int bits,
                              std::int64_t row_bytes) {
  CodeRows codes(rows, columns);
  const auto shift = static_cast<int>(-format.codes().qmin);
  unpack_op(op, bytes, format, {{bits, shift}, columns, row_bytes}, Layout(codes));
  return codes;
}

/// The zero points of a weight with so many rows, as a matrix.
inline CodeRows zero_point_rows(const QParams& q, std::int64_t rows) {
  const auto groups = static_cast<std::int64_t>(q.zero_point().size());
  CodeRows points(rows, groups / rows);
  for (std::int64_t i = 0; i < groups; ++i)
    points.data()[i] = static_cast<std::int16_t>(q.zero_point().data()[i]);
  return points;
}

}  // namespace detail::FAKEQUANT_ABI
}  // namespace fakequant
