// Any text is refused, or names a scheme that survives being written and read again.
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

#include <fakequant/scheme/reader.hpp>

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  // It calls the reader itself, which is then compiled here with the fuzzer's instrumentation.
  const auto parse = [](std::string_view text) {
    return fakequant::detail::SchemeReader<std::string>().read(text);
  };
  fakequant::Scheme scheme;
  try {
    scheme = parse({reinterpret_cast<const char*>(data), size});
  } catch (const std::invalid_argument&) {
    return 0;
  }
  if (parse(to_string(scheme)) != scheme) std::abort();
  return 0;
}
