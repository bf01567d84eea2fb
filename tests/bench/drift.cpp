// Drift is measured on values that can move.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "bench/command.hpp"

using namespace fakequant::test;
using namespace fakequant::test::command;

namespace {

/// Ten updates of a thousandth of the RMS are far below half a step of 4 bits. So rounding to
/// nearest loses all of them, and stochastic rounding keeps their sum on average.
void check_drift(const std::vector<float>& values, const rounding::Extents& shape) {
  const Scratch scratch;
  const json rows = schemes({save_one(scratch, values, shape), "-f", "int4,uint4,nvfp4", "-g",
                             "tensor,channel,column,group:32,block:3x50", "-r",
                             "half_even,stochastic", "--updates", "10"});
  for (const json& row : rows) {
    INFO(row.dump());
    if (row["rounding"] == "half_even") {
      CHECK_THAT(number(row, "drift"), WithinAbs(-1, 0.01));
    } else {
      CHECK_THAT(number(row, "drift"), WithinAbs(0, 0.15));
    }
  }
}

}  // namespace

TEST_CASE("first rows that cannot move do not set the drift") {
  const float factor = GENERATE(0.0F, 1e-8F, std::numeric_limits<float>::quiet_NaN());
  std::vector<float> values = normal_values(96 * 1024);
  for (std::size_t i = 0; i < 64 * 1024; ++i) values[i] *= factor;
  check_drift(values, {96, 1024});
}

TEST_CASE("first columns of zeros do not set the drift") {
  std::vector<float> values = normal_values(64 * 1600);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] *= i % 1600 < 1024 ? 0.0F : 1.0F;
  check_drift(values, {64, 1600});
}

TEST_CASE("groups of zeros do not set the drift of a sparse tensor") {
  const std::int64_t size = GENERATE(1 << 15, 1 << 17);
  std::vector<float> values(static_cast<std::size_t>(size));
  std::fill_n(values.rbegin(), 32, -1.0F);
  const Scratch scratch;
  const json rows = schemes({save_one(scratch, values, {size}), "-f", "int8,uint4,mxfp4,nvfp4",
                             "-g", "group:32", "-r", "half_even", "--updates", "10"});
  for (const json& row : rows) CHECK(number(row, "drift") == -1);
}

TEST_CASE("first rows at their highest level do not hide the drift of the rest") {
  std::vector<float> values = normal_values(96 * 1024);
  std::fill_n(values.begin(), 64 * 1024, 127.0F / 128);
  const Scratch scratch;
  const json rows = schemes({save_one(scratch, values, {96, 1024}), "-f", "int8", "-g", "channel",
                             "-r", "half_even", "--updates", "10"});
  CHECK(number(rows[0], "drift") == -1);
}

TEST_CASE("rows count in the drift by how far they should move") {
  // The RMS is about 1 and the update 0.001. In 64 rows that is ten steps, and is kept; in 32 it is
  // under a tenth of a step, and is lost.
  std::vector<float> values;
  for (int row = 0; row < 96; ++row) {
    const float size = row < 64 ? 0.0127F : std::sqrt(3.0F);
    values.insert(values.end(), 1024, -size);
  }
  const Scratch scratch;
  const json rows = schemes({save_one(scratch, values, {96, 1024}), "-f", "int8", "-g", "channel",
                             "-r", "half_even", "--updates", "10"});
  CHECK_THAT(number(rows[0], "drift"), WithinAbs(-1.0 / 3, 0.005));
}

TEST_CASE("drift is not reported where nothing can move") {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const Scratch scratch;
  const json rows = schemes({save_one(scratch, {0, 0, 7, 7, 7, nan}, {3, 2}), "-f", "int4", "-g",
                             "channel", "-r", "half_even,stochastic"});
  for (const json& row : rows) CHECK(row["drift"].is_null());
}

TEST_CASE("the drift of tokens is that of the same values as rows") {
  // One token has steps below the update, and keeps it. The other loses it.
  const std::vector<float> values{-0.01F, 0, 0, -1, 0, 0};
  const Scratch scratch;
  const auto drift = [&](const rounding::Extents& shape, const char* granularity) {
    return number(schemes({save_one(scratch, values, shape), "-f", "int8", "-g", granularity, "-r",
                           "half_even", "--updates", "10"})[0],
                  "drift");
  };
  CHECK(drift({1, 2, 3}, "token") == Approx(drift({2, 3}, "channel")));
  CHECK_THAT(drift({1, 2, 3}, "token"), WithinAbs(-0.5, 0.03));
}
