// The .npz files that the rounding comparison reads and refuses.
#include "rounding/npz.hpp"

#include <cstddef>
#include <string>
#include <vector>

#include "bench/command.hpp"

using namespace fakequant::test;
using namespace fakequant::test::command;

namespace {

Outcome run_on_archive(const std::string& path) {
  return run({path, "-f", "int4", "-g", "tensor", "-r", "floor", "--each-tensor", "--json", "-"},
             rounding::open_npz);
}

void check_archive_refused(const std::string& bytes, const std::string& cause) {
  const Scratch scratch;
  const Outcome outcome = run_on_archive(scratch.write("bad.npz", bytes));
  CHECK(outcome.status == 1);
  CHECK(outcome.out.empty());
  CHECK_THAT(outcome.err, ContainsSubstring("bad.npz") && ContainsSubstring(cause));
}

/// The archive with one field of its first directory entry replaced.
std::string with_field(std::string archive, std::size_t offset, const std::string& field) {
  return archive.replace(archive.find("PK\1\2") + offset, field.size(), field);
}

}  // namespace

TEST_CASE("NumPy's archives are read, whether stored, deflated or zip64") {
  const std::string name = GENERATE("stored.npz", "deflated.npz", "zip64.npz");
  std::vector<float> ramp;
  for (int i = 0; i < 24; ++i) ramp.push_back(static_cast<float>(i - 8) / 4);
  const std::vector<rounding::Source> sources = rounding::open_npz(fixture(name));
  REQUIRE(sources.size() == 7);
  for (const std::size_t i : {2, 0, 1}) {
    CHECK(sources[i].shape == rounding::Extents{2, 3, 4});
    CHECK(sources[i].load() == ramp);
  }

  const Scratch scratch;
  const Outcome outcome = run_on_archive(scratch.write("weights", file_bytes(fixture(name))));
  CHECK(outcome.status == 0);
  CHECK(tensor_names(json::parse(outcome.out)) == Arguments{"half", "layer/größe", "big_fortran"});
  CHECK_THAT(outcome.err, ContainsSubstring("skipped objects: it holds pickled objects") &&
                              ContainsSubstring("skipped labels: it holds text") &&
                              ContainsSubstring("skipped records") &&
                              ContainsSubstring("skipped steps: it holds <i8"));
}

TEST_CASE("a bad archive is refused with the cause") {
  const std::string good = file_bytes(fixture("deflated.npz"));
  check_archive_refused(file_bytes(fixture("torch.pt")), "pickle");
  check_archive_refused(file_bytes(fixture("list.pkl")), "pickle");
  check_archive_refused(file_bytes(fixture("bzip2.npz")), "neither stored nor deflated");
  check_archive_refused("1.0,2.0\n", "not an .npz");
  check_archive_refused(with_field(good, 8, "\1"), "encrypted");
  check_archive_refused(with_field(good, 20, little_endian(1 << 30, 4)), "claims more data");
  check_archive_refused(with_field(good, 24, little_endian(1 << 30, 4)), "claims more data");
  for (std::size_t size = 5; size < good.size() - 2; size += 37) {
    check_archive_refused(good.substr(0, size), "truncated");
  }
}

TEST_CASE("an array with a wrong checksum is named, and the others are reported") {
  std::string bytes = file_bytes(fixture("stored.npz"));
  bytes[bytes.find("\x93NUMPY") + 130] ^= 1;
  const Scratch scratch;
  const Outcome outcome = run_on_archive(scratch.write("w.npz", bytes));
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.err,
             ContainsSubstring("half was not measured") && ContainsSubstring("CRC error"));
  CHECK(tensor_names(json::parse(outcome.out)) == Arguments{"layer/größe", "big_fortran"});
}

TEST_CASE("an array of an archive is held to the limit on values") {
  const Outcome outcome = run({fixture("deflated.npz"), "--max-values", "23"}, rounding::open_npz);
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.err, ContainsSubstring("half has 24 values, over the limit of 23"));
}
