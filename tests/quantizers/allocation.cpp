// A steady step into the caller's buffers allocates nothing.
#include <atomic>
#include <cstdlib>
#include <new>

#include "support/harness.hpp"

namespace {

std::atomic<std::int64_t> allocations{0};

}  // namespace

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(std::max<std::size_t>(bytes, 1));
}

void* operator new(std::size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}

FAKEQUANT_NOINLINE void operator delete(void* memory) noexcept { std::free(memory); }
FAKEQUANT_NOINLINE void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace fakequant::test {
namespace {

std::int64_t allocations_of(const std::function<void()>& step) {
  const std::int64_t before = allocations;
  step();
  return allocations - before;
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

}  // namespace
}  // namespace fakequant::test
