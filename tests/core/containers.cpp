// Every kind of container goes in, and an owning one of the same kind comes out.
#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>
#include <vector>

#include "support/harness.hpp"

namespace fakequant::test {
namespace {

using ColumnTensor = Eigen::Tensor<float, 2>;
using RowTensor = Eigen::Tensor<float, 2, Eigen::RowMajor>;
using RowMatrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// One 2x3 tensor in both storage orders. Its rows have the steps 1 and 4.
struct TwoOrders {
  const QParams q{symmetric(qint4, per_channel(0)), {1, 4}};
  Floats by_rows{0.75F, 2.25F, 50, 3, -9, 13};
  Floats by_columns{0.75F, 3, 2.25F, -9, 50, 13};
  const Values want_by_rows{1, 2, 7, 4, -8, 12};
  const Values want_by_columns{1, 4, 2, -8, 7, 12};

  /// The result's memory. Its type must be `Result`.
  template <class Result, class X>
  Values forward(const X& x) const {
    const auto y = fake_quant(x, q);
    static_assert(std::is_same_v<decltype(y), const Result>);
    return values_of(y);
  }
};

TEST_CASE_METHOD(TwoOrders, "tensors, their maps and their expressions") {
  const Eigen::TensorMap<ColumnTensor> map(by_columns.data(), 2, 3);
  const ColumnTensor tensor = map;
  const Eigen::TensorFixedSize<float, Eigen::Sizes<2, 3>> fixed = map;
  const Eigen::TensorMap<const RowTensor> of_const(by_rows.data(), 2, 3);
  const Eigen::TensorMap<Eigen::Tensor<const float, 2>> of_const_elements(by_columns.data(), 2, 3);
  const Eigen::TensorMap<ColumnTensor> turned(by_rows.data(), 3, 2);
  CHECK(forward<ColumnTensor>(tensor) == want_by_columns);
  CHECK(forward<ColumnTensor>(map) == want_by_columns);
  CHECK(forward<ColumnTensor>(fixed) == want_by_columns);
  CHECK(forward<RowTensor>(of_const) == want_by_rows);
  CHECK(forward<ColumnTensor>(of_const_elements) == want_by_columns);
  CHECK(forward<ColumnTensor>(turned.shuffle(Eigen::array<int, 2>{1, 0})) == want_by_columns);
}

TEST_CASE_METHOD(TwoOrders, "matrices, arrays, their maps, blocks and expressions") {
  using Fixed = Eigen::Array<float, 2, 3>;
  const Eigen::Map<const Eigen::MatrixXf> map(by_columns.data(), 2, 3);
  const Eigen::MatrixXf matrix = map;
  const Eigen::Map<Eigen::MatrixXf, 0, Eigen::Stride<1, 3>> strided(by_rows.data(), 2, 3);
  Eigen::MatrixXf padded = Eigen::MatrixXf::Zero(5, 5);
  padded.block(1, 2, 2, 3) = matrix;
  CHECK(forward<Eigen::MatrixXf>(matrix) == want_by_columns);
  CHECK(forward<Eigen::MatrixXf>(map) == want_by_columns);
  CHECK(forward<Eigen::MatrixXf>(strided) == want_by_columns);
  CHECK(forward<Eigen::MatrixXf>(padded.block(1, 2, 2, 3)) == want_by_columns);
  CHECK(forward<Eigen::MatrixXf>(Eigen::Ref<const Eigen::MatrixXf>(matrix)) == want_by_columns);
  CHECK(forward<Eigen::MatrixXf>(matrix * 1.0F) == want_by_columns);
  CHECK(forward<Eigen::ArrayXXf>(matrix.array()) == want_by_columns);
  CHECK(forward<Fixed>(Fixed(by_columns.data())) == want_by_columns);
  CHECK(forward<RowMatrix>(Eigen::Map<Eigen::MatrixXf>(by_rows.data(), 3, 2).transpose()) ==
        want_by_rows);
  CHECK(forward<Eigen::VectorXf>(matrix.col(1)) == Values{2, -8});
  CHECK(forward<Eigen::RowVectorXf>(padded.row(1).segment(3, 2)) == Values{2, 28});
}

TEST_CASE_METHOD(TwoOrders, "views and standard containers") {
  const std::array<int, 2> shape{2, 3};
  CHECK(forward<NdArray<float>>(view(by_columns.data(), shape, {1, 2})) == want_by_rows);
  CHECK(forward<NdArray<float>>(NdArray<float>({2, 3}, by_rows)) == want_by_rows);
  CHECK(forward<Floats>(std::array<float, 2>{2.25F, 3}) == Values{2, 4});
  CHECK(forward<Floats>(Span<const float>(by_columns.data(), 2)) == Values{1, 4});
}

TEST_CASE_METHOD(TwoOrders,
                 "an axis is an index position, whatever each argument's storage order") {
  const Eigen::TensorMap<RowTensor> x(by_rows.data(), 2, 3);
  Eigen::MatrixXf y(2, 3);
  fake_quant(x, q, y);
  CHECK(values_of(y) == want_by_columns);
  CHECK(values_of(fake_quant_backward(y, x, q)) == Values{1, 2, 0, 4, -8, 12});
  CHECK(values_of(quantize<std::int8_t>(y, q).codes) == Values{1, 1, 2, -2, 7, 3});

  const Eigen::Map<Eigen::MatrixXf> scales(by_columns.data(), 2, 3);
  const QParams each(symmetric(qint4, per_group(1, 1)), scales.cwiseAbs());
  CHECK(values_of(each.scale()) == Values{0.75, 2.25, 50, 3, 9, 13});
}

TEST_CASE_METHOD(TwoOrders, "a block is written in place, or from its neighbour") {
  Eigen::MatrixXf both = Eigen::MatrixXf::Zero(4, 3);
  both.topRows(2) = Eigen::Map<Eigen::MatrixXf>(by_columns.data(), 2, 3);
  fake_quant(both.topRows(2), q, both.bottomRows(2));
  CHECK(values_of(both) == Values{0.75, 3, 1, 4, 2.25, -9, 2, -8, 50, 13, 7, 12});
  CHECK_REFUSED("partly overlaps", fake_quant(both.topRows(2), q, both.middleRows(1, 2)));
  fake_quant(both.topRows(2), q, both.topRows(2));
  CHECK(values_of(both) == Values{1, 4, 1, 4, 2, -8, 2, -8, 7, 12, 7, 12});
}

TEST_CASE_METHOD(TwoOrders, "a result owns its data") {
  auto y = fake_quant(Eigen::TensorMap<RowTensor>(by_rows.data(), 2, 3), q);
  by_rows.assign(6, 0);
  CHECK(values_of(y) == want_by_rows);
}

TEST_CASE("parameters keep a temporary container of any kind") {
  const auto check = [](auto scales) {
    std::fill_n(scales.data(), 2, 100.0F);
    const auto other = scales;
    scales.data()[0] = 1;
    scales.data()[1] = 4;
    const QParamsView q{symmetric(qint4, per_channel(0)), std::move(scales)};
    scales = other;
    CHECK(fake_quant(Floats{2.25F, 3}, q) == Floats{2, 4});
  };
  check(Floats(2));
  check(std::vector<float, Eigen::aligned_allocator<float>>(2));
  check(std::array<float, 2>{});
  check(Eigen::Vector2f());
  check(Eigen::Matrix<float, Eigen::Dynamic, 1, Eigen::DontAlign, 4, 1>(2));
  check(Eigen::Tensor<float, 1, Eigen::DontAlign>(2));
  check(Eigen::TensorFixedSize<float, Eigen::Sizes<2>>());
}

TEST_CASE("tensors of rank 0 and of rank 6, in 16 and 64 bits") {
  Eigen::Tensor<double, 0> scalar;
  scalar() = 2.3;
  CHECK(fake_quant(scalar, QParams(symmetric(qint4), {0.5F}))() == 2.5);

  Eigen::Tensor<Eigen::half, 6> x(2, 1, 3, 2, 1, 2);
  std::fill_n(x.data(), x.size(), Eigen::half(5.25F));
  const auto y = fake_quant(x, QParams(symmetric(qint4, per_channel(2)), {1, 2, 4}));
  for (int channel = 0; channel < 3; ++channel) {
    CHECK(static_cast<float>(y(1, 0, channel, 1, 0, 0)) == Floats{5, 6, 4}[channel]);
  }
}

}  // namespace
}  // namespace fakequant::test
