// The ops, quantizers and observers of the main API. A backward is timed with its forward.
#include <fakequant/model.hpp>
#include <memory>

#include "op.hpp"

namespace sweep {
namespace {

void add_stateless(Ops& ops) {
  ops.call("fake_quant", Relative::forward, kOnAll,
           [](const auto& s) { fq::fake_quant(s.x, s.q, s.y, s.options); });
  ops.call("fake_quant(QParamsView)", Relative::forward, kOnAll, [](const auto& s) {
    const fq::QParamsView q{s.scheme, s.q.scale(), s.q.zero_point(), s.q.tensor_scale()};
    fq::fake_quant(s.x, q, s.y, s.options);
  });
  ops.call("fake_quant_backward", Relative::ste_step, kOnAll, [](const auto& s) {
    fq::fake_quant(s.x, s.q, s.y, s.options);
    fq::fake_quant_backward(s.dy, s.x, s.q, s.dx, s.options);
  });
  ops.add("fake_quant_backward(mask,add_to)", Relative::ste_step, kOnAll, [](const auto& s) {
    return [&s, bytes = std::vector<char>(fq::SteMask::bytes_for(2 * kElements))]() mutable {
      const fq::SteMask mask(bytes.data(), bytes.size());
      fq::fake_quant(s.x, s.q, s.y, mask, s.options);
      fq::fake_quant_backward(s.dy, mask, fq::add_to(s.dx), s.options);
    };
  });
  ops.call("dynamic_qparams", Relative::min_max, kOnAll & ~(1U << kArithmetic),
           [](const auto& s) { fq::dynamic_qparams(s.x, s.scheme); });
  ops.call("dynamic_fake_quant", Relative::forward, kOnAll,
           [](const auto& s) { fq::dynamic_fake_quant(s.x, s.scheme, s.y, s.options); });
  ops.call("dynamic_fake_quant_backward", Relative::ste_step, kOnAll, [](const auto& s) {
    fq::dynamic_fake_quant(s.x, s.scheme, s.y, s.options);
    fq::dynamic_fake_quant_backward(s.dy, s.x, s.scheme, s.dx, s.options);
  });
  ops.add("moving_abs_max_fake_quant", Relative::forward, kOnAll, [](const auto& s) {
    return [&s, average = s.for_groups(0)]() mutable {
      fq::moving_abs_max_fake_quant(s.x, s.scheme, {average}, s.y, s.options);
    };
  });
  ops.call("health", Relative::lsq_step, kOnAll,
           [](const auto& s) { fq::health(s.x, s.q, s.options); });
  ops.call("group_health", Relative::lsq_step, kOnAll,
           [](const auto& s) { fq::group_health(s.x, s.q, s.options); });
  ops.call("dampening_penalty", Relative::lsq_step, kOnAll,
           [](const auto& s) { fq::dampening_penalty(s.x, s.q, 0.1, s.dx, s.options); });
  ops.call("search_qparams", Relative::min_max, kOnCodes,
           [](const auto& s) { fq::search_qparams(s.x, s.scheme); });
  for (const int axis : {-1, 0}) {
    ops.call("hadamard(32,axis=" + std::to_string(axis) + ")", Relative::forward, kOnTensors,
             [axis](const auto& s) {
               fq::hadamard(s.x, {32, {}, axis}, s.y);
             });
  }
  ops.add("OscillationTracker", Relative::lsq_step, kOnAll, [](const auto& s) {
    return [&s, tracker = fq::OscillationTracker(s.scheme)]() mutable { tracker.update(s.x, s.q); };
  });
}

void add_learned_rounding(Ops& ops) {
  using Method = fq::LearnedRounding;
  for (const Method method : {Method::auto_round, Method::ada_round}) {
    ops.add(method == Method::auto_round ? "learned_round(auto_round)" : "learned_round(ada_round)",
            Relative::lsq_step, kOnAll, [method](const auto& s) {
              return [&s, method, scale = s.for_groups(0)]() mutable {
                fq::learned_round(s.x, s.q, s.dy, method, s.y);
                fq::learned_round_backward(s.dy, s.x, s.q, s.dy, method, {{}, s.dx, scale});
              };
            });
  }
  ops.call("ada_round_initialize", Relative::lsq_step, kOnAll,
           [](const auto& s) { fq::ada_round_initialize(s.x, s.q, s.y); });
  ops.call("ada_round_penalty", Relative::lsq_step, kOnTensors,
           [](const auto& s) { fq::ada_round_penalty(s.x, 5, 0.1, s.dx); });
}

void add_batch_norm(Ops& ops) {
  ops.add("fold_batch_norm_backward", Relative::lsq_step, kOnTensors, [](const auto& s) {
    return [&s, ones = s.for_channels(1), out = s.for_channels(0)]() mutable {
      const fq::FoldParams params{ones, ones, ones, ones};
      fq::fold_batch_norm(s.x, params, s.y, out);
      fq::fold_batch_norm_backward(s.dy, ones, s.x, params, {s.dx, out});
    };
  });
  ops.add("batch_statistics_backward", Relative::lsq_step, kOnTensors, [](const auto& s) {
    return [&s, mean = s.for_channels(0, 1), variance = s.for_channels(0, 1)]() mutable {
      fq::batch_statistics(s.x, 1, mean, variance);
      fq::batch_statistics_backward(mean, variance, s.x, 1, mean, s.dx);
    };
  });
}

/// `make(scheme)` gives the quantizer.
template <class Make>
void add_quantizer(Ops& ops, const char* name, Relative relative, Make make) {
  ops.add(name, relative, kOnAll, [make](const auto& s) {
    auto layer = make(s.scheme);
    layer.set_noise({1, 2});
    return [&s, layer, context = fq::Context()]() mutable {
      layer.forward(s.x, s.y, context);
      layer.backward(s.dy, s.x, context, s.dx);
    };
  });
}

template <class Class>
Class made_from(const fq::Scheme& scheme) {
  return Class(scheme);
}

void add_quantizers(Ops& ops) {
  add_quantizer(ops, "FakeQuantize", Relative::ste_step, made_from<fq::FakeQuantize<>>);
  add_quantizer(ops, "LsqQuantizer", Relative::lsq_step, made_from<fq::LsqQuantizer>);
  add_quantizer(ops, "TqtQuantizer", Relative::lsq_step, made_from<fq::TqtQuantizer>);
  add_quantizer(ops, "PactQuantizer", Relative::lsq_step, made_from<fq::PactQuantizer>);
  add_quantizer(ops, "DsqQuantizer", Relative::lsq_step, made_from<fq::DsqQuantizer>);
  add_quantizer(ops, "ParetoQuantizer", Relative::lsq_step, made_from<fq::ParetoQuantizer>);
  add_quantizer(ops, "AnyQuantizer(dynamic)", Relative::ste_step,
                [](const fq::Scheme& scheme) { return fq::AnyQuantizer(scheme, "dynamic"); });
  ops.add("lsq_initialize", Relative::lsq_step, kOnCodes | kOnTensors, [](const auto& s) {
    return [&s, scale = s.for_groups(0)]() mutable { fq::lsq_initialize(s.x, s.scheme, scale); };
  });
  ops.add("FloatFunctional::add_relu", Relative::lsq_step, kOnTensors, [](const auto& s) {
    return [&s, f = fq::FloatFunctional<>(fq::activation_fake_quantize()),
            context = fq::Context()]() mutable {
      f.add_relu(s.x, s.dy, s.y, context);
      f.add_relu_backward(s.dy, s.x, s.dy, context, {s.dx, s.spare});
    };
  });
}

/// With `reads`, it also asks for the parameters. A histogram's bins are too many for small groups.
template <class Observer>
void add_observer(Ops& ops, const char* name, Relative relative, bool reads = false) {
  ops.add(name, relative, kOnCodes | kOnTensors, [=](const auto& s) -> Work {
    if (relative == Relative::histogram && s.q.grid().elements() > kSide) return {};
    return [&s, reads, observer = std::make_shared<Observer>(s.scheme)] {
      observer->observe(s.x);
      if (reads) observer->qparams();
    };
  });
}

void add_observers(Ops& ops) {
  add_observer<fq::MinMaxObserver>(ops, "MinMaxObserver", Relative::min_max);
  add_observer<fq::AbsMaxObserver>(ops, "AbsMaxObserver", Relative::min_max);
  add_observer<fq::MovingAverageObserver>(ops, "MovingAverageObserver", Relative::min_max);
  add_observer<fq::SlidingWindowObserver>(ops, "SlidingWindowObserver", Relative::min_max);
  add_observer<fq::HistogramObserver<>>(ops, "HistogramObserver", Relative::histogram);
  add_observer<fq::HistogramObserver<fq::Percentile>>(ops, "Percentile", Relative::histogram, true);
  add_observer<fq::HistogramObserver<fq::Mse>>(ops, "Mse", Relative::histogram, true);
  add_observer<fq::HistogramObserver<fq::Entropy>>(ops, "Entropy", Relative::histogram, true);
}

}  // namespace

void add_main_ops(Ops& ops) {
  add_stateless(ops);
  add_learned_rounding(ops);
  add_batch_norm(ops);
  add_quantizers(ops);
  add_observers(ops);
}

}  // namespace sweep
