// The block Hadamard rotation, against its matrix.
#include <bitset>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "algorithms/data.hpp"

namespace fakequant::test {
namespace {

Floats some_signs(std::int64_t size) {
  Floats signs;
  for (std::int64_t i = 0; i < size; ++i) signs.push_back(i * i % 7 < 2 ? -1.0F : 1.0F);
  return signs;
}

/// x R, for row-major values in which the axis has the stride `inner`.
Values by_definition(const Rows& x, std::int64_t inner, const Floats& signs) {
  const auto size = static_cast<std::int64_t>(signs.size());
  Values y(static_cast<std::size_t>(x.size()));
  for (std::int64_t at = 0; at < x.size(); ++at) {
    const std::int64_t j = at / inner % size;
    for (std::int64_t i = 0; i < size; ++i) {
      const double sign = std::bitset<16>(i & j).count() % 2 == 0 ? 1 : -1;
      y[at] += x.data()[at + (i - j) * inner] * signs[i] * sign / std::sqrt(size);
    }
  }
  return y;
}

TEST_CASE("a rotation is the product with its matrix, along any axis, and its inverse undoes it") {
  for (const std::int64_t size : {2, 4, 8, 16, 32, 64, 128, 512}) {
    for (const std::int64_t inner : {1, 3, 70}) {
      if (size * inner > 5000) continue;
      INFO(size << " " << inner);
      const Rows x = random_rows(size == 512 ? size : 3 * size, inner);
      const Floats signs = some_signs(size);
      const Rotation rotation{size, signs, 0};
      const Values ones(static_cast<std::size_t>(x.size()), 1);
      const Rows y = hadamard(x, rotation);
      const Rows back = inverse_hadamard(y, rotation);
      CHECK(within(values_of(y), by_definition(x, inner, signs), ones, 2e-6));
      CHECK(within(values_of(back), values_of(x), ones, 2e-6));
      CHECK(within(values_of(hadamard(x.cast<double>().eval(), rotation)),
                   by_definition(x, inner, signs), ones, 1e-14));
      for_each_instruction_set([&] {
        CHECK(same_bits(values_of(hadamard(x, rotation)), values_of(y)));
        CHECK(same_bits(values_of(inverse_hadamard(y, rotation)), values_of(back)));
      });
      CHECK(hadamard(Eigen::MatrixXf(x), rotation) == y);
    }
  }
}

TEST_CASE("a rotation has the same bits on threads, in place, and into another layout or type") {
  const Rows x = random_rows(48, 4096);
  for (const Rotation& rotation : {Rotation{4096}, Rotation{16, some_signs(16), 0}}) {
    const Rows want = hadamard(x, rotation);
    for_each_runner({1 << 20}, [&](const Options& options) {
      Rows y = x;
      hadamard(y, rotation, y, options);
      CHECK(y == want);
    });
    Eigen::Matrix<Eigen::half, -1, -1> narrow(48, 4096);
    hadamard(x, rotation, narrow);
    CHECK(narrow == want.cast<Eigen::half>());
  }
}

TEST_CASE("a rotation refuses ragged runs, other sizes, and signs that are none") {
  Floats x(48);
  CHECK_REFUSED("runs of 32 do not fill axis 0 of a 48 tensor", hadamard(x, {32}));
  for (const std::int64_t size : {-2, 0, 1, 12, 8192})
    CHECK_REFUSED("a power of two from 2 to 4096", inverse_hadamard(x, {size}));
  CHECK_REFUSED("names an axis", hadamard(x, {2, {}, 1}));
  CHECK_REFUSED("needs 4 signs, got 2", hadamard(x, {4, Floats{1, 1}}));
  CHECK_REFUSED("number 1 is 0", hadamard(x, {2, std::vector<int>{-1, 0}}));
  CHECK_REFUSED("partly overlaps", hadamard(view(x.data(), {32}), {2}, view(x.data() + 2, {32})));
  CHECK(hadamard(Floats(), {2}).empty());
}

}  // namespace
}  // namespace fakequant::test
