// One call of a CUDA op: the checks of its arguments. It never reads an element.
#pragma once

#include <cfloat>
#include <cstdint>

#include "fakequant/cuda/launcher.hpp"
#include "fakequant/kernels/noise.hpp"
#include "fakequant/ops/learned.hpp"

namespace fakequant::detail::gpu::FAKEQUANT_ABI {

/// Whether the tensor fills its memory, with its axes in this order.
inline bool is_dense_in(const Layout& tensor, const Shape& order) {
  return tensor.size() == 0 || Strided(tensor.shape, tensor.strides, order).is_dense();
}

/// For an op that makes scales. A thread makes those of its own group, from its range alone.
inline const Scheme& check_device_scales(const char* op, const Scheme& scheme, bool fits) {
  if (check_scheme(op, scheme).nested || (fits && fits_values(scheme))) {
    fail(op, {"the scales of '", scheme, "' are for the CPU to make, as they are nested, searched ",
              "or means; pass them to fake_quant"});
  }
  return scheme;
}

/// The scheme's limits on scales and zero points. The caller fills in the arrays.
inline DeviceParams params_for(const Scheme& scheme, float tensor_scale = 1) {
  const auto usual = static_cast<float>(default_zero_point(scheme));
  DeviceParams params{nullptr, {}, usual, usual, usual};
  params.allows_zero = takes_zero_scales(scheme);
  params.allows_signs = scheme.signed_scales;
  if (has_shift(scheme)) {
    const bool any =
        has_offset(scheme) || info(scheme.convention).zero_point == ConventionRow::kAny;
    params.allows_fractions = any;
    params.lowest_zero_point = any ? -FLT_MAX : static_cast<float>(scheme.format.lowest());
    params.highest_zero_point = any ? FLT_MAX : static_cast<float>(scheme.format.highest());
  }
  if (info(scheme.convention).inverts_scale()) {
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
    operands_.inputs[1] = like_x(dy, "dy", Footprint::kReadInStep);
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

  Numbers zero_points(const Scheme& scheme, const Layout& values, Footprint::Use use) {
    if (!values.given || (use == Footprint::kRead && values.size() == 0)) return {};
    if (has_offset(scheme)) return {array<float>(values, "offsets", use), false};
    if (is_real(values.type)) return {array<float>(values, "zero points", use), false};
    return {array<std::int32_t>(values, "zero points that are integers", use), true};
  }

  DeviceParams params(const QParamsView& q) {
    const float tensor_scale = tensor_scale_of(op_, check_scheme(op_, q.scheme), q.tensor_scale);
    check_scales<float>(op_, q.scheme, nullptr, 0, tensor_scale);
    if (const auto& nested = q.scheme.nested) check_nested_rows(op_, q.scheme, *nested, x_.shape);
    DeviceParams params = params_for(q.scheme, tensor_scale);
    params.scale = array<float>(q.scale.layout(), "scales", Footprint::kRead);
    params.zero_point = zero_points(q.scheme, q.zero_point.layout(), Footprint::kRead);
    if (params.zero_point.data == nullptr && has_offset(q.scheme)) {
      array<float>(q.zero_point.layout(), "offsets", Footprint::kRead);
    } else if (params.zero_point.data == nullptr) {
      check_zero_points(op_, q.scheme, &params.usual_zero_point, 1);
    }
    return params;
  }

  /// The arrays are floats, but one that only affine schemes have is read as zero points are.
  template <class Params, class E = Estimator<Params>>
  RawParams<E> raw_params(const Scheme& scheme, const Params& params) {
    RawParams<E> raw{E(check_device_scales(op_, scheme, false), params),
                     {},
                     ScaleStore(scheme, storage_of(scheme)),
                     has_scale_settings(scheme),
                     has_offset(scheme)};
    for (std::size_t k = 0; k < E::kRaws; ++k) {
      const Layout& values = *E::fields(params)[k];
      raw.arrays[k] = E::kLearned[k].kind == Learned::kIfAffine
                          ? zero_points(scheme, values, Footprint::kRead)
                          : Numbers{array<float>(values, E::kLearned[k].plural, Footprint::kRead)};
    }
    return raw;
  }

  WriteFit fitter(const Scheme& scheme, const AnyOutput& scale, const AnyOutput& zero_point) {
    if (fits_tensor_scale(check_device_scales(op_, scheme, true))) {
      fail(op_, {"nvfp4's tensor scale cannot be fitted on the device; give it in the scheme"});
    }
    return {RangeToScale(scheme), optional_output(scale, "scales"),
            zero_points(scheme, zero_point, Footprint::kWrite)};
  }

  /// Call this last: the launcher writes, so every check must have passed.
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
      fail(op_, {name, " must be like x, ", x_.shape, " ", info(x_.type).name, ", got ",
                 tensor.shape, " ", info(tensor.type).name});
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

// The launches of an estimator whose formula the kernels take, and whose `group` and `gradient` are
// FAKEQUANT_FORMULAs.

template <class Queue, class X, class Params>
void learned_forward(const char* op, const Queue& queue, const X& x, const Params& params,
                     const Layout& y, const Options& options) {
  DeviceCall call(op, queue, x, params.scheme.granularity, options);
  const Scheme scheme = Estimator<Params>::scheme(op, params);
  const auto raw = call.raw_params(scheme, params);
  call.output(y, "y");
  auto launcher = call.launcher(scheme.rounding);
  launcher.map(launcher.forward(scheme), raw);
}

template <class Queue, class X, class Params, class Buffers>
void learned_backward(const char* op, const Queue& queue, const AnyView& dy, const X& x,
                      const Params& params, const Buffers& gradients, const Options& options) {
  using E = Estimator<Params>;
  DeviceCall call(op, queue, x, params.scheme.granularity, options);
  const Scheme scheme = E::scheme(op, params);
  WriteGradients<E> sink{call.raw_params(scheme, params),
                         E::gradient_scale(op, params, call.whole_shape(), call.block()),
                         {}};
  if (options.ste != Ste::clipped) fail(op, {"cannot use Ste::identity"});
  call.backward(dy, gradients.x);
  for (std::size_t k = 0; k < E::kRaws; ++k) {
    const Gradient& target = *E::fields(gradients)[k];
    if (E::kLearned[k].kind != Learned::kIfAffine || sink.params.arrays[k].data != nullptr) {
      sink.targets[k] = {call.optional_output(target.layout(), E::kLearned[k].gradients),
                         target.accumulates()};
    } else if (target.layout().size() > 0) {
      fail(op, {"there are no ", E::kLearned[k].plural, " to take the gradients of"});
    }
  }
  auto launcher = call.launcher(scheme.rounding);
  launcher.map_and_sum(sink.params.estimator.formula(launcher.level_map(scheme)), sink.params,
                       sink);
}

}  // namespace fakequant::detail::gpu::FAKEQUANT_ABI
