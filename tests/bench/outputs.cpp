// Which files the rounding comparison replaces, and what it says beside its table.
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <new>
#include <sstream>
#include <string>
#include <vector>

#include "bench/command.hpp"

using namespace fakequant::test;
using namespace fakequant::test::command;

namespace {

const Arguments kOutputFlags{"--csv", "--json", "--svg"};

Arguments writing(const std::string& flag, const std::string& path) {
  return {fixture("float16.npy"), "-f", "int3", "-g", "tensor", "-r", "floor", flag, path};
}

/// The step of int4 is 1 in each, so their SQNRs are 10 log10 of 865, 205 and 785.
std::string save_three(const Scratch& scratch) {
  fakequant::io::SafetensorsWriter writer;
  writer.add("a_best", std::vector<float>{7, 2.25F});
  writer.add("b_worst\x1b", std::vector<float>{7, 1.5F});
  writer.add("c_middle", std::vector<float>{7, 0.25F});
  writer.save(scratch.path("three"));
  return scratch.path("three");
}

Arguments ranking(const Scratch& scratch, Arguments flags) {
  flags.insert(flags.end(), {save_three(scratch), "-f", "int4", "-g", "tensor", "-r", "half_even"});
  return flags;
}

}  // namespace

TEST_CASE("an output never replaces a file that the tool did not write") {
  const std::string csv = file_bytes(fixture("version_1_0.csv"));
  const std::string svg = file_bytes(fixture("version_1_0.svg"));
  const Arguments contents{file_bytes(fixture("float32.npy")),
                           file_bytes(fixture("torch.pt")),
                           "GGUF\3",
                           "\n",
                           "scope,name\nmine,1\n",
                           csv + "my own row\n",
                           R"({"weight_map": {}})",
                           "{\n  \"instruction_set\": \"avx2\"\n}\n",
                           file_bytes(fixture("version_1_0.json")) + "{}",
                           R"(<svg xmlns="http://www.w3.org/2000/svg" width="880"></svg>)",
                           svg + "<!-- mine -->"};
  const Scratch scratch;
  for (const std::string& bytes : contents) {
    for (const std::string name : {"A.NPY", "w.gguf", "weights", "a.csv", "a.json", "a.svg"}) {
      const std::string path = scratch.write(name, bytes);
      for (const std::string& flag : kOutputFlags) {
        check_fails(writing(flag, path), 1, "not a CSV, JSON or SVG from this tool");
      }
      CHECK(file_bytes(path) == bytes);
    }
  }
}

TEST_CASE("an output is judged by where its links lead") {
  namespace fs = std::filesystem;
  const Scratch scratch;
  const std::string weights = scratch.write("blob", "weights");
  fs::create_symlink("blob", scratch.path("soft.csv"));
  fs::create_hard_link(weights, scratch.path("hard.csv"));
  for (const std::string name : {"soft.csv", "hard.csv"}) {
    check_fails(writing("--csv", scratch.path(name)), 1, "from this tool");
    CHECK(file_bytes(scratch.path(name)) == "weights");
  }
  fs::create_symlink("new", scratch.path("link"));
  check_fails({"--csv", scratch.path("new"), "--svg", scratch.path("link")}, 1, "two outputs");
  fs::create_symlink("absent/new", scratch.path("astray"));
  check_fails({"--csv", scratch.path("astray")}, 1, "folder does not exist");
}

TEST_CASE("an output replaces an empty file, and any output of this version or of 1.0") {
  const Scratch scratch;
  for (const std::string& flag : kOutputFlags) {
    const std::string expected = run(writing(flag, "-")).out;
    Arguments contents{""};
    for (const std::string& other : kOutputFlags) {
      contents.push_back(file_bytes(fixture("version_1_0." + other.substr(2))));
      contents.push_back(run(ranking(scratch, {"--each-tensor", other, "-"})).out);
    }
    for (const std::string& bytes : contents) {
      const std::string path = scratch.write("out.bin", bytes);
      CHECK(run(writing(flag, path)).status == 0);
      CHECK(file_bytes(path) == expected);
    }
  }
}

TEST_CASE("a file that appears during the run is kept, and the other outputs are written") {
  const Scratch scratch;
  const auto open = [](const std::filesystem::path& path) {
    std::filesystem::copy_file(path, path.parent_path() / "csv");
    return rounding::open_file(fixture("float32.npy"));
  };
  const Outcome outcome = run({scratch.write("in", "PK\5\6"), "-f", "int4", "--csv",
                               scratch.path("csv"), "--json", scratch.path("json")},
                              open);
  CHECK(outcome.status == 1);
  CHECK(file_bytes(scratch.path("csv")) == "PK\5\6");
  CHECK(json::parse(file_bytes(scratch.path("json")))["total"]["values"] == 24);
}

TEST_CASE("an output may be the file that standard output goes to") {
  const Scratch scratch;
  const std::string path = scratch.path("out");
  std::ofstream out(path);
  const char* const argv[] = {"tool", "--no-speed", "-fint4", "--updates=0", "--csv", path.c_str()};
  std::ostringstream err;
  CHECK(rounding::run_tool(6, argv, {out, err, rounding::ProgressStyle::none, nullptr}) == 0);
  CHECK(file_bytes(path).find("scope,name,") == 0);
}

TEST_CASE("an earlier output stays if no tensor fits in memory") {
  const auto open = [](const std::filesystem::path& /*path*/) {
    const auto load = []() -> std::vector<float> { throw std::bad_alloc(); };
    return std::vector<rounding::Source>{{"large", {1 << 20}, "F32", load}};
  };
  const Scratch scratch;
  const std::string csv = file_bytes(fixture("version_1_0.csv"));
  const Outcome outcome =
      run({scratch.write("in", "PK\5\6"), "--csv", scratch.write("csv", csv)}, open);
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.err,
             ContainsSubstring("large was not measured") && ContainsSubstring("8 MiB"));
  CHECK(file_bytes(scratch.path("csv")) == csv);
}

TEST_CASE("all that is skipped makes one note, and none with --quiet") {
  fakequant::io::SafetensorsWriter writer;
  for (int i = 10; i < 30; ++i) {
    writer.add("count" + std::to_string(i), std::vector<std::int64_t>{i});
    writer.add("bias" + std::to_string(i), std::vector<float>{0, 0});
    writer.add("mask" + std::to_string(i), std::vector<float>{1, -INFINITY, NAN});
  }
  const Scratch scratch;
  writer.save(scratch.path("w"));
  const std::string err = run({scratch.path("w"), "-f", "int4"}).err;
  CHECK(err.find("note:") == err.rfind("note:"));
  CHECK_THAT(err, ContainsSubstring("skipped count10 and 19 more: each holds I64") &&
                      ContainsSubstring("skipped bias10 and 19 more: each has no value but zero") &&
                      ContainsSubstring("mask10 and 19 more: left out 40 of their values"));
  const Outcome quiet = run({scratch.path("w"), "-f", "mxfp4", "-g", "token", "-q", "--json", "-"});
  CHECK(quiet.err.empty());
  CHECK(json::parse(quiet.out)["notes"].size() == 61);
}

TEST_CASE("--worst ranks the tensors of lowest SQNR") {
  const Scratch scratch;
  const std::string out = run(ranking(scratch, {"--worst", "2"})).out;
  // Each has two values, so errors count as 1 / 865, 1 / 205 and 1 / 785.
  CHECK_THAT(out, ContainsSubstring("half_even    23.12     26.13     66.7       2  b_worst\\x1b\n"
                                    "int4    tensor       "
                                    "half_even    28.95     26.13     17.4       2  c_middle\n") &&
                      !ContainsSubstring("a_best"));
  CHECK(tensor_names(report(ranking(scratch, {"--worst", "2"}))) ==
        Arguments{"b_worst\x1b", "c_middle"});
  CHECK(report(ranking(scratch, {"--worst", "9"}))["tensors"].size() == 3);
  CHECK(report(ranking(scratch, {"--worst", "1"}))["total"] ==
        report(ranking(scratch, {}))["total"]);
  check_fails({"--worst", "0"}, 2, "--worst");
}

TEST_CASE("--each-tensor puts the worst first in the table, and keeps the file's order in JSON") {
  const Scratch scratch;
  const std::string out = run(ranking(scratch, {"--each-tensor"})).out;
  CHECK(out.find("b_worst") == 0);
  CHECK(out.find("c_middle") < out.find("a_best"));
  CHECK(tensor_names(report(ranking(scratch, {"--each-tensor"}))) ==
        Arguments{"a_best", "b_worst\x1b", "c_middle"});
}
