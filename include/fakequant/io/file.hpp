// Reading parts of a file, and replacing a file all at once.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "fakequant/core/error.hpp"

namespace fakequant::detail {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "fakequant/io needs a little-endian CPU");

inline std::error_code last_system_error() { return {errno, std::generic_category()}; }

/// An open regular file. Its errors begin with its path.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path) : name_(path.string()) {
    std::error_code error;
    const std::filesystem::file_status status = std::filesystem::status(path, error);
    if (error) refuse({"cannot open the file: ", error.message()});
    if (!std::filesystem::is_regular_file(status)) refuse({"this is not a regular file"});
    stream_.open(path, std::ios::binary | std::ios::ate);
    if (!stream_) refuse({"cannot open the file: ", last_system_error().message()});
    size_ = stream_.tellg();
  }

  const char* name() const { return name_.c_str(); }
  std::int64_t size() const { return size_; }

  void read(std::int64_t offset, std::int64_t bytes, void* out) {
    stream_.clear();
    stream_.seekg(offset);
    if (!stream_.read(static_cast<char*>(out), bytes)) {
      refuse({"the file is truncated or unreadable before byte ", offset + bytes});
    }
  }

  std::string text(std::int64_t offset, std::int64_t bytes) {
    std::string result(static_cast<std::size_t>(bytes), '\0');
    read(offset, bytes, result.data());
    return result;
  }

  [[noreturn]] void refuse(Words words) const { fail(name_.c_str(), words); }

 private:
  std::string name_;
  std::ifstream stream_;
  std::int64_t size_ = 0;
};

inline std::error_code write_all(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return last_system_error();
    if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
  }
  return {};
}

inline std::error_code write_and_close(int file, const std::vector<std::string_view>& pieces) {
  std::error_code error;
  for (const std::string_view piece : pieces) {
    if (!error) error = write_all(file, piece);
  }
  if (!error && ::fsync(file) != 0) error = last_system_error();
  if (::close(file) != 0 && !error) error = last_system_error();
  return error;
}

/// Makes a rename durable. File systems that cannot sync a folder are left as they are.
inline void sync_folder(const std::filesystem::path& folder) {
  const int handle = ::open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (handle < 0) return;
  ::fsync(handle);
  ::close(handle);
}

/// Where the symbolic links at `path` lead, whether or not a file is there yet.
inline std::filesystem::path follow_links(std::filesystem::path path) {
  constexpr int kMaxLinks = 40;
  std::error_code error;
  for (int link = 0; link < kMaxLinks && std::filesystem::is_symlink(path, error); ++link) {
    path = path.parent_path() / std::filesystem::read_symlink(path, error);
  }
  return path;
}

/// Whenever this stops, `path` holds either what it held before or all of `pieces`.
inline void replace_file(const std::filesystem::path& path,
                         const std::vector<std::string_view>& pieces) {
  namespace fs = std::filesystem;
  const fs::path target = follow_links(path);
  std::error_code ignored;
  const fs::file_status previous = fs::symlink_status(target, ignored);
  if (fs::exists(previous) && !fs::is_regular_file(previous)) {
    fail(path.c_str(), {"cannot save: this is not a regular file"});
  }
  const fs::path draft =
      target.parent_path() / join({".fakequant-", std::random_device()(), ".tmp"});
  const int file = ::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) {
    raise<std::runtime_error>(path.c_str(), {"cannot save: ", last_system_error().message()});
  }
  if (fs::exists(previous)) fs::permissions(draft, previous.permissions(), ignored);
  std::error_code error = write_and_close(file, pieces);
  if (!error) fs::rename(draft, target, error);
  if (error) {
    fs::remove(draft, ignored);
    raise<std::runtime_error>(path.c_str(), {"cannot save: ", error.message()});
  }
  sync_folder(target.parent_path());
}

}  // namespace fakequant::detail
