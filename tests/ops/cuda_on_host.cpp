// The CUDA ops against the CPU's, bit for bit. Here their kernels run on the host; bench/cuda/run
// links the same tests to a GPU.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <memory>
#include <vector>

#include "cuda/device.hpp"
#include "support/harness.hpp"

#if !defined(FAKEQUANT_TEST_ON_GPU)
#include "cuda/host_device.hpp"
#endif

namespace fakequant::test::on_device {
namespace {

/// A dense tensor in shared memory, between two guards that show stray writes.
template <class E>
class Shared {
 public:
  explicit Shared(const Values& values, int offset = 0)
      : count_(values.size()),
        memory_(static_cast<E*>(shared_allocate((count_ + 3 * kGuard) * sizeof(E))), shared_free),
        data_(memory_.get() + kGuard + offset) {
    std::fill_n(data_ - kGuard, count_ + 2 * kGuard, E(kFiller));
    for (std::size_t i = 0; i < count_; ++i) data_[i] = static_cast<E>(values[i]);
  }
  explicit Shared(std::int64_t count) : Shared(Values(count, kFiller)) {}

  E* data() const { return data_; }
  std::size_t size() const { return count_; }
  View<E> flat() const { return view(data_, {count_}); }

  Values values() const {
    const auto intact = [](const E* guard) {
      return std::count(guard, guard + kGuard, E(kFiller)) == kGuard;
    };
    if (!intact(data_ - kGuard) || !intact(data_ + count_)) FAIL("a write outside the tensor");
    return values_of(*this);
  }

 private:
  static constexpr int kGuard = 16;
  static constexpr float kFiller = 77;

  std::size_t count_;
  std::unique_ptr<E, void (*)(void*)> memory_;
  E* data_;
};

struct Arrangement {
  Shape shape;
  Granularity granularity;
  Shape strides = {};  // row-major if left out
  int offset = 0;
};

/// Each kind of access, size of team and number of parts, with whole and short last groups.
std::vector<Arrangement> arrangements() {
  return {{{}, per_tensor()},
          {{1000}, per_tensor()},
          {{1001}, per_tensor()},
          {{1000}, per_tensor(), {}, 1},
          {{33, 1048}, per_tensor()},
          {{2, 4100}, per_token(), {}, 1},
          {{3, 2056}, per_channel(0)},
          {{70, 1, 3, 3}, per_channel(0)},
          {{3, 5, 4, 8}, per_channel(1)},
          {{3, 5, 7, 7}, per_channel(1)},
          {{2, 5, 5, 16}, per_channel(-1)},
          {{301, 24}, per_channel(1)},
          {{400, 3}, per_channel(1)},
          {{16, 37}, per_channel(0), {1, 16}},
          {{2, 8, 3, 5}, per_channel(1), {120, 1, 40, 8}},
          {{9, 96}, per_group(-1, 32)},
          {{9, 80}, per_group(-1, 32)},
          {{9, 45}, per_group(-1, 8)},
          {{70, 16}, per_group(0, 32)},
          {{16, 70}, per_group(1, 32), {1, 16}},
          {{64, 5}, per_group(0, 16), {1, 64}},
          {{4, 8}, per_group(1, 1)},
          {{2, 21, 40}, per_block({8, 16})},
          {{3, 7, 10}, per_block({2, 3, 4}), {10, 30, 1}}};
}

Scheme with(Scheme scheme, Rounding rounding, Convention convention = Convention::onnx) {
  scheme.rounding = rounding;
  scheme.convention = convention;
  return scheme;
}

std::vector<Scheme> rarer_schemes() {
  return {with(symmetric(qint8), Rounding::half_away, Convention::pytorch),
          symmetric(float8_e4m3fn),
          with(mxfp4(), Rounding::stochastic),
          symmetric(nf4),
          with(affine(IntFormat{0, 15}), Rounding::half_up, Convention::tensorflow),
          with(symmetric(IntFormat{0, 7}), Rounding::floor),
          with(affine(qint8), Rounding::half_away, Convention::megengine_lsq)};
}

const char* const kStoredSchemes[] = {"gguf:q4_0",
                                      "gguf:q5_1",
                                      "gguf:q8_0 pytorch",
                                      "uint4 scale_type bfloat16",
                                      "int4 scale_type e8m0",
                                      "e2m1fn scale_type e4m3 least_scale 0"};

/// One problem, with its tensors twice: `got` for the device to write, `want` for the CPU.
template <class E>
struct Trial {
  using T = detail::ComputeType<E>;

  Arrangement layout;
  Scheme scheme;
  std::int64_t groups;
  Options options;
  Shared<E> x, dy, got, want;
  OnDevice<E> device;

  Trial(Dice& dice, const Arrangement& arrangement, const Scheme& kind)
      : layout(arrangement),
        scheme(kind),
        groups(grid_shape(layout.granularity, layout.shape).elements()),
        x(noisy(dice, true), layout.offset),
        dy(noisy(dice, false)),
        got(layout.shape.elements()),
        want(layout.shape.elements()) {
    scheme.granularity = layout.granularity;
    options.noise = kProblemNoise;
  }

  View<E> operator()(const Shared<E>& tensor) const {
    return layout.strides.rank() == 0 ? view(tensor.data(), layout.shape)
                                      : view(tensor.data(), layout.shape, layout.strides);
  }

  Values noisy(Dice& dice, bool wild) const {
    Values values(layout.shape.elements());
    for (double& value : values) {
      value = dice.uniform(-3, 4);
      if (wild && dice.one_in(40)) value = dice.pick<double>({kNaN, kInf, -kInf, 0.0, -0.0, 1e-40});
    }
    return values;
  }

  Verdict agrees() const { return same_bits(got.values(), want.values()); }
};

template <class ZeroPoint = std::int32_t, class E>
void check_dynamic(const Trial<E>& t, const QParams& fitted) {
  const Shared<float> scale(t.groups);
  const Shared<ZeroPoint> zero_point(t.groups);
  t.device.dynamic_qparams(t(t.x), t.scheme, {scale.flat(), zero_point.flat()});
  CHECK(same_bits(scale.values(), values_of(fitted.scale())));
  CHECK(same_values(zero_point.values(), values_of(fitted.zero_point())));

  const Shared<float> kept(t.groups);
  t.device.dynamic_fake_quant(t(t.x), t.scheme, t(t.got), {kept.flat()}, t.options);
  dynamic_fake_quant(t(t.x), t.scheme, t(t.want), t.options);
  CHECK(t.agrees());
  CHECK(same_bits(kept.values(), scale.values()));
}

template <class E>
void check_ste(const Trial<E>& t, const QParamsView& q) {
  t.device.fake_quant(t(t.x), q, t(t.got), t.options);
  fake_quant(t(t.x), q, t(t.want), t.options);
  CHECK(t.agrees());
  t.device.fake_quant_backward(t(t.dy), t(t.x), q, add_to(t(t.got)), t.options);
  fake_quant_backward(t(t.dy), t(t.x), q, add_to(t(t.want)), t.options);
  CHECK(t.agrees());
}

template <class E>
void check_lsq(const Trial<E>& t, Values scales, Values zero_points) {
  scales[0] = -scales[0];
  for (double& zero_point : zero_points) zero_point += 0.25;
  const Shared<float> scale(scales);
  const Shared<float> zero_point(t.scheme.symmetry != Symmetry::symmetric ? zero_points : Values());
  const LsqParams raw{t.scheme, scale.flat(), zero_point.flat()};
  t.device.lsq(t(t.x), raw, t(t.got), t.options);
  lsq(t(t.x), raw, t(t.want), t.options);
  CHECK(t.agrees());

  const Shared<float> ds(t.groups), want_ds(t.groups);
  const Shared<float> dz(zero_point.values()), want_dz(zero_point.values());
  t.device.lsq_backward(t(t.dy), t(t.x), raw, {t(t.got), ds.flat(), add_to(dz.flat())}, t.options);
  lsq_backward(t(t.dy), t(t.x), raw, {t(t.want), want_ds.flat(), add_to(want_dz.flat())},
               t.options);
  CHECK(t.agrees());

  // A term is at most |dy| = 4 times the span of the levels, and its factor 1 / sqrt(size).
  const double size = static_cast<double>(t.x.size()) / static_cast<double>(t.groups);
  const double bound = 4 * std::sqrt(size) * (t.scheme.format.highest() - t.scheme.format.lowest());
  CHECK(within(ds.values(), want_ds.values(), Values(ds.size(), bound), 1e-6));
  CHECK(within(dz.values(), want_dz.values(), Values(dz.size(), bound), 1e-6));
}

template <class E>
void check_every_op(const Trial<E>& t) {
  INFO(to_string(t.layout.shape) << ' ' << to_string(t.scheme) << ", " << sizeof(E) << " bytes");
  const QParams fitted = dynamic_qparams(t(t.x), t.scheme);
  check_dynamic(t, fitted);

  Values halved = values_of(fitted.scale());  // so that some values are clipped
  for (double& scale : halved) scale = std::max(scale / 2, 0x1p-20);
  const Shared<float> scale(halved);
  const Shared<float> zero_point(values_of(fitted.zero_point()));
  check_ste(t, {t.scheme, scale.flat(), zero_point.flat()});
  if (t.scheme.scale_rule == ScaleRule::fit) check_lsq(t, halved, zero_point.values());
}

template <class E>
void check_every_arrangement() {
  Dice dice(sizeof(E));
  const std::vector<Scheme> rarer = rarer_schemes();
  std::size_t turn = sizeof(E);
  for (const Arrangement& layout : arrangements()) {
    check_every_op(Trial<E>(dice, layout, with(affine(qint4), Rounding::stochastic)));
    if (layout.shape.elements() > 10000) continue;
    check_every_op(Trial<E>(dice, layout, symmetric(qint4)));
    check_every_op(Trial<E>(dice, layout, rarer[turn++ % rarer.size()]));
  }
}

TEST_CASE("CUDA: every op gives the CPU's bits, in every arrangement") {
  check_every_arrangement<float>();
  check_every_arrangement<double>();
  check_every_arrangement<Eigen::half>();
  check_every_arrangement<Eigen::bfloat16>();
}

template <class E>
void check_stored_scales(const Arrangement& layout) {
  Dice dice(4);
  for (const char* words : kStoredSchemes) {
    INFO(words << " on " << to_string(layout.shape));
    const Trial<E> t(dice, layout, parse_scheme(words));
    std::fill_n(t.x.data(), 32, E(0));  // for a scale of zero
    const QParams fitted = dynamic_qparams(t(t.x), t.scheme);
    check_dynamic<float>(t, fitted);
    const Shared<float> scale(values_of(fitted.scale()));
    const Shared<float> zero_point(values_of(fitted.zero_point()));
    check_ste(t, {t.scheme, scale.flat(), zero_point.flat()});
    Values raw = scale.values();
    for (double& each : raw) each *= 0.7;
    check_lsq(t, raw, zero_point.values());
  }
}

TEST_CASE("CUDA: stored scales, signs and offsets give the CPU's bits") {
  check_stored_scales<float>({{9, 96}, per_group(-1, 32)});
  check_stored_scales<float>({{9, 45}, per_group(-1, 9)});
  check_stored_scales<Eigen::bfloat16>({{2, 40000}, per_channel(0)});
  check_stored_scales<Eigen::half>({{64, 16}, per_group(0, 32)});
  check_stored_scales<double>({{9, 96}, per_group(-1, 32)});

  Dice dice(5);
  const Trial<float> nested(dice, {{2, 256}, per_group(-1, 32)}, parse_scheme("gguf:q4_k"));
  const QParams fitted = dynamic_qparams(nested(nested.x), nested.scheme);
  const Shared<float> scale(values_of(fitted.scale())), offset(values_of(fitted.zero_point()));
  check_ste(nested, {nested.scheme, scale.flat(), offset.flat()});
  CHECK_REFUSED("16 offsets",
                nested.device.fake_quant(nested(nested.x), {nested.scheme, scale.flat()},
                                         nested(nested.got)));

  const Trial<float> given(dice, {{2, 64}, per_group(-1, 16)},
                           parse_scheme("nvfp4 tensor_scale 0.01"));
  check_dynamic(given, dynamic_qparams(given(given.x), given.scheme));
}

TEST_CASE("CUDA: dividing by multiplying is exact, on both sides of 2^31") {
  Dice dice(1);
  int wrong = 0;
  for (int i = 0; i < 20000; ++i) {
    const std::int64_t divisor = dice.between(1, std::int64_t{1} << dice.between(1, 33));
    const std::int64_t multiple = dice.between(1, std::int64_t{1} << 32) / divisor * divisor;
    for (const std::int64_t number : {multiple, multiple + divisor - 1, std::int64_t{INT32_MAX}}) {
      wrong += detail::gpu::Divisor(divisor).quotient(number) != number / divisor;
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE("CUDA: the last thread of a tensor beyond 2^32 elements finds the last packet") {
  const Shape shape{1 << 20, 3 << 12};
  const detail::gpu::ThreadMap map({shape, {1, 32}, {0, 1}, {0, 0}, 0}, 4, 4);
  const detail::gpu::Place place = map.place(map.count() - 1);
  detail::gpu::Spot spot{};
  CHECK(place.group == shape.elements() / 32 - 1);
  CHECK(map.find(place, 7, spot));
  CHECK(spot.position == shape.elements() - 4);
  CHECK_FALSE(map.place(map.count()).active);
}

TEST_CASE("CUDA: min_max skips what is not finite") {
  const Shared<float> x(Values{1, kNaN, -2, kInf, kNaN, -kInf, kInf, kNaN, -0.0, 5, 3, 4});
  const Shared<float> least(3), most(3);
  OnDevice<float>().min_max(view(x.data(), {3, 4}), per_channel(0), least.flat(), most.flat());
  CHECK(same_bits(least.values(), {-2, kInf, 0}));
  CHECK(same_bits(most.values(), {1, -kInf, 5}));
}

TEST_CASE("CUDA: a bad parameter gives NaN for its group alone") {
  const Shared<float> x(Values(7, 1.2)), y(7), ds(7);
  const Shared<float> scale(Values{0.5, 0, -1, kInf, kNaN, 0.5, 0.5});
  const Shared<float> zero_point(Values{1, 1, 1, 1, 1, 0.5, 99});
  const QParamsView q{affine(qint4, per_channel(0)), scale.flat(), zero_point.flat()};
  const OnDevice<float> device;
  device.fake_quant(x.flat(), q, y.flat());
  CHECK(same_bits(y.values(), {1, kNaN, kNaN, kNaN, kNaN, kNaN, kNaN}));
  device.fake_quant_backward(x.flat(), x.flat(), q, y.flat());
  CHECK(same_bits(y.values(), {1.2F, kNaN, kNaN, kNaN, kNaN, kNaN, kNaN}));

  device.lsq_backward(x.flat(), x.flat(), {q.scheme, q.scale, q.zero_point}, {{}, ds.flat()});
  for (int i = 0; i < 7; ++i) CHECK(std::isnan(ds.values()[i]) == (i == 3 || i == 4));
}

TEST_CASE("CUDA: a level that a half cannot hold saturates") {
  const Shared<Eigen::half> x(Values{-64000, 6400}), y(2);
  OnDevice<Eigen::half>().dynamic_fake_quant(x.flat(), affine(quint4), y.flat(), {}, Options());
  CHECK(same_bits(y.values(), {-65504, 4692}));

  const Shared<Eigen::half> packet(Values{-64000, 6400, 0, 0, 0, 0, 0, 0}), out(8);
  OnDevice<Eigen::half>().dynamic_fake_quant(packet.flat(), affine(quint4), out.flat(), {},
                                             Options());
  CHECK(same_bits(out.values(), {-65504, 4692, 0, 0, 0, 0, 0, 0}));
}

TEST_CASE("CUDA: subnormals and the smallest scales give the CPU's bits") {
  Dice dice(3);
  for (const Scheme& scheme : {mxfp8(), mxint8(), symmetric(float8_e4m3fn)}) {
    const Trial<float> t(dice, {{4, 32}, per_group(-1, 32)}, scheme);
    for (int i = 0; i < 96; ++i) t.x.data()[i] *= i < 32 ? 0 : i < 64 ? 1e-39F : 1e-33F;
    check_dynamic(t, dynamic_qparams(t(t.x), t.scheme));
  }
}

TEST_CASE("CUDA: in place, NVFP4, the identity estimator, a shard and an empty tensor") {
  Dice dice(2);
  Trial<float> t(dice, {{6, 64}, per_group(-1, 16)}, nvfp4());
  const QParams fitted = dynamic_qparams(t(t.x), t.scheme);
  const Shared<float> scale(values_of(fitted.scale()));
  const QParamsView q{t.scheme, scale.flat(), {}, fitted.tensor_scale()};
  check_ste(t, q);

  t.options.ste = Ste::identity;
  t.device.fake_quant_backward(t(t.dy), t(t.x), q, t(t.got), t.options);
  CHECK(same_bits(t.got.values(), t.dy.values()));

  const Scheme scheme = with(symmetric(qint4, per_token()), Rounding::stochastic);
  t.options.shard = Shard{{3, 128}, {std::int64_t{1} << 20, std::int64_t{1} << 31}};
  dynamic_fake_quant(t(t.x), scheme, t(t.want), t.options);
  t.device.dynamic_fake_quant(t(t.x), scheme, t(t.x), {}, t.options);
  CHECK(same_bits(t.x.values(), t.want.values()));

  const View<float> empty = view(t.x.data(), {0, 8});
  const Shared<float> step(Values(8, 1)), ds(8);
  t.device.lsq_backward(empty, empty, {symmetric(qint4, per_channel(1)), step.flat()},
                        {empty, ds.flat()});
  CHECK(same_values(ds.values(), Values(8, 0)));
}

TEST_CASE("CUDA: bad arguments are refused before anything is written") {
  const Shared<float> x(Values(40000, 1)), y(40000), scale(Values{1, 1});
  const Shared<double> wide(Values{1, 1});
  const View<float> in = view(x.data(), {2, 4}), out = view(y.data(), {2, 4});
  const Scheme scheme = symmetric(qint4, per_channel(0));
  const QParamsView q{scheme, scale.flat()};
  const OnDevice<float> device;
  CHECK_REFUSED("x must be dense", device.fake_quant(view(x.data(), {2, 4}, {8, 1}), q, out));
  CHECK_REFUSED("strides of x", device.fake_quant(in, q, view(y.data(), {2, 4}, {1, 2})));
  CHECK_REFUSED("y must be like x", device.fake_quant(in, q, wide.flat()));
  CHECK_REFUSED("partly overlaps", device.fake_quant(in, q, view(x.data() + 1, {2, 4})));
  CHECK_REFUSED("scales must be float", device.fake_quant(in, {scheme, wide.flat()}, out));
  CHECK_REFUSED("needs 1 scales", device.fake_quant(in, {symmetric(qint4), scale.flat()}, out));
  CHECK_REFUSED("options.noise",
                device.fake_quant(in, {with(scheme, Rounding::stochastic), scale.flat()}, out));
  CHECK_REFUSED("are for the CPU",
                device.dynamic_fake_quant(in, parse_scheme("gguf:iq4_nl"), out, {}));
  CHECK_REFUSED("nvfp4", device.dynamic_fake_quant(in, nvfp4(), out, {}));
  CHECK_REFUSED("needs a workspace",
                OnDevice<float>{8}.dynamic_fake_quant(x.flat(), symmetric(qint4), y.flat(), {}));
  CHECK(same_bits(y.values(), Shared<float>(40000).values()));
}

}  // namespace
}  // namespace fakequant::test::on_device
