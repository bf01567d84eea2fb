// Where a learned quantizer starts: at given parameters, from an observer, or by default.
#include <fakequant/model.hpp>

#include <cmath>

#include "quantizers/known_scales.hpp"
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

TEST_CASE("a learned quantizer starts at the parameters that it is given") {
  const char* method = GENERATE("lsq", "tqt", "pact", "dsq");
  Scheme scheme = GENERATE(symmetric(qint8), symmetric(quint4), affine(quint8), affine(qint4));
  scheme.granularity = per_channel(0);
  INFO(method << " " << to_string(scheme));
  const bool shifts = scheme.symmetry == Symmetry::affine && method != std::string("tqt");
  const QParams q(scheme, {0.25F, 0x1p-12F, 8}, shifts ? Floats{3, 0, 7} : Floats{});
  AnyQuantizer quantizer(scheme, method);
  quantizer.initialize(q);
  quantizer.forward(NdArray<float>({3, 2}));
  CHECK(values_of(quantizer.qparams().scale()) == values_of(q.scale()));
  CHECK(values_of(quantizer.qparams().zero_point()) == values_of(q.zero_point()));

  const State before = quantizer.state();
  CHECK_REFUSED("cannot become 2", quantizer.initialize({scheme, Floats{1, 1}}));
  CHECK_REFUSED("empty QParams", quantizer.initialize(QParams()));
  scheme.format = qint(6);
  CHECK_REFUSED("cannot start from parameters of", quantizer.initialize({scheme, Floats(3, 1)}));
  CHECK(quantizer.state() == before);
}

TEST_CASE("a start keeps signs and the half range, and replaces a scale of zero") {
  Scheme halved = symmetric(qint4);
  halved.scale_rule = ScaleRule::half_range;
  DsqQuantizer soft(halved);
  soft.initialize(QParams(halved, 2.0F));
  CHECK(soft.parameters()[1].values[0] == 15);

  const Scheme blocks = parse_scheme("gguf:q4_0");
  LsqQuantizer learned(blocks);
  learned.initialize(QParams(blocks, Floats{-2, 0}));
  CHECK(values_of(learned.qparams().scale()) == Values{-2, 0.125});
}

TEST_CASE("a fitted start loses what calibration loses, and the default start stays") {
  const Scheme scheme = symmetric(qint8);
  const Floats x = Dice(4).normals(4096);
  const QParams fitted = dynamic_qparams(x, scheme);
  // Rounding to a step s adds noise of the power s^2 / 12.
  const double expected = -10 * std::log10(std::pow(fitted.scale()[0], 2) / 12);
  for (const char* method : {"lsq", "pact", "dsq"}) {
    AnyQuantizer quantizer(scheme, method, "min_max");
    quantizer.forward(x);
    CHECK_THAT(health(x, quantizer.qparams()).sqnr_db, WithinAbs(expected, 0.3));
  }
  LsqQuantizer released(scheme);
  for (const char* start : {"", "default"})
    CHECK(AnyQuantizer(scheme, "lsq", start).forward(x) == released.forward(x));
}

TEST_CASE("a forward that fails neither calibrates nor starts") {
  AnyQuantizer quantizer(kNibbles, "lsq", "min_max");
  const State before = quantizer.state();
  CHECK_REFUSED("y must have the shape", quantizer.forward(up_to(8), Floats(3)));
  CHECK(quantizer.state() == before);
  quantizer.set_observing(false);
  CHECK_MISUSE("observing is off", quantizer.forward(up_to(8)));
  quantizer.set_observing(true);
  CHECK(scale_used(quantizer, {kNaN}) == 0);
  CHECK(scale_used(quantizer, up_to(2)) == 2);
  CHECK_REFUSED("calibrating a start", AnyQuantizer(kNibbles, "lsq").load_state(before));
}

}  // namespace
}  // namespace fakequant::test
