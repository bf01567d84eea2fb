// One call of a CUDA op: the checks of its arguments. It never reads an element.
#pragma once

#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "fakequant/cuda/launcher.hpp"
#include "fakequant/ops/lsq.hpp"

namespace fakequant::detail::gpu {
inline namespace FAKEQUANT_ABI {

/// Whether the tensor fills its memory, with its axes in this order.
inline bool is_dense_in(const Layout& tensor, const Shape& order) {
  std::int64_t stride = 1;
  for (int i = order.rank() - 1; i >= 0 && tensor.size() > 0; --i) {
    const int axis = static_cast<int>(order[i]);
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

/// With no arrays yet.
inline DeviceParams params_for(const Scheme& scheme, float tensor_scale = 1) {
  const auto usual = static_cast<float>(default_zero_point(scheme));
  DeviceParams params{nullptr, {}, usual, usual, usual};
  if (has_zero_point(scheme)) {
    params.allows_fractions = allows_any_zero_point(scheme.convention);
    params.lowest_zero_point = params.allows_fractions ? -FLT_MAX : scheme.format.lowest();
    params.highest_zero_point = params.allows_fractions ? FLT_MAX : scheme.format.highest();
  }
  if (uses_reciprocal(scheme.convention)) {
    params.least_scale = static_cast<float>(0x1p-127 / tensor_scale);
  }
  return params;
}

/// The Options and every tensor given to it must outlive it.
template <class X, class Queue>
class DeviceCall {
 public:
  using T = RealOf<X>;
  static_assert(TraitsOf<X>::kInMemory, "fakequant: evaluate an expression on the device first");

  DeviceCall(const char* op, const Queue& queue, const X& x, const Granularity& granularity,
             const Options& options)
      : op_(op),
        queue_(queue),
        options_(options),
        granularity_(check_granularity(op, granularity)),
        x_(x),
        workspace_(queue.workspace()),
        block_(block_shape(op, granularity, x_.shape)),
        grid_(count_blocks(x_.shape, block_)),
        order_(memory_order(x_)),
        index_strides_(row_major_strides(x_.shape, 0)) {
    if (options.shard) check_shard(op, *options.shard, x_.shape, block_);
    if (options.non_finite != nullptr)
      fail(op, {"cannot fill options.non_finite, as it does not wait for the device"});
    if (!is_dense_in(x_, order_)) fail(op, {"x must be dense, with its axes in any order"});
    footprint_.add(op, x_, "x", Footprint::kReadInStep);
    footprint_.add(op, workspace_, "the workspace", Footprint::kWrite);
    operands_.inputs[0] = x_.data;
  }

  const char* op() const { return op_; }
  const Shape& block() const { return block_; }
  const Shape& whole_shape() const { return options_.shard ? options_.shard->whole : x_.shape; }

  void output(const Layout& tensor, const char* name) {
    operands_.output = like_x(tensor, name, Footprint::kWriteInStep);
  }

  void backward(const AnyView& dy, const Gradient& dx) {
    operands_.inputs[1] = like_x(dy.layout(), "dy", Footprint::kReadInStep);
    if (dx.layout().given) output(dx.layout(), "dx");
    operands_.accumulates = dx.accumulates();
  }

  /// An array of one value for each group.
  template <class Value>
  Value* array(const Layout& values, const char* name, Footprint::Use use) {
    if (grid_.elements() > 0) {
      check_fits_grid(op_, name, values.given ? values.shape : Shape{0}, granularity_, x_.shape,
                      grid_);
    }
    if (values.given && values.type != element_type<Value>()) {
      fail(op_,
           {name, " must be ", info(element_type<Value>()).name, ", got ", info(values.type).name});
    }
    if (!is_dense_in(values, index_order(values.shape.rank()))) {
      fail(op_, {name, " must be dense and row-major"});
    }
    footprint_.add(op_, values, name, use);
    return static_cast<Value*>(values.data);
  }

  float* optional_output(const Layout& values, const char* name) {
    return values.given ? array<float>(values, name, Footprint::kWrite) : nullptr;
  }

  ZeroPoints zero_points(const Layout& values, Footprint::Use use) {
    if (!values.given || (use == Footprint::kRead && values.size() == 0)) return {};
    if (is_real(values.type)) return {array<float>(values, "zero points", use), false};
    return {array<std::int32_t>(values, "zero points that are integers", use), true};
  }

  DeviceParams params(const QParamsView& q) {
    check_scales<float>(op_, check_scheme(op_, q.scheme), nullptr, 0, q.tensor_scale);
    DeviceParams params = params_for(q.scheme, q.tensor_scale);
    params.scale = array<float>(q.scale.layout(), "scales", Footprint::kRead);
    params.zero_point = zero_points(q.zero_point.layout(), Footprint::kRead);
    if (params.zero_point.data == nullptr)
      check_zero_points(op_, q.scheme, &params.usual_zero_point, 1);
    return params;
  }

  DeviceParams params(const LsqParams& raw) {
    const Scheme& scheme = Learned<LsqParams>::scheme(op_, raw);
    DeviceParams params{array<float>(raw.scale.layout(), "scales", Footprint::kRead),
                        zero_points(raw.zero_point.layout(), Footprint::kRead),
                        static_cast<float>(fixed_zero_point(scheme)), 0, 0};
    const bool learns = params.zero_point.data != nullptr;
    params.lowest_zero_point = learns ? scheme.format.lowest() : params.usual_zero_point;
    params.highest_zero_point = learns ? scheme.format.highest() : params.usual_zero_point;
    params.least_scale = least_scale(scheme);
    params.is_raw = true;
    return params;
  }

  WriteFit fitter(const Scheme& scheme, const AnyOutput& scale, const AnyOutput& zero_point) {
    if (check_scheme(op_, scheme).scale_rule == ScaleRule::nvfp4) {
      fail(op_, {"nvfp4's tensor scale cannot be fitted on the device; pass it to fake_quant"});
    }
    return {RangeToScale(scheme), optional_output(scale.layout(), "scales"),
            zero_points(zero_point.layout(), Footprint::kWrite)};
  }

  /// Comes after every other check.
  Launcher<ElementOf<X>, Queue> launcher(Rounding rounding = Rounding::half_even) {
    std::int64_t origin = 0;
    if (rounding == Rounding::stochastic) {
      const NoiseSource noise = locate_noise(op_, options_, x_.shape, order_);
      operands_.noise_key = noise.key;
      origin = noise.origin;
      index_strides_ = row_major_strides(whole_shape());
    }
    return {op_, queue_, Geometry(x_.shape, block_, order_, index_strides_, origin), operands_};
  }

 private:
  void* like_x(const Layout& tensor, const char* name, Footprint::Use use) {
    if (!tensor.given) fail(op_, {name, " is missing"});
    if (tensor.shape != x_.shape || tensor.type != x_.type) {
      fail(op_, {name, " must be like x, ", to_string(x_.shape), " ", info(x_.type).name, ", got ",
                 to_string(tensor.shape), " ", info(tensor.type).name});
    }
    if (!is_dense_in(tensor, order_)) fail(op_, {name, " must have the strides of x"});
    footprint_.add(op_, tensor, name, use);
    return tensor.data;
  }

  StandardFloats floats_;
  const char* op_;
  const Queue& queue_;
  const Options& options_;
  Granularity granularity_;
  Layout x_;
  Layout workspace_;
  Shape block_;
  Shape grid_;
  Shape order_;
  Shape index_strides_;
  Footprint footprint_;
  Operands operands_;
};

}  // namespace FAKEQUANT_ABI
}  // namespace fakequant::detail::gpu
