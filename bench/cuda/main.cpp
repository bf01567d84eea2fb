// Times the CUDA ops. Each row gives its bandwidth as a share of a device-to-device copy's.
#include <benchmark/benchmark.h>

#include <cstdint>
#include <cstdio>
#include <fakequant/cuda.cuh>
#include <fakequant/scheme/parse.hpp>
#include <functional>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace fq = fakequant;
namespace gpu = fakequant::cuda;

namespace {

constexpr std::int64_t kSide = 8192;  // far beyond any GPU's cache
constexpr int kRepeats = 20;

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

template <class E>
std::shared_ptr<E> to_device(const std::vector<E>& values) {
  E* data = nullptr;
  check(cudaMalloc(reinterpret_cast<void**>(&data), values.size() * sizeof(E)));
  std::shared_ptr<E> owner(data, [](E* memory) { cudaFree(memory); });
  check(cudaMemcpy(data, values.data(), values.size() * sizeof(E), cudaMemcpyHostToDevice));
  return owner;
}

template <class E>
std::vector<E> normals() {
  std::mt19937 engine(1);
  std::normal_distribution<float> normal;
  std::vector<E> values(kSide * kSide);
  for (E& value : values) value = E(normal(engine));
  return values;
}

double seconds_of(const std::function<void()>& call) {
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  check(cudaEventCreate(&start));
  check(cudaEventCreate(&stop));
  call();
  check(cudaEventRecord(start));
  for (int i = 0; i < kRepeats; ++i) call();
  check(cudaEventRecord(stop));
  check(cudaEventSynchronize(stop));
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start, stop));
  check(cudaEventDestroy(start));
  check(cudaEventDestroy(stop));
  return milliseconds * 1e-3 / kRepeats;
}

/// `tensors` is how many the op has to read or write; a copy has two.
void add_row(const std::string& name, int tensors, const std::function<void()>& copy,
             const std::function<void()>& call) {
  const auto measure = [=](benchmark::State& state) {
    double ours = 0;
    double copies = 0;
    while (state.KeepRunning()) {
      copies += seconds_of(copy);
      const double seconds = seconds_of(call);
      ours += seconds;
      state.SetIterationTime(seconds);
    }
    state.counters["of_copy"] = copies / ours * tensors / 2;
  };
  benchmark::RegisterBenchmark(name.c_str(), measure)
      ->UseManualTime()
      ->Iterations(5)
      ->Unit(benchmark::kMicrosecond);
}

template <class E>
struct Tensor {
  std::shared_ptr<E> memory;

  fq::View<E> operator()(const fq::Shape& shape = {kSide, kSide}) const {
    return fq::view(memory.get(), shape);
  }
};

template <class E>
void add_rows(const std::string& type, const gpu::Stream& stream) {
  const std::vector<E> values = normals<E>();
  const Tensor<E> x{to_device(values)};
  const Tensor<E> dy{to_device(values)};
  const Tensor<E> y{to_device(values)};
  const std::vector<float> steps(kSide * kSide / 32, 0.25F);
  const Tensor<float> scale{to_device(steps)};
  const Tensor<float> first{to_device(steps)};
  const Tensor<float> second{to_device(steps)};
  const auto add = [&](const std::string& op, const char* words, int tensors,
                       const std::function<void()>& call) {
    const auto copy = [=] {
      check(cudaMemcpyAsync(y().data(), x().data(), kSide * kSide * sizeof(E),
                            cudaMemcpyDeviceToDevice));
    };
    add_row(op + "/" + words + "/" + type, tensors, copy, call);
  };

  for (const char* words : {"int4 tensor", "int4 channel", "int4 column", "int4 group:32"}) {
    const fq::Scheme scheme = fq::parse_scheme(words);
    const fq::Shape grid = fq::grid_shape(scheme.granularity, x().shape());
    add("forward", words, 2, [=] { gpu::fake_quant(stream, x(), {scheme, scale(grid)}, y()); });
    add("ste_backward", words, 3, [=] {
      gpu::fake_quant_backward(stream, dy(), x(), {scheme, scale(grid)}, y());
    });
    add("lsq_backward", words, 3, [=] {
      gpu::lsq_backward(stream, dy(), x(), {scheme, scale(grid)}, {y(), first(grid)});
    });
    add("min_max", words, 1,
        [=] { gpu::min_max(stream, x(), scheme.granularity, first(grid), second(grid)); });
  }
  for (const char* words :
       {"int4 tensor", "int4 channel", "int4 column", "int4 group:32", "int4 group:32 half_away",
        "int4 group:32 stochastic", "gguf:q4_0", "gguf:q4_1", "gguf:q4_k", "e4m3fn token",
        "e4m3fn block:128x128", "mxfp4", "nvfp4 tensor_scale 0.002", "nvfp4", "nf4 group:64"}) {
    const fq::Scheme scheme = fq::parse_scheme(words);
    add("dynamic", words, 2, [=] { gpu::dynamic_fake_quant(stream, x(), scheme, y()); });
  }
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) {
    std::puts("Skipped: there is no CUDA device.");
    return 0;
  }
  const auto workspace = to_device(std::vector<char>(gpu::workspace_bytes));
  const gpu::Stream stream(cudaStream_t{}, workspace.get(), gpu::workspace_bytes);
  add_rows<Eigen::bfloat16>("bfloat16", stream);
  add_rows<float>("float", stream);
  benchmark::RunSpecifiedBenchmarks();
  benchmark::ClearRegisteredBenchmarks();  // they hold device memory
}
