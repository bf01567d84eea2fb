// Block Hadamard rotation, which spreads an outlier over its neighbours.
#pragma once

#include <cmath>
#include <cstdint>

#include "fakequant/ops/op.hpp"

#if defined(FAKEQUANT_KERNELS)
#include "fakequant/kernels/hadamard.hpp"
#endif

namespace fakequant {

/// Each run of `size` neighbours along the axis is multiplied by R = D S / sqrt(size), where S is
/// Sylvester's Hadamard matrix, and D has the `signs` on its diagonal.
struct Rotation {
  std::int64_t size;   ///< a power of two from 2 to 4096, which divides the axis
  AnyView signs = {};  ///< `size` numbers, each 1 or -1; by default all are 1
  int axis = -1;
};

namespace detail {
namespace FAKEQUANT_ABI {

template <class T>
void rotate_runs(const Layout& x, int axis, std::int64_t size, const T* signs, bool inverse,
                 const Layout& y, const Executor& executor);

/// The arguments of a rotation, checked but for the values of the signs.
struct RotationCall {
  const Layout& x;
  int axis;
  std::int64_t size;
  const Layout& signs;
  bool inverse;
  const Layout& y;
};

template <class T>
void rotate(Call<T>& call, const RotationCall& given) {
  const T* signs = given.signs.given ? read_values<T>(given.signs, call.arena()) : nullptr;
  for (std::int64_t i = 0; i < given.signs.size(); ++i) {
    if (!(magnitude(One<T>(signs[i])) == One<T>(1)).set)
      fail(call.op(), {"each sign must be 1 or -1, but number ", i, " is ", signs[i]});
  }
  if (call.empty()) return;
  rotate_runs<T>(given.x, given.axis, given.size, signs, given.inverse, given.y,
                 call.options().executor);
}

}  // namespace FAKEQUANT_ABI

template <class T, class Where = Options>
FAKEQUANT_BOUNDARY void hadamard_op(const Layout& x, const Rotation& rotation, bool inverse,
                                    const Layout& y, const Where& options) {
  constexpr std::int64_t kLongest = 4096;
  const char* op = inverse ? "inverse_hadamard" : "hadamard";
  const std::int64_t size = rotation.size;
  if (size < 2 || size > kLongest || (size & (size - 1)) != 0)
    fail(op, {"the size must be a power of two from 2 to ", kLongest, ", got ", size});
  CallOn<T, Where> call(op, x, per_group(rotation.axis, size), options);
  const int axis = rotation.axis < 0 ? rotation.axis + x.shape.rank() : rotation.axis;
  if (x.shape[axis] % size != 0)
    fail(op, {"runs of ", size, " do not fill axis ", axis, " of a ", x.shape, " tensor"});
  call.output(y, "y");
  const Layout& given = rotation.signs;
  if (given.given && given.size() != size) fail(op, {"needs ", size, " signs, got ", given.size()});
  call.other_input(given, "the signs");
  rotate(call, RotationCall{x, axis, size, given, inverse, y});
}
FAKEQUANT_PREBUILT_OP(hadamard_op);

}  // namespace detail

inline namespace FAKEQUANT_ABI {

/// y = x R. Rotating both operands of a product along the summed axis keeps the product.
template <class X>
void hadamard(const X& x, const Rotation& rotation, const AnyOutput& y,
              const Options& options = {}) {
  detail::hadamard_op<detail::RealOf<X>>(AnyView(x), rotation, false, y, options);
}

template <class X>
detail::Owning<X> hadamard(const X& x, const Rotation& rotation, const Options& options = {}) {
  return detail::filled_like(x,
                             [&](const auto& in, auto& y) { hadamard(in, rotation, y, options); });
}

/// y = x R'. R is orthogonal, so this is also the backward of `hadamard`, and that of this.
template <class X>
void inverse_hadamard(const X& x, const Rotation& rotation, const AnyOutput& y,
                      const Options& options = {}) {
  detail::hadamard_op<detail::RealOf<X>>(AnyView(x), rotation, true, y, options);
}

template <class X>
detail::Owning<X> inverse_hadamard(const X& x, const Rotation& rotation,
                                   const Options& options = {}) {
  return detail::filled_like(
      x, [&](const auto& in, auto& y) { inverse_hadamard(in, rotation, y, options); });
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant
