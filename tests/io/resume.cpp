// Training that goes on from a checkpoint file, for every observer and quantizer.
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "fakequant/io/checkpoint.hpp"
#include "io/scratch.hpp"
#include "io/trainees.hpp"
#include "support/catch.hpp"

namespace {

namespace fq = fakequant;
using fq::io::load_checkpoint;
using fq::io::save_checkpoint;
using fq::test::Scratch;
using fq::test::Trace;
using fq::test::train;
using fq::test::Trainee;
using fq::test::trainees;

constexpr int kLastStep = 10;

bool same_trace(const Trace& a, const Trace& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

Trainee trained(const fq::test::TraineeMaker& make, int steps) {
  Trainee trainee = make();
  train(trainee, 0, steps);
  return trainee;
}

void check_refuses(const Trainee& trainee, const fq::State& state) {
  const fq::State before = trainee.state();
  CHECK_THROWS_AS(trainee.load_state(state), std::invalid_argument);
  CHECK(trainee.state() == before);
}

}  // namespace

TEST_CASE("training resumed from a checkpoint file continues bit for bit") {
  const Scratch scratch;
  for (const auto& [name, make] : trainees()) {
    for (const int saved_at : {0, 3, 6}) {
      INFO(name << ", saved after " << saved_at << " steps");
      const Trainee original = trained(make, saved_at);
      save_checkpoint(scratch.path("c"), original.state());
      const Trace expected = train(original, saved_at, kLastStep);

      const Trainee fresh = make();
      if (saved_at > 0) CHECK(fresh.state() != load_checkpoint(scratch.path("c")));
      fresh.load_state(load_checkpoint(scratch.path("c")));
      CHECK(same_trace(train(fresh, saved_at, kLastStep), expected));
      CHECK(fresh.state() == original.state());
      if (saved_at == 0) continue;

      original.load_state(load_checkpoint(scratch.path("c")));
      CHECK(same_trace(train(original, saved_at, kLastStep), expected));
    }
  }
}

TEST_CASE("a checkpoint holds the quantizers of a large model", "[slow]") {
  constexpr int kLayers = 8000;
  const auto name = [](int layer) {
    return "model.decoder.layers." + std::to_string(layer) + ".self_attention.weight_quantizer";
  };
  fq::State model;
  for (int layer = 0; layer < kLayers; ++layer) {
    fq::FakeQuantize<> quantizer = fq::weight_fake_quantize();
    fq::NdArray<float> weight({1, 1});
    weight.data()[0] = static_cast<float>(layer);
    quantizer.forward(weight);
    fq::insert_state(model, name(layer), quantizer.state());
  }
  const Scratch scratch;
  save_checkpoint(scratch.path("c"), model);
  CHECK(std::filesystem::file_size(scratch.path("c")) > 16 << 20);

  const fq::State loaded = load_checkpoint(scratch.path("c"));
  int restored = 0;
  for (int layer = 0; layer < kLayers; ++layer) {
    fq::FakeQuantize<> quantizer = fq::weight_fake_quantize();
    quantizer.load_state(fq::extract_state(loaded, name(layer)));
    restored += quantizer.observer().upper()[0] == layer ? 1 : 0;
  }
  CHECK(restored == kLayers);
}

TEST_CASE("the state of any other object is refused, and changes nothing") {
  for (const auto& [name, make] : trainees()) {
    const Trainee trainee = trained(make, 2);
    for (const auto& [other_name, make_other] : trainees()) {
      INFO(other_name << " into " << name);
      if (other_name != name) check_refuses(trainee, make_other().state());
    }
  }
}

TEST_CASE("a state with any array missing, longer or retyped is refused, and changes nothing") {
  for (const auto& [name, make] : trainees()) {
    const Trainee trainee = trained(make, 2);
    const fq::State good = trained(make, 5).state();
    for (const auto& [key, array] : good) {
      INFO(name << ": " << key);
      fq::State bad = good;
      std::visit([](auto& values) { values.push_back(2); }, bad[key]);
      check_refuses(trainee, bad);
      bad[key] = array.index() == 0 ? fq::StateArray(std::vector<double>()) : std::vector<float>();
      check_refuses(trainee, bad);
      bad.erase(key);
      check_refuses(trainee, bad);
    }
  }
}

TEST_CASE("a fresh quantizer adopts a checkpoint's channels, and one of another size refuses") {
  const Scratch scratch;
  fq::FakeQuantize<> six = fq::weight_fake_quantize();
  six.forward(fq::NdArray<float>({6, 2}));
  save_checkpoint(scratch.path("c"), six.state());

  fq::FakeQuantize<> fresh = fq::weight_fake_quantize();
  fresh.load_state(load_checkpoint(scratch.path("c")));
  CHECK(fresh.qparams().scale().size() == 6);

  fq::FakeQuantize<> four = fq::weight_fake_quantize();
  four.forward(fq::NdArray<float>({4, 2}));
  const fq::State before = four.state();
  CHECK_THROWS_WITH(four.load_state(load_checkpoint(scratch.path("c"))),
                    ContainsSubstring("4x1 groups, which cannot become 6x1"));
  CHECK(four.state() == before);
}

// The file holds each trainee after three steps. It is never written again.
TEST_CASE("a checkpoint of format version 1 still resumes") {
  const fq::State whole = load_checkpoint(FAKEQUANT_TEST_DIR "/io/data/version1.safetensors");
  std::size_t arrays = 0;
  for (const auto& [name, make] : trainees()) {
    const fq::State saved = fq::extract_state(whole, name);
    if (saved.empty()) continue;
    INFO(name);
    arrays += saved.size();
    const Trainee resumed = make();
    resumed.load_state(saved);
    // A later release may add up gradients in another order.
    CHECK_THAT(train(resumed, 3, kLastStep),
               Catch::Matchers::Approx(train(trained(make, 3), 3, kLastStep)).margin(1e-5));
  }
  CHECK(arrays == whole.size());
}
