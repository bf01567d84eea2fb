// What every kind of observer must do, and the rules of the simple ones.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using Words = std::vector<std::int64_t>;
using Percentiles = HistogramObserver<Percentile>;

const Scheme kRows = affine(quint8, per_channel(0));

template <class Observer>
Observer make(const Scheme& scheme = kRows) {
  if constexpr (std::is_same_v<Observer, FixedRangeObserver>) {
    return Observer(scheme, Values{-1, 0}, Values{2, 6});
  } else if constexpr (std::is_same_v<Observer, SlidingWindowObserver>) {
    return Observer(scheme, 2);
  } else if constexpr (std::is_same_v<Observer, Percentiles>) {
    return Observer(scheme, Percentile(90), 64);
  } else {
    return Observer(scheme);
  }
}

/// Two rows of 30, with one NaN.
NdArray<float> batch(int step) {
  NdArray<float> x({2, 30}, Dice(static_cast<std::uint64_t>(step)).normals(60));
  for (float& value : x) value *= static_cast<float>(1 + step * 7 % 5);
  x[static_cast<std::size_t>(step * 11 % 60)] = kNaN;
  return x;
}

/// Three workers share the columns, and a fourth has none.
View<const float> shard(const NdArray<float>& x, int worker) {
  return view(x.data() + (worker % 3) * 10, {2, worker < 3 ? 10 : 0}, {30, 1});
}

template <class Observer>
Words gathered(const std::vector<Observer>& workers, std::size_t first) {
  Words all;
  for (std::size_t i = 0; i < workers.size(); ++i) {
    const Words own = to_buffer(workers[(first + i) % workers.size()]);
    all.insert(all.end(), own.begin(), own.end());
    all.resize(all.size() + i);
  }
  return all;
}

TEMPLATE_TEST_CASE("Every observer", "[observers]", MinMaxObserver, MovingAverageObserver,
                   AbsMaxObserver, SlidingWindowObserver, FixedRangeObserver, Percentiles) {
  constexpr bool kFixed = std::is_same_v<TestType, FixedRangeObserver>;
  const auto fresh = make<TestType>();
  TestType single = fresh;
  std::vector<TestType> workers(4, fresh);

  SECTION("merges each step of several workers into that of one") {
    for (int step = 0; step < 5; ++step) {
      const NdArray<float> x = batch(step);
      single.observe(x);
      for (int i = 0; i < 4; ++i) workers[i].accumulate(shard(x, i));
      const std::vector<TestType> sent = workers;
      for (std::size_t i = 0; i < 4; ++i) {
        merge_current_step(workers[i], gathered(sent, i));
        workers[i].commit();
        CHECK((workers[i].state() == single.state()));
      }
    }
    CHECK(workers[3].qparams() == single.qparams());
    CHECK(workers[3].non_finite_count() == 5);
  }

  SECTION("merges whole runs, unless it is an average") {
    for (int step = 0; step < 5; ++step) {
      const NdArray<float> x = batch(step);
      single.observe(x);
      for (int i = 0; i < 4; ++i) workers[i].observe(shard(x, i));
    }
    TestType merged = fresh;
    CHECK_MISUSE("call accumulate()", merge_current_step(merged, gathered(workers, 0)));
    for (std::size_t first = 0; first < 4; ++first) {
      if constexpr (std::is_same_v<TestType, MovingAverageObserver>) {
        CHECK_MISUSE("call accumulate()", merge_all_steps(merged, gathered(workers, first)));
      } else {
        merge_all_steps(merged, gathered(workers, first));
        CHECK((merged.state() == single.state()));
      }
    }
  }

  SECTION("is ready after a commit, and until a reset") {
    single.accumulate(batch(0));
    CHECK(single.ready() == kFixed);
    if (!kFixed) CHECK_MISUSE("ask ready() first", single.qparams());
    single.commit();
    CHECK(single.ready());
    CHECK_REFUSED("2", single.observe(NdArray<float>({3, 2})));
    single.reset();
    CHECK((single.state() == fresh.state()));
  }

  SECTION("resumes in the middle of a step") {
    for (int step = 0; step < 3; ++step) single.observe(batch(step));
    single.accumulate(batch(3));
    TestType resumed = fresh;
    resumed.load_state(single.state());
    for (int step = 4; step < 7; ++step) {
      single.observe(batch(step));
      resumed.observe(batch(step));
      CHECK(resumed.qparams() == single.qparams());
    }
    CHECK((resumed.state() == single.state()));
  }

  SECTION("refuses a state with any array missing, longer or of another type") {
    single.observe(batch(0));
    workers[0].observe(batch(1));
    const State before = single.state();
    for (const auto& entry : before) {
      INFO(entry.first);
      std::vector<State> damaged(3, workers[0].state());
      damaged[0].erase(entry.first);
      std::visit([](auto& values) { values.push_back(3); }, damaged[1][entry.first]);
      damaged[2][entry.first] = Floats{1};
      for (const State& state : damaged) CHECK_REFUSED("Observer: ", single.load_state(state));
    }
    CHECK_REFUSED("cannot merge", single.merge(make<TestType>(symmetric(qint8, per_channel(0)))));
    CHECK((single.state() == before));
  }

  SECTION("gives a quantizer powers of two on request") {
    Scheme scheme = symmetric(qint8, per_channel(0));
    auto free = make<TestType>(scheme);
    scheme.scale_rule = ScaleRule::power_of_two;
    FakeQuantize quantizer(make<TestType>(scheme));
    const NdArray<float> x = batch(1);
    free.observe(x);
    const NdArray<float> y = quantizer.forward(x);
    const QParams q = quantizer.qparams();
    CHECK(same_bits(values_of(y), values_of(fake_quant(x, q))));
    for (std::size_t i = 0; i < 2; ++i) {
      CHECK(q.scale()[i] == std::exp2(std::ceil(std::log2(free.qparams().scale()[i]))));
    }
  }
}

TEST_CASE("A damaged buffer is refused, and changes nothing", "[observers]") {
  auto observer = make<Percentiles>();
  observer.observe(batch(0));
  const Words good = to_buffer(observer);
  CHECK_REFUSED("no buffer", merge_all_steps(observer, Words(5)));
  CHECK_REFUSED("does not start a buffer", merge_all_steps(observer, Words{7}));
  CHECK_REFUSED("not that of a", merge_all_steps(observer, to_buffer(MinMaxObserver(kRows))));
  for (std::size_t size = 1; size < good.size(); size += 7) {
    CHECK_REFUSED("cut short", merge_all_steps(observer, {good.data(), size}));
  }
  Words endless = good;
  endless[2] = -1;
  CHECK_REFUSED("cut short", merge_all_steps(observer, endless));
  CHECK(to_buffer(observer) == good);
}

TEST_CASE("Abs-max mirrors the largest magnitude", "[observers]") {
  AbsMaxObserver observer(affine(IntFormat{0, 254}, per_channel(0)));
  observer.observe(NdArray<float>({3, 2}, {1, -2, 3, 127, kNaN, kInf}));
  observer.observe(NdArray<float>({3, 2}, {1, -63.5, 3, 4, kNaN, kInf}));
  CHECK(values_of(observer.lower()) == Values{-63.5, -127, kInf});
  CHECK(values_of(observer.upper()) == Values{63.5, 127, -kInf});
  CHECK(observer.qparams() == QParams(observer.scheme(), {0.5F, 1.0F, 0x1p-23F}, {127, 127, 0}));
  State state = observer.state();
  std::get<Values>(state["max"])[0] = 1;
  CHECK_REFUSED("not symmetric", observer.load_state(state));
}

TEST_CASE("A sliding window holds the extremes of its last steps", "[observers]") {
  const std::size_t window = GENERATE(1, 3, 7);
  SlidingWindowObserver observer(kRows, static_cast<std::int64_t>(window));
  Dice dice(window);
  std::vector<Floats> steps;
  for (int step = 0; step < 60; ++step) {
    steps.push_back({static_cast<float>(dice.between(-4, 4)),
                     dice.one_in(2) ? kNaN : static_cast<float>(dice.normal())});
    observer.observe(steps.back());
    observer.observe(Floats{kNaN, kInf});
    Values least(2, kInf);
    Values most(2, -kInf);
    for (std::size_t i = steps.size() - std::min(window, steps.size()); i < steps.size(); ++i) {
      for (std::size_t row = 0; row < 2; ++row) {
        least[row] = std::fmin(least[row], steps[i][row]);
        most[row] = std::fmax(most[row], steps[i][row]);
      }
    }
    REQUIRE(values_of(observer.lower()) == least);
    REQUIRE(values_of(observer.upper()) == most);
  }
}

// With a scan of the window at each step, this would take a minute.
TEST_CASE("A long window follows a shrinking range", "[observers]") {
  constexpr int kWindow = 30'000;
  SlidingWindowObserver observer(symmetric(qint8), kWindow);
  for (int step = 0; step < 2 * kWindow + 5; ++step) {
    observer.observe(Floats{static_cast<float>(1'000'000 - step)});
  }
  CHECK(observer.upper()[0] == 1'000'000 - (kWindow + 5));
}

TEST_CASE("A refused state or merge names both sides", "[observers]") {
  Scheme groups = symmetric(FloatFormat{3, 2, FloatSpecials::ieee, 1}, per_block({2, 8}));
  groups.rounding = Rounding::floor;
  for (const Scheme& saved : {groups, nvfp4(), symmetric(nf4, per_token()), affine(quint8)}) {
    const std::string both = "than '" + to_string(kRows) + "', namely '" + to_string(saved) + "'";
    CHECK_REFUSED(both.c_str(), MinMaxObserver(kRows).load_state(MinMaxObserver(saved).state()));
  }
  MinMaxObserver signs(symmetric(Codebook{-1, 1}));
  CHECK_REFUSED("with 2 for 1 as level 1", signs.merge(MinMaxObserver(symmetric(Codebook{-1, 2}))));
  CHECK_REFUSED("not that of a MinMaxObserver: its kind is AbsMaxObserver",
                signs.load_state(AbsMaxObserver(signs.scheme()).state()));
  CHECK_REFUSED("its decay is 0.9, but the other's is 0.90000001",
                MovingAverageObserver(kRows).merge(MovingAverageObserver(kRows, 0.90000001)));
  CHECK_REFUSED("has [0, 5], not [0, 6]",
                FixedRangeObserver(affine(quint8), 0, 6).merge({affine(quint8), 0, 5}));
  State state = signs.state();
  std::get<std::vector<std::int64_t>>(state["scheme"]).pop_back();
  CHECK_REFUSED("cut short", signs.load_state(state));
}

TEST_CASE("Sliding windows merge newest with newest, and check their history", "[observers]") {
  const Scheme scheme = symmetric(qint8);
  SlidingWindowObserver longer(scheme, 3);
  SlidingWindowObserver shorter(scheme, 3);
  for (const float x : {99.0F, 9.0F, 2.0F, 1.0F}) longer.observe(Floats{x});
  shorter.observe(Floats{5});
  shorter.merge(longer);
  State state = shorter.state();
  CHECK(std::get<Values>(state["history_max"]) == Values{9, 2, 5});

  CHECK_REFUSED("from 1 to 1048576 steps, got 0", SlidingWindowObserver(scheme, 0));
  CHECK_REFUSED("its window is 3", longer.merge(SlidingWindowObserver(scheme, 4)));
  CHECK_REFUSED("its window is 4", SlidingWindowObserver(scheme, 4).load_state(state));
  state["history_max"] = Values{9, 20, 5};
  CHECK_REFUSED("not that of its history", longer.load_state(state));
}

TEST_CASE("A fixed range needs no data and ignores it", "[observers]") {
  FakeQuantize quantizer(FixedRangeObserver(affine(quint4), 0, 7.5));
  quantizer.eval();
  CHECK(quantizer.forward(Floats{-1, 1.3F, 50}) == Floats{0, 1.5, 7.5});
  quantizer.train();
  CHECK(quantizer.forward(Floats{kInf, 50}) == Floats{7.5, 7.5});
  CHECK(quantizer.observer().non_finite_count() == 1);

  const Scheme scheme = affine(quint4);
  CHECK_REFUSED("lower <= upper, got [2, 1]", FixedRangeObserver(scheme, 2, 1));
  CHECK_REFUSED("must be finite", FixedRangeObserver(scheme, 0, kInf));
  CHECK_REFUSED("needs 1 range, got 2", make<FixedRangeObserver>(scheme));
  CHECK_REFUSED("got 1 and 2", FixedRangeObserver(kRows, Values{0}, Values{1, 2}));
  CHECK_REFUSED("differs", quantizer.observer().merge(FixedRangeObserver(scheme, 0, 6)));
  CHECK_REFUSED("differs",
                quantizer.observer().load_state(FixedRangeObserver(scheme, 0, 6).state()));
}

}  // namespace
}  // namespace fakequant::test
