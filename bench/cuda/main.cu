// Times the CUDA ops. Each row gives its bandwidth as a share of a device-to-device copy's.
#include <benchmark/benchmark.h>

#include <cstdint>
#include <cstdio>
#include <fakequant/cuda.cuh>
#include <functional>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace fq = fakequant;
namespace gpu = fakequant::experimental::cuda;

namespace {

constexpr std::int64_t kSide = 8192;  // far beyond any GPU's cache
constexpr int kRepeats = 20;

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

template <class E>
std::shared_ptr<E> to_device(const std::vector<E>& values) {
  E* data = nullptr;
  check(cudaMalloc(&data, values.size() * sizeof(E)));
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
  cudaEvent_t start, stop;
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
void run_rows(const std::string& type, const gpu::Stream& stream) {
  const std::vector<E> values = normals<E>();
  const std::shared_ptr<E> tensors[] = {to_device(values), to_device(values), to_device(values)};
  const std::vector<float> steps(kSide * kSide / 32, 0.25F);
  const std::shared_ptr<float> arrays[] = {to_device(steps), to_device(steps), to_device(steps)};
  const auto x = fq::view(tensors[0].get(), {kSide, kSide});
  const auto dy = fq::view(tensors[1].get(), {kSide, kSide});
  const auto y = fq::view(tensors[2].get(), {kSide, kSide});
  const auto copy = [&] {
    check(cudaMemcpyAsync(y.data(), x.data(), values.size() * sizeof(E), cudaMemcpyDeviceToDevice));
  };

  for (const fq::Granularity& granularity :
       {fq::per_tensor(), fq::per_channel(0), fq::per_channel(1), fq::per_group(-1, 32)}) {
    const std::string tail = "/" + to_string(granularity) + "/" + type;
    const fq::Shape grid = fq::grid_shape(granularity, x.shape());
    const fq::QParamsView q{fq::symmetric(fq::qint4, granularity), fq::view(arrays[0].get(), grid)};
    const auto first = fq::view(arrays[1].get(), grid);
    const auto second = fq::view(arrays[2].get(), grid);
    add_row("forward" + tail, 2, copy, [=] { gpu::fake_quant(stream, x, q, y); });
    add_row("ste_backward" + tail, 3, copy, [=] { gpu::fake_quant_backward(stream, dy, x, q, y); });
    add_row("lsq_backward" + tail, 3, copy, [=] {
      gpu::lsq_backward(stream, dy, x, {q.scheme, q.scale}, {y, first});
    });
    add_row("min_max" + tail, 1, copy,
            [=] { gpu::min_max(stream, x, granularity, first, second); });
    add_row("dynamic" + tail, 2, copy, [=] { gpu::dynamic_fake_quant(stream, x, q.scheme, y); });
  }
  add_row("dynamic/mxfp4/" + type, 2, copy,
          [&] { gpu::dynamic_fake_quant(stream, x, fq::mxfp4(), y); });
  benchmark::RunSpecifiedBenchmarks();
  benchmark::ClearRegisteredBenchmarks();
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
  run_rows<float>("float", stream);
  run_rows<Eigen::bfloat16>("bfloat16", stream);
}
