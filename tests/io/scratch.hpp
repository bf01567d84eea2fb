// Files for the tests of readers and writers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <system_error>

namespace fakequant::test {

inline std::string file_bytes(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

/// A new folder, removed with all that it holds.
class Scratch {
 public:
  Scratch() { std::filesystem::create_directory(folder_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  std::string path(const std::string& name) const { return (folder_ / name).string(); }

  /// Returns the path of the file.
  std::string write(const std::string& name, const std::string& bytes) const {
    std::filesystem::remove(path(name));
    std::ofstream(path(name), std::ios::binary) << bytes;
    return path(name);
  }

  std::ptrdiff_t file_count() const {
    return std::distance(std::filesystem::directory_iterator(folder_), {});
  }

 private:
  std::filesystem::path folder_ = std::filesystem::temp_directory_path() /
                                  ("fakequant-" + std::to_string(std::random_device()()));
};

inline std::string little_endian(std::uint64_t value, std::size_t bytes) {
  return {reinterpret_cast<const char*>(&value), bytes};
}

inline std::string safetensors_bytes(const std::string& header, std::size_t data_bytes = 0) {
  return little_endian(header.size(), 8) + header + std::string(data_bytes, '\0');
}

/// A file that NumPy, safetensors or PyTorch wrote.
inline std::string fixture(const std::string& name) {
  return FAKEQUANT_TEST_DIR "/bench/data/" + name;
}

}  // namespace fakequant::test
