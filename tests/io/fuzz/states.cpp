// A libFuzzer target for load_state. The input is a list of edits to a good state. A refusal must
// change nothing, and an object that accepts must go on training.
#include <fuzzer/FuzzedDataProvider.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <iterator>
#include <stdexcept>
#include <variant>
#include <vector>

#include "fakequant/io/checkpoint.hpp"
#include "io/trainees.hpp"

namespace {

namespace fq = fakequant;

template <class Map>
auto& pick(Map& map, FuzzedDataProvider& input) {
  return std::next(map.begin(), input.ConsumeIntegralInRange<int>(0, map.size() - 1))->second;
}

template <class T>
void edit(std::vector<T>& values, FuzzedDataProvider& input) {
  const auto action = input.ConsumeIntegralInRange(0, 3);
  if (action == 0 || values.empty()) return values.resize(input.ConsumeIntegralInRange(0, 64));
  T& value = values[input.ConsumeIntegralInRange<std::size_t>(0, values.size() - 1)];
  if (action == 1) {
    value = input.ConsumeIntegral<std::int8_t>();
  } else {
    input.ConsumeData(&value, sizeof value);
  }
}

void load_and_train(const fq::test::Trainee& trainee, const fq::State& state) {
  using fq::detail::state_checksum;
  const fq::State before = trainee.state();
  try {
    trainee.load_state(state);
  } catch (const std::invalid_argument&) {
    if (state_checksum(trainee.state()) != state_checksum(before)) std::abort();
    return;
  }
  trainee.load_state(trainee.state());
  try {
    fq::test::train(trainee, 3, 6);
  } catch (const std::logic_error&) {
    // The edits may have made a good state for other tensors, or one with no noise.
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzedDataProvider input(data, size);
  const fq::test::TraineeMaker& make = pick(fq::test::trainees(), input);
  const fq::test::Trainee source = make();
  fq::test::train(source, 0, input.ConsumeIntegralInRange(0, 3));
  const fq::test::Trainee target = input.ConsumeBool() ? source : make();
  fq::State state = source.state();
  for (int count = 0; count < 8 && input.remaining_bytes() > 0; ++count) {
    std::visit([&](auto& values) { edit(values, input); }, pick(state, input));
  }
  load_and_train(target, state);
  return 0;
}
