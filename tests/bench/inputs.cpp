// What the rounding comparison reads, and how it writes users' names.
#include <cstddef>
#include <string>
#include <vector>

#include "io/scratch.hpp"
#include "rounding/sources.hpp"
#include "rounding/text.hpp"
#include "support/catch.hpp"

namespace {

using fakequant::test::file_bytes;
using fakequant::test::fixture;
using fakequant::test::little_endian;
using fakequant::test::Scratch;
using rounding::Extents;
using rounding::open_file;
using rounding::Source;

void check_holds_ramp(const Source& source) {
  INFO(source.name);
  std::vector<float> ramp;
  for (int i = 0; i < 24; ++i) ramp.push_back(static_cast<float>(i - 8) / 4);
  CHECK(source.shape == Extents{2, 3, 4});
  CHECK(source.load() == ramp);
}

std::string npy_bytes(const std::string& header, std::size_t data_bytes) {
  return std::string("\x93NUMPY\1\0", 8) + little_endian(header.size(), 2) + header +
         std::string(data_bytes, '\0');
}

std::string npy_of_shape(const std::string& shape, std::size_t data_bytes) {
  return npy_bytes("{'descr': '<f4', 'fortran_order': False, 'shape': " + shape + ", }\n",
                   data_bytes);
}

void check_npy_refused(const std::string& bytes, const std::string& cause) {
  const Scratch scratch;
  const std::string path = scratch.write("bad.npy", bytes);
  CHECK_THROWS_WITH(open_file(path), ContainsSubstring(path) && ContainsSubstring(cause));
}

}  // namespace

TEST_CASE("NumPy's files read alike in every float type, byte order, layout and version") {
  for (const std::string name :
       {"float16", "bfloat16", "float32", "float64", "float16_big_fortran", "float32_big_fortran",
        "float64_big_fortran", "version2", "version3"}) {
    check_holds_ramp(open_file(fixture(name + ".npy")).at(0));
  }
  CHECK(open_file(fixture("scalar.npy")).at(0).load() == std::vector<float>{1.5F});
  CHECK(open_file(fixture("empty.npy")).at(0).shape == Extents{0, 3});
  CHECK_FALSE(open_file(fixture("int32.npy")).at(0).load);
}

TEST_CASE("safetensors files read alike in every float type") {
  int ramps = 0;
  for (const Source& source : open_file(fixture("mixed.safetensors"))) {
    if (source.shape.size() != 3) continue;
    check_holds_ramp(source);
    ++ramps;
  }
  CHECK(ramps == 4);
}

TEST_CASE("headers of other writers are read, under any file name") {
  const Scratch scratch;
  const std::string header = R"({"shape":(2L,1L),"fortran_order":True,"descr":"f4"})";
  CHECK(open_file(scratch.write("w.bin", npy_bytes(header, 8))).at(0).shape == Extents{2, 1});
}

TEST_CASE("a bad .npy file is refused with the cause") {
  check_npy_refused(file_bytes(fixture("objects.npy")), "pickle");
  check_npy_refused(file_bytes(fixture("list.pkl")), "pickle");
  check_npy_refused(file_bytes(fixture("structured.npy")), "structured");
  check_npy_refused("1.0,2.0\n", "not a .npy file");
  check_npy_refused(npy_of_shape("(2,)", 7), "needs 8 bytes, 7 remain");
  check_npy_refused(npy_of_shape("(2,)", 9), "more than its shape needs");
  check_npy_refused(npy_of_shape("(2,)", 8) + npy_of_shape("(2,)", 8), "several arrays");
  check_npy_refused(npy_of_shape("(1000000000000,)", 8), "truncated");
  check_npy_refused(npy_of_shape("(4294967296, 4294967296)", 0), "limits");
  check_npy_refused(npy_of_shape("(-1,)", 0), "negative");
  check_npy_refused(npy_of_shape("(99999999999999999999,)", 0), "64 bits");
  check_npy_refused(npy_bytes("{'descr': '<f4', 'shape': ()}", 4), "fortran_order");
  check_npy_refused(npy_bytes("{'descr': '', 'fortran_order': False, 'shape': ()}", 4), "dtype");
  check_npy_refused(npy_bytes("{'descr': '<U1', 'fortran_order': False, 'shape': ()}", 4), "dtype");
  check_npy_refused(std::string("\x93NUMPY\4\0", 8), "version 4.0");
  check_npy_refused(std::string("\x93NUMPY\2\0", 8) + little_endian(1U << 31, 4), "limit of 1 MiB");
}

TEST_CASE("a .npy file is refused wherever it is cut") {
  const std::string whole = file_bytes(fixture("version3.npy"));
  for (std::size_t size = 6; size < whole.size(); ++size) {
    check_npy_refused(whole.substr(0, size), "truncated");
  }
}

TEST_CASE("a tensor is transposed as a matrix of its first axis by the rest") {
  const rounding::Tensor result = rounding::transposed({{2, 1, 3}, {1, 2, 3, 4, 5, 6}});
  CHECK(result.shape == Extents{3, 2});
  CHECK(result.values == std::vector<float>{1, 4, 2, 5, 3, 6});
}

TEST_CASE("the built-in distributions have the mean magnitudes of their definitions") {
  const std::pair<const char*, double> expected[] = {
      {"normal", 0.79788}, {"laplace", 1}, {"student_t", 1}, {"uniform", 0.5}, {"relu", 0.39894}};
  for (const auto& [name, magnitude] : expected) {
    double sum = 0;
    for (const float x : rounding::distribution(name, {40000}, 1).load()) sum += std::abs(x);
    CHECK_THAT(sum / 40000, WithinRel(magnitude, 0.02));
  }
}

TEST_CASE("names stay plain text") {
  using rounding::csv_text;
  using rounding::plain_text;
  CHECK(plain_text("größe 重み") == "größe 重み");
  CHECK(plain_text(std::string("a\0\n\x1b[0m\x7f", 8)) == R"(a\x00\x0a\x1b[0m\x7f)");
  CHECK(plain_text("\xc2\x9b\xe2\x80\xa8\xef\xbf\xbf") == R"(\xc2\x9b\xe2\x80\xa8\xef\xbf\xbf)");
  CHECK(plain_text("a\xffz\xc3") == "a\uFFFDz\uFFFD");
  CHECK(rounding::xml_text("<a href=\"x\">&'\1") ==
        R"(&#60;a href=&#34;x&#34;&#62;&#38;&#39;\x01)");
  CHECK(csv_text("a,\"b\"") == R"("a,""b""")");
  CHECK(csv_text("a-b") == "\"a-b\"");
  CHECK(csv_text("") == "\"\"");
  CHECK(csv_text("\t=1") == R"("\x09=1")");
  for (const std::string formula : {"=1+1", "+1", "-1", "@SUM(A1)", "  =1"}) {
    CHECK(csv_text(formula) == "\"'" + formula + "\"");
  }
  CHECK(rounding::shortened("äöüß", 2) == "äö...");
  CHECK(rounding::shortened("äö", 2) == "äö");
}
