// The ops with given parameters, over generated shapes, layouts, types and integer schemes.
#include <fakequant/extending.hpp>
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using reference::Group;
using reference::Outcome;

Format any_integer(Dice& dice) { return random_integer_format(dice); }

/// A copy that can be written: an input may be broadcast.
Buffer writable_copy(Dice& dice, const Buffer& source) {
  Buffer copy = random_buffer(dice, source.type(), source);
  copy.assign(source.values());
  return copy;
}

TEST_CASE("fake_quant, its gradient, its mask and its codes follow the definitions") {
  for_each_problem({700, 12, Data::wild}, any_integer, check_against_reference);
}

TEST_CASE("an output may be an input") {
  for_each_problem({80, 2, Data::wild}, any_integer, [](Dice& dice, Problem& problem) {
    const QParams q = qparams_of(problem);
    const std::vector<Outcome> outcomes = problem.outcomes();
    const Values want_dx = passed(outcomes, problem.dy.values());
    for_each_runner(problem.shape(), [&](const Options& options) {
      Buffer y = writable_copy(dice, problem.x);
      Buffer over_x = writable_copy(dice, problem.x);
      Buffer over_dy = writable_copy(dice, problem.dy);
      with_reals(y, [&](auto x) { fake_quant(x, q, x, options); });
      with_reals(over_x, [&](auto x) {
        fake_quant_backward(in(over_dy), x, q, overwrite(over_dy), options);
        fake_quant_backward(in(problem.dy), x, q, x, options);
      });
      REQUIRE(same_forward(y, problem.scheme, column(outcomes, &Outcome::y)));
      REQUIRE(same_bits(values_of(over_dy), want_dx));
      REQUIRE(same_bits(values_of(over_x), reference::narrow(over_x.type(), want_dx)));
    });
  });
}

TEST_CASE("add_to adds the gradient of either estimator, and narrows once") {
  for_each_problem({80, 2, Data::wild}, any_integer, [](Dice& dice, Problem& problem) {
    const Ste ste = dice.pick({Ste::clipped, Ste::identity});
    Buffer before = random_buffer(dice, companion_type(dice, problem.x.type()), problem.x);
    before.assign(values_of(dice.normals(problem.group.size())));
    Values want = problem.dy.values();
    if (ste == Ste::clipped) want = passed(problem.outcomes(), want);
    const Values held = before.values();
    for (std::size_t i = 0; i < want.size(); ++i) want[i] += held[i];
    want = reference::narrow(std::max(before.type(), Type::float32), want);

    const QParams q = qparams_of(problem);
    for_each_runner(problem.shape(), [&](Options options) {
      options.ste = ste;
      Buffer dx = before;
      with_reals(problem.x, [&](auto x) {
        fake_quant_backward(in(problem.dy), x, q, add_to(out(dx)), options);
      });
      REQUIRE(same_bits(values_of(dx), reference::narrow(dx.type(), want)));
    });
  });
}

TEST_CASE("parameters may stay in a framework's buffers, of any type and layout") {
  for_each_problem({120, 0, Data::wild}, any_integer, [](Dice& dice, Problem& problem) {
    const Scheme& scheme = problem.scheme;
    const Buffer grid =
        dense_buffer(Type::float32, grid_shape(scheme.granularity, problem.shape()));
    const Type scale_type = dice.pick({Type::bfloat16, Type::float32, Type::float64});
    for (Group& group : problem.params) group.scale = reference::narrow(scale_type, group.scale);
    const bool whole = scheme.convention <= Convention::pytorch;
    Buffer scale = random_buffer(dice, scale_type, grid);
    Buffer zero_point = random_buffer(dice, whole ? code_type(dice, qint32) : Type::float32, grid);
    scale.assign(column(problem.params, &Group::scale));
    zero_point.assign(column(problem.params, &Group::zero_point));
    const bool left_out = scheme.symmetry == Symmetry::symmetric && dice.one_in(2);
    const QParamsView q{scheme, in(scale), left_out ? AnyView() : in(zero_point)};

    const Values want = column(problem.outcomes(), &Outcome::y);
    for_each_runner(problem.shape(), [&](const Options& options) {
      Buffer y = random_buffer(dice, problem.x.type(), problem.x);
      with_reals(problem.x, [&](auto x) { fake_quant(x, q, out(y), options); });
      REQUIRE(same_forward(y, scheme, want));
    });
  });
}

TEST_CASE("each rounding mode takes the neighbour that its name says") {
  const Floats x{-2.5F, -1.5F, -0.5F, -0.25F, 0.49999997F, 0.5F, 1.5F, 2.5F, 2.75F, 3};
  const std::pair<Rounding, Values> modes[] = {
      {Rounding::half_even, {-2, -2, 0, 0, 0, 0, 2, 2, 3, 3}},
      {Rounding::half_away, {-3, -2, -1, 0, 0, 1, 2, 3, 3, 3}},
      {Rounding::half_up, {-2, -1, 0, 0, 0, 1, 2, 3, 3, 3}},
      {Rounding::floor, {-3, -2, -1, -1, 0, 0, 1, 2, 2, 3}},
      {Rounding::ceil, {-2, -1, 0, 0, 1, 1, 2, 3, 3, 3}},
      {Rounding::toward_zero, {-2, -1, 0, 0, 0, 0, 1, 2, 2, 3}}};
  for_each_instruction_set([&] {
    for (const auto& mode : modes) {
      Scheme scheme = affine(qint8);
      scheme.rounding = mode.first;
      INFO(to_string(scheme));
      CHECK(same_bits(values_of(fake_quant(x, QParams(scheme, {1}, {3}))), mode.second));
    }
  });
}

TEST_CASE("a masked gradient is exactly 0, whatever dy holds") {
  const QParams q(symmetric(qint4), {1});
  const Floats x{100, -100, kNaN, kInf, 1};
  const Floats dy{kNaN, -kInf, -3, -1, kInf};
  for_each_instruction_set([&] {
    CHECK(same_bits(values_of(fake_quant_backward(dy, x, q)), {0, 0, 0, 0, kInf}));
  });
}

TEST_CASE("the identity estimator ignores a saved mask") {
  const Floats x{0.3F, 500};
  Floats y(2);
  Floats dx(2);
  std::vector<unsigned char> bits(SteMask::bytes_for(2));
  const SteMask mask(bits.data(), bits.size());
  fake_quant(x, QParams(symmetric(qint8), {1}), y, mask);
  Options options;
  options.ste = Ste::identity;
  fake_quant_backward(Floats{2, 3}, mask, dx, options);
  CHECK(dx == Floats{2, 3});
}

TEST_CASE("an estimator of the user's own sees each element's position, level and mask") {
  const auto slope = [](const auto& at) {
    return select(at.inside, at.constant(1) + (at.scaled - at.rounded) * at.constant(0.5), at.x);
  };
  const Shape shape{7, 45};
  const Floats scale{0.1F, 0.25F, 0.3F, 0.5F, 0.07F, 1, 0.2F};
  const QParams q(affine(quint4, per_channel(0)), scale, Floats(7, 5));
  Dice dice(1);
  Floats x = dice.normals(shape.elements());
  const Floats dy = dice.normals(x.size());
  x[3] = kNaN;
  Values want(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    const Outcome at = reference::quantize(q.scheme(), Type::float32, x[i], {scale[i / 45], 5});
    const auto factor = static_cast<float>(at.inside ? 1 + (at.position - at.steps) / 2 : x[i]);
    want[i] = std::isnan(x[i]) ? 0 : dy[i] * factor;
  }
  for_each_instruction_set([&] {
    NdArray<float> dx(shape);
    experimental::estimator_backward(view(dy.data(), shape), view(x.data(), shape), q, slope, dx);
    CHECK(same_bits(values_of(dx), want));
  });
}

}  // namespace
}  // namespace fakequant::test
