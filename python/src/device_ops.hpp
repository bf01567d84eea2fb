// The ops of a training step, for any device. A `Device` is made from an op's first tensor, and has
//
//     where(options, result)   the last argument of the library's ops, which says where they run
//     store(params, buffers)   writes the scales and zero points that LsqParams stand for
//     kReturns                 whether the library returns a total, or else writes it to `result`
#pragma once

#include <array>
#include <climits>
#include <cstddef>
#include <fakequant/ops/ranges.hpp>
#include <fakequant/ops/span.hpp>
#include <string>
#include <tuple>

#include "tensors.hpp"

namespace fakequant_torch {

/// One call of an op: its first tensor, and the others, which must lie on the same device.
template <class Device>
class Call {
 public:
  /// `seed` is one int64, for stochastic rounding.
  explicit Call(const Tensor& first, const OptionalTensor& seed = {})
      : first_(first), device_(first) {
    options_.keeps_infinities = true;  // for masks, and so that a loss scaler sees an overflow
    options_.ste = fq::Ste::clipped;   // autograd needs no op for the identity
    if (!seed) return;
    STD_TORCH_CHECK(seed->scalar_type() == ScalarType::Long && seed->numel() == 1,
                    "fakequant: the seed must be one int64");
    options_.noise = fq::Noise{};
    options_.seed_offset = static_cast<const std::uint64_t*>(beside(*seed).const_data_ptr());
  }

  const Device& device() const { return device_; }
  auto where(const fq::detail::Layout* result = nullptr) const {
    return device_.where(options_, result);
  }

  fq::AnyView x() const {
    return with_element(first_,
                        [&](auto zero) { return fq::AnyView(view<const decltype(zero)>(first_)); });
  }

  const Tensor& beside(const Tensor& tensor) const {
    STD_TORCH_CHECK(tensor.is_cpu() == first_.is_cpu() &&
                        (tensor.is_cpu() || tensor.get_device_index() == first_.get_device_index()),
                    "fakequant: all the tensors of an op must be on one device");
    return tensor;
  }

  fq::AnyView operator()(const OptionalTensor& tensor) const {
    return tensor ? input(beside(*tensor)) : fq::AnyView();
  }

  /// Returns a tensor with the type and layout of x, filled by `op(x, result, where)`.
  template <class Op>
  Tensor map(const Op& op) const {
    Tensor result = torch::stable::empty_like(first_);
    with_element(first_, [&](auto zero) { op(x(), view<decltype(zero)>(result), where()); });
    return result;
  }

 private:
  const Tensor& first_;
  Device device_;
  fq::Options options_;
};

template <class>
using TensorFor = Tensor;

/// An estimator's two ops. `Raws` are the types of its arrays, in the order of its descriptor.
/// `Setting` is none, or its gradient scale.
template <class Device, class Params, class Raws, class... Setting>
struct Learned;

template <class Device, class Params, class... Raw, class... Setting>
struct Learned<Device, Params, std::tuple<Raw...>, Setting...> {
  using E = fq::experimental::Estimator<Params>;

  static Params params_of(const Call<Device>& call, const Integers& scheme, const Raw&... raws,
                          Setting... setting) {
    Params params{};
    params.scheme = decode(scheme);
    std::size_t k = 0;
    ((*E::fields(params)[k++] = call(raws)), ...);
    ((params.gradient_scale = setting), ...);
    return params;
  }

  static Tensor forward(const Tensor& x, const Raw&... raws, const Integers& scheme,
                        Setting... setting, const OptionalTensor& seed) {
    const Call<Device> call(x, seed);
    const Params params = params_of(call, scheme, raws..., setting...);
    return call.map([&](const fq::AnyView& in, const fq::AnyOutput& y, const auto& where) {
      fq::detail::learned_forward_op<float>(in, params, y, where);
    });
  }

  static std::tuple<Tensor, TensorFor<Raw>...> backward(const Tensor& dy, const Tensor& x,
                                                        const Raw&... raws, const Integers& scheme,
                                                        Setting... setting,
                                                        const OptionalTensor& seed) {
    const Call<Device> call(x, seed);
    const Params params = params_of(call, scheme, raws..., setting...);
    const std::array gradients{gradient_of(raws, x)...};
    std::array<fq::Gradient, sizeof...(Raw)> targets;
    std::array<const fq::Gradient*, sizeof...(Raw)> pointers{};
    for (std::size_t k = 0; k < gradients.size(); ++k)
      pointers[k] = &(targets[k] = view<float>(gradients[k]));
    const Tensor d_x =
        call.map([&](const fq::AnyView& in, const fq::Gradient& dx, const auto& where) {
          fq::detail::learned_backward_op<float>(call(dy), in, params, dx, pointers.data(), where);
        });
    return std::tuple_cat(std::tuple(d_x), gradients);
  }

  template <class Library>
  static void bind(Library& m) {
    m.impl(E::kNames.forward, &boxed<&forward>);
    m.impl(E::kNames.backward, &boxed<&backward>);
  }
};

template <class Device>
struct DeviceOps {
  using Call = fakequant_torch::Call<Device>;
  using In = const fq::AnyView&;
  using Out = const fq::AnyOutput&;
  using Pair = std::tuple<Tensor, Tensor>;

  static Tensor fake_quant(const Tensor& x, const Tensor& scale, const OptionalTensor& zero_point,
                           const Integers& scheme, const OptionalTensor& seed) {
    const Call call(x, seed);
    const fq::QParamsView q{decode(scheme), call(scale), call(zero_point)};
    return call.map([&](In in, Out y, const auto& where) {
      fq::detail::fake_quant_op<float>(in, q, y, nullptr, where);
    });
  }

  static Tensor fake_quant_backward(const Tensor& dy, const Tensor& x, const Tensor& scale,
                                    const OptionalTensor& zero_point, const Integers& scheme,
                                    const OptionalTensor& seed) {
    const Call call(x, seed);
    const fq::QParamsView q{decode(scheme), call(scale), call(zero_point)};
    return call.map([&](In in, const fq::Gradient& dx, const auto& where) {
      fq::detail::fake_quant_backward_op<float>(call(dy), in, q, dx, where);
    });
  }

  static Tensor dynamic(const Call& call, const Integers& scheme,
                        const fq::DynamicBuffers& buffers) {
    return call.map([&](In in, Out y, const auto& where) {
      fq::detail::dynamic_op<float>(in, decode(scheme), y, buffers, nullptr, where);
    });
  }

  static Tensor dynamic_fake_quant(const Tensor& x, const Integers& scheme,
                                   const OptionalTensor& seed) {
    return dynamic(Call(x, seed), scheme, {});
  }

  static Tensor dynamic_fake_quant_backward(const Tensor& dy, const Tensor& x,
                                            const Integers& scheme, const OptionalTensor& seed) {
    const Call call(x, seed);
    return call.map([&](In in, const fq::Gradient& dx, const auto& where) {
      fq::detail::dynamic_backward_op<float>(call(dy), in, decode(scheme), dx, where);
    });
  }

  /// The forward, and a bit for each element that says where its gradient passes.
  static Pair fake_quant_with_mask(const Tensor& x, const Integers& scheme,
                                   const OptionalTensor& seed) {
    const std::size_t bytes = fq::SteMask::bytes_for(x.numel());
    Tensor mask = torch::stable::new_empty(x, {static_cast<std::int64_t>(bytes)}, ScalarType::Byte);
    if (x.numel() % 32 != 0 || x.numel() == 0)
      torch::stable::zero_(mask);  // some bits stand for nothing
    fq::DynamicBuffers buffers;
    buffers.mask = fq::SteMask(mask.mutable_data_ptr(), bytes);
    return {dynamic(Call(x, seed), scheme, buffers), mask};
  }

  static Tensor apply_mask(const Tensor& dy, const Tensor& mask) {
    STD_TORCH_CHECK(mask.scalar_type() == ScalarType::Byte && mask.is_contiguous(),
                    "fakequant: a mask must be contiguous uint8");
    const Call call(dy);
    const fq::SteMask bits(const_cast<void*>(call.beside(mask).const_data_ptr()),
                           static_cast<std::size_t>(mask.numel()));
    return call.map([&](In in, const fq::Gradient& dx, const auto& where) {
      fq::detail::pass_op<float>("fake_quant_backward", in, &bits, dx, where);
    });
  }

  static Tensor learned_round(const Tensor& x, const Tensor& v, const Tensor& scale,
                              const OptionalTensor& zero_point, const Integers& scheme,
                              std::int64_t method, const OptionalTensor& seed) {
    const Call call(x, seed);
    const fq::QParamsView q{decode(scheme), call(scale), call(zero_point)};
    return call.map([&](In in, Out y, const auto& where) {
      fq::detail::learned_round_op<float>(in, q, call(v), static_cast<fq::LearnedRounding>(method),
                                          y, where);
    });
  }

  static std::tuple<Tensor, Tensor, Tensor, Tensor> learned_round_backward(
      const Tensor& dy, const Tensor& x, const Tensor& v, const Tensor& scale,
      const OptionalTensor& zero_point, const Integers& scheme, std::int64_t method,
      const OptionalTensor& seed) {
    const Call call(x, seed);
    const fq::QParamsView q{decode(scheme), call(scale), call(zero_point)};
    const Tensor d_v = gradient_of(v, x);
    const Tensor d_scale = gradient_of(scale, x);
    const Tensor d_zero_point = gradient_of(zero_point, x);
    const Tensor d_x = call.map([&](In in, const fq::Gradient& dx, const auto& where) {
      fq::detail::learned_round_backward_op<float>(
          call(dy), in, q, call(v), static_cast<fq::LearnedRounding>(method),
          {dx, view<float>(d_v), view<float>(d_scale), view<float>(d_zero_point)}, where);
    });
    return {d_x, d_v, d_scale, d_zero_point};
  }

  static Tensor ada_round_initialize(const Tensor& x, const Tensor& scale,
                                     const OptionalTensor& zero_point, const Integers& scheme) {
    const Call call(x);
    const fq::QParamsView q{decode(scheme), call(scale), call(zero_point)};
    Tensor v = floats(x, fq::Shape(x.sizes()));
    fq::detail::ada_round_initialize_op<float>(call.x(), q, fq::AnyOutput(view<float>(v)),
                                               call.where());
    return v;
  }

  /// The penalty, and its gradient.
  static Pair ada_round_penalty(const Tensor& v, double beta) {
    const Call call(v);
    const Tensor penalty = floats(v, {});
    const fq::detail::Layout result(view<float>(penalty));
    const Tensor d_v = call.map([&](In in, const fq::Gradient& dv, const auto& /*where*/) {
      const double sum =
          fq::detail::ada_round_penalty_op<float>(in, beta, 1, dv, call.where(&result));
      if (Device::kReturns) *view<float>(penalty).data() = static_cast<float>(sum);
    });
    return {penalty, d_v};
  }

  static Tensor hadamard(const Tensor& x, const OptionalTensor& signs, std::int64_t size,
                         std::int64_t axis, bool inverse) {
    const Call call(x);
    const auto within = static_cast<int>(std::clamp<std::int64_t>(axis, INT_MIN, INT_MAX));
    return call.map([&](In in, Out y, const auto& where) {
      fq::detail::hadamard_op<float>(in, {size, call(signs), within}, inverse, y, where);
    });
  }

  /// Returns scales and zero points of this shape, filled by `op(buffers)`.
  template <class Op>
  static Pair parameters(const Tensor& neighbour, const fq::Shape& shape, const Op& op) {
    const Tensor scale = floats(neighbour, shape);
    const Tensor zero_point = floats(neighbour, shape);
    op(fq::DynamicBuffers{view<float>(scale), view<float>(zero_point)});
    return {scale, zero_point};
  }

  static Pair dynamic_qparams(const Tensor& x, const Integers& code) {
    const Call call(x);
    const fq::Scheme scheme = with_tensor_scale("dynamic_qparams", decode(code));
    return parameters(x, fq::grid_shape(scheme.granularity, x.sizes()), [&](const auto& buffers) {
      fq::detail::dynamic_qparams_op<float>(call.x(), scheme, buffers, nullptr, call.where());
    });
  }

  static Tensor tensor_scale(const Tensor& x, const Integers& scheme) {
    const Call call(x);
    Tensor result = floats(x, {});
    fq::detail::dynamic_qparams_op<float>(call.x(), decode(scheme), {{}, {}, view<float>(result)},
                                          nullptr, call.where());
    return result;
  }

  /// The scales and zero points that LSQ would make of these.
  static Pair stored(const Tensor& scale, const OptionalTensor& shift, const Integers& scheme) {
    const Call call(scale);
    return parameters(scale, scale.sizes(), [&](const auto& buffers) {
      call.device().store(fq::LsqParams{decode(scheme), call(scale), call(shift)}, buffers);
    });
  }

  /// See ColumnSpan. With an `importance` it writes the parameters, and else it reads them.
  static Tensor round_span(const Tensor& w, const Tensor& column, const Tensor& factor,
                           const OptionalTensor& importance, const Tensor& scale,
                           const Tensor& zero_point, const Integers& scheme) {
    const Call call(w);
    const auto dense = [&](const Tensor& tensor, const fq::Shape& shape) {
      STD_TORCH_CHECK(tensor.scalar_type() == ScalarType::Float && tensor.is_contiguous() &&
                          fq::Shape(tensor.sizes()) == shape,
                      "fakequant: a span's tensors must be contiguous float32, and fit each other");
      return static_cast<float*>(call.beside(tensor).mutable_data_ptr());
    };
    const std::int64_t rows = w.size(0);
    const std::int64_t width = w.size(1);
    const std::int64_t groups = scale.size(1);
    STD_TORCH_CHECK(column.scalar_type() == ScalarType::Long && column.is_contiguous() &&
                        column.numel() == width,
                    "fakequant: a span needs an int64 column for each place");
    const Tensor y = floats(w, {rows, width});
    const fq::detail::ColumnSpan span{
        rows,
        width,
        groups,
        dense(w, {rows, width}),
        static_cast<const std::int64_t*>(call.beside(column).const_data_ptr()),
        dense(factor, {width, width}),
        importance ? dense(*importance, {width}) : nullptr,
        dense(scale, {rows, groups}),
        dense(zero_point, {rows, groups}),
        dense(y, {rows, width})};
    fq::detail::round_span_op<float>(with_tensor_scale("round_span", decode(scheme)), span,
                                     call.where());
    return y;
  }

  /// One of the two columns of a table of ranges.
  template <class T>
  static fq::View<T> ends_of(const Tensor& ranges, std::int64_t side) {
    STD_TORCH_CHECK(
        ranges.scalar_type() == ScalarType::Double && ranges.dim() == 2 && ranges.size(1) == 2,
        "fakequant: ranges are float64, with two columns");
    return fq::view(view<T>(ranges).data() + side * ranges.stride(1), {ranges.size(0)},
                    {ranges.stride(0)});
  }

  /// A row for each group, with the ends of its range; +inf and -inf if it has no finite value.
  static Tensor ranges(const Tensor& x, const Integers& code) {
    const Call call(x);
    const fq::Scheme scheme = with_tensor_scale("FakeQuantize", decode(code));
    const fq::Granularity& groups =
        fq::detail::check_positive_scheme("FakeQuantize", scheme).granularity;
    Tensor found = torch::stable::new_empty(x, {fq::grid_shape(groups, x.sizes()).elements(), 2},
                                            ScalarType::Double);
    fq::detail::min_max_op<float>(call.x(), groups, fq::AnyOutput(ends_of<double>(found, 0)),
                                  fq::AnyOutput(ends_of<double>(found, 1)), call.where());
    return found;
  }

  /// Moves such rows toward those of a new step, and returns their scales and zero points.
  static Pair average_ranges(const Tensor& held, const OptionalTensor& step, const Integers& scheme,
                             double decay) {
    const Call call(held);
    const auto read = [&](const Tensor& rows, int side) {
      return fq::AnyView(ends_of<const double>(call.beside(rows), side));
    };
    if (step) {
      fq::detail::moving_average_op(read(*step, 0), read(*step, 1), decay,
                                    fq::AnyOutput(ends_of<double>(held, 0)),
                                    fq::AnyOutput(ends_of<double>(held, 1)), call.where());
    }
    return parameters(held, {held.size(0)}, [&](const auto& buffers) {
      fq::detail::range_qparams_op(read(held, 0), read(held, 1), decode(scheme), buffers,
                                   call.where());
    });
  }

  template <class Library>
  static void bind(Library& m) {
    using One = std::tuple<Tensor>;
    using OneOrTwo = std::tuple<Tensor, OptionalTensor>;
    Learned<Device, fq::LsqParams, OneOrTwo, std::optional<double>>::bind(m);
    Learned<Device, fq::DsqParams, std::tuple<Tensor, Tensor, OptionalTensor>>::bind(m);
    Learned<Device, fq::TqtParams, One>::bind(m);
    Learned<Device, fq::PactParams, OneOrTwo>::bind(m);
    Learned<Device, fq::ParetoParams, One>::bind(m);
    m.impl("fake_quant", &boxed<&fake_quant>);
    m.impl("fake_quant_backward", &boxed<&fake_quant_backward>);
    m.impl("dynamic_fake_quant", &boxed<&dynamic_fake_quant>);
    m.impl("dynamic_fake_quant_backward", &boxed<&dynamic_fake_quant_backward>);
    m.impl("learned_round", &boxed<&learned_round>);
    m.impl("learned_round_backward", &boxed<&learned_round_backward>);
    m.impl("_fake_quant_with_mask", &boxed<&fake_quant_with_mask>);
    m.impl("_apply_mask", &boxed<&apply_mask>);
    m.impl("_identity_ste_fake_quant", &boxed<&dynamic_fake_quant>);
    m.impl("_ada_round_initialize", &boxed<&ada_round_initialize>);
    m.impl("ada_round_penalty", &boxed<&ada_round_penalty>);
    m.impl("hadamard", &boxed<&hadamard>);
    m.impl("dynamic_qparams", &boxed<&dynamic_qparams>);
    m.impl("_tensor_scale", &boxed<&tensor_scale>);
    m.impl("_stored", &boxed<&stored>);
    m.impl("_round_span", &boxed<&round_span>);
    m.impl("_ranges", &boxed<&ranges>);
    m.impl("_average_ranges", &boxed<&average_ranges>);
  }
};

}  // namespace fakequant_torch
