// An exception from any allocation, or from any call of the executor, leaves an object as it was.
#include <memory>
#include <thread>

#include "fakequant/compat/mqbench.hpp"
#include "fakequant/compat/paddle.hpp"
#include "fakequant/compat/pytorch.hpp"
#include "quantizers/heap.hpp"
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

namespace torch = compat::pytorch;
namespace mqbench = compat::mqbench;
namespace paddle = compat::paddle;

using Batch = NdArray<float>;

/// An object, with one call that changes it, and all that can be seen of it.
struct Subject {
  std::function<void(const Batch&, const Options&)> step;
  std::function<State()> state;
};

using Maker = std::function<Subject()>;

template <class Object, class Step, class Show>
Maker maker(const Object& fresh, const Step& step, Show show) {
  return [=] {
    const auto object = std::make_shared<Object>(fresh);
    return Subject{[=](const Batch& x, const Options& options) { step(*object, x, options); },
                   [=] { return show(*object); }};
  };
}

template <class Object, class Step>
Maker maker(const Object& fresh, const Step& step) {
  return maker(fresh, step, [](const Object& object) { return object.state(); });
}

template <class Observer>
Maker observing(const Observer& fresh) {
  return maker(fresh, [](Observer& observer, const Batch& x, const Options& options) {
    observer.observe(x, options);
  });
}

/// The context is shown too, by the backward that it would give.
template <class Quantizer>
Maker forwarding(const Quantizer& fresh) {
  using Layer = std::pair<Quantizer, Context>;
  return maker(
      Layer{fresh, {}},
      [](Layer& layer, const Batch& x, const Options& options) {
        layer.first.forward(x, layer.second, options);
      },
      [](const Layer& layer) {
        State state = layer.first.state();
        state["context"] = values_of(layer.second.qparams().scale());
        state["quantized"] = Values{layer.second.quantized() ? 1.0 : 0.0};
        return state;
      });
}

/// Each batch has a wider range than the last, so that histograms have to move their counts.
Batch batch(std::int64_t columns, int step) {
  Batch x({2, columns}, Dice(static_cast<std::uint64_t>(step)).normals(2 * columns));
  for (float& value : x) value *= static_cast<float>(1 << 2 * step);
  x[0] = kInf;
  return x;
}

enum class Fault { allocation, executor };

/// Takes a step in which the `nth` allocation or call of the executor fails, if there are so many.
/// A new thread has no scratch memory yet, so that the allocations of that are tried too.
bool fails(const Subject& subject, const Batch& x, Fault fault, std::int64_t nth) {
  bool failed = false;
  std::thread([&] {
    std::int64_t calls = 0;
    Options options;
    options.executor = [&](std::int64_t count, Task task) {
      task(0, 1);
      if (fault == Fault::executor && ++calls == nth) throw std::bad_alloc();
      task(1, count);
    };
    if (fault == Fault::allocation) heap::failing = heap::allocations + nth;
    try {
      subject.step(x, options);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
    heap::failing = -1;
  }).join();
  return failed;
}

/// At each of four steps, tries every failure before it lets the step succeed. A twin that never
/// fails shows that no hidden state was harmed either.
void search(const Maker& make, Fault fault) {
  const Subject subject = make();
  const Subject twin = make();
  std::int64_t failures = 0;
  for (int step = 0; step < 4; ++step) {
    const Batch x = batch(fault == Fault::executor ? 33'000 : 20, step);
    const State before = subject.state();
    for (std::int64_t nth = 1; fails(subject, x, fault, nth); ++nth, ++failures) {
      INFO("step " << step << ", failure " << nth);
      REQUIRE(subject.state() == before);
    }
    twin.step(x, {});
    REQUIRE(subject.state() == twin.state());
  }
  CHECK(failures > 0);
}

void search_all(const std::vector<Maker>& makers, bool uses_executor = true) {
  for (std::size_t i = 0; i < makers.size(); ++i) {
    INFO("subject " << i);
    search(makers[i], Fault::allocation);
    if (uses_executor) search(makers[i], Fault::executor);
  }
}

const Scheme kRows = affine(quint4, per_channel(0));

/// A user's observer, whose scale is the number of batches that it has seen.
struct Counter {
  float batches = 0;

  static Scheme scheme() { return symmetric(qint8); }
  static bool ready() { return true; }
  void observe(const View<const float>& /*x*/, const Options& /*options*/) { ++batches; }
  QParams qparams() const { return {scheme(), batches}; }
  State state() const { return {{"batches", Floats{batches}}}; }
};

TEST_CASE("a failure leaves an observer as it was") {
  const HistogramObserver histogram(kRows, Percentile(90), 16);
  search_all({observing(MinMaxObserver(kRows)), observing(AbsMaxObserver(kRows)),
              observing(MovingAverageObserver(kRows)), observing(SlidingWindowObserver(kRows, 2)),
              observing(FixedRangeObserver(affine(quint8), 0, 6)), observing(histogram),
              observing(torch::PerChannelMinMaxObserver()),
              observing(torch::HistogramObserver({}, 8)),
              maker(histogram, [](auto& observer, const Batch& x, const Options& options) {
                observer.accumulate(x, options);
              })});
}

TEST_CASE("a failure leaves a quantizer and its context as they were") {
  Scheme stochastic = kRows;
  stochastic.rounding = Rounding::stochastic;
  FakeQuantize noisy(stochastic);
  noisy.set_noise({1, 2});
  search_all(
      {forwarding(noisy), forwarding(FakeQuantize(Counter())),
       forwarding(FakeQuantize(SlidingWindowObserver(kRows, 2))),
       forwarding(FakeQuantize(HistogramObserver(kRows, Percentile(90), 16))),
       forwarding(FakeQuantize(FixedRangeObserver(affine(quint8), 0, 6))),
       forwarding(LsqQuantizer(kRows)), forwarding(DsqQuantizer(kRows)),
       forwarding(torch::default_fake_quant()),
       forwarding(torch::FakeQuantize(torch::HistogramObserver({}, 8))),
       maker(mqbench::PACTFakeQuantize(), [](auto& pact, const Batch& x, const Options& options) {
         mqbench::PactContext context;
         pact.forward(x, context, options);
       })});
}

TEST_CASE("a failure in a backward adds nothing to the learned gradients") {
  using Layer = FloatFunctional<PactQuantizer>;
  Layer started{PactQuantizer(kRows)};
  started.quantizer().initialize(batch(20, 0));
  search_all({maker(started, [](Layer& layer, const Batch& x, const Options& options) {
    Context context;
    Batch dy = x;
    dy[0] = 1;
    layer.add(dy, dy, context, options);
    layer.add_backward(dy, dy, dy, context, {dy}, options);
  })});
}

TEST_CASE("a failure leaves the caller's running statistics as they were") {
  const auto shown = [](const Floats& values) { return State{{"values", values}}; };
  search_all({maker(
                  Floats(2),
                  [](Floats& averages, const Batch& x, const Options& options) {
                    moving_abs_max_fake_quant(x, symmetric(qint8, per_token()), {averages},
                                              options);
                  },
                  shown),
              maker(
                  Floats{kInf, -kInf, 1},
                  [](Floats& held, const Batch& x, const Options& options) {
                    std::int32_t zero_point = 0;
                    torch::fused_moving_avg_obs_fake_quant(
                        x, true, true, {&held[0], 1}, {&held[1], 1}, {&held[2], 1},
                        {&zero_point, 1}, 0.5, 0, 255, 0, false, false, options);
                  },
                  shown),
              maker(
                  paddle::Window(),
                  [](paddle::Window& window, const Batch& x, const Options& options) {
                    paddle::fake_quantize_range_abs_max(x, window, {}, options);
                  },
                  [&](const paddle::Window& window) { return shown(window.scales); })});
}

/// Loads the state that another object has after one more batch.
template <class Object, class Train>
Maker loading(const Object& fresh, Train train) {
  return maker(fresh, [fresh, train](Object& object, const Batch& x, const Options& /*options*/) {
    Object other = fresh;
    train(other, x);
    object.load_state(other.state());
  });
}

template <class Observer>
Maker merging(const Observer& fresh) {
  return maker(fresh, [fresh](Observer& observer, const Batch& x, const Options& /*options*/) {
    Observer other = fresh;
    other.accumulate(x);
    observer.merge(other);
  });
}

TEST_CASE("a failure in loading or merging changes nothing") {
  const auto observe = [](auto& observer, const Batch& x) { observer.observe(x); };
  const auto forward = [](auto& quantizer, const Batch& x) {
    quantizer.forward(x);
    quantizer.eval();
  };
  const HistogramObserver histogram(kRows, Percentile(90), 16);
  search_all(
      {loading(histogram, observe), loading(SlidingWindowObserver(kRows, 2), observe),
       loading(torch::PerChannelMinMaxObserver(), observe), loading(FakeQuantize(kRows), forward),
       loading(LsqQuantizer(kRows), forward), merging(histogram), merging(MinMaxObserver(kRows)),
       merging(MovingAverageObserver(kRows)), merging(SlidingWindowObserver(kRows, 2))},
      /*uses_executor=*/false);
}

TEST_CASE("running out of memory on a pool's thread is an exception on the caller's") {
  Options options;
  options.executor = [](std::int64_t count, Task task) {
    std::thread([&] {
      heap::failing = heap::allocations + 1;
      task(0, count);
    }).join();
  };
  std::vector<Eigen::half> x(70'000, Eigen::half(1));
  CHECK_THROWS_AS(fake_quant(x, QParams(symmetric(qint8), 1.0F), x, options), std::bad_alloc);
}

}  // namespace
}  // namespace fakequant::test
