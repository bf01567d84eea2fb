// The ops that find schemes, and the first and last values of what is learned. None has a gradient.
#include <fakequant/io/rules.hpp>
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

void check_rules(const std::string& path) { fq::io::load_rules(path); }

/// A row of the layer's "reach", and one for each array that it learns, in the op's order.
/// They come from the scales and zero points, if those are given, and else from x.
Tensor first_parameters(const Tensor& x, const std::string& estimator, const std::string& start,
                        const Integers& scheme, const OptionalTensor& scale,
                        const OptionalTensor& zero_point) {
  fq::AnyQuantizer layer(decode(scheme), estimator, start);
  layer.set_noise({});
  if (scale && zero_point) {
    layer.initialize(qparams_of(decode(scheme), *scale, *zero_point));
  } else {
    with_element(
        x, [&](auto zero) { layer.forward(view<const decltype(zero)>(x), on_aten_threads()); });
  }
  STD_TORCH_CHECK(layer.ready(), "fakequant: the first tensor has no finite value to start from");
  const std::vector<fq::Parameter> arrays = layer.parameters();
  auto values = std::get<std::vector<float>>(layer.state()["reach"]);
  values.resize(arrays.at(0).values.size());
  for (const fq::Parameter& array : arrays)
    values.insert(values.end(), array.values.begin(), array.values.end());
  return tensor_of<float>(x, {arrays.size() + 1, arrays.at(0).values.size()}, ScalarType::Float,
                          values);
}

using Words = std::vector<std::int64_t>;

/// A set with one quantizer that only observes, and has seen what these buffers have.
fq::QuantizerSet observing(const Tensor& buffers, const std::string& method,
                           const Integers& scheme) {
  STD_TORCH_CHECK(buffers.scalar_type() == ScalarType::Long && buffers.is_contiguous(),
                  "fakequant: buffers are contiguous int64");
  fq::QuantizerSet set;
  set.add("x", {decode(scheme), method}).set_quantizing(false);
  const auto* words = static_cast<const std::int64_t*>(buffers.const_data_ptr());
  if (buffers.numel() == 0) return set;
  fq::merge_all_steps(set, {words, static_cast<std::size_t>(buffers.numel())});
  set.load_state(set.state());  // so that its buffer is no longer that of a merge
  return set;
}

/// The buffer of an observer that has also seen x.
Tensor observe_more(const Tensor& x, const Tensor& buffer, const std::string& method,
                    const Integers& scheme) {
  fq::QuantizerSet set = observing(buffer, method, scheme);
  with_element(
      x, [&](auto zero) { set["x"].forward(view<const decltype(zero)>(x), on_aten_threads()); });
  const Words words = fq::to_buffer(set);
  return tensor_of<std::int64_t>(x, {words.size()}, ScalarType::Long, words);
}

std::tuple<Tensor, Tensor> observed_qparams(const Tensor& buffers, const std::string& method,
                                            const Integers& scheme) {
  return tensors_of(buffers, observing(buffers, method, scheme)["x"].qparams());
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
  m.def("_check_rules(str path) -> ()");
  m.def(
      "_first_parameters(Tensor x, str estimator, str start, int[] scheme, "
      "Tensor? scale=None, Tensor? zero_point=None) -> Tensor");
  m.def("_observe_more(Tensor x, Tensor buffer, str method, int[] scheme) -> Tensor");
  m.def("_observed_qparams(Tensor buffers, str method, int[] scheme) -> (Tensor, Tensor)");
  m.def(
      "_learned_qparams(Tensor first, Tensor? second, Tensor? third, str estimator, int[] scheme) "
      "-> (Tensor, Tensor, int[])");
}

STABLE_TORCH_LIBRARY_IMPL(fakequant, CompositeExplicitAutograd, m) {
  m.impl("_parse_scheme", &boxed<&parse_scheme>);
  m.impl("_check_method", &boxed<&check_method>);
  m.impl("_check_rules", &boxed<&check_rules>);
  m.impl("_scheme_text", &boxed<&scheme_text>);
  m.impl("_bits_per_weight", &boxed<&bits_per_weight>);
}

STABLE_TORCH_LIBRARY_IMPL(fakequant, CPU, m) {
  m.impl("_first_parameters", &boxed<&first_parameters>);
  m.impl("_observe_more", &boxed<&observe_more>);
  m.impl("_observed_qparams", &boxed<&observed_qparams>);
  m.impl("_learned_qparams", &boxed<&learned_qparams>);
}

}  // namespace fakequant_torch
