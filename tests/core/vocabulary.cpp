// Formats, granularities, schemes, parameters, views and state.
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

TEST_CASE("integer formats have 1 to 32 bits") {
  for (int bits = 1; bits <= 32; ++bits) {
    const Format with_sign = qint(bits);
    const Format without = quint(bits);
    const double count = std::exp2(bits);
    CHECK(Values{with_sign.lowest(), with_sign.highest(), without.lowest(), without.highest()} ==
          Values{-count / 2, count / 2 - 1, 0, count - 1});
    CHECK((with_sign.bits() == bits && without.bits() == bits));
  }
  CHECK(Format(IntFormat{-1, 1}).bits() == 2);
  CHECK(Format(nf4).bits() == 4);
  CHECK_REFUSED("qint: needs from 1 to 32 bits, got 0", qint(0));
  CHECK_REFUSED("quint: needs from 1 to 32 bits, got 33", quint(33));
  CHECK_REFUSED("needs qmin < qmax, got [3,3]", symmetric(IntFormat{3, 3}));
  CHECK_REFUSED("does not fit in 32 bits", Format(IntFormat{-1, UINT32_MAX}));
}

TEST_CASE("formats and schemes are values") {
  CHECK(Format(qint(4)) == qint4);
  CHECK(Format(nf4) == Format(nf4));
  CHECK(Format(nf4) != quint4);
  CHECK(Format(Codebook{0, 1}) != Codebook{0, 2});
  CHECK(Format(float8_e4m3fn) != float8_e4m3fnuz);
  CHECK(symmetric(qint4) != affine(qint4));
  CHECK(symmetric(qint4, per_group(1, 32)) != symmetric(qint4, per_group(1, 16)));
  CHECK(to_string(float8_e5m2) == "e5m2");
  CHECK(to_string(float8_e4m3fn) == "e4m3fn");
  CHECK(to_string(float4_e2m1fn) == "e2m1fn");
  CHECK(to_string(float6_e3m2fn) == "e3m2fn");
  CHECK(to_string(FloatFormat{5, 2}) == "e5m2finite");
  CHECK(to_string(affine(quint4, per_group(-1, 32))) ==
        "affine int[0,15] per_group(-1, 32) fit half_even onnx");
}

TEST_CASE("a granularity cuts a tensor into a grid whose last blocks may be short") {
  const Shape shape{5, 6, 70};
  CHECK(grid_shape(per_tensor(), shape) == Shape{1, 1, 1});
  CHECK(grid_shape(per_channel(-2), shape) == Shape{1, 6, 1});
  CHECK(grid_shape(per_token(), shape) == Shape{5, 6, 1});
  CHECK(grid_shape(per_group(0, 2), shape) == Shape{3, 6, 70});
  CHECK(grid_shape(per_group(-1, 1000), shape) == Shape{5, 6, 1});
  CHECK(grid_shape(per_group(-1, INT64_MAX - 1), shape) == Shape{5, 6, 1});
  CHECK(grid_shape(per_block({4, 32}), shape) == Shape{5, 2, 3});
  CHECK_REFUSED("group sizes must be positive", per_group(0, 0));
  CHECK_REFUSED("group sizes must be positive", per_block({4, -1}));
  CHECK_REFUSED("group sizes must be positive", per_block({}));
}

TEST_CASE("the zero point of a symmetric scheme is 0, or mid-range if the format has one sign") {
  CHECK(QParams(symmetric(qint8), {1}).zero_point()[0] == 0);
  CHECK(QParams(symmetric(quint8), {1}).zero_point()[0] == 128);
  CHECK(QParams(affine(quint8), {1}).zero_point()[0] == 0);
  CHECK_REFUSED("zero point 0 must be 0 for symmetric", QParams(symmetric(qint8), {1}, {3}));
}

TEST_CASE("an integer scheme with no meaning is refused by name") {
  Scheme unknown = affine(quint8);
  unknown.rounding = static_cast<Rounding>(7);
  Scheme paddle = affine(qint8);
  paddle.convention = Convention::paddle;
  Scheme halved = affine(qint8);
  halved.scale_rule = ScaleRule::half_range;
  CHECK_REFUSED("use Codebook{-1, 1}", symmetric(qint(1)));
  CHECK_REFUSED("beyond 2^24 needs a zero point of 0", symmetric(quint(32)));
  CHECK_REFUSED("unknown(7)", QParams(unknown, {1}));
  CHECK_REFUSED("that convention has no zero point", QParams(paddle, {1}));
  CHECK_REFUSED("half_range is for symmetric", MinMaxObserver(halved));
}

TEST_CASE("QParams check their numbers against the scheme") {
  const Scheme rows = affine(quint4, per_channel(0));
  CHECK_REFUSED("per_tensor() needs 1 scale, got 2", QParams(affine(quint4), {1, 2}));
  CHECK_REFUSED("2 scales need as many zero points, got 1", QParams(rows, {1, 2}, {0}));
  CHECK_REFUSED("must be 0 for a range beyond 2^24", QParams(affine(qint32), {1}, {1}));
  CHECK_REFUSED("do not go with zero points of shape 3x2",
                QParams(rows, NdArray<float>({2, 3}, Floats(6, 1)), NdArray<int>({3, 2})));
  CHECK(QParams(rows, Values{0.5, 2}, std::vector<std::int64_t>{3, 15}) ==
        QParams(rows, {0.5F, 2}, {3, 15}));

  Scheme scheme = affine(quint4);
  CHECK(QParams(scheme, {1e-40F}).scale()[0] == 1e-40F);
  scheme.convention = Convention::pytorch_float_zero_point;
  CHECK(QParams(scheme, {1}, {-20.5F}).zero_point()[0] == -20.5F);
  CHECK_REFUSED("large enough to have a reciprocal", QParams(scheme, {1e-40F}));
}

TEST_CASE("a view is row-major, and takes any range of integers") {
  float data[24] = {};
  CHECK(view(data, {2, 3, 4}).strides() == Shape{12, 4, 1});
  CHECK(view(data, std::vector<std::size_t>{6, 4}).shape() == Shape{6, 4});
  CHECK(view(data, Eigen::DSizes<Eigen::Index, 2>(6, 4)).shape() == Shape{6, 4});
  CHECK(view(data, {}).shape().elements() == 1);
  CHECK_REFUSED("cannot be negative", view(data, {2, -1}));
  CHECK_REFUSED("needs 2 strides, got 1", view(data, {2, 3}, {1}));
  CHECK_REFUSED("at most 8 axes", view(data, std::vector<int>(9, 1)));
  CHECK_REFUSED("more than 2^56 elements", view(data, {1LL << 32, 1LL << 32}));
  CHECK_REFUSED("is null", view(static_cast<float*>(nullptr), {1}));
  CHECK_REFUSED("needs 6 values, got 5", NdArray<float>({2, 3}, Floats(5)));
}

TEST_CASE("states nest under prefixes") {
  const State first{{"scale", Floats{1}}};
  const State second{{"scale", Floats{2}}, {"steps", std::vector<std::int64_t>{3}}};
  State whole;
  insert_state(whole, "layer1", first);
  insert_state(whole, "layer10", second);
  CHECK(whole.count("layer10.steps") == 1);
  CHECK(extract_state(whole, "layer1") == first);
  CHECK(extract_state(whole, "layer10") == second);
}

TEST_CASE("an instruction set that the machine lacks is refused") {
  const InstructionSet before = instruction_set();
  const auto foreign = before == InstructionSet::neon ? InstructionSet::avx2 : InstructionSet::neon;
  CHECK_REFUSED("this machine cannot run", experimental::use_instruction_set(foreign));
  CHECK(instruction_set() == before);
}

TEST_CASE("a large tensor is shared out among the caller's threads") {
  Floats x(300'000);
  std::int64_t items = 0;
  Options options;
  options.executor = [&](std::int64_t count, Task task) {
    items += count;
    task(0, count);
  };
  fake_quant(x, QParams(symmetric(qint8), {1}), x, options);
  CHECK(items > 1);
}

TEST_CASE("QParams of one group take plain numbers") {
  CHECK(QParams(affine(quint8), 0.5F, 128) == QParams(affine(quint8), {0.5F}, {128}));
  CHECK(QParams(symmetric(quint8), 0.5) == QParams(symmetric(quint8), {0.5F}, {128}));
}

}  // namespace
}  // namespace fakequant::test
