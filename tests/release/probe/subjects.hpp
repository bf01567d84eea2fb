// Every observer and quantizer behind one interface, with a step of training for each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <fakequant/compat/mqbench.hpp>
#include <fakequant/compat/pytorch.hpp>
#include <fakequant/model.hpp>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "schemes.hpp"

namespace probe {

using Words = std::vector<std::int64_t>;

struct Subject {
  std::function<void(Digest&, const Sample&, int step)> step;
  std::function<fq::State()> state;
  std::function<void(const fq::State&)> load_state;
  /// These three are empty but for the observers that workers can merge.
  std::function<Words()> to_buffer = {};
  std::function<void(const Words&)> merge_all_steps = {};
  std::function<void(const Words&)> merge_current_step = {};

  void train(Digest& digest, const Sample& sample, int first, int last) const {
    for (int index = first; index < last; ++index) step(digest, sample, index);
  }
};

/// What makes each untrained subject, by class/format/variant.
using Subjects = std::map<std::string, std::function<Subject()>>;

template <class Object, class Step>
Subject subject_of(const std::shared_ptr<Object>& object, Step step) {
  return {[=](Digest& add, const Sample& sample, int index) {
            sample.with(index, [&](auto& x, auto& dy) { step(*object, add, x, dy, index); });
          },
          [=] { return object->state(); },
          [=](const fq::State& state) { object->load_state(state); }};
}

/// Two steps make one update, so that a checkpoint can fall in the middle of one.
inline bool ends_update(int step) { return step % 2 == 1; }

inline constexpr auto kAccumulate = [](auto& observer, Digest& add, auto& x, auto&, int step) {
  observer.accumulate(x);
  add(observer.non_finite_count(), observer.ready());
  if (!ends_update(step)) return;
  observer.commit();
  add(observer.lower(), observer.upper(), observer.qparams());
};

inline constexpr auto kObserve = [](auto& observer, Digest& add, auto& x, auto&, int /*step*/) {
  observer.observe(x);
  add(observer.qparams());
};

inline constexpr auto kPass = [](auto& quantizer, Digest& add, auto& x, auto& dy, int /*step*/) {
  fq::Context context;
  add(quantizer.forward(x, context));
  auto again = zeros_like(x);
  quantizer.replay(x, context, again);
  add(again, context.qparams(), quantizer.backward(dy, x, context));
};

/// The switches and the noise are set once, so a resumed quantizer has to find them in its state.
inline constexpr auto kTrain = [](auto& quantizer, Digest& add, auto& x, auto& dy, int step) {
  if (step == 0) quantizer.set_noise({UINT64_MAX, 7});
  if (step == kSteps - 1) quantizer.eval();
  kPass(quantizer, add, x, dy, step);
};

inline constexpr auto kFreeze = [](auto& quantizer, Digest& add, auto& x, auto& dy, int step) {
  if (step == 2) quantizer.set_observing(false);
  kPass(quantizer, add, x, dy, step);
};

template <class Learner>
void descend(Learner& learner, Digest& add) {
  for (const fq::Parameter& parameter : learner.parameters()) {
    add(std::string(parameter.name), parameter.values, parameter.gradients);
    for (std::size_t i = 0; i < parameter.values.size(); ++i) {
      parameter.values[i] *= parameter.gradients[i] > 0 ? 0.9F : 1.05F;
    }
  }
  learner.zero_gradients();
}

/// The release had no other start.
inline void start_as_paper(void* /*quantizer*/) {}

inline constexpr auto kLearn = [](auto& quantizer, Digest& add, auto& x, auto& dy, int step) {
  start_as_paper(&quantizer);
  kTrain(quantizer, add, x, dy, step);
  if (ends_update(step)) descend(quantizer, add);
};

inline constexpr auto kTrainSet = [](fq::QuantizerSet& set, Digest& add, auto& x, auto& dy,
                                     int step) {
  fq::Options clipped;
  clipped.ste = fq::Ste::clipped;
  for (const std::string& name : set.names()) {
    fq::Context context;
    add(set[name].forward(x, context));
    add(set[name].backward(dy, x, context, clipped));
  }
  if (ends_update(step)) descend(set, add);
};

inline constexpr auto kTrack = [](auto& tracker, Digest& add, auto& x, auto&, int /*step*/) {
  tracker.update(x, given_qparams(usual_scheme("int:qint4"), 1), 0.1);
  add(tracker.state());
};

inline constexpr auto kClip = [](auto& quantizer, Digest& add, auto& x, auto& dy, int /*step*/) {
  fq::compat::mqbench::PactContext context;
  auto dx = zeros_like(x);
  add(quantizer.forward(x, context));
  const auto gradients = quantizer.backward(dy, x, context, dx);
  add(dx, gradients.alpha, gradients.n_alpha, quantizer.calculate_qparams());
  quantizer.alpha *= 0.9F;
  quantizer.n_alpha *= 0.8F;
};

inline constexpr auto kAddFloats = [](auto& functional, Digest& add, auto& x, auto&, int /*step*/) {
  fq::Context context;
  add(functional.add(x, x, context));
};

/// The output's parameters are set once, from a float functional.
inline constexpr auto kAddCodes = [](auto& functional, Digest& add, auto& x, auto& dy, int step) {
  if (step == 0) {
    fq::FloatFunctional trained(fq::compat::pytorch::default_fake_quant());
    kAddFloats(trained, add, x, dy, step);
    functional = functional.from_float(trained);
  }
  const auto codes = fq::quantize(dy, given_qparams(fq::compat::pytorch::scheme(fq::quint8), 1));
  add(functional.add(codes, codes));
};

/// The object is made later, where a refusal of its arguments counts as its result.
template <class Object, class Step, class... Arguments>
std::function<Subject()> maker(Step step, const Arguments&... arguments) {
  return [=] { return subject_of(std::make_shared<Object>(arguments...), step); };
}

template <class Observer, class... Arguments>
std::function<Subject()> observer_maker(const Arguments&... arguments) {
  return [=] {
    const auto observer = std::make_shared<Observer>(arguments...);
    Subject subject = subject_of(observer, kAccumulate);
    subject.to_buffer = [=] { return fq::to_buffer(*observer); };
    subject.merge_all_steps = [=](const Words& all) { fq::merge_all_steps(*observer, all); };
    subject.merge_current_step = [=](const Words& all) { fq::merge_current_step(*observer, all); };
    return subject;
  };
}

template <class Reading>
std::function<Subject()> histogram_maker(const fq::Scheme& scheme, Reading reading) {
  return observer_maker<fq::HistogramObserver<Reading>>(scheme, reading, 32);
}

inline void add_main_subjects(Subjects& all, const std::string& name, const fq::Scheme& scheme) {
  all["MinMaxObserver/" + name] = observer_maker<fq::MinMaxObserver>(scheme);
  all["AbsMaxObserver/" + name] = observer_maker<fq::AbsMaxObserver>(scheme);
  all["MovingAverageObserver/" + name] = observer_maker<fq::MovingAverageObserver>(scheme, 0.75);
  all["SlidingWindowObserver/" + name] = observer_maker<fq::SlidingWindowObserver>(scheme, 2);
  all["FixedRangeObserver/" + name] =
      observer_maker<fq::FixedRangeObserver>(scheme, std::vector<double>(groups_of(scheme), -1),
                                             std::vector<double>(groups_of(scheme), 6));
  all["HistogramObserver.Percentile/" + name] = histogram_maker(scheme, fq::Percentile(90));
  if (groups_of(scheme) <= 3) {
    all["HistogramObserver.Mse/" + name] = histogram_maker(scheme, fq::Mse());
    all["HistogramObserver.Entropy/" + name] = histogram_maker(scheme, fq::Entropy());
  }
  all["FakeQuantize/" + name] = maker<fq::FakeQuantize<>>(kTrain, scheme);
  all["LsqQuantizer/" + name] = maker<fq::LsqQuantizer>(kLearn, scheme);
  all["TqtQuantizer/" + name] = maker<fq::TqtQuantizer>(kLearn, scheme);
  all["PactQuantizer/" + name] = maker<fq::PactQuantizer>(kLearn, scheme);
  all["DsqQuantizer/" + name] = maker<fq::DsqQuantizer>(kLearn, scheme);
}

inline void add_pytorch_subjects(Subjects& all) {
  namespace pt = fq::compat::pytorch;
  for (const bool affine : {true, false}) {
    const std::string name = affine ? "/int:quint8/affine" : "/int:qint8/symmetric";
    pt::ObserverArgs whole{affine ? pt::DType::quint8 : pt::DType::qint8};
    pt::ObserverArgs channels = whole;
    if (!affine) whole.qscheme = pt::QScheme::per_tensor_symmetric;
    if (!affine) channels.qscheme = pt::QScheme::per_channel_symmetric;
    all["pytorch.MinMaxObserver" + name] = maker<pt::MinMaxObserver>(kObserve, whole);
    all["pytorch.PerChannelMinMaxObserver" + name] =
        maker<pt::PerChannelMinMaxObserver>(kObserve, channels);
    all["pytorch.MovingAverageMinMaxObserver" + name] =
        maker<pt::MovingAverageMinMaxObserver>(kObserve, whole);
    all["pytorch.MovingAveragePerChannelMinMaxObserver" + name] =
        maker<pt::MovingAveragePerChannelMinMaxObserver>(kObserve, channels);
    all["pytorch.HistogramObserver" + name] = maker<pt::HistogramObserver>(kObserve, whole, 32);
  }
  const auto preset = [&](const std::string& name, const auto& quantizer) {
    all["pytorch." + name + "/int:preset/plain"] =
        maker<std::decay_t<decltype(quantizer)>>(kPass, quantizer);
  };
  preset("default_fake_quant", pt::default_fake_quant());
  preset("default_weight_fake_quant", pt::default_weight_fake_quant());
  preset("default_per_channel_weight_fake_quant", pt::default_per_channel_weight_fake_quant());
  preset("default_embedding_fake_quant", pt::default_embedding_fake_quant());
  preset("default_fused_act_fake_quant", pt::default_fused_act_fake_quant());
  preset("default_fused_wt_fake_quant", pt::default_fused_wt_fake_quant());
  preset("default_fused_per_channel_wt_fake_quant", pt::default_fused_per_channel_wt_fake_quant());
  all["pytorch.QFunctional/int:quint8/affine"] = maker<pt::QFunctional>(kAddCodes);
}

inline void add_mqbench_subjects(Subjects& all) {
  namespace mq = fq::compat::mqbench;
  mq::ObserverArgs powers{mq::DType::qint8, mq::QScheme::per_tensor_symmetric};
  powers.pot_scale = true;
  for (const auto& [name, args] : std::map<std::string, mq::ObserverArgs>{
           {"/int:quint8/affine", {}}, {"/int:qint8/pot_scale", powers}}) {
    all["mqbench.MinMaxObserver" + name] = maker<mq::MinMaxObserver>(kObserve, args);
    all["mqbench.EMAMinMaxObserver" + name] = maker<mq::EMAMinMaxObserver>(kObserve, args);
    all["mqbench.DSQFakeQuantize" + name] =
        maker<mq::DSQFakeQuantize<mq::EMAMinMaxObserver>>(kPass, mq::EMAMinMaxObserver(args));
    all["mqbench.PACTFakeQuantize" + name] = maker<mq::PACTFakeQuantize>(kClip, args, 2.0F);
  }
}

/// The name of the start that was the release's default, for a method that has one.
inline std::string start_of_release(const std::string& method) try {
  const fq::AnyQuantizer trial(fq::symmetric(fq::qint8), method, "paper");
  return "paper";
} catch (const std::invalid_argument&) {
  return "";
}

/// A quantizer of each method, one with a start of its own, and one under two names.
inline fq::QuantizerSet whole_set() {
  fq::QuantizerSet set(5);
  for (const std::string method :
       {"min_max", "abs_max", "moving_average(0.75)", "sliding_window(2)", "fixed_range(-1, 3)",
        "percentile(90, 32)", "mse(32)", "entropy(32)", "lsq", "tqt", "pact", "dsq", "dynamic",
        "float"}) {
    set.add(method.substr(0, method.find('(')) + ".weight",
            {fq::parse_scheme(method.rfind("fixed", 0) == 0 ? "int4" : "int4 channel"), method,
             start_of_release(method)});
  }
  set.add("started.output", {fq::parse_scheme("uint4 stochastic"), "lsq", "min_max"});
  set.share("shared.output", "moving_average.weight");
  return set;
}

inline Subjects subjects() {
  Subjects all;
  for (const auto& [name, scheme] : few_schemes()) add_main_subjects(all, name, scheme);
  all["weight_fake_quantize/int:qint8/frozen"] =
      maker<fq::FakeQuantize<>>(kFreeze, fq::weight_fake_quantize());
  all["FloatFunctional/int:quint8/affine"] =
      maker<fq::FloatFunctional<>>(kAddFloats, fq::activation_fake_quantize());
  all["QFunctional/int:quint8/affine"] = maker<fq::QFunctional>(
      kAddCodes, fq::compat::pytorch::default_fake_quant().calculate_qparams());
  all["model.QuantizerSet/all/plain"] = maker<fq::QuantizerSet>(kTrainSet, whole_set());
  all["model.ParetoQuantizer/int:qint2/plain"] =
      maker<fq::ParetoQuantizer>(kLearn, usual_scheme("int:qint2"));
  all["model.OscillationTracker/int:qint4/plain"] =
      maker<fq::OscillationTracker>(kTrack, usual_scheme("int:qint4"), 0.5);
  add_pytorch_subjects(all);
  add_mqbench_subjects(all);
  return all;
}

/// Trains each subject from the start. A min-max observer meets every scheme.
inline void train_subjects() {
  Subjects all = subjects();
  for (const auto& [name, scheme] : all_schemes()) {
    all["MinMaxObserver/" + name] = observer_maker<fq::MinMaxObserver>(scheme);
  }
  for (const auto& entry : all) {
    for (const Sample& sample : samples()) {
      report(entry.first + "/" + sample.name,
             [&](Digest& digest) { entry.second().train(digest, sample, 0, kSteps); });
    }
  }
}

}  // namespace probe
