// What takes a real GPU's speed or driver. These tests run only when "[gpu]" is asked for.
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory_resource>
#include <vector>

#include "cuda/trial.hpp"

namespace fakequant::test::on_device {
namespace {

TEST_CASE("a tensor of over 2^31 elements gives the CPU's bits", "[.][gpu]") {
  using Half = Eigen::bfloat16;
  constexpr std::int64_t kRow = 4096;
  constexpr std::int64_t kRows = (std::int64_t{1} << 31) / kRow + 3;
  std::pmr::vector<Half> x(kRows * kRow);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = Half(static_cast<float>(i % 1021) - 400);
  std::pmr::vector<Half> got(x.size());
  std::vector<Half> want(x.size());
  const auto whole = [](auto& values) { return view(values.data(), {kRows, kRow}); };
  Options options;
  options.noise = kProblemNoise;
  for (const char* words : {"uint4 group:16 stochastic", "int8 column"}) {
    INFO(words);
    cuda::dynamic_fake_quant(Session().queue(), whole(x), parse_scheme(words), whole(got), options);
    dynamic_fake_quant(whole(x), parse_scheme(words), whole(want), options);
    CHECK(std::memcmp(got.data(), want.data(), x.size() * sizeof(Half)) == 0);
  }
}

#if defined(FAKEQUANT_TEST_ON_GPU)
TEST_CASE("a CUDA graph replays each kind of fit on new values, with new noise", "[.][gpu]") {
  Dice dice(1);
  cudaStream_t handle = nullptr;
  REQUIRE(cudaStreamCreate(&handle) == cudaSuccess);
  std::pmr::vector<char> workspace(cuda::workspace_bytes);
  const cuda::Stream stream(handle, workspace.data(), workspace.size());
  for (const char* words : {"int4 group:32 stochastic", "nvfp4 stochastic", "gguf:iq4_xs"}) {
    INFO(words);
    const Scheme scheme = parse_scheme(words);
    Buffer x = dense_buffer(Type::float32, {4, 256});
    Buffer seed = dense_buffer(Type::int64, {1});
    Pair y{x};
    Options options;
    options.noise = kProblemNoise;
    options.seed_offset = static_cast<const std::uint64_t*>(seed.data());
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    REQUIRE(cudaStreamBeginCapture(handle, cudaStreamCaptureModeGlobal) == cudaSuccess);
    cuda::dynamic_fake_quant(stream, view_as<float>(x), scheme, out(y.got), options);
    REQUIRE(cudaStreamEndCapture(handle, &graph) == cudaSuccess);
    REQUIRE(cudaGraphInstantiate(&replay, graph, 0) == cudaSuccess);
    for (const double step : {1, 2}) {
      x.assign(make_trial(dice, scheme, x, true).x.values());
      seed.assign({step});
      REQUIRE(cudaGraphLaunch(replay, handle) == cudaSuccess);
      REQUIRE(cudaStreamSynchronize(handle) == cudaSuccess);
      dynamic_fake_quant(view_as<float>(x), scheme, out(y.want), options);
      CHECK(y.same());
    }
    cudaGraphExecDestroy(replay);
    cudaGraphDestroy(graph);
  }
  cudaStreamDestroy(handle);
}
#endif

}  // namespace
}  // namespace fakequant::test::on_device
