// The CUDA ops against the CPU's, bit for bit, over schemes and arrangements.
#include <cstddef>
#include <cstdint>
#include <fakequant/scheme/names.hpp>
#include <iterator>
#include <string>
#include <vector>

#include "cuda/trial.hpp"

namespace fakequant::test::on_device {
namespace {

struct Arrangement {
  Shape shape;
  Granularity granularity;
  Shape strides = {};  // row-major if left out
  int misalignment = 0;

  Buffer of(Type type) const {
    return {type, shape, strides.rank() > 0 ? strides : detail::row_major_strides(shape),
            misalignment};
  }
};

/// Each kind of lanes, size of team and number of parts, with whole and short last groups.
std::vector<Arrangement> arrangements() {
  return {{{}, per_tensor()},
          {{1000}, per_tensor()},
          {{1001}, per_tensor()},
          {{1024}, per_tensor(), {}, 1},
          {{33, 2128}, per_tensor()},
          {{2, 4500}, per_token()},
          {{3, 2064}, per_channel(0)},
          {{2, 16384}, per_channel(0)},
          {{70, 1, 3, 3}, per_channel(0)},
          {{3, 5, 4, 8}, per_channel(1)},
          {{3, 5, 7, 7}, per_channel(1)},
          {{2, 5, 5, 16}, per_channel(-1)},
          {{1301, 8}, per_channel(1)},
          {{150, 272}, per_channel(1)},
          {{400, 3}, per_channel(1)},
          {{16, 37}, per_channel(0), {1, 16}},
          {{2, 8, 3, 5}, per_channel(1), {120, 1, 40, 8}},
          {{9, 96}, per_group(-1, 32)},
          {{9, 96}, per_group(-1, 48)},
          {{9, 80}, per_group(-1, 32)},
          {{80}, per_group(-1, 64)},
          {{9, 45}, per_group(-1, 8)},
          {{70, 16}, per_group(0, 32)},
          {{16, 70}, per_group(1, 32), {1, 16}},
          {{64, 5}, per_group(0, 16), {1, 64}},
          {{4, 8}, per_group(1, 1)},
          {{2, 21, 48}, per_block({8, 32})},
          {{50, 70}, per_block({40, 40})},
          {{3, 7, 10}, per_block({2, 3, 4}), {10, 30, 1}}};
}

constexpr Type kReals[] = {Type::bfloat16, Type::float32, Type::half, Type::bfloat16,
                           Type::float64};

/// Each way through the stages, and schemes that have none. Their granularity is replaced.
constexpr const char* kSchemes[] = {"int4",
                                    "uint4",
                                    "int8 half_away pytorch",
                                    "uint3 half_up",
                                    "int4 floor",
                                    "int5 ceil",
                                    "uint8 toward_zero",
                                    "int4 stochastic",
                                    "int8 power_of_two",
                                    "int2",
                                    "int[-1,1]",
                                    "codebook[2]{-1,1}",
                                    "int32",
                                    "e4m3fn",
                                    "e5m2fnuz",
                                    "e2m1fn mx_floor stochastic",
                                    "e3m2fn mx_even floor",
                                    "e8m7",
                                    "nf4",
                                    "nf4 stochastic",
                                    "int4 peak scale_type half signed_scales",
                                    "uint5 offset scale_type half signed_scales",
                                    "uint4 scale_type bfloat16",
                                    "e2m1fn scale_type e4m3 least_scale 0",
                                    "e2m1fn nvfp4 pytorch",
                                    "e2m1fn nvfp4 least_scale 0",
                                    "int4 search",
                                    "uint4 offset search",
                                    "int3 search floor",
                                    "int[-1,1] mean_abs",
                                    "uint4 tensorflow half_up",
                                    "int8 affine megengine_lsq half_away",
                                    "uint8 pytorch_float_zero_point"};

Scheme scheme_of(const char* words, const Granularity& granularity) {
  Scheme scheme = parse_scheme(words);
  scheme.granularity = granularity;
  return scheme;
}

void check_all(Trial trial) {
  check_dynamic(trial);
  check_learned(trial);
}

TEST_CASE("every arrangement gives the CPU's bits", "[slow]") {
  Dice dice(1);
  std::size_t turn = 0;
  for (const Arrangement& layout : arrangements()) {
    const bool is_large = layout.shape.elements() > 9000;
    const auto next = [&](const char* words, bool is_tidy) {
      const Buffer x = layout.of(kReals[turn++ % (is_large ? 4 : std::size(kReals))]);
      return make_trial(dice, scheme_of(words, layout.granularity), x, is_tidy);
    };
    check_all(next("uint4", true));
    for (const char* words : {"int4 stochastic", "int[-1,1] mean_abs", "int4 search"}) {
      Trial trial = next(words, true);
      if (!is_large || trial.scheme.scale_rule != ScaleRule::search) check_dynamic(trial);
    }
    if (!is_large) check_all(next(kSchemes[turn % std::size(kSchemes)], false));
  }
}

TEST_CASE("every kind of scheme gives the CPU's bits, in strips and one element at a time",
          "[slow]") {
  Dice dice(2);
  const Arrangement layouts[] = {
      {{5, 96}, per_group(-1, 32)}, {{3, 576}, per_token()}, {{20, 16}, per_channel(1)}};
  std::size_t turn = 0;
  for (const char* words : kSchemes) {
    for (const Arrangement& layout : layouts)
      check_all(make_trial(dice, scheme_of(words, layout.granularity),
                           layout.of(kReals[turn++ % 4]), true));
    check_all(make_trial(dice, scheme_of(words, layouts[0].granularity),
                         layouts[0].of(kReals[turn++ % 5]), false));
  }
}

TEST_CASE("every GGUF type, and the other runtimes' schemes, train with the CPU's bits") {
  Dice dice(3);
  std::size_t turn = 0;
  std::vector<std::string> names{
      "uint4 offset group:16 nested(3, int[-8,7]) scale_type half signed_scales",
      "nvfp4 tensor_scale 0.01"};
  for (const auto& known : detail::kShortNames) names.emplace_back(known.name);
  for (const std::string& name : names) {
    const Scheme scheme = parse_scheme(name);
    check_all(make_trial(dice, scheme, dense_buffer(kReals[turn++ % 4], {3, 768}), true));
    if (scheme.nested)
      check_all(make_trial(dice, scheme, Buffer(kReals[turn % 5], {2, 768}, {1, 2}), false));
  }
}

TEST_CASE("random formats, strides and wild data give the CPU's bits") {
  const auto format = [](Dice& dice) {
    return dice.one_in(2)   ? random_integer_format(dice)
           : dice.one_in(3) ? random_codebook(dice)
                            : random_float_format(dice);
  };
  for_each_problem({150, 0, Data::wild}, format, [](Dice& dice, Problem& problem) {
    Trial trial{dice, problem.scheme, problem.x, problem.dy, false};
    trial.options.noise = kProblemNoise;
    check_given(trial, qparams_of(problem));
    if (problem.shape().elements() % 8 != 0 || problem.x.type() == Type::float64) return;
    trial.x = filled(dense_buffer(problem.x.type(), problem.shape()), problem.x.values());
    trial.dy = filled(trial.x, problem.dy.values());
    trial.is_tidy = true;
    check_given(trial, qparams_of(problem));
  });
}

TEST_CASE("more groups than the workspace holds go in windows", "[slow]") {
  Dice dice(4);
  const std::int64_t groups = detail::gpu::Tuning::kWindowGroups + 24;
  Trial trial = make_trial(dice, parse_scheme("uint4 group:1"),
                           dense_buffer(Type::float32, {groups / 8, 8}), true);
  trial.scheme.granularity = per_group(-1, 1);
  Pair y{trial.like_x()};
  Pair sum{filled(Type::float32, {0})};
  Buffer alpha = filled(Type::float32, {0.3});
  Buffer upper = filled(trial.x, Values(static_cast<std::size_t>(groups), 0.9));
  const DsqParams params{trial.scheme, in(alpha), {}, in(upper)};
  const auto x = view_as<float>(trial.x);
  cuda::dynamic_fake_quant(Session().queue(), x, trial.scheme, out(y.got));
  dynamic_fake_quant(x, trial.scheme, out(y.want));
  CHECK(y.same());
  cuda::dsq_backward(Session().queue(), in(trial.dy), x, params, {{}, overwrite(sum.got)});
  dsq_backward(in(trial.dy), x, params, {{}, overwrite(sum.want)});
  CHECK(within(values_of(sum.got), values_of(sum.want), values_of(sum.want), 1e-6));
}

TEST_CASE("the Hadamard transform gives the CPU's bits, at every size and along any axis") {
  Dice dice(5);
  std::size_t turn = 0;
  for (std::int64_t size = 2; size <= 4096; size *= 2) {
    for (const bool is_tidy : {true, false}) {
      const Shape shape = is_tidy ? Shape{3, size} : Shape{2 * size, 3};
      Trial trial = make_trial(dice, {}, dense_buffer(kReals[turn++ % 5], shape), is_tidy, false);
      INFO(trial.label());
      Values each(static_cast<std::size_t>(size));
      for (double& sign : each) sign = dice.pick({-1, 1});
      Buffer signs = filled(dice.pick({Type::float32, Type::int8}), each);
      const Rotation rotation{size, dice.one_in(3) ? AnyView() : in(signs), is_tidy ? -1 : 0};
      Pair y{trial.like_x()};
      with_reals(trial.x, [&](auto x) {
        cuda::hadamard(Session().queue(), x, rotation, out(y.got));
        hadamard(x, rotation, out(y.want));
        CHECK(y.same());
        cuda::inverse_hadamard(Session().queue(), x, rotation, out(y.got));
        inverse_hadamard(x, rotation, out(y.want));
        CHECK(y.same());
      });
    }
  }
}

// In a wider span, the CPU adds the errors' terms in another order, so there a column has one term.
TEST_CASE("a span of GPTQ is searched and rounded to the CPU's bits") {
  constexpr std::int64_t kRows = 5;
  Dice dice(6);
  for (const char* text :
       {"gguf:q4_0", "gguf:q4_k", "gguf:q3_k", "gguf:iq4_nl", "uint3 group:16", "mxfp4", "nvfp4"}) {
    INFO(text);
    Scheme scheme = parse_scheme(text);
    if (scheme.scale_rule == ScaleRule::nvfp4) scheme.tensor_scale = 0.03F;
    const std::int64_t width = scheme.nested ? 256 : 32;
    const std::int64_t groups = grid_shape(scheme.granularity, Shape{1, width}).elements();
    const auto drawn = [&](std::int64_t count, double least) {
      Values values(static_cast<std::size_t>(count));
      for (double& each : values)
        each = least + dice.pick({1, 2, 3, 5, 7}) * 0.31 / dice.pick({3, 4, 7, 11});
      return values;
    };
    Values lower = drawn(width * width, -0.2);
    for (std::int64_t i = 0; i < width * width; ++i) {
      const bool is_kept =
          i % width < i / width && i / width - i % width < (scheme.nested ? 2 : width);
      if (!is_kept) lower[static_cast<std::size_t>(i)] = i % width == i / width ? 1.3 : 0;
    }
    Buffer w = filled(Type::float32, drawn(kRows * width, -0.3));
    Values order;
    for (std::int64_t i = 0; i < width; ++i) order.push_back(static_cast<double>(i * 7 % width));
    Buffer column = filled(Type::int64, order);
    Buffer factor = filled(Type::float32, lower);
    Buffer importance = filled(Type::float32, drawn(width, 0));
    Pair scale{dense_buffer(Type::float32, {kRows, groups})};
    Pair zero_point = scale;
    Pair y{w};
    const auto floats = [](Buffer& buffer) { return static_cast<float*>(buffer.data()); };
    for (const float* weights : {floats(importance), static_cast<float*>(nullptr)}) {
      const auto span = [&](Buffer Pair::*side) {
        return detail::ColumnSpan{kRows,
                                  width,
                                  groups,
                                  floats(w),
                                  static_cast<std::int64_t*>(column.data()),
                                  floats(factor),
                                  weights,
                                  floats(scale.*side),
                                  floats(zero_point.*side),
                                  floats(y.*side)};
      };
      detail::round_span_op<float>(scheme, span(&Pair::got),
                                   detail::gpu::On(Session().queue(), Options()));
      detail::round_span_op<float>(scheme, span(&Pair::want), Options());
      CHECK(scale.same());
      CHECK(zero_point.same());
      CHECK(y.same());
    }
  }
}

}  // namespace
}  // namespace fakequant::test::on_device
