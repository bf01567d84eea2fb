// A public call as the sweep sees it: how to ready it under a setting, and what it should cost.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "setting.hpp"

namespace sweep {

using Work = std::function<void()>;

/// The tensors and the parameters of one setting. x and dy hold normal values.
template <class T>
struct Step {
  using Element = T;

  fq::Scheme scheme;
  fq::QParams q;  ///< fitted to x
  fq::Options options;
  fq::View<T> x, dy, y, dx, spare;

  /// A tensor of another element type over the memory of one of the three outputs.
  template <class U>
  static fq::View<U> as(const fq::View<T>& memory, const fq::View<T>& like) {
    return fq::view(reinterpret_cast<U*>(memory.data()), like.shape(), like.strides());
  }

  /// The codes of x, in its layout and in the spare memory.
  template <class Code>
  fq::QuantizedTensor<fq::View<Code>> quantized(const fq::QParams& by) const {
    fq::quantize(x, by, as<Code>(spare, x), options);
    return {as<Code>(spare, x), by};
  }

  std::vector<float> for_groups(float value) const {
    return std::vector<float>(q.scale().size(), value);
  }

  std::vector<float> for_channels(float value, int axis = 0) const {
    return std::vector<float>(static_cast<std::size_t>(x.shape()[axis]), value);
  }
};

using AnyStep = std::variant<Step<float>, Step<Eigen::half>, Step<Eigen::bfloat16>, Step<double>>;

/// The published kernels, on dense float32 with one int8 scale.
enum class Relative { forward, ste_step, lsq_step, min_max, histogram };

// The factors that an op has, as bits.
inline constexpr unsigned kOnLayouts = 1U << kLayout;
inline constexpr unsigned kOnTensors = kOnLayouts | 1U << kElement;
inline constexpr unsigned kOnCodes = kOnLayouts | 1U << kFormat | 1U << kGroups;
inline constexpr unsigned kOnAll = (1U << kFactors) - 1;

struct Op {
  std::string name;
  Relative relative;
  unsigned factors;
  /// Throws the library's refusal, or gives no work, under a setting that the op does not take.
  std::function<Work(const AnyStep&)> ready;
};

class Ops : public std::vector<Op> {
 public:
  /// `ready(step)` returns the work, which may refer to the step.
  template <class Ready>
  void add(std::string name, Relative relative, unsigned factors, Ready ready) {
    push_back({std::move(name), relative, factors, [ready](const AnyStep& any) {
                 return std::visit([&](const auto& step) -> Work { return ready(step); }, any);
               }});
  }

  /// For an op with nothing to ready: `work(step)` is what is timed.
  template <class Run>
  void call(std::string name, Relative relative, unsigned factors, const Run& work) {
    add(std::move(name), relative, factors,
        [work](const auto& step) { return [&step, work] { work(step); }; });
  }

  /// For an op whose real tensors are always floats, or that has none.
  template <class Ready>
  void add_on_floats(std::string name, Relative relative, unsigned factors, Ready ready) {
    push_back({std::move(name), relative, factors & ~(1U << kElement),
               [ready](const AnyStep& any) -> Work { return ready(std::get<0>(any)); }});
  }
};

void add_main_ops(Ops& ops);
void add_code_ops(Ops& ops);
void add_compat_ops(Ops& ops);

}  // namespace sweep
