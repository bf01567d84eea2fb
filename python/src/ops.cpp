// fakequant's forwards and backwards as PyTorch custom ops for the CPU.
#include <array>
#include <climits>
#include <string>

#include "tensors.hpp"

namespace fakequant_torch {
namespace {

Tensor fake_quant(const Tensor& x, const Tensor& scale, const OptionalTensor& zero_point,
                  const Integers& scheme, const OptionalTensor& seed) {
  const fq::QParamsView q{decode(scheme), input(scale), input(zero_point)};
  return map(x, seed,
             [&](auto in, auto y, const auto& options) { fq::fake_quant(in, q, y, options); });
}

Tensor fake_quant_backward(const Tensor& dy, const Tensor& x, const Tensor& scale,
                           const OptionalTensor& zero_point, const Integers& scheme,
                           const OptionalTensor& seed) {
  const fq::QParamsView q{decode(scheme), input(scale), input(zero_point)};
  return map(x, seed, [&](auto in, auto dx, const auto& options) {
    fq::fake_quant_backward(input(dy), in, q, dx, options);
  });
}

Tensor dynamic_fake_quant(const Tensor& x, const Integers& scheme, const OptionalTensor& seed) {
  return map(x, seed, [&](auto in, auto y, const auto& options) {
    fq::dynamic_fake_quant(in, decode(scheme), y, options);
  });
}

Tensor dynamic_fake_quant_backward(const Tensor& dy, const Tensor& x, const Integers& scheme,
                                   const OptionalTensor& seed) {
  return map(x, seed, [&](auto in, auto dx, const auto& options) {
    fq::dynamic_fake_quant_backward(input(dy), in, decode(scheme), dx, options);
  });
}

/// The forward, and a bit for each element that says where its gradient passes.
std::tuple<Tensor, Tensor> fake_quant_with_mask(const Tensor& x, const Integers& scheme,
                                                const OptionalTensor& seed) {
  const std::size_t bytes = fq::SteMask::bytes_for(x.numel());
  const Tensor mask =
      torch::stable::new_zeros(x, {static_cast<std::int64_t>(bytes)}, ScalarType::Byte);
  fq::DynamicBuffers buffers;
  buffers.mask = fq::SteMask(mask.mutable_data_ptr(), bytes);
  const Tensor y = map(x, seed, [&](auto in, auto out, const auto& options) {
    fq::dynamic_fake_quant(in, decode(scheme), out, buffers, options);
  });
  return {y, mask};
}

Tensor apply_mask(const Tensor& dy, const Tensor& mask) {
  STD_TORCH_CHECK(mask.scalar_type() == ScalarType::Byte && mask.is_contiguous(),
                  "fakequant: a mask must be contiguous uint8");
  const fq::SteMask bits(const_cast<void*>(mask.const_data_ptr()),
                         static_cast<std::size_t>(mask.numel()));
  return map(dy, {}, [&](auto in, auto dx, const auto& options) {
    fq::fake_quant_backward(in, bits, dx, options);
  });
}

Tensor lsq(const Tensor& x, const Tensor& scale, const OptionalTensor& zero_point,
           const Integers& scheme, std::optional<double> gradient_scale,
           const OptionalTensor& seed) {
  const fq::LsqParams params{decode(scheme), input(scale), input(zero_point), gradient_scale};
  return map(x, seed,
             [&](auto in, auto y, const auto& options) { fq::lsq(in, params, y, options); });
}

std::tuple<Tensor, Tensor, Tensor> lsq_backward(
    const Tensor& dy, const Tensor& x, const Tensor& scale, const OptionalTensor& zero_point,
    const Integers& scheme, std::optional<double> gradient_scale, const OptionalTensor& seed) {
  const fq::LsqParams params{decode(scheme), input(scale), input(zero_point), gradient_scale};
  const Tensor d_scale = gradient_of(scale, x);
  const Tensor d_zero_point = gradient_of(zero_point, x);
  const Tensor d_x = map(x, seed, [&](auto in, auto dx, const auto& options) {
    fq::lsq_backward(input(dy), in, params, {dx, view<float>(d_scale), view<float>(d_zero_point)},
                     options);
  });
  return {d_x, d_scale, d_zero_point};
}

Tensor dsq(const Tensor& x, const Tensor& alpha, const Tensor& upper, const OptionalTensor& lower,
           const Integers& scheme, const OptionalTensor& seed) {
  const fq::DsqParams params{decode(scheme), input(alpha), input(lower), input(upper)};
  return map(x, seed,
             [&](auto in, auto y, const auto& options) { fq::dsq(in, params, y, options); });
}

std::tuple<Tensor, Tensor, Tensor, Tensor> dsq_backward(const Tensor& dy, const Tensor& x,
                                                        const Tensor& alpha, const Tensor& upper,
                                                        const OptionalTensor& lower,
                                                        const Integers& scheme,
                                                        const OptionalTensor& seed) {
  const fq::DsqParams params{decode(scheme), input(alpha), input(lower), input(upper)};
  const Tensor d_alpha = gradient_of(alpha, x);
  const Tensor d_upper = gradient_of(upper, x);
  const Tensor d_lower = gradient_of(lower, x);
  const Tensor d_x = map(x, seed, [&](auto in, auto dx, const auto& options) {
    fq::dsq_backward(input(dy), in, params,
                     {dx, view<float>(d_alpha), view<float>(d_lower), view<float>(d_upper)},
                     options);
  });
  return {d_x, d_alpha, d_upper, d_lower};
}

Tensor tqt(const Tensor& x, const Tensor& log2_threshold, const Integers& scheme,
           const OptionalTensor& seed) {
  const fq::TqtParams params{decode(scheme), input(log2_threshold)};
  return map(x, seed,
             [&](auto in, auto y, const auto& options) { fq::tqt(in, params, y, options); });
}

std::tuple<Tensor, Tensor> tqt_backward(const Tensor& dy, const Tensor& x,
                                        const Tensor& log2_threshold, const Integers& scheme,
                                        const OptionalTensor& seed) {
  const fq::TqtParams params{decode(scheme), input(log2_threshold)};
  const Tensor d_threshold = gradient_of(log2_threshold, x);
  const Tensor d_x = map(x, seed, [&](auto in, auto dx, const auto& options) {
    fq::tqt_backward(input(dy), in, params, {dx, view<float>(d_threshold)}, options);
  });
  return {d_x, d_threshold};
}

Tensor pact(const Tensor& x, const Tensor& upper, const OptionalTensor& lower,
            const Integers& scheme, const OptionalTensor& seed) {
  const fq::PactParams params{decode(scheme), input(lower), input(upper)};
  return map(x, seed,
             [&](auto in, auto y, const auto& options) { fq::pact(in, params, y, options); });
}

std::tuple<Tensor, Tensor, Tensor> pact_backward(const Tensor& dy, const Tensor& x,
                                                 const Tensor& upper, const OptionalTensor& lower,
                                                 const Integers& scheme,
                                                 const OptionalTensor& seed) {
  const fq::PactParams params{decode(scheme), input(lower), input(upper)};
  const Tensor d_upper = gradient_of(upper, x);
  const Tensor d_lower = gradient_of(lower, x);
  const Tensor d_x = map(x, seed, [&](auto in, auto dx, const auto& options) {
    fq::pact_backward(input(dy), in, params, {dx, view<float>(d_lower), view<float>(d_upper)},
                      options);
  });
  return {d_x, d_upper, d_lower};
}

Tensor pareto(const Tensor& x, const Tensor& alpha, const Integers& scheme,
              const OptionalTensor& seed) {
  const fq::ParetoParams params{decode(scheme), input(alpha)};
  return map(x, seed,
             [&](auto in, auto y, const auto& options) { fq::pareto(in, params, y, options); });
}

std::tuple<Tensor, Tensor> pareto_backward(const Tensor& dy, const Tensor& x, const Tensor& alpha,
                                           const Integers& scheme, const OptionalTensor& seed) {
  const fq::ParetoParams params{decode(scheme), input(alpha)};
  const Tensor d_alpha = gradient_of(alpha, x);
  const Tensor d_x = map(x, seed, [&](auto in, auto dx, const auto& options) {
    fq::pareto_backward(input(dy), in, params, {dx, view<float>(d_alpha)}, options);
  });
  return {d_x, d_alpha};
}

Tensor learned_round(const Tensor& x, const Tensor& v, const Tensor& scale,
                     const OptionalTensor& zero_point, const Integers& scheme, std::int64_t method,
                     const OptionalTensor& seed) {
  const fq::QParamsView q{decode(scheme), input(scale), input(zero_point)};
  return map(x, seed, [&](auto in, auto y, const auto& options) {
    fq::learned_round(in, q, input(v), static_cast<fq::LearnedRounding>(method), y, options);
  });
}

std::tuple<Tensor, Tensor, Tensor, Tensor> learned_round_backward(
    const Tensor& dy, const Tensor& x, const Tensor& v, const Tensor& scale,
    const OptionalTensor& zero_point, const Integers& scheme, std::int64_t method,
    const OptionalTensor& seed) {
  const fq::QParamsView q{decode(scheme), input(scale), input(zero_point)};
  const Tensor d_v = gradient_of(v, x);
  const Tensor d_scale = gradient_of(scale, x);
  const Tensor d_zero_point = gradient_of(zero_point, x);
  const Tensor d_x = map(x, seed, [&](auto in, auto dx, const auto& options) {
    fq::learned_round_backward(
        input(dy), in, q, input(v), static_cast<fq::LearnedRounding>(method),
        {dx, view<float>(d_v), view<float>(d_scale), view<float>(d_zero_point)}, options);
  });
  return {d_x, d_v, d_scale, d_zero_point};
}

Tensor ada_round_initialize(const Tensor& x, const Tensor& scale, const OptionalTensor& zero_point,
                            const Integers& scheme) {
  const fq::QParamsView q{decode(scheme), input(scale), input(zero_point)};
  Tensor v = floats(x, fq::Shape(x.sizes()));
  with_element(x, [&](auto zero) {
    fq::ada_round_initialize(view<const decltype(zero)>(x), q, view<float>(v), on_aten_threads());
  });
  return v;
}

/// The penalty, and its gradient.
std::tuple<Tensor, Tensor> ada_round_penalty(const Tensor& v, double beta) {
  double penalty = 0;
  const Tensor d_v = map(v, {}, [&](auto in, auto dv, const auto& options) {
    penalty = fq::ada_round_penalty(in, beta, 1, dv, options);
  });
  return {tensor_of<float>(v, {}, ScalarType::Float, std::array{static_cast<float>(penalty)}), d_v};
}

Tensor hadamard(const Tensor& x, const OptionalTensor& signs, std::int64_t size, std::int64_t axis,
                bool inverse) {
  const auto within = static_cast<int>(std::clamp<std::int64_t>(axis, INT_MIN, INT_MAX));
  const fq::Rotation rotation{size, input(signs), within};
  return map(x, {}, [&](auto in, auto y, const auto& options) {
    inverse ? fq::inverse_hadamard(in, rotation, y, options)
            : fq::hadamard(in, rotation, y, options);
  });
}

/// Declares an op and its backward, which takes dy and then the same arguments.
template <class Library>
void declare(Library& m, const std::string& name, const std::string& arguments,
             const char* gradients) {
  const std::string rest = arguments + ", Tensor? seed=None) -> ";
  m.def((name + "(Tensor x, " + rest + "Tensor").c_str());
  m.def((name + "_backward(Tensor dy, Tensor x, " + rest + gradients).c_str());
}

}  // namespace

STABLE_TORCH_LIBRARY(fakequant, m) {
  declare(m, "fake_quant", "Tensor scale, Tensor? zero_point, int[] scheme", "Tensor");
  declare(m, "dynamic_fake_quant", "int[] scheme", "Tensor");
  declare(m, "lsq", "Tensor scale, Tensor? zero_point, int[] scheme, float? gradient_scale",
          "(Tensor, Tensor, Tensor)");
  declare(m, "dsq", "Tensor alpha, Tensor upper, Tensor? lower, int[] scheme",
          "(Tensor, Tensor, Tensor, Tensor)");
  declare(m, "tqt", "Tensor log2_threshold, int[] scheme", "(Tensor, Tensor)");
  declare(m, "pact", "Tensor upper, Tensor? lower, int[] scheme", "(Tensor, Tensor, Tensor)");
  declare(m, "pareto", "Tensor alpha, int[] scheme", "(Tensor, Tensor)");
  declare(m, "learned_round",
          "Tensor v, Tensor scale, Tensor? zero_point, int[] scheme, int method",
          "(Tensor, Tensor, Tensor, Tensor)");
  m.def("_fake_quant_with_mask(Tensor x, int[] scheme, Tensor? seed=None) -> (Tensor, Tensor)");
  m.def("_apply_mask(Tensor dy, Tensor mask) -> Tensor");
  m.def("_identity_ste_fake_quant(Tensor x, int[] scheme, Tensor? seed=None) -> Tensor");
  m.def(
      "_ada_round_initialize(Tensor x, Tensor scale, Tensor? zero_point, int[] scheme) -> Tensor");
  m.def("ada_round_penalty(Tensor v, float beta) -> (Tensor, Tensor)");
  m.def("hadamard(Tensor x, Tensor? signs, int size, int axis, bool inverse) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fakequant, CPU, m) {
  m.impl("fake_quant", TORCH_BOX(&fake_quant));
  m.impl("fake_quant_backward", TORCH_BOX(&fake_quant_backward));
  m.impl("dynamic_fake_quant", TORCH_BOX(&dynamic_fake_quant));
  m.impl("dynamic_fake_quant_backward", TORCH_BOX(&dynamic_fake_quant_backward));
  m.impl("lsq", TORCH_BOX(&lsq));
  m.impl("lsq_backward", TORCH_BOX(&lsq_backward));
  m.impl("dsq", TORCH_BOX(&dsq));
  m.impl("dsq_backward", TORCH_BOX(&dsq_backward));
  m.impl("tqt", TORCH_BOX(&tqt));
  m.impl("tqt_backward", TORCH_BOX(&tqt_backward));
  m.impl("pact", TORCH_BOX(&pact));
  m.impl("pact_backward", TORCH_BOX(&pact_backward));
  m.impl("pareto", TORCH_BOX(&pareto));
  m.impl("pareto_backward", TORCH_BOX(&pareto_backward));
  m.impl("learned_round", TORCH_BOX(&learned_round));
  m.impl("learned_round_backward", TORCH_BOX(&learned_round_backward));
  m.impl("_fake_quant_with_mask", TORCH_BOX(&fake_quant_with_mask));
  m.impl("_apply_mask", TORCH_BOX(&apply_mask));
  m.impl("_identity_ste_fake_quant", TORCH_BOX(&dynamic_fake_quant));
  m.impl("_ada_round_initialize", TORCH_BOX(&ada_round_initialize));
  m.impl("ada_round_penalty", TORCH_BOX(&ada_round_penalty));
  m.impl("hadamard", TORCH_BOX(&hadamard));
}

}  // namespace fakequant_torch
