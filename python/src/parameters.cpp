// The ops that find schemes and parameters. None has a gradient.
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

fq::QParams fit(const Tensor& x, const fq::Scheme& scheme) {
  return with_element(x, [&](auto zero) {
    return fq::dynamic_qparams(view<const decltype(zero)>(x), scheme, on_aten_threads());
  });
}

std::tuple<Tensor, Tensor> dynamic_qparams(const Tensor& x, const Integers& scheme) {
  return tensors_of(x, fit(x, with_tensor_scale("dynamic_qparams", decode(scheme))));
}

double tensor_scale(const Tensor& x, const Integers& scheme) {
  return fit(x, decode(scheme)).tensor_scale();
}

/// A row for each group, with the ends of its range; +inf and -inf if it has met no finite value.
template <class Observer>
Tensor ends_of(const Tensor& neighbour, const Observer& observer) {
  std::vector<double> ends;
  for (std::size_t i = 0; i < observer.lower().size(); ++i)
    ends.insert(ends.end(), {observer.lower()[i], observer.upper()[i]});
  return tensor_of<double>(neighbour, {observer.lower().size(), 2}, ScalarType::Double, ends);
}

Tensor ranges(const Tensor& x, const Integers& scheme) {
  fq::MinMaxObserver observer(with_tensor_scale("FakeQuantize", decode(scheme)));
  with_element(
      x, [&](auto zero) { observer.observe(view<const decltype(zero)>(x), on_aten_threads()); });
  return ends_of(x, observer);
}

/// Moves such rows toward those of a new step. It returns them, with their scales and zero points.
std::tuple<Tensor, Tensor, Tensor> average_ranges(const Tensor& before, const OptionalTensor& step,
                                                  const Integers& scheme, double decay) {
  fq::Scheme by_row = decode(scheme);
  by_row.granularity = fq::per_channel(0);
  fq::MovingAverageObserver observer(by_row, decay);
  for (const OptionalTensor& rows : {OptionalTensor(before), step}) {
    if (rows) observer.observe(doubles(*rows, "ranges"));
  }
  const auto [scale, zero_point] = tensors_of(before, observer.qparams());
  return {ends_of(before, observer), scale, zero_point};
}

/// Refuses what no scheme could make good.
void check_method(const std::string& method, const std::string& start) {
  const fq::AnyQuantizer trial(fq::Scheme(), method, start);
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
  m.def("dynamic_qparams(Tensor x, int[] scheme) -> (Tensor, Tensor)");
  m.def("_parse_scheme(str text) -> int[]");
  m.def("_scheme_text(int[] scheme) -> str");
  m.def("_bits_per_weight(int[] scheme, int[] shape) -> float");
  m.def("_tensor_scale(Tensor x, int[] scheme) -> float");
  m.def("_ranges(Tensor x, int[] scheme) -> Tensor");
  m.def(
      "_average_ranges(Tensor before, Tensor? step, int[] scheme, float decay) -> (Tensor, Tensor, "
      "Tensor)");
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
  m.impl("dynamic_qparams", TORCH_BOX(&dynamic_qparams));
  m.impl("_tensor_scale", TORCH_BOX(&tensor_scale));
  m.impl("_ranges", TORCH_BOX(&ranges));
  m.impl("_average_ranges", TORCH_BOX(&average_ranges));
  m.impl("_first_parameters", TORCH_BOX(&first_parameters));
  m.impl("_learned_qparams", TORCH_BOX(&learned_qparams));
}

}  // namespace fakequant_torch
