// The ops that find schemes, and the first and last values of what is learned. None has a gradient.
#include <fakequant/model.hpp>
#include <string>

#include "tensors.hpp"

namespace fakequant_torch {
namespace {

Integers parse_scheme(const std::string& text) { return encode(fq::parse_scheme(text)); }

std::string scheme_text(const Integers& scheme) { return to_string(decode(scheme)); }

double bits_per_weight(const Integers& scheme, const Integers& shape) {
  return fq::bits_per_weight(decode(scheme), shape);
}

/// Refuses what no scheme could make good.
void check_method(const std::string& method, const std::string& start) {
  const fq::AnyQuantizer trial(fq::detail::trial_scheme(), method, start);
}

/// A row for each array that the layer learns, in the order of the op's arguments.
Tensor first_parameters(const Tensor& x, const std::string& estimator, const std::string& start,
                        const Integers& scheme) {
  fq::AnyQuantizer layer(decode(scheme), estimator, start);
  layer.set_noise({});
  with_element(x,
               [&](auto zero) { layer.forward(view<const decltype(zero)>(x), on_aten_threads()); });
  STD_TORCH_CHECK(layer.ready(), "fakequant: the first tensor has no finite value to start from");
  std::vector<float> values;
  const std::vector<fq::Parameter> arrays = layer.parameters();
  for (const fq::Parameter& array : arrays)
    values.insert(values.end(), array.values.begin(), array.values.end());
  return tensor_of<float>(x, {arrays.size(), arrays.at(0).values.size()}, ScalarType::Float,
                          values);
}

/// The scales, zero points and scheme that an estimator's arrays stand for.
std::tuple<Tensor, Tensor, Integers> learned_qparams(const Tensor& first,
                                                     const OptionalTensor& second,
                                                     const OptionalTensor& third,
                                                     const std::string& estimator,
                                                     const Integers& code) {
  const fq::Scheme scheme = decode(code);
  const fq::QParams q =
      estimator == "tqt"      ? fq::to_qparams(fq::TqtParams{scheme, input(first)})
      : estimator == "pareto" ? fq::to_qparams(fq::ParetoParams{scheme, input(first)})
      : estimator == "pact"   ? fq::to_qparams(fq::PactParams{scheme, input(second), input(first)})
      : estimator == "dsq"
          ? fq::to_qparams(fq::DsqParams{scheme, input(first), input(third), input(second)})
          : fq::to_qparams(fq::LsqParams{scheme, input(first), input(second)});
  const auto [scale, zero_point] = tensors_of(first, q);
  return {scale, zero_point, encode(q.scheme())};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fakequant, m) {
  m.def("_parse_scheme(str text) -> int[]");
  m.def("_scheme_text(int[] scheme) -> str");
  m.def("_bits_per_weight(int[] scheme, int[] shape) -> float");
  m.def("_check_method(str method, str start) -> ()");
  m.def("_first_parameters(Tensor x, str estimator, str start, int[] scheme) -> Tensor");
  m.def(
      "_learned_qparams(Tensor first, Tensor? second, Tensor? third, str estimator, int[] scheme) "
      "-> (Tensor, Tensor, int[])");
}

STABLE_TORCH_LIBRARY_IMPL(fakequant, CompositeExplicitAutograd, m) {
  m.impl("_parse_scheme", TORCH_BOX(&parse_scheme));
  m.impl("_check_method", TORCH_BOX(&check_method));
  m.impl("_scheme_text", TORCH_BOX(&scheme_text));
  m.impl("_bits_per_weight", TORCH_BOX(&bits_per_weight));
}

STABLE_TORCH_LIBRARY_IMPL(fakequant, CPU, m) {
  m.impl("_first_parameters", TORCH_BOX(&first_parameters));
  m.impl("_learned_qparams", TORCH_BOX(&learned_qparams));
}

}  // namespace fakequant_torch
