// Values at the ends of their types: overflow, the least scale, and groups of zeros.
#include <cfloat>
#include <cmath>

#include "fakequant/compat/megengine.hpp"
#include "fakequant/compat/mqbench.hpp"
#include "fakequant/compat/pytorch.hpp"
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using Halves = std::vector<Eigen::half>;

Floats times(Floats values, float factor) {
  for (float& value : values) value *= factor;
  return values;
}

TEST_CASE("a level that its output cannot hold saturates") {
  const Halves x{Eigen::half(-64000), Eigen::half(6400)};
  for_each_instruction_set([&] {
    // The step is 70400 / 15, and the zero point 14.
    const auto result = dynamic_fake_quant(x, affine(quint4));
    const Values want{-65504, 4692};
    CHECK(values_of(result.y) == want);
    CHECK(values_of(dequantize<Eigen::half>(quantize(x, result.qparams))) == want);
    CHECK(dequantize(quantize(x, result.qparams))[0] == -14 * (70400.0F / 15));
    const double noise = std::pow(1504, 2) + std::pow(6400 - 70400.0 / 15, 2);
    CHECK(health(x, result.qparams).sqnr_db == Approx(10 * std::log10(4136960000 / noise)));

    CHECK(fake_quant(Floats{3.4e38F, -kInf}, QParams(symmetric(qint8), 2e38F)) ==
          Floats{FLT_MAX, -FLT_MAX});
    CHECK(dynamic_fake_quant(Floats(64, -FLT_MAX), mx(qint8)).y == Floats(64, -FLT_MAX));
    const QParams coarse(symmetric(qint8), 200.0F);
    CHECK(values_of(fake_quant_bias(Halves{Eigen::half(65504)}, coarse, coarse).y) ==
          Values{65504});
  });
}

TEST_CASE("the code of an infinity, and a gradient that overflows, stay infinite") {
  const QParams q(symmetric(float8_e5m2), 2.0F);
  const std::vector<std::uint8_t> infinity_and_highest{0x7C, 0x7B};
  CHECK(values_of(dequantize<Eigen::half>(infinity_and_highest, q)) == Values{kInf, 65504});
  Halves dx(1);
  fake_quant_backward(Floats{1e6F}, Floats{1}, q, dx);
  CHECK(values_of(dx) == Values{kInf});
}

TEST_CASE("the frameworks' own ops overflow, as the frameworks do") {
  namespace torch = compat::pytorch;
  namespace megengine = compat::megengine;
  const Halves x{Eigen::half(65504)};
  const Floats step{40000};
  const std::vector<std::int32_t> zero{0};
  const auto params = megengine::create_qparams(megengine::QuantMode::symmetric, "qint8", step);
  for (const Halves& y :
       {torch::fake_quantize_per_tensor_affine(x, step[0], 0, -8, 7),
        torch::fake_quantize_per_tensor_affine_cachemask(x, step[0], 0, -8, 7).output,
        torch::fake_quantize_per_channel_affine(x, step, zero, 0, -8, 7),
        torch::fake_quantize_learnable_per_tensor_affine(x, step, zero, -8, 7),
        compat::mqbench::dsq_function_per_tensor(x, step[0], 0, -8, 7, 0.4),
        megengine::fake_quant_tensor(x, params), megengine::lsq_forward(-8, 7, x, step)}) {
    CHECK(values_of(y) == Values{kInf});
  }
  torch::FakeQuantize module(torch::ObserverArgs{torch::DType::quint4x2});
  CHECK(values_of(module.forward(Halves{Eigen::half(-64000), Eigen::half(6400)}))[0] == -kInf);
}

TEST_CASE("an infinity in a block saturates, and is counted in the same pass") {
  Floats x(32, 0.75F);
  x[5] = kInf;
  std::int64_t count = 0;
  Options options;
  options.non_finite = &count;
  Floats y = x;
  dynamic_fake_quant(y, mxfp8(), y, options);
  CHECK(y[5] == 0.875F);
  CHECK(count == 1);

  const Scheme scheme = symmetric(qint8);
  const QParams q(scheme, 0.1F);
  Floats average{0};
  FakeQuantize observed(scheme);
  LsqQuantizer learned(scheme);
  quantize(x, q, options);
  lsq(x, {scheme, Floats{1}}, options);
  fake_quant_bias(x, q, q, options);
  moving_abs_max_fake_quant(x, scheme, {average}, options);
  observed.forward(x, options);
  learned.forward(x, options);
  learned.set_quantizing(false);
  learned.forward(x, options);
  CHECK(count == 8);
}

TEST_CASE("a format that is not an integer is as good at any magnitude") {
  const Floats x = Dice(3).normals(4096);
  for (const Format& format : {Format(float8_e4m3fn), Format(float8_e5m2), Format(nf4)}) {
    const Scheme scheme = symmetric(format);
    const auto sqnr = [&](const Floats& values) {
      HistogramObserver searched(scheme, Mse(), 64);
      searched.observe(values);
      TqtQuantizer learned(scheme);
      learned.initialize(values);
      Values all;
      for (const QParams& q :
           {dynamic_qparams(values, scheme), searched.qparams(), learned.qparams()}) {
        all.push_back(health(values, q).sqnr_db);
      }
      return all;
    };
    const Values usual = sqnr(x);
    INFO(to_string(format));
    if (format == float8_e4m3fn) CHECK(usual[0] > 31);
    for (const float factor : {0x1p-33F, 0x1p-100F}) {
      CHECK(within(sqnr(times(x, factor)), usual, usual, 1e-6));
    }
  }
}

TEST_CASE("a format with the range of float rounds as a cast would, at any magnitude") {
  for (const float factor : {0x1p-100F, 1.0F, 0x1p90F}) {
    const Floats x = times(Dice(4).normals(100), factor);
    CHECK(same_bits(values_of(dynamic_fake_quant(x, symmetric(reference::kBfloat16)).y),
                    reference::narrow(Type::bfloat16, values_of(x))));
  }
}

TEST_CASE("an integer format keeps a least scale of 2^-23, unless its scheme has another") {
  Scheme scheme = symmetric(qint8);
  const Floats x{127 * 0x1p-40F};
  const auto scales = [&] {
    return Floats{dynamic_qparams(x, scheme).scale()[0],
                  to_qparams(LsqParams{scheme, Floats{0x1p-40F}}).scale()[0],
                  to_qparams(TqtParams{scheme, Floats{-33}}).scale()[0],
                  to_qparams(PactParams{scheme, {}, x}).scale()[0]};
  };
  CHECK(scales() == Floats(4, 0x1p-23F));
  scheme.least_scale = 0x1p-30F;
  CHECK(scales() == Floats(4, 0x1p-30F));
  scheme.least_scale = 0x1p-60F;
  CHECK(scales() == Floats(4, 0x1p-40F));
  CHECK(dynamic_qparams(Floats{0}, scheme).scale()[0] == 0x1p-23F);
  scheme.least_scale = 0.375F;
  CHECK(scales() == Floats{0.375F, 0.375F, 0.5F, 0.375F});
  CHECK(to_qparams(TqtParams{scheme, Floats{1000}}).scale()[0] == 0x1p95F);

  MinMaxObserver observer(scheme);
  CHECK_NOTHROW(observer.load_state(observer.state()));
  CHECK_REFUSED("least_scale 0.375': its least scale differs",
                MinMaxObserver(symmetric(qint8)).load_state(observer.state()));
  for (const float bad : {-0.0F, -1.0F, 1e-40F, 2.0F, kNaN}) {
    scheme.least_scale = bad;
    CHECK_REFUSED("from 2^-126 to 1", dynamic_qparams(x, scheme));
  }
  scheme = mxfp4();
  scheme.least_scale = 1;
  CHECK_REFUSED("has its own least scale", dynamic_qparams(x, scheme));
}

TEST_CASE("DSQ's alpha stops at 2^-10 from either end") {
  // In the middle of a cell the slope is ln((2 - alpha) / alpha) / (2 (1 - alpha)).
  const auto slope = [](double alpha) {
    const DsqParams params{symmetric(qint4), Values{alpha}, {}, Values{7}};
    return dsq_backward(Values{1}, Values{0.5}, params).x[0];
  };
  for (const auto& [given, used] : {std::pair{-1.0, 0x1p-10},
                                    {0x1p-11, 0x1p-10},
                                    {0x1p-9, 0x1p-9},
                                    {1 - 0x1p-9, 1 - 0x1p-9},
                                    {2.0, 1 - 0x1p-10}}) {
    CHECK_THAT(slope(given), WithinRel(std::log((2 - used) / used) / (2 * (1 - used)), 1e-10));
  }
}

TEST_CASE("a group with nothing but zeros starts with levels that span [-1, 1]") {
  const NdArray<float> x({3, 2}, {0, -0.0F, kNaN, kInf, 0.25F, -0.25F});
  const Scheme rows = symmetric(qint4, per_channel(0));
  Floats first(3);
  Floats second(3);
  lsq_initialize(x, rows, first);
  CHECK(first == Floats{1.0F / 7, 1.0F / 7, static_cast<float>(0.5 / std::sqrt(7))});
  tqt_initialize(x, rows, first);
  CHECK(within(values_of(first), {0, 0, -2}, {1, 1, 1}, 1e-7));

  const Scheme shifted = affine(IntFormat{0, 16}, per_channel(0));
  lsq_initialize(x, shifted, first, second);
  CHECK((first[0] == 0.125F && second[0] == 8));
  clip_range_initialize(x, shifted, first, second);
  CHECK((first[1] == -1 && second[1] == 1));

  // No value lies above zero, so there is no upper end to take a threshold from.
  tqt_initialize(Floats{-4}, affine(qint8), Span<float>(first.data(), 1));
  tqt_initialize(Floats{-4}, affine(quint8), Span<float>(second.data(), 1));
  CHECK(within({first[0], second[0]}, {2, 0}, {1, 1}, 1e-7));
}

TEST_CASE("quantize refuses levels that are not whole numbers") {
  Scheme scheme = affine(quint8);
  scheme.convention = Convention::megengine;
  const QParams q(scheme, 1.0F, 3.5F);
  CHECK(fake_quant(Floats{2}, q) == Floats{2});
  CHECK_REFUSED("zero point 3.5", quantize(Floats{2}, q));
  const auto codes = quantize(Floats{2}, QParams(scheme, 1.0F, 3));
  CHECK(dequantize(codes) == Floats{2});
  CHECK_REFUSED("zero point 3.5", QFunctional(q).add(codes, codes));
  CHECK(health(Floats{-9, -3, 2}, q).levels_used == 3);  // 0, 0.5 and 5.5
}

TEST_CASE("the bytes of stored scales are not taken for scales") {
  const Floats x(32, 8);
  for (const Scheme& scheme : {mxfp4(), nvfp4()}) {
    const std::vector<std::uint8_t> bytes = scale_codes(dynamic_qparams(x, scheme));
    CHECK_REFUSED("the scales are bytes", QParams(scheme, bytes));
    CHECK_REFUSED("the scales are bytes", fake_quant(x, QParamsView{scheme, bytes}));
  }
  CHECK_REFUSED("small enough", QParams(nvfp4(), Floats{448}, {}, 1e38F));
}

}  // namespace
}  // namespace fakequant::test
