// A steady step into the caller's buffers allocates nothing, and a thread keeps little.
#include <thread>

#include <fakequant/model.hpp>
#include "quantizers/heap.hpp"
#include "support/harness.hpp"

namespace fakequant::test {
namespace {

std::int64_t allocations_of(const std::function<void()>& step) {
  const std::int64_t before = heap::allocations;
  step();
  return heap::allocations - before;
}

template <class Quantizer>
void train_once(Quantizer& quantizer, const View<float>& x, const View<float>& y, Context& context,
                const Options& options) {
  quantizer.forward(x, y, context, options);
  quantizer.replay(x, context, y, options);
  quantizer.backward(y, x, context, y, options);
}

TEST_CASE("a steady step allocates nothing") {
  const Granularity granularity = GENERATE(per_tensor(), per_channel(1), per_group(-1, 32));
  Scheme scheme = affine(quint4, granularity);
  scheme.rounding = GENERATE(Rounding::half_even, Rounding::stochastic);
  INFO(to_string(scheme));
  const Shape shape{280, 250};
  Floats memory = Dice(14).normals(140'000);
  const View<float> x = view(memory.data(), shape, {1, 280});
  const View<float> y = view(memory.data() + 70'000, shape);
  NdArray<Eigen::bfloat16> narrow(shape);
  NdArray<std::uint8_t> codes(shape);
  Floats scale(grid_shape(granularity, shape).elements(), 1);
  Floats gradient(scale.size());
  std::vector<std::int32_t> zero_point(scale.size());
  std::vector<unsigned char> bits(SteMask::bytes_for(shape.elements()));
  const SteMask mask(bits.data(), bits.size());
  const Scheme codebook = symmetric(nf4, granularity);

  Options options;
  options.noise = Noise{};
  options.executor = [](std::int64_t count, Task task) { task(0, count); };
  FakeQuantize observed(scheme);
  LsqQuantizer by_lsq(scheme);
  DsqQuantizer by_dsq(scheme);
  observed.set_noise({0, 1});
  by_lsq.set_noise({0, 2});
  by_dsq.set_noise({0, 3});
  Context context;

  const std::function<void()> step = [&] {
    dynamic_fake_quant(x, scheme, narrow, {scale, zero_point}, options);
    dynamic_fake_quant(x, codebook, y, options);
    const QParamsView q{scheme, scale, zero_point};
    fake_quant(x, q, y, mask, options);
    fake_quant_backward(narrow, mask, add_to(y), options);
    quantize(x, q, codes, options);
    dequantize(codes, q, y, options);
    pact_backward(narrow, x, {scheme, {}, scale}, {y, {}, gradient}, options);
    tqt_backward(narrow, x, {scheme, scale}, {y, gradient}, options);
    train_once(observed, x, y, context, options);
    train_once(by_lsq, x, y, context, options);
    train_once(by_dsq, x, y, context, options);
  };
  CHECK(allocations_of(step) > 0);
  CHECK(allocations_of(step) == 0);
}

TEST_CASE("a search, and LSQ on nested scales, allocate nothing in a steady step") {
  const Scheme scheme = parse_scheme("gguf:q4_k");
  const NdArray<float> x({2, 512}, Dice(16).normals(1024));
  NdArray<float> y(x.shape());
  LsqQuantizer learned(scheme);
  Context context;
  const std::function<void()> step = [&] {
    dynamic_fake_quant(x, scheme, y);
    learned.forward(x, y, context);
    learned.backward(x, x, context, y);
  };
  for (int filling = 0; filling < 3; ++filling) step();
  CHECK(allocations_of(step) == 0);
}

TEST_CASE("the steps of a full window and of a histogram allocate nothing") {
  const Scheme rows = affine(quint4, per_channel(0));
  NdArray<float> x({4, 50}, Dice(15).normals(200));
  FakeQuantize windowed(SlidingWindowObserver(rows, 3));
  FakeQuantize counted(HistogramObserver(rows, Percentile(), 16));
  const std::function<void()> step = [&] {
    windowed.forward(x, x);
    counted.forward(x, x);
  };
  for (int filling = 0; filling < 3; ++filling) step();
  for (int steady = 0; steady < 5; ++steady) CHECK(allocations_of(step) == 0);
}

/// What a new thread still holds after `work`.
std::int64_t bytes_kept_by(const std::function<void()>& work) {
  std::int64_t kept = 0;
  std::thread([&] {
    const std::int64_t before = heap::live_bytes;
    work();
    kept = heap::live_bytes - before;
  }).join();
  return kept;
}

TEST_CASE("a thread does not keep the scratch memory of many bins or many elements") {
  constexpr std::int64_t kMiB = 1 << 20;
  CHECK(bytes_kept_by([] {
          HistogramObserver observer(symmetric(qint8, per_channel(0)), Mse(), 1 << 16);
          observer.accumulate(Floats(20, 1));
        }) < kMiB);
  CHECK(bytes_kept_by([] {
          std::vector<double> y(600'000);
          FloatFunctional<> functional(activation_fake_quantize());
          Context context;
          functional.cat({y}, 0, y, context);
        }) < kMiB);
}

TEST_CASE("a steady step of the integer layers allocates nothing") {
  const IntegerRuntime runtime(Requantization::double_rounding, Addition::double_rounding,
                               Averaging::raw_codes);
  const Shape shape{8, 8};
  NdArray<float> x(shape, Dice(3).normals(64));
  NdArray<float> weight(shape, Dice(4).normals(64));
  NdArray<float> levels(shape);
  NdArray<float> y(shape);
  Floats bias(8, 1e9F);  // which widens every scale
  Floats means(8);
  FakeQuantize quantizer = activation_fake_quantize();
  FakeQuantize weights = weight_fake_quantize();
  IntegerProduct product("a name too long for a short string", runtime, LayerKind::dense);
  IntegerElementwise add("add", runtime, LayerKind::add);
  IntegerAverage pool("pool", runtime, LayerKind::average_pool, {{1, 8}});
  Context input;
  quantizer.forward(x, x, input);
  const auto step = [&] {
    product.levels(x, input, weights, weight, bias, y, levels);
    product.forward(quantizer, levels, 0, y);
    product.backward(quantizer, x, y, means);
    product.levels_backward(y, levels, weights, weight, y, levels);
    add.forward(quantizer, x, input, x, input, y);
    add.backward(quantizer, y, x, x, y, levels);
    pool.forward(x, input, means);
    pool.backward(means, y);
  };
  CHECK(allocations_of(step) > 0);
  step();
  CHECK(allocations_of(step) == 0);
}

}  // namespace
}  // namespace fakequant::test
