#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <map>
#include <vector>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using Counts = std::vector<std::int64_t>;
using Bins = std::map<std::int64_t, std::int64_t>;
using Observer = HistogramObserver<Percentile>;

Bins occupied_bins(const Histogram& histogram) {
  Bins bins;
  for (std::int64_t bin = histogram.first_bin; bin <= histogram.last_bin(); ++bin) {
    if (histogram.count(bin) != 0) bins[bin] = histogram.count(bin);
  }
  return bins;
}

/// The bins that the definition gives finite values.
Bins bins_by_definition(const Values& values, double width) {
  Bins bins;
  for (const double x : values) {
    const double size = std::max(std::ceil(std::min<double>(std::abs(x), FLT_MAX) / width), 1.0);
    ++bins[x == 0 ? 0 : static_cast<std::int64_t>(std::copysign(size, x))];
  }
  return bins;
}

std::int64_t reach_in_bins(const Bins& bins) {
  return std::max<std::int64_t>(bins.rbegin()->first, 0) -
         std::min<std::int64_t>(bins.begin()->first, 0);
}

void check_group(const Histogram& got, const Values& finite, std::int64_t bins) {
  REQUIRE(got.counts.empty() == finite.empty());
  if (finite.empty()) return;
  const Bins want = bins_by_definition(finite, got.bin_width);
  int exponent = 0;
  const bool narrowest = got.bin_width == 0x1p-126 ||
                         reach_in_bins(bins_by_definition(finite, got.bin_width / 2)) > bins;
  REQUIRE(
      (std::frexp(got.bin_width, &exponent) == 0.5 && narrowest && reach_in_bins(want) <= bins));
  REQUIRE(occupied_bins(got) == want);
}

TEST_CASE("A histogram counts each finite value into the narrowest bins", "[histogram]") {
  const auto format = [](Dice& dice) { return random_integer_format(dice, 8); };
  for_each_problem({60, 3, Data::wild}, format, [](Dice& dice, Problem& problem) {
    const Values x = problem.x.values();
    if (x.empty()) return;
    std::vector<Values> groups(problem.params.size());
    std::int64_t non_finite = 0;
    for (std::size_t i = 0; i < x.size(); ++i) {
      if (std::isfinite(x[i])) groups[problem.group[i]].push_back(x[i]);
      non_finite += std::isfinite(x[i]) ? 0 : 1;
    }
    const std::int64_t bins = groups.size() > 100 ? 16 : dice.pick({17, 100, 2048});
    State first;
    for_each_runner(problem.shape(), [&](const Options& options) {
      Observer observer(problem.scheme, {}, bins);
      with_reals(problem.x, [&](auto tensor) { observer.observe(tensor, options); });
      if (!first.empty()) {
        REQUIRE((observer.state() == first));
        return;
      }
      first = observer.state();
      REQUIRE(observer.non_finite_count() == non_finite);
      for (std::size_t i = 0; i < groups.size(); ++i) {
        check_group(observer.histogram(static_cast<std::int64_t>(i)), groups[i], bins);
      }
    });
  });
}

TEST_CASE("A histogram does not depend on how its values arrive", "[histogram]") {
  Dice dice(1);
  std::vector<Floats> batches{{0, -0.0F}, {-1e-44F, 1e-44F, kNaN}, {FLT_MAX, -FLT_MAX}, {7}};
  for (const float spread : {1e-20F, 1.0F, 300.0F}) {
    batches.push_back(dice.normals(50));
    for (float& x : batches.back()) x *= spread;
  }
  for (int trial = 0; trial < 40; ++trial) {
    const Observer fresh(affine(quint8), {}, dice.pick({16, 100, 2048}));
    Observer whole = fresh;
    Observer in_turn = fresh;
    Observer merged = fresh;
    Floats all;
    for (int i = 0; i < 4; ++i) {
      const Floats& batch = batches[static_cast<std::size_t>(dice.between(0, 6))];
      all.insert(all.end(), batch.begin(), batch.end());
      in_turn.accumulate(batch);
      if (dice.one_in(2)) in_turn.commit();
      Observer part = fresh;
      part.observe(values_of(batch));
      part.merge(merged);
      merged = part;
    }
    in_turn.commit();
    whole.observe(all);
    CHECK((in_turn.state() == whole.state()));
    CHECK((merged.state() == whole.state()));
  }
}

TEST_CASE("A histogram's memory is fixed by its bin count", "[histogram]") {
  Observer observer(affine(quint8));
  observer.observe(Floats{0, 1e-7F, 1e-6F});
  observer.observe(Floats{0, 20, 50});
  CHECK(std::get<Counts>(observer.state().at("counts")).size() == 2049);
  CHECK(observer.histogram().bin_width == 1.0 / 32);
  CHECK(occupied_bins(observer.histogram()) == Bins{{0, 2}, {1, 2}, {640, 1}, {1600, 1}});
}

TEST_CASE("A histogram takes a first batch of zeros, and then one element", "[histogram]") {
  HistogramObserver observer(affine(quint8));
  observer.observe(Floats(100, 0));
  CHECK(observer.qparams().scale()[0] == 0x1p-23F);
  observer.observe(Floats{-3});
  CHECK(occupied_bins(observer.histogram()) == Bins{{-1536, 1}, {0, 100}});
  CHECK_THAT(observer.lower()[0], WithinAbs(-3, 0.01));
}

TEST_CASE("A histogram's counts have 64 bits", "[histogram]") {
  Floats bulk(477);
  Floats outliers(3000);
  for (std::size_t i = 0; i < bulk.size(); ++i) bulk[i] = static_cast<float>(i) / 477;
  for (std::size_t i = 0; i < outliers.size(); ++i) outliers[i] = static_cast<float>(i + 1) / 3;
  const int doublings = GENERATE(20, 40);  // 20 give 5e8 values
  Observer observer(symmetric(qint8), Percentile(99.99));
  observer.observe(bulk);
  for (int i = 0; i < doublings; ++i) observer.merge(observer);
  observer.observe(outliers);
  CHECK(observer.histogram().total() == (std::int64_t{477} << doublings) + 3000);
  CHECK(observer.upper()[0] < 1);
  CHECK(observer.upper()[0] > 0.99);
  CHECK_REFUSED("cannot count more than", [&] {
    for (int i = 0; i < 40; ++i) observer.merge(observer);
  }());
}

TEST_CASE("A percentile is within a bin of the sorted values'", "[histogram]") {
  Floats x = Dice(2).normals(4000);
  for (float& value : x) value += 0.5F;
  std::sort(x.begin(), x.end());
  Floats sizes;
  for (const float value : x) sizes.push_back(std::abs(value));
  std::sort(sizes.begin(), sizes.end());

  Observer tails(affine(quint8), Percentile(90));
  Observer magnitudes(symmetric(qint8), Percentile(90));
  Observer everything(affine(quint8), Percentile(100));
  for (Observer* observer : {&tails, &magnitudes, &everything}) observer->observe(x);
  const double width = tails.histogram().bin_width;
  CHECK_THAT(tails.lower()[0], WithinAbs(x[200], width));
  CHECK_THAT(tails.upper()[0], WithinAbs(x[3799], width));
  CHECK_THAT(magnitudes.upper()[0], WithinAbs(sizes[3599], width));
  CHECK(magnitudes.lower()[0] == -magnitudes.upper()[0]);
  CHECK(everything.lower()[0] == x.front());
  CHECK(everything.upper()[0] == x.back());
}

/// Skewed, with exponential tails.
Floats long_tailed(std::size_t count) {
  Dice dice(3);
  Floats x(count);
  for (float& value : x) {
    value = static_cast<float>(std::log(dice.uniform(1e-9, 1)) * (dice.one_in(3) ? 0.4 : -1));
  }
  return x;
}

double squared_error(const Floats& x, const QParams& q) {
  const Floats y = fake_quant(x, q);
  double sum = 0;
  for (std::size_t i = 0; i < x.size(); ++i) sum += (y[i] - x[i]) * (y[i] - x[i]);
  return sum;
}

Scheme with_power_of_two(Scheme scheme) {
  scheme.scale_rule = ScaleRule::power_of_two;
  return scheme;
}

TEST_CASE("Mse loses no more than the best of a grid of ranges", "[histogram]") {
  const Scheme scheme = GENERATE(symmetric(qint4), affine(quint4), affine(quint2), symmetric(nf4),
                                 symmetric(float4_e2m1fn), with_power_of_two(symmetric(qint4)));
  INFO(to_string(scheme));
  const Floats x = long_tailed(4000);
  HistogramObserver observer(scheme, Mse(), 512);
  observer.observe(x);
  const Histogram all = observer.histogram();
  const auto error_of = [&](int lower, int upper) {
    return squared_error(
        x, FixedRangeObserver(scheme, all.min * lower / 4, all.max * upper / 25).qparams());
  };
  double least = DBL_MAX;
  for (int lower = 1; lower <= 4; ++lower) {
    for (int upper = 1; upper <= 25; ++upper) least = std::min(least, error_of(lower, upper));
  }
  CHECK(squared_error(x, observer.qparams()) <= least * 1.01);
  CHECK(squared_error(x, observer.qparams()) < error_of(4, 25));
}

/// KL(P || Q) of symmetric qint4 at this step, straight from its definition.
double divergence(const Histogram& histogram, double step) {
  std::map<std::int64_t, double> p;
  std::map<std::int64_t, double> level_of;
  std::map<double, double> mass;
  double below = 0;
  double above = 0;
  for (std::int64_t bin = histogram.first_bin; bin <= histogram.last_bin(); ++bin) {
    const Interval edges = histogram.edges(bin);
    const double level = std::nearbyint((edges.lower + edges.upper) / 2 / step);
    const auto count = static_cast<double>(bin == 0 ? 0 : histogram.count(bin));
    (level < -8 ? below : level > 7 ? above : p[bin]) += count;
    level_of[bin] = level;
    mass[level] += count;
  }
  p.begin()->second += below;
  p.rbegin()->second += above;
  std::map<double, double> occupied;
  for (const auto& [bin, count] : p) occupied[level_of[bin]] += count > 0 ? 1 : 0;
  double sum = 0;
  for (const auto& [bin, count] : p) {
    const double level = level_of[bin];
    if (count > 0) sum += count * std::log(count * occupied[level] / std::max(mass[level], 1.0));
  }
  return sum;
}

TEST_CASE("Entropy diverges no more than the best of a grid of ranges", "[histogram]") {
  Floats x = long_tailed(20000);
  x.push_back(25);
  HistogramObserver observer(symmetric(qint4), Entropy(), 512);
  observer.observe(x);
  double least = DBL_MAX;
  for (int i = 4; i <= 64; ++i) {
    least = std::min(least, divergence(observer.histogram(), 25.0 * i / 64 / 7));
  }
  const QParams q = observer.qparams();
  CHECK(divergence(observer.histogram(), q.scale()[0]) <= least * (1 + 1e-9));
  CHECK(observer.upper()[0] < 10);

  observer.observe(Floats(50000, 0));
  CHECK(observer.qparams() == q);
}

TEST_CASE("Entropy clips nothing that its bins cannot judge", "[histogram]") {
  HistogramObserver fine(symmetric(qint16), Entropy(), 64);
  fine.observe(long_tailed(500));
  CHECK(fine.upper()[0] == fine.histogram().max);

  HistogramObserver two_values(affine(quint4), Entropy(), 64);
  two_values.observe(Floats{2, 2, 2, 10, 10});
  CHECK(two_values.upper()[0] == 10);
}

TEMPLATE_TEST_CASE("A reading takes each channel alone, and degenerate ones too", "[histogram]",
                   Percentile, Entropy, Mse) {
  const std::vector<Floats> rows{long_tailed(40),    Floats(40, 0),    Floats(40, -5),
                                 Floats(40, 1e-44F), Floats(40, kNaN), Floats(40, FLT_MAX)};
  Floats x;
  for (const Floats& row : rows) x.insert(x.end(), row.begin(), row.end());
  HistogramObserver<TestType> observer(affine(quint4, per_channel(1)), {}, 64);
  observer.observe(view(x.data(), {40, 6}, {1, 40}));
  const QParams q = observer.qparams();
  for (const float scale : q.scale()) CHECK((scale >= 0x1p-23F && std::isfinite(scale)));
  CHECK(observer.lower()[2] == -5);

  HistogramObserver<TestType> alone(affine(quint4), {}, 64);
  alone.observe(rows[0]);
  CHECK(q.scale()[0] == alone.qparams().scale()[0]);
  CHECK(q.zero_point()[0] == alone.qparams().zero_point()[0]);
}

struct CountingReading {
  int* searches;
  Interval operator()(const Histogram& histogram, const Scheme& /*scheme*/) const {
    ++*searches;
    return {histogram.min, histogram.max / 2};
  }
};

TEST_CASE("A quantizer searches only when it needs new parameters", "[histogram]") {
  int searches = 0;
  FakeQuantize quantizer(HistogramObserver(affine(quint4), CountingReading{&searches}));
  quantizer.set_quantizing(false);
  for (int i = 0; i < 3; ++i) quantizer.forward(Floats{0, 30});
  CHECK(searches == 0);
  quantizer.set_quantizing(true);
  quantizer.eval();
  for (int i = 0; i < 3; ++i) CHECK(quantizer.forward(Floats{2.2F, 99}) == Floats{2, 15});
  CHECK(searches == 1);
  quantizer.train();
  CHECK(quantizer.forward(Floats{60}) == Floats{30});
  quantizer.forward(Floats{kNaN});
  CHECK(searches == 2);

  quantizer.observer().reset();
  CHECK_REFUSED("the reading gave group 0 the range [4, 2]", quantizer.forward(Floats{4}));
}

TEST_CASE("A histogram refuses bad settings and counts", "[histogram]") {
  const Scheme scheme = affine(quint8);
  CHECK_REFUSED("from 50 to 100, got 0.9999", Percentile(0.9999));
  CHECK_REFUSED("from 16 to 65536 bins, got 3", Observer(scheme, {}, 3));
  Observer observer(scheme, {}, 16);
  CHECK_REFUSED("no group 0", observer.histogram());
  CHECK_REFUSED("the other has 2048", observer.merge(Observer(scheme)));
  CHECK_REFUSED("the other has 2048", observer.load_state(Observer(scheme).state()));
  CHECK_REFUSED("use fewer bins", Observer(affine(quint8, per_channel(0))).observe(Floats(40000)));

  observer.observe(Floats{3, 8, 16});
  const State good = observer.state();
  const auto load_with = [&](std::size_t bin, std::int64_t count) {
    State state = good;
    std::get<Counts>(state["counts"])[bin] = count;
    observer.load_state(state);
  };
  CHECK_REFUSED("a count of -1", load_with(5, -1));
  CHECK_REFUSED("a count of", load_with(5, INT64_MAX));
  CHECK_REFUSED("do not fit the range", load_with(2, 1));
  CHECK_REFUSED("do not fit the range", load_with(16, 0));
  CHECK((observer.state() == good));

  HistogramObserver other_reading(scheme, Mse(), 16);
  other_reading.load_state(good);
  CHECK(occupied_bins(other_reading.histogram()) == Bins{{3, 1}, {8, 1}, {16, 1}});
}

}  // namespace
}  // namespace fakequant::test
