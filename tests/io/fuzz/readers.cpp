// A libFuzzer target for the .npy, safetensors, checkpoint and rules readers. Each must read its
// input or refuse it with std::invalid_argument.
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "fakequant/io/checkpoint.hpp"
#include "fakequant/io/rules.hpp"
#include "io/scratch.hpp"
#include "rounding/sources.hpp"

namespace {

void read_as_tensors(const std::string& path) {
  for (const rounding::Source& source : rounding::open_file(path)) {
    if (!source.load) continue;
    const auto size = static_cast<std::int64_t>(source.load().size());
    if (size != rounding::elements(source.shape)) std::abort();
  }
}

void read_as_checkpoint(const std::string& path) { fakequant::io::load_checkpoint(path); }
void read_as_rules(const std::string& path) { fakequant::io::load_rules(path); }

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const fakequant::test::Scratch scratch;
  const std::string bytes(data, data + size);
  const std::string path = scratch.write("input", bytes);
  for (const auto read : {read_as_tensors, read_as_checkpoint, read_as_rules}) {
    try {
      read(path);
    } catch (const std::invalid_argument& error) {
      rounding::plain_text(error.what());
    }
  }
  return 0;
}
