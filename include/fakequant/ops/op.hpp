// What every op is written with.
//
// An op is a public template over any tensor, which erases its arguments to Layouts and calls a
// function of the boundary (see core/config.hpp). That function names the kernels only through the
// templates declared here, so in compiled mode a user's file does not have to include them.
//
// An op that also runs on a GPU is a template on `Where`, the type of its options, which chooses
// the back end. What differs between them is a member of the call, or a function overloaded on it.
#pragma once

#include <algorithm>

#include "fakequant/core/arena.hpp"
#include "fakequant/core/instruction_set.hpp"
#include "fakequant/formulas/fake_quant.hpp"
#include "fakequant/formulas/operands.hpp"
#include "fakequant/formulas/scale.hpp"
#include "fakequant/ops/arguments.hpp"
#include "fakequant/scheme/qparams.hpp"

namespace fakequant::detail {

template <class X>
struct RealTensor {
  static_assert(is_real(element_type<ElementOf<X>>()),
                "fakequant: this op takes Eigen::half, Eigen::bfloat16, float or double elements");
  using Compute = ComputeOf<X>;
};

/// The type in which an op on the tensor X computes.
template <class X>
using RealOf = typename RealTensor<X>::Compute;

namespace FAKEQUANT_ABI {

template <class T>
class Call;  // in compiled mode, include <fakequant/extending.hpp> to build a kernel of your own

template <class T, class Where>
struct BackEnd {
  using Type = Call<T>;
};
template <class T, class Where>
using CallOn = typename BackEnd<T, Where>::Type;

template <class T>
const T* read_values(const Layout& tensor, Arena& arena);
template <class T>
void write_values(const T* values, const Layout& tensor, Arena& arena);
template <class T, class Body>
void for_lanes(std::int64_t count, const Body& body);
template <class T>
void store_learned(const Scheme& scheme, const Group<T*>& groups, std::int64_t count, Arena& arena);

template <class Element>
FAKEQUANT_NOINLINE View<const Element> typed_view(const Layout& tensor) {
  return {static_cast<const Element*>(tensor.data), tensor.shape, tensor.strides};
}

/// Calls `fill(view of x, result)` with a new tensor of x's kind and shape, and returns that
/// tensor. Its elements are of type U, or by default of x's type. An expression is evaluated only
/// once.
template <class U = void, class X, class Fill>
FAKEQUANT_INLINE auto filled_like(const X& x, Fill fill) {
  const AnyView input(x);
  auto result = make_like<X, std::conditional_t<std::is_void_v<U>, ElementOf<X>, U>>(input.shape());
  fill(typed_view<ElementOf<X>>(input), result);
  return result;
}

/// Refuses a weight whose groups cannot be its output channels. Blocks can, where the channels lie
/// along two axes: those of a transposed convolution with groups, or of a depth multiplier.
template <class = void>
void check_output_channels(const char* op, const QParams& weight) {
  const Granularity& granularity = weight.scheme().granularity;
  const Shape& block = granularity.block;
  bool fits = !weight.scale().empty() && granularity.kind != GranularityKind::group;
  if (granularity.kind == GranularityKind::block) {
    fits = fits && std::find(block.begin(), block.end(), 1) != block.end();
    for (int axis = 1; axis < block.rank() && weight.grid().rank() == block.rank(); ++axis)
      fits = fits && (block[axis] == 1 || weight.grid()[axis] == 1);
  }
  if (fits) return;
  fail(op, {"the weight needs 1 scale, or 1 for each output channel, got ", weight.scale().size(),
            " ", granularity});
}

/// Room for the gradient of each value of a parameter.
template <class X>
std::vector<RealOf<X>> gradient_for(const AnyView& parameter) {
  return std::vector<RealOf<X>>(static_cast<std::size_t>(parameter.layout().size()));
}

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail

#if defined(FAKEQUANT_KERNELS)
#include "fakequant/ops/call.hpp"
#endif
