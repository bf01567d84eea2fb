// The magnitude of a tensor does not count in the rounding comparison.
#include <cmath>
#include <cstddef>
#include <string>
#include <vector>

#include "bench/command.hpp"

using namespace fakequant::test;
using namespace fakequant::test::command;

namespace {

/// The figures of every kind of format on an ordinary tensor and on these values times 2^exponent.
template <class T>
json figures_at(const std::vector<float>& values, int exponent) {
  std::vector<T> scaled;
  for (const T x : values) scaled.push_back(std::ldexp(x, exponent));
  fakequant::io::SafetensorsWriter writer;
  writer.add("scaled", scaled, {4, 64});
  writer.add("usual", normal_values(256, 2), {4, 64});
  const Scratch scratch;
  writer.save(scratch.path("w"));
  return schemes({scratch.path("w"), "-f", "int8,int24,uint4,e5m2,e8m7,nf4,mxfp4,mxint8,nvfp4",
                  "-g", "tensor,group:8", "-r", "half_even,ceil,stochastic", "--updates", "3"});
}

}  // namespace

TEST_CASE("multiplying a tensor by a power of two changes no figure") {
  // Eighths, so that subnormals hold them too.
  std::vector<float> values = normal_values(256);
  for (float& x : values) x = std::round(8 * x) / 8;
  const json usual = figures_at<float>(values, 0);
  for (const int exponent : {-146, -100, -27, 100, 125}) {
    INFO(exponent);
    CHECK(figures_at<float>(values, exponent) == usual);
  }
  for (const int exponent : {-1071, -200, -140, 0, 127, 200, 1021}) {
    INFO(exponent);
    CHECK(figures_at<double>(values, exponent) == usual);
  }
}

TEST_CASE("uniform data of any magnitude has the SQNR of a uniform quantizer") {
  const float magnitude = GENERATE(1e-30F, 1e-8F, 1e-3F, 1e30F);
  std::vector<float> values = rounding::distribution("uniform", {20000}, 1).load();
  for (float& x : values) x *= magnitude;
  const Scratch scratch;
  const json rows = schemes({save_one(scratch, values, {20000}), "-f", "int8,int20,uint16", "-g",
                             "tensor", "-r", "half_even", "--updates", "0"});
  const double steps[] = {254, (1 << 20) - 2, 65535};
  for (std::size_t i = 0; i < 3; ++i) {
    CHECK_THAT(number(rows[i], "sqnr_db"), WithinAbs(20 * std::log10(steps[i]), 0.15));
  }
}

TEST_CASE("a row far below the others has scales of its own") {
  // Under floor, 7.5 of the largest level 6 is the one value of each row that is clipped.
  const Scratch scratch;
  const float tiny = 0x1p-140F;
  const std::string file = save_one(scratch, {7.5F, 1, 7.5F * tiny, tiny}, {2, 2});
  CHECK(number(schemes({file, "-f", "mxfp4", "-r", "half_even"})[0], "clipped_share") == 0.5);

  // Only the small row has an error: a quarter of its step of 2^-80.
  const float step = 0x1p-80F;
  save_one(scratch, {7, 0, 7 * step, 1.25F * step}, {2, 2});
  const json rows = schemes({file, "-f", "int4", "-g", "channel", "-r", "half_even"});
  CHECK(number(rows[0], "sqnr_db") == Approx(20 * std::log10(7 / (step / 4))));
}

TEST_CASE("a format whose zero point cannot be fitted is refused") {
  for (int bits = 25; bits <= 32; ++bits) {
    const std::string name = "uint" + std::to_string(bits);
    check_fails({"-f", "int8," + name}, 1, "--format " + name + ": a zero point cannot be fitted");
  }
  const json rows = schemes({fixture("float32.npy"), "-f", "uint24,int25,int32", "-r", "floor"});
  for (const json& row : rows) {
    CHECK((row["sqnr_db"].is_null() || number(row, "sqnr_db") > 120));
  }
}
