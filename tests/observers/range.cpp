// The min-max and moving-average observers.
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

template <class Observer>
Values range_of(const Observer& observer) {
  return {observer.lower()[0], observer.upper()[0]};
}

TEST_CASE(
    "a min-max observer finds each group's finite extremes over batches, and counts the rest") {
  const auto format = [](Dice& dice) { return random_integer_format(dice, 16); };
  for_each_problem({150, 4, Data::wild}, format, [](Dice& dice, Problem& problem) {
    const Granularity& granularity = problem.scheme.granularity;
    Buffer second = random_buffer(dice, problem.x.type(), problem.x);
    second.assign(problem.dy.values());
    auto want = reference::extremes(granularity, problem.shape(), problem.x.values());
    const auto later = reference::extremes(granularity, problem.shape(), second.values());
    for (std::size_t i = 0; i < want.least.size(); ++i) {
      want.least[i] = std::min(want.least[i], later.least[i]);
      want.most[i] = std::max(want.most[i], later.most[i]);
    }
    for_each_runner(problem.shape(), [&](const Options& options) {
      MinMaxObserver observer(problem.scheme);
      for (Buffer* batch : {&problem.x, &second}) {
        with_reals(*batch, [&](auto x) { observer.observe(x, options); });
      }
      REQUIRE(same_values(values_of(observer.lower()), want.least));
      REQUIRE(same_values(values_of(observer.upper()), want.most));
      REQUIRE(observer.non_finite_count() == want.non_finite);
    });
  });
}

TEST_CASE("an extreme of zero has the same sign on every instruction set and layout") {
  Floats x(100, 0.0F);
  std::vector<Values> ranges;
  for (const std::size_t place : {0, 7, 40, 99}) {
    x[place] = -0.0F;
    for_each_instruction_set([&] {
      MinMaxObserver observer(affine(quint8));
      observer.observe(x);
      ranges.push_back(range_of(observer));
      CHECK(same_bits(ranges.back(), ranges.front()));
    });
    x[place] = 0.0F;
  }
}

TEMPLATE_TEST_CASE("a range observer", "", MinMaxObserver, MovingAverageObserver) {
  const Scheme scheme = affine(quint8, per_channel(0));
  const Floats six{1, 2, 3, -4, 5, 6};
  TestType observer(scheme);

  SECTION("has no parameters until it commits a finite value") {
    observer.observe(Floats());
    observer.observe(Floats{kNaN, kInf});
    observer.accumulate(Floats{1, kNaN});
    CHECK_FALSE(observer.ready());
    CHECK_MISUSE("ask ready() first", observer.qparams());
    observer.commit();
    CHECK(observer.non_finite_count() == 3);
    CHECK(observer.qparams() == QParams(scheme, {1.0F / 255, 0x1p-23F}));
  }
  SECTION("gives the parameters of its rule") {
    observer.observe(six);
    CHECK(
        same_params(observer.qparams(), reference::fit(scheme, {values_of(six), values_of(six)})));
  }
  SECTION("refuses a changed grid until it is reset") {
    observer.observe(six);
    const State before = observer.state();
    CHECK_REFUSED("grid of 6 groups, which cannot become 4", observer.observe(Floats(4)));
    CHECK(observer.state() == before);
    observer.observe(NdArray<float>({6, 3}));
    observer.reset();
    CHECK_FALSE(observer.ready());
    observer.observe(Floats(4));
    CHECK(observer.qparams().scale().size() == 4);
  }
  SECTION("loads a state if it is fresh or has the same grid") {
    observer.observe(six);
    observer.accumulate(Floats(6, 20));
    TestType fresh(scheme);
    fresh.load_state(observer.state());
    CHECK(fresh.qparams() == observer.qparams());
    fresh.commit();
    observer.commit();
    CHECK(fresh.state() == observer.state());

    TestType sized(scheme);
    sized.observe(Floats(4, 1));
    const State before = sized.state();
    CHECK_REFUSED("cannot become 6", sized.load_state(observer.state()));
    CHECK(sized.state() == before);
  }
  SECTION("refuses a damaged or foreign state, and is unchanged") {
    observer.observe(six);
    const State good = observer.state();
    for (const auto& entry : good) {
      State damaged = good;
      damaged.erase(entry.first);
      CHECK_REFUSED(entry.first.c_str(), observer.load_state(damaged));
    }
    State damaged = good;
    damaged["step_max"] = Values(6, kNaN);
    CHECK_REFUSED("group 0 of the state has the range", observer.load_state(damaged));
    CHECK_REFUSED("another scheme", observer.load_state(TestType(affine(quint4)).state()));
    CHECK(observer.state() == good);
  }
  SECTION("merges another worker's step in either order") {
    TestType one(affine(quint8));
    TestType other(affine(quint8));
    one.accumulate(Floats{-1, 2, kNaN});
    other.accumulate(Floats{-3, 1, kInf});
    TestType reversed = other;
    reversed.merge(one);
    one.merge(other);
    CHECK(one.state() == reversed.state());
    one.commit();
    CHECK(range_of(one) == Values{-3, 2});
    CHECK(one.non_finite_count() == 2);
    CHECK_REFUSED("cannot merge", observer.merge(one));
  }
}

TEST_CASE("min-max observers merge what they have committed") {
  MinMaxObserver one(affine(quint8));
  MinMaxObserver other = one;
  MinMaxObserver fresh = one;
  one.observe(Floats{-1, 2});
  other.observe(Floats{-3, 1});
  one.merge(fresh);
  fresh.merge(other);
  fresh.merge(one);
  one.merge(other);
  CHECK(range_of(one) == Values{-3, 2});
  CHECK(range_of(fresh) == Values{-3, 2});
}

TEST_CASE("a moving average is seeded by the first batch, and moves once a step") {
  MovingAverageObserver observer(affine(quint8));
  observer.observe(Floats{-1, 2});
  CHECK(range_of(observer) == Values{-1, 2});
  observer.accumulate(Floats{-11, 0});
  observer.accumulate(Floats{0, 22});
  observer.commit();
  observer.commit();
  observer.observe(Floats{kNaN});
  CHECK(within(range_of(observer), {-2, 4}, {1, 1}, 1e-14));

  MovingAverageObserver slow(affine(quint8), 0.999);
  for (int step = 0; step < 200; ++step) slow.observe(Floats{0.5F});
  CHECK(slow.upper()[0] == 0.5);
}

TEST_CASE("a moving average of bfloat16 tensors does not stall") {
  MovingAverageObserver observer(affine(quint8), 0.99);
  observer.observe(std::vector<Eigen::bfloat16>{Eigen::bfloat16(1.0F)});
  const std::vector<Eigen::bfloat16> x{Eigen::bfloat16(1.25F)};
  for (int step = 0; step < 1000; ++step) observer.observe(x);
  CHECK(observer.upper()[0] == Approx(1.25 - 0.25 * std::pow(0.99, 1000)).epsilon(1e-12));
}

TEST_CASE("moving averages refuse what they cannot do exactly") {
  const Scheme scheme = affine(quint8);
  MovingAverageObserver one(scheme);
  MovingAverageObserver other(scheme);
  one.observe(Floats{1});
  other.observe(Floats{2});
  CHECK_MISUSE("cannot merge averages that differ", one.merge(other));
  CHECK_REFUSED("decay is 0.9, but the other's is 0.5",
                one.merge(MovingAverageObserver(scheme, 0.5)));
  CHECK_REFUSED("not that of a MovingAverageObserver",
                one.load_state(MinMaxObserver(scheme).state()));
  CHECK_REFUSED("decay must be in [0, 1]", MovingAverageObserver(scheme, -0.1));
  CHECK_REFUSED("decay must be in [0, 1]", MovingAverageObserver(scheme, kNaN));
  CHECK(range_of(one) == Values{1, 1});
}

}  // namespace
}  // namespace fakequant::test
