// A formula may have more operands than any of the library's own.
#include <cmath>
#include <fakequant/extending.hpp>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

/// The backward of a learned rounding, y = (floor(x / s) + h) * s. It has three inputs, two
/// outputs and a sum.
struct SoftRoundingBackward : detail::Formula {
  enum Input { kX, kH, kDy, kInputs };
  enum Param { kScale, kParams };
  enum Output { kDx, kDh, kOutputs };
  enum Sum { kOfScale, kSums };
  static constexpr int kStagedWidth = 16;

  template <class Io>
  FAKEQUANT_FORMULA void apply(Io& io) const noexcept {
    const auto dy = io.input(kDy);
    const auto s = io.param(kScale);
    io.output(kDx, dy);
    io.output(kDh, dy * s);
    io.add(kOfScale, dy * (floor(io.input(kX) / s) + io.input(kH)));
  }
};

TEST_CASE("a formula reads three tensors and writes two, each of its own type and layout") {
  // Every number is a small multiple of a power of two, so that no operation rounds.
  constexpr int kRows = 700;
  constexpr int kColumns = 101;
  const Shape shape{kRows, kColumns};
  NdArray<float> x(shape);
  Eigen::MatrixXf h(kRows, kColumns);
  NdArray<Eigen::half> dy(shape);
  Floats scales(kColumns);
  Values dh_wanted;
  Values sums_wanted(kColumns);
  for (int i = 0; i < kRows * kColumns; ++i) {
    const int column = i % kColumns;
    const float s = scales[column] = std::ldexp(1.0F, -(column % 3));
    const float up = h(i / kColumns, column) = static_cast<float>(i % 5) / 4;
    const auto upstream = static_cast<float>(i % 7 - 3);
    x[i] = static_cast<float>(i % 23 - 11) / 8;
    dy[i] = Eigen::half(upstream);
    dh_wanted.push_back(1 + upstream * s);
    sums_wanted[column] += upstream * (std::floor(x[i] / s) + up);
  }

  for_each_runner(shape, [&](const Options& options) {
    NdArray<Eigen::bfloat16> dx(shape);
    NdArray<float> dh(shape);
    std::fill_n(dh.data(), dh.size(), 1.0F);
    const AnyView inputs[] = {x, h, dy};
    const Gradient outputs[] = {dx, add_to(dh)};
    detail::Call<float> call("soft_rounding", inputs[0], per_channel(1), options);
    const detail::Results results =
        call.run(SoftRoundingBackward(), call.input(inputs[1], "h"), call.input(inputs[2], "dy"),
                 call.param(scales.data()), call.gradient(outputs[0], "dx"),
                 call.gradient(outputs[1], "dh"));
    const double* sums = results.sums[SoftRoundingBackward::kOfScale];
    CHECK((values_of(dx) == values_of(dy)));
    CHECK((values_of(dh) == dh_wanted));
    CHECK(Values(sums, sums + kColumns) == sums_wanted);
  });
}

}  // namespace
}  // namespace fakequant::test
