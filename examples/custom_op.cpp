// A framework's custom op: raw pointers in and out, no copies, and one saved bit an element.
#include <cstdint>
#include <cstdio>
#include <fakequant/fakequant.hpp>
#include <vector>

namespace fq = fakequant;

/// 4-bit values, with one of the framework's scales for every 4 along a row.
class GroupFakeQuant {
 public:
  void forward(const float* x, const float* scale, float* y, std::int64_t rows, std::int64_t cols) {
    shape_ = {rows, cols};
    saved_.resize(fq::SteMask::bytes_for(rows * cols));
    const fq::QParamsView q{scheme_, fq::view(scale, fq::grid_shape(scheme_.granularity, shape_))};
    fq::fake_quant(fq::view(x, shape_), q, fq::view(y, shape_), mask());
  }

  /// The mask says what was clipped, so x need not be kept.
  void backward(const float* dy, float* dx) {
    fq::fake_quant_backward(fq::view(dy, shape_), mask(), fq::view(dx, shape_));
  }

 private:
  fq::SteMask mask() { return fq::SteMask(saved_.data(), saved_.size()); }

  fq::Scheme scheme_ = fq::symmetric(fq::qint4, fq::per_group(/*axis=*/-1, /*size=*/4));
  fq::Shape shape_;
  std::vector<std::uint8_t> saved_;
};

int main() {
  const std::vector<float> x = {0.3F, -0.8F, 1.25F, 5.0F, 0.3F, -0.8F, 1.25F, -20.0F};
  const std::vector<float> scale = {0.5F, 2.0F};
  const std::vector<float> dy = {1, 2, 3, 4, 5, 6, 7, 8};
  std::vector<float> y(x.size());
  std::vector<float> dx(x.size());

  GroupFakeQuant op;
  op.forward(x.data(), scale.data(), y.data(), 1, 8);
  op.backward(dy.data(), dx.data());

  std::printf("y  =");
  for (const float value : y) std::printf(" %g", value);
  std::printf("\ndx =");
  for (const float value : dx) std::printf(" %g", value);
  std::printf("\n");
}
