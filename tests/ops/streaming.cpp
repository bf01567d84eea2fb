// Tensors so large that they are streamed from and to memory. Halves of them are too small for
// that.
#include <cstring>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

/// Its length is odd, so the last batch is short.
struct LargeTensor {
  static constexpr std::int64_t kRows = 8197;
  static constexpr std::int64_t kColumns = 1025;
  static constexpr std::size_t kSize = kRows * kColumns;
  static constexpr std::size_t kMargin = 8;
  static constexpr float kUntouched = 77;

  using Op = std::function<void(View<float> x, View<float> y, const Options& options)>;

  Floats x = Floats(kSize);

  LargeTensor() {
    const Floats some = Dice(1).normals(10007);
    for (std::size_t at = 0; at < kSize; at += some.size())
      std::memcpy(&x[at], some.data(), std::min(some.size(), kSize - at) * sizeof(float));
  }

  static View<float> rows(float* data, std::int64_t first, std::int64_t count) {
    return view(data + first * kColumns, {count, kColumns});
  }

  /// The op must treat each row alone. Its output starts so many floats past an aligned address.
  void check(const Op& op, std::size_t offset = 4, const Options& options = {}) {
    Floats want(kSize + kMargin, kUntouched);
    Floats got = want;
    for (const auto& [first, count] : {std::pair{0, 4000}, std::pair{4000, int{kRows} - 4000}})
      op(rows(x.data(), first, count), rows(&want[offset], first, count), {});
    op(rows(x.data(), 0, kRows), rows(&got[offset], 0, kRows), options);
    CHECK(want[offset] != kUntouched);
    CHECK(std::memcmp(got.data(), want.data(), got.size() * sizeof(float)) == 0);
  }
};

#if defined(__x86_64__)  // no other processor streams its stores
TEST_CASE_METHOD(LargeTensor, "an output of over 32 MiB has the bits of its halves") {
  const QParams q(affine(quint4), 0.25F, 7);
  const Op forward = [&](auto in, auto y, auto& options) { fake_quant(in, q, y, options); };
  for (const std::size_t offset : {0, 1, 4}) check(forward, offset);

  Eigen::ThreadPool pool(2);
  const Eigen::ThreadPoolDevice device(&pool, 2);
  Options threaded;
  threaded.executor = device;
  check(forward, 4, threaded);

  // One for each kind of variant, and one that is measured first.
  for (const char* scheme : {"int4 channel", "e5m2fnuz channel", "int8 channel paddle half_away"}) {
    INFO(scheme);
    check([&](auto in, auto y, auto& options) {
      dynamic_fake_quant(in, parse_scheme(scheme), y, options);
    });
  }
  check([&](auto in, auto dx, auto& options) { fake_quant_backward(in, in, q, dx, options); });
  check([&](auto in, auto dx, auto& options) {
    fake_quant_backward(in, in, q, add_to(dx), options);
  });
}
#endif

TEST_CASE_METHOD(LargeTensor, "min-max of a large tensor misses no place in a long run") {
  // Each row has its extremes, and some have a NaN, in places of its own.
  Values lower, upper;
  for (std::int64_t row = 0; row < kRows; ++row) {
    float* const values = &x[static_cast<std::size_t>(row * kColumns)];
    upper.push_back(values[row % kColumns] = static_cast<float>(10 + row));
    lower.push_back(values[(row + 500) % kColumns] = static_cast<float>(-10 - row));
    if (row % 100 == 0) values[(row + 200) % kColumns] = kNaN;
  }
  MinMaxObserver observer(affine(quint8, per_channel(0)));
  observer.observe(rows(x.data(), 0, kRows));
  CHECK(same_values(values_of(observer.lower()), lower));
  CHECK(same_values(values_of(observer.upper()), upper));
  CHECK(observer.non_finite_count() == kRows / 100 + 1);
}

}  // namespace
}  // namespace fakequant::test
