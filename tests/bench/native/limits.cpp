// The rounding comparison under the operating system's limits.
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "bench/command.hpp"

using namespace fakequant::test;
using namespace fakequant::test::command;

namespace {

class Limit {
 public:
  Limit(int resource, rlim_t value) : resource_(resource) {
    REQUIRE(::getrlimit(resource, &before_) == 0);
    const rlimit lowered{value, before_.rlim_max};
    REQUIRE(::setrlimit(resource, &lowered) == 0);
  }
  Limit(const Limit&) = delete;
  Limit& operator=(const Limit&) = delete;
  ~Limit() { ::setrlimit(resource_, &before_); }

 private:
  int resource_;
  rlimit before_{};
};

rlim_t address_space_in_use() {
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * static_cast<rlim_t>(::sysconf(_SC_PAGESIZE));
}

/// A sparse file of 2^24 floats, of which the first is 1.
std::string save_large(const Scratch& scratch) {
  const std::string head = safetensors_bytes(
      R"({"large":{"dtype":"F32","shape":[4096,4096],"data_offsets":[0,67108864]}})");
  std::string path = scratch.write("large.safetensors", head + little_endian(0x3f800000, 4));
  std::filesystem::resize_file(path, head.size() + 67108864);
  return path;
}

}  // namespace

TEST_CASE("a tensor that does not fit in memory is named, and the others are reported") {
  // 32 MiB do not hold its file. 160 MiB hold it and the first scheme, but not a scale per value.
  const rlim_t room = GENERATE(32, 160);
  const Scratch scratch;
  const std::string before = fixture("float32.npy");
  const std::string after = fixture("version2.npy");
  const std::string large = save_large(scratch);
  const auto compare = [](Arguments files) {
    files.insert(files.end(), {"-q", "-f", "int4", "-g", "tensor,group:1", "-r", "floor",
                               "--updates", "1", "--each-tensor", "--json", "-"});
    return run(files);
  };
  const json expected = json::parse(compare({before, after}).out);
  const Limit limit(RLIMIT_AS, address_space_in_use() + (room << 20));
  const Outcome outcome = compare({before, large, after});
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.err, ContainsSubstring(":large was not measured: there is too little memory"));
  const json all = json::parse(outcome.out);
  CHECK(all["tensors"] == expected["tensors"]);
  CHECK(all["total"]["schemes"] == expected["total"]["schemes"]);
  CHECK_THAT(all["notes"].dump(), ContainsSubstring(":large was not measured"));
}

TEST_CASE("a folder may hold more files than can be open at once") {
  const Scratch scratch;
  const std::string bytes = file_bytes(save_one(scratch, {1, 2}, {2}));
  for (int i = 1; i < 100; ++i) scratch.write(std::to_string(i) + ".safetensors", bytes);
  const Limit limit(RLIMIT_NOFILE, 64);
  CHECK(report({scratch.path(""), "-f", "int4", "--updates", "0"})["total"]["values"] == 200);
}
