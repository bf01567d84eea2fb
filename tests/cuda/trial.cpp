#include "cuda/trial.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace fakequant::test::on_device {
namespace {

Values times(Values values, double factor) {
  for (double& value : values) value = static_cast<float>(value * factor);
  return values;
}

Type compute_type(const Buffer& x) {
  return x.type() == Type::float64 ? Type::float64 : Type::float32;
}

/// Whether the CPU takes the call.
template <class Call>
bool is_taken(const Call& call) try {
  call();
  return true;
} catch (const std::invalid_argument&) {
  return false;
}

struct Mask {
  Buffer bytes;

  explicit Mask(const Buffer& x)
      : bytes(dense_buffer(Type::uint8, {SteMask::bytes_for(x.shape().elements())})) {}
  SteMask get() { return SteMask(bytes.data(), static_cast<std::size_t>(bytes.shape()[0])); }
};

/// Both masks must let the same part of dy through, whichever way that lies.
void check_masks(Trial& t, Mask& got, Mask& want) {
  Pair dx{t.like_x()};
  with_reals(t.dy, [&](auto dy) {
    cuda::fake_quant_backward(Session().queue(), dy, got.get(), add_to(out(dx.got)));
    fake_quant_backward(dy, want.get(), add_to(out(dx.want)));
  });
  CHECK(dx.same());
  CHECK(got.bytes.padding_is_intact());
}

/// Sums have another order. Their terms' magnitudes are not at hand, so the largest sum stands in.
Verdict same_sums(const Pair& sums, const Buffer& dy) {
  const Values want = values_of(sums.want);
  double largest = 1e-3 * std::sqrt(static_cast<double>(dy.shape().elements()) /
                                    static_cast<double>(want.size()));
  for (const double sum : want) largest = std::max(largest, std::isfinite(sum) ? std::abs(sum) : 0);
  return within(values_of(sums.got), want, Values(want.size(), largest), 1e-5);
}

template <class Params, class Forward, class Backward>
void check_estimator(Trial& t, const Params& params, const Forward& forward,
                     const Backward& backward) {
  using E = experimental::Estimator<Params>;
  INFO(E::kNames.forward);
  Pair y{t.like_x()};
  Pair dx{t.like_x()};
  std::vector<Pair> sums;
  Gradient gradients[2][E::kRaws];
  const bool adds = t.dice.one_in(2);
  const auto target = [=](Buffer& buffer) {
    return adds ? add_to(out(buffer)) : overwrite(buffer);
  };
  sums.reserve(E::kRaws);
  for (std::size_t k = 0; k < E::kRaws; ++k) {
    const std::int64_t size = E::fields(params)[k]->layout().size();
    if (size == 0) continue;
    sums.push_back(size == 1 ? Pair{filled(Type::float32, {0})}
                             : t.group_output(compute_type(t.x)));
    gradients[0][k] = target(sums.back().got);
    gradients[1][k] = target(sums.back().want);
  }
  with_reals(t.x, [&](auto x) {
    if (!is_taken([&] { forward(x, out(y.want)); })) return;
    forward(x, out(y.got), Session().queue());
    backward(x, target(dx.got), gradients[0], Session().queue());
    backward(x, target(dx.want), gradients[1]);
    CHECK(y.same());
    CHECK(dx.same());
    for (const Pair& each : sums) CHECK(same_sums(each, t.dy));

    const QParams want = to_qparams(params);
    Buffer scale = dense_buffer(Type::float32, {want.scale().size()});
    Buffer zero_point = scale;
    cuda::to_qparams(Session().queue(), params, {out(scale), out(zero_point)});
    if (x.shape().elements() == 0) return;
    CHECK(same_bits(values_of(scale), values_of(want.scale())));
    CHECK(same_bits(values_of(zero_point), values_of(want.zero_point())));
  });
}

// With a stream as their last argument, the two lambdas call the op on the device.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define CHECK_ESTIMATOR(name, Name, ...)                                                  \
  {                                                                                       \
    const Name##Params params{t.scheme, __VA_ARGS__};                                     \
    using cuda::name, cuda::name##_backward, fakequant::name, fakequant::name##_backward; \
    check_estimator(                                                                      \
        t, params,                                                                        \
        [&](auto x, const AnyOutput& y, const auto&... stream) {                          \
          name(stream..., x, params, y, t.options);                                       \
        },                                                                                \
        [&](auto x, const Gradient& dx, const Gradient* others, const auto&... stream) {  \
          Name##GradientBuffers to{dx};                                                   \
          for (Gradient * field : experimental::Estimator<Name##Params>::fields(to))      \
            *field = *others++;                                                           \
          name##_backward(stream..., in(t.dy), x, params, to, t.options);                 \
        });                                                                               \
  }
// NOLINTEND(bugprone-macro-parentheses)

void check_rounding(Trial& t, const QParamsView& q) {
  const auto method = static_cast<LearnedRounding>(t.dice.between(0, 2));
  INFO("learned rounding " << static_cast<int>(method));
  Buffer v = filled(t.like_x(), times(t.dy.values(), -0.4));
  Pair y{t.like_x()};
  Pair start{t.like_x()};
  Pair dx{t.like_x()};
  Pair dv{t.like_x()};
  Pair sums[] = {t.group_output(), t.group_output()};
  const auto shift = [&](Buffer& buffer) {
    return detail::has_shift(t.scheme) ? overwrite(buffer) : Gradient();
  };
  with_reals(t.x, [&](auto x) {
    if (!is_taken([&] { learned_round(x, q, in(v), method, out(y.want)); })) return;
    cuda::learned_round(Session().queue(), x, q, in(v), method, out(y.got));
    ada_round_initialize(x, q, out(start.want));
    cuda::ada_round_initialize(Session().queue(), x, q, out(start.got));
    learned_round_backward(
        in(t.dy), x, q, in(v), method,
        {overwrite(dx.want), overwrite(dv.want), overwrite(sums[0].want), shift(sums[1].want)});
    cuda::learned_round_backward(
        Session().queue(), in(t.dy), x, q, in(v), method,
        {overwrite(dx.got), overwrite(dv.got), overwrite(sums[0].got), shift(sums[1].got)});
    for (const Pair* each : {&y, &start, &dx, &dv}) CHECK(each->same());
    for (const Pair& each : sums) CHECK(same_sums(each, t.dy));
  });
}

QParams fitted(Trial& t, double factor) {
  Buffer smaller = filled(t.x, times(t.x.values(), factor));
  QParams q;
  with_reals(smaller, [&](auto x) { q = dynamic_qparams(x, t.scheme); });
  return q;
}

}  // namespace

Buffer Trial::like_x(Type type) const {
  Buffer buffer = is_tidy ? Buffer(type, x.shape(), x.strides()) : random_buffer(dice, type, x);
  return filled(buffer, Values(static_cast<std::size_t>(x.shape().elements()), 1));
}

Buffer Trial::group_array(Type type, const Values& values) const {
  const Buffer dense = dense_buffer(type, grid_shape(scheme.granularity, x.shape()));
  return filled(is_tidy ? dense : random_buffer(dice, type, dense), values);
}

Pair Trial::group_output(Type type) const {
  const auto groups =
      static_cast<std::size_t>(grid_shape(scheme.granularity, x.shape()).elements());
  return {group_array(type, Values(groups, 0))};
}

std::string Trial::label() const {
  return to_string(scheme) + " on " + to_string(x.shape()) + " with strides " +
         to_string(x.strides()) + " of type " + std::to_string(static_cast<int>(x.type())) +
         (is_tidy ? ", tidy" : "");
}

Trial make_trial(Dice& dice, const Scheme& scheme, const Buffer& layout, bool is_tidy, bool wild) {
  Trial trial{dice, scheme, layout, layout, is_tidy};
  trial.options.noise = kProblemNoise;
  static unsigned made = 0;
  if (++made % 3 != 0) trial.options.ste = Ste::clipped;
  trial.options.keeps_infinities = made % 2 == 0;
  const double size = dice.pick({0.02, 1.0, 50.0});
  Values x(static_cast<std::size_t>(layout.shape().elements()));
  Values dy = x;
  for (std::size_t i = 0; i < x.size(); ++i) {
    x[i] = size * (dice.one_in(4) ? static_cast<double>(dice.between(-14, 14)) / 4 : dice.normal());
    if (wild && dice.one_in(150))
      x[i] = dice.pick<double>({kNaN, kInf, -kInf, -0.0, 0x1p-149, -0x1p-140, 0x1p-110});
    if (i / 32 == 2) x[i] = i % 3 == 0 ? -0.0 : 0.0;
    dy[i] = dice.normal();
  }
  trial.x.assign(x);
  trial.dy = filled(trial.like_x(), dy);
  return trial;
}

void check_given(Trial& t, const QParams& q) {
  Buffer scale = t.group_array(t.is_tidy || t.dice.one_in(2) ? Type::float32 : Type::float64,
                               values_of(q.scale()));
  const bool is_whole = !t.is_tidy && t.scheme.symmetry == Symmetry::affine &&
                        detail::info(t.scheme.convention).is_simple();
  Buffer zero_point =
      t.group_array(is_whole ? Type::int64 : Type::float32, values_of(q.zero_point()));
  const QParamsView given{t.scheme, in(scale),
                          t.scheme.symmetry == Symmetry::symmetric ? AnyView() : in(zero_point),
                          q.tensor_scale()};
  Pair y{t.like_x()};
  Pair dx{t.like_x()};
  const IntFormat range = t.scheme.format.codes();
  const Type byte = range.qmin < 0 ? Type::int8 : Type::uint8;
  Pair codes{t.like_x(
      t.is_tidy && t.scheme.format.bits() <= 8 ? byte : code_type(t.dice, t.scheme.format))};
  Mask masks[] = {Mask(t.x), Mask(t.x)};
  with_reals(t.x, [&](auto x) {
    cuda::fake_quant(Session().queue(), x, given, out(y.got), masks[0].get(), t.options);
    fake_quant(x, given, out(y.want), masks[1].get(), t.options);
    CHECK(y.same());
    check_masks(t, masks[0], masks[1]);
    cuda::fake_quant_backward(Session().queue(), in(t.dy), x, given, overwrite(dx.got), t.options);
    fake_quant_backward(in(t.dy), x, given, overwrite(dx.want), t.options);
    CHECK(dx.same());

    QuantizeCounts want;
    if (!is_taken([&] { want = quantize(x, given, out(codes.want), t.options); })) return;
    Buffer counts = filled(Type::int64, {7, 7});
    cuda::quantize(Session().queue(), x, given, out(codes.got), out(counts), t.options);
    CHECK(codes.same());
    CHECK(counts.values() ==
          Values{static_cast<double>(want.nan), static_cast<double>(want.clipped)});
  });
  with_reals(y.got, [&](auto got) {
    using T = detail::RealOf<decltype(got)>;
    if (t.scheme.format.codes().qmin > 1 || t.scheme.format.codes().qmax < 1) return;
    detail::dequantize_op<T>(in(codes.want), given, AnyOutput(got),
                             detail::gpu::On(Session().queue(), {}));
    detail::dequantize_op<T>(in(codes.want), given, out(y.want), Options());
    CHECK(y.same());
  });
}

void check_dynamic(Trial& t) {
  INFO(t.label());
  Pair y{t.like_x()};
  Pair dx{t.like_x()};
  Pair scale = t.group_output();
  const bool is_whole = !t.is_tidy && !detail::has_offset(t.scheme) && t.scheme.format.bits() < 32;
  Pair zero_point = t.group_output(is_whole ? Type::int32 : Type::float32);
  Pair tensor_scale{filled(Type::float32, {0})};
  Pair ends[] = {t.group_output(compute_type(t.x)), t.group_output(Type::float64)};
  Pair non_finite{filled(Type::int64, {5})};
  Mask masks[] = {Mask(t.x), Mask(t.x)};
  with_reals(t.x, [&](auto x) {
    Options counting = t.options;
    counting.non_finite = static_cast<std::int64_t*>(non_finite.want.data());
    dynamic_fake_quant(
        x, t.scheme, out(y.want),
        {out(scale.want), out(zero_point.want), out(tensor_scale.want), masks[1].get()}, counting);
    cuda::dynamic_qparams(Session().queue(), x, t.scheme,
                          {out(scale.got), out(zero_point.got), out(tensor_scale.got)});
    for (const Pair* each : {&scale, &zero_point, &tensor_scale}) CHECK(each->same());
    counting.non_finite = static_cast<std::int64_t*>(non_finite.got.data());
    cuda::dynamic_fake_quant(Session().queue(), x, t.scheme, out(y.got),
                             {{}, {}, {}, masks[0].get()}, counting);
    CHECK(y.same());
    CHECK(non_finite.same());
    check_masks(t, masks[0], masks[1]);
    cuda::dynamic_fake_quant_backward(Session().queue(), in(t.dy), x, t.scheme, add_to(out(dx.got)),
                                      t.options);
    dynamic_fake_quant_backward(in(t.dy), x, t.scheme, add_to(out(dx.want)), t.options);
    CHECK(dx.same());

    cuda::min_max(Session().queue(), x, t.scheme.granularity, out(ends[0].got), out(ends[1].got));
    detail::min_max_op<detail::RealOf<decltype(x)>>(
        AnyView(x), t.scheme.granularity, out(ends[0].want), out(ends[1].want), Options());
    for (const Pair& each : ends) CHECK(each.same());

    Pair averages{filled(t.group_output(t.dice.pick({Type::float32, Type::float64})).got,
                         times(scale.want.values(), 3))};
    if (!is_taken([&] {
          moving_abs_max_fake_quant(x, t.scheme, {out(averages.want), 0.75}, out(y.want),
                                    {out(scale.want)}, t.options);
        }))
      return;
    cuda::moving_abs_max_fake_quant(Session().queue(), x, t.scheme, {out(averages.got), 0.75},
                                    out(y.got), {out(scale.got)}, t.options);
    for (const Pair* each : {&y, &averages, &scale}) CHECK(each->same());
  });
  check_given(t, fitted(t, 0.6));
}

void check_learned(Trial& t) {
  INFO(t.label());
  const QParams q = fitted(t, 0.6);
  const Values scales = values_of(q.scale());
  const double reach = t.scheme.format.highest() - t.scheme.format.lowest();
  const Type type =
      t.is_tidy ? Type::float32 : t.dice.pick({Type::float32, Type::bfloat16, Type::float64});
  Buffer scale = t.group_array(type, times(scales, 0.93));
  Buffer zero_point = t.group_array(type, times(values_of(q.zero_point()), 1.1));
  Buffer upper = t.group_array(type, times(scales, reach * 0.4));
  Buffer lower = t.group_array(type, times(scales, reach * -0.3));
  Values logs = upper.values();
  for (double& each : logs) each = std::log2(std::abs(each) + 1e-9);
  Buffer threshold = t.group_array(type, logs);
  Buffer alpha = t.dice.one_in(2) ? filled(type, {0.3}) : t.group_array(type, times(logs, -0.2));
  const AnyView low = detail::has_zero_point(t.scheme) ? in(lower) : AnyView();
  CHECK_ESTIMATOR(lsq, Lsq, in(scale), detail::has_shift(t.scheme) ? in(zero_point) : AnyView())
  CHECK_ESTIMATOR(tqt, Tqt, in(threshold))
  CHECK_ESTIMATOR(pact, Pact, low, in(upper))
  CHECK_ESTIMATOR(dsq, Dsq, in(alpha), low, in(upper))
  CHECK_ESTIMATOR(pareto, Pareto, in(upper))
  Buffer stored[] = {t.group_array(Type::float32, scales),
                     t.group_array(Type::float32, values_of(q.zero_point()))};
  check_rounding(t, {t.scheme, in(stored[0]), in(stored[1]), q.tensor_scale()});
}

}  // namespace fakequant::test::on_device
