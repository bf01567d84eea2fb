// Bad arguments get a message that names the cause, before anything is written. Empty tensors pass.
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

/// Good arguments for a 4x6 tensor. Whatever a test does with them, none may have changed.
struct Arguments {
  const Scheme scheme = affine(quint4, per_channel(0));
  const Floats four = Floats(4, 1);
  const QParams q{scheme, four};
  Floats memory = Floats(96, 7.25F);
  View<float> x = view(memory.data(), {4, 6});
  View<float> dy = view(memory.data() + 24, {4, 6});
  View<float> y = view(memory.data() + 48, {4, 6});
  Span<float> first{memory.data() + 72, 4};
  Span<float> second{memory.data() + 76, 4};
  Span<float> three{memory.data() + 80, 3};

  bool untouched() const { return memory == Floats(96, 7.25F); }
};

TEST_CASE_METHOD(Arguments, "a wrong shape or type is refused") {
  const View<float> turned = view(y.data(), {6, 4});
  NdArray<double> doubles({4, 6});
  NdArray<std::int8_t> bytes({4, 6});
  CHECK_REFUSED("fake_quant: y must have the shape of x, 4x6, got 6x4", fake_quant(x, q, turned));
  CHECK_REFUSED("dy must have the shape of x, 4x6, got 6x4", fake_quant_backward(turned, x, q, dy));
  CHECK_REFUSED("dx must have the shape of x, 4x6, got 4", fake_quant_backward(dy, x, q, first));
  CHECK_REFUSED("y is missing", fake_quant(x, q, AnyOutput()));
  CHECK_REFUSED("y must be float, half or bfloat16, got double", fake_quant(x, q, doubles));
  CHECK_REFUSED("y must be float, half or bfloat16, got int8", fake_quant(x, q, bytes));
  CHECK_REFUSED("dy must be double, got float", fake_quant_backward(dy, doubles, q, doubles));
  CHECK_REFUSED("codes must be integers that hold [0,15], got float", quantize(x, q, y));
  CHECK_REFUSED("hold [0,255], got int8", quantize(x, QParams(affine(quint8), {1}), bytes));
  bytes[23] = 16;
  CHECK_REFUSED("dequantize: the codes of int[0,15] lie in [0,15], got 16",
                dequantize(bytes, q, y));
  CHECK(untouched());
}

TEST_CASE_METHOD(Arguments, "a wrong axis or count of parameters is refused") {
  const auto with = [&](const Granularity& granularity) {
    return QParams(affine(quint4, granularity), four);
  };
  CHECK_REFUSED("fake_quant: per_channel(1) of a 4x6 tensor needs 6 scales, got 4",
                fake_quant(x, with(per_channel(1)), y));
  CHECK_REFUSED("per_group(-1, 4) of a 4x6 tensor needs 8 scales, got 4",
                fake_quant_backward(dy, x, with(per_group(-1, 4)), y));
  CHECK_REFUSED("per_channel(2) names an axis that a 4x6 tensor lacks",
                fake_quant(x, with(per_channel(2)), y));
  CHECK_REFUSED("per_channel(-3) names an axis", fake_quant(x, with(per_channel(-3)), y));
  CHECK_REFUSED("per_block(1x2x3) names an axis", fake_quant(x, with(per_block({1, 2, 3})), y));
  CHECK_REFUSED("scalar tensor lacks",
                dynamic_qparams(view(x.data(), {}), affine(quint4, per_token())));
  CHECK_REFUSED("needs scales of shape 4x2, got 2x4",
                fake_quant(x, QParams(affine(quint4, per_group(1, 3)), view(x.data(), {2, 4})), y));
  CHECK_REFUSED("needs 4 scales, got 0", fake_quant(x, QParamsView{scheme, {}}, y));
  CHECK_REFUSED("needs 4 zero points, got 3", fake_quant(x, QParamsView{scheme, four, three}, y));
  CHECK_REFUSED("needs 1 scales, got 0", fake_quant(x, QParams(), y));
  CHECK(untouched());
}

TEST_CASE_METHOD(Arguments, "a bad scale or zero point is refused, owned or viewed") {
  for (const float bad : {0.0F, -0.0F, -1.0F, kInf, kNaN}) {
    const Floats scale{1, 1, bad, 1};
    CHECK_REFUSED("QParams: scale 2 must be positive and finite", QParams(scheme, scale));
    CHECK_REFUSED("fake_quant: scale 2 must be positive and finite",
                  fake_quant(x, QParamsView{scheme, scale}, y));
  }
  for (const float bad : {-1.0F, 16.0F, 2.5F, 1e30F, kInf, kNaN}) {
    const Floats zero_point{0, 0, 0, bad};
    CHECK_REFUSED("QParams: zero point 3 must be", QParams(scheme, four, zero_point));
    CHECK_REFUSED("fake_quant: zero point 3 must be",
                  fake_quant(x, QParamsView{scheme, four, zero_point}, y));
  }
  CHECK(untouched());
}

TEST_CASE_METHOD(Arguments, "an output that partly overlaps another tensor is refused") {
  const View<float> shifted = view(x.data() + 1, {4, 6});
  CHECK_REFUSED("y partly overlaps x", fake_quant(x, q, shifted));
  CHECK_REFUSED("y partly overlaps x", fake_quant(x, q, view(x.data(), {4, 6}, {1, 4})));
  CHECK_REFUSED("y partly overlaps x", fake_quant(x, q, view(x.data() + 23, {4, 6}, {-6, -1})));
  CHECK_REFUSED("y partly overlaps x",
                fake_quant(x, q, view(reinterpret_cast<Eigen::half*>(x.data()), {4, 6})));
  CHECK_REFUSED("dx partly overlaps dy", fake_quant_backward(dy, y, q, shifted));
  CHECK_REFUSED("strides of y make some of its elements share",
                fake_quant(x, q, view(y.data(), {4, 6}, {0, 1})));
  CHECK_REFUSED("strides of y make some of its elements share",
                fake_quant(x, q, view(y.data(), {4, 6}, {5, 1})));
  CHECK_REFUSED("y overlaps scales", fake_quant(x, QParamsView{scheme, view(y.data(), {4})}, y));
  CHECK_REFUSED("the mask overlaps x", fake_quant(x, q, y, SteMask(x.data(), 96)));
  CHECK_REFUSED("zero points overlaps scales", dynamic_fake_quant(x, scheme, y, {first, first}));
  CHECK_REFUSED("scale gradients overlaps scales",
                lsq_backward(dy, x, {scheme, first}, {y, first}));
  CHECK(untouched());
}

TEST_CASE("tensors that interleave without touching are accepted") {
  Floats memory{0.25F, 9, 1.75F, 9, -3.5F, 9};
  fake_quant(view(memory.data(), {3}, {2}), QParams(symmetric(qint4), {1}),
             view(memory.data() + 1, {3}, {2}));
  CHECK(memory == Floats{0.25F, 0, 1.75F, 2, -3.5F, -4});
}

TEST_CASE_METHOD(Arguments, "a bad mask, noise or shard is refused") {
  std::vector<unsigned char> bits(SteMask::bytes_for(24));
  const SteMask mask(bits.data(), bits.size());
  CHECK_REFUSED("the mask of a 4x6 tensor needs", fake_quant(x, q, y, SteMask(bits.data(), 3)));
  CHECK_REFUSED("was not saved by the forward of a 4x6", fake_quant_backward(dy, mask, y));
  NdArray<float> turned({6, 4});
  fake_quant(turned, QParams(affine(quint4), {1}), turned, mask);
  CHECK_REFUSED("was not saved by the forward of a 4x6", fake_quant_backward(dy, mask, y));

  Scheme noisy = scheme;
  noisy.rounding = Rounding::stochastic;
  CHECK_REFUSED("needs options.noise", fake_quant(x, QParams(noisy, four), y));
  CHECK_REFUSED("needs options.noise", fake_quant_backward(dy, x, QParams(noisy, four), y));
  CHECK_REFUSED("needs options.noise", dynamic_fake_quant(x, noisy, y, {first}));
  CHECK_REFUSED("needs options.noise", lsq(x, {noisy, four}, y));

  Options options;
  options.shard = Shard{{5, 0}, {8, 6}};
  CHECK_REFUSED("shard at 5x0 does not lie within a 8x6", fake_quant(x, q, y, options));
  options.shard = Shard{{0, 3}, {4, 12}};
  CHECK_REFUSED("must start at a multiple of 4 along axis 1",
                dynamic_fake_quant(x, affine(quint4, per_group(1, 4)), y, options));
  CHECK(untouched());
}

TEST_CASE_METHOD(Arguments, "bad arguments of the dynamic ops are refused") {
  const Scheme centred = symmetric(qint4, per_channel(0));
  std::vector<std::int8_t> bytes(4);
  Floats negative{1, 1, 1, -1};
  CHECK_REFUSED("needs 4 scales, got 3", dynamic_fake_quant(x, scheme, y, {three}));
  CHECK_REFUSED("scales must be float or double", dynamic_fake_quant(x, scheme, y, {bytes}));
  CHECK_REFUSED("hold [0,255], got int8",
                dynamic_fake_quant(x, affine(quint8, per_token()), y, {first, bytes}));
  CHECK_REFUSED("needs a symmetric scheme", moving_abs_max_fake_quant(x, scheme, {first}, y));
  CHECK_REFUSED("decay must be in [0, 1], got 1.5",
                moving_abs_max_fake_quant(x, centred, {first, 1.5}, y));
  CHECK_REFUSED("needs 4 averages, got 3", moving_abs_max_fake_quant(x, centred, {three}, y));
  CHECK_REFUSED("average 3 must be finite and not negative",
                moving_abs_max_fake_quant(x, centred, {negative}, y));
  CHECK_REFUSED("y must have the shape", moving_abs_max_fake_quant(x, centred, {first}, second));
  CHECK(negative == Floats{1, 1, 1, -1});
  CHECK(untouched());
}

TEST_CASE_METHOD(Arguments, "bad arguments of the learned ops are refused") {
  const Scheme centred = symmetric(qint4, per_channel(0));
  const Floats broken{1, kNaN, 1, 1};
  std::vector<Eigen::half> halves(4, Eigen::half(0));
  Options identity;
  identity.ste = Ste::identity;
  CHECK_REFUSED("lsq: scales must be finite, but number 1 is nan", lsq(x, {scheme, broken}, y));
  CHECK_REFUSED("zero points must be finite", lsq(x, {scheme, four, broken}, y));
  CHECK_REFUSED("thresholds must be finite", tqt(x, {scheme, broken}, y));
  CHECK_REFUSED("lower ends must be finite", pact(x, {scheme, broken, four}, y));
  CHECK_REFUSED("alphas must be finite", dsq(x, {scheme, broken, {}, four}, y));
  CHECK_REFUSED("needs 4 scales, got 3", lsq(x, {scheme, three}, y));
  CHECK_REFUSED("needs 4 alphas, got 3", dsq(x, {scheme, three, {}, four}, y));
  CHECK_REFUSED("has no zero point to learn", lsq(x, {centred, four, four}, y));
  CHECK_REFUSED("no lower end to learn", pact(x, {centred, four, four}, y));
  CHECK_REFUSED("room for 4 zero point gradients, got 3",
                lsq_backward(dy, x, {scheme, four, four}, {y, first, three}));
  CHECK_REFUSED("room for 0 lower gradients, got 4",
                pact_backward(dy, x, {scheme, {}, four}, {y, first, second}));
  CHECK_REFUSED("must be float or double, got half",
                tqt_backward(dy, x, {scheme, four}, {y, halves}));
  CHECK_REFUSED("gradient scale must be finite",
                lsq_backward(dy, x, {scheme, four, {}, kInf}, {y, first}));
  CHECK_REFUSED("cannot use Ste::identity",
                dsq_backward(dy, x, {scheme, four, {}, four}, {y}, identity));
  CHECK_REFUSED("needs 4 zero points, got 3", lsq_initialize(x, scheme, first, three));
  CHECK_REFUSED("per_tensor() needs 1 scale, got 4", to_qparams(LsqParams{symmetric(qint4), four}));
  CHECK(untouched());
}

TEST_CASE_METHOD(Arguments, "an empty tensor is a no-op") {
  const Shape shape = GENERATE(Shape{4, 0}, Shape{0, 6}, Shape{0, 0});
  const Granularity granularity =
      GENERATE(per_tensor(), per_channel(0), per_token(), per_group(1, 4));
  INFO(to_string(shape) << " " << to_string(granularity));
  const Scheme centred = symmetric(qint4, granularity);
  const std::size_t count = granularity == per_tensor() ? 1 : 4;
  const Floats ones(count, 1);
  const Span<float> held(first.data(), count);
  const QParams given(centred, ones);
  const View<float> none = view(static_cast<float*>(nullptr), shape);

  fake_quant(none, given, none, SteMask());
  fake_quant_backward(none, SteMask(), none);
  CHECK(fake_quant_backward(none, none, given).shape() == shape);
  CHECK(dequantize(quantize(none, given)).shape() == shape);
  CHECK(dynamic_fake_quant(none, centred).y.shape() == shape);
  CHECK(dynamic_fake_quant_backward(none, none, centred).shape() == shape);
  moving_abs_max_fake_quant(none, centred, {held}, none);
  lsq_initialize(none, centred, held);
  lsq_backward(none, none, {centred, ones}, {none, add_to(held)});
  CHECK(lsq_backward(none, none, {centred, ones}).scale == Floats(count, 0));
  CHECK(pact_backward(none, none, {centred, {}, ones}).upper == Floats(count, 0));
  CHECK(dsq_backward(none, none, {centred, ones, {}, ones}).alpha == Floats(count, 0));
  CHECK(untouched());
}

}  // namespace
}  // namespace fakequant::test
