// No result depends on the floating-point mode of the calling thread, or of a pool's threads.
#include <thread>

#include "fakequant/compat/megengine.hpp"
#include "fakequant/compat/pytorch.hpp"
#include "support/harness.hpp"
#include "support/unusual_floats.hpp"

namespace fakequant::test {
namespace {

TEST_CASE("results do not depend on the thread's flush-to-zero or rounding mode") {
  const Shape shape{2200, 32};
  NdArray<float> x(shape, Dice(8).normals(shape.elements()));
  for (std::size_t i = 0; i < 96; ++i) x[i] *= i < 32 ? 0 : 1e-39F;
  for (const Scheme& scheme : {mxfp8(), mxint8(), nvfp4(), affine(quint8, per_token())}) {
    INFO(to_string(scheme));
    const auto want = dynamic_fake_quant(x, scheme);
    const Values want_y = values_of(want.y);
    for_each_runner(shape, [&](const Options& options) {
      NdArray<float> fused;
      NdArray<float> decoded;
      QParams q;
      {
        const UnusualFloats unusual;
        MinMaxObserver observer(scheme);
        observer.observe(x, options);
        const QParams seen = observer.qparams();
        q = QParams(scheme, seen.scale(), seen.zero_point(), seen.tensor_scale());
        fused = dynamic_fake_quant(x, scheme, options).y;
        decoded = dequantize(quantize(x, q, options), options);
        CHECK(std::fegetround() == FE_UPWARD);
      }
      CHECK(q == want.qparams);
      CHECK(same_bits(values_of(fused), want_y));
      CHECK(same_bits(values_of(decoded), want_y));
    });
  }
}

TEST_CASE("results do not depend on the mode of a pool's threads") {
  const Shape shape{2200, 64};
  NdArray<float> x(shape, Dice(9).normals(shape.elements()));
  for (std::size_t i = 0; i < x.size(); i += 3) x[i] *= 1e-39F;
  Options pool;
  pool.executor = [](std::int64_t count, Task task) {
    std::thread([&] {
      const UnusualFloats unusual;
      task(0, count);
    }).join();
  };
  const Scheme groups = symmetric(qint8, per_group(-1, 32));
  const auto want = dynamic_fake_quant(x, groups);
  CHECK(same_bits(values_of(dynamic_fake_quant(x, groups, pool).y), values_of(want.y)));
  CHECK(same_bits(values_of(fake_quant(x, want.qparams, pool)), values_of(want.y)));

  HistogramObserver alone(symmetric(qint8));
  HistogramObserver pooled = alone;
  alone.observe(x);
  pooled.observe(x, pool);
  CHECK(pooled.state() == alone.state());
}

TEST_CASE("parameters are the floats nearest to the doubles given, in any mode") {
  const Values doubles{0.1, 0.7, 1e-40};
  const Floats want{0.1F, 0.7F, 1e-40F};
  for (const int direction : {FE_DOWNWARD, FE_UPWARD, FE_TOWARDZERO}) {
    Floats one_by_one;
    Floats saved;
    QParams from_array;
    compat::megengine::Parameter parameter;
    bool tells_subnormals_apart = false;
    {
      const UnusualFloats unusual(direction);
      for (const double scale : doubles) {
        one_by_one.push_back(QParams(symmetric(qint8), scale).scale()[0]);
        saved.push_back(std::get<Floats>(compat::pytorch::QFunctional{scale}.state()["scale"])[0]);
      }
      from_array = QParams(symmetric(qint8, per_channel(0)), doubles);
      parameter = doubles;
      tells_subnormals_apart =
          QParams(symmetric(qint8), 1e-40F) != QParams(symmetric(qint8), 2e-40F);
    }
    CHECK(one_by_one == want);
    CHECK(saved == want);
    CHECK(values_of(from_array.scale()) == values_of(want));
    CHECK(parameter.values() == want);
    CHECK(tells_subnormals_apart);
  }
}

}  // namespace
}  // namespace fakequant::test
