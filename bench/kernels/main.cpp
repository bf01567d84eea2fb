// Every kernel, through the public API, as a multiple of the time of a memcpy ("x_copy").
#define EIGEN_USE_THREADS

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "kernels.hpp"

namespace bench {
namespace {

template <class T>
void add_beside_copy(const std::string& name, const fq::Shape& shape, const fq::Shape& strides,
                     const Kernel<T>& kernel) {
  add(name, shape.elements(), [=](benchmark::State& state) {
    Step<T> step(shape, strides);
    time_beside(
        state, kernel(step), "x_copy", [&] { step.copy(); }, shape.elements());
  });
}

fq::Scheme rounded(fq::Scheme scheme, fq::Rounding rounding) {
  scheme.rounding = rounding;
  return scheme;
}

std::vector<std::pair<std::string, Kernel<float>>> float_kernels() {
  const fq::Scheme tensor = fq::affine(fq::quint8);
  const fq::Scheme leading = fq::affine(fq::quint8, fq::per_channel(0));
  const fq::Scheme innermost = fq::affine(fq::quint8, fq::per_channel(1));
  const auto int4 = [](const fq::Granularity& granularity) {
    return fq::symmetric(fq::qint4, granularity);
  };
  const fq::Granularity group = fq::per_group(-1, 32);
  fq::Scheme pytorch = tensor;
  pytorch.convention = fq::Convention::pytorch;

  std::vector<std::pair<std::string, Kernel<float>>> kernels;
  for (const fq::Rounding mode : {fq::Rounding::half_even, fq::Rounding::half_away,
                                  fq::Rounding::half_up, fq::Rounding::floor, fq::Rounding::ceil,
                                  fq::Rounding::toward_zero, fq::Rounding::stochastic}) {
    kernels.emplace_back("forward/" + to_string(mode), forward(rounded(tensor, mode)));
  }
  kernels.insert(kernels.end(),
                 {
                     {"forward/pytorch", forward(pytorch)},
                     {"forward/leading_channel", forward(leading)},
                     {"forward/inner_channel", forward(innermost)},
                     {"forward/group32", forward(int4(group))},
                     {"forward/fp8", forward(fq::symmetric(fq::float8_e4m3fn))},
                     {"forward/nf4", forward(fq::symmetric(fq::nf4, fq::per_group(-1, 64)))},
                     {"dynamic/int4_group32", dynamic(int4(group))},
                     {"dynamic/mxfp4", dynamic(fq::mxfp4())},
                     {"dynamic/nvfp4", dynamic(fq::nvfp4())},
                     {"dynamic/token", dynamic(fq::affine(fq::quint8, fq::per_token()))},
                     {"moving_average", moving_average(tensor)},
                     {"ste", ste(tensor)},
                     {"ste/mask", ste_with_mask(tensor)},
                     {"lsq/tensor", lsq(int4(fq::per_tensor()))},
                     {"lsq/leading_channel", lsq(int4(fq::per_channel(0)))},
                     {"lsq/inner_channel", lsq(int4(fq::per_channel(1)))},
                     {"lsq/group32", lsq(int4(group))},
                     {"dsq", learned<fq::DsqQuantizer>(fq::affine(fq::quint4))},
                     {"tqt", learned<fq::TqtQuantizer>(int4(fq::per_tensor()))},
                     {"pact", learned<fq::PactQuantizer>(fq::affine(fq::quint4))},
                     {"min_max/tensor", observe(fq::MinMaxObserver(tensor))},
                     {"min_max/leading_channel", observe(fq::MinMaxObserver(leading))},
                     {"min_max/inner_channel", observe(fq::MinMaxObserver(innermost))},
                     {"histogram", observe(fq::HistogramObserver(tensor))},
                     {"quantize", quantize(tensor)},
                     {"dequantize", dequantize(tensor)},
                 });
  return kernels;
}

void add_sizes() {
  for (const auto& [size, side] : {std::pair{"4MiB/", 1024}, std::pair{"64MiB/", 4096}}) {
    const fq::Shape shape{side, side};
    for (const auto& [name, kernel] : float_kernels())
      add_beside_copy(size + name, shape, dense(shape), kernel);
  }
  const fq::Shape channels{64, 16384};
  add_beside_copy("4MiB/histogram/64_channels", channels, dense(channels),
                  observe(fq::HistogramObserver(fq::affine(fq::quint8, fq::per_channel(0)))));
  const fq::Shape huge{40960, 4096};
  add_beside_copy("640MiB/forward", huge, dense(huge), forward(fq::affine(fq::quint8)));
  add_beside_copy("640MiB/lsq/group32", huge, dense(huge),
                  lsq(fq::symmetric(fq::qint4, fq::per_group(-1, 32))));
}

/// Beside float's per-tensor forward on as many elements ("x_float").
template <class T>
void add_beside_float(const std::string& name, const fq::Shape& shape, const fq::Shape& strides,
                      const fq::Scheme& scheme) {
  add(name, shape.elements(), [=](benchmark::State& state) {
    Step<T> step(shape, strides);
    Step<float> plain(shape, dense(shape));
    time_beside(state, forward<T>(scheme)(step), "x_float", forward(fq::affine(fq::quint8))(plain),
                shape.elements());
  });
}

void add_types_and_shapes() {
  for (const auto& [size, side] : {std::pair{"/1M", 1024}, std::pair{"/16M", 4096}}) {
    const fq::Shape shape{side, side};
    const fq::Scheme scheme = fq::affine(fq::quint8);
    add_beside_float<Eigen::half>(std::string("type/half") + size, shape, dense(shape), scheme);
    add_beside_float<Eigen::bfloat16>(std::string("type/bfloat16") + size, shape, dense(shape),
                                      scheme);
    add_beside_float<double>(std::string("type/double") + size, shape, dense(shape), scheme);
  }
  const auto channel = [](int axis) { return fq::affine(fq::quint8, fq::per_channel(axis)); };
  const auto add_dense = [&](const std::string& name, const fq::Shape& shape, int axis) {
    add_beside_float<float>("shape/" + name + "_" + to_string(shape), shape, dense(shape),
                            channel(axis));
  };
  add_dense("weight", {512, 512, 3, 3}, 0);
  add_dense("weight", {960, 1, 3, 3}, 0);
  add_dense("weight", {1000, 1000}, 0);
  add_dense("nchw", {8, 3, 224, 224}, 1);
  add_dense("nchw", {8, 64, 56, 56}, 1);
  add_dense("nhwc", {8, 224, 224, 3}, 3);
  add_dense("nhwc", {8, 56, 56, 64}, 3);
  add_beside_float<float>("shape/col_major_rows", {1024, 1024}, {1, 1024}, channel(0));
  add_beside_float<float>("shape/col_major_group32", {1024, 1024}, {1, 1024},
                          fq::symmetric(fq::qint4, fq::per_group(-1, 32)));
}

/// A call on 64 elements, beside the loop that one would write by hand ("x_loop").
void add_small_call() {
  add("small_call/64", 64, [](benchmark::State& state) {
    Step<float> step({64}, {1});
    float scale = 0.02F;
    benchmark::DoNotOptimize(scale);
    const Work loop = [&] {
      for (std::size_t i = 0; i < step.x_values.size(); ++i) {
        step.y_values[i] =
            (std::clamp(std::rint(step.x_values[i] / scale) + 128, 0.0F, 255.0F) - 128) * scale;
      }
    };
    time_beside(state, forward(fq::affine(fq::quint8), {})(step), "x_loop", loop, 64);
  });
}

/// Beside a copy that the same two threads share.
void add_two_threads() {
  for (const auto& [size, side] : {std::pair{"4MiB", 1024}, std::pair{"64MiB", 4096}}) {
    const fq::Shape shape{side, side};
    add(std::string("two_threads/") + size, shape.elements(), [=](benchmark::State& state) {
      Eigen::ThreadPool pool(2);
      const Eigen::ThreadPoolDevice device(&pool, 2);
      fq::Options options;
      options.executor = device;
      Step<float> step(shape, dense(shape));
      const auto copy_halves = [&](std::int64_t begin, std::int64_t end) {
        const std::int64_t half = shape.elements() / 2;
        std::copy(step.x_values.data() + begin * half, step.x_values.data() + end * half,
                  step.y_values.data() + begin * half);
      };
      time_beside(
          state, forward(fq::affine(fq::quint8), options)(step), "x_copy",
          [&] { options.executor.run(2, fq::Task(copy_halves)); }, shape.elements());
    });
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::AddCustomContext("instruction_set", to_string(fakequant::instruction_set()));
  bench::add_sizes();
  bench::add_types_and_shapes();
  bench::add_small_call();
  bench::add_two_threads();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
