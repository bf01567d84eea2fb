// A scheme with its scales and zero points: y = (q - zero_point) * scale. Under Symmetry::offset
// the zero points are real offsets, and y = q * scale + zero_point.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "fakequant/core/any_view.hpp"
#include "fakequant/core/strided.hpp"
#include "fakequant/scheme/parameter_checks.hpp"

namespace fakequant {
namespace detail {

struct QParamsAccess;

/// Checks the parts of a QParams, and gives it the usual zero points if it has none.
template <class = void>
FAKEQUANT_BOUNDARY void check_qparams(const Scheme& scheme, const std::vector<float>& scale,
                                      std::vector<float>& zero_point, float& tensor_scale) {
  constexpr const char* kOp = "QParams";
  const StandardFloats floats;
  const auto count = static_cast<std::int64_t>(scale.size());
  if (check_scheme(kOp, scheme).granularity.kind == GranularityKind::tensor && count != 1) {
    fail(kOp, {"per_tensor() needs 1 scale, got ", count});
  }
  const auto usual = static_cast<float>(default_zero_point(scheme));
  if (zero_point.empty()) zero_point.assign(scale.size(), usual);
  if (zero_point.size() != scale.size()) {
    fail(kOp, {count, " scales need as many zero points, got ", zero_point.size()});
  }
  tensor_scale = tensor_scale_of(kOp, scheme, tensor_scale);
  check_scales(kOp, scheme, scale.data(), count, tensor_scale);
  check_zero_points(kOp, scheme, zero_point.data(), count);
  if (scheme.symmetry == Symmetry::symmetric) zero_point.assign(scale.size(), usual);  // not -0
}
FAKEQUANT_PREBUILT(check_qparams<>);

/// Any tensor's elements, in row-major order.
template <class X>
FAKEQUANT_INLINE std::vector<float> flat_floats(const X& tensor, Shape& shape) {
  const AnyView any(tensor);
  const StandardFloats floats;
  const Layout& layout = any.layout();
  shape = layout.shape;
  std::vector<float> values(static_cast<std::size_t>(layout.size()));
  if (values.empty()) return values;
  const Strided walk(shape, layout.strides, index_order(shape.rank()));
  walk.for_each_run(0, layout.size(), [&](auto done, auto offset, auto length) {
    const auto* run = static_cast<const ElementOf<X>*>(layout.data) + offset;
    for (std::int64_t i = 0; i < length; ++i)
      values.data()[done + i] = static_cast<float>(run[i * walk.inner_stride()]);
  });
  return values;
}

}  // namespace detail

/// Owns its parameters, which are checked once and never change. They are row-major over the grid.
class QParams {
 public:
  /// Empty, to be assigned to.
  QParams() = default;

  /// With no zero points, each is 0; or mid-range, for a symmetric format of one sign.
  FAKEQUANT_TAGGED FAKEQUANT_NOINLINE QParams(Scheme scheme, std::vector<float> scale,
                                              std::vector<float> zero_point = {},
                                              float tensor_scale = 1)
      : scheme_(std::move(scheme)),
        grid_{scale.size()},
        scale_(std::move(scale)),
        zero_point_(std::move(zero_point)),
        tensor_scale_(tensor_scale) {
    detail::check_qparams(scheme_, scale_, zero_point_, tensor_scale_);
  }

  /// For one group.
  template <class Real, std::enable_if_t<std::is_floating_point_v<Real>, int> = 0>
  FAKEQUANT_TAGGED QParams(Scheme scheme, Real scale)
      : QParams(std::move(scheme), std::vector<float>{detail::nearest_float(scale)}) {}

  template <
      class Real, class Number,
      std::enable_if_t<std::is_floating_point_v<Real> && std::is_arithmetic_v<Number>, int> = 0>
  FAKEQUANT_TAGGED QParams(Scheme scheme, Real scale, Number zero_point)
      : QParams(std::move(scheme), std::vector<float>{detail::nearest_float(scale)},
                std::vector<float>{detail::nearest_float(zero_point)}) {}

  /// From tensors of any kind and element type. If they have two axes or more, those must match the
  /// grid of the tensor that they are used on.
  template <class Scales, class ZeroPoints = std::vector<float>, class = detail::ElementOf<Scales>,
            class = detail::ElementOf<ZeroPoints>>
  FAKEQUANT_TAGGED QParams(Scheme scheme, const Scales& scale, const ZeroPoints& zero_point = {},
                           float tensor_scale = 1)
      : scheme_(std::move(scheme)), tensor_scale_(tensor_scale) {
    detail::check_scale_type("QParams", scheme_, detail::element_type<detail::ElementOf<Scales>>());
    Shape zero_grid;
    scale_ = detail::flat_floats(scale, grid_);
    zero_point_ = detail::flat_floats(zero_point, zero_grid);
    if (grid_.rank() > 1 && zero_grid.rank() > 1 && !detail::same_grid(grid_, zero_grid)) {
      detail::fail("QParams",
                   {"scales of shape ", grid_, " do not go with zero points of shape ", zero_grid});
    }
    detail::check_qparams(scheme_, scale_, zero_point_, tensor_scale_);
  }

  const Scheme& scheme() const { return scheme_; }

  /// The step between integer levels; for other formats, what a level is multiplied by.
  Span<const float> scale() const { return scale_; }

  /// Under `Symmetry::offset`, these are the offsets.
  Span<const float> zero_point() const { return zero_point_; }

  /// What every scale is multiplied by: 1, except for NVFP4.
  float tensor_scale() const { return tensor_scale_; }

  /// The shape of the parameters: one axis if they were given flat.
  const Shape& grid() const { return grid_; }

  /// The same scheme and numbers, whatever shape they came in.
  friend bool operator==(const QParams& a, const QParams& b) {
    const detail::StandardFloats floats;
    return a.scheme_ == b.scheme_ && a.scale_ == b.scale_ && a.zero_point_ == b.zero_point_ &&
           a.tensor_scale_ == b.tensor_scale_;
  }
  friend bool operator!=(const QParams& a, const QParams& b) { return !(a == b); }

 private:
  friend detail::QParamsAccess;

  Scheme scheme_;
  Shape grid_{0};
  std::vector<float> scale_;
  std::vector<float> zero_point_;
  float tensor_scale_ = 1;
};

/// QParams in a framework's own buffers, read and checked at each call. Scales are floats of any
/// width; zero points are integers, floats, or left out.
struct QParamsView {
  Scheme scheme;
  AnyView scale;
  AnyView zero_point = {};
  float tensor_scale = 1;
};

/// What ops take: a QParams or a QParamsView converts to it, for the length of the call.
class AnyQParams {
 public:
  AnyQParams(const QParams& owned) : owned_(&owned) {}
  AnyQParams(const QParamsView& viewed) : viewed_(&viewed) {}

  const Scheme& scheme() const { return owned_ != nullptr ? owned_->scheme() : viewed_->scheme; }

 private:
  friend detail::QParamsAccess;

  const QParams* owned_ = nullptr;
  const QParamsView* viewed_ = nullptr;
};

namespace detail {

struct QParamsAccess {
  /// One of these two is null.
  static const QParams* owned(const AnyQParams& q) { return q.owned_; }
  static const QParamsView* viewed(const AnyQParams& q) { return q.viewed_; }

  /// Takes parameters that are known to be good, and reuses the target's memory. It changes nothing
  /// if it fails.
  template <class T>
  static void assign(QParams& target, const Scheme& scheme, const Shape& grid, const T* scale,
                     const T* zero_point, float tensor_scale = 1) {
    target.scale_.reserve(static_cast<std::size_t>(grid.elements()));
    target.zero_point_.reserve(static_cast<std::size_t>(grid.elements()));
    target.scale_.assign(scale, scale + grid.elements());
    target.zero_point_.assign(zero_point, zero_point + grid.elements());
    target.scheme_ = scheme;
    target.grid_ = grid;
    target.tensor_scale_ = tensor_scale;
  }

  static void reshape(QParams& target, const Shape& grid) { target.grid_ = grid; }

  /// Saves the target in an Undo, before it is given parameters for so many groups.
  template <class Undo>
  static void remember(QParams& target, Undo& undo, std::size_t groups) {
    undo.save(target.scheme_, target.grid_, target.tensor_scale_);
    undo.save_vector(target.scale_, groups);
    undo.save_vector(target.zero_point_, groups);
  }
};

template <class Source, class = void>
inline constexpr bool kFillsQParams = false;
template <class Source>
inline constexpr bool kFillsQParams<
    Source,
    std::void_t<decltype(std::declval<const Source&>().qparams(std::declval<QParams&>()))>> = true;

/// Reuses the memory of `target`, if the source can.
template <class Source>
FAKEQUANT_TAGGED void write_qparams(const Source& source, QParams& target) {
  if constexpr (kFillsQParams<Source>) {
    source.qparams(target);
  } else {
    target = source.qparams();
  }
}

/// What `source.qparams(target)` writes, as a new object.
template <class Source>
FAKEQUANT_TAGGED QParams new_qparams(const Source& source) {
  QParams q;
  source.qparams(q);
  return q;
}

}  // namespace detail
}  // namespace fakequant
