#include "fakequant/compat/pytorch.hpp"

#include <cstdint>
#include <vector>

#include "fakequant/compat/pytorch/fake_quantize.hpp"
#include "support/harness.hpp"
#include "support/records.hpp"

namespace fakequant::test {
namespace {

namespace pt = compat::pytorch;

pt::HistogramObserver observer_for(const Case& setting) {
  pt::ObserverArgs args;
  if (setting.text("dtype") == "qint8") args.dtype = pt::DType::qint8;
  if (setting.text("qscheme") == "per_tensor_symmetric")
    args.qscheme = pt::QScheme::per_tensor_symmetric;
  args.reduce_range = setting.flag("reduce_range");
  if (setting.has("quant_min")) {
    args.quant_min = setting.integer("quant_min");
    args.quant_max = setting.integer("quant_max");
  }
  return pt::HistogramObserver(args, setting.integer("bins"));
}

/// `want` is the searched range, the scale and the zero point.
void check_search(const pt::HistogramObserver& observer, const Floats& want) {
  const double width = (observer.max_val()[0] - observer.min_val()[0]) /
                       static_cast<double>(observer.histogram().size());
  const Interval got = observer.searched_range();
  CHECK_THAT(got.lower, WithinAbs(want[0], width));
  CHECK_THAT(got.upper, WithinAbs(want[1], width));
  if (got.lower == want[0] && got.upper == want[1]) {
    CHECK(observer.calculate_qparams() == QParams(observer.scheme(), {want[2]}, {want[3]}));
  }
}

TEST_CASE("PyTorch's histogram search is matched within one bin", "[pytorch][histogram]") {
  const std::vector<Case> settings = cases("pytorch_histogram", "setting");
  for (const Case& c : cases("pytorch_histogram", "histogram_observer")) {
    const Array<float> x = c.array<float>("x");
    for (std::size_t row = 0; row < settings.size(); ++row) {
      INFO(c.label() << ", " << settings[row].label());
      pt::HistogramObserver observer = observer_for(settings[row]);
      for (std::int64_t step = 0; step < x.shape[0]; ++step) observer.observe(x.step(step).values);
      CHECK(Floats{observer.min_val()[0], observer.max_val()[0]} ==
            c.array<float>("extremes").values);
      check_search(observer,
                   c.array<float>("range_and_qparams").step(static_cast<std::int64_t>(row)).values);
      // Moving counts to new bins rounds a little differently.
      if (row + 1 == settings.size() && x.shape[0] == 1) {
        check_same_bits(observer.histogram(), c.array<float>("last_histogram").values);
      }
    }
  }
}

TEST_CASE("PyTorch's histogram observer quantizes and resumes", "[pytorch][histogram]") {
  const pt::HistogramObserver fresh({}, 32);
  CHECK(fresh.calculate_qparams() == QParams(fresh.scheme(), {1.0F}, {0.0F}));
  CHECK_MISUSE("no finite value", fresh.searched_range());
  CHECK_REFUSED("from 1 to 65536 bins", pt::HistogramObserver({}, 0));

  pt::FakeQuantize<pt::HistogramObserver> quantizer(fresh);
  const Floats x = Dice(1).normals(100);
  quantizer.forward(Floats{kNaN});
  const Floats y = quantizer.forward(x);
  CHECK(y == fake_quant(x, quantizer.calculate_qparams()));

  pt::HistogramObserver resumed = fresh;
  State state = quantizer.activation_post_process().state();
  resumed.load_state(state);
  CHECK(resumed.calculate_qparams() == quantizer.calculate_qparams());
  state["histogram"] = Values(32, -1);
  CHECK_REFUSED("a count of -1", resumed.load_state(state));
  state["histogram"] = Values(32, 0);
  CHECK_REFUSED("do not fit its range", resumed.load_state(state));
}

}  // namespace
}  // namespace fakequant::test
