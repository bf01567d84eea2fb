#include "support/harness.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <thread>
#include <typeinfo>

namespace fakequant::test {
namespace {

using reference::Group;
using reference::Outcome;

template <class Use>
void with_codes(Buffer& buffer, Use use) {
  if (buffer.type() == Type::int8) return use(view_as<std::int8_t>(buffer));
  if (buffer.type() == Type::uint8) return use(view_as<std::uint8_t>(buffer));
  if (buffer.type() == Type::int16) return use(view_as<std::int16_t>(buffer));
  if (buffer.type() == Type::uint16) return use(view_as<std::uint16_t>(buffer));
  if (buffer.type() == Type::int32) return use(view_as<std::int32_t>(buffer));
  if (buffer.type() == Type::uint32) return use(view_as<std::uint32_t>(buffer));
  use(view_as<std::int64_t>(buffer));
}

template <class Erased>
Erased erased(Buffer& buffer) {
  Erased result;
  const auto take = [&](auto typed) { result = Erased(typed); };
  if (buffer.type() <= Type::float64) {
    with_reals(buffer, take);
  } else {
    with_codes(buffer, take);
  }
  return result;
}

void shuffled_parallel_for(std::int64_t count, Task task) {
  Dice dice(static_cast<std::uint64_t>(count));
  std::vector<std::int64_t> items(static_cast<std::size_t>(count));
  std::iota(items.rbegin(), items.rend(), 0);
  for (std::int64_t i = 2; i < count; ++i) std::swap(items[i], items[dice.between(0, i)]);
  const auto take_every_other = [&](std::size_t first) {
    for (std::size_t i = first; i < items.size(); i += 2) task(items[i], items[i] + 1);
  };
  std::thread other(take_every_other, 1);
  take_every_other(0);
  other.join();
}

/// The generator alone is the library's. Its quality has tests of its own.
Values noise_of(const Shape& shape) {
  Values noise(static_cast<std::size_t>(shape.elements()));
  const std::uint64_t key = detail::noise_key(kProblemNoise);
  for (std::int64_t i = 0; i < shape.elements(); ++i) noise[i] = detail::uniform_noise(key, i);
  return noise;
}

Buffer output_for(Dice& dice, const Problem& problem) {
  return random_buffer(dice, companion_type(dice, problem.x.type()), problem.x);
}

void check_masked_backward(Dice& dice, Problem& problem, const SteMask& mask, const Values& want,
                           const Options& options) {
  Buffer dx = output_for(dice, problem);
  with_reals(problem.dy, [&](auto dy) { fake_quant_backward(dy, mask, overwrite(dx), options); });
  REQUIRE(same_bits(values_of(dx), reference::narrow(dx.type(), want)));
}

void dequantize_into(Buffer& codes, const QParams& q, Buffer& y, const Options& options) {
  with_codes(codes, [&](auto typed) {
    with_reals(y, [&](auto values) { dequantize(typed, q, values, options); });
  });
}

/// What the reference says of the codes of a problem.
struct Encoded {
  Values codes;
  Values y;
  std::vector<std::size_t> nans;
  std::int64_t clipped = 0;

  explicit Encoded(const std::vector<Outcome>& outcomes)
      : codes(column(outcomes, &Outcome::code)), y(column(outcomes, &Outcome::y)) {
    for (std::size_t i = 0; i < outcomes.size(); ++i) {
      if (outcomes[i].inside) continue;
      if (std::isnan(y[i])) {
        nans.push_back(i);
      } else {
        ++clipped;
      }
    }
  }
};

void check_codes(Dice& dice, Problem& problem, const QParams& q, const Encoded& want,
                 const Options& options) {
  Buffer codes = random_buffer(dice, code_type(dice, problem.scheme.format), problem.x);
  if (has_fractional_levels(problem)) {
    with_reals(problem.x, [&](auto x) {
      CHECK_REFUSED("codes cannot hold", quantize(x, q, out(codes), options));
    });
    return;
  }
  QuantizeCounts counts;
  with_reals(problem.x, [&](auto x) { counts = quantize(x, q, out(codes), options); });
  REQUIRE(same_bits(values_of(codes), want.codes));
  REQUIRE(counts.nan == static_cast<std::int64_t>(want.nans.size()));
  REQUIRE(counts.clipped == want.clipped);

  Buffer y = output_for(dice, problem);
  dequantize_into(codes, q, y, options);
  const Values decoded = y.values();
  Values expected = want.y;
  for (const std::size_t i : want.nans) expected[i] = decoded[i];
  REQUIRE(same_forward(y, problem.scheme, expected));
}

}  // namespace

bool has_fractional_levels(const Problem& problem) {
  return problem.scheme.convention == Convention::megengine &&
         std::any_of(problem.params.begin(), problem.params.end(), [](const Group& group) {
           return std::floor(group.zero_point) != group.zero_point;
         });
}

Verdict failure_of(const std::type_info& error, const char* text, Attempt attempt) {
  try {
    attempt.run(attempt.callable);
  } catch (const std::exception& thrown) {
    const std::string message = thrown.what();
    if (typeid(thrown) != error) return {"another type of error: " + message};
    return {message.find(text) == std::string::npos ? "another message: " + message : ""};
  }
  return {"no error"};
}

Values values_of(const Buffer& buffer) {
  REQUIRE(buffer.padding_is_intact());
  return buffer.values();
}

Floats floats_of(const Values& values) { return {values.begin(), values.end()}; }

AnyView in(Buffer& buffer) { return erased<AnyView>(buffer); }
AnyOutput out(Buffer& buffer) { return erased<AnyOutput>(buffer); }
Gradient overwrite(Buffer& buffer) { return erased<Gradient>(buffer); }

QParams qparams_of(const Problem& problem) {
  return {problem.scheme, floats_of(column(problem.params, &Group::scale)),
          floats_of(column(problem.params, &Group::zero_point)),
          static_cast<float>(problem.params.at(0).tensor_scale)};
}

Verdict same_params(const QParams& got, const std::vector<Group>& want) {
  const Verdict scales = same_bits(values_of(got.scale()), column(want, &Group::scale));
  if (!scales) return {"scales: " + scales.difference};
  const Verdict zeros = same_values(values_of(got.zero_point()), column(want, &Group::zero_point));
  if (!zeros) return {"zero points: " + zeros.difference};
  return same_bits({got.tensor_scale()}, {want.at(0).tensor_scale});
}

Verdict same_forward(const Buffer& y, const Scheme& scheme, const Values& want) {
  const auto same = reference::keeps_negative_zero(scheme) ? same_values : same_bits;
  return same(values_of(y), reference::saturate(y.type(), want));
}

void for_each_instruction_set(const std::function<void()>& check) {
  struct Restorer {
    InstructionSet set = instruction_set();
    ~Restorer() { experimental::use_instruction_set(set); }
  } const best;
  for (const InstructionSet set : {InstructionSet::scalar, InstructionSet::avx2,
                                   InstructionSet::neon, InstructionSet::avx512}) {
    if (!detail::can_run(set)) continue;
    INFO("instruction set " << to_string(set));
    experimental::use_instruction_set(set);
    check();
  }
}

void for_each_runner(const Shape& shape, const std::function<void(const Options&)>& check) {
  Options options;
  options.noise = kProblemNoise;
  for_each_instruction_set([&] { check(options); });
  if (shape.elements() < 65536) return;
  Eigen::ThreadPool pool(3);
  const Eigen::ThreadPoolDevice device(&pool, 3);
  INFO("on threads");
  for (const Executor& executor : {Executor(device), Executor(shuffled_parallel_for)}) {
    options.executor = executor;
    check(options);
  }
}

void for_each_problem(const Trials& trials, const std::function<Format(Dice&)>& format,
                      const std::function<void(Dice&, Problem&)>& check) {
  std::uint64_t first = 0;
  for (const char letter : Catch::getResultCapture().getCurrentTestName())
    first = first * 31 + letter;
  if (const char* offset = std::getenv("FAKEQUANT_SEED")) first += std::stoull(offset) << 20;
  for (int trial = 0; trial < trials.small + trials.large; ++trial) {
    Dice dice(first + trial);
    const Size size = trial < trials.small ? Size::small : Size::large;
    Problem problem = random_problem(dice, format(dice), size, trials.data);
    if (problem.scheme.rounding == Rounding::stochastic) problem.noise = noise_of(problem.shape());
    INFO("trial " << trial << ": " << problem.label());
    check(dice, problem);
  }
}

void check_against_reference(Dice& dice, Problem& problem) {
  const QParams q = qparams_of(problem);
  const std::vector<Outcome> outcomes = problem.outcomes();
  const Encoded want(outcomes);
  const Values want_dx = passed(outcomes, problem.dy.values());
  for_each_runner(problem.shape(), [&](const Options& options) {
    Buffer y = output_for(dice, problem);
    Buffer dx = output_for(dice, problem);
    std::vector<unsigned char> bits(SteMask::bytes_for(problem.shape().elements()));
    const SteMask mask(bits.data(), bits.size());
    const bool masked = dice.one_in(2);
    with_reals(problem.x, [&](auto x) {
      masked ? fake_quant(x, q, out(y), mask, options) : fake_quant(x, q, out(y), options);
      fake_quant_backward(in(problem.dy), x, q, overwrite(dx), options);
    });
    REQUIRE(same_forward(y, problem.scheme, want.y));
    REQUIRE(same_bits(values_of(dx), reference::narrow(dx.type(), want_dx)));
    if (masked) check_masked_backward(dice, problem, mask, want_dx, options);
    check_codes(dice, problem, q, want, options);
  });
}

void check_dynamic_against_reference(Dice& dice, Problem& problem) {
  const Scheme& scheme = problem.scheme;
  INFO(to_string(scheme));
  problem.params = reference::fit(
      scheme, reference::extremes(scheme.granularity, problem.shape(), problem.x.values()));
  const std::vector<Outcome> outcomes = problem.outcomes();
  const Values want_y = column(outcomes, &Outcome::y);
  const Values want_dx = passed(outcomes, problem.dy.values());
  const Buffer grid =
      dense_buffer(Type::float32, reference::grid(scheme.granularity, problem.shape()));
  for_each_runner(problem.shape(), [&](Options options) {
    options.ste = Ste::clipped;
    Buffer y = output_for(dice, problem);
    Buffer dx = output_for(dice, problem);
    Buffer scale = random_buffer(dice, dice.pick({Type::float32, Type::float64}), grid);
    Buffer zero_point = random_buffer(dice, dice.pick({Type::float32, Type::int64}), grid);
    Floats tensor_scale(1);
    std::vector<unsigned char> bits(SteMask::bytes_for(problem.shape().elements()));
    const DynamicBuffers buffers{out(scale), out(zero_point), tensor_scale,
                                 SteMask(bits.data(), bits.size())};
    QParams q;
    with_reals(problem.x, [&](auto x) {
      q = dynamic_qparams(x, scheme, options);
      dynamic_fake_quant(x, scheme, out(y), buffers, options);
      dynamic_fake_quant_backward(in(problem.dy), x, scheme, overwrite(dx), options);
    });
    REQUIRE(same_params(q, problem.params));
    REQUIRE(same_bits(values_of(scale), column(problem.params, &Group::scale)));
    REQUIRE(same_values(values_of(zero_point), column(problem.params, &Group::zero_point)));
    REQUIRE(tensor_scale[0] == q.tensor_scale());
    REQUIRE(same_forward(y, scheme, want_y));
    REQUIRE(same_bits(values_of(dx), reference::narrow(dx.type(), want_dx)));
    check_masked_backward(dice, problem, buffers.mask, want_dx, options);
  });
}

}  // namespace fakequant::test
