// The scale search, moments and GPTQ. None has a gradient.
#include <cstddef>
#include <utility>
#include <variant>

#include "tensors.hpp"

namespace fakequant_torch {
namespace {

std::tuple<Tensor, Tensor> search_qparams(const Tensor& x, const OptionalTensor& importance,
                                          const Integers& scheme, const std::vector<double>& ratios,
                                          bool refit) {
  fq::SearchSettings search{{}, {ratios.begin(), ratios.end()}, refit};
  if (importance) search.importance = doubles(*importance, "importances");
  const fq::Scheme own = with_tensor_scale("search_qparams", decode(scheme));
  return tensors_of(x, with_element(x, [&](auto zero) {
                      return fq::search_qparams(view<const decltype(zero)>(x), own, search,
                                                on_aten_threads());
                    }));
}

/// Calls `visit(i, j, sum)` on each sum of a state, which holds the lower triangle row by row.
template <class Visit>
void for_each_sum(fq::State& state, std::int64_t columns, Visit visit) {
  double* sum = std::get<std::vector<double>>(state.at("sums")).data();
  for (std::int64_t i = 0; i < columns; ++i) {
    for (std::int64_t j = 0; j <= i; ++j) visit(i, j, *sum++);
  }
}

/// The sums over x's tokens of the product of each two inputs.
Tensor input_sums(const Tensor& x, std::int64_t columns) {
  fq::InputMoments moments(columns);
  with_element(
      x, [&](auto zero) { moments.accumulate(view<const decltype(zero)>(x), on_aten_threads()); });
  Tensor sums = torch::stable::new_empty(x, {columns, columns}, ScalarType::Double);
  fq::State state = moments.state();
  for_each_sum(state, columns, [&, to = view<double>(sums).data()](auto i, auto j, double sum) {
    to[i * columns + j] = to[j * columns + i] = sum;
  });
  return sums;
}

fq::InputMoments moments_of(const Tensor& sums, std::int64_t tokens) {
  const fq::View<const double> from = doubles(sums, "sums");
  STD_TORCH_CHECK(sums.dim() == 2 && sums.size(0) == sums.size(1),
                  "fakequant: the sums must be a square matrix");
  fq::InputMoments moments(sums.size(0));
  fq::State state = moments.state();
  state["tokens"] = std::vector<std::int64_t>{tokens};
  for_each_sum(state, sums.size(0), [&](auto i, auto j, double& sum) {
    sum = from.data()[i * from.strides()[0] + j * from.strides()[1]];
  });
  moments.load_state(state);
  return moments;
}

/// y, with its scales and zero points. With no `scale` it searches for those.
std::tuple<Tensor, Tensor, Tensor> gptq(const Tensor& w, const Tensor& sums, std::int64_t tokens,
                                        const OptionalTensor& scale,
                                        const OptionalTensor& zero_point, const Integers& scheme,
                                        bool act_order, std::optional<double> shrinkage,
                                        std::optional<double> damping) {
  const fq::Scheme own = with_tensor_scale("gptq", decode(scheme));
  const fq::InputMoments moments = moments_of(sums, tokens);
  const fq::GptqSettings settings{act_order, shrinkage.value_or(fq::GptqSettings().shrinkage),
                                  damping};
  return with_element(w, [&](auto zero) {
    using T = decltype(zero);
    const auto run = [&](const auto& given) {
      return fq::gptq(view<const T>(w), given, moments, settings, on_aten_threads());
    };
    const auto result = scale && zero_point ? run(qparams_of(own, *scale, *zero_point)) : run(own);
    const auto y = tensor_of<T>(w, result.y.shape(), w.scalar_type(),
                                fq::Span(result.y.data(), static_cast<std::size_t>(w.numel())));
    return std::tuple_cat(std::tuple(y), tensors_of(w, result.qparams));
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fakequant, m) {
  m.def(
      "_search_qparams(Tensor x, Tensor? importance, int[] scheme, float[] ratios, bool refit) -> "
      "(Tensor, Tensor)");
  m.def("_input_sums(Tensor x, int columns) -> Tensor");
  m.def(
      "_gptq(Tensor w, Tensor sums, int tokens, Tensor? scale, Tensor? zero_point, int[] scheme, "
      "bool act_order, float? shrinkage, float? damping) -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(fakequant, CPU, m) {
  m.impl("_search_qparams", &boxed<&search_qparams>);
  m.impl("_input_sums", &boxed<&input_sums>);
  m.impl("_gptq", &boxed<&gptq>);
}

}  // namespace fakequant_torch
