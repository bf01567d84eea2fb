// Checks of an op's tensors, parameters and mask.
#pragma once

#include <cstdint>
#include <cstring>

#include "fakequant/core/options.hpp"
#include "fakequant/core/overlap.hpp"
#include "fakequant/formulas/noise.hpp"
#include "fakequant/scheme/format.hpp"
#include "fakequant/scheme/granularity.hpp"

namespace fakequant::detail::FAKEQUANT_ABI {

/// The memory that one call reads and writes.
class Footprint {
 public:
  enum Use { kReadInStep, kRead, kWriteInStep, kWrite };

  /// A tensor that is used "in step" is read or written element by element, in the order of the
  /// traversal. An output that is written in step may be an input that is read in step.
  FAKEQUANT_NOINLINE void add(const char* op, const Layout& tensor, const char* name, Use use) {
    if (tensor.size() == 0) return;
    if (use >= kWriteInStep && may_overlap_itself(tensor)) {
      fail(op, {"the strides of ", name, " make some of its elements share memory"});
    }
    for (int i = 0; i < count_; ++i) {
      const Entry& other = entries_[i];
      if ((use < kWriteInStep && other.use < kWriteInStep) || !may_overlap(tensor, *other.tensor))
        continue;
      const bool in_step = use % 2 == 0 && other.use % 2 == 0;
      if (!in_step) fail(op, {name, " overlaps ", other.name});
      if (!same_elements(tensor, *other.tensor)) {
        fail(op, {name, " partly overlaps ", other.name,
                  ": it must be the same tensor or a separate one"});
      }
    }
    entries_[count_++] = {&tensor, name, use};
  }

 private:
  struct Entry {
    const Layout* tensor;
    const char* name;
    Use use;
  };
  Entry entries_[40];  // enough for the most operands of each kind, and their gradients
  int count_ = 0;
};

inline void check_holds(const char* op, const Layout& tensor, const char* name,
                        const IntFormat& codes) {
  const ElementInfo& type = info(tensor.type);
  if (is_real(tensor.type) || type.lowest > codes.qmin || type.highest < codes.qmax) {
    fail(op, {name, " must be integers that hold [", codes.qmin, ",", codes.qmax, "], got ",
              type.name});
  }
}

/// Parameters and their gradients are never narrower than float. One that is not given passes.
inline void check_float_or_double(const char* op, const Layout& array, const char* name) {
  if (array.type != ElementType::float32 && array.type != ElementType::float64) {
    fail(op, {name, " must be float or double, got ", info(array.type).name});
  }
}

template <class T>
const T* check_finite(const char* op, const T* values, std::int64_t count, const char* name) {
  for (std::int64_t i = 0; i < count; ++i) {
    if (!is_finite(values[i]))
      fail(op, {name, " must be finite, but number ", i, " is ", values[i]});
  }
  return values;
}

inline double check_gradient_scale(const char* op, double factor) {
  if (!is_finite(factor)) fail(op, {"the gradient scale must be finite, got ", factor});
  return factor;
}

inline double check_decay(const char* op, double decay, const char* name = "the decay") {
  if (!is_finite(decay) || decay < 0 || decay > 1)
    fail(op, {name, " must be in [0, 1], got ", decay});
  return decay;
}

inline double check_not_negative(const char* op, const char* name, double value) {
  if (!is_finite(value) || value < 0)
    fail(op, {name, " must be finite and not negative, got ", value});
  return value;
}

FAKEQUANT_COLD inline void check_shard(const char* op, const Shard& shard, const Shape& shape,
                                       const Shape& block) {
  const int rank = shape.rank();
  bool within = shard.origin.rank() == rank && check_shape(op, shard.whole).rank() == rank;
  for (int axis = 0; within && axis < rank; ++axis) {
    within = shard.origin[axis] >= 0 && shard.origin[axis] <= shard.whole[axis] - shape[axis];
  }
  if (!within) {
    fail(op, {"a ", shape, " shard at ", shard.origin, " does not lie within a ", shard.whole,
              " tensor"});
  }
  for (int axis = 0; axis < rank; ++axis) {
    const std::int64_t phase = block[axis] == kWholeAxis ? 0 : shard.origin[axis] % block[axis];
    if (phase != 0 && shape[axis] > block[axis] - phase) {
      fail(op, {"a shard of several groups must start at a multiple of ", block[axis],
                " along axis ", axis, ", got ", shard.origin[axis]});
    }
  }
}

/// The grid of x, with the checks that a Call would make.
inline Shape checked_grid(const char* op, const Layout& x, const Granularity& granularity,
                          const Options& options) {
  const Shape block = block_shape(op, granularity, x.shape);
  if (options.shard) check_shard(op, *options.shard, x.shape, block);
  return count_blocks(x.shape, block);
}

/// The start of a mask. The bits come after it, in the order in which the forward met the elements.
struct alignas(8) MaskHeader {
  std::uint64_t seal = 0;
  std::uint64_t axes = 0;  // one more than each axis of the order, a byte each

  MaskHeader() = default;
  MaskHeader(const Shape& shape, const Shape& order) {
    for (int i = 0; i < order.rank(); ++i)
      axes |= static_cast<std::uint64_t>(order[i] + 1) << (8 * i);
    seal = seal_for(shape);
  }

  std::uint64_t seal_for(const Shape& shape) const {
    return seal_for(shape.rank(), [&](int axis) { return shape[axis]; });
  }

  template <class Extent>
  FAKEQUANT_FORMULA std::uint64_t seal_for(int rank, const Extent& extent) const {
    std::uint64_t hash = mix64(axes);
    FAKEQUANT_ROLLED
    for (int axis = 0; axis < rank; ++axis)
      hash = mix64(hash ^ static_cast<std::uint64_t>(extent(axis)));
    return hash;
  }
};

FAKEQUANT_NOINLINE inline Layout mask_layout(const char* op, const SteMask& mask,
                                             const Shape& shape) {
  const std::size_t needed = SteMask::bytes_for(shape.elements());
  const std::size_t held = mask.data() == nullptr ? 0 : mask.bytes();
  if (held < needed) {
    fail(op, {"the mask of a ", shape, " tensor needs ", needed, " bytes, got ", held});
  }
  return Layout(Span<std::uint8_t>(static_cast<std::uint8_t*>(mask.data()), needed));
}

/// The order of traversal under which the mask was saved.
FAKEQUANT_NOINLINE inline Shape mask_order(const char* op, const SteMask& mask, const Layout& dy,
                                           const Options& /*where*/) {
  const Shape& shape = dy.shape;
  if (shape.elements() == 0) return index_order(shape.rank());
  MaskHeader header;
  std::memcpy(&header, mask_layout(op, mask, shape).data, sizeof header);
  if (header.seal != header.seal_for(shape)) {
    fail(op, {"the mask was not saved by the forward of a ", shape, " tensor"});
  }
  Shape order;
  for (std::uint64_t rest = header.axes; rest != 0; rest >>= 8) {
    order.push_back(static_cast<std::int64_t>(rest & 0xFFU) - 1);
  }
  return order;
}

}  // namespace fakequant::detail::FAKEQUANT_ABI
