// Every observer and quantizer behind one interface, with a training step for each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <fakequant/compat/mqbench.hpp>
#include <fakequant/compat/pytorch.hpp>
#include <fakequant/fakequant.hpp>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace fakequant::test {

/// Every number that a step gave.
using Trace = std::vector<float>;

struct Trainee {
  std::function<Trace(int step)> train;
  std::function<State()> state;
  std::function<void(const State&)> load_state;
};

/// Batches shrink from step to step, so that an object that forgot the past gives other results.
inline NdArray<float> batch(int step) {
  std::mt19937 engine(static_cast<std::uint32_t>(step));
  NdArray<float> x({3, 16});
  for (float& value : x) {
    value = (static_cast<float>(engine() % 4096) - 1800) / static_cast<float>(256 * (step + 1));
  }
  return x;
}

/// Two steps make one update, so that a checkpoint can fall in the middle of one.
inline bool ends_update(int step) { return step % 2 == 1; }

template <class Values>
Trace joined(Trace trace, const Values& more) {
  trace.insert(trace.end(), more.begin(), more.end());
  return trace;
}

inline Trace trace_of(const QParams& q) { return joined(joined({}, q.scale()), q.zero_point()); }

inline constexpr auto observe_in_halves = [](auto& observer, int step) {
  NdArray<float> x = batch(step);
  x[0] = std::numeric_limits<float>::infinity();
  observer.accumulate(x);
  if (ends_update(step)) observer.commit();
  const Trace count{static_cast<float>(observer.non_finite_count())};
  return observer.ready() ? joined(count, trace_of(observer.qparams())) : count;
};

inline constexpr auto observe_whole = [](auto& observer, int step) {
  observer.observe(batch(step));
  return trace_of(observer.qparams());
};

inline constexpr auto forward_and_backward = [](auto& quantizer, int step) {
  const NdArray<float> x = batch(step);
  Context context;
  const Trace y = joined({}, quantizer.forward(x, context));
  return joined(y, quantizer.backward(batch(step + 1), x, context));
};

/// The noise is set in the first step alone: a resumed quantizer has to find it in the checkpoint.
inline constexpr auto quantize_with_noise = [](auto& quantizer, int step) {
  if (step == 0) quantizer.set_noise({UINT64_MAX, 7});
  return forward_and_backward(quantizer, step);
};

inline constexpr auto quantize_then_freeze = [](auto& quantizer, int step) {
  if (step == 2) quantizer.set_observing(false);
  return forward_and_backward(quantizer, step);
};

inline constexpr auto learn = [](auto& quantizer, int step) {
  start_as_paper(&quantizer);  // as those in data/version1.safetensors did
  Trace trace = quantize_with_noise(quantizer, step);
  if (!ends_update(step)) return trace;
  for (const Parameter& parameter : quantizer.parameters()) {
    for (std::size_t i = 0; i < parameter.values.size(); ++i) {
      parameter.values[i] -= parameter.gradients[i] / 1024;
    }
    trace = joined(trace, parameter.values);
  }
  quantizer.zero_gradients();
  return trace;
};

inline Trace learn_mqbench_clip(compat::mqbench::PACTFakeQuantize& quantizer, int step) {
  const NdArray<float> x = batch(step);
  NdArray<float> dx(x.shape());
  compat::mqbench::PactContext context;
  const Trace y = joined({}, quantizer.forward(x, context));
  const auto gradients = quantizer.backward(x, x, context, dx);
  quantizer.alpha -= gradients.alpha / 1024;
  quantizer.n_alpha -= gradients.n_alpha / 1024;
  return joined(y, dx);
}

inline Trace add_floats(FloatFunctional<>& functional, int step) {
  Context context;
  return joined({}, functional.add(batch(step), batch(step + 1), context));
}

inline Trace calibrate_once(QFunctional& functional, int step) {
  if (step == 0) functional = QFunctional(dynamic_qparams(batch(0), affine(quint8)));
  return trace_of(functional.qparams());
}

/// Makes a trainee from a copy of an untrained object.
using TraineeMaker = std::function<Trainee()>;

template <class Object, class Step>
TraineeMaker maker(Object untrained, Step step) {
  return [untrained = std::move(untrained), step] {
    const auto object = std::make_shared<Object>(untrained);
    return Trainee{[object, step](int index) { return step(*object, index); },
                   [object] { return object->state(); },
                   [object](const State& state) { object->load_state(state); }};
  };
}

inline Scheme stochastic(Scheme scheme) {
  scheme.rounding = Rounding::stochastic;
  return scheme;
}

/// These names and settings are those of data/version1.safetensors: add to them, but change none.
inline const std::map<std::string, TraineeMaker>& trainees() {
  namespace torch = compat::pytorch;
  namespace mqbench = compat::mqbench;
  const Scheme rows = affine(quint4, per_channel(0));
  const Scheme groups = symmetric(qint4, per_group(-1, 8));
  static const std::map<std::string, TraineeMaker> all{
      {"min_max", maker(MinMaxObserver(rows), observe_in_halves)},
      {"moving_average", maker(MovingAverageObserver(groups, 0.75), observe_in_halves)},
      {"abs_max", maker(AbsMaxObserver(symmetric(nf4)), observe_in_halves)},
      {"sliding_window", maker(SlidingWindowObserver(rows, 2), observe_in_halves)},
      {"fixed_range", maker(FixedRangeObserver(affine(quint8), 0, 6), observe_in_halves)},
      {"histogram",
       maker(HistogramObserver<Percentile>(rows, Percentile(90), 16), observe_in_halves)},
      {"fake_quantize", maker(FakeQuantize<>(stochastic(rows)), quantize_with_noise)},
      {"fake_quantize_nvfp4", maker(FakeQuantize<>(stochastic(nvfp4())), quantize_with_noise)},
      {"fake_quantize_frozen",
       maker(FakeQuantize<>(symmetric(float8_e4m3fn)), quantize_then_freeze)},
      {"lsq", maker(LsqQuantizer(stochastic(groups)), learn)},
      {"lsq_plus", maker(LsqQuantizer(rows), learn)},
      {"dsq", maker(DsqQuantizer(rows), learn)},
      {"pact", maker(PactQuantizer(rows), learn)},
      {"tqt", maker(TqtQuantizer(symmetric(qint4)), learn)},
      {"float_functional", maker(FloatFunctional<>(activation_fake_quantize()), add_floats)},
      {"q_functional", maker(QFunctional(QParams(affine(quint8), {1}, {0})), calibrate_once)},
      {"torch_min_max", maker(torch::MinMaxObserver(), observe_whole)},
      {"torch_channel_min_max", maker(torch::PerChannelMinMaxObserver(), observe_whole)},
      {"torch_moving_average", maker(torch::MovingAverageMinMaxObserver(), observe_whole)},
      {"torch_channel_moving_average",
       maker(torch::MovingAveragePerChannelMinMaxObserver(), observe_whole)},
      {"torch_histogram", maker(torch::HistogramObserver({}, 32), observe_whole)},
      {"torch_fake_quantize", maker(torch::default_fake_quant(), forward_and_backward)},
      {"mqbench_min_max", maker(mqbench::MinMaxObserver(), observe_whole)},
      {"mqbench_ema", maker(mqbench::EMAMinMaxObserver(), observe_whole)},
      {"mqbench_dsq",
       maker(mqbench::DSQFakeQuantize(mqbench::EMAMinMaxObserver()), forward_and_backward)},
      {"mqbench_pact", maker(mqbench::PACTFakeQuantize(), learn_mqbench_clip)},
  };
  return all;
}

/// Takes the steps from `first` up to, but not including, `last`.
inline Trace train(const Trainee& trainee, int first, int last) {
  Trace trace;
  for (int step = first; step < last; ++step) trace = joined(trace, trainee.train(step));
  return trace;
}

}  // namespace fakequant::test
