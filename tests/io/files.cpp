// Safetensors files and checkpoint files, whatever they hold.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <Eigen/Core>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <vector>

#include "fakequant/io/checkpoint.hpp"
#include "fakequant/io/safetensors.hpp"
#include "io/scratch.hpp"
#include "support/catch.hpp"

namespace {

namespace fq = fakequant;
namespace fs = std::filesystem;
namespace io = fakequant::io;
using fq::test::file_bytes;
using fq::test::fixture;
using fq::test::safetensors_bytes;
using fq::test::Scratch;
using Sizes = std::vector<std::int64_t>;

template <class T>
void check_ramp(io::SafetensorsReader& reader, const std::string& name) {
  CHECK(reader.info(name).shape == Sizes{2, 3, 4});
  const std::vector<T> values = reader.read<T>(name);
  REQUIRE(values.size() == 24);
  for (int i = 0; i < 24; ++i) CHECK(static_cast<double>(values[i]) == (i - 8) / 4.0);
}

void check_refused(const std::string& bytes, const std::string& cause) {
  const Scratch scratch;
  const std::string path = scratch.write("bad.safetensors", bytes);
  CHECK_THROWS_WITH(io::SafetensorsReader(path),
                    ContainsSubstring(path) && ContainsSubstring(cause));
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" +
         offsets + "}";
}

std::string one_tensor(const std::string& dtype, const std::string& shape,
                       const std::string& offsets, std::size_t data_bytes) {
  return safetensors_bytes("{" + entry("w", dtype, shape, offsets) + "}", data_bytes);
}

fq::State sample_state() {
  return {{"a.scale", std::vector<float>{0.5F, -0.0F, std::numeric_limits<float>::infinity()}},
          {"a.sum", std::vector<double>{0.1}},
          {"none", std::vector<float>{}},
          {"step", Sizes{INT64_MIN, INT64_MAX}}};
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

/// Saves a large checkpoint in a child that may write only 4 KiB. Returns its wait status.
int save_past_size_limit(const std::string& path, void (*on_limit)(int)) {
  const pid_t child = fork();
  if (child == 0) {
    const rlimit limit{4096, 4096};
    std::signal(SIGXFSZ, on_limit);
    setrlimit(RLIMIT_FSIZE, &limit);
    try {
      io::save_checkpoint(path, {{"large", std::vector<float>(10000)}});
    } catch (const std::runtime_error& error) {
      _exit(std::string(error.what()).find("File too large") == std::string::npos ? 1 : 42);
    }
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return status;
}

}  // namespace

TEST_CASE("a file of the safetensors library is read") {
  io::SafetensorsReader reader(fixture("mixed.safetensors"));
  CHECK(reader.metadata() == io::Metadata{{"format", "pt"}, {"note", "größe"}});
  CHECK(reader.tensors().size() == 9);
  check_ramp<Eigen::half>(reader, "float16");
  check_ramp<Eigen::bfloat16>(reader, "bfloat16");
  check_ramp<float>(reader, "float32");
  check_ramp<double>(reader, "float64");
  CHECK(reader.info("scalar").shape.empty());
  CHECK(reader.read<float>("scalar") == std::vector<float>{1.5F});
  CHECK(reader.info("empty").shape == Sizes{0, 3});
  CHECK(reader.read<float>("empty").empty());
  CHECK(reader.read<std::int64_t>("int64") == Sizes{-1, std::int64_t{1} << 40});
  CHECK(reader.info("bool").dtype == io::DType::boolean);
  CHECK(reader.info("float8").dtype == io::DType::float8_e4m3fn);
  CHECK(reader.read_bytes("float8") == std::vector<std::uint8_t>{0x38, 0xFE});

  CHECK_FALSE(reader.contains("absent"));
  CHECK_THROWS_WITH(reader.read<float>("absent"),
                    ContainsSubstring("no tensor is named \"absent\""));
  CHECK_THROWS_WITH(reader.read<float>("bfloat16"), ContainsSubstring("holds BF16, not F32"));
}

TEST_CASE("the writer follows the format: a padded header, then the widest elements first") {
  io::SafetensorsWriter writer;
  const std::uint8_t packed = 0x21;
  writer.add_bytes({"a", io::DType::float4_e2m1fn, {2}}, &packed, 1);
  writer.add("b", std::vector<std::int16_t>{1, -2}, {2, 1});
  const float one = 1;
  writer.add("c", &one, {});
  writer.set_metadata("k", "v");
  const Scratch scratch;
  writer.save(scratch.path("out"));

  std::string header = R"({"__metadata__":{"k":"v"},)"
                       R"("a":{"data_offsets":[8,9],"dtype":"F4","shape":[2]},)"
                       R"("b":{"data_offsets":[4,8],"dtype":"I16","shape":[2,1]},)"
                       R"("c":{"data_offsets":[0,4],"dtype":"F32","shape":[]}})";
  while (header.size() % 8 != 0) header += ' ';
  CHECK(file_bytes(scratch.path("out")) ==
        safetensors_bytes(header) + std::string("\0\0\x80\x3f\1\0\xfe\xff\x21", 9));
}

TEST_CASE("the writer refuses what could not be read back, and keeps what it had") {
  io::SafetensorsWriter writer;
  const std::vector<float> three{1, 2, 3};
  writer.add("w", three);
  CHECK_THROWS_WITH(writer.add("w", std::vector<float>{9}), ContainsSubstring("already taken"));
  CHECK_THROWS_WITH(writer.add("__metadata__", three), ContainsSubstring("already taken"));
  CHECK_THROWS_WITH(writer.add("v", three, {2, 2}), ContainsSubstring("need 16 bytes, got 12"));
  CHECK_THROWS_WITH(writer.add("v", three, {-1, -3}), ContainsSubstring("negative"));
  CHECK_THROWS_WITH(writer.add<float>("v", nullptr, {1}), ContainsSubstring("null pointer"));
  CHECK_THROWS_WITH(writer.add("\xff", three), ContainsSubstring("UTF-8"));
  CHECK_THROWS_WITH(writer.set_metadata("k", "\xc3"), ContainsSubstring("UTF-8"));
  const Scratch scratch;
  writer.save(scratch.path("out"));
  io::SafetensorsReader reader(scratch.path("out"));
  CHECK(reader.tensors().size() == 1);
  CHECK(reader.read<float>("w") == three);
}

TEST_CASE("a header that lies is refused with the cause") {
  check_refused(one_tensor("F32", "[2]", "[0,8]", 7), "truncated");
  check_refused(one_tensor("F32", "[2]", "[0,8]", 9), "1 bytes after its last tensor");
  check_refused(one_tensor("F32", "[3]", "[0,8]", 8), "need 12 bytes, but its offsets span 8");
  check_refused(one_tensor("F32", "[2]", "[8,0]", 8), "offsets span -8");
  check_refused(one_tensor("F32", "[1]", "[4,8]", 8), "gap");
  check_refused(one_tensor("F32", "[1000000000000]", "[0,4000000000000]", 8), "truncated");
  check_refused(one_tensor("U8", "[4294967296,4294967296]", "[0,0]", 0), "limits");
  check_refused(one_tensor("U8", "[0,4294967296,4294967296]", "[0,0]", 0), "limits");
  check_refused(one_tensor("F4", "[3]", "[0,2]", 2), "whole bytes");
  check_refused(one_tensor("F33", "[1]", "[0,4]", 4), "unknown dtype \"F33\"");
  check_refused(one_tensor("F32", "[1]", "[4]", 4), "two data_offsets");
  for (const char* shape : {"[-1]", "[1.0]", "1", "[[1]]", "[18446744073709551615]"}) {
    check_refused(one_tensor("F32", shape, "[0,4]", 4), "'shape' as a list of sizes");
  }
  const std::string first = "{" + entry("a", "U8", "[2]", "[0,2]") + ",";
  check_refused(safetensors_bytes(first + entry("b", "U8", "[2]", "[1,3]") + "}", 3), "overlaps");
  check_refused(safetensors_bytes(first + entry("a", "I8", "[2]", "[0,2]") + "}", 2), "twice");
  check_refused(safetensors_bytes(R"({"w":1})"), "no dtype");
  check_refused(safetensors_bytes(R"({"__metadata__":{"k":1}})"), "text to text");
  check_refused(safetensors_bytes(R"({"w":)"), "not valid JSON");
  check_refused(safetensors_bytes("{\"\xff\":1}"), "not valid JSON");
  check_refused(safetensors_bytes(R"({"w":)" + std::string(100000, '[')), "nested too deeply");
  check_refused(fq::test::little_endian(UINT64_MAX, 8) + "{}", "over the limit of 100 MB");
  check_refused(fq::test::little_endian(100, 8) + "{}", "truncated");
}

TEST_CASE("other kinds of file are refused by name") {
  check_refused("", "empty");
  check_refused(file_bytes(fixture("torch.pt")), "PyTorch pickle");
  check_refused(file_bytes(fixture("list.pkl")), "Python pickle");
  check_refused("version https://git-lfs.github.com/spec/v1\n", "Git LFS");
  check_refused("<!DOCTYPE html>", "not a safetensors file");
  const Scratch scratch;
  CHECK_THROWS_WITH(io::SafetensorsReader(scratch.path("absent")),
                    ContainsSubstring("No such file"));
  CHECK_THROWS_WITH(io::SafetensorsReader(scratch.path("")),
                    ContainsSubstring("not a regular file"));
}

TEST_CASE("a header whose length begins like a pickle is read") {
  const Scratch scratch;
  const std::string bytes = safetensors_bytes("{}" + std::string(0x0280 - 2, ' '));
  CHECK(io::SafetensorsReader(scratch.write("f", bytes)).tensors().empty());
}

TEST_CASE("a header may have white space on either side") {
  const Scratch scratch;
  const std::string header = "{" + entry("w", "U8", "[2]", "[0,2]") + "}";
  for (const std::string space : {" ", "\n", "\r\n\t "}) {
    const std::string bytes = safetensors_bytes(space + header + space, 2);
    CHECK(io::SafetensorsReader(scratch.write("f", bytes)).contains("w"));
  }
  check_refused("a log of some other program", "not a safetensors file");
  check_refused("some log of another program", "not a safetensors file");
}

TEST_CASE("a header may be as long as safetensors allows, and no longer") {
  check_refused(fq::test::little_endian(100'000'000, 8) + "{}", "truncated");
  check_refused(fq::test::little_endian(100'000'001, 8) + "{}", "over the limit of 100 MB");
}

TEST_CASE("a file that shrinks after it was opened is refused") {
  const Scratch scratch;
  const std::string path = scratch.write("f", one_tensor("F32", "[2]", "[0,8]", 8));
  io::SafetensorsReader reader(path);
  fs::resize_file(path, fs::file_size(path) - 1);
  CHECK_THROWS_WITH(reader.read<float>("w"), ContainsSubstring("truncated"));
}

TEST_CASE("a checkpoint gives back its state") {
  const Scratch scratch;
  for (const fq::State& state : {sample_state(), fq::State()}) {
    io::save_checkpoint(scratch.path("c"), state);
    CHECK(io::load_checkpoint(scratch.path("c")) == state);
    CHECK(scratch.file_count() == 1);
  }
}

TEST_CASE("a checkpoint is refused when a bit flips in any byte, or any tail is lost") {
  const Scratch scratch;
  io::save_checkpoint(scratch.path("c"), sample_state());
  const std::string whole = file_bytes(scratch.path("c"));
  for (std::size_t at = 0; at < whole.size(); ++at) {
    INFO("byte " << at);
    std::string flipped = whole;
    flipped[at] = static_cast<char>(flipped[at] ^ (1 << at % 8));
    CHECK_THROWS_AS(io::load_checkpoint(scratch.write("d", flipped)), std::invalid_argument);
    CHECK_THROWS_AS(io::load_checkpoint(scratch.write("d", whole.substr(0, at))),
                    std::invalid_argument);
  }
}

TEST_CASE("a refused checkpoint's message gives the cause") {
  const Scratch scratch;
  io::save_checkpoint(scratch.path("c"), sample_state());
  const std::string whole = file_bytes(scratch.path("c"));
  const auto load_with = [&](const std::string& from, const std::string& to) {
    return io::load_checkpoint(scratch.write("d", replaced(whole, from, to)));
  };
  CHECK_THROWS_WITH(load_with(R"(on":"1")", R"(on":"2")"),
                    ContainsSubstring("version 2, which needs a newer"));
  CHECK_THROWS_WITH(load_with(R"(on":"1")", R"(on":"x")"),
                    ContainsSubstring("its version is \"x\""));
  CHECK_THROWS_WITH(load_with("a.sum", "b.sum"), ContainsSubstring("checksum"));
  CHECK_THROWS_WITH(load_with("F64", "I64"), ContainsSubstring("checksum"));
  CHECK_THROWS_WITH(load_with("F32", "I32"), ContainsSubstring("not a flat array"));
  CHECK_THROWS_WITH(io::load_checkpoint(fixture("mixed.safetensors")),
                    ContainsSubstring("not a fakequant checkpoint"));
}

TEST_CASE("a save that stops midway leaves the previous checkpoint") {
  const Scratch scratch;
  const std::string path = scratch.path("c");
  io::save_checkpoint(path, sample_state());
  SECTION("the process is killed") {
    const int status = save_past_size_limit(path, [](int) { std::raise(SIGKILL); });
    CHECK(WIFSIGNALED(status));
  }
  SECTION("the write fails") {
    const int status = save_past_size_limit(path, SIG_IGN);
    CHECK(WEXITSTATUS(status) == 42);
    CHECK(scratch.file_count() == 1);
  }
  CHECK(io::load_checkpoint(path) == sample_state());
}

TEST_CASE("saving keeps links and permissions, and replaces only regular files") {
  const Scratch scratch;
  const fs::perms private_file = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(scratch.write("real", "old"), private_file);
  fs::create_symlink("real", scratch.path("latest"));
  io::save_checkpoint(scratch.path("latest"), sample_state());
  CHECK(fs::is_symlink(scratch.path("latest")));
  CHECK(fs::status(scratch.path("real")).permissions() == private_file);
  CHECK(io::load_checkpoint(scratch.path("real")) == sample_state());

  fs::create_directory(scratch.path("folder"));
  CHECK_THROWS_WITH(io::save_checkpoint(scratch.path("folder"), {}),
                    ContainsSubstring("not a regular file"));
  CHECK_THROWS_WITH(io::save_checkpoint(scratch.path("absent/c"), {}),
                    ContainsSubstring("No such file"));
}
