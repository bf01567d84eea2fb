// The list of cases. All of the library's code that is timed is compiled here, once.
#define EIGEN_USE_THREADS

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "../kernels.hpp"

namespace bench {
namespace {

using Cases = std::vector<Case>;

/// `baseline` readies, from the step, the work that `counter` compares the kernel with.
template <class T, class Baseline>
Case make_case(const std::string& name, const fq::Shape& shape, const fq::Shape& strides,
               const Kernel<T>& kernel, const char* counter, const Baseline& baseline) {
  const auto ready = [=](const Buffers& buffers) {
    const Step<T> step{buffers, shape, strides};
    Job job = kernel(step);
    job.baseline = [=] { return baseline(step); };
    return job;
  };
  return {name, counter, shape.elements(), shape.elements() * sizeof(T), Step<T>::fill, ready};
}

Case beside_copy(const std::string& name, const fq::Shape& shape, const fq::Shape& strides,
                 const Kernel<float>& kernel) {
  return make_case(name, shape, strides, kernel, "x_copy", [](const Step<float>& step) -> Work {
    return [step] { step.copy(0, step.shape.elements()); };
  });
}

/// Beside float's per-tensor forward on as many elements.
template <class T>
Case beside_float(const std::string& name, const fq::Shape& shape, const fq::Shape& strides,
                  const fq::Scheme& scheme) {
  const Case plain = beside_copy(name, shape, dense(shape), forward(fq::affine(fq::quint8)));
  return make_case(name, shape, strides, forward<T>(scheme), "x_float",
                   [plain](const Step<T>&) -> Work {
                     const auto tensors = std::make_shared<Tensors>(plain);
                     return [tensors, step = plain.ready(tensors->buffers()).step] { step(); };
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

std::vector<std::pair<std::string, fq::Shape>> sizes() {
  return {{"128KiB/", {128, 256}}, {"4MiB/", {1024, 1024}}, {"64MiB/", {4096, 4096}}};
}

void add_sizes(Cases& all) {
  for (const auto& [size, shape] : sizes()) {
    for (const auto& [name, kernel] : float_kernels())
      all.push_back(beside_copy(size + name, shape, dense(shape), kernel));
  }
  const fq::Shape channels{64, 16384};
  all.push_back(
      beside_copy("4MiB/histogram/64_channels", channels, dense(channels),
                  observe(fq::HistogramObserver(fq::affine(fq::quint8, fq::per_channel(0))))));
  const fq::Shape huge{40960, 4096};
  all.push_back(beside_copy("640MiB/forward", huge, dense(huge), forward(fq::affine(fq::quint8))));
  all.push_back(beside_copy("640MiB/lsq/group32", huge, dense(huge),
                            lsq(fq::symmetric(fq::qint4, fq::per_group(-1, 32)))));
}

/// bench/against_release also compiles this file with headers that have no such schemes.
void add_gguf([[maybe_unused]] Cases& all) {
#if __has_include(<fakequant/deploy/gguf.hpp>)
  const fq::Shape shape{1024, 1024};
  for (const std::string name : {"q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "tq2_0", "mxfp4", "iq4_nl",
                                 "iq4_xs", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"}) {
    const fq::Scheme scheme = fq::parse_scheme("gguf:" + name);
    all.push_back(beside_copy("4MiB/gguf/forward/" + name, shape, dense(shape), forward(scheme)));
    for (const auto& [size, each] : sizes())
      all.push_back(beside_copy(size + "gguf/dynamic/" + name, each, dense(each), dynamic(scheme)));
  }
#endif
}

#if __has_include(<fakequant/deploy/integer.hpp>)
/// From normal sums to codes, beside a copy of the sums.
template <class Sum, class Code>
Case requantize(const std::string& name, const fq::Shape& shape, int axis,
                fq::Requantization mode) {
  const Kernel<Sum> kernel = [=](const Step<Sum>& s) -> Job {
    std::vector<float> scales(static_cast<std::size_t>(axis < 0 ? 1 : shape[axis]));
    for (std::size_t i = 0; i < scales.size(); ++i)
      scales[i] = 0.01F / static_cast<float>(1 + i % 7);
    const fq::QParams weight(fq::symmetric(fq::qint8, fq::per_channel(0)), scales);
    const fq::QParams ends(fq::affine(sizeof(Code) == 1 ? fq::qint8 : fq::qint16), 0.05F, -3);
    const auto codes = fq::view(static_cast<Code*>(s.buffers.dx), shape);
    return {[=, sums = s.x(), by = fq::Requantizer(ends, weight, ends, mode)] {
      by.apply(sums, axis, codes);
    }};
  };
  Case timed = make_case(
      "4MiB/requantize/" + to_string(mode) + "/" + name, shape, dense(shape), kernel, "x_copy",
      [](const Step<Sum>& s) -> Work { return [s] { s.copy(0, s.shape.elements()); }; });
  timed.fill = [](const Buffers& buffers, std::int64_t elements) {
    std::mt19937 generator(1);
    std::normal_distribution<float> normal(0, 20000);
    std::generate_n(static_cast<Sum*>(buffers.x), elements,
                    [&] { return static_cast<Sum>(normal(generator)); });
  };
  return timed;
}

void add_requantizing(Cases& all) {
  for (int value = 0; value <= static_cast<int>(fq::Requantization::float32_with_zero_point);
       ++value) {
    const auto mode = static_cast<fq::Requantization>(value);
    all.push_back(requantize<std::int32_t, std::int8_t>("tensor", {1024, 1024}, -1, mode));
    all.push_back(requantize<std::int32_t, std::int8_t>("nhwc", {16, 32, 32, 64}, 3, mode));
    all.push_back(requantize<std::int32_t, std::int8_t>("nchw", {16, 64, 32, 32}, 1, mode));
    all.push_back(requantize<std::int32_t, std::int8_t>("nchw_7x7", {42, 512, 7, 7}, 1, mode));
    all.push_back(requantize<std::int64_t, std::int16_t>("nhwc_int64", {8, 32, 32, 64}, 3, mode));
  }
}
#else
void add_requantizing(Cases& /*all*/) {}
#endif

void add_methods([[maybe_unused]] Cases& all) {
#if __has_include(<fakequant/algorithms/search.hpp>)
  const fq::Shape shape{1024, 1024};
  const auto add = [&](const std::string& name, const Kernel<float>& kernel) {
    all.push_back(beside_copy("4MiB/" + name, shape, dense(shape), kernel));
  };
  // Q4_0 gets 19 candidates.
  for (const std::string name : {"gguf:q4_0", "gguf:q4_k", "gguf:iq4_nl", "nvfp4", "mxfp4"}) {
    add("search/" + name, [scheme = fq::parse_scheme(name)](const Step<float>& s) -> Job {
      std::vector<float> importance(s.dy().data(), s.dy().data() + s.shape[1]);
      for (float& value : importance) value *= value;
      return {[=] { fq::search_qparams(s.x(), scheme, {importance}); }};
    });
  }
  for (const std::int64_t size : {16, 32, 64, 128}) {
    std::vector<float> signs(static_cast<std::size_t>(size), 1);
    signs[3] = -1;
    const std::string name = std::to_string(size);
    add("hadamard/" + name, [=](const Step<float>& s) -> Job {
      return {[=] { fq::hadamard(s.x(), {size, signs}, s.y()); }};
    });
    add("hadamard/inverse_" + name, [=](const Step<float>& s) -> Job {
      return {[=] { fq::inverse_hadamard(s.x(), {size, signs}, s.y()); }};
    });
    add("hadamard/leading_axis_" + name, [=](const Step<float>& s) -> Job {
      return {[=] { fq::hadamard(s.x(), {size, signs, 0}, s.y()); }};
    });
  }
#endif
}

void add_types_and_shapes(Cases& all) {
  for (const auto& [size, side] : {std::pair{"/1M", 1024}, std::pair{"/16M", 4096}}) {
    const fq::Shape shape{side, side};
    const fq::Scheme scheme = fq::affine(fq::quint8);
    all.push_back(
        beside_float<Eigen::half>(std::string("type/half") + size, shape, dense(shape), scheme));
    all.push_back(beside_float<Eigen::bfloat16>(std::string("type/bfloat16") + size, shape,
                                                dense(shape), scheme));
    all.push_back(
        beside_float<double>(std::string("type/double") + size, shape, dense(shape), scheme));
  }
  const auto channel = [](int axis) { return fq::affine(fq::quint8, fq::per_channel(axis)); };
  const auto add_dense = [&](const std::string& name, const fq::Shape& shape, int axis) {
    all.push_back(beside_float<float>("shape/" + name + "_" + to_string(shape), shape, dense(shape),
                                      channel(axis)));
  };
  add_dense("weight", {512, 512, 3, 3}, 0);
  add_dense("weight", {960, 1, 3, 3}, 0);
  add_dense("weight", {1000, 1000}, 0);
  add_dense("nchw", {8, 3, 224, 224}, 1);
  add_dense("nchw", {8, 64, 56, 56}, 1);
  add_dense("nhwc", {8, 224, 224, 3}, 3);
  add_dense("nhwc", {8, 56, 56, 64}, 3);
  all.push_back(beside_float<float>("shape/col_major_rows", {1024, 1024}, {1, 1024}, channel(0)));
  all.push_back(beside_float<float>("shape/col_major_group32", {1024, 1024}, {1, 1024},
                                    fq::symmetric(fq::qint4, fq::per_group(-1, 32))));
}

/// A call on 64 elements, beside the loop that one would write by hand.
Case small_call() {
  const auto by_hand = [](const Step<float>& step) -> Work {
    return
        [x = step.x().data(), y = step.y().data(), count = step.shape.elements(), given = 0.02F] {
          const float scale = given;  // a store to y cannot change this copy
          for (std::int64_t i = 0; i < count; ++i) {
            y[i] = (std::clamp(std::rint(x[i] / scale) + 128, 0.0F, 255.0F) - 128) * scale;
          }
        };
  };
  return make_case("small_call/64", {64}, {1}, forward(fq::affine(fq::quint8), {}), "x_loop",
                   by_hand);
}

/// A forward and then a read of y, beside the same with a forward in parts too small to be
/// streamed.
Case forward_then_read(std::int64_t mebibytes) {
  const auto in_parts = [](const Step<float>& s, std::int64_t parts) -> Work {
    const fq::Scheme scheme = fq::affine(fq::quint8);
    return [=, q = fq::dynamic_qparams(s.x(), scheme), size = s.shape[0] / parts] {
      for (std::int64_t at = 0; at < s.shape[0]; at += size)
        fq::fake_quant(fq::view(s.x().data() + at, {size}), q, fq::view(s.y().data() + at, {size}));
      fq::dynamic_qparams(s.y(), scheme);
    };
  };
  return make_case<float>(
      "then_read/" + std::to_string(mebibytes) + "MiB", {mebibytes << 18}, {1},
      [=](const Step<float>& s) -> Job { return {in_parts(s, 1)}; }, "x_unstreamed",
      [=](const Step<float>& s) { return in_parts(s, mebibytes / 16); });
}

struct TwoThreads {
  Eigen::ThreadPool pool{2};
  Eigen::ThreadPoolDevice device{&pool, 2};
};

/// Beside a copy that the same two threads share.
Case two_threads(const std::string& name, const fq::Shape& shape) {
  const auto ready = [shape](const Buffers& buffers) {
    const auto threads = std::make_shared<TwoThreads>();
    fq::Options options;
    options.executor = threads->device;
    const Step<float> step{buffers, shape, dense(shape)};
    const auto copy_halves = [step, half = shape.elements() / 2](std::int64_t begin,
                                                                 std::int64_t end) {
      step.copy(begin * half, end * half);
    };
    Job job{[threads, run = forward(fq::affine(fq::quint8), options)(step).step] { run(); }};
    job.baseline = [threads, options, copy_halves]() -> Work {
      return [threads, options, copy_halves] { options.executor.run(2, fq::Task(copy_halves)); };
    };
    return job;
  };
  return {name, "x_copy", shape.elements(), shape.elements() * sizeof(float), Step<float>::fill,
          ready};
}

Cases list_cases() {
  Cases all;
  add_sizes(all);
  add_gguf(all);
  add_requantizing(all);
  add_methods(all);
  add_types_and_shapes(all);
  all.push_back(small_call());
  for (const int mebibytes : {32, 64, 256}) all.push_back(forward_then_read(mebibytes));
  all.push_back(two_threads("two_threads/4MiB", {1024, 1024}));
  all.push_back(two_threads("two_threads/64MiB", {4096, 4096}));
  return all;
}

}  // namespace

const std::vector<Case>& cases() {
  static const Cases all = list_cases();
  return all;
}

std::string instruction_set() { return to_string(fq::instruction_set()); }

}  // namespace bench
